//! Hosts that run in different projects, one after the other.

use sluice_fakes::telegram::Telegram;

use super::{BLOCKING_ECHO, ECHO, Host, read_turns, unblock_turns, wait_for_turns};
use crate::chat::{Bot, OWNER};
use crate::support::assert_not_contains;

#[tokio::test]
async fn queued_message_runs_only_in_its_project_and_interrupted_one_is_not_rerun() {
    let bot = Bot::<Telegram>::paired().await;
    let start_host = |project, agent| Host::start_in(&bot, project, &["--channels", "telegram", "--exec", agent]);
    let host = start_host("project", BLOCKING_ECHO);
    bot.send_direct_message(OWNER, "interrupted");
    wait_for_turns(&bot, 1).await;
    bot.send_direct_message(OWNER, "next in line");
    bot.wait_for_log("next in line").await;
    host.stop().await;

    let host = start_host("other", ECHO);
    bot.wait_for_message("The turn was interrupted, and is not run again: the host was stopped").await;
    bot.wait_for_message("The project that this was for has no session now").await;
    bot.send_direct_message(OWNER, "later");
    host.wait_for_output("> later").await;
    assert_not_contains(&host.stop().await, "next in line");

    unblock_turns(&bot);
    let host = start_host("project", BLOCKING_ECHO);
    assert_not_contains(&host.wait_for_output("> next in line").await, "meant_for=");
    host.stop().await;
    assert_eq!(read_turns(&bot)[..2], ["interrupted", "next in line"]);
}
