//! Lets the small writes of many logs on one shard share a durable write.
//!
//! While many logs write at once, their frames go to the shard's journal, and to their segments a
//! little later. The file has two halves, and each holds one *lap* at a time. A lap that has ended
//! has its frames written back and is then zeroed, so the journal keeps no record for long.

mod lap;
mod overlay;
mod replay;
#[cfg(test)]
mod tests;
mod write_back;

use std::cell::{Cell, OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

pub use self::lap::Append;
use self::lap::{Lap, write_zeros};
pub use self::overlay::WithJournals;
pub use self::replay::replay_journals;
pub use self::write_back::Backlog;
use super::{Access, BLOCK, Context, File, Segment, StorageError, Store};
use crate::model::FormatLevel;
use crate::runtime::AsyncMutex;

const MAX_LAP_BYTES: usize = 4 << 20;
/// Fewer writes than this are done sooner side by side.
const CROWD: usize = 8;
/// The journal stays in use for this long after a crowd.
const LINGER: Duration = Duration::from_millis(100);
const RETRY_CREATION: Duration = Duration::from_secs(10);
/// On a disk that is nearly full, a failed write must be its own log's alone.
const MIN_FREE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct JournalConfig {
    /// Shard 0 replays the journals that the last process left, before any other opens a log.
    pub shard: usize,
    /// Whole blocks.
    pub lap_bytes: usize,
    /// The journal is used once this many small writes are in flight.
    pub crowd: usize,
}

impl JournalConfig {
    pub fn new(shard: usize, storage_bytes: usize) -> Self {
        Self {
            shard,
            lap_bytes: (storage_bytes / 32).min(MAX_LAP_BYTES) / BLOCK * BLOCK,
            crowd: CROWD,
        }
    }

    /// Two laps, and the buffers of their writes.
    fn memory_bytes(&self) -> usize {
        3 * self.lap_bytes
    }
}

#[derive(Default)]
pub struct Journal {
    /// Without one, every write goes straight to its segment.
    config: OnceCell<JournalConfig>,
    is_replayed: Cell<bool>,
    /// For the replay, and for making and removing the file.
    changing: AsyncMutex,
    file: RefCell<Option<Rc<dyn File>>>,
    /// An uptime, as is the next.
    create_after: Cell<Duration>,
    crowded_until: Cell<Duration>,
    /// Small writes on their way straight to a segment.
    direct_writes: Cell<usize>,
    /// By their half of the file.
    laps: RefCell<[Option<Rc<Lap>>; 2]>,
    last_lap: Cell<u64>,
}

/// Counts a small write that bypasses the journal, until it is dropped.
pub struct DirectWrite<'a>(&'a Journal);

impl Drop for DirectWrite<'_> {
    fn drop(&mut self) {
        self.0.direct_writes.update(|count| count - 1);
    }
}

fn folder(store: &Store) -> PathBuf {
    store.root.with_file_name("journals")
}

fn path(store: &Store, config: &JournalConfig) -> PathBuf {
    folder(store).join(config.shard.to_string())
}

impl Store {
    /// Must come before any log is opened.
    pub fn keep_journal(&self, config: JournalConfig) {
        self.journal.config.get_or_init(|| config);
    }

    /// Brings the segments up to date with the last process's journals, if this is the shard to do it.
    pub async fn replay_journals_once(&self) -> Result<(), StorageError> {
        let journal = &self.journal;
        if journal.config.get().is_some_and(|it| it.shard == 0) && !journal.is_replayed.get() {
            let _turn = journal.changing.lock().await;
            if !journal.is_replayed.get() {
                replay_journals(self).await?;
                journal.is_replayed.set(true);
            }
        }
        Ok(())
    }

    /// For a store whose logs are closed. After an error the file stays, for the next start.
    pub async fn remove_journal(&self) -> Result<(), StorageError> {
        let journal = &self.journal;
        let _turn = journal.changing.lock().await;
        journal.create_after.set(Duration::MAX);
        let (Some(config), Some(_)) = (journal.config.get(), journal.file.take()) else {
            return Ok(());
        };
        journal.end_laps(|_| true).await?;
        self.remove(&path(self, config)).await
    }
}

