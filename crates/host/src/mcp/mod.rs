//! The client side of MCP on stdio, with the notifications of the channel protocol.

mod client;
mod jsonrpc;
mod server_process;

pub use client::{ClientInfo, McpClient, ServerMessage, ToolResult};
pub use server_process::ServerProcess;
