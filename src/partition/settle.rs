//! Settles a batch's records, and gives the fold what it needs of the key index and the log.
//!
//! A batch is read a piece at a time, and its records are settled a few hundred at a time. The
//! caller of everything here has the turn to fold.

use std::ops::Range;

use super::{Partition, entry};
use crate::key_index::NOT_YET_MADE;
use crate::lifetime::{Digest, Keyed, LongList, Marker, Need, OffsetSet, Settling};
use crate::model::Offset;
use crate::record::{Batch, BatchError, Records};
use crate::runtime::Pacer;
use crate::storage::{FrameHeader, Seek, StorageError};

/// Tests settle far fewer at once, to stop at every place where it can be done.
const RECORDS_AT_ONCE: usize = if cfg!(test) { 5 } else { 1024 };
/// What a record takes while it is settled: itself, its digests, and what is looked up for them.
const BYTES_PER_RECORD: usize = 256;
/// An index that is being built lets others be built after this much of its log.
const BUILD_TURN_BYTES: usize = 32 << 20;

/// What is done with the records of a batch.
#[derive(Clone, Copy)]
enum Task<'a> {
    /// They are committed and new, and have these markers.
    Settle(&'a [Marker]),
    /// The live ones below this offset enter a new index.
    Rebuild(Offset),
    ListAborted,
}

impl Partition {
    pub(super) async fn settle_batch(
        &self,
        frame: &FrameHeader,
        batch: &Batch,
        markers: &[Marker],
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let mut task = Task::Settle(markers);
        if !self.state.borrow().is_committed_data(&batch.header) {
            if !self.state.borrow_mut().settle_other(frame, &batch.header) {
                return Ok(());
            }
            task = Task::ListAborted;
        } else if markers.iter().any(Marker::is_about_key)
            && self.state.borrow_mut().lifetimes.enable_key_markers()
        {
            Box::pin(self.rebuild_key_index()).await?;
        }
        let shown = if self.state.borrow().lifetimes.is_indexed() {
            let count = RECORDS_AT_ONCE.min(frame.record_count as usize);
            let pieces = self.pieces(batch, count * BYTES_PER_RECORD).await?;
            self.fold_pieces(frame.base_offset, pieces, task, pacer)
                .await?
        } else {
            self.settle_carriers(frame.base_offset, markers, pacer)
                .await?
        };
        if let Task::Settle(_) = task {
            self.state.borrow_mut().finish_batch(frame, shown);
        }
        Ok(())
    }

    /// Without a key index, only the records with markers have anything to do.
    async fn settle_carriers(
        &self,
        base: Offset,
        mut markers: &[Marker],
        pacer: &mut Pacer,
    ) -> Result<Option<Offset>, StorageError> {
        let mut shown = None;
        while !markers.is_empty() {
            let carriers = markers.chunk_by(|a, b| a.record == b.record);
            let (mut records, mut count) = (Vec::new(), 0);
            for own in carriers.take(RECORDS_AT_ONCE) {
                records.push(Keyed::unindexed(base + i64::from(own[0].record)));
                count += own.len();
            }
            let run = Settling::new(base, &records, &markers[..count], false);
            shown = shown.max(self.fold(run, pacer).await?);
            markers = &markers[count..];
            pacer.pace().await;
        }
        Ok(shown)
    }

    /// Gives the offset after the last record that outlived its arrival.
    async fn fold_pieces(
        &self,
        base: Offset,
        pieces: impl Iterator<Item = Result<Records, BatchError>>,
        task: Task<'_>,
        pacer: &mut Pacer,
    ) -> Result<Option<Offset>, StorageError> {
        let (mut shown, mut keyed) = (None, Vec::new());
        for piece in pieces {
            let piece = piece.map_err(|error| self.unreadable(error))?;
            let mut records = piece.iter().peekable();
            if records.peek().is_none() {
                pacer.pace().await;
            }
            while records.peek().is_some() {
                keyed.clear();
                let with_aborted = {
                    let state = self.state.borrow();
                    for record in records.by_ref().take(RECORDS_AT_ONCE) {
                        let record = record.map_err(|error| self.unreadable(error))?;
                        keyed.push(state.lifetimes.classify(&record));
                    }
                    state.may_list_aborted()
                };
                match task {
                    Task::Settle(markers) => {
                        let run = Settling::new(base, &keyed, markers, with_aborted);
                        shown = shown.max(self.fold(run, pacer).await?);
                    }
                    Task::Rebuild(end) => {
                        keyed.retain(|it| it.offset < end && self.is_live(it.offset));
                        self.fold(Settling::rebuilding(&keyed, with_aborted), pacer)
                            .await?;
                    }
                    Task::ListAborted => {
                        keyed.retain(|it| self.is_live(it.offset));
                        let lifetimes = &mut self.state.borrow_mut().lifetimes;
                        keyed.iter().for_each(|it| lifetimes.enter_aborted(it));
                    }
                }
                self.keep_keys_within_budget(true).await?;
                pacer.pace().await;
            }
        }
        Ok(shown)
    }

    async fn fold(
        &self,
        mut run: Settling<'_>,
        pacer: &mut Pacer,
    ) -> Result<Option<Offset>, StorageError> {
        let mut may_repair = !run.is_rebuild();
        let mut met = self.load_lists(run.digests()).await;
        loop {
            match (met, run.entered_below()) {
                (Err(error), Some(end)) if error.is_damage() && std::mem::take(&mut may_repair) => {
                    self.note_key_damage(error);
                    Box::pin(self.rebuild_key_index_below(end)).await?;
                }
                (met, _) => met?,
            }
            let Err(need) = self.state.borrow_mut().lifetimes.settle(&mut run) else {
                return Ok(run.shown);
            };
            if need != Need::Pause {
                run.note_need();
            }
            met = Box::pin(self.meet(need, pacer)).await;
        }
    }

