//! The one seam between a single node and a node of a cluster.
//!
//! All else in this module is written once, as for a cluster. To it a single node is a cluster of
//! one that is always up and has led everything since epoch 0.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture as Boxed;

use super::saved_identity::IdentityFile;
use super::wire::{Request, Submitted};
use super::{Change, Cluster, Identity, Metadata, UpdateError};
use crate::model::{Endpoint, FormatLevel, Listener, NodeId, Offset, PartitionKey};
use crate::replication::Leadership;

/// Each shard has one: a [`SingleNode`](super::single::SingleNode) or a [`Member`](super::Member).
pub(super) trait Mode {
    /// Opens the metadata log and the partitions, and returns once the node may serve. On shard 0.
    fn start<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        file: Rc<dyn IdentityFile>,
        identity: Option<Identity>,
    ) -> Boxed<'a, anyhow::Result<()>>;

    /// Hands what the node leads to any others.
    fn leave<'a>(&'a self, cluster: &'a Cluster) -> Boxed<'a, ()>;

    /// Has the metadata log take a [`Request::Submit`], by the uptime `deadline`. Also says whether
    /// that took more than one attempt.
    fn commit<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        submit: Request,
        deadline: Duration,
    ) -> Boxed<'a, Result<(Submitted, bool), UpdateError>>;

    /// Waits until this node has acted on a version that is committed.
    fn catch_up<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        version: Offset,
    ) -> Boxed<'a, Result<(), UpdateError>>;

    /// Gives the other nodes time to act on changes that this one has acted on.
    fn spread<'a>(&'a self, cluster: &'a Rc<Cluster>, changes: &'a [Change]) -> Boxed<'a, ()>;

    /// Takes note of the nodes in a snapshot that has just been read. On shard 0.
    fn follow_nodes<'a>(&'a self, cluster: &'a Cluster, metadata: Arc<Metadata>) -> Boxed<'a, ()>;

    /// Has every shard open its partitions of a snapshot. On shard 0.
    fn open_partitions<'a>(&'a self, cluster: &'a Cluster, next: Arc<Metadata>) -> Boxed<'a, ()>;

    /// Asks the shard of another node that has `slot`. `None` leaves open whether it was asked.
    fn call<'a>(&'a self, to: NodeId, slot: u64, request: &'a [u8]) -> Boxed<'a, Option<Bytes>>;

    /// Begins to hand over a partition that this shard leads, and says whether it did.
    fn hand_over(&self, key: PartitionKey, to: NodeId) -> bool;

    /// Gives this shard its part of the node's bytes a second. `None` is the rate that it started with.
    fn set_catch_up_rate(&self, rate: Option<u64>, shards: usize);

    /// Up or not.
    fn nodes(&self, metadata: &Metadata) -> Vec<NodeId>;

    /// Whether another node is up.
    fn is_in_touch(&self, node: NodeId) -> bool;

    fn leader_of(&self, key: PartitionKey) -> Option<(NodeId, Arc<Leadership>)>;

    /// The brokers, for a client that came in by `listener` at the address `reached`.
    fn brokers(
        &self,
        cluster: &Cluster,
        listener: &Listener,
        reached: SocketAddr,
    ) -> Vec<(NodeId, Endpoint)>;

    /// Why clients should rather use another node, though this one has started.
    fn ailment(&self, cluster: &Cluster) -> Option<String>;

    /// Has every shard refuse peers that do not know this format.
    fn announce_format<'a>(&'a self, cluster: &'a Cluster, format: FormatLevel) -> Boxed<'a, ()>;

    /// Names the nodes that keep the format level below `level`.
    fn format_obstacle(&self, level: FormatLevel) -> Option<String>;
}
