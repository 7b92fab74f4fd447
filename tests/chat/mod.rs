//! The conformance suite: behavior that all chat platforms share, tested against each platform's real binary.

/// Instantiates each generic test function for each platform.
macro_rules! test_all_platforms {
    ($($test:ident),* $(,)?) => {
        #[cfg(feature = "telegram")]
        test_platform!(telegram, sluice_fakes::telegram::Telegram, $($test),*);
        #[cfg(feature = "discord")]
        test_platform!(discord, sluice_fakes::discord::Discord, $($test),*);
        #[cfg(feature = "slack")]
        test_platform!(slack, sluice_fakes::slack::Slack, $($test),*);
        #[cfg(feature = "web")]
        mod web {
            $(test_web!($test);)*
        }
    };
}

macro_rules! test_platform {
    ($module:ident, $platform:ty, $($test:ident),*) => {
        mod $module {
            $(#[tokio::test] async fn $test() { super::$test::<$platform>().await })*
        }
    };
}

#[macro_use]
mod web_selection;

mod access;
mod access_file;
#[cfg(all(feature = "host", feature = "webhook"))]
mod agents;
mod approvals;
mod clock;
mod doctor;
mod grants;
mod hooks;
mod host;
mod markdown;
mod messages;
mod native_commands;
#[cfg(feature = "telegram")]
mod network;
mod outbox;
mod progress;
mod questions;
mod receiving;
#[cfg(feature = "webhook")]
mod relay;
#[cfg(feature = "webhook")]
mod relay_hooks;
mod replies;
mod routing;
mod send;
mod setup;
mod soak;
mod teams;
mod turns;
mod uploads;

use std::ops::{Deref, DerefMut};
use std::path::Path;

use serde_json::{Value, json};
use sluice_fakes::{BotMessage, Platform, SECRET_MARKER, UserMessage};

use crate::support::{Session, TestEnv, run_with_timeout, wait_until};

pub const OWNER: u32 = 1;
pub const SECOND_USER: u32 = 2;
pub const UNPAIRED_USER: u32 = 66;

/// A test environment and the fake platform that its binary connects to.
pub struct Bot<P: Platform> {
    test_env: TestEnv,
    pub fake: P,
}

impl<P: Platform> Deref for Bot<P> {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.test_env
    }
}

impl<P: Platform> DerefMut for Bot<P> {
    fn deref_mut(&mut self) -> &mut TestEnv {
        &mut self.test_env
    }
}

impl<P: Platform> Bot<P> {
    /// Creates a bot with no `access.json`.
    pub async fn new() -> Self {
        let binary_paths = [
            option_env!("CARGO_BIN_EXE_sluice-telegram"),
            option_env!("CARGO_BIN_EXE_sluice-discord"),
            option_env!("CARGO_BIN_EXE_sluice-slack"),
            option_env!("CARGO_BIN_EXE_sluice-web"),
        ];
        let binary = binary_paths
            .into_iter()
            .flatten()
            .find(|path| Path::new(path).ends_with(format!("sluice-{}", P::NAME)))
            .unwrap();
        let (mut test_env, fake) = (TestEnv::new(binary, P::NAME), P::start().await);
        fake.get_env().into_iter().for_each(|(key, value)| test_env.set_env(key, value));
        // On a slow machine, a status message would otherwise appear in any test with a turn.
        test_env.set_env("SLUICE_PROGRESS_AFTER", "1h");
        fake.prepare_state_directory(&test_env.state_directory);
        Self { test_env, fake }
    }

    /// Pairs the owner, and merges the top-level keys of `overrides` into `access.json`.
    pub async fn with_access(overrides: Value) -> Self {
        let bot = Self::new().await;
        let mut document = json!({ "dmPolicy": "allowlist", "allowFrom": [P::get_user_id(OWNER)] });
        document.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        bot.write_state_file("access.json", document.to_string());
        // The modification time dates these admissions, which must precede every backdated message.
        let access_file = std::fs::File::open(bot.state_directory.join("access.json")).unwrap();
        access_file.set_modified(std::time::UNIX_EPOCH).unwrap();
        bot
    }

    pub async fn paired() -> Self {
        Self::with_access(json!({})).await
    }

    /// Whether the platform has rooms. On the web chat, a room message goes to a conversation of its sender.
    pub fn has_rooms(&self) -> bool {
        P::NAME != "web"
    }

