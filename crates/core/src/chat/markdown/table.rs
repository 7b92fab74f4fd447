//! Reads a Markdown table and lays it out for a fixed-width font.

use std::ops::Range;

use pulldown_cmark::{Alignment, Event, Tag, TagEnd};
use unicode_width::UnicodeWidthStr;

use crate::chat::markdown::literal::unmask_literals;

/// Keeps the output size proportional to the input size.
const MAX_COLUMN_WIDTH: usize = 60;

/// Consumes `events` up to the end of a table in `source`, and returns its rows.
pub fn read_table<'a>(source: &str, events: &mut impl Iterator<Item = (Event<'a>, Range<usize>)>) -> Vec<Vec<String>> {
    let (mut rows, mut row, mut cell, mut targets) = (Vec::new(), Vec::new(), String::new(), Vec::new());
    let mut cell_end = 0;
    for (event, range) in events.take_while(|(event, _)| *event != Event::End(TagEnd::Table)) {
        match event {
            Event::Text(text) | Event::Code(text) | Event::InlineHtml(text) => cell.push_str(&text),
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => targets.push(dest_url),
            Event::End(TagEnd::Link | TagEnd::Image) => {
                if let Some(target) = targets.pop().filter(|target| !cell.ends_with(&**target)) {
                    cell.extend([" (", &target, ")"]);
                }
            }
            Event::End(TagEnd::TableCell) => {
                row.push(unmask_literals(&std::mem::take(&mut cell)));
                cell_end = range.end;
            }
            Event::End(TagEnd::TableHead | TagEnd::TableRow) => {
                // A `|` in a cell, even in code, makes more cells than there are columns, and those give no event.
                let surplus = source.get(cell_end..range.end).unwrap_or_default();
                let surplus = surplus.trim_end_matches(|c: char| c == '|' || c.is_whitespace());
                if let Some(last) = row.last_mut().filter(|_| !surplus.is_empty()) {
                    last.extend([" ", &unmask_literals(surplus)]);
                }
                // The parser fills a short row with empty cells. Padding those could expand a few lines to megabytes.
                row.truncate(row.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
                rows.push(std::mem::take(&mut row));
            }
            _ => {}
        }
    }
    rows
}

pub fn format_table(rows: &[Vec<String>], alignments: &[Alignment]) -> String {
    let get_width = |column| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell: &String| cell.width())
            .max()
            .unwrap_or(0)
            .min(MAX_COLUMN_WIDTH)
    };
    let widths: Vec<usize> = (0..alignments.len()).map(get_width).collect();
    let pad = |((cell, width), alignment): ((&String, &usize), &Alignment)| {
        let padding = width.saturating_sub(cell.width());
        let left = match alignment {
            Alignment::Right => padding,
            Alignment::Center => padding / 2,
            Alignment::Left | Alignment::None => 0,
        };
        format!("{}{cell}{}", " ".repeat(left), " ".repeat(padding - left))
    };
    let format_row = |row: &Vec<String>| {
        row.iter().zip(&widths).zip(alignments).map(pad).collect::<Vec<_>>().join(" | ").trim_end().to_owned()
    };
    let mut lines: Vec<String> = rows.iter().map(format_row).collect();
    lines.insert(lines.len().min(1), widths.iter().map(|&width| "-".repeat(width)).collect::<Vec<_>>().join("-+-"));
    lines.join("\n")
}
