//! Has the cleaner give way to producers, at the disk and on the core.
//!
//! It runs flat out while nobody writes. While somebody does, it may go through a few bytes for
//! each one written, so that it keeps up with any flood, and beyond that it takes a small share of the time.

use std::cell::Cell;
use std::time::Duration;

use super::Store;

/// Producers count as present for this long after a write.
const PRESENCE: Duration = Duration::from_millis(200);
/// Compaction reads a byte about twice before the sweep does.
const CREDIT_PER_BYTE: u64 = 4;
const MAX_CREDIT_BYTES: u64 = 8 << 20;
const SLICE: Duration = Duration::from_micros(200);
const RESTS_PER_SLICE: u32 = 7;
/// A slice that took longer was kept waiting by others.
const LONGEST_SLICE: Duration = Duration::from_millis(2);

/// One shard's.
#[derive(Default)]
pub struct Traffic {
    present_until: Cell<Duration>,
    credit_bytes: Cell<u64>,
}

impl Traffic {
    pub(super) fn note_write(&self, bytes: usize, now: Duration) {
        self.present_until.set(now + PRESENCE);
        let earned = bytes as u64 * CREDIT_PER_BYTE;
        (self.credit_bytes).update(|credit| MAX_CREDIT_BYTES.max(earned).min(credit + earned));
    }

    /// How long to rest after a slice of work that went through these bytes.
    fn rest_after(&self, slice: Duration, bytes: u64, now: Duration) -> Option<Duration> {
        let left = self.credit_bytes.get().checked_sub(bytes);
        left.inspect(|left| self.credit_bytes.set(*left));
        let must_rest = left.is_none() && now < self.present_until.get();
        must_rest.then(|| slice.min(LONGEST_SLICE) * RESTS_PER_SLICE)
    }
}

/// Paces one job of the cleaner.
pub struct Courtesy<'a> {
    store: &'a Store,
    slice_start: Duration,
    bytes: u64,
}

impl<'a> Courtesy<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self {
            store,
            slice_start: store.scheduler.uptime(),
            bytes: 0,
        }
    }

    /// Counts these bytes, and pauses or rests if the slice is used up.
    pub async fn pace(&mut self, bytes: usize) {
        let (scheduler, now) = (&self.store.scheduler, self.store.scheduler.uptime());
        self.bytes += bytes as u64;
        if now < self.slice_start + SLICE {
            return;
        }
        let (slice, bytes) = (now - self.slice_start, std::mem::take(&mut self.bytes));
        match self.store.traffic.rest_after(slice, bytes, now) {
            Some(rest) => scheduler.sleep(rest).await,
            None => scheduler.pause().await,
        }
        self.slice_start = scheduler.uptime();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cleaner_rests_only_beside_producers_and_only_once_it_is_ahead_of_them() {
        let (traffic, now) = (Traffic::default(), Duration::from_secs(9));
        assert_eq!(traffic.rest_after(SLICE, 1000, now), None);
        traffic.note_write(300, now);
        assert_eq!(traffic.rest_after(SLICE, 1000, now), None);
        assert_eq!(traffic.rest_after(SLICE, 1000, now), Some(7 * SLICE));
        assert_eq!(traffic.rest_after(SLICE, 1000, now + PRESENCE), None);
    }
}
