//! The `send` command: sends a message from a script, through the outbox and without a session.

use std::io::{IsTerminal, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use tokio::time::timeout;

use crate::channel::{Channel, Context};
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::Adapter;
use crate::chat::channel::ChatChannel;
use crate::chat::http::retry::retry_idempotent;
use crate::chat::markdown::RichText;
use crate::chat::outbound::message::{MessageSource, OutgoingMessage, Recipient};
use crate::chat::outbound::sender::{MessageSender, parse_markdown};
use crate::chat::tools::instructions::find_default_recipient;
use crate::chat::tools::reply::{MAX_FILES, format_report, parse_recipient};
use crate::chat::transfer::upload::UploadPolicy;
use crate::model::ids::ProcessId;
use crate::model::process::Role;
use crate::print_line;
use crate::state::StateDir;
use crate::state::env::Env;
use crate::state::limits::Limits;
use crate::state::lock::{self, LivenessLock};
use crate::store::outbox::OutboxStatus;
use crate::store::{QueueStore, Store};

/// After this time, the command leaves the message in the outbox for another process.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_INPUT_BYTES: u64 = 8 << 20;

#[derive(clap::Args)]
pub struct SendArguments {
    /// A chat's ID, or a paired user's. Default: the only paired user
    #[arg(long, value_name = "ID", allow_hyphen_values = true)]
    chat_id: Option<String>,
    /// Attach this file. May be repeated
    #[arg(long = "file", value_name = "PATH")]
    files: Vec<String>,
    /// Format the text as Markdown
    #[arg(long)]
    markdown: bool,
    /// Send nothing: check that the chat is allowed, and print its ID
    #[arg(long, conflicts_with_all = ["files", "text"])]
    check: bool,
    /// The message. `-` reads standard input, which is the default without --file
    text: Option<String>,
}

pub async fn run_send_command(arguments: SendArguments, channel: &ChatChannel, state: StateDir) -> Result<()> {
    state.create()?;
    lock::resume_stopped_processes(&state);
    // While this lock is held, other processes leave the message to this one.
    let liveness_lock =
        LivenessLock::acquire(&state).with_context(|| format!("failed to write to {}", state.path().display()))?;
    let result = send_as_process(&arguments, channel, &state, liveness_lock.id).await;
    lock::remove_lock_file(&state, liveness_lock.id);
    result
}

async fn send_as_process(
    arguments: &SendArguments,
    channel: &ChatChannel,
    state: &StateDir,
    id: ProcessId,
) -> Result<()> {
    let (profile, env) = (channel.profile, Env::load(state)?);
    let adapter = channel.create_adapter(state, &env)?;
    let context = open_context(channel, state, env, id).await?;
    let access = Arc::new(AccessSource::new(profile.name, &context, Default::default())?);
    let rules = access.get_rules()?;
    let chat_id = arguments.chat_id.as_deref().or_else(|| find_default_recipient(&rules)).with_context(|| {
        format!(
            "--chat-id is required, because {} users are paired. `sluice-{} access` lists them",
            rules.allow_from.len(),
            profile.name
        )
    })?;
    let recipient = parse_recipient(chat_id, &rules);
    let sender = MessageSender::new(profile, adapter.clone(), access, &context);
    if arguments.check {
        return check_recipient(recipient, &*adapter, &sender).await;
    }

    let message = build_message(arguments, &sender, state, profile.max_upload_bytes)?;
    let message_id = sender.enqueue_message(recipient, message).await?;
    let wait_for_result = async {
        let _ = timeout(SEND_TIMEOUT, sender.wait_for_result(message_id)).await;
        sender.wait_until_idle().await;
    };
    tokio::select! {
        never = sender.run_outbox() => match never {},
        () = wait_for_result => {}
    }
    let report = sender.get_report(message_id).await?;
    print_line!("{}", format_report(&report, "sent")?);
    if report.status == OutboxStatus::Queued {
        print_line!("A running or later sluice-{} process sends it; `status` shows the backlog.", profile.name);
    }
    Ok(())
}

async fn open_context(channel: &ChatChannel, state: &StateDir, env: Env, process: ProcessId) -> Result<Context> {
    let name = channel.profile.name;
    let store = Store::open(state, process, Default::default()).await?;
    let queue_id = store.ensure_queue(channel.get_queue_config(name, state, &env)?.queue).await?;
    Ok(Context {
        name: name.into(),
        state: state.clone(),
        limits: Limits::from_env(&env)?,
        env,
        health: Default::default(),
        store: QueueStore::new(store, queue_id),
        process,
        role: Role::Standby,
        last_sent_sequence: Default::default(),
        session_idle: Default::default(),
        host: Default::default(),
    })
}

async fn check_recipient(recipient: Recipient, adapter: &dyn Adapter, sender: &MessageSender) -> Result<()> {
    let address = match recipient {
        Recipient::Chat(address) => address,
        Recipient::User(user_id) => retry_idempotent(|| adapter.open_direct_chat(&user_id)).await?,
    };
    print_line!("{}", sender.authorize_chat(&address).await?.address());
    Ok(())
}

fn build_message(
    arguments: &SendArguments,
    sender: &MessageSender,
    state: &StateDir,
    max_size: u64,
) -> Result<OutgoingMessage> {
    let SendArguments { files, markdown, text, .. } = arguments;
    let text = match text.as_deref() {
        Some("-") => read_standard_input()?,
        None if files.is_empty() && !std::io::stdin().is_terminal() => read_standard_input()?,
        text => text.unwrap_or_default().to_owned(),
    };
    let text = text.trim_end();
    ensure!(!text.is_empty() || !files.is_empty(), "nothing to send: pass a text, pipe one in, or use --file");
    ensure!(files.len() <= MAX_FILES, "a message takes at most {MAX_FILES} files");
    let (rich_text, file_name) =
        if *markdown { (parse_markdown(text), "message.md") } else { (RichText::literal(text), "message.txt") };
    let mut message = OutgoingMessage::new(MessageSource::Receiver, rich_text);
    // The user names the files, so any directory is allowed. Credentials and state are still refused.
    let project_directory = std::env::current_dir()?;
    let file_roots =
        Vec::from_iter(project_directory.ancestors().last().map(|root| root.to_string_lossy().into_owned()));
    let policy = UploadPolicy { project_directory, state: state.clone(), session_start: SystemTime::now(), max_size };
    message.files = files.iter().map(|path| policy.open(path, &file_roots)).collect::<Result<_>>()?;
    sender.attach_text_if_too_long(&mut message, file_name, text)?;
    Ok(message)
}

fn read_standard_input() -> Result<String> {
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes).context("failed to read standard input")?;
    ensure!(bytes.len() as u64 <= MAX_INPUT_BYTES, "standard input is over the limit of 8 MiB. Use --file");
    Ok(encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n"))
}
