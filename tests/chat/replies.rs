//! The `reply`, `edit_message` and `react` tools.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use sluice_fakes::{InjectedFailure, Platform, RequestKind};

use super::{Bot, OWNER};
use crate::support::{assert_contains, run_with_timeout};

test_all_platforms!(
    reply_renders_markdown_without_escaping,
    reply_split_preserves_emoji_and_code_blocks,
    reply_over_ten_parts_is_sent_as_file,
    reply_follows_chunk_and_quote_settings,
    replies_stay_ordered_under_rate_limit,
    partial_reply_failure_reports_sent_parts,
    reply_uploads_only_from_allowed_directories,
    edit_message_and_react_update_target_message,
    message_gets_ack_reaction_and_reply_marks_it_answered,
    edit_message_does_not_mark_newer_messages_answered,
    reply_preserves_text_that_resembles_markdown_syntax,
);

async fn reply_renders_markdown_without_escaping<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let messages = bot
        .reply_to_owner(
            &session,
            json!({ "text": "🙂 **Done.** See a_b_c.rs (v1.2)! `Vec<u8>` ~~old~~ [docs](https://a.example/x)" }),
        )
        .await;
    assert_eq!(messages[0].text, "🙂 Done. See a_b_c.rs (v1.2)! Vec<u8> old docs");
    assert_eq!(
        messages[0].styles,
        [("bold", "Done."), ("code", "Vec<u8>"), ("strike", "old"), ("link", "docs")]
            .map(|(style, text)| (style, text.to_owned()))
    );

    let messages = bot.reply_to_owner(&session, json!({ "text": "| a | bb |\n|---|---|\n| ccc | d |" })).await;
    assert_eq!(messages[0].styles, [("block", "a   | bb\n----+---\nccc | d".to_owned())]);

    let literal = "**not bold** _a_ `b` <c> &amp; \\ [d](e)\n# f\n> g\n- h";
    let messages = bot.reply_to_owner(&session, json!({ "text": literal, "format": "text" })).await;
    assert_eq!((&*messages[0].text, messages[0].styles.len()), (literal, 0));
    assert_eq!(
        bot.reply_to_owner(&session, json!({ "text": "v1\\.2\\!", "format": "markdownv2" })).await[0].text,
        "v1.2!"
    );
}

async fn reply_split_preserves_emoji_and_code_blocks<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let family = "👨‍👩‍👧";
    let parts = bot.reply_to_owner(&session, json!({ "text": family.repeat(P::MAX_TEXT_LENGTH / 4) })).await;
    assert!(parts.len() > 1 && parts.iter().all(|part| part.text.replace(family, "").is_empty()));
    assert_eq!(parts.iter().map(|part| part.text.matches(family).count()).sum::<usize>(), P::MAX_TEXT_LENGTH / 4);

    let code = (0..P::MAX_TEXT_LENGTH / 10).map(|n| format!("    let x{n} = a * b;")).collect::<Vec<_>>().join("\n");
    let parts = bot.reply_to_owner(&session, json!({ "text": format!("```rust\n{code}\n```") })).await;
    assert!(parts.len() > 1 && parts.iter().all(|part| part.styles == [("block", part.text.clone())]));
    assert_eq!(parts.iter().map(|part| &*part.text).collect::<Vec<_>>().join("\n"), code);
}

async fn reply_over_ten_parts_is_sent_as_file<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let text = "**word** ".repeat(P::MAX_TEXT_LENGTH * 3);
    let messages = bot.reply_to_owner(&session, json!({ "text": text })).await;
    assert!(messages.len() == 1 && messages[0].file == Some(("reply.md".into(), text.into())));
}

async fn reply_follows_chunk_and_quote_settings<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "textChunkLimit": 10 })).await;
    let session = bot.start_session().await;
    let question_id = bot.send_direct_message(OWNER, "question");
    for (key, value, texts, quoted) in [
        ("replyToMode", "", ["one two", "three four"], [true, false]),
        ("replyToMode", "all", ["one two", "three four"], [true, true]),
        ("replyToMode", "off", ["one two", "three four"], [false, false]),
        ("chunkMode", "length", ["one two th", "ree four"], [false, false]),
    ] {
        bot.run(&["access", "set", key, value]).await;
        let parts =
            bot.reply_to_owner(&session, json!({ "text": "one two three four", "reply_to": question_id })).await;
        assert_eq!(parts.iter().map(|part| &*part.text).collect::<Vec<_>>(), texts);
        assert!(
            !P::SUPPORTS_QUOTES || parts.iter().map(|part| part.reply_to.as_ref() == Some(&question_id)).eq(quoted),
            "{key} {value}"
        );
    }
}

async fn replies_stay_ordered_under_rate_limit<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    bot.fake.state().inject_failures(
        RequestKind::Send,
        &[InjectedFailure::None, InjectedFailure::RateLimit(Duration::from_secs(1))],
    );
    let texts: Vec<_> = (0..5).map(|n| format!("reply {n}")).collect();
    join_all(
        texts
            .iter()
            .map(|text| session.call_tool("reply", json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": text }))),
    )
    .await;
    assert!(bot.list_messages().iter().map(|message| &message.text).eq(&texts));
}

async fn partial_reply_failure_reports_sent_parts<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "textChunkLimit": 6 })).await;
    let session = bot.start_session().await;
    bot.fake.state().inject_failures(RequestKind::Send, &[InjectedFailure::None, InjectedFailure::Forbidden]);
    let error = session
        .call_failing_tool("reply", json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "first second third" }))
        .await;
    assert_contains(&error, "Part 2 of 3, which starts \"second\", failed");
    assert_contains(&error, &format!("Before it: sent (id: {})", bot.list_messages()[0].id));
    assert_eq!(bot.list_messages().len(), 1);
}

