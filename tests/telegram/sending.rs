//! Entities, reactions, photos and typing.

use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::Bot;
use crate::chat::OWNER;
use crate::support::{assert_contains, run_with_timeout};

#[tokio::test]
async fn entities_follow_nesting_rules_and_count_limit() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let messages = bot.reply_to_owner(&session, json!({ "text": "**a `b` c** [`d`](https://a.example)" })).await;
    assert_eq!(
        messages[0].styles,
        [("bold", "a "), ("code", "b"), ("bold", " c"), ("link", "d")].map(|(style, text)| (style, text.to_owned()))
    );
    let parts = bot.reply_to_owner(&session, json!({ "text": "`x` ".repeat(250) })).await;
    assert_eq!(parts.iter().map(|part| part.styles.len()).collect::<Vec<_>>(), [100, 100, 50]);
    assert!(bot.list_requests("sendmessage").iter().all(|call| call["link_preview_options"]["is_disabled"] == true));
}

#[tokio::test]
async fn rejected_formatting_falls_back_to_plain_text() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    bot.fake.lock_server().formatting_rejection_count = 1;
    assert_eq!(
        bot.reply_to_owner(&session, json!({ "text": "**see** [this](https://a.example/x)" })).await[0].text,
        "see this (https://a.example/x)"
    );
    assert_eq!(
        bot.reply_to_owner(&session, json!({ "text": "*not escaped.*", "format": "markdownv2" })).await[0].text,
        "*not escaped.*"
    );
}

#[tokio::test]
async fn send_is_retried_after_server_error() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    bot.fake.state().inject_failures(RequestKind::Send, &[InjectedFailure::ServerError]);
    bot.reply_to_owner(&session, json!({ "text": "retried" })).await;
    bot.wait_for_message("retried").await;
    assert_eq!((bot.list_requests("sendmessage").len(), bot.list_messages().len()), (2, 1));
}

#[tokio::test]
async fn react_normalizes_emoji_and_error_lists_supported_emoji() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let (chat, message): (i64, i64) =
        (Telegram::get_direct_chat_id(OWNER).parse().unwrap(), bot.send_direct_message(OWNER, "hi").parse().unwrap());
    session.call_tool("react", json!({ "chat_id": chat, "message_id": message, "emoji": "❤️" })).await;
    assert_contains(
        &session.call_failing_tool("react", json!({ "chat_id": chat, "message_id": message, "emoji": "✅" })).await,
        "👍",
    );
}

#[tokio::test]
async fn image_is_sent_as_photo_and_oversized_files_are_rejected() {
    let bot = Bot::paired().await;
    let mut session = bot.start_session().await;
    std::fs::write(bot.ensure_directory("project").join("a.PNG"), b"\x89PNG picture").unwrap();
    bot.reply_to_owner(&session, json!({ "text": "", "files": ["a.PNG"], "reply_to": "999" })).await;
    assert_eq!((bot.list_requests("sendphoto").len(), bot.list_requests("senddocument").len()), (1, 0));

    std::fs::File::create(bot.ensure_directory("project").join("big")).unwrap().set_len(51 << 20).unwrap();
    assert_contains(
        &session
            .call_failing_tool(
                "reply",
                json!({ "chat_id": Telegram::get_direct_chat_id(OWNER), "text": "a", "files": ["big"] }),
            )
            .await,
        "50.0 MiB",
    );
    bot.send_fields(json!({ "document": { "file_id": "big", "file_size": 21 << 20 } }));
    session.receive_event().await;
    assert_contains(&session.call_failing_tool("download_attachment", json!({ "file_id": "big" })).await, "20.0 MiB");
}

#[tokio::test]
async fn typing_indicator_is_renewed_until_reply() {
    let bot = Bot::with_room().await;
    let mut session = bot.start_session().await;
    let count_typing = |user_number| {
        move |state: &sluice_fakes::FakeState| {
            state.typing.iter().filter(|chat| **chat == Telegram::get_direct_chat_id(user_number)).count()
        }
    };
    for user_number in [OWNER, 2] {
        bot.send_direct_message(user_number, "long task");
        session.receive_event().await;
        run_with_timeout(
            "typing",
            bot.fake.state().wait_for(|state| (count_typing(user_number)(state) == 1).then_some(())),
        )
        .await;
    }
    bot.reply_to_owner(&session, json!({ "text": "done" })).await;
    run_with_timeout("more typing", bot.fake.state().wait_for(|state| (count_typing(2)(state) == 2).then_some(())))
        .await;
    assert_eq!(bot.fake.state().read(count_typing(OWNER)), 1);
}

#[tokio::test]
async fn user_name_is_sent_as_code_so_that_it_is_no_mention() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let text = "@ann, **@bob** `@code` ann@example.com https://example.com/@ann (@types/node)";
    let message = bot.reply_to_owner(&session, json!({ "text": text })).await.remove(0);
    assert_eq!(message.text, text.replace(['*', '`'], ""));
    let code = message.styles.iter().filter(|(style, _)| *style == "code").map(|(_, text)| text);
    assert_eq!(Vec::from_iter(code), ["@ann", "@bob", "@code", "@types"]);
}
