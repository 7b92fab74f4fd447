//! The agents that `sluice-host --agent` runs, and the host itself.

use anyhow::Result;
use serde_json::{Value, json};
use sluice_fakes::telegram::Telegram;
use tokio::process::Child;

use super::claude_code;
use crate::e2e::chat_bot::{ChatBot, OWNER, SECOND_USER};
use crate::e2e::mock_model::{API_KEY, ModelRequest};
use crate::e2e::programs::{CLAUDE_CODE, CODEX_ACP, GEMINI_CLI, OPENCODE, Program};
use crate::e2e::sandbox::Sandbox;

pub struct HostedAgent {
    /// The value of `--agent`.
    pub name: &'static str,
    pub programs: &'static [Program],
    /// The model's name for a tool of the Telegram channel starts with this.
    pub channel_tool_prefix: &'static str,
    arguments: &'static [&'static str],
    configure: fn(&mut Sandbox) -> Result<()>,
    /// Returns the name and the arguments of the tool that runs a shell command.
    build_shell_call: fn(&str) -> (&'static str, Value),
}

pub const CLAUDE: HostedAgent = HostedAgent {
    name: "claude",
    programs: &[CLAUDE_CODE],
    channel_tool_prefix: "mcp__telegram__",
    arguments: &[],
    configure: claude_code::configure,
    build_shell_call: |command| ("Bash", describe_command(command)),
};

pub const HOSTED_AGENTS: [&HostedAgent; 4] = [
    &CLAUDE,
    &HostedAgent {
        name: "codex",
        programs: &[CODEX_ACP],
        channel_tool_prefix: "mcp__telegram.",
        arguments: &[],
        configure: configure_codex,
        build_shell_call: |command| {
            let arguments = json!({
                "cmd": command, "yield_time_ms": 2000, "sandbox_permissions": "require_escalated", "justification": "A test",
            });
            ("exec_command", arguments)
        },
    },
    &HostedAgent {
        name: "gemini",
        programs: &[GEMINI_CLI],
        channel_tool_prefix: "mcp_telegram_",
        // Without a fixed model, it first asks another model to choose one.
        arguments: &["--", "--model", "gemini-2.5-pro"],
        configure: configure_gemini,
        build_shell_call: |command| ("run_shell_command", describe_command(command)),
    },
    &HostedAgent {
        name: "opencode",
        programs: &[OPENCODE],
        channel_tool_prefix: "telegram_",
        arguments: &[],
        configure: configure_opencode,
        build_shell_call: |command| ("bash", describe_command(command)),
    },
];

impl HostedAgent {
    /// Configures the agent and a Telegram bot with two users, and starts the host.
    pub async fn start_with_bot(&self, sandbox: &mut Sandbox) -> Result<(ChatBot<Telegram>, Child)> {
        (self.configure)(sandbox)?;
        let bot = ChatBot::configure(sandbox, &[OWNER, SECOND_USER]).await?;
        Ok((bot, self.start_host(sandbox).await?))
    }

    pub async fn start_host(&self, sandbox: &Sandbox) -> Result<Child> {
        let host = sandbox
            .spawn("sluice-host", &[&["--channels", "telegram", "--agent", self.name], self.arguments].concat())?;
        sandbox.wait_for_status("telegram", "Receiving").await?;
        Ok(host)
    }

    pub fn respond_with_command(&self, request: ModelRequest, command: &str) {
        let (tool_name, arguments) = (self.build_shell_call)(command);
        request.respond_with_tool_call(tool_name, arguments);
    }
}

fn describe_command(command: &str) -> Value {
    json!({ "command": command, "description": "Run a step" })
}

fn configure_codex(sandbox: &mut Sandbox) -> Result<()> {
    let config = format!(
        "model = 'gpt-5'\nmodel_provider = 'mock'\n[model_providers.mock]\nname = 'mock'\nbase_url = '{}/v1'\n\
         env_key = 'MOCK_API_KEY'\nwire_api = 'responses'\n",
        sandbox.model.base_url
    );
    sandbox.set_env("MOCK_API_KEY", API_KEY);
    sandbox.write_file("home/.codex/config.toml", config).map(drop)
}

fn configure_gemini(sandbox: &mut Sandbox) -> Result<()> {
    sandbox.set_env("GEMINI_API_KEY", API_KEY);
    sandbox.set_env("GOOGLE_GEMINI_BASE_URL", sandbox.model.base_url.clone());
    sandbox.set_env("GEMINI_CLI_TRUST_WORKSPACE", "true");
    let settings = json!({
        "security": { "auth": { "selectedType": "gemini-api-key" } },
        "privacy": { "usageStatisticsEnabled": false },
    });
    sandbox.write_file("home/.gemini/settings.json", settings).map(drop)
}

fn configure_opencode(sandbox: &mut Sandbox) -> Result<()> {
    sandbox.set_env("OPENCODE_DISABLE_MODELS_FETCH", "1");
    sandbox.set_env("OPENCODE_DISABLE_DEFAULT_PLUGINS", "1");
    let options = json!({ "baseURL": format!("{}/v1", sandbox.model.base_url), "apiKey": API_KEY });
    let provider = json!({ "npm": "@ai-sdk/openai-compatible", "options": options, "models": { "model": {} } });
    let config = json!({ "model": "mock/model", "provider": { "mock": provider } });
    sandbox.write_file("home/.config/opencode/opencode.json", config).map(drop)
}
