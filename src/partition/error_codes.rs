//! Kafka's code for each of the engine's errors. No part of a partition knows one.

use super::error::{ProducerFault, ReadError, Unavailable, WriteError};
use crate::lifetime::HeaderError;
use crate::model::{ApiError, ErrorCode};
use crate::record::BatchError;

impl From<Unavailable> for ApiError {
    fn from(error: Unavailable) -> Self {
        let code = match error {
            Unavailable::Unknown => ErrorCode::UnknownTopicOrPartition,
            Unavailable::NotLeader | Unavailable::Closed(_) => ErrorCode::NotLeaderOrFollower,
            Unavailable::Expiring(_) => ErrorCode::LeaderNotAvailable,
            Unavailable::Storage(_) => ErrorCode::KafkaStorageError,
        };
        Self::new(code, error.to_string())
    }
}

impl From<ReadError> for ApiError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Unavailable(error) => error.into(),
            ReadError::OutOfRange { .. } => {
                Self::new(ErrorCode::OffsetOutOfRange, error.to_string())
            }
        }
    }
}

impl From<WriteError> for ApiError {
    fn from(error: WriteError) -> Self {
        let code = match error {
            WriteError::Unavailable(error) => return error.into(),
            WriteError::Header(error) => return error.into(),
            WriteError::Batch(error) => return error.into(),
            WriteError::NoKey { record, .. } => {
                let refusal = Self::new(ErrorCode::InvalidRecord, error.to_string());
                return refusal.at_record(record as i32);
            }
            WriteError::Conflict(conflict) => {
                let mut refusal = Self::new(ErrorCode::InvalidRecord, error.to_string());
                refusal.is_conflict = true;
                return refusal.at_record(conflict.condition.record as i32);
            }
            WriteError::FormatTooLow(_) => ErrorCode::InvalidRecord,
            WriteError::TimedOut { .. } | WriteError::HeldBack { .. } => ErrorCode::RequestTimedOut,
            WriteError::TooFewReplicas { is_stored, .. } => match is_stored {
                true => ErrorCode::NotEnoughReplicasAfterAppend,
                false => ErrorCode::NotEnoughReplicas,
            },
            WriteError::DiskFull { .. } => ErrorCode::KafkaStorageError,
            WriteError::StateTooLarge(_)
            | WriteError::TooManyProducers { .. }
            | WriteError::NotAMirror(_)
            | WriteError::NotDeletable(_) => ErrorCode::PolicyViolation,
            WriteError::Producer { fault, .. } => code_of(fault),
            WriteError::OutOfRange { .. } => ErrorCode::OffsetOutOfRange,
        };
        Self::new(code, error.to_string())
    }
}

fn code_of(fault: ProducerFault) -> ErrorCode {
    match fault {
        ProducerFault::Fenced { .. } => ErrorCode::InvalidProducerEpoch,
        ProducerFault::CoordinatorFenced => ErrorCode::TransactionCoordinatorFenced,
        ProducerFault::NotInTransaction | ProducerFault::OutsideTransaction => {
            ErrorCode::InvalidTxnState
        }
        ProducerFault::Overtakes {
            may_arrive: true, ..
        } => ErrorCode::NotLeaderOrFollower,
        ProducerFault::OutOfSequence { .. } | ProducerFault::Overtakes { .. } => {
            ErrorCode::OutOfOrderSequenceNumber
        }
    }
}

impl From<HeaderError> for ApiError {
    fn from(error: HeaderError) -> Self {
        Self::new(ErrorCode::InvalidRecord, error.message).at_record(error.record as i32)
    }
}

impl From<BatchError> for ApiError {
    fn from(error: BatchError) -> Self {
        let code = match error {
            BatchError::Truncated | BatchError::Checksum => ErrorCode::CorruptMessage,
            BatchError::UnknownCodec(_) => ErrorCode::UnsupportedCompressionType,
            BatchError::TooLarge(_) | BatchError::Unwieldy(..) => ErrorCode::MessageTooLarge,
            BatchError::Format(_) | BatchError::Codec(_) | BatchError::Malformed(_) => {
                ErrorCode::InvalidRecord
            }
        };
        Self::new(code, error.to_string())
    }
}
