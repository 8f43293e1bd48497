//! How one shard's logs share its memory for storage.
//!
//! Open logs, their lists of segments and the buffers of calls in flight come first, and the cache
//! has what they leave. So a shard with few partitions has a large cache.

use std::cell::Cell;
use std::rc::Rc;

use super::large::LargeBuffers;
use super::read::MAX_READ_BYTES;
use super::{Log, Store, TermStart};
use crate::runtime::Budget;

/// An idle partition, with its first segment and its writer.
const LOG_BYTES: usize = 9 << 10;
/// A segment, with its place in a checkpoint that is being written.
const SEGMENT_BYTES: usize = 1 << 10;
/// The start of a term, in a list that is at least half full.
const TERM_BYTES: usize = 2 * size_of::<TermStart>();
/// A write's state and padding. Its frames are paid for by the requests that wait for it.
pub const WRITE_BYTES: usize = 16 << 10;
/// From this many segments on, a log makes larger ones and merges more.
pub const MANY_SEGMENTS: usize = 1024;
/// So many partitions recover at once, and each holds one read.
const READERS: usize = 32;

pub struct Memory {
    size_bytes: usize,
    logs: Cell<usize>,
    /// Those beyond the first of each log.
    segments: Cell<usize>,
    /// Of all logs: one for each election that a log has had.
    terms: Cell<usize>,
    lent_bytes: Cell<usize>,
    borrowed_bytes: Cell<usize>,
    filter_bytes: Cell<usize>,
    journal_bytes: Cell<usize>,
    pub large: LargeBuffers,
    pub reads: Rc<Budget>,
    pub writes: Rc<Budget>,
}

/// How many partitions fit in a shard's memory for storage.
pub fn room_for_logs(size_bytes: usize) -> usize {
    lendable_bytes(size_bytes) / LOG_BYTES
}

/// How much of a shard's memory for storage the cache can do without.
pub fn lendable_bytes(size_bytes: usize) -> usize {
    size_bytes / 4 * 3
}

impl Memory {
    pub fn new(size_bytes: usize) -> Self {
        let buffer_bytes = (size_bytes / 16).max(1 << 20);
        Self {
            size_bytes,
            logs: Cell::new(0),
            segments: Cell::new(0),
            terms: Cell::new(0),
            lent_bytes: Cell::new(0),
            borrowed_bytes: Cell::new(0),
            filter_bytes: Cell::new(0),
            journal_bytes: Cell::new(0),
            large: LargeBuffers::default(),
            reads: Budget::new(buffer_bytes),
            writes: Budget::new(buffer_bytes),
        }
    }

    /// Stored data may hold more logs and segments than there is room for, and must still be served.
    pub fn cache_bytes(&self) -> usize {
        let left = self.left_bytes().saturating_sub(self.journal_bytes.get());
        left.max(self.size_bytes / 16)
    }

    /// For the cache and the journal.
    fn left_bytes(&self) -> usize {
        let all = self.size_bytes / 8 * 7 + self.borrowed_bytes.get();
        all.saturating_sub(self.taken_bytes() + self.filter_bytes.get())
    }

    /// By all that comes before the cache.
    fn taken_bytes(&self) -> usize {
        self.logs.get() * LOG_BYTES
            + self.segments.get() * SEGMENT_BYTES
            + self.terms.get() * TERM_BYTES
            + self.lent_bytes.get()
            + self.large.held_bytes()
    }

    /// Beside the buffers in flight and the smallest cache.
    fn room_to_take(&self) -> usize {
        self.size_bytes / 16 * 13
    }

    pub(super) fn room_for_large(&self) -> usize {
        self.size_bytes / 2
    }

    /// The most that a read asks for, unless one frame is larger.
    pub fn read_bytes(&self) -> usize {
        (self.size_bytes / 2 / READERS).clamp(128 << 10, MAX_READ_BYTES)
    }

    /// Whether the lists of segments have used up their sixteenth.
    pub fn is_crowded(&self) -> bool {
        self.segments.get() > (self.size_bytes / 16 / SEGMENT_BYTES).max(MANY_SEGMENTS)
    }
}

impl Store {
    /// Keeps the cache smaller by this much, until the next call.
    pub fn lend_memory(&self, bytes: usize) {
        self.memory.lent_bytes.set(bytes);
        self.cache.set_limit(self.memory.cache_bytes());
    }

    /// Until the next call, the cache is larger by what keys have left, and smaller by what their
    /// filters have taken. A store that was given no cache gets none.
    pub fn borrow_memory(&self, bytes: usize, filter_bytes: usize) {
        self.memory.filter_bytes.set(filter_bytes);
        let bytes = bytes * usize::from(self.memory.size_bytes > 0);
        self.memory.borrowed_bytes.set(bytes);
        self.cache.set_limit(self.memory.cache_bytes());
    }

