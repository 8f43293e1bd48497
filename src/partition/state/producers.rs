//! What a partition remembers of idempotent and transactional producers.
//!
//! It outlives their records, so that a purge or a compaction does not make a producer unknown.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::model::{Offset, Producer};
use crate::partition::error::{ProducerFault, WriteError};
use crate::record::BatchHeader;

/// As many as a Kafka producer may have in flight.
const REMEMBERED_BATCHES: usize = 5;

/// This is a stored format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SeenBatch {
    first_sequence: i32,
    last_sequence: i32,
    pub base_offset: Offset,
    pub max_timestamp: i64,
}

#[derive(Clone, Debug)]
pub struct ProducerState {
    epoch: i16,
    /// `None` for a producer that is new here or was forgotten, which may start anywhere.
    next_sequence: Option<i32>,
    batches: SmallVec<[SeenBatch; REMEMBERED_BATCHES]>,
    /// Whether the coordinator has added this partition to its transaction.
    in_transaction: bool,
    coordinator_epoch: i32,
    last_seen_ms: i64,
}

/// One row of DescribeProducers.
#[derive(Clone, Debug, PartialEq)]
pub struct ProducerSummary {
    pub producer: Producer,
    pub last_sequence: i32,
    pub last_timestamp: i64,
    pub coordinator_epoch: i32,
    pub transaction_start: Option<Offset>,
}

/// What an entry does to its producer.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    Batch(&'a BatchHeader, Offset),
    Begin { coordinator_epoch: i32 },
    End { coordinator_epoch: i32 },
}

impl Default for ProducerState {
    fn default() -> Self {
        Self {
            epoch: -1,
            next_sequence: None,
            batches: SmallVec::new(),
            in_transaction: false,
            coordinator_epoch: -1,
            last_seen_ms: 0,
        }
    }
}

fn sequence_after(sequence: i32, count: i32) -> i32 {
    sequence.wrapping_add(count) & i32::MAX
}

impl ProducerState {
    /// The earlier copy of this batch, if it is a retry.
    pub fn retried(&self, batch: &BatchHeader) -> Option<SeenBatch> {
        let last = sequence_after(batch.base_sequence, batch.last_offset_delta);
        let same = |seen: &&SeenBatch| {
            (self.epoch, seen.first_sequence, seen.last_sequence)
                == (batch.producer_epoch, batch.base_sequence, last)
        };
        self.batches.iter().find(same).copied()
    }

    /// Whether any batch of its has been stored, so that the next must follow that.
    pub fn has_sequence(&self) -> bool {
        self.next_sequence.is_some()
    }

    pub fn is_in_transaction(&self, epoch: i16) -> bool {
        self.in_transaction && epoch == self.epoch
    }

    /// Whether the step is part of what has happened already.
    pub fn is_done(&self, producer: Producer, step: Step) -> bool {
        producer.epoch == self.epoch
            && match step {
                Step::Batch(..) => false,
                // A newer coordinator must leave its mark, which fences the older.
                Step::Begin { coordinator_epoch } | Step::End { coordinator_epoch }
                    if coordinator_epoch > self.coordinator_epoch =>
                {
                    false
                }
                Step::Begin { .. } => self.in_transaction,
                Step::End { .. } => !self.in_transaction,
            }
    }

    pub fn check(&self, producer: Producer, step: Step) -> Result<(), WriteError> {
        let fault = self.fault(producer.epoch, step);
        fault.map_or(Ok(()), |fault| {
            Err(WriteError::Producer { producer, fault })
        })
    }

    fn fault(&self, epoch: i16, step: Step) -> Option<ProducerFault> {
        if self.has_replaced(epoch, step) {
            let (sent, current) = (epoch, self.epoch);
            return Some(ProducerFault::Fenced { sent, current });
        }
        match step {
            Step::Begin { coordinator_epoch } | Step::End { coordinator_epoch } => {
                let is_stale = coordinator_epoch < self.coordinator_epoch;
                is_stale.then_some(ProducerFault::CoordinatorFenced)
            }
            Step::Batch(batch, _) => {
                if batch.transactional && !self.is_in_transaction(epoch) {
                    return Some(ProducerFault::NotInTransaction);
                }
                if self.in_transaction && !batch.transactional {
                    return Some(ProducerFault::OutsideTransaction);
                }
                // The broker's own batches have no sequence.
                let (sent, due) = (batch.base_sequence, self.expected_sequence(epoch)?);
                (sent >= 0 && sent != due).then_some(ProducerFault::OutOfSequence { sent, due })
            }
        }
    }

