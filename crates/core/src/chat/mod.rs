//! The chat layer: what all chat platforms share. A platform implements [`Platform`] and [`Adapter`], and its binary
//! runs `Chat<Platform>`.
//!
//! An inbound message passes `inbound` (dispatch), `access` (authorization) and `content` (formatting), and is then
//! stored like any other event. A reply passes `tools`, `access`, `markdown` (splitting) and `outbound`.

mod access;
mod adapter;
mod channel;
mod content;
pub mod http;
mod inbound;
pub mod markdown;
mod model;
mod notifications;
mod outbound;
mod prompts;
mod relay;
mod send;
mod setup;
mod tools;
mod transfer;
mod turns;

pub use access::authorize::{AuthorizedAttachment, AuthorizedChat, SenderRole};
pub use access::command::{allow_sender, list_paired_senders};
pub use adapter::{Action, Adapter, NoCommand, NoFlags, Platform, UpdateSink};
pub use http::cache::Cache;
pub use http::clock::PlatformClock;
pub use inbound::command_list::{COMMANDS, CommandInfo};
pub use markdown::{RichText, Style};
pub use model::address::{ChatAddress, ChatScope};
pub use model::button::Button;
pub use model::error::AdapterError;
pub use model::history::{HistoryPage, HistoryPosition, HistoryQuery};
pub use model::message::{Attachment, ButtonClick, Message, MessageKind, Quote, Update, User, UserKind};
pub use model::profile::{BotIdentity, Credential, Profile};
pub use setup::Chat;
pub use transfer::download::Download;
pub use transfer::upload::Upload;
