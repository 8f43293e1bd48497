//! What all the partitions of one shard share: the disk, the budgets and the counters.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;

use crate::key_index::KeyMemory;
use crate::lifetime::EndedCounts;
use crate::runtime::{Budget, Counter, LogLimiter, Scheduler};
use crate::storage::{Disk, Store};

const INDEX_BUILDS_AT_ONCE: usize = 2;

/// What one shard's partitions may use.
pub struct Resources {
    pub scheduler: Rc<dyn Scheduler>,
    pub disk: Rc<dyn Disk>,
    /// Holds a directory for each partition.
    pub root: PathBuf,
    pub cache_bytes: usize,
    /// For key indexes, the compaction map, ended sets, and what is being settled.
    pub key_bytes: usize,
    /// Produces are refused below this, so that there is room left to delete.
    pub min_free_bytes: u64,
    /// Counts a producer once for each partition that it writes to.
    pub max_producers: usize,
}

pub struct Shared {
    pub store: Rc<Store>,
    pub key_memory: Rc<KeyMemory>,
    /// For the markers of entries that are being applied. Its holder may wait for the next two.
    pub decoded: Rc<Budget>,
    /// For the pieces of batches that are being read. Its holder may wait for the next.
    pub inflated: Rc<Budget>,
    /// For what the sequencer remembers of batches in flight. Nobody waits for it.
    pub in_flight: Rc<Budget>,
    /// Places for key indexes that are being built.
    pub index_builds: Rc<Budget>,
    /// The place of the one dry run at a time.
    pub dry_runs: Rc<Budget>,
    pub min_free_bytes: u64,
    pub max_producers: usize,
    /// Counted at each tick, and raised in between.
    pub producers: Cell<usize>,
    pub ended: RefCell<EndedCounts>,
    pub conflicts: Counter,
    pub reclaimed_bytes: Counter,
    pub cleaner_read_bytes: Counter,
    pub cleaner_written_bytes: Counter,
    pub storage_errors: Counter,
    /// For the lines about those errors.
    pub complaints: LogLimiter,
}

impl Shared {
    pub fn new(resources: Resources) -> Rc<Self> {
        let Resources {
            scheduler,
            disk,
            root,
            ..
        } = resources;
        Rc::new(Self {
            store: Store::new(scheduler, disk, root, resources.cache_bytes),
            key_memory: Rc::new(KeyMemory::new(resources.key_bytes / 32 * 27)),
            decoded: Budget::new(resources.key_bytes / 16),
            inflated: Budget::new(resources.key_bytes / 16),
            in_flight: Budget::new(resources.key_bytes / 32),
            index_builds: Budget::new(INDEX_BUILDS_AT_ONCE),
            dry_runs: Budget::new(1),
            min_free_bytes: resources.min_free_bytes,
            max_producers: resources.max_producers,
            producers: Cell::new(0),
            ended: RefCell::default(),
            conflicts: Counter::default(),
            reclaimed_bytes: Counter::default(),
            cleaner_read_bytes: Counter::default(),
            cleaner_written_bytes: Counter::default(),
            storage_errors: Counter::default(),
            complaints: LogLimiter::default(),
        })
    }

    pub fn scheduler(&self) -> &Rc<dyn Scheduler> {
        &self.store.scheduler
    }

    pub fn now_ms(&self) -> i64 {
        self.store.scheduler.now_ms()
    }

    pub fn is_disk_full(&self) -> bool {
        self.store.free_bytes() < self.min_free_bytes
    }
}