    /// A producer without a transactional id raises its own epoch, and goes on from 32,767 to 0.
    fn has_replaced(&self, epoch: i16, step: Step) -> bool {
        match step {
            Step::Batch(batch, _)
                if !batch.transactional && self.epoch >= 0 && self.coordinator_epoch < 0 =>
            {
                (1..1 << 14).contains(&(self.epoch.wrapping_sub(epoch) & i16::MAX))
            }
            _ => epoch < self.epoch,
        }
    }

    fn expected_sequence(&self, epoch: i16) -> Option<i32> {
        let is_new_epoch = epoch != self.epoch;
        self.next_sequence
            .map(|next| if is_new_epoch { 0 } else { next })
    }

    pub fn advance(&mut self, producer: Producer, step: Step, now_ms: i64) {
        if producer.epoch != self.epoch {
            self.next_sequence = self.expected_sequence(producer.epoch);
            self.epoch = producer.epoch;
            self.batches.clear();
        }
        self.last_seen_ms = now_ms;
        match step {
            Step::Begin { coordinator_epoch } | Step::End { coordinator_epoch } => {
                self.in_transaction = matches!(step, Step::Begin { .. });
                self.coordinator_epoch = coordinator_epoch;
            }
            Step::Batch(batch, _) if batch.base_sequence < 0 => {}
            Step::Batch(batch, base_offset) => {
                let last_sequence = sequence_after(batch.base_sequence, batch.last_offset_delta);
                self.next_sequence = Some(sequence_after(last_sequence, 1));
                if self.batches.len() >= REMEMBERED_BATCHES {
                    self.batches.remove(0);
                }
                self.batches.push(SeenBatch {
                    first_sequence: batch.base_sequence,
                    last_sequence,
                    base_offset,
                    max_timestamp: batch.max_timestamp,
                });
            }
        }
    }

