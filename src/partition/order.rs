//! Keeps a producer's batch from overtaking an earlier one that was refused on the same connection.
//!
//! A partition checks the sequences of a producer that it knows. One that it does not know may
//! start anywhere, so only the connection can tell that a batch is not the first. Clients take a
//! later success for the success of all batches before it.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::model::{ApiError, ErrorCode};
use crate::record::BatchHeader;
use crate::runtime::{Budget, Reservation};

/// Longer than a client retries, and shorter than a partition remembers a producer.
const MEMORY: Duration = Duration::from_secs(600);
/// The limit on connections pays for this many streams.
const FREE_STREAMS: usize = 7;
/// With its share of a table that has just doubled.
const STREAM_BYTES: usize = 3 * size_of::<(u64, Unstored)>();

/// Belongs to one connection. A *stream* is what one producer sends to one partition in one epoch.
pub struct ProducerOrder {
    hasher: RandomState,
    streams: FxHashMap<u64, Unstored>,
    memory: Reservation,
    /// Batches under way for whose streams there was no room, and until when the refusal of one counts.
    untracked: usize,
    untracked_until: Duration,
    prune_at: Duration,
}

/// The first batch of a stream that is not known to be stored.
struct Unstored {
    sequence: i32,
    /// `None` while it awaits its answer.
    refusal: Option<ErrorCode>,
    /// The last later batch that was told to retry since then.
    deferred: Option<i32>,
    until: Duration,
}

/// A batch between [`ProducerOrder::sent`] and [`ProducerOrder::answered`].
pub struct Sent {
    stream: u64,
    sequence: i32,
    is_tracked: bool,
    /// Whether an earlier batch of its stream may be missing.
    pub is_follower: bool,
}

/// Sequences wrap at 2^31.
fn is_after(sequence: i32, earlier: i32) -> bool {
    (1..1 << 30).contains(&(sequence.wrapping_sub(earlier) & i32::MAX))
}

impl ProducerOrder {
    /// It takes no more than half of the budget.
    pub fn new(budget: &Rc<Budget>) -> Self {
        Self {
            hasher: RandomState::new(),
            streams: FxHashMap::default(),
            memory: budget.charge(0),
            untracked: 0,
            untracked_until: Duration::ZERO,
            prune_at: Duration::ZERO,
        }
    }

    /// Whether a new one would do just as well.
    pub fn is_blank(&self, now: Duration) -> bool {
        self.streams.is_empty() && self.untracked == 0 && now >= self.untracked_until
    }

    /// Notes each batch as it arrives, before anything can refuse it. `now` is an uptime.
    pub fn sent(
        &mut self,
        (topic, index): (&str, i32),
        batch: &BatchHeader,
        now: Duration,
    ) -> Option<Sent> {
        let stream = self.hasher.hash_one((topic, index, batch.producer()?));
        let sequence = batch.base_sequence;
        let is_in_doubt = self.untracked > 0 || now < self.untracked_until;
        let known = self.streams.get(&stream).filter(|first| now < first.until);
        let is_follower = known.is_some_and(|first| is_after(sequence, first.sequence));
        let is_tracked = is_follower
            || known.is_some_and(|first| first.sequence == sequence)
            || self.note_first(stream, sequence, None, now);
        self.untracked += usize::from(!is_tracked);
        Some(Sent {
            stream,
            sequence,
            is_tracked,
            is_follower: is_follower || is_in_doubt && sequence != 0,
        })
    }

    /// Takes the outcomes in the order of their batches, and gives what to tell the producer.
    pub fn answered<T>(
        &mut self,
        sent: Sent,
        outcome: Result<T, ApiError>,
        now: Duration,
    ) -> Result<T, ApiError> {
        self.untracked -= usize::from(!sent.is_tracked);
        let first = self.streams.get_mut(&sent.stream);
        let Err(error) = outcome else {
            // From here on the partition knows the producer.
            if first.is_some_and(|first| !is_after(first.sequence, sent.sequence)) {
                self.streams.remove(&sent.stream);
                self.give_back_memory();
            }
            return outcome;
        };
        match first.filter(|first| is_after(sent.sequence, first.sequence)) {
            Some(first) if first.refusal.is_some() => Err(first.defer(sent.sequence, error)),
            _ => {
                if !self.note_first(sent.stream, sent.sequence, Some(error.code), now) {
                    self.untracked_until = now + MEMORY;
                }
                Err(error)
            }
        }
    }

