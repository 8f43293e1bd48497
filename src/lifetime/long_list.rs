//! The records of a digest that has too many to hold: cut into chunks, of which only the counts stay in memory.
//!
//! A chunk's offsets are read from the key index when they are needed. A record that ends from
//! outside the list makes its chunk *stale*, and only that chunk is counted again.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use super::Liveness;
use super::slots::{Slot, Slots};
use crate::model::Offset;

/// The offsets of a chunk that must be read from the key index.
pub type Wanted = Range<Offset>;

struct Chunk {
    counted: ChunkCount,
    /// A chunk that lacks them has all its records in runs.
    slots: Option<Box<Slots>>,
}

/// What a checkpoint keeps of a chunk. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChunkCount {
    first: Offset,
    last: Offset,
    /// Never 0. Of a stale chunk, it is an upper bound.
    count: u32,
    is_stale: bool,
}

#[derive(Default)]
pub struct LongList {
    chunks: VecDeque<Chunk>,
    len: usize,
    /// The first offsets of the stale chunks, and of some that are stale no more.
    stale: Vec<Offset>,
    /// The chunk that was last looked for, and the rank of its first record.
    hint: (usize, usize),
    slot_bytes: usize,
}

impl Chunk {
    fn wanted(&self) -> Wanted {
        self.counted.first..self.counted.last + 1
    }

    #[inline]
    fn loaded(&self) -> Result<&[Slot], Wanted> {
        (self.slots.as_deref().map(Slots::get)).ok_or_else(|| self.wanted())
    }

    fn slot_bytes(&self) -> usize {
        let size = |slots: &Slots| size_of::<Slots>() + slots.heap_bytes();
        self.slots.as_deref().map_or(0, size)
    }
}

impl LongList {
    /// `None` unless the chunks are in order.
    pub(super) fn restore(counts: Vec<ChunkCount>) -> Option<Self> {
        let is_sound = |it: &ChunkCount| it.count > 0 && (Offset(0)..=it.last).contains(&it.first);
        if !counts.iter().all(is_sound) || !counts.is_sorted_by(|a, b| a.last < b.first) {
            return None;
        }
        let stale = counts.iter().filter(|it| it.is_stale).map(|it| it.first);
        let unread = |&counted| Chunk {
            counted,
            slots: None,
        };
        Some(Self {
            chunks: counts.iter().map(unread).collect(),
            len: counts.iter().map(|it| it.count as usize).sum(),
            stale: stale.collect(),
            ..Self::default()
        })
    }

