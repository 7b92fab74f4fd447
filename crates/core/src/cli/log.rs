//! `log`: the recent events, rejections, outbound messages and audit records.

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use clap::builder::PossibleValuesParser;
use sluice_types::text::sanitize_line;

use crate::model::time::Timestamp;
use crate::print_line;
use crate::state::StateDir;
use crate::store::log::{EntryKind, LogEntry, LogFilter};
use crate::store::records::EventStatus;
use crate::store::{Store, error};
use crate::terminal::style::{BOLD, DIM, SUCCESS, WARNING};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);
const MIN_COLUMN_WIDTH: usize = 16;

#[derive(Args)]
pub(super) struct LogOptions {
    /// How many entries to show
    #[arg(short = 'n', long, default_value_t = 50, value_name = "N")]
    limit: u32,
    /// Keep printing new entries and changes of state
    #[arg(short, long)]
    follow: bool,
    /// Show only entries in these states
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(LogEntry::list_states()))]
    state: Vec<String>,
    /// Show only this sender's entries
    #[arg(long, value_name = "ID", allow_negative_numbers = true)]
    sender: Option<String>,
    /// Show only the entries of this chat and its threads
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    chat: Option<String>,
    /// Show only entries after a duration ago, such as 2h, or after a date or an RFC 3339 time (UTC by default)
    #[arg(long, value_name = "TIME", value_parser = parse_start_time)]
    since: Option<Timestamp>,
    /// Print a JSON array, or with --follow one object on each line
    #[arg(long)]
    json: bool,
}

fn parse_start_time(text: &str) -> Result<Timestamp, &'static str> {
    // A time without an offset is in UTC.
    let parsed_time = [text, &format!("{text}Z"), &format!("{text}T00:00Z")]
        .into_iter()
        .find_map(|candidate| SystemTime::try_from(candidate.parse::<jiff::Timestamp>().ok()?).ok());
    parsed_time
        .map(Timestamp::from)
        .or_else(|| humantime::parse_duration(text).ok().map(|age| Timestamp::now().minus(age)))
        .ok_or("expected a duration such as 2h, a date such as 2027-01-31, or a time such as 2027-01-31T09:00:00+01:00")
}

pub(super) async fn print_log(state: &StateDir, options: LogOptions) -> Result<()> {
    let LogOptions { limit, follow, state: states, sender, chat, since, json } = options;
    let is_filtered = !states.is_empty() || sender.is_some() || chat.is_some() || since.is_some();
    let filter = LogFilter { states: states.iter().map(|state| state.to_lowercase()).collect(), sender, chat, since };
    let (store, start_time) = (Store::open_existing(state).await?, Timestamp::now());
    let entries = match &store {
        Some(store) => store.log().list_entries(filter.clone(), limit).await?,
        None => Vec::new(),
    };
    if json && !follow {
        print_line!("{}", serde_json::to_string_pretty(&entries)?);
        return Ok(());
    }
    if entries.is_empty() && limit > 0 && !follow {
        print_line!("{}", if is_filtered { "No entry matches." } else { "Nothing has arrived yet." });
        return Ok(());
    }
    let layout = TableLayout::from_entries(&entries);
    if !json {
        print_line!("{}", layout.format_header());
    }
    // Unlike `print_line!`, this reports a closed pipe, which ends `--follow`.
    let print_entry = |entry: &LogEntry| {
        let line = if json { serde_json::to_string(entry)? } else { layout.format_entry(entry) };
        anyhow::Ok(writeln!(anstream::stdout(), "{line}")?)
    };
    entries.iter().try_for_each(print_entry)?;
    if follow {
        let previous_entries = entries.into_iter().collect();
        let mut follower = LogFollower { store, filter, data_version: None, cursor: start_time, previous_entries };
        loop {
            follower.poll_changes(state).await?.iter().try_for_each(print_entry)?;
            tokio::time::sleep(FOLLOW_INTERVAL).await;
        }
    }
    Ok(())
}

struct LogFollower {
    store: Option<Store>,
    filter: LogFilter,
    data_version: Option<i64>,
    /// The time of the latest change that was returned.
    cursor: Timestamp,
    /// The entries that the next query may return again.
    previous_entries: HashSet<LogEntry>,
}

