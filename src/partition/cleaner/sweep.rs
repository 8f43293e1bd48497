//! Rewrites segments without their ended records, and merges small ones.
//!
//! It knows nothing of keys or rules. An entry that is not settled is copied as it is, since
//! its markers have yet to run.

use std::ops::Range;
use std::rc::Rc;

use super::{Cleaner, TICK_MS};
use crate::model::{LogConfig, LogIndex};
use crate::partition::clock::Clock;
use crate::partition::reader::Load;
use crate::partition::state::Position;
use crate::storage::{Rewrite, Segment, StorageError, Summary};

/// A segment that is dying fast is given this long to finish, since dropping it costs no copy.
pub(super) const PATIENCE_MS: i64 = 5_000;
/// Clean segments are merged when this many small ones stand in a row.
const SMALL_RUN: usize = 8;
const SMALL_BYTES: u64 = 1 << 20;
const MAX_INPUTS: usize = 64;
/// Wholly ended segments cost no copy, so many more go at once.
const MAX_DROPPED: usize = 8192;

impl Cleaner {
    pub(super) fn wants_sweep(&self, load: &Load, config: &LogConfig, clock: &mut Clock) -> bool {
        let Some(since_ms) = load.summary.dirty_since_ms else {
            return false;
        };
        let enough = load.summary.record_count as f64 * config.min_cleanable_dirty_ratio;
        self.is_overdue(&load.summary, config, clock)
            || load.dead_records as f64 >= enough && clock.has_passed(since_ms, PATIENCE_MS)
    }

    fn is_overdue(&self, summary: &Summary, config: &LogConfig, clock: &mut Clock) -> bool {
        // One tick goes on noticing, and another on sealing.
        let wait_ms = config.max_compaction_lag_ms.saturating_sub(2 * TICK_MS);
        (summary.dirty_since_ms).is_some_and(|since_ms| clock.has_passed(since_ms, wait_ms))
            || self.reader.must_erase(summary)
    }

    /// The neighbouring segments to rewrite as one, if any are due. They must have been reviewed.
    pub(super) fn plan_sweep(&self, clock: &mut Clock) -> Vec<Load> {
        if self.core.agenda.are_sweeps_held() {
            return Vec::new();
        }
        let (config, all) = (self.core.config(), self.core.log.segments());
        let sealed = &all[..all.len() - usize::from(self.core.log.open_segment().is_some())];
        let limit = self.sweep_limit(sealed, &config, clock);
        let segments = &sealed[..sealed.partition_point(|it| it.summary().last_index <= limit)];
        let load = |n: usize| self.reader.reviewed_load(&segments[n]);
        let loads = |run: Range<usize>| Vec::from_iter(run.map(load));

        let small_bytes = SMALL_BYTES.min(self.core.log.segment_bytes() / SMALL_RUN as u64);
        let room = (self.core.shared.store.free_bytes())
            .saturating_sub(self.core.shared.min_free_bytes / 2);
        let (mut oldest, mut small_run, mut small_from) = (None, None, 0);
        for n in 0..segments.len() {
            let this = load(n);
            if this.is_dead() {
                let dead = (n..segments.len()).map(load).take_while(Load::is_dead);
                return dead.take(MAX_DROPPED).collect();
            }
            if self.wants_sweep(&this, &config, clock) {
                // What does not fit comes last, since the others make room for it.
                let rank = (this.live_bytes() > room, this.summary.dirty_since_ms, n);
                oldest = Some(oldest.map_or(rank, |other| rank.min(other)));
            }
            if this.live_bytes() > small_bytes {
                small_from = n + 1;
            } else if small_run.is_none() && n + 1 >= small_from + SMALL_RUN {
                let run = n + 1 - SMALL_RUN..n + 1;
                let first = segments[run.start].summary();
                small_run = Some(run).filter(|run| {
                    self.may_span(&first, &this.summary, &config, clock)
                        && self.fits_in_one(&loads(run.clone()))
                });
            }
        }
        let Some(group) = oldest.map(|(_, _, n)| n..n + 1).or(small_run) else {
            return Vec::new();
        };

        let from = group.start.saturating_sub(self.max_inputs());
        let mut loads = loads(from..segments.len().min(group.end + self.max_inputs()));
        let due = Vec::from_iter(
            loads
                .iter()
                .map(|load| self.wants_sweep(load, &config, clock)),
        );
        let mut group = group.start - from..group.end - from;
        let is_erasing = self.reader.must_erase(&loads[group.start].summary);
        loop {
            // A clean neighbour is worth copying only if it is not much larger than what is copied
            // anyway, and nobody waits.
            let copied: u64 = loads[group.clone()].iter().map(Load::live_bytes).sum();
            let is_worth = |n: usize| {
                let size = loads[n].live_bytes();
                (due[n] || size <= small_bytes.max(copied) && !is_erasing)
                    && copied + size <= room / 2
            };
            let before = group.start.checked_sub(1).filter(|&n| is_worth(n));
            let after = Some(group.end).filter(|&n| n < loads.len() && is_worth(n));
            let wider = [
                before.map(|n| n..group.end),
                after.map(|n| group.start..n + 1),
            ];
            let may_merge = |run: &Range<usize>| {
                let (first, last) = (&loads[run.start].summary, &loads[run.end - 1].summary);
                self.may_span(first, last, &config, clock) && self.fits_in_one(&loads[run.clone()])
            };
            match wider.into_iter().flatten().find(may_merge) {
                Some(wider) => group = wider,
                None => return loads.drain(group).collect(),
            }
        }
    }

