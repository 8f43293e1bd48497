//! How a node finds the others, as plain data.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::{Endpoint, NodeId, TlsFiles};

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterConfig {
    /// Where other nodes are listened for.
    pub listen: SocketAddr,
    /// Where they are told to connect.
    pub address: Endpoint,
    /// The other nodes that were listed. The cluster may have more.
    pub peers: BTreeMap<NodeId, Endpoint>,
    /// The id of the cluster to join, for a node that no member lists.
    pub join: Option<String>,
    /// Its authorities are set.
    pub tls: Option<TlsFiles>,
    /// What the whole node may send to replicas that are behind.
    pub catch_up_bytes_per_second: u64,
}
