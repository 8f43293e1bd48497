//! Why a transaction's coordinator refuses, and what a client is told of it.

use crate::cluster::StepError;
use crate::coordinator::CoordinatorError;
use crate::model::{ApiError, ErrorCode};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TransactionError {
    #[error("The transaction timeout is not positive, or is over the broker's limit")]
    InvalidTimeout,
    #[error("The broker has no memory for another transactional id, or for a larger transaction")]
    NoRoom,
    #[error("The transactional id is unknown")]
    UnknownId,
    #[error("The transactional id is unknown, or belongs to another producer id")]
    WrongProducer,
    #[error("A later epoch has replaced the producer's")]
    Fenced,
    /// The same request will do later.
    #[error("The coordinator is still at work on this transactional id")]
    Busy,
    #[error("No transaction is open, or it has ended the other way")]
    WrongPhase,
    #[error("The transaction has been aborted, as when it times out; abort it, and begin another")]
    Aborted,
    /// A partition that was added will not take the producer's writes.
    #[error(transparent)]
    Partition(StepError),
    #[error(transparent)]
    Coordinator(#[from] CoordinatorError),
}

impl From<TransactionError> for ApiError {
    fn from(error: TransactionError) -> Self {
        use TransactionError::*;
        let code = match error {
            InvalidTimeout => ErrorCode::InvalidTransactionTimeout,
            NoRoom => ErrorCode::PolicyViolation,
            UnknownId => ErrorCode::TransactionalIdNotFound,
            WrongProducer => ErrorCode::InvalidProducerIdMapping,
            Fenced => ErrorCode::ProducerFenced,
            Busy | Partition(StepError::Unavailable(_)) => ErrorCode::ConcurrentTransactions,
            Aborted => ErrorCode::TransactionAbortable,
            WrongPhase => ErrorCode::InvalidTxnState,
            Partition(StepError::StaleProducer) => ErrorCode::InvalidProducerEpoch,
            Partition(StepError::StaleCoordinator) => ErrorCode::NotCoordinator,
            Partition(StepError::Refused(error)) => return error,
            Coordinator(error) => error.into(),
        };
        Self::new(code, error.to_string())
    }
}
