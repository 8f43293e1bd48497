//! Why a partition refuses a read or a write. `error_codes.rs` says what Kafka's clients are told.

use std::time::Duration;

use crate::lifetime::{Conflict, HeaderError};
use crate::model::{Offset, PartitionName, Producer};
use crate::record::BatchError;
use crate::storage::StorageError;

/// This node cannot serve the partition now. Another may, or this one later.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unavailable {
    #[error("this broker has no such partition")]
    Unknown,
    #[error("this broker does not lead the partition")]
    NotLeader,
    #[error("{0} is closed")]
    Closed(PartitionName),
    #[error("{0} has a storage error; the broker's log names the file")]
    Storage(PartitionName),
    #[error("{0} is still ending the records that have expired")]
    Expiring(PartitionName),
}

impl Unavailable {
    pub(super) fn after(error: &StorageError, name: &PartitionName) -> Self {
        match error.is_fault() {
            true => Self::Storage(name.clone()),
            false => Self::Closed(name.clone()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error("offset {offset} is outside {name}, which runs from {start} to {end}")]
    OutOfRange {
        name: PartitionName,
        offset: Offset,
        start: Offset,
        end: Offset,
    },
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum WriteError {
    /// Once a write has been sequenced, this does not say that it was not stored.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error("{name} did not store the batch within {} ms, and may yet", timeout.as_millis())]
    TimedOut {
        name: PartitionName,
        timeout: Duration,
    },
    #[error("{name} has {in_sync} replica(s) in sync, and min.insync.replicas is {wanted}")]
    TooFewReplicas {
        name: PartitionName,
        in_sync: usize,
        wanted: usize,
        is_stored: bool,
    },
    #[error("the disk of {name} is nearly full: {free_bytes} bytes are free")]
    DiskFull {
        name: PartitionName,
        free_bytes: u64,
    },
    #[error(
        "the ended records and aborted transactions of {0} have used up their memory; \
         purge its oldest records, shorten its retention, or raise --memory"
    )]
    StateTooLarge(PartitionName),
    #[error("the shard of {name} has reached its limit of {limit} producers")]
    TooManyProducers { name: PartitionName, limit: usize },
    #[error("producer {} {fault}", producer.id)]
    Producer {
        producer: Producer,
        fault: ProducerFault,
    },
    #[error(transparent)]
    Header(#[from] HeaderError),
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error("{0} needs format level 2, which the cluster reaches once every node is upgraded")]
    FormatTooLow(&'static str),
    #[error("the open transaction of producer {producer_id} holds {name} back")]
    HeldBack {
        name: PartitionName,
        producer_id: i64,
    },
    #[error("{name} is compacted, and cannot accept a record without a key")]
    NoKey { name: PartitionName, record: u32 },
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error(
        "{0} has records that did not come from this source; mirror into a topic that nothing else writes to"
    )]
    NotAMirror(PartitionName),
    #[error("the cleanup.policy of {0} does not include delete")]
    NotDeletable(PartitionName),
    #[error("offset {offset} is not in {name}, which ends at {end}")]
    OutOfRange {
        name: PartitionName,
        offset: Offset,
        end: Offset,
    },
}

/// What is wrong with an idempotent or transactional producer's step.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ProducerFault {
    #[error("has epoch {sent}, and was replaced by {current}")]
    Fenced { sent: i16, current: i16 },
    #[error("has a newer transaction coordinator")]
    CoordinatorFenced,
    #[error("has not added this partition to a transaction")]
    NotInTransaction,
    #[error("has a transaction open, and wrote outside it")]
    OutsideTransaction,
    #[error("sent sequence {sent} where {due} was due")]
    OutOfSequence { sent: i32, due: i32 },
    /// `may_arrive` if that batch may be on its way back from the leader before this one.
    #[error("sent sequence {sent} ahead of an earlier batch")]
    Overtakes { sent: i32, may_arrive: bool },
}

impl WriteError {
    /// Whether the same write may succeed later, or on another node.
    pub(super) fn is_passing(&self) -> bool {
        match self {
            Self::Unavailable(_)
            | Self::TimedOut { .. }
            | Self::TooFewReplicas { .. }
            | Self::DiskFull { .. } => true,
            Self::Producer { fault, .. } => matches!(
                fault,
                ProducerFault::Overtakes {
                    may_arrive: true,
                    ..
                }
            ),
            _ => false,
        }
    }
}
