//! Integration tests: the real binaries, over real pipes and sockets, against fakes on loopback.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]
// When a platform's feature is disabled, the helpers that only its tests use are unused.
#![cfg_attr(
    not(all(feature = "webhook", feature = "telegram", feature = "discord", feature = "host")),
    allow(dead_code, unused)
)]

#[cfg(any(feature = "telegram", feature = "discord", feature = "slack", feature = "web"))]
mod chat;
#[cfg(feature = "webhook")]
mod cli;
#[cfg(feature = "discord")]
mod discord;
#[cfg(all(feature = "webhook", feature = "telegram", feature = "discord"))]
mod format_1;
#[cfg(all(feature = "host", feature = "webhook"))]
mod host;
#[cfg(feature = "slack")]
mod slack;
mod soak;
mod support;
#[cfg(feature = "telegram")]
mod telegram;
#[cfg(feature = "web")]
mod web;
#[cfg(feature = "webhook")]
mod webhook;
