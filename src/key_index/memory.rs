//! One shard's memory for all that grows with keys: tables, filters and the compaction map.
//! Ended sets and aborted transactions are paid for from it too.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use crate::lifetime::KeyTable;
use crate::runtime::Counter;
use crate::storage::Store;

/// A smaller run keeps its best filter under any pressure, since that costs little.
const SMALL_RUN_SHARE: u64 = 12;
/// However little memory there is, ended sets and aborted transactions may take this much.
const LEAST_STATE_BYTES: usize = 2 << 20;
/// A partition whose state is smaller is never refused for it. The limit on partitions pays for that.
const SMALL_STATE_BYTES: usize = 4 << 10;

/// Filters come first, since each byte of theirs saves the most reads. Tables take what is left.
pub struct KeyMemory {
    size_bytes: usize,
    /// What storage has taken, since its cache had no more to give.
    ceded_bytes: Cell<usize>,
    /// What the cache would give up for filters.
    credit_bytes: Cell<usize>,
    table_bytes: Cell<usize>,
    table_count: Cell<usize>,
    filter_bytes: Cell<usize>,
    /// The keys behind those filters.
    filtered_keys: Cell<u64>,
    map_bytes: Cell<usize>,
    state_bytes: Cell<usize>,
    /// The partitions whose state is not small.
    state_count: Cell<usize>,
    pub disk_lookups: Counter,
    /// Its cache has a loan of what is not needed here.
    borrower: OnceCell<Rc<Store>>,
    lent_bytes: Cell<usize>,
}

/// A filter's part of the memory, given back when dropped.
pub struct FilterShare {
    memory: Rc<KeyMemory>,
    size_bytes: usize,
    keys: u64,
}

/// The compaction map's part of the memory, given back when dropped.
pub struct MapShare<'a>(&'a KeyMemory);

impl KeyMemory {
    pub fn new(size_bytes: usize) -> Self {
        Self {
            size_bytes,
            ceded_bytes: Cell::new(0),
            credit_bytes: Cell::new(0),
            table_bytes: Cell::new(0),
            table_count: Cell::new(0),
            filter_bytes: Cell::new(0),
            filtered_keys: Cell::new(0),
            map_bytes: Cell::new(0),
            state_bytes: Cell::new(0),
            state_count: Cell::new(0),
            disk_lookups: Counter::default(),
            borrower: OnceCell::new(),
            lent_bytes: Cell::new(0),
        }
    }

    fn own_bytes(&self) -> usize {
        self.size_bytes - self.ceded_bytes.get()
    }

    /// Filters that pass half of the memory here take the cache's, where a byte saves fewer reads.
    fn debt_bytes(&self) -> usize {
        let beyond = self.filter_bytes.get().saturating_sub(self.own_bytes() / 2);
        beyond.min(self.credit_bytes.get())
    }

    fn limit_bytes(&self) -> usize {
        self.own_bytes() + self.debt_bytes()
    }

    /// Lends a little more at each tick, since the allocator is slow to give back what was freed.
    pub fn lend_to(&self, store: &Rc<Store>) {
        let most = self.size_bytes / 8 * 5;
        self.ceded_bytes.set(store.shortfall_bytes().min(most));
        self.credit_bytes.set(store.spare_bytes() / 8 * 7);
        let more = self.lent_bytes.get() + self.limit_bytes() / 16;
        self.lent_bytes.set(more.min(self.spare_bytes()));
        let store = self.borrower.get_or_init(|| store.clone());
        store.borrow_memory(self.lent_bytes.get(), self.debt_bytes());
    }

    /// What is in use may double, and be copied as it does, before it is counted again.
    fn spare_bytes(&self) -> usize {
        (self.limit_bytes() / 4 * 3).saturating_sub(3 * self.used_bytes())
    }

