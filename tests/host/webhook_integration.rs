//! The host with `sluice-webhook`: no event is lost, merged into a digest, or dequeued without a turn.

use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::{
    BLOCKING_ECHO, ECHO, Host, USER, parse_pid, read_turns, unblock_turns, wait_for_process_exit, wait_for_turns,
    write_file,
};
use crate::support::{assert_not_contains, wait_until};
use crate::webhook::{TOKEN, WebhookFixture, expect_accepted};

/// The user's settings define only the port of `webhook`.
pub(super) fn create_fixture() -> WebhookFixture {
    let fixture = WebhookFixture::new(&[]);
    write_file(&fixture, USER, json!({ "mcpServers": { "webhook": { "args": fixture.flags } } }).to_string());
    fixture
}

async fn start_host(fixture: &WebhookFixture, agent: &str) -> Host {
    let host = Host::start(fixture, &["--channels", "webhook", "--exec", agent]);
    host.wait_for_output("Listening to 'webhook'").await;
    fixture.wait_until_listening().await;
    host
}

async fn post_events(fixture: &WebhookFixture, count: usize) -> Vec<String> {
    let texts: Vec<_> = (0..count).map(|index| format!("event {index}")).collect();
    for (index, text) in texts.iter().enumerate() {
        expect_accepted(fixture.post().json(&json!({ "text": text, "chat_id": format!("c{}", index % 7) }))).await;
    }
    texts
}

/// An empty queue shows only that the last turn has started.
async fn wait_for_replies(host: &Host, count: usize) {
    for count in 1..=count {
        let has_replies = async || host.read_transcript().matches("Replied through").count() >= count;
        wait_until(&format!("{count} replies"), has_replies).await;
    }
}

fn assert_no_discarded_input(transcript: &str) {
    assert_not_contains(transcript, "Dropped");
    assert_not_contains(transcript, "Ignored");
}

/// Returns the PID of the `sluice-webhook` child of `host`.
pub(super) fn find_server_pid(host: &Host) -> rustix::process::Pid {
    let id = host.child.id().unwrap();
    let parse_parent_pid = |stat: &str| stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok();
    let processes = std::fs::read_dir("/proc").unwrap().flatten();
    let mut stats = processes.filter_map(|process| std::fs::read_to_string(process.path().join("stat")).ok());
    let stat = stats.find(|stat| stat.contains("(sluice-webhook)") && parse_parent_pid(stat) == Some(id)).unwrap();
    parse_pid(stat.split(' ').next().unwrap())
}

#[tokio::test]
async fn burst_during_turn_gets_one_turn_and_reply_per_event() {
    let fixture = create_fixture();
    let host = start_host(&fixture, BLOCKING_ECHO).await;
    let mut replies = fixture.subscribe(TOKEN, None).await;
    fixture.post_text("long").await;
    wait_for_turns(&fixture, 1).await;
    let texts = post_events(&fixture, 1000).await;
    assert_eq!(read_turns(&fixture), ["long"]);

    unblock_turns(&fixture);
    assert_eq!(replies.receive_text().await, "long");
    for (index, text) in texts.iter().enumerate() {
        let reply = replies.next().await.unwrap().data;
        assert_eq!((&reply["chat_id"], &reply["text"]), (&json!(format!("c{}", index % 7)), &json!(text)));
    }
    fixture.wait_until_queue_empty().await;
    assert_no_discarded_input(&host.stop().await);
    assert_eq!(read_turns(&fixture)[1..], texts);
}

#[tokio::test]
async fn restarted_host_logs_interrupted_turn_as_failed_and_runs_later_ones() {
    for signal in [Signal::TERM, Signal::KILL] {
        let fixture = create_fixture();
        let mut first = start_host(&fixture, BLOCKING_ECHO).await;
        unblock_turns(&fixture);
        fixture.post_text("finished").await;
        wait_for_replies(&first, 1).await;
        std::fs::remove_file(fixture.root().join("project/go")).unwrap();
        let texts = post_events(&fixture, 40).await;
        wait_for_turns(&fixture, 2).await;
        let server = find_server_pid(&first);
        first.send_signal(signal);
        first.child.wait().await.unwrap();
        wait_for_process_exit(server).await;

        unblock_turns(&fixture);
        let second = start_host(&fixture, BLOCKING_ECHO).await;
        wait_for_replies(&second, texts.len() - 1).await;
        second.stop().await;
        assert_eq!(read_turns(&fixture)[1..], texts);
        assert_eq!(list_failed_events(&fixture).await, ["event 0"]);
    }
}