    /// Pairs the owner and the second user, and enables room 1.
    pub async fn with_room() -> Self {
        let user_ids = [OWNER, SECOND_USER].map(P::get_user_id);
        Self::with_access(json!({ "allowFrom": user_ids, "groups": { P::get_room_id(1): {} } })).await
    }

    /// Starts a session and waits until the bot is receiving.
    pub async fn start_session(&self) -> Session {
        self.start_session_in("project").await
    }

    pub async fn start_session_in(&self, project: &str) -> Session {
        let session = self.build_session().project(project).start().await;
        self.wait_until_receiving().await;
        session
    }

    pub async fn start_listener(&self) -> Session {
        let listener = self.spawn_listener();
        self.wait_until_receiving().await;
        listener
    }

    pub async fn wait_until_receiving(&self) {
        self.wait_for_status("Receiving as @").await;
    }

    /// Returns the message ID.
    pub fn send_direct_message(&self, from: u32, text: &str) -> String {
        self.fake.send_message(UserMessage::direct::<P>(from, text))
    }

    /// Sends `command` as the owner, adding the platform's command prefix.
    pub fn send_owner_command(&self, command: &str) {
        self.send_direct_message(OWNER, &format!("{}{command}", P::COMMAND_PREFIX));
    }

    /// Asserts that no earlier message is pending for `session`: a new sentinel message is its next event.
    pub async fn assert_no_pending_events(&self, session: &mut Session) {
        self.send_direct_message(OWNER, "sentinel");
        assert_eq!(session.receive_text().await, "sentinel");
    }

    /// Kills `session` and expires the platform's sessions, so that no connection can be resumed.
    pub async fn kill_and_expire_session(&self, session: Session) {
        self.wait_until_queue_empty().await;
        session.kill().await;
        self.fake.expire_sessions();
    }

    pub fn list_messages(&self) -> Vec<BotMessage> {
        self.fake.state().read(|state| state.bot_messages.clone())
    }

    /// Waits for the bot's first message that contains `expected`.
    pub async fn wait_for_message(&self, expected: &str) -> BotMessage {
        self.wait_for_matching_message(expected, |message| message.text.contains(expected)).await
    }

    pub async fn wait_for_matching_message(
        &self,
        description: &str,
        predicate: impl Fn(&BotMessage) -> bool,
    ) -> BotMessage {
        run_with_timeout(
            &format!("a message: {description}"),
            self.fake.state().wait_for(|state| state.bot_messages.iter().find(|message| predicate(message)).cloned()),
        )
        .await
    }

    /// Like [`Self::wait_for_message`], but also waits until the message is in the store.
    pub async fn wait_for_recorded_message(&self, expected: &str) -> BotMessage {
        let message = self.wait_for_message(expected).await;
        wait_until("the message to be recorded", async || self.read_all_state().contains(expected)).await;
        message
    }

    /// Waits until the buttons of `prompt` are removed, and returns its text.
    pub async fn wait_until_prompt_closed(&self, prompt: &BotMessage) -> String {
        let is_closed = |message: &BotMessage| message.id == prompt.id && message.buttons.is_empty();
        self.wait_for_matching_message("the prompt without buttons", is_closed).await.text
    }

    /// Calls `reply` for the owner's direct chat, and returns the resulting messages.
    pub async fn reply_to_owner(&self, session: &Session, mut arguments: Value) -> Vec<BotMessage> {
        let previous_count = self.list_messages().len();
        arguments["chat_id"] = P::get_direct_chat_id(OWNER).into();
        session.call_tool("reply", arguments).await;
        self.list_messages().split_off(previous_count)
    }
}

/// Every test also asserts that no platform rule was violated and no secret was leaked.
impl<P: Platform> Drop for Bot<P> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let messages = self.list_messages().into_iter().rev().take(8).map(|message| (message.chat, message.text));
            return eprintln!("The bot's last messages: {:#?}", Vec::from_iter(messages));
        }
        assert_eq!(self.fake.state().read(|state| state.violations.clone()), [""; 0]);
        let logs = std::fs::read_dir(self.ensure_directory("logs")).unwrap().flatten().map(|entry| entry.path());
        for path in self.list_state_files().into_iter().chain(logs).filter(|path| !path.ends_with(".env")) {
            assert!(
                !String::from_utf8_lossy(&std::fs::read(&path).unwrap_or_default()).contains(SECRET_MARKER),
                "{path:?} contains a secret"
            );
        }
    }
}
