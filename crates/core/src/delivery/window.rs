//! Flow control: how many notifications may be sent now. The caller supplies the time.
//!
//! Some hosts limit their number of pending messages, and a long backlog would fill any model's context. The last slots
//! of a window are therefore reserved for digests. Session activity or a timeout releases a slot.

use std::time::Duration;

use tokio::time::Instant;

/// Without session activity, one slot is released per interval.
const SLOT_TTL: Duration = Duration::from_secs(30);
/// How long the first digest of a burst collects events. The delay doubles for each further digest.
const DIGEST_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Individual(usize),
    /// Send all pending events as one notification.
    Digest,
    Wait(Instant),
}

#[derive(Debug)]
pub(super) struct Window {
    size: usize,
    /// Slots for digests of future events.
    reserved_slots: usize,
    used_slots: usize,
    /// When the timeout of the oldest slot started.
    oldest_slot_at: Instant,
    last_sent_at: Instant,
}

impl Window {
    /// Reserves no slots, because the length of a backlog is known in advance.
    pub fn for_backlog(size: usize, now: Instant) -> Self {
        Self { size, reserved_slots: 0, used_slots: 0, oldest_slot_at: now, last_sent_at: now }
    }

    pub fn for_live_events(size: usize, now: Instant) -> Self {
        Self { reserved_slots: size.div_ceil(8).min(4).min(size - 1), ..Self::for_backlog(size, now) }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn plan_step(&mut self, pending_count: usize, now: Instant) -> Step {
        while self.used_slots > 0 && now >= self.oldest_slot_at + SLOT_TTL {
            self.used_slots -= 1;
            self.oldest_slot_at += SLOT_TTL;
        }
        let free_slots = self.size - self.used_slots;
        let unreserved_slots = free_slots.saturating_sub(self.reserved_slots);
        let digest_at = self.last_sent_at + DIGEST_DELAY * (1 << self.reserved_slots.saturating_sub(free_slots));
        match () {
            () if pending_count <= unreserved_slots => Step::Individual(pending_count),
            () if unreserved_slots > 1 => Step::Individual(unreserved_slots - 1),
            () if free_slots == 0 => Step::Wait(self.oldest_slot_at + SLOT_TTL),
            () if unreserved_slots == 0 && now < digest_at => Step::Wait(digest_at),
            () => Step::Digest,
        }
    }

    pub fn record_sent(&mut self, notification_count: usize, now: Instant) {
        if self.used_slots == 0 {
            self.oldest_slot_at = now;
        }
        self.used_slots = (self.used_slots + notification_count).min(self.size);
        self.last_sent_at = now;
    }

    /// Records that the session consumed `slot_count` notifications.
    pub fn release_slots(&mut self, slot_count: usize) {
        self.used_slots = self.used_slots.saturating_sub(slot_count);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn backlog_ends_in_digest_only_if_it_exceeds_window() {
        let now = Instant::now();
        let mut window = Window::for_backlog(32, now);
        assert_eq!(window.plan_step(32, now), Step::Individual(32));
        assert_eq!(window.plan_step(33, now), Step::Individual(31));
        window.record_sent(31, now);
        assert_eq!(window.plan_step(2, now), Step::Digest);
    }

    #[test]
    fn activity_or_timeout_releases_slots_of_full_window() {
        let now = Instant::now();
        let mut window = Window::for_live_events(32, now);
        window.record_sent(32, now);
        assert_eq!(window.plan_step(5, now), Step::Wait(now + SLOT_TTL));
        assert_eq!(window.plan_step(5, now + SLOT_TTL), Step::Digest);
        window.release_slots(usize::MAX);
        assert_eq!(window.plan_step(5, now + SLOT_TTL), Step::Individual(5));
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn bursts_never_exceed_window_of_inactive_host(size in 1..80usize, bursts in prop::collection::vec((1..50usize, 0..900u64), 1..30)) {
            let mut now = Instant::now();
            let mut window = Window::for_live_events(size, now);
            let (mut pending_count, mut notifications) = (0, 0);
            for (events, delay) in bursts {
                now += Duration::from_millis(delay);
                pending_count += events;
                while pending_count > 0 {
                    let (sent, events) = match window.plan_step(pending_count, now) {
                        Step::Individual(events) => (events, events),
                        Step::Digest => (1, pending_count),
                        Step::Wait(until) => { prop_assert!(until > now); break }
                    };
                    window.record_sent(sent, now);
                    (pending_count, notifications) = (pending_count - events, notifications + sent);
                }
            }
            prop_assert!((1..=size).contains(&notifications));
        }
    }
}
