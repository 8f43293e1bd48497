//! What this node's partitions hold.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use super::{Caller, Service};
use crate::cluster::Topic;
use crate::model::{ApiError, ShardId};
use crate::partition::PartitionStatus;
use crate::security::{Operation, Resource};

pub struct LedPartition {
    pub index: i32,
    pub shard: ShardId,
    pub status: PartitionStatus,
}

impl Service {
    /// The partitions of a topic that this node leads.
    pub async fn describe_partitions(
        &self,
        caller: &Caller,
        name: &str,
    ) -> Result<Vec<LedPartition>, ApiError> {
        let metadata = self.cluster.metadata();
        let topic = &**self.topic(caller, &metadata, Operation::DescribeConfigs, name)?;
        let statuses = self
            .statuses(caller, topic.indexes().map(|index| (topic, index)))
            .await;
        let mut led = Vec::new();
        for (index, status) in topic.indexes().zip(statuses) {
            let leader = self.cluster.leader(topic, index);
            let is_led = leader.is_ok_and(|(node, ..)| node == self.config.node_id);
            if let (Ok(status), true) = (status, is_led) {
                let (shard, _) = self.cluster.route(topic, index)?;
                led.push(LedPartition {
                    index,
                    shard,
                    status,
                });
            }
        }
        Ok(led)
    }

    /// By topic, the index and the bytes of each replica on this node that `is_asked` selects.
    pub async fn replica_sizes(
        &self,
        caller: &Caller,
        is_asked: impl Fn(&str, i32) -> bool,
    ) -> Result<BTreeMap<Arc<str>, Vec<(i32, u64)>>, ApiError> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let metadata = self.cluster.metadata();
        let all = metadata
            .topics()
            .flat_map(|t| t.indexes().map(|index| (&**t, index)));
        let partitions = Vec::from_iter(all.filter(|(topic, index)| is_asked(&topic.name, *index)));
        let statuses = self.statuses(caller, partitions.iter().copied()).await;
        let mut sizes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((topic, index), status) in partitions.into_iter().zip(statuses) {
            let size = status.map(|status| (index, status.size_bytes));
            sizes.entry(topic.name.clone()).or_default().extend(size);
        }
        Ok(sizes)
    }

    async fn statuses<'a>(
        &self,
        caller: &Caller,
        partitions: impl Iterator<Item = (&'a Topic, i32)>,
    ) -> Vec<Result<PartitionStatus, ApiError>> {
        let jobs = partitions.map(|(topic, index)| Ok((self.cluster.route(topic, index)?, ())));
        self.scatter(caller, jobs, |partition, ()| ready(Ok(partition.status())))
            .await
    }
}
