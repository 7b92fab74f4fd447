//! Names for the numeric states in the database, which are part of its format.

/// Concatenates string literals and named constants at compile time. SQLite uses a partial index only if the
/// statement contains the index's condition as a literal, so these values cannot be bound parameters.
macro_rules! sql {
    // `events.status`: the values of `EventStatus`.
    (@ QUEUED) => { " 0 " };
    (@ SENT) => { " 1 " };
    (@ SEEN) => { " 2 " };
    (@ ANSWERED) => { " 3 " };
    (@ WITHHELD) => { " 4 " };
    (@ EXPIRED) => { " 5 " };
    (@ FAILED) => { " 6 " };
    (@ COALESCED) => { " 7 " };
    (@ DISCARDED) => { " 8 " };
    // `events.session`. A held event is routed when its coalescing interval has elapsed.
    (@ HELD) => { " -1 " };
    (@ NO_SESSION) => { " 0 " };
    // The condition that an event is queued and has no session.
    (@ IS_UNROUTED) => { sql!(" status =" QUEUED "AND session =" NO_SESSION) };
    // `chats.binding`. A thread inherits the binding of its parent chat.
    (@ UNBOUND) => { " 0 " };
    (@ BOUND) => { " 1 " };
    (@ INHERITED) => { " 2 " };
    // `chats.unrouted_notice`: the notification that a chat's events have no session.
    (@ NO_NOTICE) => { " 0 " };
    (@ NOTICE_DUE) => { " 1 " };
    (@ NOTICE_SENT) => { " 2 " };
    (@ $text:literal) => { $text };
    (@ $name:tt) => { compile_error!(concat!("unknown SQL constant ", stringify!($name))) };
    ($($part:tt)+) => { concat!($(sql!(@ $part)),+) };
}
pub(super) use sql;

#[cfg(test)]
mod tests {
    use crate::store::records::EventStatus::*;

    #[test]
    fn status_constants_equal_event_status_values() {
        let constants: Vec<_> =
            sql!(QUEUED SENT SEEN ANSWERED WITHHELD EXPIRED FAILED COALESCED DISCARDED).split_whitespace().collect();
        let statuses = [Queued, Sent, Seen, Answered, Withheld, Expired, Failed, Coalesced, Discarded];
        assert_eq!(constants, statuses.map(|status| (status as u8).to_string()));
    }
}
