//! Brings a replica up to date when the entries that it lacks have been swept.
//!
//! It cannot rerun the fold, so it pulls the frames that are still needed, and then the state.
//! The state comes last, so whatever is live in it was live, and so sent, before. Each pull says
//! how far the copy has come, so any leader can go on with it. Frames are written aside, and one
//! checkpoint puts them and the state in force. The key index is then made again from the frames.

mod source;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;

use self::source::PART_BYTES;
pub use self::source::SnapshotSource;
use crate::model::{LogIndex, NodeId};
use crate::partition::checkpointer::{self, Checkpointer};
use crate::partition::core::Core;
use crate::partition::reader::Reader;
use crate::replication::{CatchUp, Cursor, Group, PullTurn};
use crate::runtime::{Signal, within};
use crate::storage::{Frame, Rewrite, Segment, StorageError, TermStart, Tip};

/// A part, the frames of the one before that are not written yet, and a write's buffer for both.
const PULL_MEMORY_BYTES: usize = 4 * PART_BYTES;
const GLANCE: Duration = Duration::from_millis(250);
/// A pull is repeated after this long, and then ever less often, since its source may be throttled.
const FIRST_REPEAT: Duration = Duration::from_secs(1);
const LONGEST_REPEAT: Duration = Duration::from_secs(8);
/// A leader says with each heartbeat that a follower is behind, for as long as it is.
const BEHIND_FOR: Duration = Duration::from_secs(3);
/// A catch-up whose pull goes unanswered for this long lets another run in its place.
const TURN: Duration = Duration::from_secs(60);
/// One without a leader for this long is given up, since no sweep runs beside it.
const PATIENCE: Duration = Duration::from_secs(300);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(2);

type End = (Vec<TermStart>, Vec<u8>);

struct Part {
    to: Cursor,
    frames: Vec<Frame>,
    end: Option<End>,
}

impl Part {
    fn size_bytes(&self) -> usize {
        let frames = self.frames.iter().map(source::cost).sum::<usize>();
        frames + self.end.as_ref().map_or(0, |(_, state)| state.len())
    }
}

pub struct SnapshotTransfer {
    core: Rc<Core>,
    group: Rc<Group>,
    reader: Reader,
    checkpointer: Rc<Checkpointer>,
    /// Whether a catch-up runs, or waits for its turn.
    is_wanted: Cell<bool>,
    /// The leader that last said that this replica is behind, and the uptime then.
    told: Cell<Option<(NodeId, Duration)>>,
    /// The last pull, while a catch-up runs.
    asked: Cell<Option<Cursor>>,
    answer: RefCell<Option<Part>>,
    answered: Signal,
}

