//! How one shard's memory for records is shared between consumers.
//!
//! A response holds its memory until it has been written, so what a consumer costs depends on how
//! fast it reads. Each connection has a *proven* size: what it has been seen to take promptly. Up to
//! that it is served from a lane that nobody holds for long. Anything larger is a risk, and is taken
//! only in the other two lanes. Slow consumers therefore wait for each other, and for nobody else.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::runtime::{Budget, Reservation};

/// A response that is written within this time was taken promptly.
const PROMPT: Duration = Duration::from_millis(250);
/// Every connection is trusted with this much. The kernel's buffer takes it at once.
const LEAST_BYTES: usize = 32 << 10;
/// What a connection may try in the trial lane.
const TRIAL_BYTES: usize = 1 << 20;
/// What a connection may try while memory is plentiful, before it has proven anything.
const OPENING_BYTES: usize = 4 << 20;

/// A larger batch is read only into room that was reserved for one of its size.
pub const ORDINARY_BATCH_BYTES: usize = 2 << 20;

pub struct Lanes {
    /// For anyone. Each takes a part of what is free, so responses shrink as it fills.
    open: Rc<Budget>,
    /// For connections that have never lagged, to prove a size when the open lane is full.
    trial: Rc<Budget>,
    /// For proven sizes.
    swift: Rc<Budget>,
}

/// How one connection takes its responses.
#[derive(Clone, Default)]
pub struct Appetite {
    proven_bytes: Cell<usize>,
    has_lagged: Cell<bool>,
    /// The size of the response that is being written, and when it was ready.
    sending: Cell<Option<(usize, Duration)>>,
}

/// Room for one read.
pub struct Grant {
    pub memory: Reservation,
    pub max_bytes: usize,
    /// A first batch is read whatever its size. One beyond this must move to [`Lanes::for_risk`].
    pub tolerated_bytes: usize,
}

impl Appetite {
    pub fn note_ready(&self, bytes: usize, now: Duration) {
        self.sending.set(Some((bytes, now)));
    }

    pub fn note_written(&self, now: Duration) {
        let Some((bytes, ready)) = self.sending.take() else {
            return;
        };
        if now - ready <= PROMPT {
            self.proven_bytes.update(|proven| proven.max(bytes));
        } else if bytes > LEAST_BYTES {
            let part = PROMPT.div_duration_f64(now - ready);
            self.proven_bytes.set((bytes as f64 * part) as usize);
            self.has_lagged.set(true);
        }
    }

    fn proven_bytes(&self) -> usize {
        self.proven_bytes.get().max(LEAST_BYTES)
    }

    /// The most that it is offered even when memory is plentiful.
    fn next_bytes(&self) -> usize {
        match self.has_lagged.get() {
            true => 2 * self.proven_bytes(),
            false => OPENING_BYTES.max(8 * self.proven_bytes()),
        }
    }
}

impl Lanes {
    pub fn new(bytes: usize) -> Self {
        let share = |percent: usize| Budget::new(bytes / 100 * percent);
        Self {
            open: share(50),
            trial: share(20),
            swift: share(30),
        }
    }

    pub fn budgets(&self) -> [&Budget; 3] {
        [&self.open, &self.trial, &self.swift]
    }

    /// Room for up to `wanted_bytes`, in a read whose first batches may come to `batch_bytes`.
    pub async fn grant(
        &self,
        appetite: &Appetite,
        wanted_bytes: usize,
        batch_bytes: usize,
    ) -> Grant {
        let wanted = wanted_bytes.min(appetite.next_bytes());
        let room = |lane: &Budget, bytes: usize| bytes.max(batch_bytes.min(lane.capacity() / 3));
        let risk = |lane: &Rc<Budget>, max_bytes: usize| {
            Some(Grant {
                memory: lane.try_reserve(room(lane, max_bytes))?,
                max_bytes,
                tolerated_bytes: usize::MAX,
            })
        };
        let proven = appetite.proven_bytes();
        let safe = wanted.min(proven).min(self.swift.capacity() / 3);
        let free = self.open.capacity().saturating_sub(self.open.used());
        let (open, trial) = (wanted.min(free / 3 * 2), wanted.min(TRIAL_BYTES));
        let trial = trial.min(self.trial.capacity() / 3);
        if open >= safe
            && let Some(grant) = risk(&self.open, open)
        {
            return grant;
        }
        if trial > safe
            && !appetite.has_lagged.get()
            && let Some(grant) = risk(&self.trial, trial)
        {
            return grant;
        }
        Grant {
            memory: self.swift.reserve(room(&self.swift, safe)).await,
            max_bytes: safe,
            tolerated_bytes: 2 * proven,
        }
    }

