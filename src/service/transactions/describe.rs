//! The state of one transaction, and the producers of one partition.

use std::sync::Arc;

use crate::cluster::{Metadata, Topic};
use crate::coordinator::transactions::{Transaction, Transactions};
use crate::model::{ApiError, PartitionKey};
use crate::partition::ProducerSummary;
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// A topic's name, and some of its partitions.
type NamedPartitions = (Arc<str>, Vec<i32>);

/// A topic whose producers the caller may see. Only [`Service::topic_of_producers`] makes one.
pub struct ReadableTopic<'a>(&'a Arc<Topic>);

impl Service {
    /// Its partitions are given apart, without those of topics that the caller may not describe.
    pub async fn describe_transaction(
        &self,
        caller: &Caller,
        id: &str,
    ) -> Result<(Transaction, Vec<NamedPartitions>), ApiError> {
        self.admit_transactional_id(caller, Operation::Describe, id)?;
        let asked = Transactions::ask(&self.shard, id, async |at, id| at.describe(id));
        let mut transaction = asked.await?;
        let keys = Vec::from_iter(std::mem::take(&mut transaction.partitions));
        let metadata = self.cluster.metadata();
        let named = |run: &[PartitionKey]| {
            let name = &metadata.topic_by_id(run[0].topic).ok()?.name;
            let is_visible = self.may(caller, Operation::Describe, Resource::Topic(name));
            is_visible.then(|| (name.clone(), run.iter().map(|key| key.index).collect()))
        };
        let runs = keys.chunk_by(|a, b| a.topic == b.topic);
        let topics = caller.collect(runs.map(named)).await;
        Ok((transaction, topics.into_iter().flatten().collect()))
    }

    pub fn topic_of_producers<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
        name: &str,
    ) -> Result<ReadableTopic<'a>, ApiError> {
        let topic = self.topic(caller, metadata, Operation::Read, name);
        topic.map(ReadableTopic)
    }

    /// Of one partition that this node leads, since any one may have most of the broker's producers.
    pub async fn describe_producers(
        &self,
        topic: &ReadableTopic<'_>,
        index: i32,
    ) -> Result<Vec<ProducerSummary>, ApiError> {
        let job = (self.cluster.route(topic.0, index)?, ());
        let scatter = self.cluster.scatter([Ok(job)], |partition, ()| async move {
            partition.leader_epoch()?;
            Ok(partition.producers())
        });
        scatter.gather().await.remove(0)
    }
}
