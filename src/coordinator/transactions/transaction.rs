//! What the coordinator knows of one transactional id: no I/O, and time is an argument.
//!
//! No method changes the state. Each returns the next one, which counts once it is durable.

use std::collections::BTreeSet;
use std::time::Duration;

use super::TransactionError;
use crate::model::{PartitionKey, Producer};

/// An id that is not used for this long is forgotten.
const RETENTION_MS: i64 = 7 * 24 * 60 * 60 * 1000;
/// The last epoch that a producer is given. The one above is kept for fencing it.
const LAST_EPOCH: i16 = i16::MAX - 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Empty,
    Ongoing,
    /// The outcome is decided, and some partition may not know it yet.
    Ending {
        commit: bool,
    },
    Ended {
        commit: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Transaction {
    pub producer: Producer,
    /// Who may ask to become `producer`: one that did and lost the answer, or one that timed out.
    pub(super) predecessor: Option<Producer>,
    pub timeout_ms: i32,
    pub phase: Phase,
    pub partitions: BTreeSet<PartitionKey>,
    /// A version of the cluster's metadata that has their topics. Only a later one can show one deleted.
    pub topics_seen_in: i64,
    pub started_ms: Option<i64>,
    pub(super) updated_ms: i64,
}

/// A producer asks for its id and epoch.
#[derive(Clone, Copy)]
pub struct Init {
    pub timeout_ms: i32,
    /// Set by a running producer that wants a new epoch, and not by one that has just started.
    pub current: Option<Producer>,
}

#[derive(Debug, PartialEq)]
pub enum InitStep {
    /// Store this, finish it, and ask again.
    Abort(Transaction),
    /// Store this, and answer with its producer.
    Bump(Transaction),
    /// The epochs are used up: go on with [`Transaction::new`].
    NewProducerId,
    /// The request was carried out before.
    Repeat(Producer),
}

/// What becomes of an id that nobody attends to.
#[derive(Debug, PartialEq)]
pub enum Lapse {
    Abort(Transaction),
    Finish,
    Forget,
}

impl Phase {
    /// Every name that Kafka has, including two that no transaction here is ever seen in.
    pub const NAMES: [&str; 8] = [
        "Empty",
        "Ongoing",
        "PrepareCommit",
        "PrepareAbort",
        "CompleteCommit",
        "CompleteAbort",
        "PrepareEpochFence",
        "Dead",
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "Empty",
            Self::Ongoing => "Ongoing",
            Self::Ending { commit: true } => "PrepareCommit",
            Self::Ending { commit: false } => "PrepareAbort",
            Self::Ended { commit: true } => "CompleteCommit",
            Self::Ended { commit: false } => "CompleteAbort",
        }
    }
}

impl Init {
    pub fn check(&self, max_timeout: Duration) -> Result<(), TransactionError> {
        let valid = (1..=max_timeout.as_millis() as i64).contains(&self.timeout_ms.into());
        valid.then_some(()).ok_or(TransactionError::InvalidTimeout)
    }
}

impl Transaction {
    pub fn new(producer_id: i64, init: Init, now_ms: i64) -> Self {
        let producer = Producer {
            id: producer_id,
            epoch: 0,
        };
        Self::empty(producer, init, now_ms)
    }

    pub fn init(&self, init: Init, now_ms: i64) -> Result<InitStep, TransactionError> {
        let repeats = init.current.is_some() && init.current == self.predecessor;
        if !repeats && init.current.is_some_and(|asker| asker != self.producer) {
            return Err(TransactionError::Fenced);
        }
        let is_usable = self.producer.epoch <= LAST_EPOCH;
        Ok(match self.phase {
            Phase::Ending { .. } => return Err(TransactionError::Busy),
            // The epoch of the abort has not been given out yet.
            Phase::Ended { commit: false } if repeats && is_usable => {
                InitStep::Bump(Self::empty(self.producer, init, now_ms))
            }
            _ if repeats && is_usable => InitStep::Repeat(self.producer),
            Phase::Ongoing => InitStep::Abort(self.fenced(init.current, now_ms)),
            _ if self.producer.epoch >= LAST_EPOCH => InitStep::NewProducerId,
            _ => InitStep::Bump(Self::empty(self.next_epoch(), init, now_ms)),
        })
    }

    /// `None` if the open transaction has all of these partitions already.
    pub fn add(
        &self,
        producer: Producer,
        partitions: &[PartitionKey],
        now_ms: i64,
    ) -> Result<Option<Self>, TransactionError> {
        self.check(producer)?;
        let started_ms = match self.phase {
            Phase::Ending { .. } => return Err(TransactionError::Busy),
            Phase::Ongoing if partitions.iter().all(|key| self.partitions.contains(key)) => {
                return Ok(None);
            }
            Phase::Ongoing => self.started_ms,
            Phase::Empty | Phase::Ended { .. } => Some(now_ms),
        };
        let mut next = self.moved_to(Phase::Ongoing, now_ms);
        next.partitions.extend(partitions);
        next.started_ms = started_ms;
        Ok(Some(next))
    }

    /// `None` if the last transaction ended this way already.
    pub fn end(
        &self,
        producer: Producer,
        commit: bool,
        now_ms: i64,
    ) -> Result<Option<Self>, TransactionError> {
        self.check(producer)?;
        match self.phase {
            Phase::Ongoing => Ok(Some(self.moved_to(Phase::Ending { commit }, now_ms))),
            phase if phase == (Phase::Ended { commit }) => Ok(None),
            phase if phase == (Phase::Ending { commit }) => Err(TransactionError::Busy),
            _ => Err(TransactionError::WrongPhase),
        }
    }

