//! Reads a queue's next records and locks them.
//!
//! Only offsets that are live at that moment are locked. So a record that has ended is not
//! delivered, though it was released or its lock timed out, and it counts against no limit.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::queue::Queue;
use super::window::{Acquired, Lock, Window};
use crate::model::{ApiError, ErrorCode, Offset};
use crate::partition::{FetchQuery, Fetched};
use crate::record::{self, Batch, BatchHeader};

/// The least that is read at once, and so what is read before the size of a record is known.
const LEAST_READ_BYTES: usize = 32 << 10;
/// The records that are to be delivered again may lie far apart.
const READS_PER_FETCH: usize = 8;

/// What one fetch may still take. A batch is not cut to fit, so the last may pass either limit.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub records: usize,
    pub bytes: usize,
    /// Nothing has been taken yet, so a first batch is taken whatever its size.
    pub is_untouched: bool,
}

/// Whole batches, and the offsets in them that are the worker's.
#[derive(Debug, Default)]
pub struct Delivery {
    pub batches: Vec<Bytes>,
    pub acquired: Vec<Acquired>,
}

impl Allowance {
    pub fn is_spent(&self) -> bool {
        self.records == 0 || (self.bytes == 0 && !self.is_untouched)
    }
}

impl Queue {
    pub async fn acquire(
        &self,
        holder: &Arc<str>,
        allowance: &mut Allowance,
    ) -> Result<Delivery, ApiError> {
        let _turn = self.reading.lock().await;
        let (mut delivery, mut from) = (Delivery::default(), Offset(0));
        for _ in 0..READS_PER_FETCH {
            let log_start = self.partition.marks().log_start;
            self.change(|window| window.pass(Offset(0)..log_start));
            let Some(offset) = self.wanted(from).filter(|_| !allowance.is_spent()) else {
                break;
            };
            let likely_bytes = allowance.records.saturating_mul(self.record_bytes.get());
            let max_bytes = likely_bytes.saturating_add(LEAST_READ_BYTES);
            let query = FetchQuery {
                offset,
                max_bytes: max_bytes.min(allowance.bytes),
                at_least_one: allowance.is_untouched,
                max_batch_bytes: usize::MAX,
                committed_only: self.config.borrow().share_committed_only,
            };
            let fetched = match self.partition.fetch(query).await.map_err(ApiError::from) {
                Ok(fetched) if !fetched.batches.is_empty() && self.check_open().is_ok() => fetched,
                Err(error)
                    if error.code != ErrorCode::OffsetOutOfRange && delivery.batches.is_empty() =>
                {
                    return Err(error);
                }
                // The log's start has just moved, or there is enough to answer with.
                _ => break,
            };
            let lock = Lock {
                holder: holder.clone(),
                until: self.now() + self.config.borrow().share_record_lock_duration,
            };
            let take = |window: &mut _| {
                self.take(window, (offset, fetched), &lock, (allowance, &mut delivery))
            };
            from = self.change(take).unwrap_or(offset);
        }
        Ok(delivery)
    }

    /// Goes through what was read from `at` on, and gives the offset that it got to.
    fn take(
        &self,
        window: &mut Window,
        (mut at, fetched): (Offset, Fetched),
        lock: &Lock,
        (allowance, delivery): (&mut Allowance, &mut Delivery),
    ) -> Offset {
        let mut aborts = Aborts(fetched.aborted);
        for bytes in fetched.batches {
            let Some(header) = BatchHeader::peek(&bytes).filter(|_| !allowance.is_spent()) else {
                break;
            };
            let (end, mut taken) = (header.last_offset() + 1, 0);
            if aborts.is_deliverable(&header, &bytes) {
                let next_run = |at: Offset| {
                    self.partition
                        .first_live_run(at.max(header.base_offset)..end)
                };
                while let Some(run) = next_run(at) {
                    window.pass(at..run.start);
                    at = run.end;
                    taken += window.acquire(run, lock, &mut delivery.acquired);
                    if window.is_full_before(at) {
                        break;
                    }
                }
            }
            if taken > 0 {
                self.record_bytes
                    .set(bytes.len() / header.record_count.max(1) as usize);
                allowance.records = allowance.records.saturating_sub(taken);
                allowance.bytes = allowance.bytes.saturating_sub(bytes.len());
                allowance.is_untouched = false;
                delivery.batches.push(bytes);
            }
            if window.is_full_before(at) {
                break;
            }
            window.pass(Range { start: at, end });
            at = at.max(end);
        }
        at
    }
}

/// The producer and first offset of each aborted transaction whose end has not been reached.
struct Aborts(Vec<(i64, Offset)>);

impl Aborts {
    /// Takes each batch in turn.
    fn is_deliverable(&mut self, header: &BatchHeader, bytes: &Bytes) -> bool {
        let covers = |&(producer, first): &(i64, Offset)| {
            producer == header.producer_id && first <= header.base_offset
        };
        let is_aborted = header.is_transactional() && self.0.iter().any(covers);
        let ends = || Batch::parse(bytes.clone()).and_then(|it| record::read_transaction_end(&it));
        if is_aborted && header.is_control() && ends().is_ok() {
            self.0.retain(|it| !covers(it));
        }
        !is_aborted && !header.is_control()
    }
}
