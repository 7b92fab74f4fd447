//! Several processes that share one state directory.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Signal, kill_process_group};
use serde_json::json;

use super::{TOKEN, WebhookFixture, expect_accepted, expect_status};
use crate::support::{Session, assert_contains, find_free_port, wait_for_value, wait_until};

#[tokio::test]
async fn second_session_becomes_receiver_after_first_exits() {
    let webhook = WebhookFixture::new(&["--enable-reply"]);
    let mut first = webhook.start_session().await;
    let mut second = webhook.start_session().await;
    assert_eq!(webhook.get_status().await["queues"][0]["receiver"], first.pid);
    webhook.post_text("for the first").await;
    assert_eq!(first.receive_text().await, "for the first");

    let mut stream = webhook.subscribe(TOKEN, None).await;
    second.call_tool("reply", json!({ "chat_id": "c", "text": "from the second" })).await;
    assert_eq!(stream.receive_text().await, "from the second");

    webhook.wait_until_queue_empty().await;
    first.server.set_manual_ping_response(true);
    webhook.post_text("in flight").await;
    first.kill().await;
    assert_eq!(second.receive_text().await, "in flight");
    webhook.wait_until_listening().await;
    webhook.post_text("after").await;
    assert_eq!(second.receive_text().await, "after");
}

#[tokio::test]
async fn events_of_killed_non_receiver_session_are_rerouted() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let (mut first, mut second) = (webhook.start_session().await, webhook.start_session().await);
    webhook.post_text("read").await;
    first.receive_text().await;
    webhook.wait_until_queue_empty().await;
    first.server.set_manual_ping_response(true);
    webhook.post_text("unconfirmed").await;
    first.receive_text().await;
    first.kill().await;
    assert_eq!(second.receive_text().await, "unconfirmed");
}

#[tokio::test]
async fn post_selects_session_by_name_and_waits_for_it() {
    let webhook = WebhookFixture::new(&[]);
    let mut api = webhook.build_session().project("api").start().await;
    let mut same_name = webhook.build_session().project("other/api").start().await;
    webhook.wait_until_listening().await;
    for name in ["docs", "API-2", "api"] {
        expect_accepted(webhook.post_unauthenticated(&format!("/?session={name}")).bearer_auth(TOKEN).body(name)).await;
    }
    assert_eq!([api.receive_text().await, same_name.receive_text().await], ["api", "API-2"]);
    webhook.wait_for_status("1 with no session to go to").await;
    assert_eq!(webhook.build_session().args(&["--session-name", "docs"]).start().await.receive_text().await, "docs");
}

#[tokio::test]
async fn twenty_sessions_receive_own_events() {
    let webhook = WebhookFixture::new(&[]);
    let names: Vec<_> = (0..20).map(|n| format!("p{n}")).collect();
    let mut sessions = join_all(names.iter().map(|name| webhook.build_session().project(name).start())).await;
    webhook.wait_until_listening().await;
    join_all(names.iter().map(|name| {
        expect_accepted(
            webhook.post_unauthenticated(&format!("/?session={name}")).bearer_auth(TOKEN).body(name.clone()),
        )
    }))
    .await;
    for (session, name) in sessions.iter_mut().zip(&names) {
        assert_eq!(session.receive_text().await, *name);
        assert_eq!(session.drain_messages().await, []);
    }
}

#[tokio::test]
async fn only_session_does_not_poll_after_peer_exits() {
    let webhook = WebhookFixture::new(&[]);
    let session = webhook.start_session().await;
    let _standby = webhook.build_session().env("SLUICE_CHANNEL", "off").start().await;
    webhook.start_session().await.kill().await;
    wait_until("two seconds in which the process does not wake", async || {
        let before = session.count_context_switches();
        tokio::time::sleep(Duration::from_secs(2)).await;
        session.count_context_switches() == before
    })
    .await;
}

#[tokio::test]
async fn stopped_receiver_is_resumed_by_peer() {
    let webhook = WebhookFixture::new(&[]);
    let receiver = webhook.start_session().await;
    let mut other = webhook.build_session().project("other").start().await;
    receiver.send_signal(Signal::STOP);
    expect_accepted(webhook.post_unauthenticated("/?session=other").bearer_auth(TOKEN).body("served")).await;
    assert_eq!(other.receive_text().await, "served");
}

#[tokio::test]
async fn only_process_stopped_in_write_transaction_is_resumed_by_new_session() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.install_transaction_blocker();
    let listener = webhook.start_listener().await;
    let blocked = webhook.block_in_transaction(&listener, 1);
    let start_session = async {
        blocked.await;
        listener.suspend().await;
        webhook.unblock_transactions();
        webhook.build_session().initialize().await
    };
    let post = || webhook.post().header("Idempotency-Key", "1").body("served").send();
    let post_until_accepted =
        wait_until("a post to be accepted", async || post().await.is_ok_and(|response| response.status() == 200));
    let (mut session, ()) = tokio::join!(start_session, post_until_accepted);
    assert_eq!(session.receive_text().await, "served");
}

