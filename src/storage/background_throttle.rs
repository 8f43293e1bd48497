//! Has the cleaner, and consumers that read from disk, give way to producers.
//!
//! They run flat out while nobody writes. While somebody does, each kind may go through a few bytes
//! for each one written, so that it keeps up with any flood, and beyond that it takes a share of the time.

use std::cell::Cell;
use std::time::Duration;

use super::read::MAX_READ_BYTES;
use super::{Frames, Log, Seek, StorageError, Store};
use crate::runtime::{AsyncMutex, within};

/// Producers count as present for this long after a write.
const PRESENCE: Duration = Duration::from_millis(200);
/// Compaction reads a byte about twice before the sweep does.
const CREDIT_PER_BYTE: u64 = 4;
const MAX_CREDIT_BYTES: u64 = 8 << 20;
const SLICE: Duration = Duration::from_micros(200);
const RESTS_PER_SLICE: u32 = 7;
/// A slice that took longer was kept waiting by others.
const LONGEST_SLICE: Duration = Duration::from_millis(2);
/// An append that queues behind a read or a write of this size hardly notices.
const SHORT_BYTES: usize = 128 << 10;
const RESTS_PER_READ: u32 = 3;
/// A consumer that has waited this long for its turn reads anyway, so that a crowd does not time out.
const LONGEST_WAIT: Duration = Duration::from_millis(20);

/// One shard's.
#[derive(Default)]
pub struct Traffic {
    present_until: Cell<Duration>,
    cleaner: Credit,
    consumers: Credit,
    short_read: AsyncMutex,
    next_read_at: Cell<Duration>,
}

/// The bytes that one kind of work may go through without resting.
#[derive(Default)]
struct Credit(Cell<u64>);

impl Credit {
    fn earn(&self, bytes: u64) {
        (self.0).update(|credit| MAX_CREDIT_BYTES.max(bytes).min(credit + bytes));
    }

    /// Takes all of the bytes or none.
    fn spend(&self, bytes: u64) -> bool {
        let left = self.0.get().checked_sub(bytes);
        left.inspect(|left| self.0.set(*left)).is_some()
    }
}

impl Traffic {
    pub(super) fn note_write(&self, bytes: usize, now: Duration) {
        self.present_until.set(now + PRESENCE);
        self.cleaner.earn(bytes as u64 * CREDIT_PER_BYTE);
        self.consumers.earn(bytes as u64 * CREDIT_PER_BYTE);
    }

    /// How long to rest after a slice of cleaning that went through these bytes.
    fn rest_after(&self, slice: Duration, bytes: u64, now: Duration) -> Option<Duration> {
        let must_rest = !self.cleaner.spend(bytes) && now < self.present_until.get();
        must_rest.then(|| slice.min(LONGEST_SLICE) * RESTS_PER_SLICE)
    }

    /// Whether producers are present, and have not earned this kind of work two reads of full size.
    fn is_ahead(&self, credit: &Credit, now: Duration) -> bool {
        now < self.present_until.get() && credit.0.get() < 2 * MAX_READ_BYTES as u64
    }

    /// Whether a consumer may make a read of full size, and another ahead of it.
    fn allows_long_reads(&self, now: Duration) -> bool {
        !self.is_ahead(&self.consumers, now)
    }

    /// The most that the cleaner may ask of the disk at once, if it is ahead of producers.
    pub(super) fn cleaner_limit(&self, now: Duration) -> Option<usize> {
        self.is_ahead(&self.cleaner, now).then_some(SHORT_BYTES)
    }

    fn note_short_read(&self, bytes: usize, took: Duration, now: Duration) {
        if !self.consumers.spend(bytes as u64) {
            let rest = took.min(LONGEST_SLICE) * RESTS_PER_READ;
            self.next_read_at.set(now + rest);
        }
    }
}

impl Log {
    /// As [`Self::read`], for a consumer. What is cached comes at once.
    pub async fn read_throttled(
        &self,
        seek: Seek,
        want_bytes: usize,
    ) -> Result<Frames, StorageError> {
        let (traffic, scheduler) = (&self.store.traffic, &self.store.scheduler);
        let mut turn = None;
        if !traffic.allows_long_reads(scheduler.uptime()) {
            if let Some(frames) = self.cached(seek) {
                return Ok(frames);
            }
            turn = within(scheduler, LONGEST_WAIT, traffic.short_read.lock()).await;
        }
        if turn.is_none() {
            let (frames, disk_bytes) = self.read_counted(seek, want_bytes).await?;
            traffic.consumers.spend(disk_bytes as u64);
            return Ok(frames);
        }
        if let Some(rest) = traffic.next_read_at.get().checked_sub(scheduler.uptime()) {
            scheduler.sleep(rest).await;
        }
        let (started, want_bytes) = (scheduler.uptime(), want_bytes.min(SHORT_BYTES));
        let (frames, disk_bytes) = self.read_counted(seek, want_bytes).await?;
        let now = scheduler.uptime();
        traffic.note_short_read(disk_bytes, now - started, now);
        Ok(frames)
    }
}

/// Paces one job of the cleaner.
pub struct BackgroundThrottle<'a> {
    store: &'a Store,
    slice_start: Duration,
    bytes: u64,
}

impl<'a> BackgroundThrottle<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self {
            store,
            slice_start: store.scheduler.uptime(),
            bytes: 0,
        }
    }

    /// How much to read at once.
    pub fn read_bytes(&self) -> usize {
        let limit = self
            .store
            .traffic
            .cleaner_limit(self.store.scheduler.uptime());
        limit.unwrap_or(usize::MAX)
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

    #[test]
    fn the_cleaner_asks_little_of_the_disk_at_once_while_it_is_ahead_of_producers() {
        let (traffic, now) = (Traffic::default(), Duration::from_secs(9));
        assert_eq!(traffic.cleaner_limit(now), None);
        traffic.note_write(300, now);
        assert_eq!(traffic.cleaner_limit(now), Some(SHORT_BYTES));
        assert_eq!(traffic.cleaner_limit(now + PRESENCE), None);
        traffic.note_write(MAX_READ_BYTES, now);
        assert_eq!(traffic.cleaner_limit(now), None);
    }

    #[test]
    fn consumers_make_long_reads_unless_they_are_ahead_of_producers() {
        let (traffic, now) = (Traffic::default(), Duration::from_secs(9));
        assert!(traffic.allows_long_reads(now));
        traffic.note_write(300, now);
        assert!(!traffic.allows_long_reads(now));
        assert!(traffic.allows_long_reads(now + PRESENCE));

        traffic.note_short_read(1000, SLICE, now);
        assert!(traffic.next_read_at.get() < now);
        traffic.note_short_read(1000, SLICE, now);
        assert_eq!(traffic.next_read_at.get(), now + RESTS_PER_READ * SLICE);

        traffic.note_write(MAX_READ_BYTES, now);
        assert!(traffic.rest_after(SLICE, 4 << 20, now).is_none());
        assert!(
            traffic.allows_long_reads(now),
            "the cleaner took their credit"
        );
    }
}
