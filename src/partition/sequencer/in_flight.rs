//! What the sequencer knows of the entries that are not applied yet, so that a condition need not wait for them.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use crate::lifetime::{Instructions, Keyed};
use crate::model::LogIndex;
use crate::runtime::Reservation;
use crate::storage::FrameHeader;

pub(super) struct KnownBatch {
    pub place: FrameHeader,
    /// Of a transactional batch.
    pub transaction: Option<i64>,
    /// Without those that are sure to be dropped as duplicates. Each says whether it is sure to stay.
    pub records: Vec<(Keyed, bool)>,
    pub instructions: Option<Arc<Instructions>>,
    pub _memory: Reservation,
}

#[derive(Default)]
pub(super) struct InFlight {
    batches: VecDeque<Rc<KnownBatch>>,
    /// The last entry of which nothing is known.
    last_unknown: LogIndex,
}

impl InFlight {
    #[inline]
    pub fn note_unknown(&mut self, index: LogIndex) {
        self.last_unknown = index;
    }

    pub fn last_unknown(&self) -> LogIndex {
        self.last_unknown
    }

    pub fn note_batch(&mut self, batch: KnownBatch) {
        self.batches.push_back(Rc::new(batch));
    }

    pub fn forget_through(&mut self, done: LogIndex) {
        let applied = self.batches.partition_point(|it| it.place.index <= done);
        self.batches.drain(..applied);
    }

    /// The batches after this entry.
    pub fn after(&self, index: LogIndex) -> impl Iterator<Item = &Rc<KnownBatch>> {
        let from = self.batches.partition_point(|it| it.place.index <= index);
        self.batches.range(from..)
    }
}
