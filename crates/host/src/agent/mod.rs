//! The agents. Each driver implements [`interface::Agent`].

pub mod acp;
pub mod claude;
pub mod console;
pub mod exec;
pub mod interface;
pub mod launch;
pub mod prompt;
