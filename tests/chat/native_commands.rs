//! Commands from the platform's own command menu.

use sluice_fakes::Platform;

use super::{Bot, OWNER, UNPAIRED_USER};
use crate::support::run_with_timeout;

test_all_platforms!(native_command_runs_only_for_paired_sender, native_command_passes_arguments);

async fn native_command_runs_only_for_paired_sender<P: Platform>() {
    let bot = Bot::<P>::with_room().await;
    let (mut session, room) = (bot.start_session().await, P::get_room_id(1));
    // Slack's command is part of the app manifest.
    if P::NAME != "slack" {
        let has_commands =
            |commands: &[String]| ["status", "stop", "help"].iter().all(|name| commands.contains(&(*name).into()));
        run_with_timeout(
            "the command menu",
            bot.fake.state().wait_for(|state| has_commands(&state.commands).then_some(())),
        )
        .await;
    }
    bot.fake.send_native_command(UNPAIRED_USER, &room, "help", "");
    bot.wait_for_log("not paired").await;
    bot.fake.send_native_command(OWNER, &room, "help", "");
    let help = bot.wait_for_message("List the commands").await;
    assert_eq!((help.chat, help.thread, bot.list_messages().len()), (room, None, 1));
    bot.assert_no_pending_events(&mut session).await;
}

async fn native_command_passes_arguments<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let _sessions = [bot.start_session_in("alpha").await, bot.start_session_in("beta").await];
    bot.fake.send_native_command(OWNER, &P::get_direct_chat_id(OWNER), "use", "alpha");
    bot.wait_for_message("now bound to alpha").await;
}
