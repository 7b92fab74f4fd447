//! `setup`: credentials, the first sender, and either the agent or the plugin and its permissions. Each step is idempotent.

use std::io::{self, IsTerminal};

use anyhow::Result;
use clap::Args;
use clap::builder::PossibleValuesParser;

use crate::claude_code::settings::Settings;
use crate::claude_code::{self, permission_rules, plugin};
use crate::cli::channel_setup::{ChannelSetup, format_binary_name};
use crate::cli::doctor::agent::{AGENT_NAMES, AGENT_VARIABLE, check_agent, format_host_command, get_chosen_agent};
use crate::cli::doctor::claude_code::check_claude_code;
use crate::model::health::Diagnostic;
use crate::print_line;
use crate::state::StateDir;
use crate::state::env::Env;
use crate::sys::os;
use crate::terminal::prompt::{Interrupted, Prompter, start_spinner};
use crate::terminal::report::DiagnosticReport;
use crate::terminal::style::{BOLD, DIM};

#[derive(Args)]
pub(super) struct SetupOptions<S: Args> {
    /// Don't prompt: keep valid settings and accept each default
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    platform: S,
    /// Use sluice-host with this agent, instead of the plugin
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = PossibleValuesParser::new(AGENT_NAMES))]
    #[arg(conflicts_with = "plugin")]
    agent: Option<String>,
    /// Use the Claude Code plugin, instead of sluice-host
    #[arg(long, conflicts_with = "no_plugin")]
    plugin: bool,
    /// Don't install the plugin in Claude Code
    #[arg(long)]
    no_plugin: bool,
    /// Don't add permission rules to Claude Code's settings
    #[arg(long)]
    no_permissions: bool,
}

impl<S: Args> SetupOptions<S> {
    pub fn require_terminal(&self) -> Result<(), String> {
        let can_continue = self.yes || (io::stdin().is_terminal() && io::stderr().is_terminal());
        can_continue
            .then_some(())
            .ok_or("`setup` asks questions, and there is no terminal. Run it in one, or add --yes".into())
    }
}

pub(super) async fn run_setup<C: ChannelSetup>(options: SetupOptions<C::SetupFlags>, state: &StateDir) -> Result<()> {
    let prompter = Prompter { is_interactive: !options.yes };
    // No signal handler yet: a shell re-enables echo after a hidden prompt only if the signal kills the process.
    C::obtain_credentials(&options.platform, state, &prompter).await?;
    let stop_signal = os::listen_for_stop_signal()?;
    let remaining_steps = async {
        C::allow_first_senders(&options.platform, state, &prompter).await?;
        let agent = choose_agent(&options, state, &prompter).await?;
        if agent != get_chosen_agent(state) {
            Env::save(state, AGENT_VARIABLE, agent.as_deref().unwrap_or_default())?;
        }
        if agent.is_none() && !options.no_plugin {
            install_plugin(C::NAME, &prompter).await?;
        }
        if agent.is_none() && !options.no_permissions {
            let question = "Let Claude Code reply and read attachments without asking?";
            add_rules("allow", question, permission_rules::list_allow_rules(C::NAME, state), &prompter).await?;
        }
        // Claude Code also applies these rules when the host runs it.
        if agent.as_ref().is_none_or(|agent| agent == "claude") && !options.no_permissions {
            let question = "Keep the model from changing who has access and from reading secrets?";
            add_rules("deny", question, permission_rules::list_deny_rules(C::NAME, state), &prompter).await?;
        }
        print_launch_instructions(C::NAME, agent.as_deref()).await;
        anyhow::Ok(())
    };
    tokio::select! {
        result = remaining_steps => result,
        () = stop_signal => Err(Interrupted.into()),
    }
}

