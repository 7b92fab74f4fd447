//! The seeded soak test of the host: it, its server and its agents are killed while messages arrive.

use std::collections::BTreeMap;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::webhook_integration::{create_fixture, find_server_pid};
use super::{AGENT_FLAGS, Host, install_scripted_agents, list_live_agents};
use crate::soak::{SoakConfig, open_database};
use crate::support::wait_until;
use crate::webhook::{WebhookFixture, expect_accepted};

const CHAT_COUNT: usize = 4;
const MAX_MESSAGES_PER_ROUND: usize = 12;

async fn start_host(fixture: &WebhookFixture, [flag, agent]: [&str; 2]) -> Host {
    let host = Host::start(fixture, &["--channels", "webhook", "--max-agents", "3", flag, agent]);
    host.wait_for_output("Listening to 'webhook'").await;
    fixture.wait_until_listening().await;
    host
}

/// Counts how often each message is in the sessions that the agents have stored.
fn count_prompts(fixture: &WebhookFixture) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for entry in std::fs::read_dir(fixture.root().join("home/agent-sessions")).unwrap().flatten() {
        let history: Vec<String> = serde_json::from_slice(&std::fs::read(entry.path()).unwrap()).unwrap();
        history.into_iter().for_each(|text| *counts.entry(text).or_default() += 1);
    }
    counts
}

#[tokio::test]
async fn soak_loses_no_turn_and_repeats_none_under_kills() {
    let config = SoakConfig::from_env();
    for flags in AGENT_FLAGS {
        let (mut fixture, mut random, mut texts) =
            (create_fixture(), fastrand::Rng::with_seed(config.seed), Vec::new());
        install_scripted_agents(&mut fixture);
        let mut host = start_host(&fixture, flags).await;
        let count_events = |states: &str| -> usize {
            let query = format!("SELECT count(*) FROM events WHERE status IN ({states})");
            open_database(&fixture).query_row(&query, [], |row| row.get(0)).unwrap()
        };
        // The states are those of `EventStatus`: answered, and failed.
        let (count_ended, count_failed) = (|| count_events("3, 6"), || count_events("6"));
        for round in 0..config.kill_count {
            let earlier_count = count_ended();
            for _ in 0..random.usize(1..=MAX_MESSAGES_PER_ROUND) {
                let text = format!("pause {} && message {}", random.u8(..200), texts.len());
                let chat_id = random.usize(..CHAT_COUNT).to_string();
                expect_accepted(fixture.post().json(&json!({ "text": text, "chat_id": chat_id }))).await;
                texts.push(text);
            }
            wait_until("a turn to end", async || count_ended() > earlier_count).await;
            let server = find_server_pid(&host);
            match round % 3 {
                0 => {
                    let _ = random.choice(list_live_agents(&fixture)).map(|pid| kill_process(pid, Signal::KILL));
                }
                1 => {
                    kill_process(server, Signal::KILL).unwrap();
                    super::wait_for_process_exit(server).await;
                    fixture.wait_until_listening().await;
                }
                _ => {
                    host.child.kill().await.unwrap();
                    super::wait_for_process_exit(server).await;
                    host = start_host(&fixture, flags).await;
                }
            }
        }
        wait_until("every event to be answered or failed", async || count_ended() == texts.len()).await;
        host.stop().await;
        let counts = count_prompts(&fixture);
        assert!(counts.values().all(|&count| count == 1), "a turn was repeated: {counts:?}");
        let unseen_count = texts.iter().filter(|text| !counts.contains_key(*text)).count();
        assert!(
            unseen_count <= count_failed(),
            "{unseen_count} events reached no agent, but {} failed",
            count_failed()
        );
        assert!(count_failed() <= 3 * config.kill_count, "{} events failed, more than were running", count_failed());
    }
}
