//! Brings a replica up to date when the entries that it lacks have been swept.
//!
//! It cannot rerun the fold, so it pulls the frames that are still needed, and then the state.
//! The state comes last, so whatever is live in it was live, and so sent, before. The source
//! remembers nothing and holds back no sweep. Frames are written aside, and one checkpoint puts
//! them and the state in force. The key index is then made again from the frames.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::transactions::Position;
use super::{Partition, checkpoint};
use crate::model::{LogIndex, NodeId};
use crate::replication::{CatchUp, Cursor, Group};
use crate::runtime::Signal;
use crate::storage::{Frame, Rewrite, Segment, StorageError, TermStart, Tip, blob};

const PART_BYTES: usize = 1 << 20;
/// The source stops applying while it gathers the last part, so that too is bounded.
const LAST_PART_BYTES: usize = 8 << 20;
const ANSWER_WAIT: Duration = Duration::from_secs(3);
/// A source that is throttled may take long, so a pull is repeated this often before giving up.
const PULLS: usize = 5;

type End = (Vec<TermStart>, Vec<u8>);

struct Part {
    to: Cursor,
    frames: Vec<Frame>,
    end: Option<End>,
}

#[derive(Default)]
pub struct CatchingUp {
    /// The pull that awaits its answer, while a catch-up runs.
    asked: Cell<Option<Cursor>>,
    answer: RefCell<Option<Part>>,
    answered: Signal,
    /// The replicas whose pulls are being answered.
    serving: RefCell<Vec<NodeId>>,
}

impl CatchingUp {
    pub fn is_running(&self) -> bool {
        self.asked.get().is_some()
    }
}

impl Partition {
    pub(super) fn hear_catch_up(
        self: &Rc<Self>,
        group: Rc<Group>,
        from: NodeId,
        note: CatchUp,
        frames: Vec<Frame>,
    ) {
        let (partition, progress) = (self.clone(), &self.catching_up);
        match note {
            CatchUp::Behind if !progress.is_running() => {
                progress.asked.set(Some(Cursor::default()));
                self.spawn(async move {
                    let mut added = Vec::new();
                    if let Err(error) = partition.catch_up(&group, from, &mut added).await {
                        partition.complain(error);
                    }
                    partition.log.discard(added);
                    partition.checkpoints.request();
                    partition.catching_up.asked.set(None);
                    partition.upkeep.look_again();
                });
            }
            CatchUp::Pull(cursor) if !progress.serving.borrow().contains(&from) => {
                progress.serving.borrow_mut().push(from);
                self.spawn(async move {
                    if let Err(error) = partition.serve_pull(&group, from, cursor).await {
                        partition.complain(error);
                    }
                    partition
                        .catching_up
                        .serving
                        .borrow_mut()
                        .retain(|&node| node != from);
                });
            }
            CatchUp::Part { from, to, end } if progress.asked.get() == Some(from) => {
                progress.answer.replace(Some(Part { to, frames, end }));
                progress.answered.notify();
            }
            _ => {}
        }
    }

    async fn serve_pull(
        &self,
        group: &Group,
        to: NodeId,
        from: Cursor,
    ) -> Result<(), StorageError> {
        if self.done.get() < from.index.max(from.as_of) {
            return Ok(());
        }
        let (mut cursor, mut frames, mut end) = (from, Vec::new(), None);
        let is_near_end = self
            .gather_needed(&mut cursor, &mut frames, PART_BYTES)
            .await?;
        let size_bytes = frames.iter().map(|frame| frame.header.size_bytes()).sum();
        group.host().throttle(size_bytes).await;
        if is_near_end {
            let _between_entries = self.folding.take().await;
            self.check_open()?;
            if self
                .gather_needed(&mut cursor, &mut frames, LAST_PART_BYTES)
                .await?
            {
                let terms = self.log.terms();
                let terms = terms.iter().filter(|start| start.index <= cursor.index);
                let state = blob::serialize(&*self.state.borrow(), Vec::new());
                end = Some((terms.copied().collect(), state));
            }
        }
        cursor.as_of = self.state.borrow().applied.index;
        group.send_catch_up(
            to,
            CatchUp::Part {
                from,
                to: cursor,
                end,
            },
            frames,
        );
        Ok(())
    }

