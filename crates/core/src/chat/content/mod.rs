//! The content of the event that the model reads for a message.

pub mod attachments;
pub mod format;
pub mod transcriber;
