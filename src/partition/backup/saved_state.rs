//! The state that came with a backup, which says what of the backup's frames has ended since they were copied.

use std::ops::Range;

use crate::lifetime::Verdict;
use crate::model::Offset;
use crate::partition::entry::{self, Entry};
use crate::partition::state::State;
use crate::record::{BatchError, Edit, MAX_INFLATED_BYTES, Record};
use crate::storage::{Frame, StoredFrame};

pub struct SavedState(pub(super) State);

impl SavedState {
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (state, rest) = State::take_stored(bytes)?;
        rest.is_empty().then_some(Self(state))
    }

    pub fn live_records(&self) -> u64 {
        let all = Offset(0)..self.0.applied.offset;
        self.0.lifetimes.count_deliverable(all)
    }

    /// How many records among these offsets a copy must hold. Those that have not settled all count.
    pub fn count_needed(&self, Range { start, end }: Range<Offset>) -> u64 {
        let split = self.0.settled.offset.clamp(start, end);
        self.0.lifetimes.liveness().count_live(start..split) + (end - split) as u64
    }

    /// The frame without its ended records, as a sweep would leave it.
    pub fn sift(&self, frame: StoredFrame) -> Result<Option<Frame>, BatchError> {
        let (header, liveness) = (frame.header, self.0.lifetimes.liveness());
        match liveness.verdict(header.offsets(), header.record_count) {
            _ if header.index > self.0.settled.index => return Ok(Some(frame.into())),
            Verdict::Skip => return Ok(None),
            Verdict::AsStored => return Ok(Some(frame.into())),
            Verdict::Rewrite => {}
        }
        let Entry::Batch(batch, mut head) = Entry::decode(&frame)? else {
            return Err(BatchError::Malformed("a live record is in no batch"));
        };
        let edit = |record: &Record| match liveness.is_live(record.offset) {
            true => Edit::Keep,
            false => Edit::Drop,
        };
        let survivors = batch
            .records(MAX_INFLATED_BYTES)?
            .rewrite(batch.header.codec, edit)?;
        (head.ttls).retain(|ttl| liveness.is_live(header.base_offset + i64::from(ttl.record)));
        Ok(survivors.map(|batch| entry::batch_frame(header, &batch, &[], &head.ttls)))
    }
}
