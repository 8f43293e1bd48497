//! One producer's batches for one partition, from their first record to their acknowledgement.
//!
//! Batches keep their sequence numbers when they are sent again, so a broker stores each once.

use std::collections::VecDeque;

use bytes::Bytes;
use smallvec::SmallVec;

use super::Workload;
use super::lifetimes::Headers;
use crate::model::{NodeId, Offset, Producer};
use crate::record::BatchBuilder;
use crate::tools::client::{ClientError, Result};

/// What a record takes in a batch beside its key and value, near enough to size buffers.
const RECORD_OVERHEAD: usize = 12;

#[derive(Default)]
pub struct Tally {
    /// When its records were due, as runs of equal times.
    pub dues: SmallVec<[(u64, u32); 2]>,
    pub records: u32,
    /// Before compression.
    pub size_bytes: usize,
}

#[derive(Default)]
pub struct BatchQueue {
    open: Option<Box<(BatchBuilder, Tally)>>,
    /// Oldest first. The first `sent` have been sent since the last failure.
    sealed: VecDeque<(Bytes, Tally)>,
    sent: usize,
    /// Answers still to come, all from `node`.
    awaited: usize,
    node: NodeId,
    /// After a failure, nothing is sent until all answers are in and this time has come.
    retry_ns: Option<u64>,
    batches: u64,
    last_size_bytes: usize,
    pub pushed: u64,
    pub acknowledged: u64,
    /// Above the last acknowledged record.
    pub end: Offset,
    /// Whether the producer's list of lanes with something to send has this one.
    pub listed: bool,
}

impl BatchQueue {
    /// Adds a record, and gives the bytes that it counts for.
    #[inline]
    pub fn push<'a>(
        &mut self,
        (workload, producer): (&'a Workload, Producer),
        (due_ns, timestamp): (u64, i64),
        (key, value): (Option<&[u8]>, &[u8]),
        mut headers: Headers<'a>,
    ) -> usize {
        let (builder, tally) = &mut **self.open.get_or_insert_with(|| {
            let room = self.last_size_bytes + self.last_size_bytes / 8;
            let mut builder = BatchBuilder::with_capacity(workload.codec, room);
            builder.producer(producer, (self.pushed % (1 << 31)) as i32);
            Box::new((builder, Tally::default()))
        });
        if tally.records == 0 && self.batches.is_multiple_of(workload.marker_every) {
            let markers = workload.markers.iter();
            headers.extend(markers.map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))));
        }
        builder.push(timestamp, key, Some(value), &headers);
        match tally.dues.last_mut() {
            Some((due, count)) if *due == due_ns => *count += 1,
            _ => tally.dues.push((due_ns, 1)),
        }
        let size = key.map_or(0, <[u8]>::len) + value.len() + RECORD_OVERHEAD;
        tally.records += 1;
        tally.size_bytes += size;
        self.pushed += 1;
        size
    }

    /// Whether the open batch has no room for another record of this size.
    #[inline]
    pub fn is_full(&self, record_bytes: usize, batch_bytes: usize) -> bool {
        let open = self.open.as_ref();
        open.is_some_and(|open| open.1.size_bytes + record_bytes > batch_bytes)
    }

    pub fn seal(&mut self) -> Result<()> {
        if let Some((builder, tally)) = self.open.take().map(|open| *open) {
            let batch = builder.finish();
            let batch = batch.map_err(|cause| ClientError::Failed(cause.to_string()))?;
            self.batches += 1;
            self.last_size_bytes = tally.size_bytes;
            self.sealed.push_back((batch, tally));
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn has_unsent(&self) -> bool {
        self.is_open() || self.sent < self.sealed.len()
    }

    /// When the next batch may go to `leader`, or `None` if answers must come first.
    pub fn ready_ns(&self, leader: NodeId, linger_ns: u64) -> Option<u64> {
        // A broker lets an unknown producer start at any sequence, so the first batch goes alone:
        // were it refused, the second could overtake it.
        let exclusive = self.retry_ns.is_some() || self.acknowledged == 0 || leader != self.node;
        if exclusive && self.awaited > 0 {
            return None;
        }
        if self.sent < self.sealed.len() {
            return Some(self.retry_ns.unwrap_or(0));
        }
        let (first_due_ns, _) = self.open.as_ref()?.1.dues.first()?;
        Some(first_due_ns + linger_ns)
    }

    /// The next batch to send and the bytes that it counts for. The lane must be ready.
    pub fn take(&mut self, leader: NodeId) -> Result<(Bytes, usize)> {
        if self.sent == self.sealed.len() {
            self.seal()?;
        }
        let (batch, tally) = &self.sealed[self.sent];
        (self.node, self.retry_ns) = (leader, None);
        self.sent += 1;
        self.awaited += 1;
        Ok((batch.clone(), tally.size_bytes))
    }

    /// Whether the next answer is to a batch that will be sent again in any case.
    pub fn has_failed(&self) -> bool {
        self.retry_ns.is_some()
    }

    /// The oldest batch in flight was stored.
    pub fn succeed(&mut self, base_offset: Offset) -> Option<Tally> {
        let (_, tally) = self.sealed.pop_front()?;
        self.awaited -= 1;
        self.sent -= 1;
        self.acknowledged += u64::from(tally.records);
        if base_offset >= Offset(0) {
            self.end = self.end.max(base_offset + i64::from(tally.records));
        }
        Some(tally)
    }

    /// The oldest batch in flight has no good answer. Gives the bytes that are unsent again.
    pub fn fail(&mut self, retry_ns: u64) -> usize {
        self.awaited -= 1;
        self.retry_ns.get_or_insert(retry_ns);
        let sent = self.sealed.iter().take(std::mem::take(&mut self.sent));
        sent.map(|(_, tally)| tally.size_bytes).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: NodeId = NodeId(1);

    fn send_one(lane: &mut BatchQueue) -> Bytes {
        let producer = Producer { id: 7, epoch: 0 };
        lane.push(
            (&Workload::default(), producer),
            (0, 0),
            (None, b"value"),
            Headers::new(),
        );
        assert_eq!(lane.ready_ns(NODE, 0), Some(0));
        lane.take(NODE).unwrap().0
    }

    #[test]
    fn after_a_failure_the_same_batches_go_again_once_all_answers_are_in() {
        let mut lane = BatchQueue::default();
        send_one(&mut lane);
        lane.succeed(Offset(0));
        let sent = [send_one(&mut lane), send_one(&mut lane)];
        lane.fail(50);
        assert_eq!(lane.ready_ns(NODE, 0), None);
        lane.fail(60);
        assert_eq!(lane.ready_ns(NodeId(2), 0), Some(50));
        assert_eq!([(); 2].map(|()| lane.take(NodeId(2)).unwrap().0), sent);
    }

    #[test]
    fn a_producers_first_batch_travels_alone() {
        let mut lane = BatchQueue::default();
        send_one(&mut lane);
        let producer = Producer { id: 7, epoch: 0 };
        lane.push(
            (&Workload::default(), producer),
            (0, 0),
            (None, b"value"),
            Headers::new(),
        );
        assert_eq!(lane.ready_ns(NODE, 0), None);
    }
}