#[tokio::test]
async fn stopping_process_group_of_only_host_queues_events_until_it_resumes() {
    let webhook = WebhookFixture::new(&[]);
    let mut builder = webhook.build_session().with_claude_parent(&["--channels", "server:webhook"]);
    builder.command.process_group(0);
    let mut session = builder.initialize().await;
    webhook.wait_for_status("Session").await;
    webhook.wait_until_listening().await;
    kill_process_group(session.get_pid(), Signal::STOP).unwrap();
    webhook.wait_for_status("is suspended").await;
    webhook.post_text("while suspended").await;
    webhook.wait_for_status("1 with no session to go to").await;
    assert_eq!(session.drain_messages().await, []);
    kill_process_group(session.get_pid(), Signal::CONT).unwrap();
    assert_eq!(session.receive_text().await, "while suspended");
}

#[tokio::test]
async fn sessions_keep_receiving_after_run_directory_is_deleted() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let mut sessions = [webhook.start_session().await, webhook.start_session().await];
    let list_sessions = async || {
        let processes = webhook.get_status().await["processes"].as_array().unwrap().clone();
        processes.iter().map(|process| (process["name"].clone(), process["started"].clone())).collect::<Vec<_>>()
    };
    let registered = list_sessions().await;
    std::fs::remove_dir_all(webhook.state_directory.join("run")).unwrap();
    wait_until("every process to lock its file again", async || list_sessions().await == registered).await;
    for (session, name) in sessions.iter_mut().zip(["project", "project-2"]) {
        webhook.wait_until_listening().await;
        expect_accepted(webhook.post_unauthenticated(&format!("/?session={name}")).bearer_auth(TOKEN).body(name)).await;
        assert_eq!(session.receive_text().await, name);
    }
    assert_eq!(list_sessions().await, registered);
}

#[tokio::test]
async fn reloading_settings_starts_no_additional_lock_threads() {
    let webhook = WebhookFixture::new(&[]);
    let sessions = [webhook.start_session().await, webhook.start_session().await];
    let count_lock_threads = |session: &Session| {
        let threads = std::fs::read_dir(format!("/proc/{}/task", session.pid)).unwrap().flatten();
        threads.filter(|thread| std::fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"lock\n")).count()
    };
    for (setting, expected_count) in [("SLUICE_CHANNEL=on\n", 2), ("# unset\n", 0)].repeat(5) {
        webhook.write_state_file(".env", setting);
        wait_until("both sessions to reload", async || {
            webhook.run(&["status"]).await.matches("SLUICE_CHANNEL is on").count() == expected_count
        })
        .await;
    }
    // One thread waits for the receiver lock, and one for the other session's exit.
    assert!(sessions.iter().all(|session| count_lock_threads(session) <= 2));
}

#[tokio::test]
async fn other_name_or_port_has_own_queue_and_same_senders() {
    let mut webhook = WebhookFixture::new(&[]);
    let mut plain = webhook.start_session().await;
    let token = webhook.run(&["access", "add", "ci"]).await;
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth(&token).body("plain")).await;

    let first_port = std::mem::replace(&mut webhook.port, find_free_port());
    webhook.flags = ["--channel-name", "alerts", "--listen-port", &webhook.port.to_string()].map(String::from).into();
    let mut alerts = webhook.start_session().await;
    expect_accepted(webhook.post_unauthenticated("/").bearer_auth(&token).body("alert")).await;
    assert_eq!([plain.receive_text().await, alerts.receive_text().await], ["plain", "alert"]);
    for output in [webhook.run(&["status"]).await, webhook.run(&["log"]).await] {
        assert_contains(&output, &format!("webhook:{first_port}"));
        assert_contains(&output, &format!("alerts:{}", webhook.port));
    }
}

#[tokio::test]
async fn receiver_takeover_never_weakens_authorization() {
    for flags in [&["--no-auth"][..], &["--listen-host", "127.0.0.2"]] {
        let webhook = WebhookFixture::new(&[]);
        let strict = webhook.start_session().await;
        let mut lax = webhook.build_session().args(flags).start().await;
        assert_contains(&webhook.wait_for_status("Conflict").await, &flags.join(" "));
        strict.kill().await;

        let mut next = webhook.start_session().await;
        assert_eq!(webhook.get_status().await["queues"][0]["receiver"], next.pid);
        expect_status(401, webhook.post_unauthenticated("/").body("no")).await;
        webhook.post_text("yes").await;
        assert_eq!(next.receive_text().await, "yes");
        assert_eq!(lax.drain_messages().await, []);
    }
}

#[tokio::test]
async fn occupied_port_is_reported_and_retried() {
    let webhook = WebhookFixture::new(&[]);
    let occupied_port = std::net::TcpListener::bind(("127.0.0.1", webhook.port)).unwrap();
    let mut session = webhook.build_session().start().await;
    let problem = format!("failed to listen on 127.0.0.1:{}", webhook.port);
    session.wait_for_stderr(&problem).await;
    assert_contains(&webhook.wait_for_status(&problem).await, "Not receiving");
    drop(occupied_port);
    webhook.wait_until_listening().await;
    webhook.post_text("at last").await;
    assert_eq!(session.receive_text().await, "at last");
    wait_for_value("the problem to clear", async || {
        (!webhook.run(&["status"]).await.contains("Problem")).then_some(())
    })
    .await;
}
