//! Rewrites segments without their ended records, and merges small ones.
//!
//! It knows nothing of keys or rules. An entry that is not settled is copied as it is, since
//! its markers have yet to run.

use std::io;
use std::rc::Rc;

use super::{Clock, TICK_MS};
use crate::model::{LogConfig, LogIndex};
use crate::partition::Partition;
use crate::partition::transactions::Position;
use crate::storage::{Context, Rewrite, Segment, StorageError, Summary};

/// A segment that is dying fast is given this long to finish, since dropping it costs no copy.
pub(super) const PATIENCE_MS: i64 = 5_000;
/// Clean segments are merged when this many small ones stand in a row.
const SMALL_RUN: usize = 8;
const SMALL_BYTES: u64 = 1 << 20;
const MAX_INPUTS: usize = 64;

/// How much of a segment is still needed.
pub struct Load {
    pub summary: Summary,
    segment: Rc<Segment>,
    /// Ended, settled, and still stored.
    dead_records: u64,
    is_settled: bool,
}

impl Load {
    fn is_dead(&self) -> bool {
        self.is_settled && self.dead_records == self.summary.record_count
    }

    /// Assumes that its records are of one size.
    pub fn dead_bytes(&self) -> u64 {
        let size = u128::from(self.summary.size_bytes) * u128::from(self.dead_records);
        (size / u128::from(self.summary.record_count.max(1))) as u64
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.summary.size_bytes - self.dead_bytes()
    }

    pub(super) fn wants_sweep(&self, config: &LogConfig, clock: &mut Clock) -> bool {
        let Some(since_ms) = self.summary.dirty_since_ms else {
            return false;
        };
        let enough = self.summary.record_count as f64 * config.min_cleanable_dirty_ratio;
        self.is_overdue(config, clock)
            || self.dead_records as f64 >= enough && clock.has_passed(since_ms, PATIENCE_MS)
    }

    fn is_overdue(&self, config: &LogConfig, clock: &mut Clock) -> bool {
        // One tick goes on noticing, and another on sealing.
        let wait_ms = config.max_compaction_lag_ms.saturating_sub(2 * TICK_MS);
        self.summary
            .dirty_since_ms
            .is_some_and(|since_ms| clock.has_passed(since_ms, wait_ms))
    }
}

impl Partition {
    pub(super) fn load_of(&self, segment: &Rc<Segment>) -> Load {
        let (summary, settled) = (segment.summary(), self.state.borrow().settled);
        let split = settled
            .offset
            .max(summary.base_offset)
            .min(summary.end_offset);
        let needed =
            self.count_live(summary.base_offset..split) + (summary.end_offset - split) as u64;
        Load {
            summary,
            segment: segment.clone(),
            dead_records: summary.record_count.saturating_sub(needed),
            is_settled: summary.last_index <= settled.index,
        }
    }

    pub(in crate::partition) fn segment_loads(&self) -> Vec<Load> {
        self.log
            .segments()
            .iter()
            .map(|segment| self.load_of(segment))
            .collect()
    }

    /// Starts the clock of each segment that has come to hold an ended record.
    pub(in crate::partition) fn review_segments(&self) {
        let now_ms = self.clock().now_ms;
        let since_ms = self.upkeep.ended_since_ms.take().unwrap_or(now_ms);
        for segment in self.log.segments().iter() {
            let is_due = match segment.summary().dirty_since_ms {
                // The time of day was ahead when it was noted.
                Some(noted_ms) => noted_ms > now_ms,
                None => self.load_of(segment).dead_records > 0,
            };
            if is_due {
                segment.set_dirty_since(Some(since_ms.min(now_ms)));
            }
        }
    }

    /// The neighbouring segments to rewrite as one, if any are due.
    pub(super) fn plan_sweep(&self, clock: &mut Clock) -> Vec<Load> {
        let config = self.config.borrow();
        let mut loads = self.segment_loads();
        loads.truncate(loads.len() - usize::from(self.log.open_segment().is_some()));
        if self.catching_up.is_running() {
            return Vec::new();
        }
        let limit = self.sweep_limit(&loads, &config, clock);
        loads.retain(|load| load.summary.last_index <= limit);
        if let Some(first) = loads.iter().position(Load::is_dead) {
            return loads.drain(first..).take_while(Load::is_dead).collect();
        }

        let due: Vec<bool> = loads
            .iter()
            .map(|load| load.wants_sweep(&config, clock))
            .collect();
        let small_bytes = SMALL_BYTES.min(self.log.segment_bytes() / SMALL_RUN as u64);
        let mut small_runs = loads.windows(SMALL_RUN).map(|run| {
            run.iter().all(|load| load.live_bytes() <= small_bytes) && self.may_merge(run, &config)
        });
        let overdue = (0..loads.len()).filter(|&n| due[n]);
        // What does not fit comes last, since the others make room for it.
        let room = (self.shared.store.free_bytes()).saturating_sub(self.shared.min_free_bytes / 2);
        let oldest = overdue.min_by_key(|&n| {
            (
                loads[n].live_bytes() > room,
                loads[n].summary.dirty_since_ms,
            )
        });
        let mut group = match oldest {
            Some(n) => n..n + 1,
            None => match small_runs.position(|is_small| is_small) {
                Some(n) => n..n + SMALL_RUN,
                None => return Vec::new(),
            },
        };
        loop {
            // A clean neighbour is worth copying only if it is not much larger than what is copied anyway.
            let copied: u64 = loads[group.clone()].iter().map(Load::live_bytes).sum();
            let is_worth = |n: usize| {
                let size = loads[n].live_bytes();
                (due[n] || size <= small_bytes.max(copied)) && copied + size <= room / 2
            };
            let before = group.start.checked_sub(1).filter(|&n| is_worth(n));
            let after = Some(group.end).filter(|&n| n < loads.len() && is_worth(n));
            let wider = [
                before.map(|n| n..group.end),
                after.map(|n| group.start..n + 1),
            ];
            let mut wider = wider.into_iter().flatten();
            match wider.find(|wider| self.may_merge(&loads[wider.clone()], &config)) {
                Some(wider) => group = wider,
                None => return loads.drain(group).collect(),
            }
        }
    }

