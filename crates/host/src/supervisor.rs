//! Runs one server: starts it, checks and enqueues its messages, and restarts it after it exits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use backon::{BackoffBuilder, ExponentialBuilder};
use humantime::format_duration;
use serde_json::{Value, json};
use sluice_types::event::{CHANNEL_CAPABILITY, Event, PERMISSION_CAPABILITY, RECEIPTS_CAPABILITY, Verdict};
use sluice_types::extension::{self, CommandResponse, HostCapability};
use sluice_types::text::is_control_or_bidi;
use tokio::process::Command;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use crate::dispatcher::{Dispatcher, PendingPing};
use crate::limits::{self, MAX_INSTRUCTIONS_CHARS, MAX_META_FIELDS, MAX_VALUE_BYTES};
use crate::mcp::{ClientInfo, McpClient, ServerMessage};
use crate::policy::PolicyError;
use crate::process::{self, EXIT_TIMEOUT, PIPE_DRAIN_TIMEOUT, ProcessGroup};
use crate::queue::{EnqueueOutcome, MAX_QUEUED_MESSAGES, Message};
use crate::registry::ServerCommand;
use crate::servers::Server;
use crate::transcript::{self, print_status};

const INITIALIZE_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RESTART_DELAY: Duration = Duration::from_millis(250);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(30);
/// The restart delay is reset after a server has run for this long.
const STABLE_UPTIME: Duration = Duration::from_secs(60);
/// With this many unprocessed messages, reading from the server's pipe is suspended.
const MAX_BUFFERED_MESSAGES: usize = 64;

pub struct Supervisor {
    name: String,
    command: ServerCommand,
    dispatcher: Arc<Dispatcher>,
}

pub struct RunningServer {
    group: ProcessGroup,
    client: McpClient,
    incoming: UnboundedReceiver<ServerMessage>,
}

impl Supervisor {
    pub fn new(name: String, command: ServerCommand, dispatcher: Arc<Dispatcher>) -> Self {
        Self { name, command, dispatcher }
    }

    pub fn start_server(&self) -> Result<RunningServer> {
        let mut command = Command::new(&self.command.path);
        command.args(&self.command.args).envs(&self.command.env);
        if self.dispatcher.servers.policy.check_channel(&self.name, true).is_err() {
            process::disable_event_delivery(&mut command);
        }
        let (group, stdin, stdout) = ProcessGroup::spawn(&self.name, command)
            .with_context(|| format!("failed to start {}", self.command.path.display()))?;
        let (client, incoming) = McpClient::connect(stdout, stdin);
        client.set_manual_ping_response(true);
        Ok(RunningServer { group, client, incoming })
    }

    /// Runs `server` and restarts it with exponential backoff, until shutdown.
    pub async fn supervise_server(self, server: RunningServer) {
        let backoff = ExponentialBuilder::new().with_min_delay(MIN_RESTART_DELAY).with_max_delay(MAX_RESTART_DELAY);
        let backoff = backoff.without_max_times();
        let (mut start_result, mut delays) = (Ok(server), backoff.build());
        loop {
            let start_time = Instant::now();
            let cause = match start_result {
                Ok(server) => self.run_server(server).await,
                Err(error) => Some(format!("{error:#}")),
            };
            let Some(cause) = cause else { return };
            if start_time.elapsed() > STABLE_UPTIME {
                delays = backoff.build();
            }
            let delay = delays.next().unwrap_or(MAX_RESTART_DELAY);
            print_status!("'{}' stopped ({cause}). Restarting in {}", self.name, format_duration(delay));
            let Some(()) = self.dispatcher.run_until_shutdown(sleep(delay)).await else { return };
            start_result = self.start_server();
        }
    }

