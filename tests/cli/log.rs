//! `log`: its table, filters and `--follow`, and the retention of audit records.

use std::process::Stdio;

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{collect_field, post_to_chat, run_json};
use crate::support::{assert_contains, run_with_timeout, wait_until};
use crate::webhook::{TOKEN, WebhookFixture, expect_status};

#[tokio::test]
async fn log_prints_header_and_aligned_columns() {
    let webhook = WebhookFixture::new(&[]);
    assert_eq!(webhook.run(&["log"]).await, "Nothing has arrived yet.");
    let _listener = webhook.start_listener().await;
    post_to_chat(&webhook, TOKEN, "deploys", "first\nline \x1b[2J").await;
    let long_chat_id = "846209781206941736:846209781206941737";
    post_to_chat(&webhook, TOKEN, long_chat_id, "second").await;
    let table = webhook.run(&["log"]).await;
    let [header, first_row, second_row] = table.lines().collect::<Vec<_>>()[..] else { panic!("{table}") };
    assert_eq!(header.split_whitespace().collect::<Vec<_>>(), ["TIME", "ID", "STATE", "SENDER", "CHAT", "DETAILS"]);
    for (row, column, expected) in [
        (first_row, "STATE", "queued"),
        (first_row, "CHAT", "deploys"),
        (first_row, "DETAILS", "first line  [2J"),
        (second_row, "CHAT", long_chat_id),
        (second_row, "DETAILS", "second"),
    ] {
        assert!(row[header.find(column).unwrap()..].starts_with(expected), "{table}");
    }
    assert!(webhook.run(&["log", "-n", "0"]).await.ends_with("DETAILS"));
}

#[tokio::test]
async fn since_applies_utc_offset() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    post_to_chat(&webhook, TOKEN, "deploys", "one").await;
    let entries = run_json(&webhook, &["log"]).await;
    let clock_time = collect_field(&entries, "at")[0].trim_end_matches('Z');
    for (offset, expected_count) in [("+02:00", 1), ("Z", 1), ("", 1), ("-02:00", 0)] {
        let entries = run_json(&webhook, &["log", "--since", &format!("{clock_time}{offset}")]).await;
        assert_eq!(collect_field(&entries, "text").len(), expected_count, "offset {offset:?}");
    }
}

#[tokio::test]
async fn log_filters_apply_before_limit() {
    let webhook = WebhookFixture::new(&[]);
    let ci_token = webhook.run(&["access", "add", "ci"]).await;
    let _listener = webhook.start_listener().await;
    let discarded_id = post_to_chat(&webhook, &ci_token, "builds", "one").await;
    post_to_chat(&webhook, TOKEN, "deploys", "two").await;
    post_to_chat(&webhook, TOKEN, "deploys-2", "three").await;
    webhook.run(&["discard", &discarded_id]).await;
    expect_status(401, webhook.post_unauthenticated("/").body("rejected")).await;
    webhook.wait_for_log("dropped").await;

    for (filter, expected) in [
        (&["--sender", "ci", "-n", "1"][..], &["one"][..]),
        (&["--chat", "deploys"], &["two"]),
        (&["--chat", "-100"], &[]),
        (&["--state", "Queued,discarded"], &["one", "two", "three"]),
        (&["--state", "queued", "-n", "1"], &["three"]),
        (&["--state", "dropped"], &[""]),
        (&["--state", "queued", "--since", "1h"], &["two", "three"]),
        (&["--state", "queued", "--since", "2020-01-31"], &["two", "three"]),
        (&["--state", "queued", "--since", "2020-01-31 09:00"], &["two", "three"]),
        (&["--since", "9000-01-31T09:00:00Z"], &[]),
    ] {
        let entries = run_json(&webhook, &[&["log"], filter].concat()).await;
        assert_eq!(collect_field(&entries, "text"), expected, "{filter:?}");
    }
    assert_eq!(webhook.run(&["log", "--sender", "nobody"]).await, "No entry matches.");
    for (filter, expected) in [(["--state", "qeued"], "'queued'"), (["--since", "yesterday"], "such as 2h")] {
        let output = webhook.try_run(&[&["log"], &filter[..]].concat()).await;
        assert_eq!(output.code, Some(2));
        assert_contains(&output.stderr, expected);
    }
}

#[tokio::test]
async fn follow_prints_each_change_once_and_exits_when_pipe_closes() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let first_id = webhook.post_text("first").await;
    let args = ["log", "--follow", "--json", "--state", "queued,discarded"];
    let mut follower = webhook.build_command().args(args).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    let mut read_entry = async || {
        let line = run_with_timeout("a log entry", lines.next_line()).await.unwrap().unwrap();
        let entry: Value = serde_json::from_str(&line).unwrap();
        format!("{}: {}", entry["state"].as_str().unwrap(), entry["text"].as_str().unwrap())
    };
    assert_eq!(read_entry().await, "queued: first");
    webhook.post_text("second").await;
    assert_eq!(read_entry().await, "queued: second");
    webhook.run(&["discard", &first_id]).await;
    assert_eq!(read_entry().await, "discarded: first");

    drop(lines);
    webhook.post_text("third").await;
    assert!(run_with_timeout("`log --follow` to exit", follower.wait()).await.unwrap().success());
}

#[tokio::test]
async fn audit_records_outlast_events_until_90_days() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("SLUICE_LOG_EVENTS", 1);
    let listener = webhook.start_listener().await;
    for text in ["one", "two", "three"] {
        webhook.run(&["discard", &webhook.post_text(text).await]).await;
    }
    listener.kill().await;
    let database = rusqlite::Connection::open(webhook.state_directory.join("store/sluice.db")).unwrap();
    database.execute("UPDATE audit_records SET at = at - iif(id = 1, 91, 89) * 86400000", []).unwrap();

    let _listener = webhook.start_listener().await;
    wait_until("the log to be pruned", async || run_json(&webhook, &["log"]).await.as_array().unwrap().len() == 3)
        .await;
    let entries = run_json(&webhook, &["log"]).await;
    assert_eq!(collect_field(&entries, "kind"), ["audit", "audit", "event"]);
    assert_eq!(collect_field(&entries, "sender")[0], "terminal");
    assert_eq!(
        collect_field(&entries, "text"),
        ["discarded 1 waiting event: 2", "discarded 1 waiting event: 3", "three"]
    );
}
