//! Converts a verified delivery to an event and its payload file.

use std::io;
use std::sync::Arc;

use axum::http::Uri;
use axum::http::request::Parts;
use sluice_core::event::inbound::{EventOptions, InboundEvent};
use sluice_core::event::truncate::MAX_VALUE;
use sluice_core::model::meta::Meta;
use sluice_core::model::origin::RejectionReason;
use sluice_core::model::routing::RouteTarget;
use sluice_core::state::inbox::InboxFile;
use sluice_core::{Context, HealthComponent};
use sluice_types::escape::escape_attribute;

use crate::auth::credentials::Credential;
use crate::auth::headers::get_header;
use crate::auth::senders::Sender;
use crate::auth::verify::VerifiedBody;
use crate::filter::FilterEvaluator;
use crate::flags::Toggle;
use crate::payload::Payload;
use crate::payload::fields::Fields;
use crate::rejection::Rejection;
use crate::scheme::Scheme;
use crate::summary::github::runs::resolve_run_trust;
use crate::summary::github::trust::{RunTrust, Trust};
use crate::summary::{self, DeliveryContext, Summary, SummaryOutcome, gitea, hash_to_hex};

pub struct Delivery {
    pub sender: Sender,
    pub credential: Arc<Credential>,
    pub head: Parts,
    pub verified: VerifiedBody,
}

/// A delivery whose body has been parsed.
pub struct ParsedDelivery {
    delivery: Delivery,
    scheme: Scheme,
    payload: Payload,
}

impl Delivery {
    pub fn parse_body(mut self) -> Result<ParsedDelivery, Rejection> {
        let scheme = match self.credential.scheme {
            // Gitea also sends GitHub's headers, so a `github` sender may be Gitea.
            Scheme::Github if self.find_event_type(Scheme::Gitea).is_some() => Scheme::Gitea,
            scheme => scheme,
        };
        let payload = Payload::parse(scheme, &std::mem::take(&mut self.verified.body))?;
        Ok(ParsedDelivery { delivery: self, scheme, payload })
    }

    fn find_event_type(&self, scheme: Scheme) -> Option<&str> {
        scheme.description().event_type_headers.iter().find_map(|name| get_header(&self.head.headers, name))
    }
}

pub struct Translation {
    pub outcome: TranslateOutcome,
    /// Slack shows the response to a slash command to the user who typed it.
    pub is_slash_command: bool,
}

pub enum TranslateOutcome {
    Event(Box<InboundEvent>),
    Challenge(String),
    Filtered { reason: RejectionReason, user: Option<String> },
}

pub struct Translator {
    context: Context,
    coalesce: Toggle,
    filter_evaluator: FilterEvaluator,
}

impl Translator {
    pub fn new(context: Context, coalesce: Toggle) -> Self {
        Self { context, coalesce, filter_evaluator: FilterEvaluator::default() }
    }

    /// `run` is the result of [`Self::resolve_run`]. Blocks if the payload is large.
    pub fn translate_delivery(&self, parsed: ParsedDelivery, run: Option<RunTrust>) -> Result<Translation, Rejection> {
        let ParsedDelivery { delivery, scheme, mut payload } = parsed;
        let is_slash_command = scheme == Scheme::Slack && payload.value.has("command");
        let authors = delivery.credential.authors();
        let delivery_context =
            DeliveryContext { scheme, kind: delivery.find_event_type(scheme), authors: &authors, run };
        let outcome = match summary::summarize(&delivery_context, &mut payload) {
            SummaryOutcome::Challenge(challenge) => TranslateOutcome::Challenge(challenge),
            SummaryOutcome::UnlistedAuthor { reason, user } => TranslateOutcome::Filtered { reason, user },
            SummaryOutcome::Event(summary) => {
                match self.filter_evaluator.evaluate(delivery.credential.events.as_ref(), &summary.event_type) {
                    Ok(()) => TranslateOutcome::Event(Box::new(self.build_event(&delivery, *summary, &payload)?)),
                    Err(reason) => TranslateOutcome::Filtered { reason, user: None },
                }
            }
        };
        Ok(Translation { outcome, is_slash_command })
    }