    async fn meet(&self, need: Need, pacer: &mut Pacer) -> Result<(), StorageError> {
        self.check_open()?;
        match need {
            Need::List(digest) => self.load_list(digest, pacer).await?,
            Need::Chunk(digest, wanted) => {
                let (mut scan, mut stored) =
                    (self.keys.scan(digest, wanted.clone()).await?, Vec::new());
                while let Some(slots) = scan.next().await? {
                    stored.extend(slots.iter().filter(|slot| self.is_live(slot.offset())));
                }
                let lifetimes = &mut self.state.borrow_mut().lifetimes;
                let (table, liveness) = lifetimes.table();
                table.load_chunk(digest, &wanted, &stored, liveness);
            }
            Need::Places => {
                let unplaced = self.state.borrow_mut().lifetimes.keys.take_unplaced();
                self.place(unplaced, pacer).await;
            }
            Need::Pause => self.keep_keys_within_budget(false).await?,
        }
        pacer.pace().await;
        Ok(())
    }

    /// Loads the short lists among these with one round of reads. The fold asks for the others.
    async fn load_lists(&self, mut missing: Vec<Digest>) -> Result<(), StorageError> {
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
        let offsets = self.next_live(Offset(0))..self.state.borrow().applied.offset;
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
        let mut frames = self.log.read(Seek::Offset(rest.start), 0).await.ok()?;
        let frame = frames.find(|frame| frame.header.end_offset() > rest.start)?;
        rest.end = frame.header.end_offset();
        for piece in entry::batch_of(&frame).ok()?.pieces().ok()? {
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

    /// The index holds nothing that the log does not, so damage to it costs only a scan.
    pub(super) async fn repair_key_index(&self, error: StorageError) -> Result<(), StorageError> {
        self.note_key_damage(error);
        self.rebuild_key_index().await
    }

    fn note_key_damage(&self, error: StorageError) {
        if !matches!(
            error,
            StorageError::Damaged {
                cause: NOT_YET_MADE,
                ..
            }
        ) {
            tracing::warn!(partition = %self.name, "{error}; rebuilding the key index");
        }
    }

    /// Indexes the live records that are settled, and lets counts and tombstones act on them.
    pub(super) async fn rebuild_key_index(&self) -> Result<(), StorageError> {
        let end = self.state.borrow().settled.offset;
        self.rebuild_key_index_below(end).await
    }

    async fn rebuild_key_index_below(&self, end: Offset) -> Result<(), StorageError> {
        self.keys.clear().await;
        self.state.borrow_mut().lifetimes.keys = self.keys.new_table();
        self.keys.account_table(0);
        self.checkpoints.request();
        let mut rest = Offset(0)..end;
        while self.state.borrow().lifetimes.is_indexed() && self.next_live(rest.start) < end {
            let _turn = self.shared.index_builds.reserve(1).await;
            let (mut walk, mut read_bytes) = (self.walk(rest, usize::MAX), 0);
            let mut pacer = Pacer::new(self.shared.scheduler());
            while read_bytes < BUILD_TURN_BYTES
                && let Some(frame) = walk.next_paced().await?
            {
                read_bytes += frame.payload.len();
                let batch = entry::batch_of(&frame).map_err(|error| self.unreadable(error))?;
                let mut task = Task::Rebuild(end);
                if !self.state.borrow().is_committed_data(&batch.header) {
                    if !self
                        .state
                        .borrow_mut()
                        .settle_other(&frame.header, &batch.header)
                    {
                        continue;
                    }
                    task = Task::ListAborted;
                }
                let pieces = batch.pieces().map_err(|error| self.unreadable(error))?;
                let base = frame.header.base_offset;
                Box::pin(self.fold_pieces(base, pieces, task, &mut pacer)).await?;
            }
            rest = walk.rest;
        }
        Ok(())
    }

    async fn keep_keys_within_budget(&self, between_records: bool) -> Result<(), StorageError> {
        let is_lopsided = {
            let table = &self.state.borrow().lifetimes.keys;
            self.keys.account_table(table.size_bytes());
            table.is_lopsided()
        };
        if is_lopsided || self.keys.must_spill() {
            Box::pin(self.spill_keys(between_records)).await?;
        }
        Ok(())
    }

    /// Moves the key table to disk. Within a record the counts of long lists stay, or it might never end.
    pub(super) async fn spill_keys(&self, between_records: bool) -> Result<(), StorageError> {
        let _saving = self.keys.saving.lock().await;
        self.save_keys(self.unsaved_keys()).await?;
        let table = &mut self.state.borrow_mut().lifetimes.keys;
        table.forget_overgrown();
        // Busy keys are worth keeping, if saving them freed enough.
        if self.keys.must_spill() && table.size_bytes() > self.keys.table_bytes() / 8 * 5 {
            table.forget_slots();
            if between_records && self.keys.are_counts_too_large(table.size_bytes()) {
                *table = self.keys.new_table();
            }
        }
        self.keys.account_table(table.size_bytes());
        tracing::debug!(partition = %self.name, "spilled keys");
        Ok(())
    }
}
