//! Weighs segments against the ended set.

use std::rc::Rc;

use super::Reader;
use crate::model::LogIndex;
use crate::model::Offset;
use crate::storage::{OldBytes, Segment, Summary};

const REVIEWED_AT_ONCE: usize = 64;

/// How much of a segment is still needed.
pub struct Load {
    pub summary: Summary,
    pub segment: Rc<Segment>,
    /// Ended, settled, and still stored.
    pub dead_records: u64,
    /// Assumes that its records are of one size.
    pub dead_bytes: u64,
    is_settled: bool,
}

impl Load {
    pub fn is_dead(&self) -> bool {
        self.is_settled && self.dead_records == self.summary.record_count
    }

    pub fn live_bytes(&self) -> u64 {
        self.summary.size_bytes - self.dead_bytes
    }
}

impl Reader {
    pub fn load_of(&self, segment: &Rc<Segment>) -> Load {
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

    pub fn segment_loads(&self) -> Vec<Load> {
        self.core
            .log
            .segments()
            .iter()
            .map(|segment| self.load_of(segment))
            .collect()
    }

    /// Starts the clock of each segment that has come to hold an ended record.
    pub fn review_segments(&self) {
        let now_ms = self.core.clock().now_ms;
        let since_ms = self.core.agenda.take_first_ending().unwrap_or(now_ms);
        // One count clears a whole row of segments, unless something in it has ended.
        for row in self.core.log.segments().chunks(REVIEWED_AT_ONCE) {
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

    /// Whether a reviewed segment holds a record that an erasure is about.
    pub fn must_erase(&self, summary: &Summary) -> bool {
        let erasure = self.state().lifetimes.erasure;
        erasure
            .zip(summary.dirty_since_ms)
            .is_some_and(|(erasure, since_ms)| {
                summary.base_offset < erasure.below && since_ms <= erasure.learnt_ms
            })
    }

    /// The bytes of freed segments may stay for a while, if they are from this offset on.
    pub fn reusable_from(&self) -> Option<Offset> {
        let has_deadline = self.core.config().max_compaction_lag_ms < i64::MAX;
        let erased_below = self.state().lifetimes.erasure.map(|it| it.below);
        (!has_deadline && !self.core.shared.is_disk_full())
            .then(|| erased_below.unwrap_or(Offset(0)))
    }

    /// Whether what is left of a freed segment must go at once.
    pub fn must_erase_old(&self, old: OldBytes) -> bool {
        self.reusable_from().is_none_or(|from| old.from < from)
    }

    /// Whether this replica has applied the entry, and no file holds what an erasure up to it was about.
    pub fn has_erased_through(&self, index: LogIndex) -> bool {
        if self.done() < index {
            return false;
        }
        self.state().lifetimes.erasure.is_none() || {
            self.review_segments();
            let is_due = |segment: &Rc<Segment>| self.must_erase(&segment.summary());
            !self.core.log.segments().iter().any(is_due)
                && !self.core.log.has_retired_files()
                && !self.core.log.old_bytes().any(|it| self.must_erase_old(it))
                && !self.core.agenda.are_sweeps_held()
        }
    }

    /// As [`Self::load_of`] just after a review, and cheap for a segment that it found clean.
    pub fn reviewed_load(&self, segment: &Rc<Segment>) -> Load {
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
}
