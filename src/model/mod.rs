//! The vocabulary that every other module shares: ids, errors and settings.

mod codec;
mod error;
mod ids;
mod keep;
mod log_config;

pub use codec::Codec;
pub use error::{ApiError, ErrorCode};
pub use ids::{
    LeaderEpoch, LogIndex, NodeId, Offset, PartitionKey, PartitionName, Producer, ShardId, TopicId,
};
pub use keep::{GroupBy, Keep, KeepRules};
pub use log_config::LogConfig;