impl Journal {
    /// Queues the frames, if that is worth it and there is room. They are durable when the future ends.
    pub fn append(
        &self,
        store: &Rc<Store>,
        append: Append,
    ) -> Option<impl Future<Output = Result<(), StorageError>> + use<>> {
        let (config, now) = (*self.config.get()?, store.scheduler.uptime());
        self.note_writes(self.direct_writes.get() + 1, now);
        if now >= self.crowded_until.get()
            || store.format_level.get() < FormatLevel::SECOND
            || store.free_bytes() < MIN_FREE_BYTES
            || append.segment.backlog.is_long()
        {
            return None;
        }
        let Some(file) = self.file.borrow().clone() else {
            if now >= self.create_after.get() {
                self.create_after.set(Duration::MAX);
                (store.scheduler).spawn(Box::pin(create(store.clone(), config)));
            }
            return None;
        };
        let mut laps = self.laps.borrow_mut();
        if !laps.iter().flatten().any(|lap| lap.has_room_for(&append)) {
            laps.iter().flatten().for_each(|lap| lap.end());
            let half = laps.iter().position(Option::is_none)?;
            store
                .set_journal_memory(config.memory_bytes())
                .then_some(())?;
            self.last_lap.update(|number| number + 1);
            laps[half] = Some(Lap::start(store, file, config, half, self.last_lap.get()));
        }
        let mut laps = laps.iter().flatten();
        laps.find(|lap| lap.has_room_for(&append))?.queue(append)
    }

    pub fn direct_write(&self) -> DirectWrite<'_> {
        self.direct_writes.update(|count| count + 1);
        DirectWrite(self)
    }

    fn note_writes(&self, at_once: usize, now: Duration) {
        if self.config.get().is_some_and(|it| at_once >= it.crowd) {
            self.crowded_until.set(now + LINGER);
        }
    }

    fn vacate(&self, store: &Store, half: usize) {
        let mut laps = self.laps.borrow_mut();
        laps[half] = None;
        if laps.iter().all(Option::is_none) {
            store.set_journal_memory(0);
        }
    }

    /// Durably drops all that it has of the log in `dir`, once that is in the segments. This must
    /// come before one is cut short, or a replay would put the old frames back.
    pub async fn clear_log(&self, dir: &Path) -> Result<(), StorageError> {
        self.end_laps(|it| it.path.parent() == Some(dir)).await
    }

    /// As [`Self::clear_log`], for the segments that have left the log.
    pub async fn clear_retired(&self, dir: &Path) -> Result<(), StorageError> {
        self.end_laps(|it| it.retired.get() && it.path.parent() == Some(dir))
            .await
    }

    async fn end_laps(&self, with: impl Fn(&Segment) -> bool) -> Result<(), StorageError> {
        let laps = self.laps.borrow().clone();
        let laps = laps.map(|lap| lap.filter(|lap| lap.holds(&with)));
        laps.iter().flatten().for_each(|lap| lap.end());
        for lap in laps.iter().flatten() {
            lap.erased().await?;
        }
        Ok(())
    }
}

/// Every block of the file is written once, so that no later write waits for the file system.
async fn create(store: Rc<Store>, config: JournalConfig) {
    let (journal, folder, path) = (&store.journal, folder(&store), path(&store, &config));
    let _turn = journal.changing.lock().await;
    let created = async {
        store.disk.create_dir(&folder).await.on("create", &folder)?;
        let file = store.open(&path, Access::Create).await?;
        let zeros = write_zeros(&store, &*file, 0..2 * config.lap_bytes);
        zeros.await.on("write", &path)?;
        for dir in folder.ancestors().take(2) {
            store.sync_dir(dir).await?;
        }
        Ok::<_, StorageError>(file)
    };
    match created.await {
        Ok(file) => *journal.file.borrow_mut() = Some(file),
        Err(error) => {
            tracing::warn!(%error, "cannot make a journal, so small writes are slower");
            (journal.create_after).set(store.scheduler.uptime() + RETRY_CREATION);
        }
    }
}
