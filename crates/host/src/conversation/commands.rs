//! The chat commands that a server passes to the host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use sluice_types::extension::{CommandChoice, CommandRequest, CommandResponse};
use tokio::time::{Instant, timeout};

use super::live_agent::LiveAgent;
use super::record::Record;
use super::state::{Conversation, TurnInput};
use crate::agent::interface::{SessionInfo, Setting};
use crate::modes::is_selectable_mode;
use crate::redact::redact_error;
use crate::servers::Server;

const MAX_CHOICES: usize = 12;
const MAX_CHOICE_BYTES: usize = 48;
/// A session is selected by this many characters from the end of its ID, where IDs differ most.
const SESSION_SUFFIX_BYTES: usize = 12;
const CONTEXT_USAGE_TIMEOUT: Duration = Duration::from_secs(3);
/// Selects the host's working directory, unless a project has this name.
const DEFAULT_PROJECT: &str = "default";

fn create_response(text: impl Into<String>) -> CommandResponse {
    CommandResponse::Handled { text: text.into(), choices: Vec::new() }
}

/// Each choice is a label and its arguments.
fn offer_choices(text: String, choices: impl Iterator<Item = (String, String)>) -> CommandResponse {
    let choices = choices.filter(|(_, arguments)| arguments.len() <= MAX_CHOICE_BYTES).take(MAX_CHOICES);
    CommandResponse::Handled {
        text,
        choices: choices.map(|(label, arguments)| CommandChoice { label, arguments }).collect(),
    }
}

/// Returns the one of `names` that `argument` selects, or else the response that lists them.
fn select_name(noun: &str, current: &str, names: &[String], argument: &str) -> Result<String, CommandResponse> {
    let exact_match = names.iter().find(|name| *name == argument);
    if let Some(name) = exact_match.or_else(|| names.iter().find(|name| name.eq_ignore_ascii_case(argument))) {
        return Ok(name.clone());
    }
    let prefix = if argument.is_empty() { String::new() } else { format!("That {noun} is not available. ") };
    let text = format!("{prefix}The {noun} is {current}. Available: {}.", names.join(", "));
    Err(offer_choices(text, names.iter().map(|name| (name.clone(), name.clone()))))
}

fn format_elapsed(start_time: Instant) -> String {
    humantime::format_duration(Duration::from_secs(start_time.elapsed().as_secs())).to_string()
}

impl Conversation {
    pub(super) async fn handle_command(&mut self, server: Arc<Server>, request: CommandRequest, id: Value) {
        let response = self.run_command(&request).await.unwrap_or_else(|error| {
            create_response(format!("/{} failed: {}.", request.name, redact_error(&format!("{error:#}"))))
        });
        server.client.respond(&id, json!(response));
    }

    async fn run_command(&mut self, request: &CommandRequest) -> Result<CommandResponse> {
        let arguments = request.arguments.trim();
        match &*request.name {
            "stop" => Ok(self.stop_turn().await),
            "status" => self.format_status(request.is_direct).await.map(create_response),
            "new" | "clear" | "compact" | "continue" | "model" | "mode" | "resume" | "project"
                if !self.context.agent.has_history() =>
            {
                bail!("the agent is {}, and the command needs --agent", self.context.agent.get_name())
            }
            "new" | "clear" => {
                // A record that cannot be read is replaced.
                let mut record = self.get_record().await.unwrap_or_default();
                record.archive_session();
                self.switch_session(record).await?;
                Ok(create_response("The next message starts a new session. /resume lists the earlier ones."))
            }
            "compact" => self.request_turn(TurnInput::Compact(arguments.into())).await,
            "continue" => self.request_turn(TurnInput::Continue).await,
            "model" => self.select_setting(Setting::Model, arguments).await,
            "mode" => self.select_setting(Setting::Mode, arguments).await,
            "resume" => self.resume_session(arguments).await,
            "project" => self.select_project(arguments).await,
            _ => Ok(CommandResponse::Unknown),
        }
    }

    async fn stop_turn(&mut self) -> CommandResponse {
        if let Some(turn) = &mut self.turn {
            turn.is_stop_requested = true;
            create_response("")
        } else if self.agent.as_ref().is_some_and(LiveAgent::has_background_work) {
            self.close_agent().await;
            create_response("Stopped the agent's background tasks.")
        } else {
            create_response("No turn is running.")
        }
    }

    fn ensure_no_turn(&self) -> Result<()> {
        ensure!(self.turn.is_none(), "a turn is running. Wait for it, or end it with /stop");
        Ok(())
    }

    async fn request_turn(&mut self, input: TurnInput) -> Result<CommandResponse> {
        self.ensure_no_turn()?;
        ensure!(self.get_record().await?.session.is_some(), "this chat has no session yet");
        self.requested_turn = Some(input);
        Ok(create_response(""))
    }

    async fn switch_session(&mut self, record: Record) -> Result<()> {
        self.ensure_no_turn()?;
        self.set_record(record).await?;
        self.close_agent().await;
        Ok(())
    }

    /// Without a live agent, it describes the session that the next turn would have.
    fn get_session_info(&self, record: &Record) -> SessionInfo {
        if let Some(agent) = &self.agent {
            return agent.get_info();
        }
        let mut info = self.context.agent_defaults.clone();
        info.model.current = record.model.clone().or(info.model.current);
        info.mode.current = record.mode.clone().or(self.context.initial_mode.clone());
        info
    }

