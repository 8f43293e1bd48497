//! What all the logs of one shard share.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::background_throttle::Traffic;
use super::cache::Cache;
use super::journal::Journal;
use super::memory::Memory;
use super::{Access, Context, Disk, File, StorageError};
use crate::model::FormatLevel;
use crate::runtime::{Counter, Histogram, IoPool, Scheduler};

/// Lives on one shard.
pub struct Store {
    pub scheduler: Rc<dyn Scheduler>,
    pub disk: Rc<dyn Disk>,
    /// The directory that holds the logs' directories.
    pub root: PathBuf,
    pub(super) has_witness_folder: Cell<bool>,
    pub(super) memory: Memory,
    pub(super) cache: Cache,
    pub(super) journal: Journal,
    pub(super) reads_ahead: Cell<usize>,
    /// Appended to some log, and not written yet.
    pub(super) queued_bytes: Cell<u64>,
    pub(super) traffic: Traffic,
    free_bytes: Cell<u64>,
    /// Nothing above it may go into a log or to a peer.
    pub format_level: Cell<FormatLevel>,
    pub stats: DiskStats,
}

#[derive(Default)]
pub struct DiskStats {
    /// Of the writes that acknowledgements wait for.
    pub write_latency: Histogram,
    pub read_latency: Histogram,
    pub written_bytes: Counter,
    pub read_bytes: Counter,
    pub reused_segments: Counter,
    pub journaled_writes: Counter,
}

impl Store {
    /// `memory_bytes` is for the open logs, their buffers and the cache.
    pub fn new(
        scheduler: Rc<dyn Scheduler>,
        disk: Rc<dyn Disk>,
        root: PathBuf,
        memory_bytes: usize,
    ) -> Rc<Self> {
        let memory = Memory::new(memory_bytes);
        let store = Rc::new(Self {
            scheduler,
            disk,
            root,
            has_witness_folder: Cell::new(false),
            cache: Cache::new(memory.cache_bytes(), memory_bytes / 16),
            memory,
            journal: Journal::default(),
            reads_ahead: Cell::new(0),
            queued_bytes: Cell::new(0),
            traffic: Traffic::default(),
            free_bytes: Cell::new(u64::MAX),
            format_level: Cell::default(),
            stats: DiskStats::default(),
        });
        store.measure_free_space();
        store
    }

    /// The space that will be left once all that is queued has been written.
    pub fn free_bytes(&self) -> u64 {
        self.free_bytes
            .get()
            .saturating_sub(self.queued_bytes.get())
    }

    /// Appended to some log, and waiting for its turn to be written.
    pub fn queued_bytes(&self) -> u64 {
        self.queued_bytes.get()
    }

    pub fn measure_free_space(&self) {
        // The root is made by the first write.
        let mut dirs = self.root.ancestors();
        if let Some(free) = dirs.find_map(|dir| self.disk.free_bytes(dir).ok()) {
            self.free_bytes.set(free);
        }
    }

    pub fn cached_bytes(&self) -> usize {
        self.cache.size_bytes()
    }

    /// The huge pages that the cache and the transfers in flight share.
    pub fn pooled_bytes(&self) -> usize {
        IoPool::local().map_or(0, IoPool::size_bytes)
    }

    pub async fn open(&self, path: &Path, access: Access) -> Result<Rc<dyn File>, StorageError> {
        self.disk.open(path, access).await.on("open", path)
    }

    pub async fn sync_dir(&self, dir: &Path) -> Result<(), StorageError> {
        self.disk.sync_dir(dir).await.on("sync", dir)
    }

    /// Makes a log's directory, durably.
    pub async fn create_dir(&self, dir: &Path) -> Result<(), StorageError> {
        self.disk.create_dir(dir).await.on("create", dir)?;
        self.sync_dir(&self.root).await
    }

    pub async fn remove(&self, path: &Path) -> Result<(), StorageError> {
        self.disk.remove(path).await.on("remove", path)
    }

    /// The names in a directory, sorted. There are none in one that is missing.
    pub async fn list(&self, dir: &Path) -> Result<Vec<String>, StorageError> {
        let mut names = match self.disk.list(dir).await.on("list", dir) {
            Err(error) if error.is_not_found() => Vec::new(),
            names => names?,
        };
        names.sort();
        Ok(names)
    }
}
