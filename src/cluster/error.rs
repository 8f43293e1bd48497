//! What can go wrong in a cluster's operations, and what a client is told of each.
//!
//! A check of a client's input, such as a topic's name or layout, words its refusal as the client
//! gets it. So does another node, since the peer protocol carries Kafka's codes.

use crate::model::{ApiError, ErrorCode, NodeId};

/// Of a call to a node, which may be this one.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CallError {
    #[error("The request changes too much at once; split it")]
    TooLarge,
    /// Leaves open whether it was done.
    #[error("node {0} did not answer")]
    Unanswered(NodeId),
    #[error(transparent)]
    Refused(ApiError),
}

/// Of a change of the metadata.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UpdateError {
    /// The plan turned it down, and nothing was stored.
    #[error(transparent)]
    Refused(ApiError),
    #[error("This node cannot reach a majority of the cluster; the change may yet be made")]
    NoMajority,
    /// The leader of the metadata log cannot store it, or this node cannot read it back.
    #[error(transparent)]
    Log(#[from] CallError),
}

/// Of an election that an operator asks for.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ElectionError {
    #[error("{0}")]
    NotNeeded(&'static str),
    #[error("The preferred replica is down, is not in sync, or cannot serve yet")]
    PreferredUnavailable,
    #[error("No replica that can be opened is up")]
    NoSurvivor,
    #[error("Enough replicas are up to elect a leader that has every record")]
    MajorityIsUp,
    #[error("Node {0} is up, and has yet to open its replica")]
    StillOpening(NodeId),
    #[error("Node {0} cannot take the lead now")]
    Declined(NodeId),
    #[error("Node {0} was told to take the lead, and may yet do so")]
    Undecided(NodeId),
    /// There is no such partition, or the format level is too low.
    #[error(transparent)]
    Refused(#[from] ApiError),
}

/// Of telling a partition that a transaction begins or ends.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StepError {
    #[error("the partition knows a later epoch of the producer")]
    StaleProducer,
    #[error("the partition knows a later coordinator")]
    StaleCoordinator,
    /// It may pass. The step may also have been taken, or the topic deleted.
    #[error(transparent)]
    Unavailable(ApiError),
    #[error(transparent)]
    Refused(ApiError),
}

impl CallError {
    /// Whether the same call may succeed later, or on another node.
    pub fn is_passing(&self) -> bool {
        match self {
            Self::TooLarge => false,
            Self::Unanswered(_) => true,
            Self::Refused(error) => error.code.is_retriable(),
        }
    }
}

impl From<CallError> for StepError {
    fn from(error: CallError) -> Self {
        let (is_passing, error) = (error.is_passing(), ApiError::from(error));
        match error.code {
            ErrorCode::InvalidProducerEpoch | ErrorCode::ProducerFenced => Self::StaleProducer,
            ErrorCode::TransactionCoordinatorFenced => Self::StaleCoordinator,
            _ if is_passing => Self::Unavailable(error),
            _ => Self::Refused(error),
        }
    }
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        let code = match error {
            CallError::TooLarge => ErrorCode::PolicyViolation,
            CallError::Unanswered(_) => ErrorCode::NetworkException,
            CallError::Refused(error) => return error,
        };
        Self::new(code, error.to_string())
    }
}

impl From<UpdateError> for ApiError {
    fn from(error: UpdateError) -> Self {
        match error {
            UpdateError::Refused(error) => error,
            UpdateError::NoMajority => Self::new(ErrorCode::RequestTimedOut, error.to_string()),
            UpdateError::Log(error) => error.into(),
        }
    }
}

impl From<ElectionError> for ApiError {
    fn from(error: ElectionError) -> Self {
        use ElectionError::*;
        let code = match error {
            NotNeeded(_) => ErrorCode::ElectionNotNeeded,
            PreferredUnavailable => ErrorCode::PreferredLeaderNotAvailable,
            NoSurvivor | MajorityIsUp | StillOpening(_) | Declined(_) => {
                ErrorCode::EligibleLeadersNotAvailable
            }
            Undecided(_) => ErrorCode::RequestTimedOut,
            Refused(error) => return error,
        };
        Self::new(code, error.to_string())
    }
}
