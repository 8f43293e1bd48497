//! A partition's background work: what is due, and when to look again.
//!
//! Only a leader decides that records end, and it appends each decision as a command. Every
//! replica seals, sweeps, merges and checkpoints its own files.

mod compaction;
mod dry_run;
mod expiry;
mod queue;
mod sweep;
mod ttl;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

pub use dry_run::DryRun;
pub use queue::JobQueues;

use super::checkpointer::Checkpointer;
use super::clock::Clock;
use super::core::Core;
use super::reader::Reader;
use super::sequencer::Sequencer;
use super::settler::Settler;
use super::{Unavailable, WriteError};
use crate::key_index::KeyIndex;
use crate::model::Offset;
use crate::storage::StorageError;

/// How often each partition is asked whether anything is due.
const TICK_MS: i64 = 500;
pub const TICK: Duration = Duration::from_millis(TICK_MS as u64);
const CROWDED_SEGMENT_MS: i64 = 60_000;
/// Files that were not used for this long, or up to twice that, are closed.
const REST: Duration = Duration::from_secs(30);
/// The longest that a freed segment's bytes wait to be written over.
const OLD_BYTES_STAY: Duration = Duration::from_secs(60);

/// Kinds of work. Each has its own queue, so that a long job holds up no deadline of another kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Job {
    /// Short jobs: sealing, retention and other expiry, checkpoints, closing files.
    Tend,
    Sweep,
    Compact,
    MergeKeys,
    Ttl,
}

impl Job {
    const ALL: [Self; 5] = [
        Self::Tend,
        Self::Sweep,
        Self::Compact,
        Self::MergeKeys,
        Self::Ttl,
    ];
}

/// One partition's.
pub struct Cleaner {
    core: Rc<Core>,
    reader: Reader,
    keys: Rc<KeyIndex>,
    sequencer: Rc<Sequencer>,
    settler: Rc<Settler>,
    checkpointer: Rc<Checkpointer>,
    schedule: Schedule,
}

/// A `Duration` is an uptime.
#[derive(Default)]
struct Schedule {
    rest_at: Cell<Option<Duration>>,
    /// When each search by append time may next be made.
    search_at: [Cell<Duration>; 2],
    /// Where the passes of the last compaction set out to reach.
    compaction_goal: Cell<Offset>,
    is_queued: [Cell<bool>; Job::ALL.len()],
    retry_at: [Cell<Duration>; Job::ALL.len()],
}

/// Why a job stopped.
enum JobError {
    Storage(StorageError),
    /// A command was not taken, which its partition has reported already.
    Refused,
}

impl From<StorageError> for JobError {
    fn from(error: StorageError) -> Self {
        Self::Storage(error)
    }
}

impl From<WriteError> for JobError {
    fn from(_: WriteError) -> Self {
        Self::Refused
    }
}

impl From<Unavailable> for JobError {
    fn from(_: Unavailable) -> Self {
        Self::Refused
    }
}

impl Cleaner {
    pub fn new(
        core: &Rc<Core>,
        reader: &Reader,
        keys: &Rc<KeyIndex>,
        sequencer: &Rc<Sequencer>,
        settler: &Rc<Settler>,
        checkpointer: &Rc<Checkpointer>,
    ) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            reader: reader.clone(),
            keys: keys.clone(),
            sequencer: sequencer.clone(),
            settler: settler.clone(),
            checkpointer: checkpointer.clone(),
            schedule: Schedule::default(),
        })
    }

    fn is_due(&self, job: Job, clock: &mut Clock) -> bool {
        match job {
            Job::Tend => {
                let checkpoint_due = self.checkpointer.due_ms();
                let rest_due = self.schedule.rest_at.get();
                self.should_seal(clock)
                    | self.is_expiry_due(clock)
                    | self.should_erase_old_bytes(clock)
                    | self.keys.damage().is_some()
                    | checkpoint_due.is_some_and(|due| clock.has_passed(due, 0))
                    | rest_due.is_some_and(|due| clock.has_reached(due))
            }
            Job::Sweep => !self.plan_sweep(clock).is_empty(),
            Job::Compact => self.plan_compaction(clock).is_some(),
            Job::MergeKeys => self.keys.wants_merge(self.live_key_entries()),
            Job::Ttl => self.is_ttl_due(clock),
        }
    }

    async fn run(&self, job: Job) -> Result<(), JobError> {
        self.core.check_open()?;
        self.reader.review_segments();
        let clock = &mut self.core.clock();
        match job {
            Job::Tend => self.tend(clock).await,
            Job::Sweep => Ok(self.sweep(self.plan_sweep(clock)).await?),
            Job::Compact => match self.plan_compaction(clock) {
                Some(dirty) => self.compact(dirty).await,
                None => Ok(()),
            },
            Job::MergeKeys => Ok(self.merge_keys().await?),
            Job::Ttl => self.expire_by_ttl().await,
        }
    }

    async fn tend(&self, clock: &mut Clock) -> Result<(), JobError> {
        if self.should_seal(clock) {
            self.core.log.seal().await;
        }
        if self.should_erase_old_bytes(clock) {
            self.core.log.erase_old_bytes().await?;
        }
        if self.keys.damage().is_some() {
            self.settler.repair_key_index().await?;
        }
        if self
            .schedule
            .rest_at
            .get()
            .is_some_and(|due| clock.has_reached(due))
        {
            self.core.log.rest().await;
            let holds_files = self.keys.rest() | self.core.log.holds_files();
            self.schedule
                .rest_at
                .set(holds_files.then_some(clock.uptime + REST));
        }
        // One failing must not keep the other from its turn.
        let expired = self.expire(clock).await;
        if self
            .checkpointer
            .due_ms()
            .is_some_and(|due| clock.has_passed(due, 0))
        {
            self.checkpointer.checkpoint().await?;
        }
        expired
    }

    fn should_erase_old_bytes(&self, clock: &mut Clock) -> bool {
        (self.core.log.old_bytes()).any(|old| {
            self.reader.must_erase_old(old) || clock.has_reached(old.since + OLD_BYTES_STAY)
        })
    }

    fn should_seal(&self, clock: &mut Clock) -> bool {
        let Some(open) = self
            .core
            .log
            .open_segment()
            .filter(|open| open.summary().record_count > 0)
        else {
            return false;
        };
        let config = self.core.config();
        // Many partitions could otherwise close segments faster than the sweep merges them.
        let segment_ms = match self.core.log.is_crowded() {
            true => config.segment_ms.max(CROWDED_SEGMENT_MS),
            false => config.segment_ms,
        };
        let age_limit_ms = match self.is_compacted(&config) {
            true => segment_ms.min(config.max_compaction_lag_ms),
            false => segment_ms,
        };
        clock.has_passed(open.summary().first_append_ms, age_limit_ms)
            || self.wants_sweep(&self.reader.load_of(&open), &config, clock)
    }

    fn live_key_entries(&self) -> u64 {
        let state = self.reader.state();
        let live = self.reader.count_live(Offset(0)..state.applied.offset);
        live * state.lifetimes.entries_per_record().max(1)
    }

    async fn merge_keys(&self) -> Result<(), StorageError> {
        let keep_live = |entries: &mut Vec<crate::lifetime::KeyEntry>| {
            let state = self.reader.state();
            entries.retain(|(_, slot)| state.lifetimes.liveness().is_live(slot.offset()));
        };
        self.keys.merge(self.live_key_entries(), keep_live).await?;
        tracing::debug!(partition = %self.core.name, "merged keys");
        self.core.agenda.request_checkpoint();
        Ok(())
    }
}
