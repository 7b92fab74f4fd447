//! The `setup` command, with and without a pseudo-terminal.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use sluice_fakes::{Platform, SECRET_MARKER};

use super::{Bot, OWNER, SECOND_USER, UNPAIRED_USER};
use crate::support::{assert_contains, assert_not_contains};

test_all_platforms!(
    interactive_setup_configures_channel_from_empty_state,
    repeated_setup_changes_no_files,
    setup_pairs_through_running_receiver,
    interrupted_setup_restores_allowlist_policy,
    setup_reads_token_from_stdin,
    setup_does_not_save_rejected_token,
    setup_adopts_official_plugin_state,
    configure_command_shows_state_and_rejects_token,
);

const SETUP_WITHOUT_CLAUDE: [&str; 3] = ["setup", "--no-plugin", "--no-permissions"];

impl<P: Platform> Bot<P> {
    /// Removes the credentials from the environment, and returns them.
    pub fn remove_credentials(&mut self) -> Vec<(&'static str, String)> {
        let mut credentials = self.fake.get_env();
        credentials.retain(|(_, value)| value.contains(SECRET_MARKER));
        credentials.iter().for_each(|(variable, _)| drop(self.env.remove(*variable)));
        credentials
    }

    fn read_access_file(&self) -> Value {
        serde_json::from_str(&self.read_state_file("access.json")).unwrap()
    }

    async fn request_pairing_code(&self, user_number: u32) -> String {
        self.send_direct_message(user_number, "hello");
        let message = self
            .wait_for_matching_message("a code", |message| {
                message.chat == P::get_direct_chat_id(user_number) && message.text.contains("pair ")
            })
            .await;
        let code = message.text.split_whitespace().next_back().unwrap();
        assert_contains(&message.text, &format!("Your pairing code is {code}"));
        assert_contains(&message.text, "type the code where setup asks for it");
        code.to_owned()
    }
}

pub fn make_revoked_token(token: &str) -> String {
    token.replace(SECRET_MARKER, &format!("{SECRET_MARKER}Old"))
}

async fn interactive_setup_configures_channel_from_empty_state<P: Platform>() {
    let mut bot = Bot::<P>::new().await;
    let (name, credentials) = (P::NAME, bot.remove_credentials());
    bot.install_on_path();
    let mut terminal = bot.spawn_in_terminal(&["setup"]);
    terminal.wait_for_text("https://").await;
    for (variable, token) in &credentials {
        terminal.answer_hidden_prompt(&format!("Paste {variable}"), &make_revoked_token(token)).await;
    }
    for (variable, token) in &credentials {
        terminal.answer_hidden_prompt(&format!("Paste {variable}"), &format!(" \"{token}\" ")).await;
    }
    terminal.wait_for_text("Authenticated as @").await;
    terminal.wait_for_text("Waiting for your message").await;
    bot.wait_until_receiving().await;
    // An unknown user requests a code before the owner does, and must not be paired.
    let (other_code, code) = (bot.request_pairing_code(UNPAIRED_USER).await, bot.request_pairing_code(OWNER).await);
    // The response to a later message proves that the owner's message has been acknowledged.
    bot.request_pairing_code(SECOND_USER).await;
    terminal.answer_prompt("Type the code", "zzzzzz").await;
    terminal.wait_for_text(r#"pairing code "zzzzzz" not found"#).await;
    assert_not_contains(&terminal.read_screen(), &code);
    terminal.answer_prompt("Type the code", &format!("/{name}:access pair {}", code.to_uppercase())).await;
    terminal.answer_prompt("Use the host", "").await;
    terminal.answer_prompt("Install the plugin", "").await;
    terminal.answer_prompt("without asking?", "y").await;
    terminal.answer_prompt("reading secrets?", "YES").await;
    let screen = terminal.wait_for_exit_code(0).await;

    assert_not_contains(&screen, SECRET_MARKER);
    assert_not_contains(&screen, &other_code);
    assert_contains(
        screen.lines().last().unwrap(),
        &format!("claude --dangerously-load-development-channels plugin:{name}@sluice"),
    );
    assert_eq!(bot.state_directory.join(".env").metadata().unwrap().mode() & 0o777, 0o600);
    let access = bot.read_access_file();
    assert_eq!((&access["dmPolicy"], &access["allowFrom"]), (&json!("allowlist"), &json!([P::get_user_id(OWNER)])));
    let marketplace = bot.root().join("home/.claude/channels/sluice-marketplace");
    assert_eq!(
        bot.read_claude_calls(),
        [format!("plugin marketplace add {}", marketplace.display()), format!("plugin install {name}@sluice")]
    );
    assert!(marketplace.join(format!("plugins/{name}/.claude-plugin/plugin.json")).exists());
    let (rules, state) = (&bot.read_claude_settings()["permissions"], bot.state_directory.display());
    assert_eq!(
        rules["allow"],
        json!([format!("mcp__plugin_{name}_{name}__reply"), format!("Read(/{state}/inbox/**)")])
    );
    for rule in
        [format!("Bash(*sluice-{name} access*)"), format!("Read(/{state}/.env)"), format!("Edit(/{state}/access.json)")]
    {
        assert!(rules["deny"].as_array().unwrap().contains(&rule.into()), "{rules}");
    }

    let mut session = bot.start_session().await;
    assert_eq!(bot.wait_for_message("Paired").await.chat, P::get_direct_chat_id(OWNER));
    bot.assert_no_pending_events(&mut session).await;
}

async fn repeated_setup_changes_no_files<P: Platform>() {
    let mut bot = Bot::<P>::new().await;
    bot.install_on_path();
    bot.run(&["setup", "--yes", "--allow", &P::get_user_id(OWNER)]).await;
    bot.remove_credentials();
    let read_files = || (bot.read_state_file(".env"), bot.read_state_file("access.json"), bot.read_claude_settings());
    let before = read_files();
    let mut terminal = bot.spawn_in_terminal(&["setup"]);
    terminal.answer_prompt("Keep this bot?", "").await;
    terminal.answer_prompt("Pair another?", "").await;
    terminal.answer_prompt("Use the host", "").await;
    terminal.answer_prompt("the plugin", "n").await;
    assert_not_contains(&terminal.wait_for_exit_code(0).await, "Adopting");
    assert_eq!(bot.read_claude_calls().len(), 2);
    bot.run(&["setup", "--yes"]).await;
    assert!(read_files() == before);
}

async fn setup_pairs_through_running_receiver<P: Platform>() {
    let bot = Bot::<P>::after_setup().await;
    let mut session = bot.start_session().await;
    let mut terminal = bot.spawn_in_terminal(&SETUP_WITHOUT_CLAUDE);
    terminal.answer_prompt("Pair another?", "y").await;
    terminal.wait_for_text("Waiting for your message").await;
    let code = bot.request_pairing_code(SECOND_USER).await;
    assert_eq!(bot.get_status().await["queues"][0]["receiver"], session.pid);
    terminal.answer_prompt("Type the code", &code).await;
    terminal.wait_for_exit_code(0).await;
    assert_eq!(bot.read_access_file()["dmPolicy"], "allowlist");
    bot.send_direct_message(SECOND_USER, "I am in");
    assert_eq!(session.receive_text().await, "I am in");
}

async fn interrupted_setup_restores_allowlist_policy<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let mut terminal = bot.spawn_in_terminal(&SETUP_WITHOUT_CLAUDE);
    terminal.answer_prompt("Pair another?", "y").await;
    terminal.wait_for_text("Waiting for your message").await;
    assert_eq!(bot.read_access_file()["dmPolicy"], "pairing");
    terminal.interrupt();
    terminal.wait_for_exit_code(130).await;
    assert_eq!(bot.read_access_file()["dmPolicy"], "allowlist");
}

