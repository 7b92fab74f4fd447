//! The seeded soak test: sessions start, stall, exit and are killed while messages arrive. It is short by default;
//! `cargo xtask soak` runs it at full length.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use sluice_host::event::Event;

use crate::support::{Session, TEST_TIMEOUT, TestEnv, run_with_timeout, wait_for_value, wait_until};

const CHAT_COUNT: u32 = 4;
/// One of this many kills is inside a write transaction.
pub const TRANSACTION_KILL_INTERVAL: usize = 3;
/// A commit that stores a message changes at least three pages, and writes a header before each.
pub const MIN_WRITES_PER_COMMIT: usize = 6;
/// The warning of a receiver that delivers a live message although its chat's history is slow or failing.
const INCOMPLETE_HISTORY_WARNING: &str = "is incomplete, so a missed message may arrive late";

pub struct SoakConfig {
    pub seed: u64,
    message_count: usize,
    pub kill_count: usize,
    /// The length of the platform outage in the outbound soak.
    pub outage_duration: Duration,
}

impl SoakConfig {
    pub fn from_env() -> Self {
        let read_variable = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
        Self {
            seed: read_variable("SOAK_SEED", 1) as u64,
            message_count: read_variable("SOAK_MESSAGES", 300),
            kill_count: read_variable("SOAK_KILLS", 6),
            outage_duration: Duration::from_secs(read_variable("SOAK_OUTAGE_SECONDS", 2) as u64),
        }
    }
}

/// The channel under test.
pub trait SoakTarget {
    fn test_env(&self) -> &TestEnv;
    /// Sends `text` to `chat` as an authorized sender, and returns after the platform has accepted it.
    async fn send_authorized(&self, chat: u32, text: &str);
    async fn send_unauthorized(&self, text: &str);
    /// Enables or disables random platform failures.
    fn set_fault_injection(&self, is_enabled: bool);
}

/// The events that the hosts have received.
#[derive(Default)]
struct DeliveryLog {
    /// The `event_id` and delivery count of each message text.
    received: HashMap<String, (String, usize)>,
    /// For each event ID, how often it was still unsent in the store when a session exited.
    in_flight: HashMap<String, usize>,
    /// The `chat_id` and the text of each message that was stored after a later message of its chat.
    late_messages: HashSet<(String, String)>,
}

impl DeliveryLog {
    fn record_in_flight(&mut self, test_env: &TestEnv) {
        list_unsent_event_ids(test_env).into_iter().for_each(|id| *self.in_flight.entry(id).or_default() += 1);
    }

    fn record_events(&mut self, events: Vec<Event>) {
        let mut last_index_by_chat = HashMap::new();
        for mut event in events {
            assert!(!event.content.contains("unauthorized"), "an unauthorized message was delivered");
            let numbers: Vec<usize> = event.content.split(' ').filter_map(|word| word.parse().ok()).collect();
            let id = event.meta.remove("event_id").unwrap();
            if let Some((last_index, last_id)) = last_index_by_chat.insert(numbers[0], (numbers[1], id.clone())) {
                assert!(
                    last_index < numbers[1] || last_id.parse::<u64>().unwrap() < id.parse().unwrap(),
                    "{:?} (event {id}) was delivered after message {last_index} (event {last_id})",
                    event.content
                );
                if last_index >= numbers[1] {
                    self.late_messages.insert((event.meta["chat_id"].clone(), event.content.clone()));
                }
            }
            let (first_id, count) =
                self.received.entry(format!("{} {}", numbers[0], numbers[1])).or_insert((id.clone(), 0));
            assert_eq!(*first_id, id, "a duplicate has a different event_id");
            *count += 1;
        }
    }
}

pub fn open_database(test_env: &TestEnv) -> rusqlite::Connection {
    let database = rusqlite::Connection::open(test_env.state_directory.join("store/sluice.db")).unwrap();
    database.busy_timeout(Duration::from_millis(20)).unwrap();
    database
}

fn list_unsent_event_ids(test_env: &TestEnv) -> HashSet<String> {
    let database = open_database(test_env);
    let mut query = database.prepare("SELECT id FROM events WHERE status = 0").unwrap();
    query.query_map([], |row| row.get::<_, i64>(0)).unwrap().map(|id| id.unwrap().to_string()).collect()
}

async fn get_receiver_pid(test_env: &TestEnv) -> Option<u64> {
    let queue = test_env.get_status().await["queues"][0].take();
    queue["receiver"].as_u64().filter(|_| queue["receiving"].is_string())
}

