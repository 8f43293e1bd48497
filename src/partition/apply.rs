//! Feeds committed entries to the fold, and does the I/O that the fold needs.
//!
//! Recovery and live traffic both come through here, and both read their entries from the log.

use std::rc::Rc;

use super::Partition;
use super::entry::{self, Command, Entry};
use super::intake::markers_of;
use super::key_index::NOT_YET_MADE;
use super::transactions::Position;
use crate::lifetime::{Digest, KeyTable, Keyed, Marker};
use crate::model::{LogIndex, Offset};
use crate::record::Batch;
use crate::runtime::Pacer;
use crate::storage::{FrameHeader, Frames, Seek, StorageError};

impl Partition {
    pub(super) async fn keep_applying(self: Rc<Self>) {
        let group_version = || self.group.as_ref().map(|group| group.version());
        let mut seen = group_version();
        let error = loop {
            let has_work = || match self.check_open() {
                Ok(()) => (self.committed() > self.done.get() || group_version() != seen)
                    .then_some(Ok(())),
                Err(error) => Some(Err(error)),
            };
            if let Err(error) = self.log.progress.until(has_work).await {
                break error;
            }
            if std::mem::replace(&mut seen, group_version()) != seen {
                self.upkeep.look_again();
                self.changed.notify();
            }
            if let Err(error) = self.apply_committed().await {
                break error;
            }
            let ended = self.state.borrow_mut().lifetimes.take_counts();
            self.shared.ended.borrow_mut().add(&ended);
        };
        self.log.fail(error.clone());
        self.complain(error);
        self.changed.notify();
    }

    fn committed(&self) -> LogIndex {
        match &self.group {
            Some(group) => group.committed(),
            None => self.log.durable().index,
        }
    }

    /// Applies what is committed now. After an error the state is between entries no more, so
    /// the log is stopped before a checkpoint can see it.
    pub(super) async fn apply_committed(&self) -> Result<(), StorageError> {
        let goal = self.committed();
        let mut pacer = Pacer::new(self.shared.scheduler());
        while self.done.get() < goal {
            let _turn = self.folding.take().await;
            let applied = self.apply_some(goal, &mut pacer).await;
            self.upkeep.look_again();
            self.changed.notify();
            applied.inspect_err(|error| self.log.fail(error.clone()))?;
        }
        Ok(())
    }

    async fn apply_some(&self, goal: LogIndex, pacer: &mut Pacer) -> Result<(), StorageError> {
        let frames = self.frames_after(self.done.get()).await?;
        for frame in frames.take_while(|frame| frame.header.index <= goal) {
            let header = &frame.header;
            let entry = Entry::decode(&frame).map_err(|error| self.unreadable(error))?;
            let before = self.state.borrow().lifetimes.liveness().version();
            let applied = self.state.borrow_mut().apply(header, &entry);
            applied.map_err(|error| self.unreadable(error))?;
            self.settle_stable(header, &entry, pacer).await?;

            let mut state = self.state.borrow_mut();
            state.publish();
            if state.lifetimes.liveness().version() != before {
                self.upkeep.note_ending(header.append_time_ms);
            }
            self.checkpoints.note_applied(header);
            self.done.set(header.index);
        }
        let in_flight = &mut self.sequencer.borrow_mut().producers;
        in_flight.retain(|_, (_, last)| *last > self.done.get());
        Ok(())
    }

    /// Frames that start with the one after `index`, which is known to be in the log.
    async fn frames_after(&self, index: LogIndex) -> Result<Frames, StorageError> {
        self.check_open()?;
        let frames = self.log.read(Seek::Index(index.next()), usize::MAX).await?;
        if frames.headers().next().map(|first| first.index) != Some(index.next()) {
            let cause = "an entry that the checkpoint needs is missing";
            return Err(StorageError::damaged(self.log.dir(), 0, cause));
        }
        Ok(frames)
    }

    /// Settles up to the first open transaction. `newest` has just been applied.
    async fn settle_stable(
        &self,
        newest: &FrameHeader,
        entry: &Entry,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let stable = self.state.borrow().stable();
        loop {
            let settled = {
                let mut state = self.state.borrow_mut();
                if !state.must_read_to_settle() {
                    state.settle_through(stable);
                }
                state.settled.index
            };
            if settled >= stable.index {
                return Ok(());
            }
            if settled.next() == newest.index {
                return self.settle(newest, entry, pacer).await;
            }
            let frames = self.frames_after(settled).await?;
            for frame in frames.take_while(|frame| frame.header.index <= stable.index) {
                let entry = Entry::decode(&frame).map_err(|error| self.unreadable(error))?;
                Box::pin(self.settle(&frame.header, &entry, pacer)).await?;
            }
        }
    }

