//! Saves the fold, the key index and the list of segments, as one.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;

use super::core::Core;
use super::reader::Reader;
use super::settler::Settler;
use super::state::{State, StateCell};
use crate::key_index::{KeyIndex, RunInfo};
use crate::lifetime::{DigestSeed, KeyTable};
use crate::storage::{FrameHeader, Log, StorageError, blob};

/// Bounds the replay after a crash.
const MAX_UNSAVED_BYTES: u64 = 32 << 20;
/// A partition with little traffic is saved by the clock: sooner if it has this much to replay.
const NOTABLE_BYTES: u64 = 1 << 20;
const NOTABLE_WAIT_MS: i64 = 20_000;
const MAX_WAIT_MS: i64 = 300_000;

pub struct Checkpointer {
    core: Rc<Core>,
    state: StateCell,
    keys: Rc<KeyIndex>,
    settler: Rc<Settler>,
    /// Of the state on disk, if there is one.
    saved_size: Cell<Option<usize>>,
    unsaved_bytes: Cell<u64>,
    unsaved_since_ms: Cell<Option<i64>>,
}

impl Checkpointer {
    pub fn new(
        core: &Rc<Core>,
        state: &StateCell,
        keys: &Rc<KeyIndex>,
        settler: &Rc<Settler>,
        saved_size: Option<usize>,
    ) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            state: state.clone(),
            keys: keys.clone(),
            settler: settler.clone(),
            saved_size: Cell::new(saved_size),
            unsaved_bytes: Cell::new(0),
            unsaved_since_ms: Cell::new(None),
        })
    }

    pub fn exists(&self) -> bool {
        self.saved_size.get().is_some()
    }

    pub fn note_applied(&self, frame: &FrameHeader) {
        let (size, time) = (frame.size_bytes() as u64, frame.append_time_ms);
        self.unsaved_bytes.update(|sum| sum + size);
        self.unsaved_since_ms.update(|since| since.or(Some(time)));
    }

    /// When the next one is due, if there is anything to save.
    pub fn due_ms(&self) -> Option<i64> {
        // A large state is written less often, so that it stays a small part of all writes.
        let state_bytes = self.saved_size.get().unwrap_or(0) as u64;
        let unsaved = self.unsaved_bytes.get();
        if self.core.agenda.wants_checkpoint() || unsaved >= MAX_UNSAVED_BYTES.max(state_bytes * 16)
        {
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

    pub async fn checkpoint(&self) -> Result<(), StorageError> {
        let core = &self.core;
        let _only_one = core.turns.checkpoint().await;
        let between_entries = core.turns.fold().await;
        let saving_keys = core.turns.save_keys().await;
        core.check_open()?;
        let done = self.state.done();
        assert_eq!(
            self.state.borrow().applied.index,
            done,
            "no entry is half applied"
        );
        let reader = Reader::new(core, &self.state);
        reader.review_segments();
        self.state.borrow_mut().lifetimes.shrink();
        let mut draft = core.log.draft(done);
        draft.reusable_from = reader.reusable_from();
        let state = blob::serialize(&self.state.borrow().to_stored(), Vec::new());
        let (mut runs, retired_runs) = self.keys.snapshot();
        let unsaved = self.settler.take_unsaved_keys(&saving_keys);
        let counts = self.state.borrow().lifetimes.keys.long_counts();
        core.agenda.note_checkpoint();
        self.unsaved_bytes.set(0);
        self.unsaved_since_ms.set(None);
        drop(between_entries);

        let save = async {
            let new_run = self.settler.save_keys(&saving_keys, unsaved).await?;
            runs.iter_mut().for_each(|runs| runs.extend(new_run));
            drop(saving_keys);
            let mut state = blob::serialize(&runs, state);
            if let Some(counts) = counts.filter(|_| runs.is_some()) {
                state = blob::serialize(&counts, state);
            }
            core.log.checkpoint(draft, &state).await?;
            self.saved_size.set(Some(state.len()));
            self.keys.remove(retired_runs).await
        };
        save.await.inspect_err(|_| core.agenda.request_checkpoint())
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
    let read = State::take_stored(saved).and_then(|(state, rest)| {
        let (runs, rest) = postcard::take_from_bytes::<Runs>(rest).ok()?;
        let is_sound = runs.iter().flatten().all(RunInfo::is_sound);
        is_sound.then_some((state, runs, rest))
    });
    read.ok_or_else(|| StorageError::damaged(dir, 0, "its checkpoint cannot be read"))
}

/// What a checkpoint holds of a serialised [`State`] that came without its key index.
pub fn without_key_index(state: Vec<u8>) -> Vec<u8> {
    blob::serialize(&Runs::None, state)
}