    /// For a read that cannot be taken back, so that its room must hold whatever first batch it finds.
    pub async fn grant_binding(
        &self,
        appetite: &Appetite,
        wanted_bytes: usize,
        batch_bytes: usize,
    ) -> Grant {
        if batch_bytes <= ORDINARY_BATCH_BYTES.max(self.swift.capacity() / 3) {
            return self.grant(appetite, wanted_bytes, batch_bytes).await;
        }
        Grant {
            memory: self.for_risk(appetite).reserve(batch_bytes).await,
            max_bytes: wanted_bytes.min(appetite.next_bytes()).min(batch_bytes),
            tolerated_bytes: usize::MAX,
        }
    }

    /// Where a connection waits if even one batch is more than it has proven.
    pub fn for_risk(&self, appetite: &Appetite) -> &Rc<Budget> {
        match appetite.has_lagged.get() {
            true => &self.open,
            false => &self.trial,
        }
    }

    /// Room that a fetch may hold while it waits for records, if memory is plentiful.
    pub fn spare(&self, bytes: usize) -> Option<Reservation> {
        let is_plentiful = self.open.used() + bytes <= self.open.capacity() / 3 * 2;
        is_plentiful.then(|| self.open.try_reserve(bytes)).flatten()
    }

    /// For a response without records.
    pub fn nothing(&self) -> Reservation {
        self.swift.charge(0)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const MIB: usize = 1 << 20;

    fn after(bytes: usize, took_ms: u64) -> Appetite {
        let appetite = Appetite::default();
        appetite.note_ready(bytes, Duration::ZERO);
        appetite.note_written(Duration::from_millis(took_ms));
        appetite
    }

    fn grant(lanes: &Lanes, appetite: &Appetite) -> Grant {
        let grant = lanes.grant(appetite, 50 * MIB, MIB).now_or_never();
        grant.expect("there is no wait")
    }

    #[test]
    fn a_response_follows_the_speed_of_its_consumer() {
        let lanes = Lanes::new(300 * MIB);
        let size = |appetite| grant(&lanes, &appetite).max_bytes;
        assert_eq!(size(Appetite::default()), 4 * MIB);
        assert_eq!(size(after(4 * MIB, 10)), 32 * MIB);
        assert_eq!(size(after(4 * MIB, 16_000)), 128 << 10);
    }

    #[test]
    fn no_number_of_slow_consumers_leaves_a_fast_one_waiting() {
        let (lanes, mut held) = (Lanes::new(30 * MIB), Vec::new());
        for slow in [Appetite::default(), after(MIB, 4000)] {
            for _ in 0..1000 {
                // Each finds a batch of 1 MiB, and never finishes reading it.
                let mut grant = grant(&lanes, &slow);
                grant.memory.resize(grant.max_bytes.max(MIB));
                held.extend(match MIB <= grant.tolerated_bytes {
                    true => Some(grant.memory),
                    false => lanes.for_risk(&slow).try_reserve(MIB),
                });
            }
        }
        assert!(held.iter().map(Reservation::bytes).sum::<usize>() <= 21 * MIB);
        assert_eq!(grant(&lanes, &after(2 * MIB, 10)).max_bytes, 2 * MIB);
        assert_eq!(grant(&lanes, &Appetite::default()).max_bytes, LEAST_BYTES);
    }

    #[test]
    fn a_newcomer_proves_itself_without_waiting_for_those_known_to_be_slow() {
        let (lanes, slow) = (Lanes::new(30 * MIB), after(MIB, 4000));
        let _full = lanes.for_risk(&slow).charge(15 * MIB);
        assert_eq!(grant(&lanes, &slow).max_bytes, 64 << 10);
        assert_eq!(grant(&lanes, &Appetite::default()).max_bytes, MIB);
    }
}
