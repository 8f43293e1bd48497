//! The APIs of brokers, topics and replicas.

pub mod cluster_info;
pub mod replicas;
pub mod topics;
