//! The results, as a Markdown table with one column per target. A failure is a cell, and ends no other measurement.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;

const GROUP_TIMEOUT: Duration = Duration::from_mins(2);
const FAILED: &str = "failed";

pub struct Table(pub Vec<Column>);

pub struct Column {
    name: String,
    cells: Vec<(String, String)>,
}

impl Column {
    /// Also reports the cell on stderr, so that an interrupted run leaves its results.
    pub fn set_cell(&mut self, row: impl Into<String>, value: String) {
        let row = row.into();
        eprintln!("{}: {row}: {value}", self.name);
        self.cells.push((row, value));
    }

    pub fn set_result(&mut self, row: impl Into<String>, result: Result<String>) {
        let value = result.inspect_err(|error| eprintln!("error: {error:#}"));
        self.set_cell(row, value.unwrap_or(FAILED.into()));
    }

    /// Runs `measure`, which sets a group of cells. If it fails or times out, the row `name` reports that.
    pub async fn run_group<T>(&mut self, name: &str, measure: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let result = timeout(GROUP_TIMEOUT, measure(self)).await.context("the measurement timed out").flatten();
        result.map_err(|error| self.set_result(name, Err(error))).ok()
    }

    fn get_cell(&self, row: &str) -> &str {
        self.cells.iter().find(|(name, _)| name == row).map_or("", |(_, value)| value)
    }
}

impl Table {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(|name| Column { name: name.into(), cells: Vec::new() }).collect())
    }

    /// Prints the table. Fails if any cell has failed.
    pub fn report(&self, title: &str) -> Result<()> {
        let print_row = |label: &str, get_text: &dyn Fn(&Column) -> &str| {
            println!("| {label} |{}", self.0.iter().map(|it| format!(" {} |", get_text(it))).collect::<String>());
        };
        println!();
        print_row(title, &|column| &column.name);
        print_row("---", &|_| "---");
        let cells: Vec<_> = self.0.iter().flat_map(|column| &column.cells).collect();
        for (index, (label, _)) in cells.iter().enumerate() {
            if cells[..index].iter().all(|(earlier_label, _)| earlier_label != label) {
                print_row(label, &|column| column.get_cell(label));
            }
        }
        let failure_count = cells.iter().filter(|(_, value)| value == FAILED).count();
        ensure!(failure_count == 0, "{failure_count} measurements failed");
        Ok(())
    }
}

pub fn compute_percentile(samples: &mut [Duration], percent: usize) -> Duration {
    samples.sort();
    samples.get(samples.len() * percent / 100).copied().unwrap_or_default()
}

pub fn format_millis(duration: Duration) -> String {
    let value = duration.as_secs_f64() * 1000.0;
    format!("{value:.*} ms", if value < 10.0 { 2 } else { usize::from(value < 100.0) })
}

pub fn format_median(samples: impl IntoIterator<Item = Duration>) -> String {
    format_millis(compute_percentile(&mut Vec::from_iter(samples), 50))
}

/// Formats the median and, if there are enough samples, the 99th percentile.
pub fn format_distribution(mut samples: Vec<Duration>) -> String {
    if samples.len() < 100 {
        return format_median(samples);
    }
    let p99 = compute_percentile(&mut samples, 99);
    format!("{}, p99 {}", format_median(samples), format_millis(p99))
}

pub fn format_size(byte_count: usize) -> String {
    match byte_count {
        ..1_000 => format!("{byte_count} B"),
        1_000..1_000_000 => format!("{} KB", byte_count as f64 / 1e3),
        _ => format!("{} MB", byte_count as f64 / 1e6),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn failed_group_keeps_its_earlier_cells_and_fails_the_report() {
        let mut table = Table::new(["Sluice"]);
        let measure = async |column: &mut Column| -> Result<()> {
            column.set_cell("First", "1 ms".into());
            anyhow::bail!("the server exited")
        };
        assert!(table.report("empty").is_ok());
        assert_eq!(table.0[0].run_group("Group", measure).await, None);
        assert_eq!(["First", "Group"].map(|row| table.0[0].get_cell(row)), ["1 ms", FAILED]);
        assert_eq!(table.report("failed").unwrap_err().to_string(), "1 measurements failed");
    }
}
