//! Scripted agents with `sluice-telegram`: chat commands, questions, files and the channel's tools.

use serde_json::json;
use sluice_fakes::telegram::Telegram;
use sluice_fakes::{BotMessage, File, FileKind, Platform, UserMessage};

use super::{AGENT_FLAGS, Host, LOCAL, USER, install_scripted_agents, list_live_agents, write_file};
use crate::chat::{Bot, OWNER, SECOND_USER};
use crate::support::{assert_contains, assert_not_contains, run_with_timeout, wait_until};

struct HostedBot {
    bot: Bot<Telegram>,
    flags: [&'static str; 2],
}

impl HostedBot {
    async fn new(flags: [&'static str; 2]) -> Self {
        let mut bot = Bot::<Telegram>::with_room().await;
        install_scripted_agents(&mut bot);
        Self { bot, flags }
    }

    async fn start_host(&self) -> Host {
        let host = Host::start(&self.bot, &["--channels", "telegram", self.flags[0], self.flags[1]]);
        self.bot.wait_until_receiving().await;
        host
    }

    /// Runs `action`, and waits for a later message that contains `expected`.
    async fn expect_after(&self, expected: &str, action: impl FnOnce(&Telegram)) -> BotMessage {
        let earlier_count = self.bot.list_messages().len();
        action(&self.bot.fake);
        let is_match = |message: &&BotMessage| message.text.contains(expected);
        let message =
            self.bot.fake.state().wait_for(|state| state.bot_messages[earlier_count..].iter().find(is_match).cloned());
        run_with_timeout(&format!("a message with {expected:?}"), message).await
    }

    async fn expect_response(&self, text: &str, expected: &str) -> BotMessage {
        self.expect_after(expected, |fake| drop(fake.send_message(UserMessage::direct::<Telegram>(OWNER, text)))).await
    }

    async fn expect_click_response(&self, message: &BotMessage, label: &str, expected: &str) -> BotMessage {
        self.expect_after(expected, |fake| fake.click_button(OWNER, message, label)).await
    }
}

fn list_labels(message: &BotMessage) -> Vec<&str> {
    message.buttons.iter().map(|(label, _)| &**label).collect()
}

#[tokio::test]
async fn model_and_mode_survive_restart_and_no_command_selects_bypass() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        let host = chat.start_host().await;
        let models = chat.expect_response("/model", "Available: small, large.").await;
        chat.expect_click_response(&models, "large", "The model is now large.").await;
        chat.expect_response("info", "model=large mode=default").await;
        for mode in ["bypassPermissions", "auto"] {
            let modes = chat.expect_response(&format!("/mode {mode}"), "That mode is not available").await;
            assert_eq!(list_labels(&modes), ["default", "acceptEdits", "plan"]);
        }
        // As a command, its prompt would have no tag, and the agent would not run the second step.
        for name in ["config", "telegram:access"] {
            let answer = chat.expect_response(&format!("/{name} && as text"), "echo: as text").await.text;
            assert!(answer.ends_with("echo: as text"), "{answer}");
        }
        chat.expect_response("/mode Plan", "The mode is now plan.").await;
        chat.expect_response("info", "model=large mode=plan").await;
        host.stop().await;

        let host = chat.start_host().await;
        chat.expect_response("info", "model=large mode=plan").await;
        host.stop().await;
    }
}

#[tokio::test]
async fn project_selects_only_named_directory_and_resume_restores_session() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        chat.bot.ensure_directory("home/website");
        write_file(&chat.bot, USER, json!({ "projects": { "site": "~/website" } }).to_string());
        let host = chat.start_host().await;
        chat.expect_response("/resume", "this chat has no earlier session").await;
        chat.expect_response("apple", "echo: apple").await;
        let projects = chat.expect_response("/project /etc", "That project is not available").await;
        assert_eq!(list_labels(&projects), ["site", "default"]);
        chat.expect_click_response(&projects, "site", "The project is now site.").await;
        chat.expect_response("info", "directory=website").await;

        let sessions = chat.expect_response("/resume", "Select a session.").await;
        chat.expect_click_response(&sessions, "1. apple", "continues the session \"apple\"").await;
        assert_eq!(chat.expect_response("history", "history:").await.text, "history: apple");
        chat.expect_response("info", "directory=project").await;
        chat.expect_response("/compact", "The session is compacted.").await;
        assert_eq!(chat.expect_response("history", "history:").await.text, "history: summary");
        host.stop().await;
    }
}

