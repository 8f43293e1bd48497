//! Rewrites segments without their ended records, and merges small ones.
//!
//! It knows nothing of keys or rules. An entry that is not settled is copied as it is, since
//! its markers have yet to run.

use std::io;
use std::ops::Range;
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
/// Wholly ended segments cost no copy, so many more go at once.
const MAX_DROPPED: usize = 8192;
const REVIEWED_AT_ONCE: usize = 64;

/// How much of a segment is still needed.
pub struct Load {
    pub summary: Summary,
    segment: Rc<Segment>,
    /// Ended, settled, and still stored.
    dead_records: u64,
    dead_bytes: u64,
    is_settled: bool,
}

impl Load {
    fn is_dead(&self) -> bool {
        self.is_settled && self.dead_records == self.summary.record_count
    }

    /// Assumes that its records are of one size.
    pub fn dead_bytes(&self) -> u64 {
        self.dead_bytes
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.summary.size_bytes - self.dead_bytes()
    }

    pub(super) fn wants_sweep(&self, config: &LogConfig, clock: &mut Clock) -> bool {
        let Some(since_ms) = self.summary.dirty_since_ms else {
            return false;
        };
        let enough = self.summary.record_count as f64 * config.min_cleanable_dirty_ratio;
        is_overdue(&self.summary, config, clock)
            || self.dead_records as f64 >= enough && clock.has_passed(since_ms, PATIENCE_MS)
    }
}

fn is_overdue(summary: &Summary, config: &LogConfig, clock: &mut Clock) -> bool {
    // One tick goes on noticing, and another on sealing.
    let wait_ms = config.max_compaction_lag_ms.saturating_sub(2 * TICK_MS);
    (summary.dirty_since_ms).is_some_and(|since_ms| clock.has_passed(since_ms, wait_ms))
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
        let dead_records = summary.record_count.saturating_sub(needed);
        let size = u128::from(summary.size_bytes) * u128::from(dead_records);
        Load {
            summary,
            segment: segment.clone(),
            dead_records,
            dead_bytes: (size / u128::from(summary.record_count.max(1))) as u64,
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
        let since_ms = self.schedule.ended_since_ms.take().unwrap_or(now_ms);
        // One count clears a whole row of segments, unless something in it has ended.
        for row in self.log.segments().chunks(REVIEWED_AT_ONCE) {
            let (start, end) = (
                row[0].summary().base_offset,
                row[row.len() - 1].summary().end_offset,
            );
            let has_ended = self.count_live(start..end) < (end - start) as u64;
            for segment in row {
                let is_due = match segment.summary().dirty_since_ms {
                    // The time of day was ahead when it was noted.
                    Some(noted_ms) => noted_ms > now_ms,
                    None => has_ended && self.load_of(segment).dead_records > 0,
                };
                if is_due {
                    segment.set_dirty_since(Some(since_ms.min(now_ms)));
                }
            }
        }
    }

    /// As [`Self::load_of`] just after a review, and cheap for a segment that it found clean.
    fn reviewed_load(&self, segment: &Rc<Segment>) -> Load {
        let summary = segment.summary();
        if summary.dirty_since_ms.is_some() {
            return self.load_of(segment);
        }
        Load {
            summary,
            segment: segment.clone(),
            dead_records: 0,
            dead_bytes: 0,
            is_settled: summary.last_index <= self.state.borrow().settled.index,
        }
    }

    /// The neighbouring segments to rewrite as one, if any are due. They must have been reviewed.
    pub(super) fn plan_sweep(&self, clock: &mut Clock) -> Vec<Load> {
        if self.snapshot.is_running() {
            return Vec::new();
        }
        let (config, all) = (self.config.borrow(), self.log.segments());
        let sealed = &all[..all.len() - usize::from(self.log.open_segment().is_some())];
        let limit = self.sweep_limit(sealed, &config, clock);
        let segments = &sealed[..sealed.partition_point(|it| it.summary().last_index <= limit)];
        let load = |n: usize| self.reviewed_load(&segments[n]);
        let loads = |run: Range<usize>| Vec::from_iter(run.map(load));

        let small_bytes = SMALL_BYTES.min(self.log.segment_bytes() / SMALL_RUN as u64);
        let room = (self.shared.store.free_bytes()).saturating_sub(self.shared.min_free_bytes / 2);
        let (mut oldest, mut small_run, mut small_from) = (None, None, 0);
        for n in 0..segments.len() {
            let this = load(n);
            if this.is_dead() {
                let dead = (n..segments.len()).map(load).take_while(Load::is_dead);
                return dead.take(MAX_DROPPED).collect();
            }
            if this.wants_sweep(&config, clock) {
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
        let due = Vec::from_iter(loads.iter().map(|load| load.wants_sweep(&config, clock)));
        let mut group = group.start - from..group.end - from;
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
        let replicated = self.group.as_ref().map(|group| group.replicated_through());
        let Some(replicated) = replicated.filter(|&index| index < self.done.get()) else {
            return self.done.get();
        };
        clock.has_passed(clock.now_ms, TICK_MS);
        let is_overdue = |segment: &Rc<Segment>| is_overdue(&segment.summary(), config, clock);
        match self.shared.is_disk_full() || sealed.iter().any(is_overdue) {
            true => self.done.get(),
            false => replicated,
        }
    }

    /// Each sweep ends with a checkpoint, which lists every segment.
    fn max_inputs(&self) -> usize {
        match self.log.has_many_segments() {
            true => 8 * MAX_INPUTS,
            false => MAX_INPUTS,
        }
    }

    fn fits_in_one(&self, run: &[Load]) -> bool {
        let limit = self.log.segment_bytes();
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
        let is_pressed = self.log.has_many_segments();
        let parts = if self.log.is_crowded() { 8 } else { 64 };
        let is_slight = |of_ms: i64| is_pressed && span_ms <= of_ms / parts;
        let suits_retention = |ms: i64| span_ms <= config.segment_ms.min(ms) || is_slight(ms);
        let lag_ms = config.min_compaction_lag_ms;
        (!config.delete || config.retention_ms.is_none_or(suits_retention))
            && (!self.is_compacted(config)
                || last.end_offset <= self.state.borrow().lifetimes.clean_below()
                || is_slight(lag_ms)
                || is_pressed && clock.has_passed(last.last_batch_ms, lag_ms))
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
