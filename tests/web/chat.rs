//! Messages, files, history and the activity view.

use serde_json::json;

use super::WebFixture;
use super::client::{expect_json, expect_status, generate_key};
use crate::support::{assert_contains, wait_until};

const PNG: &[u8] = b"\x89PNG\r\n\x1a\nimage";

#[tokio::test]
async fn reply_reaches_its_conversation_as_a_tree_of_text_nodes() {
    let web = WebFixture::new();
    let mut session = web.start_session().await;
    let ((browser, sender_id), conversation) = (web.log_in().await, generate_key());
    let mut stream = browser.subscribe(0).await;
    let message = browser.send_message(&conversation, "hello").await;
    let chat_id = session.receive_event().await.get("chat_id").unwrap().to_owned();
    assert_eq!(chat_id, format!("{sender_id}:{conversation}"));
    web.env.wait_until_queue_empty().await;

    let text =
        "**a** <img src=x> ![b](https://b.example/b.png) [c](javascript:c)\n\n|x|y|\n|-|-|\n|1|2|\n\n```diff\n+z\n```";
    session.call_tool("reply", json!({ "chat_id": chat_id, "text": text })).await;
    let reply = stream.receive_bot_messages().await.unwrap().remove(0);
    let expected = json!([
        { "style": "bold", "children": ["a"] },
        " <img src=x> ",
        { "style": "link", "url": "https://b.example/b.png", "children": ["b"] },
        " c (javascript:c)\n\n",
        { "style": "table", "rows": [["x", "y"], ["1", "2"]] },
        "\n",
        { "style": "block", "language": "diff", "code": "+z" },
    ]);
    assert_eq!((&reply["text"], &reply["conversation"]), (&expected, &json!(conversation)));
    let states_path = format!("api/states?conversation={conversation}");
    wait_until("the state", async || {
        expect_json(browser.get(&states_path)).await[message["id"].to_string()] == "answered"
    })
    .await;
}

#[tokio::test]
async fn reply_to_message_quotes_it_only_within_the_same_chat() {
    let web = WebFixture::new();
    let mut session = web.start_session().await;
    let ((browser, sender_id), (other, _)) = (web.log_in().await, web.log_in().await);
    session.call_tool("reply", json!({ "chat_id": sender_id, "text": "Run **this**?\n```sh\nmake\n```" })).await;
    let history = expect_json(browser.get("api/messages?conversation=")).await;
    let id = &history.as_array().unwrap().iter().find(|message| message["text"][0] == "Run ").unwrap()["id"];
    let draft = json!({ "key": generate_key(), "conversation": "", "text": "Go", "reply_to": id }).to_string();
    expect_status(404, other.build_draft(draft.clone())).await;
    assert_eq!(
        expect_json(browser.build_draft(draft)).await["quote"],
        json!({ "id": id, "excerpt": "Run this?  make" })
    );
    assert_eq!(session.receive_text().await, "Go\n\n[In reply to your message:]\n> Run this?\n> \n> make");
}

#[tokio::test]
async fn session_includes_titles_and_the_newest_page_of_its_conversation() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let ((browser, _), conversation) = (web.log_in().await, generate_key());
    for number in 0..=50 {
        browser.send_message(&conversation, &format!("Message {number}")).await;
    }
    let session = expect_json(browser.post("session").json(&json!({ "conversation": conversation }))).await;
    assert_eq!(session["conversations"], json!([{ "id": conversation, "title": "Message 0" }]));
    let page = session["messages"].as_array().unwrap();
    assert_eq!((page.len(), &page[49]["text"][0]), (50, &json!("Message 50")));
    let path = format!("api/messages?conversation={conversation}&before={}", page[0]["id"]);
    assert_eq!(expect_json(browser.get(&path)).await[0]["text"][0], "Message 0");
}

#[tokio::test]
async fn reply_stays_queued_while_the_history_is_unwritable() {
    let web = WebFixture::new();
    let session = web.start_session().await;
    let (browser, sender_id) = web.log_in().await;
    let history = rusqlite::Connection::open(web.env.state_directory.join("history/chat.db")).unwrap();
    let trigger = "CREATE TRIGGER fault BEFORE INSERT ON messages BEGIN SELECT RAISE(ABORT, 'injected'); END";
    history.execute_batch(trigger).unwrap();
    assert_contains(&session.call_tool("reply", json!({ "chat_id": sender_id, "text": "kept" })).await, "queued: ");
    history.execute_batch("DROP TRIGGER fault").unwrap();
    assert_eq!(browser.subscribe(0).await.receive_bot_messages().await.unwrap()[0]["text"][0], "kept");
}