    /// The last entry that may be swept. Followers are waited for, unless a deadline or the disk cannot wait.
    fn sweep_limit(&self, loads: &[Load], config: &LogConfig, clock: &mut Clock) -> LogIndex {
        let replicated = self.group.as_ref().map(|group| group.replicated_through());
        let Some(replicated) = replicated.filter(|&index| index < self.done.get()) else {
            return self.done.get();
        };
        clock.has_passed(clock.now_ms, TICK_MS);
        match self.shared.is_disk_full() || loads.iter().any(|load| load.is_overdue(config, clock))
        {
            true => self.done.get(),
            false => replicated,
        }
    }

    fn may_merge(&self, run: &[Load], config: &LogConfig) -> bool {
        let (first, last) = (run[0].summary, run[run.len() - 1].summary);
        let limit = self.log.segment_bytes();
        let expires = config.delete && config.retention_ms.is_some();
        let span_ms = last.last_append_ms.saturating_sub(first.first_append_ms);
        // Retention and the compaction lag go by a segment's newest record.
        run.len() <= MAX_INPUTS
            && run.iter().map(Load::live_bytes).sum::<u64>() <= limit
            && run.iter().map(|load| load.summary.size_bytes).sum::<u64>() <= limit * 8
            && !(expires && span_ms > config.segment_ms.min(config.retention_ms.unwrap_or(0)))
            && !(self.is_compacted(config)
                && last.end_offset > self.state.borrow().lifetimes.clean_below())
    }

    pub(in crate::partition) async fn sweep(&self, loads: Vec<Load>) -> Result<(), StorageError> {
        let (Some(first), Some(last)) = (loads.first(), loads.last()) else {
            return Ok(());
        };
        // Recovery takes a rewritten segment without any checkpoint for a sign of damage.
        if !self.checkpoints.exists() {
            self.checkpoint().await?;
        }
        let started_ms = self.clock().now_ms;
        let inputs: Vec<_> = loads.iter().map(|load| load.segment.clone()).collect();
        let mut rewrite = Rewrite::new(&self.log, &inputs);
        let copied = self
            .copy_needed(first.summary, last.summary, &mut rewrite)
            .await;
        let output = match copied {
            Ok(()) => rewrite.finish().await,
            Err(error) => {
                drop(rewrite);
                Err(error)
            }
        };
        self.checkpoints.request();
        let output = output?;
        if let Some(output) = output
            .as_ref()
            .filter(|output| self.load_of(output).dead_records > 0)
        {
            output.set_dirty_since(Some(started_ms));
        }
        self.checkpoint().await?;

        let before: u64 = loads.iter().map(|load| load.summary.size_bytes).sum();
        let after = output.map_or(0, |output| output.summary().size_bytes);
        self.shared.cleaner_written_bytes.add(after);
        self.shared
            .reclaimed_bytes
            .add(before.saturating_sub(after));
        tracing::debug!(partition = %self.name, segments = loads.len(), before, after, "swept");
        Ok(())
    }

    async fn copy_needed(
        &self,
        first: Summary,
        last: Summary,
        rewrite: &mut Rewrite<'_>,
    ) -> Result<(), StorageError> {
        let start = Position {
            index: first.id.first_index.previous(),
            offset: first.base_offset,
        };
        let end = Position {
            index: last.last_index,
            offset: last.end_offset,
        };
        let mut needed = self.needed(start..end);
        while let Some(frame) = needed.next().await? {
            self.check_room_to_sweep()?;
            rewrite.push(frame).await?;
        }
        Ok(())
    }

    /// A sweep may use half the reserve. The rest is for checkpoints, without which no space comes back.
    pub(in crate::partition) fn check_room_to_sweep(&self) -> Result<(), StorageError> {
        if self.shared.store.free_bytes() < self.shared.min_free_bytes / 2 {
            return Err(io::Error::from(io::ErrorKind::StorageFull)).on("sweep", self.log.dir());
        }
        Ok(())
    }
}
