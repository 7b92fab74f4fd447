//! Runs a connection to the platform, provides its [`UpdateSink`] and decides when to reconnect.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::channel::sink::EventSink;
use crate::channel::{Context, ReceiveError};
use crate::chat::access::audit::record_access_changes;
use crate::chat::access::authorize::SenderRole;
use crate::chat::access::source::AccessSource;
use crate::chat::adapter::{Adapter, UpdateSink};
use crate::chat::inbound::backfill::Backfill;
use crate::chat::inbound::commands::CommandHandler;
use crate::chat::inbound::dispatch::{Connection, UpdateDispatcher};
use crate::chat::inbound::history::HistoryReader;
use crate::chat::inbound::pairing::PairingCodeIssuer;
use crate::chat::inbound::routing::RouteResolver;
use crate::chat::model::address::ChatScope;
use crate::chat::model::error::AdapterError;
use crate::chat::model::message::Update;
use crate::chat::model::profile::{BotIdentity, Profile};
use crate::chat::notifications::access_changes::AccessMonitor;
use crate::chat::outbound::sender::MessageSender;
use crate::chat::prompts::response::ResponseHandler;
use crate::chat::prompts::verdicts::VerdictHandler;
use crate::chat::relay::RelayServer;
use crate::model::health::{Health, HealthComponent};
use crate::state::access_file::wait_for_save;
use crate::sys::backoff::Backoff;

/// A connection that lasted this long resets the backoff.
const STABLE_CONNECTION_TIME: Duration = Duration::from_secs(5);
/// The retry delay after an error that requires a change on the platform.
const REJECTED_RETRY_DELAY: Duration = Duration::from_secs(60);
const STATE_KEY_PREFIX: &str = "adapter:";

/// The components that the receiver shares with the rest of the chat layer.
pub struct ReceiverParts {
    pub profile: &'static Profile,
    pub adapter: Arc<dyn Adapter>,
    pub identity: Arc<OnceCell<BotIdentity>>,
    pub access: Arc<AccessSource>,
    pub monitor: Arc<AccessMonitor>,
    pub sender: Arc<MessageSender>,
    pub responses: Arc<ResponseHandler>,
    pub relay: Arc<RelayServer>,
    pub max_age: Duration,
}

pub struct UpdateReceiver {
    identity: Arc<OnceCell<BotIdentity>>,
    dispatcher: UpdateDispatcher,
    health: Health,
    platform_title: &'static str,
    backoff: Mutex<Backoff>,
}

impl UpdateReceiver {
    pub fn new(parts: ReceiverParts, Context { state, store, health, .. }: &Context) -> Self {
        let ReceiverParts { profile, adapter, identity, access, monitor, sender, responses, relay, max_age } = parts;
        let dispatcher = UpdateDispatcher {
            pairing: Arc::new(PairingCodeIssuer::new(access.clone(), sender.clone(), profile.name)),
            verdicts: VerdictHandler { store: store.clone() },
            routes: RouteResolver { store: store.clone(), supports_quotes: profile.supports_quotes },
            commands: CommandHandler {
                sender: sender.clone(),
                store: store.clone(),
                health: health.clone(),
                command_prefix: profile.command_prefix,
                execution_lock: Default::default(),
            },
            bot_loop_guard: Default::default(),
            state: state.clone(),
            store: store.clone(),
            clock: adapter.clock().clone(),
            adapter,
            access,
            monitor,
            sender,
            responses,
            relay,
            max_age,
        };
        let backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15)).into();
        Self { identity, dispatcher, health: health.clone(), platform_title: profile.title, backoff }
    }

    pub async fn receive_updates(&self, sink: EventSink) -> ReceiveError {
        let start_time = Instant::now();
        let (error, has_received_updates) = self.run_connection(sink).await;
        let mut backoff = self.backoff.lock();
        if has_received_updates || start_time.elapsed() > STABLE_CONNECTION_TIME {
            backoff.reset();
        }
        let retry_delay = match error {
            AdapterError::Fatal(_) => None,
            AdapterError::Rejected(_) => Some(REJECTED_RETRY_DELAY),
            AdapterError::RateLimited(delay) => Some(delay),
            AdapterError::Transient(_)
            | AdapterError::Indeterminate(_)
            | AdapterError::InvalidFormatting(_)
            | AdapterError::ChatMigrated(_) => Some(backoff.next_delay()),
        };
        let error = anyhow::Error::new(error).context(format!("Not receiving from {}", self.platform_title));
        ReceiveError { error, retry_delay }
    }

    /// Returns the error that ended the connection, and whether any update was received.
    async fn run_connection(&self, sink: EventSink) -> (AdapterError, bool) {
        let (dispatcher, adapter, health) = (&self.dispatcher, &*self.dispatcher.adapter, &self.health);
        let connection = match self.identity.get_or_try_init(|| adapter.get_identity()).await {
            Ok(bot) => &Connection::new(bot.clone(), sink),
            Err(error) => return (error, false),
        };
        let backfill = Backfill::new(HistoryReader { adapter, dispatcher, connection }, health);
        let sink = ConnectionSink { dispatcher, connection, health, backfill, is_connected: false.into() };
        let error = tokio::select! {
            result = adapter.listen(&sink) => {
                let Err(error) = result;
                error
            }
            never = sink.backfill.run_jobs() => match never {},
            never = self.audit_access_changes() => match never {},
        };
        (error, connection.has_received_updates.load(Ordering::Relaxed))
    }

    async fn audit_access_changes(&self) -> Infallible {
        let UpdateDispatcher { access, state, store, .. } = &self.dispatcher;
        let (mut changes, mut logged_rules) = (store.subscribe_to_changes(), None);
        loop {
            wait_for_save(state).await;
            if let Ok(rules) = access.get_rules()
                && logged_rules.as_ref().is_none_or(|logged| !Arc::ptr_eq(logged, &rules))
                && record_access_changes(store, state).await.is_ok()
            {
                logged_rules = Some(rules);
            }
            changes.changed().await;
        }
    }
}

