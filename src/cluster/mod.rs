//! What every shard knows about topics and brokers, and the way to a partition.
//!
//! Metadata has one writer, on shard 0, and reaches the shards as immutable versioned snapshots.

mod change;
mod controller;
mod metadata;
mod planner;
mod routing;
mod service;

pub use change::{Change, Placement, TopicRecord};
pub use metadata::{Metadata, Topic, unknown_topic};
pub use planner::{Layout, Planner};
pub use routing::{Route, Scatter};
pub use service::Cluster;
