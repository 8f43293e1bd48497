//! Gives the fold what it lacks of the key index.

use std::ops::Range;

use super::Settler;
use crate::lifetime::{Digest, Horizon, LongList, Need, OffsetSet};
use crate::model::Offset;
use crate::partition::entry;
use crate::runtime::Pacer;
use crate::storage::{Seek, StorageError};

impl Settler {
    pub(super) async fn meet(&self, need: Need, pacer: &mut Pacer) -> Result<(), StorageError> {
        self.core.check_open()?;
        match need {
            Need::List(digest) => self.load_list(digest, pacer).await?,
            Need::Chunk(digest, wanted) => {
                let (mut scan, mut stored) =
                    (self.keys.scan(digest, wanted.clone()).await?, Vec::new());
                while let Some(slots) = scan.next().await? {
                    stored.extend(
                        slots
                            .iter()
                            .filter(|slot| self.reader.is_live(slot.offset())),
                    );
                }
                let lifetimes = &mut self.state.borrow_mut().lifetimes;
                let (table, liveness) = lifetimes.table();
                table.load_chunk(digest, &wanted, &stored, liveness);
            }
            Need::Places => {
                let unplaced = self.state.borrow_mut().lifetimes.keys.take_unplaced();
                self.place(unplaced, pacer).await;
            }
            Need::Horizon(window, time_ms) => {
                let (offset, append_ms) = self.core.log.first_after_time(time_ms).await?;
                let times_ms = time_ms..append_ms.unwrap_or(time_ms).max(time_ms.saturating_add(1));
                let lifetimes = &mut self.state.borrow_mut().lifetimes;
                lifetimes.note_horizon(window, Horizon { offset, times_ms });
            }
            Need::Pause => self.keep_keys_within_budget(false).await?,
        }
        pacer.pace().await;
        Ok(())
    }

    /// Loads the short lists among these with one round of reads. The fold asks for the others.
    pub(super) async fn load_lists(&self, mut missing: Vec<Digest>) -> Result<(), StorageError> {
        self.state
            .borrow()
            .lifetimes
            .keys
            .retain_missing(&mut missing);
        if missing.is_empty() {
            return Ok(());
        }
        let stored = self.keys.look_up(&mut missing).await?;
        let lifetimes = &mut self.state.borrow_mut().lifetimes;
        let (table, liveness) = lifetimes.table();
        for (digest, slots) in stored {
            table.load(digest, &slots, liveness);
        }
        for digest in missing {
            table.load(digest, &[], liveness);
        }
        Ok(())
    }

    async fn load_list(&self, digest: Digest, pacer: &mut Pacer) -> Result<(), StorageError> {
        let offsets = self.reader.next_live(Offset(0))..self.state.borrow().applied.offset;
        let mut scan = self.keys.scan(digest, offsets).await?;
        let (mut short, mut long) = (Vec::new(), None::<LongList>);
        while let Some(slots) = scan.next().await? {
            {
                let lifetimes = &self.state.borrow().lifetimes;
                let (liveness, chunk_len) = (lifetimes.liveness(), lifetimes.keys.chunk_len());
                short.extend(slots.iter().filter(|slot| liveness.is_live(slot.offset())));
                if long.is_some() || short.len() > chunk_len {
                    long.get_or_insert_default().count_stored(&short, chunk_len);
                    short.clear();
                }
            }
            pacer.pace().await;
        }
        let lifetimes = &mut self.state.borrow_mut().lifetimes;
        let (table, liveness) = lifetimes.table();
        match long {
            Some(long) => table.load_long(digest, long),
            None => table.load(digest, &short, liveness),
        }
        Ok(())
    }

    /// Reads records that have ended, to tell their lists. Every list is told of one that cannot be read.
    async fn place(&self, unplaced: OffsetSet, pacer: &mut Pacer) {
        let mut from = Offset(0);
        while let Some(first) = unplaced.next_present(from) {
            let mut rest = first..first + 1;
            self.place_in_batch(&unplaced, &mut rest, pacer).await;
            from = rest.end;
            self.place_everywhere(&unplaced, rest);
            pacer.pace().await;
        }
    }

    /// Widens `rest` to the end of the batch that it starts in, and takes off what it has placed.
    async fn place_in_batch(
        &self,
        unplaced: &OffsetSet,
        rest: &mut Range<Offset>,
        pacer: &mut Pacer,
    ) -> Option<()> {
        let mut frames = self.core.log.read(Seek::Offset(rest.start), 0).await.ok()?;
        let frame = frames.find(|frame| frame.header.end_offset() > rest.start)?;
        rest.end = frame.header.end_offset();
        for piece in self
            .reader
            .nested_pieces(&entry::batch_of(&frame).ok()?)
            .ok()?
        {
            let mut next = unplaced.next_present(rest.start);
            for record in piece.ok()?.iter() {
                let record = record.ok()?;
                if record.offset < next.filter(|&next| next < rest.end)? {
                    continue;
                }
                self.place_everywhere(unplaced, rest.start..record.offset);
                if unplaced.contains(record.offset) {
                    self.state.borrow_mut().lifetimes.place(&record);
                }
                rest.start = record.offset + 1;
                next = unplaced.next_present(rest.start);
            }
            pacer.pace().await;
        }
        Some(())
    }

    fn place_everywhere(&self, unplaced: &OffsetSet, among: Range<Offset>) {
        if let Some(first) = unplaced
            .next_present(among.start)
            .filter(|it| among.contains(it))
        {
            let table = &mut self.state.borrow_mut().lifetimes.keys;
            table.place_everywhere(first..=among.end - 1);
        }
    }
}