impl SnapshotTransfer {
    pub fn new(
        core: &Rc<Core>,
        group: &Rc<Group>,
        reader: &Reader,
        checkpointer: &Rc<Checkpointer>,
    ) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            group: group.clone(),
            reader: reader.clone(),
            checkpointer: checkpointer.clone(),
            is_wanted: Cell::new(false),
            told: Cell::new(None),
            asked: Cell::new(None),
            answer: RefCell::new(None),
            answered: Signal::default(),
        })
    }

    pub fn hear_behind(self: &Rc<Self>, leader: NodeId) {
        // The first may have been sent before the leader heard that a catch-up has just ended.
        let is_repeated = self
            .told
            .replace(Some((leader, self.core.uptime())))
            .is_some();
        if is_repeated && !self.is_wanted.replace(true) {
            self.core.spawn(self.clone().run_catch_up(leader));
        }
    }

    pub fn hear_part(&self, span: Range<Cursor>, frames: Vec<Frame>, end: Option<End>) {
        if self.asked.get() == Some(span.start) {
            let to = span.end;
            self.answer.replace(Some(Part { to, frames, end }));
            self.answered.notify();
        }
    }

    /// The leader to pull from, while one finds this replica behind.
    fn source(&self, now: Duration) -> Option<NodeId> {
        let (leader, told_at) = self.told.get()?;
        (now < told_at + BEHIND_FOR).then_some(leader)
    }

    async fn run_catch_up(self: Rc<Self>, source: NodeId) {
        let mut added = Vec::new();
        let outcome = self.catch_up(source, &mut added).await;
        self.core.log.discard(added);
        self.core.agenda.request_checkpoint();
        self.asked.set(None);
        self.answer.take();
        self.core.agenda.look_again();
        if let Err(error) = outcome {
            self.core.complain(error);
            let rest = self.core.scheduler().sleep(REST_AFTER_FAILURE);
            self.core.while_open(rest).await.ok();
        }
        self.is_wanted.set(false);
    }

    /// Ends without effect if this replica turns out not to be behind.
    async fn catch_up(
        &self,
        source: NodeId,
        added: &mut Vec<Rc<Segment>>,
    ) -> Result<(), StorageError> {
        let backlogs = &self.group.host().backlogs;
        let turn = backlogs.take_turn(source, self.core.is_internal, PULL_MEMORY_BYTES);
        let turn = self.core.while_open(turn).await?;
        let Some(source) = self.source(self.core.uptime()) else {
            return Ok(());
        };
        let _no_sweep = self.core.agenda.hold_sweeps();
        self.core.log.seal().await;
        self.checkpointer.checkpoint().await?;
        let summaries: Vec<_> = self
            .core
            .log
            .segments()
            .iter()
            .map(|s| s.summary())
            .collect();
        let kept = summaries
            .iter()
            .rfind(|summary| summary.last_index <= self.reader.done());
        let mut cursor = kept.map_or(Cursor::default(), |kept| Cursor {
            index: kept.last_index,
            offset: kept.end_offset,
            as_of: self.reader.done(),
        });
        let kept = cursor.index;
        tracing::info!(partition = %self.core.name, %source, from = %cursor.offset, "catching up past a sweep");

        let (mut aside, mut append_time_ms) = (Rewrite::new(&self.core.log, &[]), 0);
        let mut turn = Some(turn);
        let end = loop {
            let Some(part) = self.pull(cursor, &mut turn, &mut aside).await? else {
                return Ok(());
            };
            // Only its source could know the size of a large batch, or of the state.
            let reserved_bytes = turn.as_ref().map_or(0, |turn| turn.memory.bytes());
            let _excess =
                backlogs.charge_pulled((3 * part.size_bytes()).saturating_sub(reserved_bytes));
            self.core.check_room_to_sweep()?;
            for frame in part.frames {
                if !aside.has_room_for(&frame, self.core.config().clone().segment_ms) {
                    let full = std::mem::replace(&mut aside, Rewrite::new(&self.core.log, &[]));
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

    /// Asks whoever leads until the part comes. `turn` is given up while that is in vain.
    async fn pull(
        &self,
        cursor: Cursor,
        turn: &mut Option<PullTurn>,
        aside: &mut Rewrite<'_>,
    ) -> Result<Option<Part>, StorageError> {
        let scheduler = self.core.scheduler();
        self.asked.set(Some(cursor));
        self.answer.take();
        let answer = || self.answered.until(|| self.answer.take());
        let mut turn_ends_at = scheduler.uptime() + TURN;
        let (mut asked, mut repeat_at, mut repeat) = (None, Duration::ZERO, FIRST_REPEAT);
        // How long no leader has found it behind, and for how much of that it has had a leader.
        let (mut untold, mut led) = (Duration::ZERO, Duration::ZERO);
        loop {
            let now = scheduler.uptime();
            let source = self.source(now);
            if (source.is_none() || now >= turn_ends_at) && turn.is_some() {
                aside.write_pending().await?;
                *turn = None;
            }
            match source {
                None => {
                    led = (led + GLANCE) * u32::from(self.group.has_leader());
                    untold += GLANCE;
                    if led >= BEHIND_FOR || untold >= PATIENCE {
                        return Ok(None);
                    }
                }
                Some(source) if turn.is_none() => {
                    let backlogs = &self.group.host().backlogs;
                    let taken =
                        backlogs.take_turn(source, self.core.is_internal, PULL_MEMORY_BYTES);
                    let granted = async {
                        *turn = Some(taken.await);
                        None
                    };
                    let late = async { Some(answer().await) };
                    if let Some(part) = self.core.while_open(granted.or(late)).await? {
                        return Ok(Some(part));
                    }
                    (turn_ends_at, asked) = (scheduler.uptime() + TURN, None);
                    continue;
                }
                Some(source) => {
                    (untold, led) = (Duration::ZERO, Duration::ZERO);
                    if asked.replace(source) != Some(source) {
                        (repeat_at, repeat) = (now, FIRST_REPEAT);
                    }
                    if now >= repeat_at {
                        self.group
                            .send_catch_up(source, CatchUp::Pull(cursor), Vec::new());
                        (repeat_at, repeat) = (now + repeat, LONGEST_REPEAT.min(2 * repeat));
                    }
                }
            }
            let answered = self.core.while_open(within(scheduler, GLANCE, answer()));
            if let Some(part) = answered.await? {
                return Ok(Some(part));
            }
        }
    }

    async fn install(
        &self,
        kept: LogIndex,
        added: &[Rc<Segment>],
        tip: Tip,
        (terms, state): End,
    ) -> Result<(), StorageError> {
        let _no_checkpoint = self.core.turns.checkpoint().await;
        self.core.check_open()?;
        let theirs = terms.iter().rfind(|start| start.index <= kept);
        if self.core.log.term_at(kept) != theirs.map(|start| start.term) {
            self.group.note_divergence();
            return Ok(());
        }
        // With that entry we have all before it too, and what follows may count towards a majority.
        let has_tip = self.core.log.accepted().index >= tip.index
            && self.core.log.term_at(tip.index) == terms.last().map(|start| start.term);
        if let Some(last) = terms.last().filter(|_| has_tip) {
            // The leader cannot probe behind its sweep, so only this tells it how far we are.
            self.group.learn_commit(tip.index, last.term);
        }
        if has_tip || !self.core.log.has_boundary_after(kept) {
            return Ok(());
        }
        let state = checkpointer::without_key_index(state);
        if checkpointer::restore(&self.core.log, Some(&state))?
            .0
            .applied
            .index
            != tip.index
        {
            return Ok(());
        }
        self.core
            .log
            .replace(kept, added, (tip, terms), &state)
            .await?;
        tracing::info!(partition = %self.core.name, to = %tip.end_offset, "caught up");
        Ok(())
    }
}
