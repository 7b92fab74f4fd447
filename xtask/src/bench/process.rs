//! Measurements of a process: start-up and exit time, command time, memory, CPU time and wake-ups.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::time::{sleep, timeout};

use super::table::{Column, format_median};
use super::target::Environment;

const START_COUNT: usize = 21;
const EXIT_TIMEOUT: Duration = Duration::from_millis(100);

/// Calls `measure` `count` times for each of `subjects` in turn, so that background load affects them equally.
/// A subject's first error is its result.
pub async fn measure_interleaved<S, T>(
    mut subjects: Vec<Result<S>>,
    count: usize,
    mut measure: impl AsyncFnMut(&mut S, usize) -> Result<T>,
) -> Vec<Result<Vec<T>>> {
    let mut samples: Vec<_> = subjects.iter().map(|_| Vec::new()).collect();
    for index in 0..count {
        for (subject, samples) in subjects.iter_mut().zip(&mut samples) {
            let Ok(value) = subject else { continue };
            match measure(value, index).await {
                Ok(sample) => samples.push(sample),
                Err(error) => *subject = Err(error),
            }
        }
    }
    subjects.into_iter().zip(samples).map(|(subject, samples)| subject.map(|_| samples)).collect()
}

pub async fn measure_startup_and_exit(environments: &[Environment<'_>], columns: &mut [Column]) {
    let results = measure_interleaved(environments.iter().map(Ok).collect(), START_COUNT, async |environment, _| {
        let mut session = environment.start_session().await?;
        sleep(Duration::from_millis(50)).await;
        let close_time = Instant::now();
        session.server.close_stdin();
        let exit_time = timeout(EXIT_TIMEOUT, session.server.child.wait()).await.map(|_| close_time.elapsed());
        session.kill_server().await?;
        Ok((session.startup_time, exit_time.ok()))
    });
    for (result, column) in results.await.into_iter().zip(columns) {
        let mut exit_times: Vec<_> = result.iter().flatten().filter_map(|(_, exit_time)| *exit_time).collect();
        column.set_result("Spawn to `initialize`", result.map(|times| format_median(times.iter().map(|it| it.0))));
        let has_exited = exit_times.len() > START_COUNT / 2;
        exit_times.resize(START_COUNT, EXIT_TIMEOUT);
        let exit_time = format_median(exit_times);
        column.set_cell("EOF to exit", if has_exited { exit_time } else { format!("over {exit_time}") });
    }
}

/// Waits for the work that follows start-up, such as reading each chat's history at the platform's rate limit.
pub async fn wait_until_idle(pid: u32) {
    for _ in 0..10 {
        let initial_wakeups = count_wakeups(pid);
        sleep(Duration::from_millis(1100)).await;
        if count_wakeups(pid).saturating_sub(initial_wakeups) < 30 {
            break;
        }
    }
}

pub async fn measure_idle(pid: u32, column: &mut Column) {
    let initial_wakeups = count_wakeups(pid);
    sleep(Duration::from_secs(3)).await;
    column.set_cell("Idle memory", format_resident_memory(pid));
    column.set_cell("Wake-ups in 3 idle seconds", count_wakeups(pid).saturating_sub(initial_wakeups).to_string());
}

/// Records the median time of each command, from spawn to exit. Its arguments are separated by spaces, and
/// `scenario` is appended to the row labels.
pub async fn measure_commands(environment: &Environment<'_>, commands: &[&str], scenario: &str, column: &mut Column) {
    for command in commands {
        let arguments: Vec<_> = command.split(' ').collect();
        let run_command = async |_| {
            let start = Instant::now();
            environment.run_command(&arguments).await.map(|_| start.elapsed())
        };
        let result = measure_repeatedly(5, run_command).await;
        let is_id = |word: &&str| word.ends_with(|character: char| character.is_ascii_digit());
        let label: Vec<_> = arguments.iter().map(|word| if is_id(word) { "ID" } else { word }).collect();
        column.set_result(format!("`{}`, {scenario}", label.join(" ")), result.map(format_median));
    }
}

pub async fn measure_repeatedly<T>(count: u64, mut measure: impl AsyncFnMut(u64) -> Result<T>) -> Result<Vec<T>> {
    let mut samples = Vec::new();
    for index in 0..count {
        samples.push(measure(index).await?);
    }
    Ok(samples)
}

/// The cost of one operation.
pub struct Usage {
    wall_time: Duration,
    server_cpu_time: Duration,
    /// This process runs the platform's fake and the MCP client.
    fake_cpu_time: Duration,
}

pub async fn measure_usage(server_pid: u32, operation: impl Future<Output = Result<()>>) -> Result<Usage> {
    let read_cpu_times = || [server_pid, std::process::id()].map(read_cpu_time);
    let ([server_start, fake_start], start) = (read_cpu_times(), Instant::now());
    operation.await?;
    let wall_time = start.elapsed();
    // The kernel updates a thread's CPU time when the thread blocks.
    sleep(Duration::from_millis(2)).await;
    let [server_end, fake_end] = read_cpu_times();
    let (server_cpu_time, fake_cpu_time) =
        (server_end.saturating_sub(server_start), fake_end.saturating_sub(fake_start));
    Ok(Usage { wall_time, server_cpu_time, fake_cpu_time })
}

pub fn format_usage(samples: Vec<Usage>) -> String {
    let format_field = |get_field: fn(&Usage) -> Duration| format_median(samples.iter().map(get_field));
    let cpu_times = format!("{} + {}", format_field(|it| it.server_cpu_time), format_field(|it| it.fake_cpu_time));
    format!("{} (CPU {})", format_field(|it| it.wall_time), cpu_times.replace(" ms", ""))
}

/// Returns the user and system time of the live threads.
pub fn read_cpu_time(pid: u32) -> Duration {
    let read_nanos = |thread: PathBuf| -> Option<u64> {
        fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok()
    };
    Duration::from_nanos(list_threads(pid).filter_map(read_nanos).sum())
}

pub fn format_resident_memory(pid: u32) -> String {
    format!("{} ({} private)", format_memory(pid, "VmRSS"), format_memory(pid, "RssAnon"))
}

pub fn format_peak_memory(pid: u32) -> String {
    format_memory(pid, "VmHWM")
}

fn format_memory(pid: u32, field: &str) -> String {
    read_status_field(Path::new(&format!("/proc/{pid}")), field)
        .map_or("?".into(), |kilobytes| format!("{:.1} MB", kilobytes as f64 / 1024.0))
}

fn count_wakeups(pid: u32) -> u64 {
    list_threads(pid).filter_map(|thread| read_status_field(&thread, "voluntary_ctxt_switches")).sum()
}

fn list_threads(pid: u32) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten().map(|thread| thread.path())
}

fn read_status_field(directory: &Path, name: &str) -> Option<u64> {
    let status = fs::read_to_string(directory.join("status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().nth(1)?.parse().ok())
}