impl LogFollower {
    /// Returns the entries that have changed since the previous call.
    async fn poll_changes(&mut self, state: &StateDir) -> error::Result<Vec<LogEntry>> {
        if let Some(store) = self.store.take()
            && let Ok(entries) = self.read_changes(&store).await
        {
            self.store = Some(store);
            return Ok(entries);
        }
        // The store does not exist yet, or was replaced.
        (self.store, self.data_version) = (Store::open_existing(state).await?, None);
        Ok(Vec::new())
    }

    async fn read_changes(&mut self, store: &Store) -> error::Result<Vec<LogEntry>> {
        let data_version = Some(store.log().get_data_version().await?);
        if data_version == self.data_version {
            return Ok(Vec::new());
        }
        // The clock may have been set back.
        self.cursor = self.cursor.min(Timestamp::now());
        let entries = store.log().list_changed_entries(self.filter.clone(), self.cursor).await?;
        self.data_version = data_version;
        self.cursor = entries.last().map_or(self.cursor, |entry| entry.changed_at);
        let previous_entries = std::mem::replace(&mut self.previous_entries, entries.iter().cloned().collect());
        Ok(entries.into_iter().filter(|entry| !previous_entries.contains(entry)).collect())
    }
}

/// Formats `at` in whole seconds.
pub(super) fn format_time(at: Timestamp) -> String {
    format!("{}Z", &at.to_string()[..19])
}

/// The columns of the table. `--follow` keeps the layout of the initial entries.
struct TableLayout {
    sender_width: usize,
    chat_width: usize,
    shows_queue: bool,
}

impl TableLayout {
    fn from_entries(entries: &[LogEntry]) -> Self {
        let measure_column = |format_cell: fn(&LogEntry) -> String| {
            entries.iter().map(|entry| format_cell(entry).chars().count()).fold(MIN_COLUMN_WIDTH, usize::max)
        };
        let mut queues = entries.iter().filter_map(|entry| entry.queue.as_ref());
        Self {
            sender_width: measure_column(format_sender),
            chat_width: measure_column(format_chat),
            shows_queue: queues.next().is_some_and(|first| queues.any(|queue| queue != first)),
        }
    }

    fn format_header(&self) -> String {
        let Self { sender_width, chat_width, .. } = *self;
        format!(
            "{BOLD}{:<20} {:>6} {:<9} {:<sender_width$} {:<chat_width$} DETAILS{BOLD:#}",
            "TIME", "ID", "STATE", "SENDER", "CHAT"
        )
    }

    fn format_entry(&self, entry: &LogEntry) -> String {
        let Self { sender_width, chat_width, shows_queue } = *self;
        let needs_attention = entry.reason.is_some() || entry.state == EventStatus::Queued.as_str();
        let style = if needs_attention { WARNING } else { SUCCESS };
        let details = [
            entry.carried_by.map(|carrier| format!("carried by event {carrier}")),
            entry.reason.as_ref().map(|reason| sanitize_line(reason, 300)),
            entry.text.as_ref().map(|text| sanitize_line(text, if entry.kind == EntryKind::Audit { 300 } else { 80 })),
        ];
        let queue = entry.queue.as_ref().filter(|_| shows_queue);
        format!(
            "{DIM}{}{DIM:#} {:>6} {style}{:<9}{style:#} {:<sender_width$} {:<chat_width$} {}{}{}",
            format_time(entry.at),
            entry.event_id.map_or("-".into(), |id| id.to_string()),
            entry.state,
            format_sender(entry),
            format_chat(entry),
            queue.map(|queue| format!("[{}] ", sanitize_line(queue, 80))).unwrap_or_default(),
            details.into_iter().flatten().collect::<Vec<_>>().join(": "),
            if entry.count > 1 { format!(" ({} times)", entry.count) } else { String::new() },
        )
    }
}

fn format_sender(entry: &LogEntry) -> String {
    match (entry.kind, sanitize_line(&entry.sender, 64), &entry.name) {
        (EntryKind::Outbound, message_type, _) => format!("({message_type})"),
        (_, sender, Some(name)) => format!("{sender} ({})", sanitize_line(name, 40)),
        (_, sender, None) => sender,
    }
}

fn format_chat(entry: &LogEntry) -> String {
    sanitize_line(entry.chat_id.as_deref().unwrap_or("-"), 64)
}
