//! The vocabulary that every other module shares: ids, errors and settings.

mod bounded;
mod broker_config;
mod cluster_config;
mod codec;
mod duration;
mod dynamic_configs;
mod error;
mod format_level;
mod group_config;
mod ids;
mod keep;
mod log_config;
mod mirror;
mod partitioner;
mod pattern;
mod quota;
mod security_config;
mod settings;
mod text_file;
mod topic_config;
mod topic_name;
mod ttl;

pub use bounded::at_most;
pub use broker_config::{BrokerConfig, Endpoint, HttpListener, Limits, Listener};
pub use cluster_config::ClusterConfig;
pub use codec::Codec;
pub use duration::Period;
pub use dynamic_configs::{
    CATCH_UP_RATE, ConfigScope, ConfigValues, DynamicConfigs, THROTTLE_SETTINGS,
};
pub use error::{ApiError, ErrorCode, Excerpt};
pub use format_level::FormatLevel;
pub use group_config::{COORDINATOR_SETTINGS, GROUP_SETTINGS, GroupConfig, OffsetReset};
pub use ids::{
    LeaderEpoch, LogIndex, NodeId, Offset, PartitionKey, PartitionName, Producer, ShardId, TopicId,
};
pub use keep::{Keep, KeepRules};
pub use log_config::{LogConfig, MarkerPolicy};
pub use mirror::EachInto;
pub(crate) use mirror::mirror;
pub use partitioner::partition_for_key;
pub use pattern::whole_name_pattern;
pub use quota::{QuotaEntity, QuotaKind, QuotaName};
pub use security_config::{
    ClientCertificates, KeySource, Mechanism, OAuthConfig, Password, SecurityConfig, TlsFiles,
};
pub use settings::{Kind, SETTINGS, Setting};
pub use text_file::TextFile;
pub use topic_config::{ConfigSource, TopicConfig};
pub use topic_name::{
    METADATA_TOPIC, OFFSETS_TOPIC, TRANSACTIONS_TOPIC, is_internal_topic, validate_topic_name,
};
pub use ttl::TtlRules;