    /// Returns the cause of the server's exit, or `None` on shutdown.
    async fn run_server(&self, RunningServer { mut group, client, mut incoming }: RunningServer) -> Option<String> {
        let name = &self.name;
        let receive_until_exit = async {
            let receive = self.receive_messages(&client, &mut incoming);
            tokio::pin!(receive);
            tokio::select! {
                result = &mut receive => result,
                _ = group.wait_for_leader() => timeout(PIPE_DRAIN_TIMEOUT, receive).await.unwrap_or(Ok(())),
            }
        };
        let result = self.dispatcher.run_until_shutdown(receive_until_exit).await;
        self.dispatcher.servers.set_connection(name, None);
        let dropped_count = self.dispatcher.update_queue(|queue| queue.mark_orphaned(name));
        if dropped_count > 0 {
            print_status!(
                "Dropped {dropped_count} messages from '{name}': {MAX_QUEUED_MESSAGES} from its earlier processes are \
                 still queued"
            );
        }

        // Stdin closes after the last ping responses, so the server records those receipts before it exits.
        incoming.close();
        client.set_read_enabled(true);
        client.close_stdin();
        let _ = timeout(EXIT_TIMEOUT, group.wait_for_leader()).await;
        let exit_status = group.terminate().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        Some(match result? {
            Ok(()) => exit_status,
            Err(error) => format!("{error:#}; {exit_status}"),
        })
    }

    /// Initializes the connection, and handles messages until the server's stdout closes.
    async fn receive_messages(
        &self,
        client: &McpClient,
        incoming: &mut UnboundedReceiver<ServerMessage>,
    ) -> Result<()> {
        use ServerMessage::{Command, Event, Malformed, Ping, Verdict};
        let name = &self.name;
        let capabilities = json!({ "experimental": {
            RECEIPTS_CAPABILITY: { "window": MAX_QUEUED_MESSAGES },
            extension::CAPABILITY: HostCapability { window: self.dispatcher.max_turns },
        } });
        let client_info = ClientInfo { capabilities, ..ClientInfo::new("sluice-host") };
        let handshake = timeout(INITIALIZE_TIMEOUT, client.initialize_connection(&client_info));
        tokio::pin!(handshake);
        // A server may send events before its `initialize` result, which the policy check needs. They are deferred.
        let (mut server_info, mut deferred, mut has_rejected_event) = (None::<Arc<Server>>, VecDeque::new(), false);
        loop {
            client.set_read_enabled(incoming.len() < MAX_BUFFERED_MESSAGES);
            let message = tokio::select! {
                biased;
                result = &mut handshake, if server_info.is_none() => {
                    let to_error = |_| anyhow!("initialize timed out after {}", format_duration(INITIALIZE_TIMEOUT));
                    server_info = Some(self.register_client(client, &result.map_err(to_error)??));
                    continue;
                }
                message = async { deferred.pop_front() }, if server_info.is_some() && !deferred.is_empty() => message,
                message = incoming.recv() => message,
            };
            let Some(message) = message else { return Ok(()) };
            let can_defer = deferred.len() < MAX_BUFFERED_MESSAGES;
            match (message, &server_info) {
                (Event(event), Some(server)) => has_rejected_event |= self.enqueue_event(event, server).is_err(),
                (event @ Event(_), None) if can_defer => deferred.push_back(event),
                (Event(_), None) => {
                    has_rejected_event = true;
                    print_status!(
                        "Dropped a message from '{name}': more than {MAX_BUFFERED_MESSAGES} messages before the \
                         initialize response"
                    );
                }
                // A response would be a receipt for an event that had no turn.
                (Ping(_), _) if has_rejected_event => {}
                (ping @ Ping(_), None) if !deferred.is_empty() => deferred.extend(can_defer.then_some(ping)),
                (Ping(id), _) => {
                    let ping = PendingPing { client: client.clone(), id };
                    if let Some(ping) = self.dispatcher.update_queue(|queue| queue.defer_ping(name, ping)) {
                        ping.send_response();
                    }
                }
                (Verdict(verdict), server) => self.deliver_verdict(server.as_deref(), verdict),
                (Command { id, request }, Some(server))
                    if server.has_extension
                        && self.dispatcher.servers.policy.check_channel(name, server.is_channel).is_ok() =>
                {
                    self.dispatcher.dispatch_command(server.clone(), id, request);
                }
                (Command { id, .. }, _) => client.respond(&id, json!(CommandResponse::Unknown)),
                (Malformed(error), _) => print_status!("Ignored an invalid line from '{name}': {error}"),
            }
        }
    }

