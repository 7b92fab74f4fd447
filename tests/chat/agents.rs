//! The whole path from a chat to an agent: the real `sluice-host`, with a scripted agent for each protocol.

use sluice_fakes::{BotMessage, Platform};

use super::turns::{count_messages, wait_for_event_state};
use super::{Bot, OWNER, SECOND_USER};
use crate::host::{AGENT_FLAGS, Host, install_scripted_agents};
use crate::support::{assert_contains, wait_until};

test_all_platforms!(
    agent_answers_and_runs_only_approved_commands,
    stop_ends_running_command_while_other_chat_is_served,
    conversation_survives_restart_until_new_command,
    crashed_agent_is_reported_and_conversation_continues,
);

async fn create_bot<P: Platform>() -> Bot<P> {
    let mut bot = Bot::<P>::with_room().await;
    install_scripted_agents(&mut bot);
    bot
}

async fn start_host<P: Platform>(bot: &Bot<P>, [flag, agent]: [&str; 2]) -> Host {
    let host = Host::start(bot, &["--channels", P::NAME, flag, agent]);
    bot.wait_until_receiving().await;
    host
}

/// Sends `text` as the owner, and waits for a message that contains `expected`.
async fn assert_response<P: Platform>(bot: &Bot<P>, text: &str, expected: &str) {
    bot.send_direct_message(OWNER, text);
    bot.wait_for_message(expected).await;
}

async fn agent_answers_and_runs_only_approved_commands<P: Platform>() {
    for flags in AGENT_FLAGS {
        let bot = create_bot::<P>().await;
        let host = start_host(&bot, flags).await;
        assert_response(&bot, "hello", "echo: hello").await;
        wait_for_event_state(&bot, "hello", "answered").await;
        for (file, label, expected) in [("approved", "Allow", "ran:"), ("refused", "Deny", "denied")] {
            bot.send_direct_message(OWNER, &format!("run touch {file}"));
            // Both users are approvers, and their copies of the prompt arrive in either order.
            let is_owner_prompt = |message: &BotMessage| {
                message.chat == P::get_direct_chat_id(OWNER) && message.text.contains(&format!("touch {file}"))
            };
            bot.fake.click_button(OWNER, &bot.wait_for_matching_message("the prompt", is_owner_prompt).await, label);
            bot.wait_for_matching_message(expected, |message| message.text.starts_with(expected)).await;
            assert_eq!(bot.root().join("project").join(file).exists(), label == "Allow");
        }
        assert_eq!(count_messages(&bot, "echo: hello"), 1);
        host.stop().await;
    }
}

async fn stop_ends_running_command_while_other_chat_is_served<P: Platform>() {
    for flags in AGENT_FLAGS {
        let bot = create_bot::<P>().await;
        let host = start_host(&bot, flags).await;
        bot.send_direct_message(OWNER, "wait release");
        wait_until("the command to start", async || bot.root().join("project/release.started").exists()).await;
        bot.send_direct_message(SECOND_USER, "meanwhile");
        assert_eq!(bot.wait_for_message("echo: meanwhile").await.chat, P::get_direct_chat_id(SECOND_USER));
        bot.send_owner_command("stop");
        bot.wait_for_message("Stopped.").await;
        assert_response(&bot, "afterward", "echo: afterward").await;
        assert_eq!(count_messages(&bot, "waited"), 0);
        host.stop().await;
    }
}

async fn conversation_survives_restart_until_new_command<P: Platform>() {
    for flags in AGENT_FLAGS {
        let bot = create_bot::<P>().await;
        let host = start_host(&bot, flags).await;
        assert_response(&bot, "apple", "echo: apple").await;
        host.stop().await;

        let host = start_host(&bot, flags).await;
        assert_response(&bot, "history", "history: apple").await;
        bot.send_owner_command("new");
        assert_response(&bot, "pear", "echo: pear").await;
        assert_response(&bot, "history", "history: pear").await;
        assert_response(&bot, &format!("{}review main", P::COMMAND_PREFIX), "reviewed: main").await;
        host.stop().await;
    }
}

async fn crashed_agent_is_reported_and_conversation_continues<P: Platform>() {
    for flags in AGENT_FLAGS {
        let bot = create_bot::<P>().await;
        let host = start_host(&bot, flags).await;
        assert_response(&bot, "apple", "echo: apple").await;
        bot.send_direct_message(OWNER, "crash");
        let notice = bot.wait_for_message("The turn was interrupted").await;
        wait_for_event_state(&bot, "crash", "failed").await;
        bot.fake.click_button(OWNER, &notice, "Continue");
        wait_until("the continued turn's answer", async || count_messages(&bot, "echo: ") == 2).await;
        bot.send_direct_message(OWNER, "history");
        assert_contains(&bot.wait_for_message("history:").await.text, "apple");
        assert_eq!(count_messages(&bot, "The turn was interrupted"), 1);
        host.stop().await;
    }
}
