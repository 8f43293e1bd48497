//! Which brokers there are, and which leads what.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::replicas::METADATA_LOG;
use super::wire::Request;
use super::{Cluster, Topic};
use crate::model::{ApiError, Endpoint, ErrorCode, LeaderEpoch, Listener, NodeId, PartitionKey};
use crate::partition::Partitions;
use crate::replication::Leadership;
use crate::runtime::{Report, within};

/// A handover is given up sooner.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(3);
/// A node that is down stays in Metadata for this long, as one does in Kafka until its session
/// ends. librdkafka 2.16 hangs if a group's coordinator leaves the list within 15 s of its last use.
const STILL_LISTED: Duration = Duration::from_secs(20);

impl Cluster {
    /// A partition's leader, that leader's epoch, and the replicas that are in sync.
    pub fn leader(
        &self,
        topic: &Topic,
        index: i32,
    ) -> Result<(NodeId, LeaderEpoch, Vec<NodeId>), ApiError> {
        let holders = topic.placement(index)?.holders();
        if self.member.is_none() {
            let node = self.config.node_id;
            return Ok((node, LeaderEpoch(0), vec![node]));
        }
        let (node, lead) = self.leader_of(topic.key(index)).ok_or_else(no_leader)?;
        let in_sync = holders.iter().filter(|node| lead.in_sync.contains(node));
        Ok((node, lead.epoch, in_sync.copied().collect()))
    }

    /// `None` on a single node.
    pub(super) fn leader_of(&self, key: PartitionKey) -> Option<(NodeId, Arc<Leadership>)> {
        self.member.as_ref()?.view.borrow().leads.get(&key).cloned()
    }

    pub fn is_live(&self, node: NodeId) -> bool {
        let mut members = self.member.iter();
        node == self.config.node_id || members.any(|it| it.view.borrow().live.contains(&node))
    }

    /// Whether this node is in touch with enough others for its word on leaders to count.
    pub fn has_majority(&self) -> bool {
        let nodes = self.nodes();
        nodes.iter().filter(|node| self.is_live(**node)).count() > nodes.len() / 2
    }

    /// Up or not.
    pub fn nodes(&self) -> Vec<NodeId> {
        match self.member {
            Some(_) => self.metadata().nodes.keys().copied().collect(),
            None => vec![self.config.node_id],
        }
    }

    /// The broker that clients should send changes of metadata to. Any other would do.
    pub fn controller(&self) -> NodeId {
        let leader = self.leader_of(METADATA_LOG);
        leader.map_or(self.config.node_id, |(node, _)| node)
    }

    /// The brokers, for a client that came in by `listener` at the address `reached`.
    pub fn brokers(&self, listener: &Listener, reached: SocketAddr) -> Vec<(NodeId, Endpoint)> {
        let Some(member) = &self.member else {
            let advertised = listener.advertised.clone();
            return vec![(self.config.node_id, advertised.unwrap_or(reached.into()))];
        };
        // A node that is cut off must not make its clients forget the others.
        let (metadata, lists_all) = (self.metadata(), !self.has_majority());
        let (last_live, now) = (member.last_live.borrow(), self.shard.scheduler().uptime());
        let is_recent = |id| last_live.get(id).is_some_and(|&at| now < at + STILL_LISTED);
        let listed = metadata.nodes.iter();
        let listed = listed.filter(|(id, _)| lists_all || self.is_live(**id) || is_recent(*id));
        let endpoints =
            listed.map(|(id, node)| Some((*id, node.listeners.get(&listener.name)?.clone())));
        endpoints.flatten().collect()
    }

    /// Returns once the partition's first replica leads it.
    pub async fn elect_preferred(
        self: &Rc<Self>,
        topic: &Topic,
        index: i32,
    ) -> Result<(), ApiError> {
        let (placement, key) = (topic.placement(index)?, topic.key(index));
        let unavailable = || {
            let message = "The preferred replica is down, is not in sync, or cannot serve yet";
            ApiError::new(ErrorCode::PreferredLeaderNotAvailable, message)
        };
        let preferred = *placement.replicas.first().ok_or_else(unavailable)?;
        let (leader, ..) = self.leader(topic, index).map_err(|_| unavailable())?;
        if leader == preferred {
            let message = "The preferred replica leads already";
            return Err(ApiError::new(ErrorCode::ElectionNotNeeded, message));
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

    /// What keeps this node from serving, though it has started. A partition counts only if a
    /// majority of its nodes is up, since it is then not for want of another node.
    pub fn ailment(&self) -> Option<String> {
        self.member.as_ref()?;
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
            .map(|(_, lead)| lead.members.voters.len());
        let voters = voters.unwrap_or(usize::from(self.member.is_none()));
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