struct ConnectionSink<'a> {
    dispatcher: &'a UpdateDispatcher,
    connection: &'a Connection,
    health: &'a Health,
    backfill: Backfill<'a>,
    is_connected: AtomicBool,
}

#[async_trait]
impl UpdateSink for ConnectionSink<'_> {
    fn identity(&self) -> &BotIdentity {
        &self.connection.bot
    }

    fn is_authorized(&self, update: &Update) -> bool {
        let Update::Message(message) = update else { return false };
        self.dispatcher
            .access
            .get_rules()
            .is_ok_and(|access| access.authorize_user(&message.from, &message.scope).is_ok())
    }

    fn requires_mention(&self, scope: &ChatScope, text: &str) -> bool {
        self.dispatcher
            .access
            .get_rules()
            .is_ok_and(|access| access.requires_mention(scope) && !access.matches_mention(text))
    }

    fn get_role(&self, sender_id: &str) -> Result<Option<SenderRole>, AdapterError> {
        Ok(self.dispatcher.access.get_rules()?.get_role(sender_id))
    }

    fn set_connection_shared(&self, is_shared: bool) {
        self.backfill.is_connection_shared.store(is_shared, Ordering::Relaxed);
    }

    async fn mark_connected(&self) {
        if !self.is_connected.swap(true, Ordering::Relaxed) {
            let description = format!("as @{}", self.identity().handle);
            self.health.clear(HealthComponent::Receiving);
            tracing::info!("Receiving {description}");
            let _ = self.dispatcher.store.processes().set_receiving(Some(description), None).await;
        }
    }

    fn set_warning(&self, problem: Option<&str>) {
        self.health.track(HealthComponent::Platform, &problem.map_or(Ok(()), Err));
    }

    async fn load_state(&self, key: &str) -> Result<Option<String>, AdapterError> {
        Ok(self.dispatcher.store.values().get_value(format!("{STATE_KEY_PREFIX}{key}")).await?)
    }

    async fn save_state(&self, key: &str, value: String) -> Result<(), AdapterError> {
        Ok(self.dispatcher.store.values().set_value(format!("{STATE_KEY_PREFIX}{key}"), value).await?)
    }

    async fn submit(&self, updates: Vec<Update>) -> Result<Vec<String>, AdapterError> {
        self.backfill.dispatch_live_updates(updates).await
    }

    fn backfill_history(&self) -> BoxFuture<'_, Result<(), AdapterError>> {
        // Immediately, because `submit` may be called before the future is first polled.
        self.backfill.reset_state();
        Box::pin(self.backfill.backfill_all_chats().map(Ok))
    }
}
