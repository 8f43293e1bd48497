//! A partition's open transactions, and the aborted ones that a consumer may still meet.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::model::{LogIndex, Offset};

/// An entry, by both its positions. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub index: LogIndex,
    pub offset: Offset,
}

/// This is a stored format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Aborted {
    producer_id: i64,
    first_offset: Offset,
    /// Of its abort record.
    last_offset: Offset,
    /// No transaction that ended later began before this, which lets a search stop early.
    stable_offset: Offset,
}

/// An entry of a map whose nodes are half full.
const BY_PRODUCER_BYTES: usize = 48;

#[derive(Serialize, Deserialize)]
pub struct StoredTransactions<'a> {
    open: Cow<'a, BTreeMap<i64, Position>>,
    aborted: Cow<'a, VecDeque<Aborted>>,
}

#[derive(Default)]
pub struct Transactions {
    /// The first entry of each, by producer id.
    open: BTreeMap<i64, Position>,
    /// In the order of their abort records.
    aborted: VecDeque<Aborted>,
    open_starts: BTreeSet<Position>,
    /// The first offset of each aborted one, by its producer and its last. Behind a transaction that
    /// stayed open for long, no search of `aborted` stops early.
    by_producer: BTreeMap<(i64, Offset), Offset>,
    /// Changes whenever one is forgotten.
    pub forgotten: u64,
}

impl Aborted {
    fn key(&self) -> (i64, Offset) {
        (self.producer_id, self.last_offset)
    }
}

impl From<StoredTransactions<'_>> for Transactions {
    fn from(stored: StoredTransactions) -> Self {
        let (open, aborted) = (stored.open.into_owned(), stored.aborted.into_owned());
        Self {
            open_starts: open.values().copied().collect(),
            by_producer: aborted
                .iter()
                .map(|it| (it.key(), it.first_offset))
                .collect(),
            open,
            aborted,
            forgotten: 0,
        }
    }
}

impl Transactions {
    pub fn to_stored(&self) -> StoredTransactions<'_> {
        StoredTransactions {
            open: Cow::Borrowed(&self.open),
            aborted: Cow::Borrowed(&self.aborted),
        }
    }

    pub fn first_open(&self) -> Option<Position> {
        self.open_starts.first().copied()
    }

    /// The producer of the transaction that holds the others back.
    pub fn oldest_producer(&self) -> Option<i64> {
        let oldest = self.open.iter().min_by_key(|(_, start)| **start);
        oldest.map(|(&id, _)| id)
    }

    pub fn start_of(&self, producer_id: i64) -> Option<Offset> {
        self.open.get(&producer_id).map(|start| start.offset)
    }

    pub fn has_aborted(&self) -> bool {
        !self.aborted.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.aborted.capacity() * size_of::<Aborted>() + self.aborted.len() * BY_PRODUCER_BYTES
    }

    pub fn write(&mut self, producer_id: i64, at: Position) {
        let start = self.open.entry(producer_id).or_insert(at);
        self.open_starts.insert(*start);
    }

    pub fn end(&mut self, producer_id: i64, commit: bool, control: Offset) {
        let Some(start) = self.open.remove(&producer_id) else {
            return;
        };
        self.open_starts.remove(&start);
        if !commit {
            let aborted = Aborted {
                producer_id,
                first_offset: start.offset,
                last_offset: control,
                stable_offset: self.first_open().map_or(control + 1, |open| open.offset),
            };
            self.by_producer.insert(aborted.key(), start.offset);
            self.aborted.push_back(aborted);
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
        let next = self.by_producer.range((producer_id, offset)..).next();
        next.is_some_and(|(&(id, _), &first)| id == producer_id && first <= offset)
    }

    pub fn forget_below(&mut self, limit: Offset) {
        while let Some(oldest) = self.aborted.front().filter(|it| it.last_offset < limit) {
            self.by_producer.remove(&oldest.key());
            self.aborted.pop_front();
            self.forgotten += 1;
        }
        if self.aborted.len() < self.aborted.capacity() / 4 {
            self.aborted.shrink_to(self.aborted.len() * 2);
        }
    }

    /// Forgets those whose abort record compaction has removed.
    pub fn forget_cleaned(&mut self, is_cleaned: impl Fn(Offset) -> bool) {
        self.aborted.retain(|it| {
            let stays = !is_cleaned(it.last_offset);
            if !stays {
                self.by_producer.remove(&it.key());
                self.forgotten += 1;
            }
            stays
        });
    }
}
