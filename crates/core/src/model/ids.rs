//! The integer IDs of stored records.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! define_ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub i64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

define_ids! {
    /// Unchanged when an event is redelivered.
    EventId,
    QueueId,
    /// Random, because the operating system reuses its process IDs. Zero means no process.
    ProcessId,
    /// An event's position in the delivery order.
    SequenceNumber,
    PublishedEventId,
    OutboxId,
    RelayOriginId,
    PromptId
}