    async fn select_setting(&mut self, setting: Setting, argument: &str) -> Result<CommandResponse> {
        let (mut record, noun) = (self.get_record().await?, setting.get_name());
        let mut state = self.get_session_info(&record).get_setting(setting).clone();
        let is_initial_mode = |mode: &String| self.context.initial_mode.as_ref() == Some(mode);
        state.values.retain(|value| setting == Setting::Model || is_selectable_mode(value) || is_initial_mode(value));
        ensure!(!state.values.is_empty(), "this agent offers no choice of {noun}");
        let value = match select_name(noun, state.current.as_deref().unwrap_or("the default"), &state.values, argument)
        {
            Ok(value) => value,
            Err(response) => return Ok(response),
        };
        if let Some(agent) = &mut self.agent {
            agent.apply_setting(setting, &value).await?;
        }
        *record.get_setting_mut(setting) = Some(value.clone());
        self.set_record(record).await?;
        Ok(create_response(format!("The {noun} is now {value}.")))
    }

    async fn resume_session(&mut self, argument: &str) -> Result<CommandResponse> {
        let mut record = self.get_record().await?;
        let get_suffix =
            |id: &str| id[id.ceil_char_boundary(id.len().saturating_sub(SESSION_SUFFIX_BYTES))..].to_owned();
        let sessions = &mut record.earlier_sessions;
        ensure!(!sessions.is_empty(), "this chat has no earlier session");
        let Some(index) = sessions.iter().position(|it| it.id == argument || get_suffix(&it.id) == argument) else {
            let text =
                if argument.is_empty() { "Select a session." } else { "That session is not among the earlier ones." };
            let labels =
                (1..).zip(&*sessions).map(|(number, it)| (format!("{number}. {}", it.title), get_suffix(&it.id)));
            return Ok(offer_choices(text.into(), labels));
        };
        let session = sessions.remove(index);
        self.context.get_project_directory(session.project.as_deref())?;
        let text = format!("The next message continues the session \"{}\".", session.title);
        record.archive_session();
        (record.project, record.session) = (session.project.clone(), Some(session));
        self.switch_session(record).await?;
        Ok(create_response(text))
    }

    async fn select_project(&mut self, argument: &str) -> Result<CommandResponse> {
        let (mut record, context) = (self.get_record().await?, self.context.clone());
        let has_choice = !context.projects.is_empty() || record.project.is_some();
        ensure!(has_choice, "no project is defined. Add \"projects\" to ~/.sluice/settings.json, and restart the host");
        let mut names: Vec<_> = context.projects.keys().cloned().collect();
        names.extend((!context.projects.contains_key(DEFAULT_PROJECT)).then(|| DEFAULT_PROJECT.into()));
        let name = match select_name("project", record.project.as_deref().unwrap_or(DEFAULT_PROJECT), &names, argument)
        {
            Ok(name) => name,
            Err(response) => return Ok(response),
        };
        let project = context.projects.contains_key(&name).then(|| name.clone());
        if project == record.project {
            return Ok(create_response(format!("The project is already {name}.")));
        }
        context
            .get_project_directory(project.as_deref())?
            .metadata()
            .context("the project's directory is not accessible")?;
        record.archive_session();
        record.project = project;
        self.switch_session(record).await?;
        Ok(create_response(format!("The project is now {name}. The next message starts a new session.")))
    }

    /// Only a direct chat is shown a path.
    async fn format_status(&mut self, is_direct: bool) -> Result<String> {
        let record = self.get_record().await?;
        if let Some(agent) = &self.agent {
            let _ = timeout(CONTEXT_USAGE_TIMEOUT, agent.session.control.refresh_context_usage()).await;
        }
        let (info, agent) = (self.get_session_info(&record), &self.context.agent);
        let directory = self.context.get_project_directory(record.project.as_deref())?;
        let directory_name = directory.file_name().unwrap_or_default().to_string_lossy();
        let activity = match (&self.turn, &self.agent) {
            (Some(turn), _) => format!("a turn has been running for {}", format_elapsed(turn.start_time)),
            (None, Some(agent)) => format!("idle, started {} ago", format_elapsed(agent.start_time)),
            (None, None) => "starts with the next message".into(),
        };
        let resume_command = record.session.and_then(|session| agent.format_resume_command(&session.id));
        let quoted_directory = format!("'{}'", directory.to_string_lossy().replace('\'', r"'\''"));
        let fields = [
            ("Agent", Some(format!("{} ({activity})", agent.get_name()))),
            ("Model", info.model.current.or(agent.has_history().then(|| "the agent's default".into()))),
            ("Mode", info.mode.current),
            ("Project", Some(record.project.unwrap_or_else(|| directory_name.into()))),
            ("Context", info.context_usage.map(|(used, size)| format!("{used} of {size} tokens"))),
            (
                "In a terminal",
                resume_command.map(|it| if is_direct { format!("cd {quoted_directory} && {it}") } else { it }),
            ),
        ];
        let lines: Vec<_> =
            fields.into_iter().filter_map(|(name, value)| Some(format!("{name}: {}", value?))).collect();
        Ok(lines.join("\n"))
    }
}