async fn list_failed_events(fixture: &WebhookFixture) -> Vec<Value> {
    let entries = fixture.get_log().await.into_iter();
    entries
        .filter(|entry| entry["kind"] == "event" && entry["state"] == "failed")
        .map(|mut it| it["text"].take())
        .collect()
}

#[tokio::test]
async fn missing_exec_program_leaves_events_queued_and_failed_turn_is_logged() {
    let fixture = create_fixture();
    let host = start_host(&fixture, &format!("./shell -c '{ECHO} | tee -a turns | grep -v 1'")).await;
    let texts = post_events(&fixture, 3).await;
    fixture.wait_for_status("a program in --exec is missing or not executable").await;

    std::os::unix::fs::symlink("/bin/sh", fixture.root().join("project/shell")).unwrap();
    wait_for_replies(&host, 2).await;
    fixture.wait_for_log("the command failed (exit status: 1)").await;
    host.stop().await;
    let mut turns = read_turns(&fixture);
    turns.sort();
    assert_eq!((turns, list_failed_events(&fixture).await), (texts, vec![json!("event 1")]));
}

#[tokio::test]
async fn server_kill_during_turn_loses_and_repeats_no_event() {
    let fixture = create_fixture();
    let host = start_host(&fixture, BLOCKING_ECHO).await;
    let texts = post_events(&fixture, 50).await;
    wait_for_turns(&fixture, 1).await;
    kill_process(find_server_pid(&host), Signal::KILL).unwrap();
    host.wait_for_output("'webhook' stopped").await;
    fixture.wait_until_listening().await;
    // The restarted server reports the turn as interrupted, until the host sends its answer.
    fixture.wait_for_log("failed").await;
    let mut replies = fixture.subscribe(TOKEN, None).await;
    unblock_turns(&fixture);
    for text in &texts {
        assert_eq!(replies.receive_text().await, *text);
    }
    fixture.wait_until_queue_empty().await;
    assert_no_discarded_input(&host.stop().await);
    assert_eq!(read_turns(&fixture), texts);
}

#[tokio::test]
async fn events_rejected_by_policy_stay_queued() {
    let fixture = create_fixture();
    let _listener = fixture.start_listener().await;
    fixture.post_text("kept").await;
    let direct = json!({ "args": fixture.flags, "env": { "SLUICE_CHANNEL": "on" } });
    // A launcher such as `docker run` does not forward the host's environment.
    let wrapped = json!({ "command": "env", "args": ["-u", "SLUICE_CHANNEL", fixture.binary, fixture.flags[0], fixture.flags[1]] });
    let make_settings =
        |definition: &Value, enabled| json!({ "mcpServers": { "webhook": definition }, "channelsEnabled": enabled });
    for (settings, flags, expects_standby) in [
        (make_settings(&direct, true), "", true),
        (make_settings(&direct, false), "--channels webhook", true),
        (make_settings(&direct, true), "--channels webhook --permission-mode bypassPermissions", true),
        (make_settings(&wrapped, true), "", false),
    ] {
        write_file(&fixture, USER, settings.to_string());
        let host =
            Host::start(&fixture, &["--exec", ECHO].into_iter().chain(flags.split_whitespace()).collect::<Vec<_>>());
        host.wait_for_output("Not listening to 'webhook'").await;
        match expects_standby {
            true => fixture.wait_for_status("SLUICE_CHANNEL is off").await,
            false => host.wait_for_output("Dropped a message from 'webhook'").await,
        };
        assert_not_contains(&host.stop().await, "kept");
    }
    assert_eq!(fixture.start_session().await.receive_text().await, "kept");
}

#[tokio::test]
async fn console_lists_and_calls_webhook_tools() {
    let fixture = create_fixture();
    let mut host = Host::start(&fixture, &["--channels", "webhook"]);
    host.wait_for_output("Listening to 'webhook'").await;
    fixture.wait_until_listening().await;
    let mut replies = fixture.subscribe(TOKEN, None).await;
    post_events(&fixture, 1).await;
    host.wait_for_output("</channel>").await;
    host.type_line("/tools").await;
    host.wait_for_output("webhook reply (chat_id, text): Reply to a webhook event").await;
    host.type_line(r#"/call webhook reply {"chat_id": "c0", "text": " "}"#).await;
    host.wait_for_output("error: chat_id and text must not be blank").await;
    host.type_line("on it").await;
    assert_eq!(replies.receive_text().await, "on it");
    fixture.wait_until_queue_empty().await;
    host.stop().await;
}
