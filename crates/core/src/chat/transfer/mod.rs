//! File transfers as byte streams.

mod credential_files;
pub mod download;
pub mod upload;
