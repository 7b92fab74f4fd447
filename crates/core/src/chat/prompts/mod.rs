//! Prompts: permission requests, questions and plans. A session sends a prompt (`request`, `approval`), and the
//! receiver, which may be another process, stores the response (`response`, `verdicts`).

mod approval;
pub mod context;
mod permission;
mod preview;
pub mod question;
pub mod request;
pub mod response;
pub mod verdicts;
