//! The tools that send text and transfer files.

use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use sluice_fakes::{File, FileKind, Platform};
use tokio::time::sleep;

use super::fixture::Fixture;
use crate::bench::input::{generate_bytes, generate_markdown};
use crate::bench::process::{Usage, format_usage, measure_repeatedly, measure_usage};
use crate::bench::table::{Column, format_size};

/// Above this size, the allocator returns a freed block to the kernel.
const MIN_MAPPED_SIZE: usize = 33 << 20;

pub async fn measure_tools<P: Platform>(fixture: &mut Fixture<'_, P>, is_sluice: bool, column: &mut Column) {
    // Sluice sends the last two as a file. A peer would send hundreds of messages.
    let replies = [(200, 11), (1_500, 11), (15_000, 9), (150_000, 3), (1_500_000, 3)];
    for (size, count) in replies.into_iter().filter(|&(size, _)| is_sluice || size < 150_000) {
        let samples = measure_repeatedly(count, async |seed| {
            let usage = measure_reply(fixture, json!({ "text": generate_markdown(size, seed) })).await;
            // Replies of several parts must stay under Discord's 50 requests a second.
            sleep(Duration::from_millis(if size == 15_000 { 200 } else { 0 })).await;
            usage
        });
        column.set_result(format!("`reply`, {} of Markdown", format_size(size)), samples.await.map(format_usage));
    }
    for size in [2_000_000, 20_000_000] {
        let row = format!("`download_attachment`, {}", format_size(size));
        column.set_result(row, measure_downloads(fixture, size).await.map(format_usage));
    }
    for size in [800_000, 8_000_000] {
        let row = format!("`reply` with a file of {}", format_size(size));
        column.set_result(row, measure_uploads(fixture, size).await.map(format_usage));
    }
}

async fn measure_reply<P: Platform>(fixture: &mut Fixture<'_, P>, mut arguments: Value) -> Result<Usage> {
    arguments["chat_id"] = fixture.open_chat(None).await?.get("chat_id").into();
    measure_usage(fixture.session.pid, fixture.session.call_tool("reply", arguments)).await
}

async fn measure_downloads<P: Platform>(fixture: &mut Fixture<'_, P>, size: usize) -> Result<Vec<Usage>> {
    let file = File { kind: FileKind::Document, name: "data.bin".into(), bytes: generate_bytes(size) };
    let (event, session) = (fixture.open_chat(Some(file)).await?, &fixture.session);
    let arguments = match event.get("attachment_file_id") {
        Some(file) => json!({ "file_id": file }),
        None => json!({ "chat_id": event.get("chat_id"), "message_id": event.get("message_id") }),
    };
    let download = async |_| {
        prefault_memory(size);
        measure_usage(session.pid, session.call_tool("download_attachment", arguments.clone())).await
    };
    measure_repeatedly(5, download).await
}

async fn measure_uploads<P: Platform>(fixture: &mut Fixture<'_, P>, size: usize) -> Result<Vec<Usage>> {
    let file = tempfile::Builder::new().prefix("data").suffix(".bin").tempfile()?;
    std::fs::write(&file, generate_bytes(size))?;
    let arguments = json!({ "text": "Here", "files": [file.path()] });
    let upload = async |_| {
        prefault_memory(size);
        measure_reply(fixture, arguments.clone()).await
    };
    measure_repeatedly(5, upload).await
}

/// Writes and frees enough pages for the copies of a file of `size` bytes, which the kernel then reuses. In a virtual
/// machine that returns free memory to its host, the first write to a page otherwise costs several times the transfer.
fn prefault_memory(size: usize) {
    drop(std::hint::black_box(vec![1u8; MIN_MAPPED_SIZE.max(4 * size)]));
}