    /// Says whether there was room.
    fn note_first(
        &mut self,
        stream: u64,
        sequence: i32,
        refusal: Option<ErrorCode>,
        now: Duration,
    ) -> bool {
        if now >= self.prune_at {
            self.prune_at = now + MEMORY / 10;
            self.streams.retain(|_, first| now < first.until);
            self.give_back_memory();
        }
        let needed_bytes = (self.streams.len() + 1).saturating_sub(FREE_STREAMS) * STREAM_BYTES;
        if needed_bytes > self.memory.bytes() && !self.streams.contains_key(&stream) {
            let budget = self.memory.budget();
            if budget.used() + STREAM_BYTES > budget.capacity() / 2 {
                return false;
            }
            self.memory.resize(needed_bytes);
        }
        let first = Unstored {
            sequence,
            refusal,
            deferred: None,
            until: now + MEMORY,
        };
        self.streams.insert(stream, first);
        true
    }

    fn give_back_memory(&mut self) {
        if self.streams.is_empty() && self.memory.bytes() > 0 {
            self.streams.shrink_to(FREE_STREAMS);
            self.memory.resize(0);
        }
    }
}

impl Unstored {
    /// librdkafka answers `OUT_OF_ORDER_SEQUENCE_NUMBER` with a new epoch, in which a batch that
    /// was stored already is stored again. So while this batch is going to be retried, a later one
    /// is told to retry too. One that comes again without it gets the plain error.
    fn defer(&mut self, sequence: i32, error: ApiError) -> ApiError {
        let is_new = self.deferred.is_none_or(|last| is_after(sequence, last));
        let code = match self.refusal.filter(ErrorCode::is_retriable) {
            _ if error.code != ErrorCode::OutOfOrderSequenceNumber || !is_new => return error,
            None => return error,
            Some(code @ (ErrorCode::KafkaStorageError | ErrorCode::NotEnoughReplicas)) => code,
            Some(_) => ErrorCode::NotLeaderOrFollower,
        };
        self.deferred = Some(sequence);
        let first = self.sequence;
        ApiError::new(
            code,
            format!("the producer's batch at sequence {first} was refused, and must come first"),
        )
    }
}

#[cfg(test)]
mod tests {
    use ErrorCode::{InvalidRecord, KafkaStorageError, OutOfOrderSequenceNumber};

    use super::*;

    const NOW: Duration = Duration::from_secs(1);

    fn send(order: &mut ProducerOrder, index: i32, base_sequence: i32) -> Sent {
        let batch = BatchHeader {
            producer_id: 7,
            producer_epoch: 0,
            base_sequence,
            ..BatchHeader::default()
        };
        order.sent(("t", index), &batch, NOW).unwrap()
    }

    fn refuse(order: &mut ProducerOrder, sent: Sent, code: ErrorCode) -> ErrorCode {
        let refusal = Err::<(), _>(ApiError::new(code, ""));
        order.answered(sent, refusal, NOW).unwrap_err().code
    }

    #[test]
    fn a_batch_follows_an_earlier_one_until_that_is_stored() {
        let order = &mut ProducerOrder::new(&Budget::new(0));
        let [first, second] = [i32::MAX, 0].map(|sequence| send(order, 0, sequence));
        assert_eq!((first.is_follower, second.is_follower), (false, true));
        assert!(!send(order, 1, 9).is_follower);
        refuse(order, first, KafkaStorageError);
        refuse(order, second, KafkaStorageError);
        assert!(send(order, 0, 0).is_follower);
        let again = send(order, 0, i32::MAX);
        assert!(!again.is_follower);
        order.answered(again, Ok(()), NOW).unwrap();
        assert!(!send(order, 0, 0).is_follower);
    }

    #[test]
    fn a_gap_behind_a_batch_that_will_be_retried_is_no_reason_for_a_new_epoch() {
        for (refusal, told) in [
            (KafkaStorageError, KafkaStorageError),
            (ErrorCode::RequestTimedOut, ErrorCode::NotLeaderOrFollower),
            (InvalidRecord, OutOfOrderSequenceNumber),
        ] {
            let order = &mut ProducerOrder::new(&Budget::new(0));
            for _round in 0..2 {
                let [first, second] = [4, 5].map(|sequence| send(order, 0, sequence));
                assert_eq!(refuse(order, first, refusal), refusal);
                assert_eq!(refuse(order, second, OutOfOrderSequenceNumber), told);
            }
            let alone = send(order, 0, 5);
            let told = refuse(order, alone, OutOfOrderSequenceNumber);
            assert_eq!(told, OutOfOrderSequenceNumber);
        }
    }

    #[test]
    fn refusals_beyond_the_budget_still_hold_back_what_follows_them() {
        let budget = Budget::new(20 * STREAM_BYTES);
        let order = &mut ProducerOrder::new(&budget);
        for index in 0..100 {
            let sent = send(order, index, 0);
            refuse(order, sent, KafkaStorageError);
        }
        assert_eq!(budget.used(), budget.capacity() / 2);
        assert!((0..100).all(|index| send(order, index, 1).is_follower));
        assert!(!send(order, 99, 0).is_follower);
    }
}
