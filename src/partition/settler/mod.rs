//! Settles a batch's records, and gives the fold what it needs of the key index and the log.
//!
//! A batch is read a piece at a time, and its records are settled a few hundred at a time. All
//! that is private here runs with the turn to fold.

mod lookup;
mod needs;
mod upkeep;

use std::rc::Rc;

use super::core::Core;
use super::entry::{Entry, Head};
use super::reader::Reader;
use super::state::{Position, StateCell};
use super::turns::FoldTurn;
use crate::key_index::KeyIndex;
use crate::lifetime::{Keyed, Marker, Need, RecordTtl, Settling};
use crate::model::Offset;
use crate::record::{Batch, BatchError, Records};
use crate::runtime::Pacer;
use crate::storage::{FrameHeader, StorageError};

/// Tests settle far fewer at once, to stop at every place where it can be done.
const RECORDS_AT_ONCE: usize = if cfg!(test) { 5 } else { 1024 };
/// What a record takes while it is settled: itself, its digests, and what is looked up for them.
const BYTES_PER_RECORD: usize = 256;

/// What is done with the records of a batch.
#[derive(Clone, Copy)]
enum Task<'a> {
    /// They are committed and new, and came with this.
    Settle(&'a Head),
    /// The live ones below this offset enter a new index.
    Rebuild(Offset),
    ListAborted,
}

pub struct Settler {
    core: Rc<Core>,
    reader: Reader,
    state: StateCell,
    keys: Rc<KeyIndex>,
}

impl Settler {
    pub fn new(core: &Rc<Core>, state: &StateCell, keys: &Rc<KeyIndex>) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            reader: Reader::new(core, state),
            state: state.clone(),
            keys: keys.clone(),
        })
    }

    /// Settles the first entry that is not settled yet.
    pub async fn settle(
        &self,
        _: &FoldTurn<'_>,
        (frame, entry): (&FrameHeader, &Entry),
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let must_rebuild = match entry {
            Entry::Batch(batch, head @ Head { markers, ttls, .. }) => {
                Box::pin(self.settle_batch(frame, batch, head, pacer)).await?;
                if !ttls.is_empty() {
                    Box::pin(self.enter_ttls(frame, ttls, pacer)).await?;
                }
                self.state.borrow_mut().show_settled(frame, markers);
                false
            }
            Entry::Command(command) => self.state.borrow_mut().settle_command(command),
            Entry::Members(_) | Entry::Empty | Entry::Lost | Entry::Gap(_) => false,
        };
        if must_rebuild {
            Box::pin(self.rebuild_key_index()).await?;
        }
        self.state
            .borrow_mut()
            .settle_through(Position::after(frame));
        Ok(())
    }

    async fn settle_batch(
        &self,
        frame: &FrameHeader,
        batch: &Batch,
        head: &Head,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let (markers, mut task) = (&head.markers, Task::Settle(head));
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
        let shown = if self.state.borrow().lifetimes.lists_records() {
            let count = RECORDS_AT_ONCE.min(frame.record_count as usize);
            let pieces = self.reader.pieces(batch, count * BYTES_PER_RECORD).await?;
            self.fold_pieces(frame, pieces, task, pacer).await?
        } else {
            self.settle_carriers(frame, markers, pacer).await?
        };
        if let Task::Settle(_) = task {
            self.state.borrow_mut().finish_batch(frame, shown);
        }
        Ok(())
    }

    async fn enter_ttls(
        &self,
        frame: &FrameHeader,
        ttls: &[RecordTtl],
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        for some in ttls.chunks(RECORDS_AT_ONCE) {
            let (base, append_ms) = (frame.base_offset, frame.append_time_ms);
            (self.state.borrow_mut().lifetimes).enter_ttls(base, append_ms, some);
            self.keep_keys_within_budget(true).await?;
            pacer.pace().await;
        }
        Ok(())
    }

    /// Without a key index, only the records with markers have anything to do.
    async fn settle_carriers(
        &self,
        frame: &FrameHeader,
        mut markers: &[Marker],
        pacer: &mut Pacer,
    ) -> Result<Option<Offset>, StorageError> {
        let (base, mut shown) = (frame.base_offset, None);
        while !markers.is_empty() {
            let carriers = markers.chunk_by(|a, b| a.record == b.record);
            let (mut records, mut count) = (Vec::new(), 0);
            for own in carriers.take(RECORDS_AT_ONCE) {
                records.push(Keyed::unindexed(base + i64::from(own[0].record)));
                count += own.len();
            }
            let run = Settling::new(
                (base, frame.append_time_ms),
                &records,
                &markers[..count],
                false,
            );
            shown = shown.max(self.fold(run, pacer).await?);
            markers = &markers[count..];
            pacer.pace().await;
        }
        Ok(shown)
    }

    /// Gives the offset after the last record that outlived its arrival.
    async fn fold_pieces(
        &self,
        frame: &FrameHeader,
        pieces: impl Iterator<Item = Result<Records, BatchError>>,
        task: Task<'_>,
        pacer: &mut Pacer,
    ) -> Result<Option<Offset>, StorageError> {
        let (mut shown, mut keyed) = (None, Vec::new());
        for piece in pieces {
            let piece = piece.map_err(|error| self.core.unreadable(error))?;
            let mut records = piece.iter().peekable();
            if records.peek().is_none() {
                pacer.pace().await;
            }
            while records.peek().is_some() {
                keyed.clear();
                let with_aborted = {
                    let state = self.state.borrow();
                    for record in records.by_ref().take(RECORDS_AT_ONCE) {
                        let record = record.map_err(|error| self.core.unreadable(error))?;
                        keyed.push(state.lifetimes.classify(&record));
                    }
                    state.may_list_aborted()
                };
                match task {
                    Task::Settle(head) => {
                        let batch = (frame.base_offset, frame.append_time_ms);
                        let mut run = Settling::new(batch, &keyed, &head.markers, with_aborted);
                        if head.placed.is_some() {
                            run = run.without_dropping();
                        }
                        shown = shown.max(self.fold(run, pacer).await?);
                    }
                    Task::Rebuild(end) => {
                        keyed.retain(|it| it.offset < end && self.reader.is_live(it.offset));
                        self.fold(Settling::rebuilding(&keyed, with_aborted), pacer)
                            .await?;
                    }
                    Task::ListAborted => {
                        keyed.retain(|it| self.reader.is_live(it.offset));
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
}
