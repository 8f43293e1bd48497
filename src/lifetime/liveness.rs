//! The offsets of one partition that no fetch may return.
//!
//! An offset is ended if it is below the log start or in the ended set, and it never comes back.

use std::ops::Range;

use super::OffsetSet;
use crate::model::Offset;

/// Why a record ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Purge,
    Delete,
    KeyMarker,
    Duplicate,
    Count,
    Tombstone,
    Aborted,
    Compaction,
    Retention,
    DeleteRecords,
    Ttl,
    Forget,
}

/// Records ended, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EndedCounts([u64; 12]);

impl EndedCounts {
    const LABELS: [&str; 12] = [
        "purge",
        "delete",
        "key_marker",
        "duplicate",
        "count",
        "tombstone",
        "aborted",
        "compaction",
        "retention",
        "delete_records",
        "ttl",
        "forget",
    ];

    pub fn add(&mut self, other: &Self) {
        for (sum, count) in self.0.iter_mut().zip(other.0) {
            *sum += count;
        }
    }

    pub fn by_label(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Self::LABELS.into_iter().zip(self.0)
    }
}

/// What a fetch or a sweep does with a stored batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Skip,
    AsStored,
    Rewrite,
}

#[derive(Clone, Debug, Default)]
pub struct Liveness {
    log_start: Offset,
    /// Holds nothing below the log start.
    ended: OffsetSet,
    /// Since they were last taken.
    counts: EndedCounts,
}

impl Liveness {
    pub(super) fn new(log_start: Offset, ended: OffsetSet) -> Self {
        let counts = EndedCounts::default();
        Self {
            log_start,
            ended,
            counts,
        }
    }

    pub(super) fn ended(&self) -> &OffsetSet {
        &self.ended
    }

    pub fn log_start(&self) -> Offset {
        self.log_start
    }

    pub(super) fn is_sound_below(&self, end: Offset) -> bool {
        (Offset(0)..=end).contains(&self.log_start)
            && self.ended.is_sound_within(self.log_start..end)
    }

    /// Changes when a record ends, and when the counts are taken.
    pub fn version(&self) -> u64 {
        self.counts.0.iter().sum()
    }

    #[inline]
    pub fn is_live(&self, offset: Offset) -> bool {
        offset >= self.log_start && !self.ended.contains(offset)
    }

    /// The first offset from `from` on that has not ended. It may be past the end of the log.
    pub fn next_live(&self, from: Offset) -> Offset {
        self.ended.next_absent(from.max(self.log_start))
    }

    pub fn count_live(&self, range: Range<Offset>) -> u64 {
        let range = range.start.max(self.log_start)..range.end;
        (range.end - range.start).max(0) as u64 - self.ended.count(range)
    }

    /// The first stretch of `range` in which all are live.
    pub fn first_live_run(&self, range: Range<Offset>) -> Option<Range<Offset>> {
        let start = Some(self.next_live(range.start)).filter(|start| *start < range.end)?;
        let is_whole = |end: Offset| self.count_live(start..end) == (end - start) as u64;
        if is_whole(range.end) {
            return Some(start..range.end);
        }
        let (mut whole_to, mut broken_at) = (start + 1, range.end);
        while broken_at - whole_to > 1 {
            let middle = whole_to + (broken_at - whole_to) / 2;
            *(if is_whole(middle) {
                &mut whole_to
            } else {
                &mut broken_at
            }) = middle;
        }
        Some(start..whole_to)
    }

    /// The offset after the last live one below `limit`.
    pub fn end_of_live_below(&self, limit: Offset) -> Option<Offset> {
        let (mut some_from, mut none_from) = (self.next_live(Offset(0)), limit);
        if some_from >= limit {
            return None;
        }
        while none_from - some_from > 1 {
            let middle = some_from + (none_from - some_from) / 2;
            if self.next_live(middle) < limit {
                some_from = middle;
            } else {
                none_from = middle;
            }
        }
        Some(none_from)
    }

    /// Decides about a stored batch without decoding it.
    pub fn verdict(&self, offsets: Range<Offset>, stored_records: u32) -> Verdict {
        match self.count_live(offsets) {
            0 => Verdict::Skip,
            // A sweep may have removed records already, so compare with what is stored.
            live if live == u64::from(stored_records) => Verdict::AsStored,
            _ => Verdict::Rewrite,
        }
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.ended.size_bytes()
    }

    /// Returns whether it was live.
    #[inline]
    pub(super) fn end(&mut self, offset: Offset, cause: Cause) -> bool {
        let was_live = offset >= self.log_start && self.ended.insert(offset);
        self.counts.0[cause as usize] += u64::from(was_live);
        was_live
    }

    pub(super) fn end_range(&mut self, range: Range<Offset>, cause: Cause) {
        let range = range.start.max(self.log_start)..range.end;
        self.counts.0[cause as usize] += self.ended.insert_range(range);
    }

    pub(super) fn end_all(&mut self, offsets: &OffsetSet, cause: Cause) {
        self.counts.0[cause as usize] += self.ended.insert_all(offsets, self.log_start);
    }

    /// For offsets that never had a record, and so are counted under no cause.
    pub(super) fn leave_out(&mut self, offsets: &OffsetSet) {
        self.ended.insert_all(offsets, self.log_start);
    }

    pub(super) fn end_below(&mut self, limit: Offset, cause: Cause) {
        self.counts.0[cause as usize] += self.count_live(self.log_start..limit);
        self.log_start = self.log_start.max(limit);
        self.ended.remove_below(limit);
    }

    pub(super) fn take_counts(&mut self) -> EndedCounts {
        std::mem::take(&mut self.counts)
    }

    pub(super) fn shrink(&mut self) {
        self.ended.shrink();
    }
}
