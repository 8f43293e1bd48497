//! What this node's partitions hold.

use std::collections::BTreeMap;
use std::future::ready;
use std::path::{Path, PathBuf};

use super::{Caller, PartitionSet, Service};
use crate::cluster::Topic;
use crate::model::{ApiError, ErrorCode, Offset, ShardId};
use crate::partition::PartitionStatus;
use crate::runtime::FileSystem;
use crate::security::{Operation, Resource};

pub struct LedPartition {
    pub index: i32,
    pub shard: ShardId,
    pub status: PartitionStatus,
}

pub struct LogDir<'a> {
    pub path: PathBuf,
    pub file_system: Option<FileSystem>,
    /// By topic, the index and the bytes of each replica.
    pub sizes: BTreeMap<&'a str, Vec<(i32, u64)>>,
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

    /// How many records a consumer at each of these offsets has yet to be given, in order.
    pub async fn count_live(
        &self,
        caller: &Caller,
        name: &str,
        from: &[(i32, i64)],
    ) -> Result<Vec<Result<u64, ApiError>>, ApiError> {
        let metadata = self.cluster.metadata();
        let topic = self.topic(caller, &metadata, Operation::Describe, name)?;
        let jobs = from.iter();
        let jobs = jobs
            .map(|&(index, offset)| Ok((self.cluster.route(topic, index)?, Offset(offset.max(0)))));
        let counts = self.scatter(caller, jobs, |partition, offset| {
            let count = partition
                .leader_epoch()
                .map(|_| partition.survivors_from(offset));
            ready(count.map_err(ApiError::from))
        });
        Ok(counts.await)
    }

    /// The data directory, with those of the partitions that have a replica in it.
    pub async fn describe_log_dir<'a>(
        &self,
        caller: &Caller,
        asked: PartitionSet<'a>,
    ) -> Result<LogDir<'a>, ApiError> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let (metadata, mut known) = (self.cluster.metadata(), Vec::new());
        for (name, indexes) in asked {
            if let Ok(topic) = metadata.topic(name) {
                let indexes = indexes.range(topic.indexes());
                known.extend(indexes.map(|index| (name, &**topic, *index)));
            }
            caller.pace().await;
        }
        let partitions = known.iter().map(|(_, topic, index)| (*topic, *index));
        let statuses = self.statuses(caller, partitions).await;
        let mut sizes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for ((name, _, index), status) in known.into_iter().zip(statuses) {
            let size = status.map(|status| (index, status.size_bytes));
            sizes.entry(name).or_default().extend(size);
            caller.pace().await;
        }
        let path = self.config.data_dir.clone();
        Ok(LogDir {
            file_system: FileSystem::of(&path).ok(),
            path,
            sizes,
        })
    }

    /// Says for each replica whether it is in the directory named, which can only be the one that
    /// this node has.
    pub async fn move_to_log_dirs<'a>(
        &self,
        caller: &Caller,
        asked: impl Iterator<Item = (&'a str, i32, &'a Path)>,
    ) -> Vec<Result<(), ApiError>> {
        let allowed = self.authorize(caller, Operation::Alter, Resource::Cluster);
        let metadata = self.cluster.metadata();
        let outcomes = asked.map(|(topic, index, path)| {
            allowed.clone()?;
            if path != self.config.data_dir {
                let message = "The broker has no such directory";
                return Err(ApiError::new(ErrorCode::LogDirNotFound, message));
            }
            let route = metadata
                .topic(topic)
                .and_then(|it| self.cluster.route(it, index));
            let absent =
                |error: ApiError| ApiError::new(ErrorCode::ReplicaNotAvailable, error.message);
            route.map(drop).map_err(absent)
        });
        caller.collect(outcomes).await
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