    pub fn summary(&self, id: i64, transaction_start: Option<Offset>) -> ProducerSummary {
        let last = self.batches.last();
        ProducerSummary {
            producer: Producer {
                id,
                epoch: self.epoch,
            },
            last_sequence: last.map_or(-1, |batch| batch.last_sequence),
            last_timestamp: last.map_or(self.last_seen_ms, |batch| batch.max_timestamp),
            coordinator_epoch: self.coordinator_epoch,
            transaction_start,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredProducers {
    producers: Vec<StoredProducer>,
    oldest_ms: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct StoredProducer {
    id: i64,
    epoch: i16,
    next_sequence: Option<i32>,
    batches: SmallVec<[SeenBatch; REMEMBERED_BATCHES]>,
    in_transaction: bool,
    coordinator_epoch: i32,
    last_seen_ms: i64,
}

impl From<StoredProducers> for Producers {
    fn from(stored: StoredProducers) -> Self {
        let working = |stored: StoredProducer| {
            let state = ProducerState {
                epoch: stored.epoch,
                next_sequence: stored.next_sequence,
                batches: stored.batches,
                in_transaction: stored.in_transaction,
                coordinator_epoch: stored.coordinator_epoch,
                last_seen_ms: stored.last_seen_ms,
            };
            (stored.id, state)
        };
        Self {
            by_id: stored.producers.into_iter().map(working).collect(),
            oldest_ms: stored.oldest_ms,
        }
    }
}

/// The producers as of the last entry applied.
#[derive(Default)]
pub struct Producers {
    pub by_id: FxHashMap<i64, ProducerState>,
    /// No producer outside a transaction has been idle since before this.
    pub oldest_ms: Option<i64>,
}

impl Producers {
    pub fn to_stored(&self) -> StoredProducers {
        let stored = |(&id, state): (&i64, &ProducerState)| StoredProducer {
            id,
            epoch: state.epoch,
            next_sequence: state.next_sequence,
            batches: state.batches.clone(),
            in_transaction: state.in_transaction,
            coordinator_epoch: state.coordinator_epoch,
            last_seen_ms: state.last_seen_ms,
        };
        StoredProducers {
            producers: self.by_id.iter().map(stored).collect(),
            oldest_ms: self.oldest_ms,
        }
    }

    pub fn advance(&mut self, producer: Producer, step: Step, now_ms: i64) {
        let state = self.by_id.entry(producer.id).or_default();
        state.advance(producer, step, now_ms);
        self.oldest_ms.get_or_insert(now_ms);
    }

    pub fn expire(&mut self, idle_since_ms: i64) {
        let stays =
            |state: &ProducerState| state.in_transaction || state.last_seen_ms > idle_since_ms;
        self.by_id.retain(|_, state| stays(state));
        self.by_id.shrink_to_fit();
        let idle = self.by_id.values().filter(|state| !state.in_transaction);
        self.oldest_ms = idle.map(|state| state.last_seen_ms).min();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ApiError, ErrorCode};

    fn batch(epoch: i16, base_sequence: i32, count: i32) -> BatchHeader {
        BatchHeader {
            producer_id: 7,
            producer_epoch: epoch,
            base_sequence,
            last_offset_delta: count - 1,
            ..BatchHeader::default()
        }
    }

    fn send(state: &mut ProducerState, batch: BatchHeader) -> Result<(), ErrorCode> {
        let (producer, step) = (batch.producer().unwrap(), Step::Batch(&batch, Offset(0)));
        state
            .check(producer, step)
            .map_err(|error| ApiError::from(error).code)?;
        state.advance(producer, step, 0);
        Ok(())
    }

    #[test]
    fn an_unknown_producer_starts_anywhere_and_sequences_wrap() {
        let state = &mut ProducerState::default();
        assert_eq!(send(state, batch(3, i32::MAX - 1, 4)), Ok(()));
        assert_eq!(
            send(state, batch(3, 3, 1)),
            Err(ErrorCode::OutOfOrderSequenceNumber)
        );
        assert_eq!(send(state, batch(3, 2, 1)), Ok(()));
        assert!(state.retried(&batch(3, i32::MAX - 1, 4)).is_some());
    }

    #[test]
    fn a_new_epoch_starts_at_zero_and_fences_the_old() {
        let state = &mut ProducerState::default();
        send(state, batch(0, 0, 5)).unwrap();
        assert_eq!(
            send(state, batch(1, 5, 1)),
            Err(ErrorCode::OutOfOrderSequenceNumber)
        );
        assert_eq!(send(state, batch(1, 0, 1)), Ok(()));
        assert_eq!(
            send(state, batch(0, 5, 1)),
            Err(ErrorCode::InvalidProducerEpoch)
        );
    }

    #[test]
    fn an_epoch_that_has_wrapped_fences_the_highest() {
        let state = &mut ProducerState::default();
        for epoch in [30_000, i16::MAX, 2] {
            assert_eq!(send(state, batch(epoch, 0, 1)), Ok(()));
        }
        let stale = send(state, batch(i16::MAX, 1, 1));
        assert_eq!(stale, Err(ErrorCode::InvalidProducerEpoch));
    }

    #[test]
    fn a_newer_coordinator_fences_what_the_older_still_has_on_its_way() {
        let producer = Producer { id: 7, epoch: 0 };
        let begin = |coordinator_epoch| Step::Begin { coordinator_epoch };
        let end = |coordinator_epoch| Step::End { coordinator_epoch };
        for (newer, late) in [(begin(2), end(1)), (end(2), begin(1))] {
            let state = &mut ProducerState::default();
            state.advance(producer, end(1), 0);
            assert!(!state.is_done(producer, newer));
            state.advance(producer, newer, 0);
            let refusal = ApiError::from(state.check(producer, late).unwrap_err());
            assert_eq!(refusal.code, ErrorCode::TransactionCoordinatorFenced);
        }
    }

    #[test]
    fn the_last_five_batches_are_remembered() {
        let state = &mut ProducerState::default();
        (0..6).for_each(|n| send(state, batch(0, n, 1)).unwrap());
        let known: Vec<_> = (0..6)
            .map(|n| state.retried(&batch(0, n, 1)).is_some())
            .collect();
        assert_eq!(known, [false, true, true, true, true, true]);
    }
}
