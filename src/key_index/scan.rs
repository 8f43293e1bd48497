//! Reads one digest's records from all runs, in order and a few pages at a time.

use std::ops::Range;
use std::rc::Rc;

use futures_util::future::try_join_all;

use super::KeyIndex;
use super::run::Run;
use crate::lifetime::{Digest, KeyEntry, Slot};
use crate::model::Offset;
use crate::storage::{Log, StorageError};

/// Enough for a chunk whose records follow each other.
const FIRST_READ_PAGES: u64 = 4;
const MAX_READ_PAGES: u64 = 16;

pub struct Scan<'a> {
    log: &'a Log,
    wanted: Range<KeyEntry>,
    cursors: Vec<Cursor>,
}

struct Cursor {
    run: Rc<Run>,
    /// Those that have yet to be read.
    pages: Range<u64>,
    read_pages: u64,
    slots: Vec<Slot>,
    has_found: bool,
}

impl KeyIndex {
    pub async fn scan(
        &self,
        digest: Digest,
        offsets: Range<Offset>,
    ) -> Result<Scan<'_>, StorageError> {
        self.damage().map_or(Ok(()), Err)?;
        let [start, end] = [offsets.start, offsets.end].map(|it| (digest, Slot::new(it, false)));
        let mut runs = self.runs.borrow().clone();
        runs.retain(|run| run.may_hold(digest, &(start.1..end.1)));
        self.memory.disk_lookups.add(runs.len() as u64);
        let seek = async |run: Rc<Run>| {
            Ok::<_, StorageError>(Cursor {
                pages: run.seek(&self.log, start).await?..run.pages_of(digest).end,
                read_pages: FIRST_READ_PAGES,
                slots: Vec::new(),
                has_found: false,
                run,
            })
        };
        Ok(Scan {
            log: &self.log,
            wanted: start..end,
            cursors: try_join_all(runs.into_iter().map(seek)).await?,
        })
    }
}

impl Scan<'_> {
    /// The next records, ended ones too, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<Vec<Slot>>, StorageError> {
        let cursors = self.cursors.iter_mut();
        try_join_all(cursors.map(|cursor| cursor.refill(self.log, &self.wanted))).await?;
        self.cursors.retain(|cursor| !cursor.slots.is_empty());
        // Every record up to the lowest of these is at hand.
        let unfinished = self.cursors.iter().filter(|it| !it.pages.is_empty());
        let bound = unfinished.filter_map(|it| it.slots.last().copied()).min();
        let mut slots = Vec::new();
        for cursor in &mut self.cursors {
            let is_at_hand = |slot: &Slot| bound.is_none_or(|bound| *slot <= bound);
            slots.extend(
                cursor
                    .slots
                    .drain(..cursor.slots.partition_point(is_at_hand)),
            );
        }
        slots.sort();
        slots.dedup();
        Ok((!slots.is_empty()).then_some(slots))
    }
}

impl Cursor {
    async fn refill(&mut self, log: &Log, wanted: &Range<KeyEntry>) -> Result<(), StorageError> {
        let ((digest, start), mut next) = (wanted.start, Slot(u64::MAX));
        while self.slots.is_empty() && !self.pages.is_empty() {
            let pages = self.pages.start..self.pages.end.min(self.pages.start + self.read_pages);
            (self.pages.start, self.read_pages) = (pages.end, MAX_READ_PAGES);
            let take = |entry: KeyEntry| match entry {
                _ if entry >= wanted.end => {
                    self.pages.end = 0;
                    next = next.min(if entry.0 == digest { entry.1 } else { next });
                }
                _ if entry >= wanted.start => self.slots.push(entry.1),
                _ => {}
            };
            self.run.read_pages(log, pages, take).await?;
        }
        self.has_found |= !self.slots.is_empty();
        if !self.has_found {
            // The next chunk is likely to fall in the same gap.
            self.run.note_gap(digest, start..next);
        }
        Ok(())
    }
}