    /// Must follow any growth.
    fn recall_loan(&self) {
        if let Some(store) = self.borrower.get()
            && (self.spare_bytes() < self.lent_bytes.get() || self.debt_bytes() > 0)
        {
            self.lent_bytes.update(|lent| lent.min(self.spare_bytes()));
            store.borrow_memory(self.lent_bytes.get(), self.debt_bytes());
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.table_bytes.get()
            + self.filter_bytes.get()
            + self.map_bytes.get()
            + self.state_bytes.get()
    }

    /// How many records of one digest are held together.
    pub fn chunk_len(&self) -> usize {
        (self.size_bytes / 512).clamp(2, KeyTable::MAX_CHUNK_LEN)
    }

    /// A table doubles as it grows, and is copied as it is saved, so it may not plan on all that is left.
    fn table_limit(&self) -> usize {
        let others = self.used_bytes() - self.table_bytes.get();
        self.limit_bytes()
            .saturating_sub(others)
            .max(self.own_bytes() / 8)
            / 3
            * 2
    }

    fn filter_limit(&self) -> usize {
        (self.own_bytes() / 8 * 7 + self.credit_bytes.get())
            .saturating_sub(self.state_bytes.get())
            .max(self.own_bytes() / 4)
    }

    pub fn are_tables_too_large(&self) -> bool {
        self.table_bytes.get() > self.table_limit()
    }

    pub fn are_filters_too_large(&self) -> bool {
        self.filter_bytes.get() > self.filter_limit()
    }

    pub(super) fn resize_table(&self, old_bytes: usize, new_bytes: usize) {
        self.table_bytes.update(|sum| sum + new_bytes - old_bytes);
        let (came, went) = (usize::from(new_bytes > 0), usize::from(old_bytes > 0));
        self.table_count.update(|count| count + came - went);
        self.recall_loan();
    }

    pub(super) fn must_spill(&self, own_bytes: usize) -> bool {
        let (all_bytes, limit) = (self.table_bytes.get(), self.table_limit());
        // Idle tables are spilled only at the next tick, so beyond a margin none may grow.
        all_bytes > limit && own_bytes * self.table_count.get() >= all_bytes
            || all_bytes > limit / 4 * 5 && own_bytes > 0
    }

    pub(super) fn are_counts_too_large(&self, own_bytes: usize) -> bool {
        own_bytes * self.table_count.get().max(2) > self.table_limit()
    }

    pub(super) fn resize_state(&self, old_bytes: usize, new_bytes: usize) {
        let [old, new] =
            [old_bytes, new_bytes].map(|bytes| bytes.saturating_sub(SMALL_STATE_BYTES));
        self.state_bytes.update(|sum| sum + new - old);
        self.state_count
            .update(|count| count + usize::from(new > 0) - usize::from(old > 0));
        self.recall_loan();
    }

    pub(super) fn is_state_too_large(&self, own_bytes: usize) -> bool {
        let (all_bytes, limit) = (
            self.state_bytes.get(),
            (self.own_bytes() / 2).max(LEAST_STATE_BYTES),
        );
        all_bytes > limit && own_bytes * self.state_count.get() >= limit
    }

    /// The most that a new filter of this many keys may take.
    pub(super) fn filter_bytes_for(&self, keys: u64) -> usize {
        let limit = self.filter_limit() as u64;
        let all_keys = self.filtered_keys.get().max(keys).max(1);
        let fair = (u128::from(limit) * u128::from(keys) / u128::from(all_keys)) as u64 / 4 * 3;
        fair.max(limit / SMALL_RUN_SHARE) as usize
    }

    pub(super) fn filter_share(self: &Rc<Self>, size_bytes: usize, keys: u64) -> FilterShare {
        self.filter_bytes.update(|sum| sum + size_bytes);
        self.filtered_keys.update(|sum| sum + keys);
        self.recall_loan();
        FilterShare {
            memory: self.clone(),
            size_bytes,
            keys,
        }
    }

    /// Reserves up to what is free, or else a quarter. One compaction runs on a shard at a time.
    pub fn reserve_map(&self, wanted_bytes: usize) -> MapShare<'_> {
        let free = self.limit_bytes().saturating_sub(self.used_bytes());
        let most = (free / 8 * 7).max(self.own_bytes() / 4);
        self.map_bytes.set(most.min(wanted_bytes));
        self.recall_loan();
        MapShare(self)
    }
}

impl FilterShare {
    pub(super) fn shrink_to(&mut self, size_bytes: usize) {
        let saved = std::mem::replace(&mut self.size_bytes, size_bytes) - size_bytes;
        self.memory.filter_bytes.update(|sum| sum - saved);
    }

    pub(super) fn room_bytes(memory: &KeyMemory) -> usize {
        memory
            .filter_limit()
            .saturating_sub(memory.filter_bytes.get())
    }
}

impl Drop for FilterShare {
    fn drop(&mut self) {
        self.memory.filter_bytes.update(|sum| sum - self.size_bytes);
        self.memory.filtered_keys.update(|sum| sum - self.keys);
    }
}

impl MapShare<'_> {
    pub fn size_bytes(&self) -> usize {
        self.0.map_bytes.get()
    }
}

impl Drop for MapShare<'_> {
    fn drop(&mut self) {
        self.0.map_bytes.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::simulation::World;
    use crate::testing::simulation::one_log::OneLog;

    #[test]
    fn the_cache_has_the_memory_that_keys_leave_and_gives_it_back_at_once() {
        let world = World::new(1);
        let (rig, memory) = (OneLog::new(&world), KeyMemory::new(OneLog::MEMORY_BYTES));
        let log = rig.open().unwrap();
        (0..16).for_each(|_| memory.lend_to(&rig.store));
        (0..70).for_each(|_| rig.write(&log, 30_000));
        assert!(rig.store.cached_bytes() > OneLog::MEMORY_BYTES * 3 / 2);
        memory.resize_table(0, OneLog::MEMORY_BYTES / 4);
        assert!(rig.store.cached_bytes() < OneLog::MEMORY_BYTES);
    }

    #[test]
    fn filters_take_from_the_cache_only_what_nothing_else_needs() {
        let world = World::new(1);
        let (rig, size) = (OneLog::new(&world), OneLog::MEMORY_BYTES);
        let (memory, log) = (Rc::new(KeyMemory::new(size)), rig.open().unwrap());
        memory.lend_to(&rig.store);
        (0..40).for_each(|_| rig.write(&log, 30_000));
        let _filter = memory.filter_share(size / 2 * 3, 1);
        assert!(!memory.are_filters_too_large() && rig.store.cached_bytes() < size / 4);
        rig.store.lend_memory(size / 2);
        memory.lend_to(&rig.store);
        assert!(memory.are_filters_too_large());
    }

    #[test]
    fn tables_give_way_once_the_cache_has_no_more_to_lend() {
        let world = World::new(1);
        let (rig, memory) = (OneLog::new(&world), KeyMemory::new(OneLog::MEMORY_BYTES));
        memory.resize_table(0, OneLog::MEMORY_BYTES / 2);
        let must_spill = |lent_quarters: usize| {
            (rig.store).lend_memory(OneLog::MEMORY_BYTES / 4 * lent_quarters);
            memory.lend_to(&rig.store);
            memory.are_tables_too_large()
        };
        assert_eq!([3, 5, 0].map(must_spill), [false, true, false]);
    }
}
