//! A store that is restored from a backup or corrupted keeps its readable events, and reuses no event ID.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rusqlite::Connection;

use super::WebhookFixture;
use crate::support::{assert_contains, wait_for_value};

const PAGE_SIZE: usize = 4096;

fn get_database_path(webhook: &WebhookFixture) -> PathBuf {
    webhook.state_directory.join("store/sluice.db")
}

/// Retries while the server reopens its store. Returns the event's ID.
async fn post_until_accepted(webhook: &WebhookFixture, text: &'static str) -> u64 {
    wait_for_value("a post to be accepted", async || {
        let body = webhook.post().body(text).send().await.ok()?.text().await.ok()?;
        serde_json::from_str::<serde_json::Value>(&body).ok()?["event_id"].as_str()?.parse().ok()
    })
    .await
}

/// Queues `texts`, and leaves a database file with no write-ahead log and no running process.
async fn fill_store(webhook: &WebhookFixture, texts: &[String]) {
    let listener = webhook.start_listener().await;
    for text in texts {
        webhook.post_text(text).await;
    }
    listener.kill().await;
    Connection::open(get_database_path(webhook)).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
}

fn overwrite_page(webhook: &WebhookFixture, page_index: usize) {
    let file = fs::OpenOptions::new().write(true).open(get_database_path(webhook)).unwrap();
    file.write_all_at(&b"damaged!".repeat(PAGE_SIZE / 8), (page_index * PAGE_SIZE) as u64).unwrap();
}

#[tokio::test]
async fn online_restore_delivers_later_events_with_new_ids() {
    let webhook = WebhookFixture::new(&[]);
    let _receiver = webhook.start_listener().await;
    let backup_path = webhook.root().join("backup.db");
    Connection::open(get_database_path(&webhook)).unwrap().backup("main", &backup_path, None::<fn(_)>).unwrap();
    let mut session = webhook.start_session().await;
    let earlier_id = post_until_accepted(&webhook, "before").await;
    assert_eq!(session.receive_text().await, "before");
    webhook.wait_until_queue_empty().await;

    Connection::open(get_database_path(&webhook)).unwrap().restore("main", &backup_path, None::<fn(_)>).unwrap();
    assert!(post_until_accepted(&webhook, "after").await > earlier_id);
    assert_eq!(session.receive_text().await, "after");
}

#[tokio::test]
async fn deleted_store_reuses_no_event_id() {
    let webhook = WebhookFixture::new(&[]);
    fill_store(&webhook, &["one".into(), "two".into()]).await;
    fs::remove_dir_all(webhook.state_directory.join("store")).unwrap();
    let _listener = webhook.start_listener().await;
    assert_eq!(webhook.post_text("three").await, "3");
}

#[tokio::test]
async fn damaged_page_loses_only_its_own_events() {
    let texts: Vec<_> = (0..200).map(|index| format!("<event {index:03}> {}", "x".repeat(300))).collect();
    for damaged_text in [&texts[0], &texts[100], &texts[199]] {
        let webhook = WebhookFixture::new(&[]);
        fill_store(&webhook, &texts).await;
        let database = fs::read(get_database_path(&webhook)).unwrap();
        // A page of the type 13 is a table leaf. An interior page may have stale copies of rows.
        let mut pages = database.chunks(PAGE_SIZE).map(String::from_utf8_lossy).enumerate();
        let (page_index, page) = pages.find(|(_, page)| page.starts_with('\r') && page.contains(damaged_text)).unwrap();
        let expected: Vec<_> = texts.iter().filter(|text| !page.contains(*text)).cloned().collect();
        overwrite_page(&webhook, page_index);

        let mut session = webhook.build_session().initialize().await;
        let mut received = Vec::new();
        while received.len() < expected.len() {
            // An event that was read before the corruption was detected may be delivered again.
            let events = session.receive_events(1).await.into_iter().map(|event| event.content);
            received.extend(events);
            received.sort();
            received.dedup();
        }
        assert!(received == expected);
        assert_eq!(post_until_accepted(&webhook, "fresh").await, 201);
        let status = webhook.wait_for_status("A corrupt store was moved").await;
        assert_contains(&status, "Recovered ");
        assert_contains(&status, " waiting events. Tables with unreadable rows: events. Delete it");
    }
}