/// The environment of `target` must have the transaction blocker.
pub async fn run_soak(target: &impl SoakTarget, config: &SoakConfig) {
    let (test_env, mut random, mut delivery_log) =
        (target.test_env(), fastrand::Rng::with_seed(config.seed), DeliveryLog::default());
    let mut sessions: Vec<Session> = vec![start_session(test_env).await];
    wait_for_value("a receiver", async || get_receiver_pid(test_env).await).await;
    let (mut sent_count, mut kill_count, mut failover_times) = (0, 0, Vec::new());
    let mut transaction_kill_count = 0;
    while sent_count < config.message_count || kill_count < config.kill_count {
        // Some rounds inject no failures, so that they measure only the failover time.
        let is_fault_free = random.u8(..4) == 0;
        target.set_fault_injection(!is_fault_free);
        while sessions.len() < random.usize(2..5) {
            sessions.push(start_session(test_env).await);
        }
        random.choice(&sessions).unwrap().server.set_read_enabled(random.u8(..3) > 0);
        for _ in 0..random.usize(1..=2 * config.message_count / config.kill_count) {
            sent_count += 1;
            let chat = random.u32(..CHAT_COUNT);
            target.send_authorized(chat, &format!("{chat} {sent_count}")).await;
            if random.u8(..10) == 0 {
                target.send_unauthorized("unauthorized").await;
            }
            if random.u8(..8) == 0 {
                tokio::time::sleep(Duration::from_millis(random.u64(..8))).await;
            }
        }

        if (kill_count + 1) / TRANSACTION_KILL_INTERVAL > transaction_kill_count {
            target.set_fault_injection(false);
            let pid = wait_for_value("a receiver", async || get_receiver_pid(test_env).await).await;
            let receiver = sessions.extract_if(.., |session| u64::from(session.pid) == pid).next().unwrap();
            let blocked = test_env.block_in_transaction(&receiver, random.usize(1..=MIN_WRITES_PER_COMMIT));
            let kill_receiver = async {
                blocked.await;
                // The receiver holds the write lock, which blocks rerouting.
                delivery_log.record_in_flight(test_env);
                delivery_log.record_events(receiver.kill().await);
            };
            (sent_count, kill_count, transaction_kill_count) =
                (sent_count + 1, kill_count + 1, transaction_kill_count + 1);
            let text = format!("1 {sent_count}");
            tokio::join!(target.send_authorized(1, &text), kill_receiver);
            continue;
        }
        let index = if random.bool() { 0 } else { random.usize(..sessions.len()) };
        let terminated = sessions.remove(index);
        let (pid, should_kill) = (u64::from(terminated.pid), random.u8(..5) > 0);
        let was_receiver = is_fault_free && get_receiver_pid(test_env).await == Some(pid);
        // The write lock blocks rerouting, so that the unsent events can be listed before they are redelivered.
        let database = open_database(test_env);
        wait_until("the write lock", async || database.execute_batch("BEGIN IMMEDIATE").is_ok()).await;
        kill_count += usize::from(should_kill);
        delivery_log.record_events(if should_kill { terminated.kill().await } else { terminated.close().await });
        delivery_log.record_in_flight(test_env);
        drop(database);
        let exit_time = Instant::now();
        if was_receiver {
            // Polls without backoff, which would inflate the measured time.
            run_with_timeout("another session to become the receiver", async {
                while get_receiver_pid(test_env).await.is_none_or(|new_pid| new_pid == pid) {}
            })
            .await;
            failover_times.push(exit_time.elapsed());
        }
    }

    target.set_fault_injection(false);
    sessions.iter().for_each(|session| session.server.set_read_enabled(true));
    let count_stored_events =
        async || test_env.run(&["log", "--json", "-n", "1000000"]).await.matches("\"kind\": \"event\"").count();
    let mut progress = (0, Instant::now());
    while progress.0 < sent_count {
        progress = Some(count_stored_events().await)
            .filter(|&count| count > progress.0)
            .map_or(progress, |count| (count, Instant::now()));
        assert!(progress.1.elapsed() < TEST_TIMEOUT, "only {} of {sent_count} messages were stored", progress.0);
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    test_env.wait_until_queue_empty().await;
    wait_until("one second in which all processes are idle", async || {
        let read_ticks = || sessions.iter().map(|session| session.read_cpu_ticks()).sum::<u64>();
        let before = read_ticks();
        tokio::time::sleep(Duration::from_secs(1)).await;
        read_ticks() - before < 10
    })
    .await;
    for session in sessions {
        delivery_log.record_events(session.close().await);
    }
    assert_eq!(test_env.get_status().await["processes"], serde_json::json!([]));

    assert_eq!(delivery_log.received.len(), sent_count, "messages were lost");
    for (text, (id, count)) in &delivery_log.received {
        assert!(
            *count <= 1 + delivery_log.in_flight.get(id).unwrap_or(&0),
            "{text:?} was delivered {count} times, although it was not in flight"
        );
    }
    let log_files = std::fs::read_dir(test_env.ensure_directory("logs")).unwrap().flatten();
    let logs: Vec<_> = log_files.map(|file| std::fs::read_to_string(file.path()).unwrap()).collect();
    for (chat_id, text) in &delivery_log.late_messages {
        let warning = format!("{} {INCOMPLETE_HISTORY_WARNING}", chat_id.split(':').next().unwrap());
        assert!(logs.iter().any(|log| log.contains(&warning)), "{text:?} was out of order without a warning");
    }
    let duplicate_count: usize = delivery_log.received.values().map(|(_, count)| count - 1).sum();
    failover_times.sort();
    println!(
        "{}: {sent_count} messages, {kill_count} kills ({transaction_kill_count} in a transaction), 0 lost, {} late, {duplicate_count} duplicated; {} failovers timed, median {:?}, longest {:?}",
        test_env.binary.file_name().unwrap().display(),
        delivery_log.late_messages.len(),
        failover_times.len(),
        failover_times.get(failover_times.len() / 2).copied().unwrap_or_default(),
        failover_times.last().copied().unwrap_or_default(),
    );
}

/// Starts a session and completes one ping round trip.
async fn start_session(test_env: &TestEnv) -> Session {
    let session = test_env.build_session().start().await;
    session.server.request("ping", serde_json::json!({})).await.unwrap();
    session
}