#[tokio::test]
async fn agent_sends_files_only_from_selected_project() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        write_file(&chat.bot, "home/website/report.txt", "content");
        write_file(&chat.bot, "home/api/private.txt", "private");
        write_file(&chat.bot, USER, json!({ "projects": { "site": "~/website", "api": "~/api" } }).to_string());
        let host = chat.start_host().await;
        chat.expect_response("/project site", "The project is now site.").await;
        chat.expect_response(r#"call send_files {"files": ["../api/private.txt"]}"#, "only from the project").await;
        chat.bot.send_direct_message(OWNER, r#"call send_files {"files": ["report.txt"]}"#);
        let message = chat.bot.wait_for_matching_message("the file", |message| message.file.is_some()).await;
        assert_eq!(message.file, Some(("report.txt".into(), "content".into())));
        host.stop().await;
    }
}

#[tokio::test]
async fn preview_omits_secret_that_is_split_across_chunks() {
    for flags in AGENT_FLAGS {
        let mut chat = HostedBot::new(flags).await;
        chat.bot.set_env("MODEL_API_KEY", "correct horse");
        chat.bot.set_env("SLUICE_PROGRESS_AFTER", "0s");
        let host = chat.start_host().await;
        // The scripted agent sends one chunk for each word.
        chat.bot.send_direct_message(OWNER, "key correct horse expired && wait go");
        let preview = chat.bot.fake.state().wait_for(|state| {
            state.streams.iter().map(|stream| &stream.text).find(|text| text.contains("expired")).cloned()
        });
        let preview = run_with_timeout("the preview", preview).await;
        assert!(
            preview.contains("redacted") && !preview.contains("correct") && !preview.contains("horse"),
            "{preview}"
        );
        host.stop().await;
    }
}

#[tokio::test]
async fn stop_discards_message_that_waits_for_agent() {
    let chat = HostedBot::new(AGENT_FLAGS[1]).await;
    let host = Host::start(
        &chat.bot,
        &[
            "--channels",
            "telegram",
            "--agent-command",
            "until [ ! -e hold ]; do touch held; sleep 0.02; done; exec acp-agent",
        ],
    );
    chat.bot.wait_until_receiving().await;
    write_file(&chat.bot, "project/hold", "");
    chat.bot.send_direct_message(OWNER, "stopped");
    wait_until("the agent to start", async || chat.bot.root().join("project/held").exists()).await;
    chat.expect_response("/stop", "Stopped. The agent did not get the message.").await;
    std::fs::remove_file(chat.bot.root().join("project/hold")).unwrap();
    chat.expect_response("history", "history:").await;
    let texts: Vec<_> = chat.bot.list_messages().into_iter().map(|message| message.text).collect();
    assert_eq!(texts, ["Stopped. The agent did not get the message.", "history:"]);
    host.stop().await;
}

#[tokio::test]
async fn status_in_room_describes_conversation_without_paths() {
    let chat = HostedBot::new(AGENT_FLAGS[0]).await;
    let host = chat.start_host().await;
    for (text, expected) in [("hello", "echo: "), ("/status", "In a terminal: claude --resume ")] {
        let message = UserMessage::in_room::<Telegram>(1, OWNER, text);
        chat.expect_after(expected, |fake| drop(fake.send_message(message))).await;
    }
    assert_not_contains(&format!("{:?}", chat.bot.list_messages()), &chat.bot.root().display().to_string());
    host.stop().await;
}

#[tokio::test]
async fn status_describes_session_and_its_terminal_command() {
    let chat = HostedBot::new(AGENT_FLAGS[0]).await;
    let host = chat.start_host().await;
    chat.expect_response("hello", "echo: hello").await;
    let status = chat.expect_response("/status", "Agent: Claude Code (idle, started ").await.text;
    let directory = chat.bot.ensure_directory("project").display().to_string();
    assert_contains(&status, "Model: small\nMode: default\nProject: project\nContext: 1200 of 200000 tokens\n");
    assert_contains(&status, &format!("In a terminal: cd '{directory}' && claude --resume "));
    host.stop().await;
}

#[tokio::test]
async fn stop_terminates_agent_that_ignores_cancellation() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        let host = chat.start_host().await;
        chat.expect_response("/stop", "No turn is running.").await;
        chat.bot.send_direct_message(OWNER, "hang");
        host.wait_for_output("\nhang\n").await;
        chat.expect_response("/new", "a turn is running").await;
        chat.expect_response("/stop", "Stopped.").await;
        assert_eq!(list_live_agents(&chat.bot), []);
        host.stop().await;
    }
}

#[tokio::test]
async fn stop_closes_pending_approval() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        let host = chat.start_host().await;
        let prompt = chat.expect_response("run touch ran", "touch ran").await;
        chat.expect_response("/stop", "Stopped.").await;
        chat.bot.wait_until_prompt_closed(&prompt).await;
        assert!(!chat.bot.root().join("project/ran").exists());
        host.stop().await;
    }
}