#[tokio::test]
async fn damaged_bookkeeping_table_loses_no_event() {
    for table in ["counters", "queues", "processes"] {
        let webhook = WebhookFixture::new(&[]);
        fill_store(&webhook, &["one".into(), "two".into()]).await;
        let query = "SELECT rootpage - 1 FROM sqlite_schema WHERE name = ?";
        let page_index =
            Connection::open(get_database_path(&webhook)).unwrap().query_row(query, [table], |row| row.get(0));
        overwrite_page(&webhook, page_index.unwrap());

        let mut session = webhook.build_session().initialize().await;
        assert_eq!([session.receive_text().await, session.receive_text().await], ["one", "two"], "{table}");
        assert_eq!(post_until_accepted(&webhook, "three").await, 3);
        webhook.wait_for_status("Recovered 2").await;
    }
}

#[tokio::test]
async fn damaged_header_schema_or_root_page_loses_no_event() {
    let webhook = WebhookFixture::new(&[]);
    // Each tenth event continues on overflow pages.
    let texts: Vec<_> =
        (0..60).map(|index| format!("{index} {}", "x".repeat(if index % 10 == 0 { 9000 } else { 300 }))).collect();
    fill_store(&webhook, &texts).await;
    let connection = Connection::open(get_database_path(&webhook)).unwrap();
    // The free pages then have outdated rows, which must not be recovered.
    connection.execute_batch("DELETE FROM events WHERE id > 40; UPDATE queues SET pending_count = 40").unwrap();
    let query = "SELECT rootpage - 1 FROM sqlite_schema WHERE name = 'events'";
    let root_index = connection.query_row(query, [], |row| row.get(0)).unwrap();
    drop(connection);
    let database = fs::read(get_database_path(&webhook)).unwrap();
    let is_schema_page = |page: &[u8]| page[0] == 13 && String::from_utf8_lossy(page).contains("CREATE TABLE events");
    let schema_index = database.chunks(PAGE_SIZE).position(is_schema_page).unwrap();

    for page_index in [0, schema_index, root_index] {
        fs::remove_dir_all(webhook.state_directory.join("store")).unwrap();
        fs::create_dir(webhook.state_directory.join("store")).unwrap();
        fs::write(get_database_path(&webhook), &database).unwrap();
        overwrite_page(&webhook, page_index);
        let mut session = webhook.build_session().initialize().await;
        let received = session.receive_events(40).await;
        assert!(received.iter().map(|event| &event.content).eq(&texts[..40]), "page {page_index}");
        post_until_accepted(&webhook, "fresh").await;
        assert_eq!(session.receive_text().await, "fresh");
        session.kill().await;
    }
    assert_eq!(webhook.run(&["status"]).await.matches("Recovered 40 of 40 waiting events").count(), 3);
}

#[tokio::test]
async fn unreadable_store_is_kept_and_reported() {
    let webhook = WebhookFixture::new(&[]);
    fill_store(&webhook, &["lost".into()]).await;
    let page_count = fs::read(get_database_path(&webhook)).unwrap().len() / PAGE_SIZE;
    (0..page_count).for_each(|index| overwrite_page(&webhook, index));
    let mut session = webhook.build_session().initialize().await;
    assert_eq!(post_until_accepted(&webhook, "fresh").await, 2);
    assert_eq!(session.receive_text().await, "fresh");
    webhook.wait_for_status("Recovered 0 waiting events; the original count is unknown").await;
    assert_contains(&webhook.read_all_state(), "damaged!damaged!");
}