async fn setup_reads_token_from_stdin<P: Platform>() {
    let mut bot = Bot::<P>::new().await;
    let arguments = ["setup", "--yes", "--no-plugin", "--token-stdin"];
    assert_contains(&bot.run_with_input(&arguments, "x").await.stderr, "would override --token-stdin");
    let credentials = bot.remove_credentials();
    let input: String = credentials.iter().map(|(_, token)| format!("{token}\r\n")).collect();
    let output = bot.run_with_input(&arguments, format!("\u{feff}{input}")).await;
    assert_eq!(output.code, Some(0), "{}", output.stderr);
    assert_contains(&output.stdout, "No sender is paired yet");
    assert_not_contains(&(output.stdout + &output.stderr), SECRET_MARKER);
    assert_eq!(
        bot.read_state_file(".env"),
        credentials.iter().map(|(variable, token)| format!("{variable}={token}\n")).collect::<String>()
    );
    assert_contains(&bot.run(&["access"]).await, "Policy: pairing");
}

async fn setup_does_not_save_rejected_token<P: Platform>() {
    let mut bot = Bot::<P>::new().await;
    let credentials = bot.remove_credentials();
    for (revoked_variable, _) in &credentials {
        let format_line = |(variable, token): &(&str, String)| {
            format!(
                "{variable}={}\n",
                if variable == revoked_variable { make_revoked_token(token) } else { token.clone() }
            )
        };
        let output = bot
            .run_with_input(
                &["setup", "--yes", "--token-stdin"],
                credentials.iter().rev().map(format_line).collect::<String>(),
            )
            .await;
        assert_eq!(output.code, Some(1), "{}", output.stdout);
        assert_contains(&output.stderr, revoked_variable);
        assert_not_contains(&output.stderr, SECRET_MARKER);
        assert!(!bot.state_directory.join(".env").exists());
    }
}

async fn setup_adopts_official_plugin_state<P: Platform>() {
    let mut bot = Bot::<P>::with_access(
        json!({ "dmPolicy": "pairing", "groups": { P::get_room_id(1): { "allowFrom": [] } }, "theirs": 1 }),
    )
    .await;
    let saved: String =
        bot.remove_credentials().iter().map(|(variable, token)| format!("{variable}={token}\n")).collect();
    bot.write_state_file(".env", &saved);
    bot.install_on_path();
    let official = format!("{}@claude-plugins-official", P::NAME);
    bot.write_claude_settings(json!({ "enabledPlugins": { &official: true } }));
    let output = bot.run(&["setup", "--yes"]).await;
    assert_contains(&output, "1 paired sender and 1 room");
    assert_contains(&output, &format!("Room {} allows the paired senders, no longer every member", P::get_room_id(1)));
    assert_eq!(bot.read_claude_calls()[2], format!("plugin disable --scope user {official}"));
    assert_eq!(bot.read_state_file(".env"), saved);
    let access = bot.read_access_file();
    assert_eq!((&access["dmPolicy"], &access["theirs"]), (&json!("allowlist"), &json!(1)));
}

async fn configure_command_shows_state_and_rejects_token<P: Platform>() {
    let mut bot = Bot::<P>::paired().await;
    let (command, token) = (format!("{}:configure", P::NAME), bot.remove_credentials().remove(0).1);
    let state = bot.run_slash_command(&command, "").await;
    for part in ["is not set", &format!("Paired: {}", P::get_user_id(OWNER)), &format!("sluice-{} setup", P::NAME)] {
        assert_contains(&state, part);
    }
    let error = bot.run_slash_command(&command, &token).await;
    assert_contains(&error, "Nothing was saved");
    assert_not_contains(&error, SECRET_MARKER);
    assert!(!bot.state_directory.join(".env").exists());
}
