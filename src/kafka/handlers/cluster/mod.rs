//! The APIs of brokers, topics and replicas.

pub mod cluster_info;
pub mod features;
pub mod quorum;
pub mod replicas;
pub mod topic_partitions;
pub mod topics;
