//! The notes that a partition's parts leave for its cleaner, which they cannot call.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

#[derive(Default)]
pub struct Agenda {
    /// Nothing is due before this uptime, unless the partition changes.
    next_look: Cell<Duration>,
    /// When the first record ended that no segment has been marked for yet.
    ended_since_ms: Cell<Option<i64>>,
    wants_checkpoint: Cell<bool>,
    sweep_holds: Cell<usize>,
}

/// No sweep starts until this is dropped.
pub struct SweepHold(Rc<Agenda>);

impl Agenda {
    pub fn look_again(&self) {
        self.look_at(Duration::ZERO);
    }

    pub fn look_at(&self, uptime: Duration) {
        self.next_look.set(uptime);
    }

    pub fn next_look(&self) -> Duration {
        self.next_look.get()
    }

    pub fn note_ending(&self, time_ms: i64) {
        let earliest = |since: Option<i64>| Some(since.map_or(time_ms, |since| since.min(time_ms)));
        self.ended_since_ms.update(earliest);
    }

    pub fn take_first_ending(&self) -> Option<i64> {
        self.ended_since_ms.take()
    }

    pub fn request_checkpoint(&self) {
        self.wants_checkpoint.set(true);
    }

    pub fn note_checkpoint(&self) {
        self.wants_checkpoint.set(false);
    }

    pub fn wants_checkpoint(&self) -> bool {
        self.wants_checkpoint.get()
    }

    pub fn hold_sweeps(self: &Rc<Self>) -> SweepHold {
        self.sweep_holds.update(|holds| holds + 1);
        SweepHold(self.clone())
    }

    pub fn are_sweeps_held(&self) -> bool {
        self.sweep_holds.get() > 0
    }
}

impl Drop for SweepHold {
    fn drop(&mut self) {
        self.0.sweep_holds.update(|holds| holds - 1);
        self.0.look_again();
    }
}
