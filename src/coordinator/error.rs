//! What can go wrong with any coordinator, and what a client is told of it.

use crate::model::ErrorCode;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum CoordinatorError {
    /// Leaves open whether what was asked is done.
    #[error("this node is not the coordinator, or no longer")]
    NotHere,
    #[error("the coordinator is still reading its log")]
    Loading,
    #[error("the coordinator's log cannot be created, read or written")]
    Unavailable,
    /// This and the next are of a transactional write, and nothing was stored.
    #[error("the coordinator's partition is not in the producer's transaction")]
    NotInTransaction,
    #[error("the coordinator's partition knows a later epoch of the producer")]
    StaleProducer,
}

impl From<CoordinatorError> for ErrorCode {
    fn from(error: CoordinatorError) -> Self {
        match error {
            CoordinatorError::NotHere => Self::NotCoordinator,
            CoordinatorError::Loading => Self::CoordinatorLoadInProgress,
            CoordinatorError::Unavailable => Self::CoordinatorNotAvailable,
            CoordinatorError::NotInTransaction => Self::InvalidTxnState,
            CoordinatorError::StaleProducer => Self::InvalidProducerEpoch,
        }
    }
}
