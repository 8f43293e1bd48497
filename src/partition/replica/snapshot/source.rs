//! Answers the pulls of replicas that catch up.
//!
//! No sweep waits while parts are copied. After the last, sweeps wait a moment for the replica to
//! open again, or a short deadline for erasure could put it behind the next sweep for ever.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::{End, GLANCE};
use crate::model::NodeId;
use crate::partition::core::Core;
use crate::partition::reader::Reader;
use crate::partition::state::Position;
use crate::replication::{CatchUp, Cursor, Group};
use crate::storage::{Frame, StorageError, blob};

pub const PART_BYTES: usize = 512 << 10;
/// Parts grow to this while they fail to gain on the producers.
const MAX_PART_BYTES: usize = 4 << 20;
/// For the read that frames are taken from.
const READ_BYTES: usize = 1 << 20;
/// A smaller state needs no memory reserved for it by name.
const SMALL_STATE_BYTES: usize = 64 << 10;
/// Sweeps wait this long at most, and after a wait in vain run for twice as long before the next.
const HOLD: Duration = Duration::from_secs(10);

pub struct SnapshotSource {
    core: Rc<Core>,
    group: Rc<Group>,
    reader: Reader,
    pullers: RefCell<BTreeMap<NodeId, Puller>>,
    /// An uptime.
    no_hold_before: Cell<Duration>,
}

#[derive(Clone, Copy, Default)]
struct Puller {
    /// Its latest pull, until that is answered.
    cursor: Option<Cursor>,
    /// What the next part needs, if that is more than the usual.
    part_bytes: usize,
    state_bytes: usize,
}

/// The memory that a frame takes in a part.
pub fn cost(frame: &Frame) -> usize {
    frame.header.size_bytes() + size_of::<Frame>()
}

impl SnapshotSource {
    pub fn new(core: &Rc<Core>, group: &Rc<Group>, reader: &Reader) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            group: group.clone(),
            reader: reader.clone(),
            pullers: RefCell::default(),
            no_hold_before: Cell::default(),
        })
    }

    pub fn hear_pull(self: &Rc<Self>, from: NodeId, cursor: Cursor) {
        if self.with(from, |it| it.cursor.replace(cursor)).is_some() {
            return;
        }
        let source = self.clone();
        self.core.spawn(async move {
            if let Err(error) = source.serve_pull(from, cursor).await {
                source.core.complain(error);
            }
            source.with(from, |it| it.cursor = None);
        });
    }

    fn with<T>(&self, node: NodeId, change: impl FnOnce(&mut Puller) -> T) -> T {
        change(self.pullers.borrow_mut().entry(node).or_default())
    }

    async fn serve_pull(
        self: &Rc<Self>,
        to: NodeId,
        first_asked: Cursor,
    ) -> Result<(), StorageError> {
        let (group, backlogs) = (&self.group, &self.group.host().backlogs);
        let is_backlog = group.is_backlog(to, first_asked.index.next());
        let puller = self.with(to, |it| *it);
        let part_bytes = puller.part_bytes.max(PART_BYTES);
        let state_bytes = puller.state_bytes.max(SMALL_STATE_BYTES);
        // The last part is gathered in two goes, and the state is copied once more to be sent.
        let bytes = 2 * (part_bytes + state_bytes) + READ_BYTES;
        let reserved = backlogs.reserve_to_send(bytes, is_backlog);
        let _memory = self.core.while_open(reserved).await?;
        let from = self.with(to, |it| it.cursor).unwrap_or(first_asked);
        if self.reader.done() < from.index.max(from.as_of) {
            return Ok(());
        }

        let (mut cursor, mut frames, mut end) = (from, Vec::new(), None);
        if self
            .gather_needed(&mut cursor, &mut frames, part_bytes)
            .await?
        {
            let _between_entries = self.core.turns.fold().await;
            self.core.check_open()?;
            if self
                .gather_needed(&mut cursor, &mut frames, part_bytes)
                .await?
            {
                end = self.end_within(to, state_bytes);
            }
            if end.is_some() {
                self.hold_sweeps(to);
            }
        }
        let next_bytes = match is_backlog || end.is_some() {
            true => 0,
            false => MAX_PART_BYTES.min(2 * part_bytes),
        };
        self.with(to, |it| it.part_bytes = next_bytes);
        if is_backlog {
            backlogs.pay(frames.iter().map(|frame| frame.header.size_bytes()).sum());
        }
        cursor.as_of = self.reader.state().applied.index;
        let part = CatchUp::Part {
            from,
            to: cursor,
            end,
        };
        group.send_catch_up(to, part, frames);
        Ok(())
    }

    /// The terms and the state, unless the state is larger than this. The next pull then reserves more.
    fn end_within(&self, to: NodeId, state_bytes: usize) -> Option<End> {
        let state = self.reader.state();
        let stored = state.to_stored();
        let size = postcard::experimental::serialized_size(&stored).unwrap_or(0);
        let fits = size <= state_bytes;
        self.with(to, |it| {
            it.state_bytes = if fits { 0 } else { size + size / 4 }
        });
        fits.then(|| {
            let (terms, applied) = (self.core.log.terms(), state.applied.index);
            let terms = terms.iter().filter(|start| start.index <= applied);
            (
                terms.copied().collect(),
                blob::serialize(&stored, Vec::new()),
            )
        })
    }

    /// Adds about this many bytes of frames, and says whether it reached the last entry applied.
    async fn gather_needed(
        &self,
        cursor: &mut Cursor,
        frames: &mut Vec<Frame>,
        room_bytes: usize,
    ) -> Result<bool, StorageError> {
        let mut position = Position {
            index: cursor.index,
            offset: cursor.offset,
        };
        let take = |frame: Frame| {
            // A slice would keep the whole read alive, with all the ended records around it.
            frames.push(Frame {
                header: frame.header,
                head: Bytes::copy_from_slice(&frame.head),
                body: Bytes::copy_from_slice(&frame.body),
            });
            cost(&frame)
        };
        let is_all = self
            .reader
            .gather_needed(&mut position, (room_bytes, false), take)
            .await?;
        (cursor.index, cursor.offset) = (position.index, position.offset);
        Ok(is_all)
    }

    /// Holds sweeps back until the follower has the entries after its last part, or has had its time.
    fn hold_sweeps(self: &Rc<Self>, follower: NodeId) {
        let now = self.core.uptime();
        if now < self.no_hold_before.get() {
            return;
        }
        let (source, hold) = (self.clone(), self.core.agenda.hold_sweeps());
        self.core.spawn(async move {
            let core = &source.core;
            while !source.group.is_keeping_up(follower) && !core.shared.is_disk_full() {
                let slept = core.while_open(core.scheduler().sleep(GLANCE)).await;
                if slept.is_err() || core.uptime() >= now + HOLD {
                    source.no_hold_before.set(now + 3 * HOLD);
                    break;
                }
            }
            drop(hold);
        });
    }
}