async fn reply_uploads_only_from_allowed_directories<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    // The project contains the state directory.
    let (root, shared) = (bot.ensure_directory(""), tempfile::tempdir().unwrap());
    bot.set_env("CLAUDE_PROJECT_DIR", root.display());
    bot.write_state_file(".env", "A=1");
    let session = bot.start_session().await;
    let (project, outside) = (bot.ensure_directory("project"), shared.path().join("outside.txt"));
    for path in [
        project.join("a b.txt"),
        project.join(".env.local"),
        bot.ensure_directory("tmp").join("t.png"),
        bot.state_directory.join("inbox/i.txt"),
        outside.clone(),
    ] {
        fs::write(path, "content").unwrap();
    }
    symlink(&outside, project.join("link.txt")).unwrap();
    symlink(bot.state_directory.join(".env"), bot.state_directory.join("inbox/token.txt")).unwrap();

    for file in [
        outside.to_str().unwrap(),
        "project/link.txt",
        "project/.env.local",
        "state/inbox/token.txt",
        "state/inbox/../access.json",
        "state/store/sluice.db",
        "project",
        "missing",
    ] {
        let arguments =
            json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "with it", "files": ["project/a b.txt", file] });
        assert_contains(
            &session.call_failing_tool("reply", arguments).await,
            &format!("failed to attach {file}, so nothing was sent"),
        );
    }
    assert_eq!(bot.list_messages(), []);
    bot.run(&["access", "set", "fileRoots", shared.path().to_str().unwrap()]).await;
    let messages = bot
        .reply_to_owner(
            &session,
            json!({ "text": "", "files": ["project/a b.txt", "tmp/t.png", "state/inbox/i.txt", outside] }),
        )
        .await;
    let files: Vec<_> = messages.into_iter().map(|message| message.file.unwrap()).collect();
    assert_eq!(files, ["a b.txt", "t.png", "i.txt", "outside.txt"].map(|name| (name.to_owned(), "content".into())));
}

async fn edit_message_and_react_update_target_message<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let (chat, bot_message_id) =
        (P::get_direct_chat_id(OWNER), bot.reply_to_owner(&session, json!({ "text": "working" })).await.remove(0).id);
    let make_arguments = |text: &str| json!({ "chat_id": chat, "message_id": bot_message_id, "text": text });
    for _ in 0..2 {
        session.call_tool("edit_message", make_arguments("**done**")).await;
    }
    assert_contains(
        &session.call_failing_tool("edit_message", make_arguments(&"x".repeat(P::MAX_TEXT_LENGTH + 1))).await,
        "Send it with reply",
    );
    assert_eq!(bot.list_messages()[0].styles, [("bold", "done".to_owned())]);

    let user_message_id = bot.send_direct_message(OWNER, "thanks");
    session.call_tool("react", json!({ "chat_id": chat, "message_id": user_message_id, "emoji": "👍" })).await;
    let reactions = bot.fake.state().read(|state| state.reactions.clone());
    assert_eq!(reactions, [sluice_fakes::Reaction { chat, message: user_message_id, emoji: "👍".into() }]);
}

async fn message_gets_ack_reaction_and_reply_marks_it_answered<P: Platform>() {
    let bot = Bot::<P>::with_access(json!({ "ackReaction": "👀" })).await;
    let mut session = bot.start_session().await;
    let id = bot.send_direct_message(OWNER, "long task");
    session.receive_event().await;
    let state = bot.fake.state();
    let reaction =
        run_with_timeout("the acknowledgement", state.wait_for(|state| state.reactions.first().cloned())).await;
    assert_eq!((reaction.message, &*reaction.emoji), (id, "👀"));
    assert_eq!(
        run_with_timeout("typing", state.wait_for(|state| state.typing.first().cloned())).await,
        P::get_direct_chat_id(OWNER)
    );
    bot.wait_until_queue_empty().await;
    bot.reply_to_owner(&session, json!({ "text": "done" })).await;
    assert_eq!(bot.list_log_states("event").await, ["answered"]);
}

async fn edit_message_does_not_mark_newer_messages_answered<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut session = bot.start_session().await;
    let message_id = bot.reply_to_owner(&session, json!({ "text": "working" })).await.remove(0).id;
    bot.send_direct_message(OWNER, "another question");
    session.receive_event().await;
    bot.wait_until_queue_empty().await;
    let arguments = json!({ "chat_id": P::get_direct_chat_id(OWNER), "message_id": message_id, "text": "done" });
    session.call_tool("edit_message", arguments).await;
    assert_ne!(bot.list_log_states("event").await, ["answered"]);
}

async fn reply_preserves_text_that_resembles_markdown_syntax<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let text = "It said:\n\n[ERROR]: timeout\n\n| check | code |\n|---|---|\n| either | `a || b` |";
    let message = bot.reply_to_owner(&session, json!({ "text": text })).await.remove(0);
    for part in ["[ERROR]: timeout", "|| b"] {
        assert_contains(&message.text, part);
    }
}