    /// After a store error the run is unknown, which fails closed. The event itself may still be stored.
    pub async fn resolve_run(&self, ParsedDelivery { delivery, scheme, payload }: &ParsedDelivery) -> Option<RunTrust> {
        let authors = &delivery.credential.authors();
        let trust = match scheme {
            Scheme::Github => Trust::new(&payload.value, authors, None).evaluate_run(),
            Scheme::Gitea => gitea::trust::evaluate_run(&payload.value, authors),
            _ => return None,
        };
        let result =
            resolve_run_trust(&self.context.store, delivery.sender.name(), authors, &payload.value, trust).await;
        result.inspect_err(|error| self.context.health.report(HealthComponent::Intake, error)).ok().flatten()
    }

    fn build_event(&self, delivery: &Delivery, summary: Summary, payload: &Payload) -> Result<InboundEvent, Rejection> {
        let file = write_inbox_file(&self.context, payload.file_name(), |file| payload.write_to(file))?;
        let Delivery { sender, credential, head, verified } = delivery;
        let chat = build_chat_id(sender, summary.thread.as_deref());
        let mut meta = Meta::default();
        meta.set("chat_id", &*chat);
        meta.set("channel", &*self.context.name);
        meta.set("sender", sender.name());
        meta.set("payload_path", file.path().to_string_lossy());
        if summary.has_redactions() {
            meta.set("left_out", "true");
        }
        summary.event_type.attributes().for_each(|(key, value)| meta.set(key, value));
        summary.attributes.iter().for_each(|(key, value)| meta.set(*key, value));

        let id_headers = credential.scheme.description().delivery_id_headers;
        let ids = id_headers.iter().filter_map(|name| get_header(&head.headers, name));
        let keys = (ids.map(|id| sender.make_dedup_key(format!("delivery {id}"))))
            .chain(summary.dedup_keys.iter().map(|key| sender.make_dedup_key(key)))
            .chain(verified.fingerprint.map(|fingerprint| sender.make_dedup_key(fingerprint)));
        let options = EventOptions {
            chat: Some(chat),
            dedup_keys: keys.collect(),
            files: vec![file],
            priority: summary.priority,
            coalesce: summary.coalesce.clone().filter(|_| credential.coalesce.unwrap_or(self.coalesce) == Toggle::On),
            ..EventOptions::new(parse_route_target(&head.uri))
        };
        Ok(InboundEvent { origin: sender.get_event_origin(), content: summary.render_content(), meta, options })
    }
}

/// Returns a deferred file. Blocks if the content is large.
pub fn write_inbox_file(
    context: &Context,
    name: &str,
    write_content: impl FnOnce(&mut InboxFile) -> io::Result<()>,
) -> Result<InboxFile, Rejection> {
    let mut file = InboxFile::create_deferred(&context.state, name);
    let result = write_content(&mut file).and_then(|()| file.finish()).map(|()| file);
    result.map_err(|error| {
        let message = format!("failed to write to {}: {error}", context.state.inbox().display());
        context.health.report(HealthComponent::Intake, message);
        Rejection::storage_failure()
    })
}

/// Returns the session that `?session=NAME` selects, or any session.
pub fn parse_route_target(uri: &Uri) -> RouteTarget {
    let parameter =
        form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).find(|(key, _)| key == "session");
    let name = parameter.map(|(_, name)| name.trim().to_owned()).filter(|name| !name.is_empty());
    name.map_or(RouteTarget::Any, RouteTarget::Named)
}

/// Prefixes `thread` with the sender's default chat ID, which no other sender can use.
fn build_chat_id(sender: &Sender, thread: Option<&str>) -> String {
    let default_chat_id = sender.get_default_chat_id();
    let Some(thread) = thread else { return default_chat_id };
    let chat = escape_attribute(&format!("{default_chat_id}/{thread}")).into_owned();
    if chat.len() <= MAX_VALUE { chat } else { format!("{default_chat_id}/{}", hash_to_hex(thread)) }
}
