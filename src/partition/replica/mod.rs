//! The parts that a partition has only in a cluster: its Raft group, its fitness to lead, and snapshots.

mod snapshot;
mod vitals;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use self::snapshot::{SnapshotSource, SnapshotTransfer};
use self::vitals::Vitals;
pub use self::vitals::{CONVALESCENCE, HUNG_TICKS};
use super::checkpointer::Checkpointer;
use super::core::Core;
use super::entry;
use super::reader::Reader;
use crate::key_index::KeyIndex;
use crate::model::{LogIndex, NodeId};
use crate::replication::{CatchUp, Envelope, Fitness, Group, Note};

pub struct Replica {
    core: Rc<Core>,
    group: Rc<Group>,
    reader: Reader,
    /// An entry up to which there may be erasures that are not done.
    last_erase: Cell<Option<LogIndex>>,
    vitals: Vitals,
    transfer: Rc<SnapshotTransfer>,
    source: Rc<SnapshotSource>,
}

impl Replica {
    pub fn new(
        core: &Rc<Core>,
        group: Rc<Group>,
        reader: &Reader,
        keys: &Rc<KeyIndex>,
        checkpointer: &Rc<Checkpointer>,
    ) -> Self {
        Self {
            core: core.clone(),
            reader: reader.clone(),
            // What it has yet to apply may hold one.
            last_erase: Cell::new(Some(core.log.accepted().index)),
            vitals: Vitals::new(reader, keys),
            transfer: SnapshotTransfer::new(core, &group, reader, checkpointer),
            source: SnapshotSource::new(core, &group, reader),
            group,
        }
    }

    pub fn group(&self) -> &Rc<Group> {
        &self.group
    }

    pub fn receive(&self, from: NodeId, Envelope { note, frames, .. }: Envelope) {
        let shared = &self.core.shared;
        // The last of the reserve is for the checkpoints that free space.
        let is_full =
            !self.core.is_internal && shared.store.free_bytes() < shared.min_free_bytes / 4;
        match note {
            Note::Raft(_) if is_full && !frames.is_empty() => {}
            Note::Raft(note) => {
                if let Some(erase) = frames.iter().rfind(|frame| entry::is_erase(frame)) {
                    self.last_erase.set(Some(erase.header.index));
                    self.group.set_erasing(true);
                }
                self.group.receive(from, note, &frames);
            }
            Note::CatchUp(CatchUp::Behind) => self.transfer.hear_behind(from),
            Note::CatchUp(CatchUp::Pull(cursor)) => self.source.hear_pull(from, cursor),
            Note::CatchUp(CatchUp::Part { from, to, end }) => {
                self.transfer.hear_part(from..to, frames, end);
            }
        }
    }

    /// Tells the group how fit this replica is, whatever its disk as a whole is like.
    pub fn judge_fitness(&self, now: Duration) -> Fitness {
        if let Some(error) = self.group.take_read_error() {
            self.core.complain(error);
        }
        if let Some(index) = self.last_erase.get() {
            let is_done = self
                .reader
                .has_erased_through(index.min(self.core.log.accepted().index));
            self.last_erase.set(Some(index).filter(|_| !is_done));
            self.group.set_erasing(!is_done);
        }
        let fitness = self.vitals.tick(&self.core, now);
        self.group.set_fitness(fitness);
        fitness
    }
}