    /// Takes this much from the cache until the next call, if it can be spared.
    pub(super) fn set_journal_memory(&self, bytes: usize) -> bool {
        let memory = &self.memory;
        let left = memory.left_bytes().saturating_sub(bytes);
        let is_spared = bytes == 0 || left >= memory.size_bytes / 16;
        if is_spared {
            memory.journal_bytes.set(bytes);
            self.cache.set_limit(memory.cache_bytes());
        }
        is_spared
    }

    /// How far the smallest cache is from fitting beside all that comes before it.
    pub fn shortfall_bytes(&self) -> usize {
        self.memory
            .taken_bytes()
            .saturating_sub(self.memory.room_to_take())
    }

    /// What is left beside those and the smallest cache.
    pub fn spare_bytes(&self) -> usize {
        self.memory
            .room_to_take()
            .saturating_sub(self.memory.taken_bytes())
    }

    pub fn trim_memory(&self) {
        self.cache.set_limit(self.memory.cache_bytes());
        self.cache.trim();
    }
}

impl Log {
    /// Whether it should have fewer segments than its topic's configs would give it.
    pub fn has_many_segments(&self) -> bool {
        self.charged_segments.get() >= Some(MANY_SEGMENTS) || self.is_crowded()
    }

    /// Whether its shard has no room for more segments.
    pub fn is_crowded(&self) -> bool {
        self.store.memory.is_crowded()
    }

    /// Brings the shard's count up to date with this log.
    pub(super) fn charge(&self) {
        let count = self.segments().len().saturating_sub(1);
        self.set_charge(Some(count), self.terms().len());
    }

    fn set_charge(&self, segments: Option<usize>, terms: usize) {
        let (memory, old) = (&self.store.memory, self.charged_segments.replace(segments));
        let (logs, old_logs) = (usize::from(segments.is_some()), usize::from(old.is_some()));
        let old_terms = self.charged_terms.replace(terms);
        memory.terms.update(|all| all + terms - old_terms);
        memory.logs.update(|all| all + logs - old_logs);
        (memory.segments).update(|all| all + segments.unwrap_or(0) - old.unwrap_or(0));
        self.store.cache.set_limit(memory.cache_bytes());
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.set_charge(None, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::simulation::World;
    use crate::testing::simulation::one_log::{DIR, OneLog};

    #[test]
    fn the_cache_gives_way_to_open_logs_and_gets_their_memory_back() {
        let world = World::new(1);
        let rig = OneLog::new(&world);
        let log = rig.open().unwrap();
        let fill = || {
            (0..40).for_each(|_| rig.write(&log, 30_000));
            rig.store.cached_bytes()
        };
        let alone = fill();
        assert!(alone > OneLog::MEMORY_BYTES * 3 / 4);
        let count = room_for_logs(OneLog::MEMORY_BYTES);
        let others = Vec::from_iter((0..count).map(|n| rig.open_in(&format!("{DIR}{n}"))));
        assert!(rig.store.cached_bytes() + count * LOG_BYTES < OneLog::MEMORY_BYTES);
        drop(others);
        assert_eq!(fill(), alone);
        rig.store.lend_memory(OneLog::MEMORY_BYTES / 2);
        assert!(rig.store.cached_bytes() < OneLog::MEMORY_BYTES / 2);
    }

    #[test]
    fn a_log_with_many_segments_makes_larger_ones() {
        let world = World::new(1);
        let rig = OneLog::new(&world);
        let log = rig.open().unwrap();
        log.set_segment_bytes(1);
        (0..3 * MANY_SEGMENTS).for_each(|_| rig.append(&log, 1));
        rig.flush(&log);
        assert!((MANY_SEGMENTS..MANY_SEGMENTS + 4).contains(&log.segments().len()));
    }

    #[test]
    fn only_so_many_logs_write_at_once() {
        let world = World::new(1);
        let rig = OneLog::new(&world);
        let logs = Vec::from_iter((0..200).map(|n| rig.open_in(&format!("{DIR}{n}")).unwrap()));
        logs.iter().for_each(|log| rig.append(log, 1));
        let mut most = 0;
        let is_done = world.run_until(std::time::Duration::from_secs(60), || {
            let under_way =
                |log: &&Rc<Log>| log.state.borrow().has_dir && log.durable() != log.accepted();
            most = most.max(logs.iter().filter(under_way).count());
            logs.iter().all(|log| log.durable() == log.accepted())
        });
        assert!(
            is_done && (2..=(1 << 20) / WRITE_BYTES).contains(&most),
            "{most}"
        );
    }
}