#[tokio::test]
async fn repeated_request_and_receiver_takeover_lose_and_double_nothing() {
    let web = WebFixture::new();
    let receiver = web.env.spawn_listener();
    web.env.wait_for_status("Receiving as").await;
    let mut session = web.start_session().await;
    let ((browser, sender_id), key) = (web.log_in().await, generate_key());
    let first = expect_json(browser.build_message(&key, "", "once", &[])).await;
    assert_eq!(session.receive_text().await, "once");
    session.call_tool("reply", json!({ "chat_id": sender_id, "text": "before" })).await;
    let revision = browser.subscribe(0).await.receive_bot_messages().await.unwrap()[0]["revision"].as_i64().unwrap();

    receiver.kill().await;
    session.call_tool("reply", json!({ "chat_id": sender_id, "text": "after" })).await;
    wait_until("the takeover", async || browser.get("").send().await.is_ok()).await;
    let missed = browser.subscribe(revision).await.receive_bot_messages().await.unwrap();
    assert_eq!(missed.iter().map(|message| &message["text"][0]).collect::<Vec<_>>(), ["after"]);
    assert_eq!(expect_json(browser.build_message(&key, "", "once", &[])).await["id"], first["id"]);
    browser.send_message("", "next").await;
    assert_eq!(session.receive_text().await, "next");
    let history = expect_json(browser.get("api/messages?conversation=")).await;
    let texts: Vec<_> = history.as_array().unwrap().iter().map(|message| &message["text"][0]).collect();
    assert_eq!(texts, ["once", "before", "after", "next"]);
}

#[tokio::test]
async fn files_travel_both_ways_and_only_raster_images_get_a_media_type() {
    let web = WebFixture::new();
    let mut session = web.start_session().await;
    let (browser, sender_id) = web.log_in().await;
    expect_json(browser.build_message(&generate_key(), "", "see", &[("screen.png", PNG)])).await;
    assert_eq!(std::fs::read(session.receive_event().await.get("image_path").unwrap()).unwrap(), PNG);

    std::fs::write(web.env.ensure_directory("project").join("page.svg"), "<svg/>").unwrap();
    session.call_tool("reply", json!({ "chat_id": sender_id, "text": "", "files": ["page.svg"] })).await;
    let reply = browser.subscribe(0).await.receive_bot_messages().await.unwrap().remove(0);
    let response =
        expect_status(200, browser.get(&format!("api/files/{}", reply["files"][0]["id"].as_str().unwrap()))).await;
    assert_eq!(response.headers()["content-type"], "application/octet-stream");
    assert_eq!(response.text().await.unwrap(), "<svg/>");
}

#[tokio::test]
async fn invalid_message_is_rejected_with_its_cause() {
    let web = WebFixture::new();
    let _session = web.start_session().await;
    let ((browser, _), key) = (web.log_in().await, generate_key());
    for (request, cause) in [
        (browser.build_message(&key, "a:b", "text", &[]), "hexadecimal"),
        (browser.build_message(&key, "", &"x".repeat(200_001), &[]), "200000 characters"),
        (browser.build_message(&key, "", "", &[("a.png", PNG); 11]), "at most 10 files"),
    ] {
        assert_contains(&expect_status(400, request).await.text().await.unwrap(), cause);
    }
}

#[tokio::test]
async fn activity_view_discards_and_replays_a_queued_event() {
    let web = WebFixture::new();
    let _listener = web.env.spawn_listener();
    web.env.wait_for_status("Receiving as").await;
    let (browser, _) = web.log_in().await;
    browser.send_message("", "waiting").await;
    let get_pending_count = async || expect_json(browser.get("api/activity")).await["pending_count"].take();
    assert_eq!(get_pending_count().await, 1);
    assert_eq!(expect_json(browser.get("api/activity")).await["queued"][0]["text"], "waiting");
    expect_json(browser.post("activity/discard").json(&json!({ "event_id": 1 }))).await;
    assert_eq!(get_pending_count().await, 0);
    expect_status(404, browser.post("activity/replay").json(&json!({ "event_id": 2 }))).await;
    expect_json(browser.post("activity/replay").json(&json!({ "event_id": 1 }))).await;
    assert_eq!(web.start_session().await.receive_text().await, "waiting");
}
