//! Feeds committed entries to the fold, and has it settle those that no open transaction holds back.
//!
//! Recovery and live traffic both come through here, and both read their entries from the log.

use std::rc::Rc;

use super::checkpointer::Checkpointer;
use super::core::Core;
use super::entry::{Command, Entry};
use super::settler::Settler;
use super::state::StateCell;
use super::turns::FoldTurn;
use crate::lifetime::Erasure;
use crate::model::{LogIndex, Offset};
use crate::runtime::{Pacer, Reservation};
use crate::storage::{Frames, Seek, StorageError, StoredFrame};

/// A shorter head has few markers.
const SMALL_HEAD_BYTES: usize = 256;
/// A marker takes at least three bytes in a head, and forty in memory.
const DECODED_PER_BYTE: usize = 14;

pub struct Applier {
    core: Rc<Core>,
    state: StateCell,
    settler: Rc<Settler>,
    checkpointer: Rc<Checkpointer>,
}

impl Applier {
    pub fn new(
        core: &Rc<Core>,
        state: &StateCell,
        settler: &Rc<Settler>,
        checkpointer: &Rc<Checkpointer>,
    ) -> Self {
        Self {
            core: core.clone(),
            state: state.clone(),
            settler: settler.clone(),
            checkpointer: checkpointer.clone(),
        }
    }

    /// Applies the committed entries after the checkpoint.
    pub async fn replay(&self) -> Result<(), StorageError> {
        self.apply_committed().await?;
        // These were counted when they first ended.
        self.state.borrow_mut().lifetimes.take_counts();
        Ok(())
    }

    pub async fn keep_applying(self) {
        let commit = &self.core.commit;
        let mut seen = commit.version();
        let error = loop {
            let has_work = || match self.core.check_open() {
                Ok(()) => (self.core.commit.committed() > self.state.done()
                    || commit.version() != seen)
                    .then_some(Ok(())),
                Err(error) => Some(Err(error)),
            };
            if let Err(error) = self.core.log.progress.until(has_work).await {
                break error;
            }
            if std::mem::replace(&mut seen, commit.version()) != seen {
                self.core.agenda.look_again();
                self.core.changed.notify();
            }
            if let Err(error) = Box::pin(self.apply_committed()).await {
                break error;
            }
            let ended = self.state.borrow_mut().lifetimes.take_counts();
            self.core.shared.ended.borrow_mut().add(&ended);
        };
        self.core.log.fail(error.clone());
        self.core.complain(error);
        self.core.changed.notify();
    }

    /// Applies what is committed now. After an error the state is between entries no more, so
    /// the log is stopped before a checkpoint can see it.
    async fn apply_committed(&self) -> Result<(), StorageError> {
        let goal = self.core.commit.committed();
        let mut pacer = self.core.pacer();
        while self.state.done() < goal {
            let turn = self.core.turns.fold().await;
            let applied = self.apply_some(&turn, goal, &mut pacer).await;
            self.core.agenda.look_again();
            self.core.changed.notify();
            applied.inspect_err(|error| self.core.log.fail(error.clone()))?;
        }
        Ok(())
    }

    async fn apply_some(
        &self,
        turn: &FoldTurn<'_>,
        goal: LogIndex,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let frames = self.frames_after(self.state.done()).await?;
        for frame in frames.take_while(|frame| frame.header.index <= goal) {
            let (header, (entry, memory)) = (&frame.header, self.decode(&frame).await?);
            if header.index != self.state.done().next() {
                return Err(self.core.damaged("its entries do not follow each other"));
            }
            let before = self.state.borrow().lifetimes.liveness().version();
            let applied = self.state.borrow_mut().apply(header, &entry);
            applied.map_err(|error| self.core.unreadable(error))?;
            match entry {
                Entry::Command(Command::IndexKeys) => {
                    Box::pin(self.settler.index_keys(turn)).await?
                }
                Entry::Command(Command::Erase { below }) => self.begin_erasure(below),
                _ => {}
            }
            if self.next_to_settle() == Some(header.index) {
                self.settler.settle(turn, (header, &entry), pacer).await?;
            }
            drop((entry, memory));
            while let Some(next) = self.next_to_settle() {
                Box::pin(self.settle_from(turn, next, pacer)).await?;
            }
            {
                let mut state = self.state.borrow_mut();
                state.publish();
                if state.lifetimes.liveness().version() != before {
                    self.core.agenda.note_ending(header.append_time_ms);
                }
            }
            self.checkpointer.note_applied(header);
            self.state.finish_entry();
            pacer.pace().await;
        }
        Ok(())
    }

    /// Has the cleaner sweep every segment that holds a record below this offset which has ended by now.
    pub fn begin_erasure(&self, below: Offset) {
        let (erasure, learnt_ms) = (
            &mut self.state.borrow_mut().lifetimes.erasure,
            self.core.clock().now_ms,
        );
        let below = erasure.map_or(below, |earlier| earlier.below.max(below));
        *erasure = Some(Erasure { below, learnt_ms });
        self.core.agenda.note_ending(learnt_ms);
        self.core.agenda.request_checkpoint();
    }

    /// Waits for memory if the entry has many markers.
    async fn decode(
        &self,
        frame: &StoredFrame,
    ) -> Result<(Entry, Option<Reservation>), StorageError> {
        let memory = match frame.header.head_size as usize {
            ..SMALL_HEAD_BYTES => None,
            size => Some(Box::pin(self.core.shared.decoded.reserve(size * DECODED_PER_BYTE)).await),
        };
        let entry = Entry::decode(frame).map_err(|error| self.core.unreadable(error))?;
        Ok((entry, memory))
    }

    /// Frames that start with the one after `index`, which is known to be in the log.
    async fn frames_after(&self, index: LogIndex) -> Result<Frames, StorageError> {
        self.core.check_open()?;
        let frames = self
            .core
            .log
            .read(Seek::Index(index.next()), usize::MAX)
            .await?;
        if frames.headers().next().map(|first| first.index) != Some(index.next()) {
            let cause = "an entry that the checkpoint needs is missing";
            return Err(self.core.damaged(cause));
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
    async fn settle_from(
        &self,
        turn: &FoldTurn<'_>,
        next: LogIndex,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let stable = self.state.borrow().stable();
        let frames = self.frames_after(next.previous()).await?;
        for frame in frames.take_while(|frame| frame.header.index <= stable.index) {
            if frame.header.index != self.state.borrow().settled.index.next() {
                return Err(self.core.damaged("its entries do not follow each other"));
            }
            let (entry, _memory) = self.decode(&frame).await?;
            self.settler
                .settle(turn, (&frame.header, &entry), pacer)
                .await?;
            pacer.pace().await;
        }
        Ok(())
    }
}
