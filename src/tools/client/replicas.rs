//! Where replicas are, and moving them.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, BrokerId, DescribeLogDirsRequest, ElectLeadersRequest,
    ListPartitionReassignmentsRequest, UnregisterBrokerRequest,
};

use super::{Client, Result, by_topic, check, partition_name};
use crate::model::{NodeId, PartitionName};

/// What a node stores.
#[derive(Default)]
pub struct Disk {
    pub sizes: BTreeMap<PartitionName, u64>,
    /// Older brokers do not say.
    pub free_bytes: Option<u64>,
}

impl Client {
    /// It is asked once, so that a node which is down is not waited for.
    pub fn disk(&mut self, node: NodeId) -> Result<Disk> {
        let answer = self.call_node(node, &DescribeLogDirsRequest::default().with_topics(None))?;
        check(answer.error_code, None, || {
            format!("node {node} does not describe its disk")
        })?;
        let mut disk = Disk::default();
        for directory in answer.results {
            if let Ok(free) = u64::try_from(directory.usable_bytes) {
                *disk.free_bytes.get_or_insert(0) += free;
            }
            for topic in directory.topics {
                for it in topic.partitions {
                    let name = partition_name(&topic.name, it.partition_index);
                    disk.sizes.insert(name, it.partition_size.max(0) as u64);
                }
            }
        }
        Ok(disk)
    }

    /// Whether the node answers now.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.dial(node).is_ok()
    }

    /// Begins the moves.
    pub fn reassign<'a>(
        &mut self,
        moves: impl IntoIterator<Item = (&'a PartitionName, &'a [NodeId])>,
    ) -> Result<()> {
        let partitions = moves.into_iter().map(|(name, nodes)| {
            let replicas = nodes.iter().map(|node| BrokerId(node.0)).collect();
            (
                name,
                ReassignablePartition::default()
                    .with_partition_index(name.index)
                    .with_replicas(Some(replicas)),
            )
        });
        let topics = by_topic(partitions).map(|(name, all)| {
            ReassignableTopic::default()
                .with_name(name)
                .with_partitions(all)
        });
        let request = AlterPartitionReassignmentsRequest::default()
            .with_timeout_ms(self.timeout_ms())
            .with_topics(topics.collect());
        let answer = self.ask_any(&request, "cannot move the replicas", |answer| {
            let partitions = answer.responses.iter().flat_map(|it| &it.partitions);
            let partitions = partitions.map(|it| (it.error_code, &it.error_message));
            partitions
                .chain([(answer.error_code, &answer.error_message)])
                .collect()
        });
        answer.map(drop)
    }

    /// The partitions whose replicas are on the move, and where to.
    pub fn moving(&mut self) -> Result<BTreeMap<PartitionName, Vec<NodeId>>> {
        let request = ListPartitionReassignmentsRequest::default()
            .with_timeout_ms(self.timeout_ms())
            .with_topics(None);
        let answer = self.ask_any(&request, "cannot list the moves", |it| {
            vec![(it.error_code, &it.error_message)]
        })?;
        let moving = answer.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|it| {
                let staying = it
                    .replicas
                    .iter()
                    .filter(|id| !it.removing_replicas.contains(id));
                (
                    partition_name(&topic.name, it.partition_index),
                    staying.map(|id| NodeId(id.0)).collect(),
                )
            })
        });
        Ok(moving.collect())
    }

    /// Holds elections in these partitions, or in all, and gives each one's outcome. A clean one
    /// is for the partition's first replica.
    pub fn elect(
        &mut self,
        is_unclean: bool,
        partitions: Option<&[PartitionName]>,
    ) -> Result<Vec<(PartitionName, Result<()>)>> {
        let topics = partitions.map(|all| {
            let topics = by_topic(all.iter().map(|name| (name, name.index)));
            topics
                .map(|(name, all)| {
                    TopicPartitions::default()
                        .with_topic(name)
                        .with_partitions(all)
                })
                .collect()
        });
        let request = ElectLeadersRequest::default()
            .with_election_type(is_unclean.into())
            .with_timeout_ms(self.timeout_ms())
            .with_topic_partitions(topics);
        let answer = self.ask_any(&request, "cannot elect leaders", |it| {
            vec![(it.error_code, &None)]
        })?;
        let outcomes = answer.replica_election_results.iter().flat_map(|topic| {
            topic.partition_result.iter().map(|it| {
                let outcome = check(it.error_code, it.error_message.as_deref(), || {
                    "the election failed".into()
                });
                (partition_name(&topic.topic, it.partition_id), outcome)
            })
        });
        Ok(outcomes.collect())
    }

    pub fn unregister(&mut self, node: NodeId) -> Result<()> {
        let request = UnregisterBrokerRequest::default().with_broker_id(BrokerId(node.0));
        self.ask_any(&request, "cannot remove the node", |it| {
            vec![(it.error_code, &it.error_message)]
        })
        .map(drop)
    }

    /// How long an operation may go without success.
    pub fn timeout(&self) -> std::time::Duration {
        self.settings.timeout
    }
}
