//! Offline configuration of each agent, against the sandbox's mock model.

pub mod claude_code;
pub mod codebuddy;
pub mod hosted;