    async fn settle(
        &self,
        frame: &FrameHeader,
        entry: &Entry,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        match entry {
            Entry::Batch(batch, markers) => {
                self.settle_batch(frame, batch, markers).await?;
                self.state.borrow_mut().show_settled(frame, markers);
            }
            Entry::Command(Command::SetRules { rules, .. }) => {
                self.state.borrow_mut().lifetimes.set_rules(rules.clone());
                self.rebuild_key_index().await?;
            }
            Entry::Command(_) | Entry::Members(_) | Entry::Empty | Entry::Lost => {}
        }
        self.state
            .borrow_mut()
            .settle_through(Position::after(frame));
        if self.state.borrow().lifetimes.is_indexed() {
            self.keep_keys_within_budget().await?;
            pacer.pace().await;
        }
        Ok(())
    }

    async fn settle_batch(
        &self,
        frame: &FrameHeader,
        batch: &Batch,
        markers: &[Marker],
    ) -> Result<(), StorageError> {
        if !self.state.borrow().is_committed_data(&batch.header) {
            self.state.borrow_mut().settle_other(frame, &batch.header);
            return Ok(());
        }
        let has_key_marker = markers.iter().any(Marker::is_about_key);
        if has_key_marker && self.state.borrow_mut().lifetimes.enable_key_markers() {
            self.rebuild_key_index().await?;
        }
        let records = self.state.borrow().classify(batch, markers);
        let records = records.map_err(|error| self.unreadable(error))?;
        let base = frame.base_offset;
        match self.load_digests(base, &records, markers).await {
            Err(error) if error.is_damage() => {
                self.repair_key_index(error).await?;
                self.load_digests(base, &records, markers).await?;
            }
            loaded => loaded?,
        }
        self.state
            .borrow_mut()
            .settle_records(base, &records, markers);
        Ok(())
    }

    /// Brings into memory all that the fold will ask of the key index for these records.
    async fn load_digests(
        &self,
        base: Offset,
        records: &[Keyed],
        markers: &[Marker],
    ) -> Result<(), StorageError> {
        let mut missing: Vec<Digest> = Vec::with_capacity(records.len());
        for record in records {
            missing.extend(record.needs(markers_of(markers, (record.offset - base) as u32)));
        }
        self.state
            .borrow()
            .lifetimes
            .keys
            .retain_missing(&mut missing);
        if missing.is_empty() {
            return Ok(());
        }
        let stored = self.keys.look_up(&missing).await?;
        let lifetimes = &mut self.state.borrow_mut().lifetimes;
        for (digest, slots) in stored {
            lifetimes.load(digest, &slots);
        }
        for digest in missing {
            lifetimes.load(digest, &[]);
        }
        Ok(())
    }

    /// The index holds nothing that the log does not, so damage to it costs only a scan.
    pub(super) async fn repair_key_index(&self, error: StorageError) -> Result<(), StorageError> {
        match error {
            StorageError::Damaged {
                cause: NOT_YET_MADE,
                ..
            } => {}
            _ => tracing::warn!(partition = %self.name, "{error}; rebuilding the key index"),
        }
        self.rebuild_key_index().await
    }

    /// Indexes the live records that are settled, and lets counts and tombstones act on them.
    async fn rebuild_key_index(&self) -> Result<(), StorageError> {
        self.keys.clear().await;
        self.state.borrow_mut().lifetimes.keys = KeyTable::default();
        self.keys.account_table(0);
        self.checkpoints.request();
        if !self.state.borrow().lifetimes.is_indexed() {
            return Ok(());
        }
        let mut walk = self.walk(Offset(0)..self.state.borrow().settled.offset, usize::MAX);
        while let Some(frame) = Box::pin(walk.next_paced()).await? {
            let batch = entry::batch_of(&frame).map_err(|error| self.unreadable(error))?;
            if !self.state.borrow().is_committed_data(&batch.header) {
                self.state
                    .borrow_mut()
                    .settle_other(&frame.header, &batch.header);
                continue;
            }
            let records = self.state.borrow().classify(&batch, &[]);
            let mut records = records.map_err(|error| self.unreadable(error))?;
            records.retain(|record| self.is_live(record.offset));
            Box::pin(self.load_digests(frame.header.base_offset, &records, &[])).await?;
            for record in &records {
                self.state.borrow_mut().lifetimes.enter(record);
            }
            self.keep_keys_within_budget().await?;
        }
        Ok(())
    }

    async fn keep_keys_within_budget(&self) -> Result<(), StorageError> {
        let size_bytes = self.state.borrow().lifetimes.keys.size_bytes();
        self.keys.account_table(size_bytes);
        if self.keys.must_spill() {
            Box::pin(self.spill_keys()).await?;
        }
        Ok(())
    }

    /// Moves the key table to disk. The caller has the turn to fold.
    pub(super) async fn spill_keys(&self) -> Result<(), StorageError> {
        let _saving = self.keys.saving.take().await;
        self.save_keys(self.unsaved_keys()).await?;
        // Busy keys are worth keeping, if saving them freed enough.
        let table = &mut self.state.borrow_mut().lifetimes.keys;
        if table.size_bytes() > self.keys.table_bytes() / 8 * 5 {
            *table = KeyTable::default();
        }
        self.keys.account_table(table.size_bytes());
        tracing::debug!(partition = %self.name, "spilled keys");
        Ok(())
    }
}
