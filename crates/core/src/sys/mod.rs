//! Operating system calls, randomness and backoff.

pub mod backoff;
pub mod clock;
pub mod os;
pub mod random;
