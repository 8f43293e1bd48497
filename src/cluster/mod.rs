//! What every shard knows about topics and brokers, and the way to a partition.
//!
//! Metadata has one writer, on shard 0 of the node that leads its log, and reaches the shards as
//! immutable versioned snapshots.

mod calls;
mod change;
mod controller;
mod deed;
mod format;
mod formation;
mod identity;
mod leaders;
mod member;
mod metadata;
mod placement;
mod planner;
mod replicas;
mod roster;
mod routing;
mod service;
mod steward;
mod unclean;
mod update;

pub use change::{Change, NodeRecord, TopicRecord};
pub use controller::read_changes;
#[cfg(test)]
pub use deed::IdentityFile;
pub use identity::{Identity, Membership};
pub use member::Member;
pub use metadata::{Metadata, Topic, unknown_topic};
pub use placement::Placement;
pub use planner::{Layout, Planner};
pub use replicas::METADATA_LOG;
pub use routing::{Route, Scatter};
pub use service::Cluster;
pub use unclean::Elected;
