//! What a caller may know of the cluster: its topics, who leads them, and who coordinates what.

use std::sync::Arc;

use super::{Caller, Service, TopicSelector, WAVE};
use crate::cluster::{Metadata, Quorum, Topic};
use crate::model::{
    ApiError, ErrorCode, LeaderEpoch, NodeId, OFFSETS_TOPIC, TRANSACTIONS_TOPIC,
    validate_topic_name,
};
use crate::security::{Operation, Resource};

/// Where one partition is, as this node sees it.
pub struct PartitionView<'a> {
    pub index: i32,
    pub replicas: &'a [NodeId],
    pub offline: Vec<NodeId>,
    /// The leader, its epoch, and the replicas that are in sync.
    pub leader: Result<(NodeId, LeaderEpoch, Vec<NodeId>), ApiError>,
}

#[derive(Clone, Copy)]
pub enum CoordinatorKey<'a> {
    Group(&'a str),
    Transaction(&'a str),
}

impl Service {
    pub async fn describe_quorum(&self, caller: &Caller) -> Result<Quorum, ApiError> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        self.cluster.quorum().await
    }

    /// All topics that the caller may describe, in order of name.
    pub async fn visible_topics<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
    ) -> Vec<&'a Arc<Topic>> {
        let mut visible = Vec::new();
        for topic in metadata.topics() {
            let is_visible = self.may(caller, Operation::Describe, Resource::Topic(&topic.name));
            visible.extend(is_visible.then_some(topic));
            caller.pace().await;
        }
        visible
    }

    /// Creates those of the named topics that are missing, if the broker does so on first use.
    /// Gives for each why it could not.
    pub async fn create_on_first_use(
        &self,
        caller: &Caller,
        asked: &[TopicSelector<'_>],
    ) -> Vec<Option<ErrorCode>> {
        let mut refusals = Vec::new();
        for wave in asked.chunks(WAVE) {
            let names = wave.iter().map(|asked| match asked {
                TopicSelector::Name(name) if self.config.auto_create_topics => Some(*name),
                _ => None,
            });
            let names = Vec::from_iter(names);
            let refused = self.create_missing_topics(caller, &names).await;
            refusals.extend(refused.unwrap_or_else(|| vec![None; wave.len()]));
            caller.pace().await;
        }
        refusals
    }

    /// Finds a topic that the caller may describe.
    pub fn describe_topic<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
        asked: TopicSelector,
    ) -> Result<&'a Arc<Topic>, ApiError> {
        match asked {
            TopicSelector::Id(id) => self.topic_by_id(caller, metadata, Operation::Describe, id),
            TopicSelector::Name(name) => {
                self.authorize(caller, Operation::Describe, Resource::Topic(name))?;
                validate_topic_name(name)?;
                metadata.topic(name)
            }
        }
    }

    /// The partitions of a topic that the caller has been shown, from `first` on.
    pub fn partition_views<'a>(
        &'a self,
        topic: &'a Topic,
        first: usize,
    ) -> impl ExactSizeIterator<Item = PartitionView<'a>> {
        let placed = topic.indexes().zip(&topic.partitions).skip(first);
        placed.map(|(index, placement)| {
            let replicas = placement.holders();
            let offline = replicas.iter().filter(|node| !self.cluster.is_live(**node));
            PartitionView {
                index,
                replicas,
                offline: offline.copied().collect(),
                leader: self.cluster.leader(topic, index),
            }
        })
    }

    pub async fn find_coordinator(
        &self,
        caller: &Caller,
        key: CoordinatorKey<'_>,
    ) -> Result<NodeId, ApiError> {
        let (name, resource) = match key {
            CoordinatorKey::Group(id) => (OFFSETS_TOPIC, Resource::Group(id)),
            CoordinatorKey::Transaction(id) => (TRANSACTIONS_TOPIC, Resource::TransactionalId(id)),
        };
        self.authorize(caller, Operation::Describe, resource)?;
        let unavailable =
            |error: ApiError| ApiError::new(ErrorCode::CoordinatorNotAvailable, error.message);
        let topic = self.cluster.internal_topic(name).await;
        let topic = topic.map_err(|error| unavailable(error.into()))?;
        let index = topic.index_for(resource.name());
        Ok(self.cluster.leader(&topic, index).map_err(unavailable)?.0)
    }
}
