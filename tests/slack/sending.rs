//! Replies, reactions and buttons.

use serde_json::json;
use sluice_fakes::Platform;
use sluice_fakes::slack::Slack;

use super::Bot;
use crate::chat::{OWNER, UNPAIRED_USER};
use crate::support::{assert_contains, wait_for_value, wait_until};

#[tokio::test]
async fn reply_and_edit_escape_mentions() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let mentions = "<!channel> <!here|here> <!subteam^S1> <@U0000000002> @channel @here";
    for (format, text) in [
        ("text", mentions.to_owned()),
        ("markdown", format!("**{mentions}**")),
        ("markdown", format!("```\n{mentions}\n```")),
    ] {
        let message = bot.reply_to_owner(&session, json!({ "text": text, "format": format })).await.remove(0);
        assert_eq!(message.text, mentions);
        let edit = json!({ "chat_id": message.chat, "message_id": message.id, "text": text, "format": format });
        session.call_tool("edit_message", edit).await;
    }
    assert_eq!(bot.fake.state().read(|state| state.violations.clone()), [""; 0]);
}

#[tokio::test]
async fn text_within_post_limit_is_within_update_limit() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    for text in ["&".repeat(Slack::MAX_TEXT_LENGTH), "日".repeat(Slack::MAX_TEXT_LENGTH), "**a** `b` ".repeat(300)] {
        let parts = bot.reply_to_owner(&session, json!({ "text": text })).await;
        let displayed: String = parts.iter().map(|part| part.text.replace(' ', "")).collect();
        assert_eq!(displayed, text.replace(['*', '`', ' '], ""));
        session
            .call_tool(
                "edit_message",
                json!({ "chat_id": parts[0].chat, "message_id": parts[0].id, "text": parts[0].text }),
            )
            .await;
    }
}

#[tokio::test]
async fn all_reply_parts_are_sent_to_thread() {
    let bot = Bot::with_access(json!({ "textChunkLimit": 5 })).await;
    let session = bot.start_session().await;
    let question_id = bot.send_direct_message(OWNER, "question");
    let parts = bot.reply_to_owner(&session, json!({ "text": "one two", "reply_to": question_id })).await;
    assert_eq!(
        parts.into_iter().map(|part| part.thread).collect::<Vec<_>>(),
        [Some(question_id.clone()), Some(question_id)]
    );
    let invalid_arguments =
        json!({ "chat_id": Slack::get_direct_chat_id(OWNER), "text": "a", "reply_to": "1700000000" });
    assert_contains(&session.call_failing_tool("reply", invalid_arguments).await, "not a Slack message ID");
}

#[tokio::test]
async fn api_error_with_http_200_fails_and_retry_after_is_honored() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    bot.fake.lock_server().errors =
        ["is_archived", "ratelimited", "invalid_blocks"].map(|code| ("chat.postMessage", code)).into();
    assert_contains(
        &session.call_failing_tool("reply", json!({ "chat_id": Slack::get_direct_chat_id(OWNER), "text": "a" })).await,
        "is_archived",
    );
    let messages = bot.reply_to_owner(&session, json!({ "text": "**plain** after all" })).await;
    assert_eq!((&*messages[0].text, messages[0].styles.len()), ("plain after all", 0));
    assert_eq!(bot.fake.lock_server().early_retry_count, 0);
}

#[tokio::test]
async fn react_accepts_emoji_character_or_name() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let id = bot.reply_to_owner(&session, json!({ "text": "a" })).await.remove(0).id;
    let make_arguments =
        |emoji| json!({ "chat_id": Slack::get_direct_chat_id(OWNER), "message_id": id, "emoji": emoji });
    for emoji in ["🤔", "thinking_face", ":shipit:", "👍🏽"] {
        session.call_tool("react", make_arguments(emoji)).await;
    }
    let names: Vec<_> = bot.fake.lock_server().reactions.iter().map(|(.., name)| name.clone()).collect();
    assert_eq!(names, ["+1::skin-tone-4", "shipit", "thinking_face"]);
    assert_contains(
        &session.call_failing_tool("react", make_arguments("no_such_thing")).await,
        "no emoji of that name",
    );
    assert_contains(&session.call_failing_tool("react", make_arguments("two words")).await, "expected one emoji");
}

#[tokio::test]
async fn hourglass_reaction_is_removed_after_reply() {
    let bot = Bot::paired().await;
    let session = bot.start_session().await;
    let hourglass = (
        Slack::get_direct_chat_id(OWNER),
        bot.send_direct_message(OWNER, "long task"),
        "hourglass_flowing_sand".to_owned(),
    );
    wait_until("the hourglass", async || bot.fake.lock_server().reactions.contains(&hourglass)).await;
    bot.reply_to_owner(&session, json!({ "text": "done" })).await;
    wait_until("the hourglass to be removed", async || bot.fake.lock_server().reactions.is_empty()).await;
}

#[tokio::test]
async fn button_click_response_is_ephemeral() {
    let bot = Bot::paired().await;
    let _session = bot.start_session_in("<!here>").await;
    bot.send_owner_command("sessions");
    let list = bot.wait_for_message("Choose one").await;
    for (user_number, expected) in [(UNPAIRED_USER, "not allowed to use this button"), (OWNER, "now bound to")] {
        bot.fake.click_button(user_number, &list, &list.buttons[0].0);
        let find_response = || {
            bot.list_requests("chat.postEphemeral")
                .into_iter()
                .find(|request| request["user"] == Slack::get_user_id(user_number))
        };
        assert_contains(
            wait_for_value("an answer", async || find_response()).await["text"].as_str().unwrap(),
            expected,
        );
    }
    bot.wait_until_acknowledged().await;
}
