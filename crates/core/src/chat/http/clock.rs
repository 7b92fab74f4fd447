//! An estimate of the platform's clock.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::model::time::Timestamp;
use crate::sys::clock::JumpDetector;

/// The margin for comparing times: message timestamps and `Date` headers have a resolution of one second.
pub const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

/// The local clock plus an offset that is estimated from `Date` headers. Clones share the offset, which starts at zero.
#[derive(Clone, Debug, Default)]
pub struct PlatformClock(Arc<Mutex<Option<Estimate>>>);

#[derive(Debug)]
struct Estimate {
    offset_millis: i64,
    /// A jump of the local clock does not move the platform's.
    local_jumps: JumpDetector,
}

impl PlatformClock {
    pub fn now(&self) -> Timestamp {
        self.convert_local_time(Timestamp::now())
    }

    pub(in crate::chat) fn convert_local_time(&self, local_time: Timestamp) -> Timestamp {
        Timestamp(local_time.0.saturating_add(self.offset_millis()))
    }

    /// How far the platform's clock is ahead of the local clock.
    pub(in crate::chat) fn offset_millis(&self) -> i64 {
        self.0.lock().as_mut().map_or(0, |estimate| {
            estimate.offset_millis -= estimate.local_jumps.take_jump();
            estimate.offset_millis
        })
    }

    /// The server generated `date`, truncated to seconds, between `request_time` and now. An offset that is consistent
    /// with this interval is kept.
    pub(super) fn update_offset(&self, request_time: Timestamp, date: Timestamp) {
        let offset = self.offset_millis().max(date.0 - Timestamp::now().0).min(date.0 + 1000 - request_time.0);
        self.0
            .lock()
            .get_or_insert_with(|| Estimate { offset_millis: 0, local_jumps: JumpDetector::new() })
            .offset_millis = offset;
    }
}
