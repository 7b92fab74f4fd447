//! A chat binary that is configured for its platform's fake.

use anyhow::{Context, Result};
use sluice_fakes::{BotMessage, Platform, UserMessage};

use super::assertions::run_with_timeout;
use super::programs::read_output;
use super::sandbox::Sandbox;

pub const OWNER: u32 = 1;
pub const SECOND_USER: u32 = 2;

pub struct ChatBot<P> {
    pub fake: P,
}

impl<P: Platform> ChatBot<P> {
    /// Configures the binary through environment variables and `access allow`, which needs no Claude Code.
    pub async fn configure(sandbox: &mut Sandbox, allowed_users: &[u32]) -> Result<Self> {
        let fake = P::start().await;
        fake.get_env().into_iter().for_each(|(name, value)| sandbox.set_env(name, value));
        for &user in allowed_users {
            sandbox.run(&format!("sluice-{}", P::NAME), &["access", "allow", &P::get_user_id(user)]).await?;
        }
        Ok(Self { fake })
    }

    /// Runs `setup`, which saves the credentials and installs the Claude Code plugin. Also returns the launch command
    /// that it prints.
    pub async fn run_setup(sandbox: &mut Sandbox, allowed_users: &[u32]) -> Result<(Self, String)> {
        let fake = P::start().await;
        let mut credentials = fake.get_env();
        let (url_variable, api_url) = credentials.pop().context("the fake has no API URL")?;
        sandbox.set_env(url_variable, api_url);
        let mut setup = sandbox.build_command(&format!("sluice-{}", P::NAME), &["setup", "--yes"]);
        setup.envs(credentials).args(allowed_users.iter().map(|&user| format!("--allow={}", P::get_user_id(user))));
        let output = run_with_timeout("setup to exit", read_output(&mut setup)).await??;
        Ok((Self { fake }, output.lines().last().unwrap_or_default().trim().to_owned()))
    }

    pub fn send_direct_message(&self, user: u32, text: &str) {
        self.fake.send_message(UserMessage::direct::<P>(user, text));
    }

    /// Waits until the bot has sent `user` a direct message that contains `expected`.
    pub async fn wait_for_message(&self, user: u32, expected: &str) -> Result<BotMessage> {
        let is_match =
            |message: &BotMessage| message.chat == P::get_direct_chat_id(user) && message.text.contains(expected);
        self.wait_for_matching_message(&format!("a bot message containing {expected:?}"), is_match).await
    }

    pub async fn wait_for_matching_message(
        &self,
        description: &str,
        is_match: impl Fn(&BotMessage) -> bool,
    ) -> Result<BotMessage> {
        let message = self.fake.state().wait_for(|state| state.bot_messages.iter().find(|it| is_match(it)).cloned());
        let list_texts =
            || self.fake.state().read(|state| state.bot_messages.iter().map(|it| it.text.clone()).collect::<Vec<_>>());
        run_with_timeout(description, message).await.with_context(|| format!("the bot sent {:#?}", list_texts()))
    }

    /// Clicks the first button of `message` whose label contains `label_part`.
    pub fn click_button(&self, user: u32, message: &BotMessage, label_part: &str) -> Result<()> {
        let button = message.buttons.iter().find(|(label, _)| label.contains(label_part));
        let (label, _) = button.with_context(|| format!("no button {label_part:?} in {message:?}"))?;
        self.fake.click_button(user, message, label);
        Ok(())
    }
}