    /// The last entry that may be swept. Followers are waited for, unless a deadline or the disk cannot wait.
    fn sweep_limit(
        &self,
        sealed: &[Rc<Segment>],
        config: &LogConfig,
        clock: &mut Clock,
    ) -> LogIndex {
        let replicated = self.core.commit.replicated_through();
        if replicated >= self.reader.done() {
            return self.reader.done();
        }
        clock.has_passed(clock.now_ms, TICK_MS);
        let is_overdue = |segment: &Rc<Segment>| self.is_overdue(&segment.summary(), config, clock);
        match self.core.shared.is_disk_full() || sealed.iter().any(is_overdue) {
            true => self.reader.done(),
            false => replicated,
        }
    }

    /// Each sweep ends with a checkpoint, which lists every segment.
    fn max_inputs(&self) -> usize {
        match self.core.log.has_many_segments() {
            true => 8 * MAX_INPUTS,
            false => MAX_INPUTS,
        }
    }

    fn fits_in_one(&self, run: &[Load]) -> bool {
        let limit = self.core.log.segment_bytes();
        run.len() <= self.max_inputs()
            && run.iter().map(Load::live_bytes).sum::<u64>() <= limit
            && run.iter().map(|load| load.summary.size_bytes).sum::<u64>() <= limit * 8
    }

    /// Retention and the compaction lag go by a segment's newest record, so a merge delays both for
    /// the older ones. A log with too many segments accepts a small part of each as that delay.
    fn may_span(
        &self,
        first: &Summary,
        last: &Summary,
        config: &LogConfig,
        clock: &mut Clock,
    ) -> bool {
        let span_ms = last.last_append_ms.saturating_sub(first.first_append_ms);
        let is_pressed = self.core.log.has_many_segments();
        let parts = if self.core.log.is_crowded() { 8 } else { 64 };
        let is_slight = |of_ms: i64| is_pressed && span_ms <= of_ms / parts;
        let suits_retention = |ms: i64| span_ms <= config.segment_ms.min(ms) || is_slight(ms);
        let lag_ms = config.min_compaction_lag_ms;
        (!config.delete || config.retention_ms.is_none_or(suits_retention))
            && (!self.is_compacted(config)
                || last.end_offset <= self.reader.state().lifetimes.clean_below()
                || is_slight(lag_ms)
                || is_pressed && clock.has_passed(last.last_batch_ms, lag_ms))
    }

    pub async fn sweep(&self, loads: Vec<Load>) -> Result<(), StorageError> {
        let (Some(first), Some(last)) = (loads.first(), loads.last()) else {
            return Ok(());
        };
        // Recovery takes a rewritten segment without any checkpoint for a sign of damage.
        if !self.checkpointer.exists() {
            self.checkpointer.checkpoint().await?;
        }
        let started_ms = self.core.clock().now_ms;
        let inputs: Vec<_> = loads.iter().map(|load| load.segment.clone()).collect();
        let mut rewrite = Rewrite::new(&self.core.log, &inputs);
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
        self.core.agenda.request_checkpoint();
        let output = output?;
        if let Some(output) = output
            .as_ref()
            .filter(|output| self.reader.load_of(output).dead_records > 0)
        {
            output.set_dirty_since(Some(started_ms));
        }
        self.checkpointer.checkpoint().await?;

        let before: u64 = loads.iter().map(|load| load.summary.size_bytes).sum();
        let after = output.map_or(0, |output| output.summary().size_bytes);
        self.core.shared.cleaner_written_bytes.add(after);
        self.core
            .shared
            .reclaimed_bytes
            .add(before.saturating_sub(after));
        tracing::debug!(partition = %self.core.name, segments = loads.len(), before, after, "swept");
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
        let mut needed = self.reader.needed(start..end);
        while let Some(frame) = needed.next().await? {
            self.core.check_room_to_sweep()?;
            rewrite.push(frame).await?;
        }
        Ok(())
    }
}