    fn deliver_verdict(&self, server: Option<&Server>, verdict: Verdict) {
        match server.and_then(|server| server.pending_verdicts.lock().remove(&verdict.request_id)) {
            Some(sender) => drop(sender.send(verdict.behavior)),
            None => print_status!("Ignored a verdict from '{}': no such permission request is pending", self.name),
        }
    }

    fn register_client(&self, client: &McpClient, initialize_result: &Value) -> Arc<Server> {
        let capabilities = &initialize_result["capabilities"];
        let has_capability = |name: &str| capabilities["experimental"][name].is_object();
        let server = Arc::new(Server {
            name: self.name.clone(),
            client: client.clone(),
            is_channel: has_capability(CHANNEL_CAPABILITY),
            has_tools: capabilities["tools"].is_object(),
            relays_permissions: has_capability(PERMISSION_CAPABILITY),
            has_extension: has_capability(extension::CAPABILITY),
            instructions: initialize_result["instructions"].as_str().and_then(|text| self.sanitize_instructions(text)),
            pending_verdicts: Default::default(),
        });
        match self.dispatcher.servers.policy.check_channel(&self.name, server.is_channel) {
            Ok(()) => print_status!("Listening to '{}'", self.name),
            Err(error) => print_status!("Not listening to '{}': {error}", self.name),
        }
        self.dispatcher.servers.set_connection(&self.name, Some(server.clone()));
        server
    }

    /// Replaces control characters other than line feed, and truncates. Returns `None` if `text` is blank.
    fn sanitize_instructions(&self, text: &str) -> Option<String> {
        let mut characters = text.trim().chars();
        let truncated: String = characters.by_ref().take(MAX_INSTRUCTIONS_CHARS).collect();
        if characters.next().is_some() {
            print_status!("Truncated the instructions of '{}' to {MAX_INSTRUCTIONS_CHARS} characters", self.name);
        }
        let sanitized = truncated.replace(|character| is_control_or_bidi(character) && character != '\n', " ");
        (!sanitized.is_empty()).then_some(sanitized)
    }

    fn enqueue_event(&self, mut event: Event, server: &Arc<Server>) -> Result<(), PolicyError> {
        let name = &self.name;
        let removed_count = limits::truncate_to_limits(&mut event);
        self.dispatcher.servers.policy.check_channel(name, server.is_channel).inspect_err(|error| match error {
            PolicyError::PromptsBypassed(_) => {
                print_status!("Blocked a message from '{name}': {error}");
                transcript::print_quoted(&event.content);
            }
            _ => print_status!("Dropped a message from '{name}': {error}"),
        })?;
        if removed_count > 0 {
            print_status!(
                "Removed {removed_count} meta fields from a message from '{name}': the limit is {MAX_META_FIELDS} \
                 values of {MAX_VALUE_BYTES} bytes, with keys of letters, digits and _ other than source and \
                 server_instructions"
            );
        }
        match self.dispatcher.enqueue_message(server, Message::new(name, event, server.has_extension)) {
            EnqueueOutcome::Queued | EnqueueOutcome::Duplicate => {}
            EnqueueOutcome::Dropped { total_count } => print_status!(
                "Dropped a message from '{name}': the queue limit is {MAX_QUEUED_MESSAGES} ({total_count} dropped in \
                 total)"
            ),
        }
        Ok(())
    }
}
