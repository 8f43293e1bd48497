//! What every shard knows about topics and brokers, and the way to a partition.
//!
//! Metadata has one writer, on shard 0 of the node that leads its log, and reaches the shards as
//! immutable versioned snapshots.

mod calls;
mod change;
mod controller;
mod error;
mod format;
mod formation;
mod identity;
mod leaders;
mod liveness;
mod member;
mod metadata;
mod mode;
mod partition_calls;
mod placement;
mod planner;
mod quorum;
mod racks;
mod reconciler;
mod relay;
mod replicas;
mod routing;
mod saved_identity;
mod seat;
mod service;
mod single;
mod stored;
mod unclean;
mod update;
mod wire;

pub use change::{Change, NodeRecord, TopicRecord};
pub use controller::read_changes;
pub use error::{CallError, ElectionError, StepError, UpdateError};
pub use identity::{Identity, Membership};
pub use member::Member;
pub use metadata::{Metadata, Topic};
pub use partition_calls::{ORIGINALS, Target};
pub use placement::Placement;
pub use planner::{Layout, Planner};
pub use quorum::{Quorum, QuorumReplica};
pub use relay::{GroupRelay, TransactionRelay};
pub use replicas::{METADATA_LOG, log_spec};
pub use routing::{Route, Scatter};
#[cfg(test)]
pub use saved_identity::IdentityFile;
pub use service::Cluster;
pub use unclean::Elected;
