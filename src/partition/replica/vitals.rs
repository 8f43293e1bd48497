//! Judges, at each tick, how fit one replica is to lead.
//!
//! A wait is counted in ticks and not in time, so that a process that was paused does not blame its disk.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::key_index::KeyIndex;
use crate::model::LogIndex;
use crate::partition::core::Core;
use crate::partition::reader::Reader;
use crate::replication::Fitness;

/// A write that is still under way at this many ticks, about 4 s, hangs.
pub const HUNG_TICKS: u32 = 8;
/// A disk counts as ailing for this long after its last trouble.
pub const CONVALESCENCE: Duration = Duration::from_secs(5);

/// What the last tick saw.
pub struct Vitals {
    reader: Reader,
    keys: Rc<KeyIndex>,
    durable: Cell<LogIndex>,
    /// For how many ticks a write has been waiting at that entry.
    stalled_ticks: Cell<u32>,
    committed: Cell<LogIndex>,
    done: Cell<LogIndex>,
}

impl Vitals {
    pub fn new(reader: &Reader, keys: &Rc<KeyIndex>) -> Self {
        Self {
            reader: reader.clone(),
            keys: keys.clone(),
            durable: Cell::default(),
            stalled_ticks: Cell::new(0),
            committed: Cell::default(),
            done: Cell::default(),
        }
    }

    pub fn tick(&self, core: &Core, now: Duration) -> Fitness {
        let (durable, done) = (core.log.durable().index, self.reader.done());
        let is_stalled =
            self.durable.replace(durable) == durable && durable < core.log.accepted().index;
        (self.stalled_ticks).update(|ticks| ticks.saturating_add(1) * u32::from(is_stalled));
        let is_hung = self.stalled_ticks.get() >= HUNG_TICKS;
        if is_hung {
            core.note_failure();
        }

        let is_behind = done < self.committed.replace(core.commit.committed());
        // The key index is made between two entries, with the turn to fold.
        let is_held_up = self.done.replace(done) == done && core.turns.is_folding();
        match () {
            () if is_hung => Fitness::Hung,
            () if is_behind || is_held_up || self.keys.damage().is_some() => Fitness::Unready,
            () if core.is_damaged() => Fitness::Damaged,
            () if core.failed_at().is_some_and(|at| now < at + CONVALESCENCE) => Fitness::Ailing,
            () => Fitness::Fit,
        }
    }
}
