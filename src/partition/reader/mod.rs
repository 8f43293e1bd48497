//! Reads a partition's log through its ended set. It never changes the fold, so any number run at once.

mod batches;
mod expiry;
mod explain;
mod fetch;
mod keyed;
mod loads;
mod lookup;
mod walk;

use std::cell::Ref;
use std::ops::Range;
use std::rc::Rc;

pub use explain::Evidence;
pub use fetch::{FetchQuery, Fetched};
pub use loads::Load;
pub use lookup::TimeQuery;

use super::core::Core;
use super::state::{State, StateCell};
use super::{Unavailable, Watermarks};
use crate::lifetime::Verdict;
use crate::model::{LeaderEpoch, LogIndex, Offset};
use crate::storage::StoredFrame;

#[derive(Clone)]
pub struct Reader {
    core: Rc<Core>,
    state: StateCell,
}

impl Reader {
    pub fn new(core: &Rc<Core>, state: &StateCell) -> Self {
        let (core, state) = (core.clone(), state.clone());
        Self { core, state }
    }

    /// Without the turn to fold, it may be in the middle of an entry.
    #[inline]
    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// The last entry that may be acknowledged.
    pub fn done(&self) -> LogIndex {
        self.state.done()
    }

    pub fn marks(&self) -> Watermarks {
        self.state().marks()
    }

    /// The epoch in which this node leads the partition, if it may serve reads.
    pub fn leader_epoch(&self) -> Result<LeaderEpoch, Unavailable> {
        self.core.check_alive()?;
        let epoch = self.core.commit.reading_epoch(self.done());
        epoch.ok_or(Unavailable::NotLeader)
    }

    #[inline]
    pub fn is_live(&self, offset: Offset) -> bool {
        self.state().lifetimes.liveness().is_live(offset)
    }

    pub fn next_live(&self, from: Offset) -> Offset {
        self.state().lifetimes.liveness().next_live(from)
    }

    pub fn count_live(&self, offsets: Range<Offset>) -> u64 {
        self.state().lifetimes.liveness().count_live(offsets)
    }

    fn verdict(&self, frame: &StoredFrame) -> Verdict {
        let state = self.state();
        let liveness = state.lifetimes.liveness();
        liveness.verdict(frame.header.offsets(), frame.header.record_count)
    }
}
