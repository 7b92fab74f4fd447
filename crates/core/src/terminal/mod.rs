//! Terminal output and input.

pub mod prompt;
pub mod report;
pub mod style;