    pub(super) fn counts(&self) -> Vec<ChunkCount> {
        self.chunks.iter().map(|chunk| chunk.counted).collect()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn last(&self) -> Option<Offset> {
        self.chunks.back().map(|chunk| chunk.counted.last)
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.slot_bytes + self.chunks.capacity() * size_of::<Chunk>() + 2 * size_of::<Self>()
    }

    /// Counts the next live records in the runs.
    pub fn count_stored(&mut self, live: &[Slot], chunk_len: usize) {
        for slot in live {
            self.extend(slot.offset(), chunk_len, false);
        }
    }

    #[inline]
    pub(super) fn push(&mut self, slot: Slot, chunk_len: usize) {
        let chunk = self.extend(slot.offset(), chunk_len, true);
        let before = chunk.slot_bytes();
        chunk.slots.get_or_insert_default().push(slot);
        let grown = chunk.slot_bytes() - before;
        self.slot_bytes += grown;
    }

    /// Counts one more record, in a chunk that has its offsets in memory or in one that has not.
    #[inline]
    fn extend(&mut self, offset: Offset, chunk_len: usize, in_memory: bool) -> &mut Chunk {
        let has_room = |last: &Chunk| {
            (last.counted.count as usize) < chunk_len && last.slots.is_some() == in_memory
        };
        if !self.chunks.back().is_some_and(has_room) {
            let counted = ChunkCount {
                first: offset,
                last: offset,
                count: 0,
                is_stale: false,
            };
            self.chunks.push_back(Chunk {
                counted,
                slots: None,
            });
        }
        self.len += 1;
        let last = self.chunks.len() - 1;
        let chunk = &mut self.chunks[last];
        (chunk.counted.last, chunk.counted.count) = (offset, chunk.counted.count + 1);
        chunk
    }

    /// Notes that records among these offsets may have ended.
    pub(super) fn mark_stale(&mut self, offsets: RangeInclusive<Offset>) {
        let from = self.position_of(*offsets.start());
        let chunks = self.chunks.range_mut(from..).map(|it| &mut it.counted);
        for chunk in chunks.take_while(|chunk| chunk.first <= *offsets.end()) {
            if !std::mem::replace(&mut chunk.is_stale, true) {
                self.stale.push(chunk.first);
            }
        }
    }

    /// The first chunk that reaches this offset or a later one.
    fn position_of(&self, offset: Offset) -> usize {
        self.chunks.partition_point(|it| it.counted.last < offset)
    }

    /// Drops the chunks below the log's start.
    #[inline]
    pub(super) fn follow_start(&mut self, log_start: Offset) {
        while let Some(front) = self.chunks.front_mut()
            && front.counted.first < log_start
        {
            if front.counted.last < log_start {
                self.set_count(0, 0);
            } else {
                front.counted.first = log_start;
                self.mark_stale(log_start..=log_start);
            }
        }
    }

    /// Makes the length exact. It stops after each chunk that it has had to look through.
    #[inline]
    pub(super) fn recount(&mut self, liveness: &Liveness) -> Result<(), Option<Wanted>> {
        while let Some(&first) = self.stale.last() {
            let at = self.position_of(first);
            let Some(chunk) = self.chunks.get_mut(at).filter(|it| it.counted.is_stale) else {
                self.stale.pop();
                continue;
            };
            let wanted = chunk.wanted();
            let count = match &mut chunk.slots {
                Some(slots) => {
                    slots.sift(liveness);
                    slots.get().len()
                }
                None if liveness.next_live(wanted.start) >= wanted.end => 0,
                None => return Err(Some(wanted)),
            };
            chunk.counted.is_stale = false;
            self.set_count(at, count);
            self.stale.pop();
            if !self.stale.is_empty() {
                return Err(None);
            }
        }
        Ok(())
    }

    /// Takes what the runs hold for a chunk that was wanted. Of many that are only being counted, it keeps none.
    pub(super) fn supply(&mut self, wanted: &Wanted, stored: &[Slot], liveness: &Liveness) {
        let at = self.position_of(wanted.start);
        let is_wanted = |it: &&mut Chunk| it.wanted() == *wanted && it.slots.is_none();
        let Some(chunk) = self.chunks.get_mut(at).filter(is_wanted) else {
            return;
        };
        let mut slots = Box::<Slots>::default();
        slots.merge(stored, liveness);
        let (count, was_stale) = (slots.get().len(), chunk.counted.is_stale);
        chunk.counted.is_stale = false;
        chunk.slots = (!was_stale || self.stale.len() <= 1).then_some(slots);
        self.slot_bytes += chunk.slot_bytes();
        self.set_count(at, count);
    }

    /// The record of this rank, and those after it in its chunk.
    #[inline]
    pub(super) fn starting_at(&mut self, rank: usize) -> Result<&[Slot], Wanted> {
        let Some((at, skipped)) = self.find(rank) else {
            return Ok(&[]);
        };
        Ok(&self.chunks[at].loaded()?[skipped..])
    }

    /// The first chunk that reaches this offset or a later one, and the offset after it.
    pub(super) fn chunk_from(&self, offset: Offset) -> Result<(&[Slot], Offset), Wanted> {
        match self.chunks.get(self.position_of(offset)) {
            Some(chunk) => Ok((chunk.loaded()?, chunk.counted.last + 1)),
            None => Ok((&[], Offset(i64::MAX))),
        }
    }

    /// The last chunk that starts below this offset, and where it starts.
    pub(super) fn chunk_before(&self, offset: Offset) -> Result<(Offset, &[Slot]), Wanted> {
        let after = self.chunks.partition_point(|it| it.counted.first < offset);
        match after.checked_sub(1).map(|at| &self.chunks[at]) {
            Some(chunk) => Ok((chunk.counted.first, chunk.loaded()?)),
            None => Ok((Offset(0), &[])),
        }
    }

    /// Takes out records that [`Self::starting_at`] has just given.
    #[inline]
    pub(super) fn remove(&mut self, rank: usize, count: usize) {
        if let Some((at, skipped)) = self.find(rank)
            && let Some(slots) = &mut self.chunks[at].slots
        {
            slots.remove(skipped, count);
            let left = slots.get().len();
            self.set_count(at, left);
        }
    }

    /// The chunk of this rank, and how many of its records come before.
    #[inline]
    fn find(&mut self, rank: usize) -> Option<(usize, usize)> {
        let (mut at, mut first_rank) = self.hint;
        while rank < first_rank {
            at -= 1;
            first_rank -= self.chunks[at].counted.count as usize;
        }
        loop {
            let count = self.chunks.get(at)?.counted.count as usize;
            if rank < first_rank + count {
                self.hint = (at, first_rank);
                return Some((at, rank - first_rank));
            }
            (at, first_rank) = (at + 1, first_rank + count);
        }
    }

    #[inline]
    fn set_count(&mut self, at: usize, count: usize) {
        let old = std::mem::replace(&mut self.chunks[at].counted.count, count as u32) as usize;
        self.len = self.len - old + count;
        if at < self.hint.0 {
            self.hint = (
                self.hint.0 - usize::from(count == 0),
                self.hint.1 - old + count,
            );
        }
        if count == 0 {
            let gone = self.chunks.remove(at);
            self.slot_bytes -= gone.map_or(0, |chunk| chunk.slot_bytes());
        }
    }

    /// Lets go of its offsets, which must all be in runs, and joins chunks that have become small.
    pub(super) fn forget_slots(&mut self, chunk_len: usize) {
        let mut joined: Vec<ChunkCount> = Vec::new();
        for next in self.chunks.iter().map(|chunk| chunk.counted) {
            match joined.last_mut() {
                Some(last) if last.count as usize + next.count as usize <= chunk_len => {
                    (last.last, last.count) = (next.last, last.count + next.count);
                    last.is_stale |= next.is_stale;
                }
                _ => joined.push(next),
            }
        }
        *self = Self::restore(joined).expect("chunks stay in order");
    }
}
