//! The commands that operate on stored events: `show`, `replay` and `discard`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use sluice_types::escape::escape_attribute;
use sluice_types::text::sanitize_line;

use crate::cli::log::format_time;
use crate::model::ids::EventId;
use crate::model::meta::FULL_PATH;
use crate::model::text::format_count;
use crate::print_line;
use crate::state::{StateDir, read_text};
use crate::store::Store;
use crate::store::audit::AuditRecord;
use crate::store::events::history::EventSelection;
use crate::store::log::details::EventDetails;
use crate::store::records::EventStatus;
use crate::terminal::style::{BOLD, DIM};

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct DiscardOptions {
    /// The event IDs that `log` shows
    #[arg(value_name = "ID")]
    ids: Vec<i64>,
    /// Discard all waiting events of this sender
    #[arg(long, value_name = "NAME", allow_negative_numbers = true)]
    sender: Option<String>,
}

fn format_not_found(id: i64) -> String {
    format!("event {id} not found. `log` lists the retained events")
}

pub(super) async fn show_event(state: &StateDir, id: i64, json: bool) -> Result<()> {
    let store = Store::open_existing(state).await?.with_context(|| format_not_found(id))?;
    let mut details = store.log().get_event_details(EventId(id)).await?.with_context(|| format_not_found(id))?;
    // The attribute is escaped, so it is compared with the event's files instead of being opened.
    let is_full_path =
        |path: &&std::path::PathBuf| details.meta.get(FULL_PATH) == Some(&*escape_attribute(&path.to_string_lossy()));
    if let Some(path) = details.files.iter().find(is_full_path)
        && let Some(text) = read_text(path)?
    {
        details.entry.text = Some(text);
    }
    if json {
        print_line!("{}", serde_json::to_string_pretty(&details)?);
    } else {
        print_details(&details);
    }
    Ok(())
}

fn print_details(EventDetails { entry, meta, files, carries, history, replies }: &EventDetails) {
    let carried_ids = carries.iter().map(EventId::to_string).collect::<Vec<_>>().join(", ");
    let fields = [
        ("Event", entry.event_id.map(|id| id.to_string())),
        ("State", Some(entry.state.clone())),
        ("Reason", entry.reason.clone()),
        ("Queue", entry.queue.clone()),
        ("Sender", Some(entry.sender.clone())),
        ("Chat", entry.chat_id.clone()),
        ("Carried by", entry.carried_by.map(|id| id.to_string())),
        ("Carries", Some(carried_ids).filter(|ids| !ids.is_empty())),
    ];
    for (label, value) in fields {
        value.inspect(|value| {
            print_line!("{BOLD}{:<11}{BOLD:#} {}", format!("{label}:"), sanitize_line(value, usize::MAX))
        });
    }
    print_section("Attributes", meta.iter().map(|(key, value)| format!("{key}={value}")));
    print_section("Files", files.iter().map(|path| path.display().to_string()));
    print_section("Text", entry.text.iter().flat_map(|text| text.lines()).map(str::to_owned));
    let format_state = |at, state: &str, reason: &Option<String>| {
        format!(
            "{} {state}{}",
            format_time(at),
            reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default()
        )
    };
    print_section("History", history.iter().map(|entry| format_state(entry.at, entry.state.as_str(), &entry.reason)));
    let reply_lines = replies.iter().flat_map(|reply| {
        let text_lines = reply.text.iter().flat_map(|text| text.lines()).map(|line| format!("  {line}"));
        std::iter::once(format_state(reply.at, &reply.state, &reply.reason)).chain(text_lines)
    });
    print_section("Replies", reply_lines);
}

/// Prints nothing if there are no `lines`. The indentation keeps a sender's text from imitating a heading.
/// Tabs are the only control characters that are kept.
fn print_section(heading: &str, lines: impl Iterator<Item = String>) {
    for (index, line) in lines.enumerate() {
        if index == 0 {
            print_line!("\n{BOLD}{heading}{BOLD:#}");
        }
        let segments: Vec<_> = line.split('\t').map(|segment| sanitize_line(segment, usize::MAX)).collect();
        print_line!("  {}", segments.join("\t"));
    }
}

pub(super) async fn replay_event(state: &StateDir, id: i64) -> Result<()> {
    let store = Store::open_existing(state).await?.with_context(|| format_not_found(id))?;
    let previous_status = store.history().replay_event(EventId(id), AuditRecord::TERMINAL.into()).await?;
    match previous_status.with_context(|| format_not_found(id))? {
        EventStatus::Queued => print_line!("Event {id} is still queued."),
        _ => print_line!("Event {id} is queued again."),
    }
    Ok(())
}

pub(super) async fn discard_events(state: &StateDir, DiscardOptions { ids, sender }: DiscardOptions) -> Result<()> {
    let ids: Vec<_> = ids.into_iter().map(EventId).collect();
    let selection = sender.map_or_else(|| EventSelection::Ids(ids.clone()), EventSelection::Sender);
    let discarded_ids = match Store::open_existing(state).await? {
        Some(store) => store.history().discard_events(selection, AuditRecord::TERMINAL.into()).await?,
        None => Vec::new(),
    };
    let hint = if discarded_ids.is_empty() {
        ""
    } else {
        " `log --state discarded` lists them, and `replay ID` queues one again."
    };
    print_line!("Discarded {}.{DIM}{hint}{DIM:#}", format_count(discarded_ids.len() as u64, "waiting event"));
    let other_ids: Vec<_> =
        ids.iter().filter(|id| discarded_ids.binary_search(id).is_err()).map(EventId::to_string).collect();
    ensure!(
        other_ids.is_empty(),
        "no event is waiting with the ID {}. `log --state queued` lists the waiting events",
        other_ids.join(", ")
    );
    Ok(())
}
