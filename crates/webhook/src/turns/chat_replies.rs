//! Queues a person's reply in a `--reply-to` chat as an event of the conversation that it answers.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind};

use anyhow::Result;
use sluice_core::Context;
use sluice_core::channel::sink::EventSink;
use sluice_core::event::inbound::{EventOptions, InboundEvent, Priority};
use sluice_core::model::meta::Meta;
use sluice_core::model::origin::Origin;
use sluice_core::relay::{ChatRelay, ChatReply, ReplyFile};
use sluice_core::state::StateDir;
use sluice_core::state::inbox::InboxFile;
use sluice_core::sys::backoff::Backoff;

use super::destination::format_heading;

/// Runs in the receiver. A reply stays in the store until its event is committed.
pub async fn queue_chat_replies(context: &Context, relay: &ChatRelay, sink: &EventSink) -> Infallible {
    let mut backoff = Backoff::for_local_errors();
    loop {
        let reply = relay.wait_for_reply().await;
        let queue_reply = async {
            sink.submit(vec![build_event(context, &reply).await?], Vec::new(), Vec::new()).await?;
            anyhow::Ok(relay.acknowledge_reply(&reply).await?)
        };
        match queue_reply.await {
            Ok(()) => backoff.reset(),
            Err(error) => {
                tracing::warn!("Failed to queue a reply from {}; retrying: {error:#}", reply.platform);
                backoff.sleep().await;
            }
        }
    }
}

async fn build_event(context: &Context, reply: &ChatReply) -> Result<InboundEvent> {
    let previous = context.store.turn_events().find_in_chat(reply.chat_id.clone(), None).await?;
    let previous = previous.filter(|event| event.origin.sender == reply.sender);
    let heading = previous.as_ref().map_or_else(|| format!("An earlier event from {}", reply.sender), format_heading);
    let fields = [
        ("chat_id", &*reply.chat_id),
        ("channel", &context.name),
        ("sender", &reply.sender),
        ("via", &reply.platform),
        ("user", &reply.user),
        ("user_id", &reply.user_id),
        ("in_reply_to", &heading[..heading.floor_char_boundary(200)]),
    ];
    let link = previous.as_ref().and_then(|event| event.meta.get("url"));
    let mut meta: Meta = fields.into_iter().chain(link.map(|url| ("url", url))).collect();
    let (mut content, mut files) = (reply.text.clone(), Vec::new());
    for ReplyFile { name, is_photo } in &reply.files {
        match copy_file(&context.state, name).await {
            Ok(file) => {
                let prefix = if *is_photo { "image_path" } else { "attachment_path" };
                let mut keys =
                    std::iter::once(prefix.to_owned()).chain((2..).map(|number| format!("{prefix}_{number}")));
                let key = keys.find(|key| meta.get(key).is_none()).unwrap_or_default();
                meta.set(key, file.path().to_string_lossy());
                files.push(file);
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                content += "\n[An attachment was deleted before delivery]"
            }
            Err(error) => return Err(error.into()),
        }
    }
    if content.trim().is_empty() {
        content = "(attachment)".into();
    }
    let options = EventOptions {
        chat: Some(reply.chat_id.clone()),
        dedup_keys: vec![format!("chat reply {}", reply.key)],
        priority: Priority::Person,
        extra: Some(heading),
        files,
        ..EventOptions::new(reply.target.clone())
    };
    let origin = previous.map_or_else(|| Origin { sender: reply.sender.clone(), room: None }, |event| event.origin);
    Ok(InboundEvent { origin, content, meta, options })
}

/// The event gets a copy, because a failed submission deletes the event's files and is then retried.
async fn copy_file(state: &StateDir, name: &str) -> io::Result<InboxFile> {
    let (mut original, mut copy) = (File::open(state.inbox().join(name))?, InboxFile::create(state, name)?);
    tokio::task::spawn_blocking(move || io::copy(&mut original, &mut copy).and_then(|_| copy.finish()).map(|()| copy))
        .await?
}
