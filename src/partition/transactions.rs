//! A partition's open transactions, and the aborted ones that a consumer may still meet.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{LogIndex, Offset};

/// An entry, by both its positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub index: LogIndex,
    pub offset: Offset,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Aborted {
    producer_id: i64,
    first_offset: Offset,
    /// Of its abort record.
    last_offset: Offset,
    /// No transaction that ended later began before this, which lets a search stop early.
    stable_offset: Offset,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Transactions {
    /// The first entry of each, by producer id.
    open: BTreeMap<i64, Position>,
    /// In the order of their abort records.
    aborted: VecDeque<Aborted>,
    /// Changes whenever one is forgotten.
    #[serde(skip)]
    pub forgotten: u64,
}

impl Transactions {
    pub fn first_open(&self) -> Option<Position> {
        self.open.values().min().copied()
    }

    pub fn start_of(&self, producer_id: i64) -> Option<Offset> {
        self.open.get(&producer_id).map(|start| start.offset)
    }

    pub fn write(&mut self, producer_id: i64, at: Position) {
        self.open.entry(producer_id).or_insert(at);
    }

    pub fn end(&mut self, producer_id: i64, commit: bool, control: Offset) {
        if let Some(start) = self.open.remove(&producer_id).filter(|_| !commit) {
            self.aborted.push_back(Aborted {
                producer_id,
                first_offset: start.offset,
                last_offset: control,
                stable_offset: self.first_open().map_or(control + 1, |open| open.offset),
            });
        }
    }

    /// The producer and first offset of each aborted transaction that reaches into `range`.
    pub fn aborted_in(&self, range: Range<Offset>) -> impl Iterator<Item = (i64, Offset)> {
        let from = self
            .aborted
            .partition_point(|a| a.last_offset < range.start);
        let mut is_over = false;
        self.aborted
            .range(from..)
            .take_while(move |a| !std::mem::replace(&mut is_over, a.stable_offset >= range.end))
            .filter(move |a| a.first_offset < range.end)
            .map(|a| (a.producer_id, a.first_offset))
    }

    /// The producer of each, and its offsets up to that of its abort record.
    pub fn all_aborted(&self) -> Vec<(i64, Range<Offset>)> {
        let all = self.aborted.iter();
        all.map(|a| (a.producer_id, a.first_offset..a.last_offset))
            .collect()
    }

    pub fn is_aborted(&self, producer_id: i64, offset: Offset) -> bool {
        let mut around = self.aborted_in(offset..offset + 1);
        around.any(|(id, _)| id == producer_id)
    }

    pub fn forget_below(&mut self, limit: Offset) {
        while self.aborted.front().is_some_and(|a| a.last_offset < limit) {
            self.aborted.pop_front();
            self.forgotten += 1;
        }
    }

    /// Forgets those whose abort record compaction has removed.
    pub fn forget_cleaned(&mut self, is_cleaned: impl Fn(Offset) -> bool) {
        let before = self.aborted.len();
        self.aborted.retain(|a| !is_cleaned(a.last_offset));
        self.forgotten += (before - self.aborted.len()) as u64;
    }
}
