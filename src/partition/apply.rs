//! Feeds committed entries to the fold, and has it settle those that no open transaction holds back.
//!
//! Recovery and live traffic both come through here, and both read their entries from the log.

use std::rc::Rc;

use super::Partition;
use super::entry::Entry;
use super::transactions::Position;
use crate::model::LogIndex;
use crate::runtime::{Pacer, Reservation};
use crate::storage::{FrameHeader, Frames, Seek, StorageError, StoredFrame};

/// A shorter head has few markers.
const SMALL_HEAD_BYTES: usize = 256;
/// A marker takes at least three bytes in a head, and forty in memory.
const DECODED_PER_BYTE: usize = 14;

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
                self.schedule.look_again();
                self.changed.notify();
            }
            if let Err(error) = Box::pin(self.apply_committed()).await {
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
            let _turn = self.folding.lock().await;
            let applied = self.apply_some(goal, &mut pacer).await;
            self.schedule.look_again();
            self.changed.notify();
            applied.inspect_err(|error| self.log.fail(error.clone()))?;
        }
        Ok(())
    }

    async fn apply_some(&self, goal: LogIndex, pacer: &mut Pacer) -> Result<(), StorageError> {
        let frames = self.frames_after(self.done.get()).await?;
        for frame in frames.take_while(|frame| frame.header.index <= goal) {
            let (header, (entry, memory)) = (&frame.header, self.decode(&frame).await?);
            let before = self.state.borrow().lifetimes.liveness().version();
            let applied = self.state.borrow_mut().apply(header, &entry);
            applied.map_err(|error| self.unreadable(error))?;
            if self.next_to_settle() == Some(header.index) {
                self.settle(header, &entry, pacer).await?;
            }
            drop((entry, memory));
            while let Some(next) = self.next_to_settle() {
                Box::pin(self.settle_from(next, pacer)).await?;
            }
            {
                let mut state = self.state.borrow_mut();
                state.publish();
                if state.lifetimes.liveness().version() != before {
                    self.schedule.note_ending(header.append_time_ms);
                }
            }
            self.checkpoints.note_applied(header);
            self.done.set(header.index);
            pacer.pace().await;
        }
        let in_flight = &mut self.sequencer.borrow_mut().producers;
        in_flight.retain(|_, (_, last)| *last > self.done.get());
        Ok(())
    }

    /// Waits for memory if the entry has many markers.
    async fn decode(
        &self,
        frame: &StoredFrame,
    ) -> Result<(Entry, Option<Reservation>), StorageError> {
        let memory = match frame.header.head_size as usize {
            ..SMALL_HEAD_BYTES => None,
            size => Some(Box::pin(self.shared.decoded.reserve(size * DECODED_PER_BYTE)).await),
        };
        let entry = Entry::decode(frame).map_err(|error| self.unreadable(error))?;
        Ok((entry, memory))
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

    /// The next entry before the first open transaction that must be read to be settled.
    fn next_to_settle(&self) -> Option<LogIndex> {
        let mut state = self.state.borrow_mut();
        let stable = state.stable();
        if !state.must_read_to_settle() {
            state.settle_through(stable);
        }
        Some(state.settled.index.next()).filter(|&next| next <= stable.index)
    }

    /// Reads back some of the entries that waited behind a transaction, and settles them.
    async fn settle_from(&self, next: LogIndex, pacer: &mut Pacer) -> Result<(), StorageError> {
        let stable = self.state.borrow().stable();
        let frames = self.frames_after(next.previous()).await?;
        for frame in frames.take_while(|frame| frame.header.index <= stable.index) {
            let (entry, _memory) = self.decode(&frame).await?;
            self.settle(&frame.header, &entry, pacer).await?;
            pacer.pace().await;
        }
        Ok(())
    }

    async fn settle(
        &self,
        frame: &FrameHeader,
        entry: &Entry,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let must_rebuild = match entry {
            Entry::Batch(batch, markers) => {
                Box::pin(self.settle_batch(frame, batch, markers, pacer)).await?;
                self.state.borrow_mut().show_settled(frame, markers);
                false
            }
            Entry::Command(command) => self.state.borrow_mut().settle_command(command),
            Entry::Members(_) | Entry::Empty | Entry::Lost => false,
        };
        if must_rebuild {
            Box::pin(self.rebuild_key_index()).await?;
        }
        self.state
            .borrow_mut()
            .settle_through(Position::after(frame));
        Ok(())
    }
}
