//! A jump of the system clock neither expires a message nor changes its age.

use std::fs;

use sluice_fakes::Platform;

use super::{Bot, OWNER};
use crate::support::assert_not_contains;

test_all_platforms!(clock_jump_expires_no_message);

async fn clock_jump_expires_no_message<P: Platform>() {
    for (jump_seconds, is_running) in [(2 * 86_400, true), (2 * 86_400, false), (-2 * 86_400, true)] {
        let mut bot = Bot::<P>::paired().await;
        let offset_path = bot.root().join("clock");
        bot.preload_library(include_str!("../support/clock.c"));
        bot.set_env("TEST_CLOCK", offset_path.display());
        let listener = bot.start_listener().await;
        bot.send_direct_message(OWNER, "before the jump");
        bot.wait_for_log("before the jump").await;
        if !is_running {
            listener.kill().await;
        }
        fs::write(offset_path, jump_seconds.to_string()).unwrap();

        let mut session = bot.start_session().await;
        let event = session.receive_event().await;
        assert_eq!(event.content, "before the jump");
        assert_not_contains(event.get("age").unwrap_or_default(), "day");
        bot.send_direct_message(OWNER, "after the jump");
        assert_eq!(session.receive_text().await, "after the jump");
    }
}