#[tokio::test]
async fn question_plan_and_denial_reason_reach_agent() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        let host = chat.start_host().await;
        let question = chat.expect_response("ask", "Which color?").await;
        chat.expect_click_response(&question, "Blue", "chose: Blue").await;
        let plan = chat.expect_response("plan", "Test").await;
        chat.expect_click_response(&plan, list_labels(&plan)[0], "plan approved").await;
        let prompt = chat.expect_response("run touch ran", "touch ran").await;
        let request_id = prompt.text.split("\"no ").nth(1).unwrap().split('"').next().unwrap();
        let answer = chat.expect_response(&format!("no {request_id} too risky"), "denied: ").await.text;
        // An ACP agent answers once before it gets the reason.
        let first_answer = if flags[1] == "claude" { "" } else { "denied: rejected\n\n" };
        assert_eq!(answer, format!("{first_answer}denied: too risky"));
        host.stop().await;
    }
}

#[tokio::test]
async fn agent_gets_image_and_reads_only_event_files_without_approval() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        let host = chat.start_host().await;
        for (text, expected) in [("prompt", "images=1"), ("read image_path", "read: GIF89a")] {
            let file = Some(File { kind: FileKind::Photo, name: "photo.gif".into(), bytes: b"GIF89a".into() });
            let message = UserMessage { file, ..UserMessage::direct::<Telegram>(OWNER, text) };
            chat.expect_after(expected, |fake| drop(fake.send_message(message))).await;
        }
        let access_path = chat.bot.state_directory.join("access.json");
        chat.expect_response(&format!("call read_event_file {}", json!({ "path": access_path })), "no event of this")
            .await;
        chat.expect_response(&format!("read {}", access_path.display()), "Permission: Read").await;
        host.stop().await;
    }
}

#[tokio::test]
async fn agent_uses_channel_tools_under_rules_of_server_and_host() {
    for flags in AGENT_FLAGS {
        let chat = HostedBot::new(flags).await;
        write_file(&chat.bot, "project/report.txt", "content");
        write_file(&chat.bot, LOCAL, json!({ "permissions": { "deny": ["mcp__telegram__react"] } }).to_string());
        let host = chat.start_host().await;
        let tools = chat.expect_response("tools", "tools: ").await.text;
        assert_eq!(
            tools,
            "tools: edit_message download_attachment fetch_messages send_files send_message read_event_file"
        );
        let make_arguments = |user| json!({ "chat_id": Telegram::get_direct_chat_id(user), "text": "forwarded" });
        for (tool, arguments, expected) in [
            ("react", json!({}), "denied by rule mcp__telegram__react"),
            ("reply", make_arguments(OWNER), "your final answer is sent as the reply"),
            ("send_message", make_arguments(OWNER), "your final answer is sent to this chat"),
            ("send_files", json!({ "files": ["../state/access.json"] }), "nothing was sent"),
        ] {
            chat.expect_response(&format!("call {tool} {arguments}"), expected).await;
        }
        let message =
            chat.expect_response(&format!("call send_message {}", make_arguments(SECOND_USER)), "forwarded").await;
        assert_eq!(message.chat, Telegram::get_direct_chat_id(SECOND_USER));
        chat.bot.send_direct_message(OWNER, r#"call send_files {"files": ["report.txt"]}"#);
        let message = chat.bot.wait_for_matching_message("the file", |message| message.file.is_some()).await;
        assert_eq!(
            (message.chat, message.file),
            (Telegram::get_direct_chat_id(OWNER), Some(("report.txt".into(), "content".into())))
        );
        host.stop().await;
    }
}

#[tokio::test]
async fn message_stays_queued_until_agent_can_start() {
    let chat = HostedBot::new(AGENT_FLAGS[1]).await;
    let host = chat.start_host().await;
    write_file(&chat.bot, "home/logged-out", "");
    chat.expect_response("hello", "stays queued: the ACP agent is not logged in").await;
    chat.expect_after("echo: hello", |_| std::fs::remove_file(chat.bot.root().join("home/logged-out")).unwrap()).await;
    host.stop().await;
}

#[tokio::test]
async fn stop_ends_exec_command() {
    let chat = HostedBot::new(["--exec", "echo $$ >pid; exec sleep 100"]).await;
    let (host, pid_path) = (chat.start_host().await, chat.bot.root().join("project/pid"));
    chat.expect_response("/new", "the command needs --agent").await;
    chat.bot.send_direct_message(OWNER, "hello");
    wait_until("the command to start", async || !super::read_lines(&pid_path).is_empty()).await;
    chat.expect_response("/stop", "Stopped.").await;
    super::wait_for_process_exit(super::parse_pid(&super::read_lines(&pid_path)[0])).await;
    host.stop().await;
}