    /// Adds about this many bytes of frames, and says whether it reached the last entry applied.
    async fn gather_needed(
        &self,
        cursor: &mut Cursor,
        frames: &mut Vec<Frame>,
        mut room_bytes: usize,
    ) -> Result<bool, StorageError> {
        let start = Position {
            index: cursor.index,
            offset: cursor.offset,
        };
        let end = self.state.borrow().applied;
        let mut needed = self.needed(start..end);
        while room_bytes > 0 {
            let Some(frame) = needed.next().await? else {
                (cursor.index, cursor.offset) = (end.index, end.offset);
                return Ok(true);
            };
            (cursor.index, cursor.offset) = (frame.header.index, frame.header.end_offset());
            room_bytes = room_bytes.saturating_sub(frame.header.size_bytes());
            frames.push(frame);
        }
        Ok(false)
    }

    /// Ends without effect if the source falls silent. A leader that still finds us behind says so again.
    async fn catch_up(
        &self,
        group: &Group,
        source: NodeId,
        added: &mut Vec<Rc<Segment>>,
    ) -> Result<(), StorageError> {
        self.log.seal().await;
        self.checkpoint().await?;
        let summaries: Vec<_> = self.log.segments().iter().map(|s| s.summary()).collect();
        let kept = summaries
            .iter()
            .rfind(|summary| summary.last_index <= self.done.get());
        let mut cursor = kept.map_or(Cursor::default(), |kept| Cursor {
            index: kept.last_index,
            offset: kept.end_offset,
            as_of: self.done.get(),
        });
        let kept = cursor.index;
        tracing::info!(partition = %self.name, %source, from = %cursor.offset, "catching up past a sweep");

        let (mut aside, mut append_time_ms) = (Rewrite::new(&self.log, &[]), 0);
        let end = loop {
            let Some(part) = self.pull(group, source, cursor).await? else {
                return Ok(());
            };
            self.check_room_to_sweep()?;
            for frame in part.frames {
                if !aside.has_room_for(&frame, self.config().segment_ms) {
                    let full = std::mem::replace(&mut aside, Rewrite::new(&self.log, &[]));
                    added.extend(full.finish().await?);
                }
                append_time_ms = frame.header.append_time_ms;
                aside.push(frame).await?;
            }
            cursor = part.to;
            if let Some(end) = part.end {
                break end;
            }
        };
        added.extend(aside.finish().await?);
        let tip = Tip {
            index: cursor.index,
            end_offset: cursor.offset,
            append_time_ms,
        };
        self.install(kept, added, tip, end).await
    }

    async fn pull(
        &self,
        group: &Group,
        source: NodeId,
        cursor: Cursor,
    ) -> Result<Option<Part>, StorageError> {
        let progress = &self.catching_up;
        progress.asked.set(Some(cursor));
        progress.answer.take();
        for _ in 0..PULLS {
            self.check_open()?;
            group.send_catch_up(source, CatchUp::Pull(cursor), Vec::new());
            let answer = async { Some(progress.answered.until(|| progress.answer.take()).await) };
            let silence = async {
                let stopped = self
                    .log
                    .progress
                    .until(|| self.check_open().err().map(drop));
                stopped.or(self.shared.scheduler().sleep(ANSWER_WAIT)).await;
                None
            };
            if let Some(part) = answer.or(silence).await {
                return Ok(Some(part));
            }
            if !group.follows(source) {
                break;
            }
        }
        Ok(None)
    }

    async fn install(
        &self,
        kept: LogIndex,
        added: &[Rc<Segment>],
        tip: Tip,
        (terms, state): End,
    ) -> Result<(), StorageError> {
        let _no_checkpoint = self.checkpoints.writing.take().await;
        self.check_open()?;
        // With that entry we have all before it too, and what follows may count towards a majority.
        let has_tip = self.log.accepted().index >= tip.index
            && self.log.term_at(tip.index) == terms.last().map(|start| start.term);
        if let Some((group, last)) = self.group.as_ref().zip(terms.last()).filter(|_| has_tip) {
            // The leader cannot probe behind its sweep, so only this tells it how far we are.
            group.learn_commit(tip.index, last.term);
        }
        if has_tip || !self.log.has_boundary_after(kept) {
            return Ok(());
        }
        let state = checkpoint::without_key_index(state);
        if checkpoint::restore(&self.log, Some(&state))?
            .0
            .applied
            .index
            != tip.index
        {
            return Ok(());
        }
        self.log.replace(kept, added, (tip, terms), &state).await?;
        tracing::info!(partition = %self.name, to = %tip.end_offset, "caught up");
        Ok(())
    }
}
