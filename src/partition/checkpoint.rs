//! Saves the fold, the key index and the list of segments, as one.

use std::cell::Cell;
use std::path::Path;

use super::Partition;
use super::state::State;
use crate::key_index::RunInfo;
use crate::lifetime::{DigestSeed, KeyEntry, KeyTable, Liveness};
use crate::runtime::AsyncMutex;
use crate::storage::{FrameHeader, Log, StorageError, blob};

/// Bounds the replay after a crash.
const MAX_UNSAVED_BYTES: u64 = 32 << 20;
/// A partition with little traffic is saved by the clock: sooner if it has this much to replay.
const NOTABLE_BYTES: u64 = 1 << 20;
const NOTABLE_WAIT_MS: i64 = 20_000;
const MAX_WAIT_MS: i64 = 300_000;

/// How far the checkpoint on disk is behind.
#[derive(Default)]
pub struct Checkpoints {
    /// Of the state on disk, if there is one.
    saved_size: Cell<Option<usize>>,
    unsaved_bytes: Cell<u64>,
    unsaved_since_ms: Cell<Option<i64>>,
    is_requested: Cell<bool>,
    pub writing: AsyncMutex,
}

/// Index entries on their way to disk, and the records that were live when they were taken.
///
/// A later ended set must not thin them out. A crash would replay from before those records
/// ended, find no entry to end them by, and so bring them back.
pub(super) struct UnsavedKeys(Vec<Vec<KeyEntry>>, Liveness);

impl Checkpoints {
    pub fn new(saved_size: Option<usize>) -> Self {
        Self {
            saved_size: Cell::new(saved_size),
            ..Self::default()
        }
    }

    pub fn exists(&self) -> bool {
        self.saved_size.get().is_some()
    }

    pub fn note_applied(&self, frame: &FrameHeader) {
        let (size, time) = (frame.size_bytes() as u64, frame.append_time_ms);
        self.unsaved_bytes.update(|sum| sum + size);
        self.unsaved_since_ms.update(|since| since.or(Some(time)));
    }

    pub fn request(&self) {
        self.is_requested.set(true);
    }

    /// When the next one is due, if there is anything to save.
    pub fn due_ms(&self) -> Option<i64> {
        // A large state is written less often, so that it stays a small part of all writes.
        let state_bytes = self.saved_size.get().unwrap_or(0) as u64;
        let unsaved = self.unsaved_bytes.get();
        if self.is_requested.get() || unsaved >= MAX_UNSAVED_BYTES.max(state_bytes * 16) {
            return Some(i64::MIN);
        }
        let is_notable = unsaved >= NOTABLE_BYTES.max(state_bytes);
        let wait = if is_notable {
            NOTABLE_WAIT_MS
        } else {
            MAX_WAIT_MS
        };
        Some(self.unsaved_since_ms.get()?.saturating_add(wait))
    }
}

/// The runs of the key index, or `None` if it must be made again from the log.
pub type Runs = Option<Vec<RunInfo>>;

/// The state that a log's checkpoint holds, or that of an empty partition.
pub fn restore(log: &Log, saved: Option<&[u8]>) -> Result<(State, Runs), StorageError> {
    let Some(saved) = saved else {
        let random = || log.store().scheduler.random();
        return Ok((State::new(DigestSeed(random(), random())), Some(Vec::new())));
    };
    let (mut state, runs, rest) = take(saved, log.dir())?;
    let counts = postcard::from_bytes(rest).unwrap_or_default();
    state.lifetimes.keys = KeyTable::restore(counts, state.applied.offset);
    Ok((state, runs))
}

/// Leaves out the counts of long lists.
pub fn decode(saved: &[u8], dir: &Path) -> Result<(State, Runs), StorageError> {
    take(saved, dir).map(|(state, runs, _)| (state, runs))
}

fn take<'a>(saved: &'a [u8], dir: &Path) -> Result<(State, Runs, &'a [u8]), StorageError> {
    let read = postcard::take_from_bytes::<(State, Runs)>(saved).ok();
    let read = read.map(|((state, runs), rest)| (state, runs, rest));
    let read = read.filter(|(state, runs, _)| {
        state.is_sound() && runs.iter().flatten().all(RunInfo::is_sound)
    });
    read.ok_or_else(|| StorageError::damaged(dir, 0, "its checkpoint cannot be read"))
}

/// What a checkpoint holds of a serialised [`State`] that came without its key index.
pub fn without_key_index(state: Vec<u8>) -> Vec<u8> {
    blob::serialize(&Runs::None, state)
}

impl Partition {
    pub(super) async fn checkpoint(&self) -> Result<(), StorageError> {
        let _only_one = self.checkpoints.writing.lock().await;
        let between_entries = self.folding.lock().await;
        let saving_keys = self.keys.saving.lock().await;
        self.check_open()?;
        self.review_segments();
        self.state.borrow_mut().lifetimes.shrink();
        let draft = self.log.draft(self.done.get());
        let state = blob::serialize(&*self.state.borrow(), Vec::new());
        let (mut runs, retired_runs) = self.keys.snapshot();
        let unsaved = self.unsaved_keys();
        let counts = self.state.borrow().lifetimes.keys.long_counts();
        let checkpoints = &self.checkpoints;
        checkpoints.is_requested.set(false);
        checkpoints.unsaved_bytes.set(0);
        checkpoints.unsaved_since_ms.set(None);
        drop(between_entries);

        let save = async {
            let new_run = self.save_keys(unsaved).await?;
            runs.iter_mut().for_each(|runs| runs.extend(new_run));
            drop(saving_keys);
            let mut state = blob::serialize(&runs, state);
            if let Some(counts) = counts.filter(|_| runs.is_some()) {
                state = blob::serialize(&counts, state);
            }
            self.log.checkpoint(draft, &state).await?;
            checkpoints.saved_size.set(Some(state.len()));
            self.keys.remove(retired_runs).await
        };
        save.await.inspect_err(|_| checkpoints.request())
    }

    pub(super) fn unsaved_keys(&self) -> Option<UnsavedKeys> {
        let lifetimes = &mut self.state.borrow_mut().lifetimes;
        let lists = lifetimes.keys.take_unsaved();
        let has_any = lists.iter().any(|list| !list.is_empty());
        has_any.then(|| UnsavedKeys(lists, lifetimes.liveness().clone()))
    }

    /// Writes them as a run. The caller has the key index's turn to save.
    pub(super) async fn save_keys(
        &self,
        unsaved: Option<UnsavedKeys>,
    ) -> Result<Option<RunInfo>, StorageError> {
        let Some(UnsavedKeys(mut lists, liveness)) = unsaved else {
            return Ok(None);
        };
        let saved = self.keys.add_run(&mut lists, &liveness).await;
        saved.inspect_err(|_| {
            let table = &mut self.state.borrow_mut().lifetimes.keys;
            table.restore_unsaved(lists.into_iter().flatten());
        })
    }
}