    /// As [`Self::end`], under KIP-890: the outcome is written in the next epoch, so that nothing
    /// which the producer sent before can get into its next transaction.
    pub fn end_epoch(
        &self,
        producer: Producer,
        commit: bool,
        now_ms: i64,
    ) -> Result<Option<Self>, TransactionError> {
        if self.predecessor == Some(producer) {
            return match self.phase {
                Phase::Ended { commit: outcome } if outcome == commit => Ok(None),
                Phase::Ending { .. } => Err(TransactionError::Busy),
                Phase::Ended { commit: false } => Err(TransactionError::Aborted),
                Phase::Ended { commit: true } => Err(TransactionError::WrongPhase),
                Phase::Empty | Phase::Ongoing => Err(TransactionError::Fenced),
            };
        }
        self.check(producer)?;
        let phase = match self.phase {
            Phase::Ongoing => Phase::Ending { commit },
            Phase::Ending { .. } => return Err(TransactionError::Busy),
            _ if commit => return Err(TransactionError::WrongPhase),
            // A write may be on its way that would yet begin the transaction.
            _ => Phase::Ended { commit },
        };
        Ok(Some(Self {
            phase,
            ..self.fenced(Some(producer), now_ms)
        }))
    }

    pub fn has_used_up_epochs(&self) -> bool {
        self.producer.epoch > LAST_EPOCH
    }

    /// An ended transaction under a new producer id.
    pub fn renumbered(&self, id: i64) -> Self {
        Self {
            producer: Producer { id, epoch: 0 },
            ..self.clone()
        }
    }

    /// Every partition has the outcome.
    pub fn finished(&self, commit: bool, now_ms: i64) -> Self {
        let mut next = self.moved_to(Phase::Ended { commit }, now_ms);
        next.partitions.clear();
        next
    }

    /// The time of day at which it lapses.
    pub fn due_ms(&self) -> i64 {
        let started_ms = self.started_ms.unwrap_or(self.updated_ms);
        match self.phase {
            Phase::Ongoing => started_ms.saturating_add(self.timeout_ms.into()),
            Phase::Ending { .. } => i64::MIN,
            Phase::Empty | Phase::Ended { .. } => self.updated_ms.saturating_add(RETENTION_MS),
        }
    }

    /// Until it lapses. That is never longer than its whole wait, whatever clock stamped it.
    pub fn time_left(&self, now_ms: i64) -> Duration {
        let whole_ms = match self.phase {
            Phase::Ongoing => self.timeout_ms.into(),
            _ => RETENTION_MS,
        };
        let left_ms = self.due_ms().saturating_sub(now_ms).min(whole_ms);
        Duration::from_millis(left_ms.max(0) as u64)
    }

    /// What becomes of it once it has no time left.
    pub fn lapse(&self, now_ms: i64) -> Lapse {
        match self.phase {
            Phase::Ongoing => Lapse::Abort(self.fenced(Some(self.producer), now_ms)),
            Phase::Ending { .. } => Lapse::Finish,
            Phase::Empty | Phase::Ended { .. } => Lapse::Forget,
        }
    }

    /// Panics unless `next`, where `None` forgets the id, keeps what this state has promised.
    pub fn assert_may_become(&self, next: Option<&Self>) {
        let (producer, phase) = (next.map(|it| it.producer), next.map(|it| it.phase));
        let is_same_producer = producer.is_some_and(|it| it.id == self.producer.id);
        let is_older = is_same_producer && producer < Some(self.producer);
        assert!(!is_older, "a producer's epoch falls");
        match self.phase {
            Phase::Ongoing => {
                let goes_on = matches!(phase, Some(Phase::Ongoing | Phase::Ending { .. }));
                assert!(goes_on && is_same_producer, "a transaction has no outcome");
                let has_all = next.is_some_and(|it| it.partitions.is_superset(&self.partitions));
                assert!(has_all, "a transaction loses a partition");
            }
            Phase::Ending { commit } => {
                assert_eq!(phase, Some(Phase::Ended { commit }), "an outcome changes");
            }
            Phase::Empty | Phase::Ended { .. } => {}
        }
    }

    fn check(&self, producer: Producer) -> Result<(), TransactionError> {
        if producer.id != self.producer.id {
            Err(TransactionError::WrongProducer)
        } else if producer.epoch != self.producer.epoch || producer.epoch > LAST_EPOCH {
            Err(TransactionError::Fenced)
        } else {
            Ok(())
        }
    }

    fn empty(producer: Producer, init: Init, now_ms: i64) -> Self {
        Self {
            producer,
            predecessor: init.current,
            timeout_ms: init.timeout_ms,
            phase: Phase::Empty,
            partitions: BTreeSet::new(),
            topics_seen_in: 0,
            started_ms: None,
            updated_ms: now_ms,
        }
    }

    /// An abort under the next epoch, so that each partition refuses the old one from then on.
    fn fenced(&self, predecessor: Option<Producer>, now_ms: i64) -> Self {
        Self {
            producer: self.next_epoch(),
            predecessor,
            ..self.moved_to(Phase::Ending { commit: false }, now_ms)
        }
    }

    fn next_epoch(&self) -> Producer {
        Producer {
            epoch: self.producer.epoch.saturating_add(1),
            ..self.producer
        }
    }

    fn moved_to(&self, phase: Phase, now_ms: i64) -> Self {
        Self {
            phase,
            updated_ms: now_ms,
            ..self.clone()
        }
    }
}
