//! Sender authorization. Every event passes this check before it is stored.

use crate::event::inbound::InboundEvent;
use crate::model::origin::{Origin, RejectionReason};

/// A snapshot of a channel's access rules. An event is checked on arrival, and again immediately before delivery.
pub trait Authorizer: Send + Sync {
    fn authorize(&self, origin: &Origin) -> Result<(), RejectionReason>;
}

/// Proof that an event passed authorization.
pub(crate) struct AuthorizedEvent(InboundEvent);

impl AuthorizedEvent {
    pub fn try_new(authorizer: &dyn Authorizer, event: InboundEvent) -> Result<Self, (Origin, RejectionReason)> {
        match authorizer.authorize(&event.origin) {
            Ok(()) => Ok(Self(event)),
            Err(reason) => Err((event.origin, reason)),
        }
    }

    pub fn into_inner(self) -> InboundEvent {
        self.0
    }
}