/// Returns the agent for the host route, or `None` for the plugin route.
async fn choose_agent<S: Args>(
    options: &SetupOptions<S>,
    state: &StateDir,
    prompter: &Prompter,
) -> Result<Option<String>> {
    if options.agent.is_some() || options.plugin {
        return Ok(options.agent.as_ref().map(|agent| agent.to_lowercase()));
    }
    let current_agent = get_chosen_agent(state);
    if !prompter.is_interactive() || options.no_plugin {
        return Ok(current_agent);
    }
    print_line!(
        "\n{BOLD}Plugin{BOLD:#}: messages join a Claude Code session in your terminal. Your account must have channels."
    );
    print_line!(
        "{BOLD}Host{BOLD:#}:   sluice-host runs an agent for each chat, with no terminal session and no channel flag."
    );
    if !prompter.confirm("Use the host instead of the plugin?", current_agent.is_some()).await? {
        return Ok(None);
    }
    let default_agent = current_agent.unwrap_or_else(|| AGENT_NAMES[0].into());
    loop {
        let question = format!("Which agent: {}? {DIM}[{default_agent}]{DIM:#}", AGENT_NAMES.join(", "));
        match prompter.read_line(&question).await?.to_lowercase() {
            answer if answer.is_empty() => return Ok(Some(default_agent)),
            answer if AGENT_NAMES.contains(&&*answer) => return Ok(Some(answer)),
            _ => {}
        }
    }
}

async fn print_launch_instructions(platform: &str, agent: Option<&str>) {
    print_line!("");
    let mut report = DiagnosticReport::without_passes();
    let (host, command) = match agent {
        Some(agent) => {
            check_agent(agent, &mut report).await;
            ("the host", format_host_command(platform, agent))
        }
        None => {
            check_claude_code(platform, &mut report);
            ("Claude Code", claude_code::format_launch_command(platform))
        }
    };
    let binary = format_binary_name(platform);
    print_line!("If no events arrive, run `{binary} doctor`. Launch {host} in your project with:\n");
    print_line!("  {BOLD}{command}{BOLD:#}");
}

async fn install_plugin(platform: &str, prompter: &Prompter) -> Result<()> {
    let (id, settings) = (plugin::format_id(platform), Settings::load_user()?);
    let (own_ids, conflicting_ids): (Vec<_>, Vec<_>) = settings
        .find_plugins(platform)
        .filter_map(|(id, is_enabled)| is_enabled.then_some(id))
        .partition(|other| *other == id);
    print_line!("");
    let verb = if own_ids.is_empty() { "Install" } else { "Update" };
    if !prompter.confirm(&format!("{verb} the plugin {id} in Claude Code?"), true).await? {
        return Ok(());
    }
    let marketplace = plugin::unpack_marketplace()?;
    let Ok(claude) = which::which("claude") else {
        let directory = marketplace.to_string_lossy();
        let commands = format!(
            "Install Claude Code, then run `claude plugin marketplace add {}` and `claude plugin install {id}`",
            shlex::try_quote(&directory)?
        );
        DiagnosticReport::without_passes()
            .add_diagnostic(Diagnostic::warning("`claude` is not on PATH, so the plugin is only unpacked", commands));
        return Ok(());
    };
    let spinner = start_spinner("Installing the plugin");
    plugin::run_plugin_command(&claude, &["marketplace", "add"], &marketplace).await?;
    plugin::run_plugin_command(&claude, &["install"], &id).await?;
    drop(spinner);
    print_line!("Installed {id}.");
    for other_id in conflicting_ids {
        if prompter.confirm(&format!("Disable {other_id}? Only one plugin of a name works"), true).await? {
            plugin::run_plugin_command(&claude, &["disable", "--scope", "user"], other_id).await?;
            print_line!(
                "Disabled {other_id}, which has the same name. `claude plugin enable {other_id}` enables it again."
            );
        }
    }
    Ok(())
}

async fn add_rules(list: &str, question: &str, rules: Vec<String>, prompter: &Prompter) -> Result<()> {
    let load_with_rules = || {
        let mut settings = Settings::load_user()?;
        let mut added = Vec::new();
        for rule in &rules {
            added.extend(settings.add_rule(list, rule)?.then_some(rule));
        }
        anyhow::Ok((settings, added))
    };
    let (settings, missing) = load_with_rules()?;
    if missing.is_empty() {
        return Ok(());
    }
    print_line!("\nFor permissions.{list} in {}:", settings.path.display());
    missing.iter().for_each(|rule| print_line!("  {DIM}{rule}{DIM:#}"));
    if prompter.confirm(question, true).await? {
        // Read the file again: Claude Code may have written it while the question was open.
        load_with_rules()?.0.save()?;
        print_line!("Added.");
    }
    Ok(())
}
