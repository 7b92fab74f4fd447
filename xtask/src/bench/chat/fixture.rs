//! A chat program that is connected to its platform's fake.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use sluice_fakes::{BotMessage, File, Platform, UserMessage};
use sluice_host::event::Event;
use tokio::time::{sleep, timeout};

use crate::bench::target::{Environment, Session, Target, run_with_timeout};

/// The fakes reserve some lower numbers for bots.
pub const FIRST_USER: u32 = 1_000;

pub struct Fixture<'a, P> {
    pub fake: P,
    pub environment: Environment<'a>,
    pub session: Session,
    unused_users: std::ops::Range<u32>,
}

/// Allows `user_count` users. `FIRST_USER` is the last entry, which a linear search finds last.
pub async fn prepare_environment<P: Platform>(target: &Target, user_count: u32) -> Result<(P, Environment<'_>)> {
    let (fake, mut environment) = (P::start().await, target.create_environment()?);
    fake.get_env().into_iter().for_each(|(key, value)| environment.set_env(key, value));
    let allowed: Vec<_> = (FIRST_USER..FIRST_USER + user_count).rev().map(P::get_user_id).collect();
    environment.write_access(&json!({ "dmPolicy": "allowlist", "allowFrom": allowed, "groups": {}, "pending": {} }))?;
    Ok((fake, environment))
}

pub async fn wait_for_message(fake: &impl Platform, expected: &str) -> Result<BotMessage> {
    let message =
        fake.state().wait_for(|state| state.bot_messages.iter().rfind(|it| it.text.contains(expected)).cloned());
    run_with_timeout(&format!("a message containing {expected:?}"), message).await
}

impl<'a, P: Platform> Fixture<'a, P> {
    /// Returns after the target has delivered a message.
    pub async fn start(target: &'a Target, user_count: u32) -> Result<Self> {
        let (fake, environment) = prepare_environment::<P>(target, user_count).await?;
        let mut session = environment.start_session().await?;
        // A peer loses the messages that are sent before it has connected.
        let first_delivery = async {
            loop {
                fake.send_message(UserMessage::direct::<P>(FIRST_USER, "are you there?"));
                if let Ok(result) = timeout(Duration::from_millis(300), session.receive_event()).await {
                    return result;
                }
            }
        };
        run_with_timeout("the first message", first_delivery).await??;
        while let Ok(Ok(_)) = timeout(Duration::from_millis(300), session.receive_event()).await {}
        Ok(Self { fake, environment, session, unused_users: FIRST_USER + 1..FIRST_USER + user_count })
    }

    /// Sends the first message of a user, and returns its event. Each reply is measured in a new chat, because the
    /// rate limit of one chat would otherwise dominate.
    pub async fn open_chat(&mut self, file: Option<File>) -> Result<Event> {
        let user = self.unused_users.next().context("every allowed user has been used")?;
        self.fake.send_message(UserMessage { file, ..UserMessage::direct::<P>(user, "hello") });
        let event = self.session.receive_event().await?;
        // The typing indicator is sent in this time.
        sleep(Duration::from_millis(100)).await;
        Ok(event)
    }
}
