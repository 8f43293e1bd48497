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
const LONG_BYTES: usize = 48;
/// An aborted transaction is *long* if more than this many others were aborted while it was open.
const MAX_PASSED: usize = if cfg!(test) { 1 } else { 256 };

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
    /// The first offset of each long one, by its producer and its last. So no search of `aborted` goes far.
    long: BTreeMap<(i64, Offset), Offset>,
    /// Changes whenever one is forgotten.
    pub forgotten: u64,
}

impl Aborted {
    fn key(&self) -> (i64, Offset) {
        (self.producer_id, self.last_offset)
    }

    /// `at` is its place in `all`.
    fn is_long(&self, all: &VecDeque<Self>, at: usize) -> bool {
        let earlier = at.checked_sub(MAX_PASSED + 1).map(|at| &all[at]);
        earlier.is_some_and(|it| it.last_offset >= self.first_offset)
    }
}

impl From<StoredTransactions<'_>> for Transactions {
    fn from(stored: StoredTransactions) -> Self {
        let (open, aborted) = (stored.open.into_owned(), stored.aborted.into_owned());
        let long = aborted.iter().enumerate();
        let long = long.filter(|&(at, it)| it.is_long(&aborted, at));
        Self {
            open_starts: open.values().copied().collect(),
            long: long.map(|(_, it)| (it.key(), it.first_offset)).collect(),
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
        self.aborted.capacity() * size_of::<Aborted>() + self.long.len() * LONG_BYTES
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
            if aborted.is_long(&self.aborted, self.aborted.len()) {
                self.long.insert(aborted.key(), start.offset);
            }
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
        let from = self.aborted.partition_point(|it| it.last_offset < offset);
        let mut near = self.aborted.range(from..).take(MAX_PASSED + 1);
        if let Some(next) = near.find(|it| it.producer_id == producer_id) {
            return next.first_offset <= offset;
        }
        let next = self.long.range((producer_id, offset)..).next();
        next.is_some_and(|(&(id, _), &first)| id == producer_id && first <= offset)
    }

    pub fn forget_below(&mut self, limit: Offset) {
        while let Some(oldest) = self.aborted.front().filter(|it| it.last_offset < limit) {
            self.long.remove(&oldest.key());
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
                self.long.remove(&it.key());
                self.forgotten += 1;
            }
            stays
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_knows_each_aborted_record_however_long_its_transaction_was_open() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut all, mut written, mut aborted) = (Transactions::default(), vec![], vec![]);
            for offset in (0..300).map(Offset) {
                let (producer, index) = (random.i64(0..6).min(random.i64(0..9)), LogIndex(0));
                if random.bool() {
                    all.write(producer, Position { index, offset });
                    written.push((producer, offset));
                    continue;
                }
                let (commit, start) = (random.bool(), all.start_of(producer));
                let own =
                    |it: &&(i64, Offset)| it.0 == producer && start.is_some_and(|s| s <= it.1);
                aborted.extend(written.iter().filter(|it| !commit && own(it)).copied());
                all.end(producer, commit, offset);
            }
            assert!((1..all.aborted.len()).contains(&all.long.len()));
            let restored = Transactions::from(all.to_stored());
            for &(producer, offset) in &written {
                let found = [&all, &restored].map(|it| it.is_aborted(producer, offset));
                assert_eq!(
                    found,
                    [aborted.contains(&(producer, offset)); 2],
                    "seed {seed}"
                );
            }
        }
    }
}
