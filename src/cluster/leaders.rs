//! Which brokers there are, and which leads what.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::replicas::METADATA_LOG;
use super::wire::Request;
use super::{Cluster, ElectionError, Topic};
use crate::model::{ApiError, Endpoint, ErrorCode, LeaderEpoch, Listener, NodeId, PartitionKey};
use crate::partition::Partitions;
use crate::replication::Leadership;
use crate::runtime::{Report, within};

/// A handover is given up sooner.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(3);

impl Cluster {
    /// A partition's leader, that leader's epoch, and the replicas that are in sync.
    pub fn leader(
        &self,
        topic: &Topic,
        index: i32,
    ) -> Result<(NodeId, LeaderEpoch, Vec<NodeId>), ApiError> {
        let holders = topic.placement(index)?.holders();
        let (node, lead) = self.leader_of(topic.key(index)).ok_or_else(no_leader)?;
        let in_sync = holders.iter().filter(|node| lead.in_sync.contains(node));
        Ok((node, lead.epoch, in_sync.copied().collect()))
    }

    pub(super) fn leader_of(&self, key: PartitionKey) -> Option<(NodeId, Arc<Leadership>)> {
        self.mode.leader_of(key)
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        node == self.config.node_id || self.mode.is_in_touch(node)
    }

    /// Whether this node is in touch with enough others for its word on leaders to count.
    pub fn has_majority(&self) -> bool {
        let nodes = self.nodes();
        nodes.iter().filter(|node| self.is_live(**node)).count() > nodes.len() / 2
    }

    /// Up or not.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.mode.nodes(&self.metadata())
    }

    /// The broker that clients should send changes of metadata to. Any other would do.
    pub fn controller(&self) -> NodeId {
        let leader = self.leader_of(METADATA_LOG);
        leader.map_or(self.config.node_id, |(node, _)| node)
    }

    /// The brokers, for a client that came in by `listener` at the address `reached`.
    pub fn brokers(&self, listener: &Listener, reached: SocketAddr) -> Vec<(NodeId, Endpoint)> {
        self.mode.brokers(self, listener, reached)
    }

    /// Returns once the partition's first replica leads it.
    pub async fn elect_preferred(
        self: &Rc<Self>,
        topic: &Topic,
        index: i32,
    ) -> Result<(), ElectionError> {
        let (placement, key) = (topic.placement(index)?, topic.key(index));
        let unavailable = || ElectionError::PreferredUnavailable;
        let preferred = *placement.replicas.first().ok_or_else(unavailable)?;
        let (leader, ..) = self.leader(topic, index).map_err(|_| unavailable())?;
        if leader == preferred {
            return Err(ElectionError::NotNeeded(
                "The preferred replica leads already",
            ));
        }
        let begun = self.ask(leader, placement.slot, Request::Elect(key, preferred));
        if begun.await != Ok(true) {
            return Err(unavailable());
        }
        let leads = || self.leader_of(key).filter(|(node, _)| *node == preferred);
        let elected = within(
            self.shard.scheduler(),
            ELECTION_TIMEOUT,
            self.changed().until(leads),
        );
        elected.await.map(drop).ok_or_else(unavailable)
    }

    /// What keeps this node from serving, though it has started.
    pub fn ailment(&self) -> Option<String> {
        self.mode.ailment(self)
    }

    /// A partition counts only if a majority of its nodes is up, since it is then not for want of
    /// another node.
    pub(super) fn replication_ailment(&self) -> Option<String> {
        if self.shard.service::<Partitions>().is_disk_hung() {
            return Some("the disk does not answer".into());
        }
        if self.leader_of(METADATA_LOG).is_none() {
            return Some("the metadata has no leader that this node can reach".into());
        }
        let (metadata, mut stuck) = (self.metadata(), 0);
        for topic in metadata.topics() {
            for (index, placement) in topic.indexes().zip(&topic.partitions) {
                let holders = placement.holders();
                let up = || holders.iter().filter(|node| self.is_live(**node)).count();
                stuck += usize::from(
                    holders.len() > 1
                        && holders.contains(&self.config.node_id)
                        && self.leader_of(topic.key(index)).is_none()
                        && up() > holders.len() / 2,
                );
            }
        }
        (stuck > 0).then(|| format!("{stuck} of its partitions can elect no leader"))
    }

    /// For shard 0 alone, since every shard would say the same.
    pub(super) fn report(&self) -> Report {
        let (metadata, me) = (self.metadata(), self.config.node_id);
        let (mut led, mut leaderless, mut under_replicated, mut moving) = (0, 0, 0, 0);
        for topic in metadata.topics() {
            for (index, placement) in topic.indexes().zip(&topic.partitions) {
                moving += usize::from(placement.moving.is_some());
                match self.leader(topic, index) {
                    Err(_) => leaderless += 1,
                    Ok((leader, _, in_sync)) if leader == me => {
                        let before = placement.moving.as_ref().map(|it| it.from.len());
                        let wanted = placement.replicas.len().min(before.unwrap_or(usize::MAX));
                        led += 1;
                        under_replicated += usize::from(in_sync.len() < wanted);
                    }
                    Ok(_) => {}
                }
            }
        }
        let nodes = self.nodes();
        let down = nodes.iter().filter(|node| !self.is_live(**node)).count();
        let voters = self
            .leader_of(METADATA_LOG)
            .map_or(0, |(_, lead)| lead.members.voters.len());
        let mut report = Report::default();
        #[rustfmt::skip]
        let gauges = [
            ("whittle_topics", "Topics, internal ones included.", metadata.topics().count()),
            ("whittle_nodes", "Nodes of the cluster, up or not.", nodes.len()),
            ("whittle_nodes_down", "Nodes that this one cannot reach.", down),
            ("whittle_metadata_voters", "Nodes that vote on the metadata, or 0 while it has no leader.", voters),
            ("whittle_partitions_led", "Partitions that this node leads.", led),
            ("whittle_partitions_leaderless", "Partitions of the cluster for which this node knows no leader.", leaderless),
            ("whittle_partitions_under_replicated", "Partitions that this node leads, with a replica out of sync.", under_replicated),
            ("whittle_partitions_moving", "Partitions of the cluster that are being reassigned.", moving),
        ];
        for (name, help, value) in gauges {
            report.gauge(name, help, &[], value as f64);
        }
        report
    }
}

pub(super) fn no_leader() -> ApiError {
    let message = "The partition has no leader at present";
    ApiError::new(ErrorCode::LeaderNotAvailable, message)
}
