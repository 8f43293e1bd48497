//! Reaches partitions on their shards, with one message for each shard.

use std::rc::Rc;

use futures_util::future::{OptionFuture, join_all};

use super::{Cluster, Topic};
use crate::model::{ApiError, PartitionKey, Producer, ShardId};
use crate::partition::{Partition, Partitions};
use crate::runtime::Call;

pub type Route = (ShardId, PartitionKey);

/// Work that is under way on several shards. Dropping it cancels what has not been sequenced.
pub struct Scatter<R> {
    /// For each job, the shard that has its answer.
    places: Vec<Result<ShardId, ApiError>>,
    calls: Vec<Option<Call<Vec<Result<R, ApiError>>>>>,
}

impl Cluster {
    pub fn route(&self, topic: &Topic, index: i32) -> Result<Route, ApiError> {
        let shard = topic.placement(index)?.slot as usize % self.shard.count();
        Ok((ShardId(shard), topic.key(index)))
    }

    /// The topic's partitions that live on this shard.
    pub fn local_indexes(&self, topic: &Topic) -> impl Iterator<Item = i32> {
        let is_here = |(shard, _): Route| shard == self.shard.id();
        let indexes = topic.indexes();
        indexes.filter(move |index| self.route(topic, *index).is_ok_and(is_here))
    }

    /// Starts `work` on each job's partition. A job that is an error is its own answer.
    ///
    /// The messages are sent now, and `work` is called on receipt, so the writes of successive
    /// calls are sequenced in order.
    pub fn scatter<I: Send + 'static, R: Send + 'static, F>(
        &self,
        jobs: impl IntoIterator<Item = Result<(Route, I), ApiError>>,
        work: fn(Rc<Partition>, I) -> F,
    ) -> Scatter<R>
    where
        F: Future<Output = Result<R, ApiError>> + 'static,
    {
        let mut by_shard: Vec<Vec<_>> = self.shard.all().map(|_| Vec::new()).collect();
        let mut assign = |((shard, key), input): (Route, I)| {
            by_shard[shard.0].push((key, input));
            shard
        };
        let places = jobs.into_iter().map(|job| job.map(&mut assign)).collect();
        let mut calls: Vec<_> = self.shard.all().map(|_| None).collect();
        // This shard comes last, so that the others work while it does.
        for step in 1..=calls.len() {
            let to = (self.shard.id().0 + step) % calls.len();
            let jobs = std::mem::take(&mut by_shard[to]);
            if jobs.is_empty() {
                continue;
            }
            calls[to] = Some(
                self.shard
                    .call(ShardId(to), move |partitions: Rc<Partitions>| {
                        join_all(jobs.into_iter().map(|(key, input)| {
                            let started =
                                partitions.get(key).map(|partition| work(partition, input));
                            async move { started?.await }
                        }))
                    }),
            );
        }
        Scatter { places, calls }
    }

    /// Durably admits the producer's transactional writes to a partition, wherever it is.
    pub async fn begin_transaction(
        &self,
        key: PartitionKey,
        producer: Producer,
    ) -> Result<(), ApiError> {
        let begin = async move |partitions: Rc<Partitions>| {
            partitions.get(key)?.begin_transaction(producer).await
        };
        self.shard.call(self.shard_of(key)?, begin).await
    }

    /// Writes the producer's commit or abort record to a partition, wherever it is.
    /// A partition of a deleted topic gives `UNKNOWN_TOPIC_OR_PARTITION`.
    pub async fn end_transaction(
        &self,
        key: PartitionKey,
        producer: Producer,
        commit: bool,
        coordinator_epoch: i32,
    ) -> Result<(), ApiError> {
        let end = async move |partitions: Rc<Partitions>| {
            let partition = partitions.get(key)?;
            let ended = partition.end_transaction(producer, commit, coordinator_epoch);
            ended.await
        };
        self.shard.call(self.shard_of(key)?, end).await
    }

    fn shard_of(&self, key: PartitionKey) -> Result<ShardId, ApiError> {
        let metadata = self.metadata();
        let topic = metadata.topic_by_id(key.topic);
        let topic = topic.map_err(|_| super::unknown_topic(&key.topic.to_string()))?;
        Ok(self.route(topic, key.index)?.0)
    }
}

impl<R: 'static> Scatter<R> {
    /// The answers, in the order of the jobs.
    pub async fn gather(self) -> Vec<Result<R, ApiError>> {
        let mut by_shard = Vec::with_capacity(self.calls.len());
        for call in self.calls {
            let answers = OptionFuture::from(call).await;
            by_shard.push(answers.unwrap_or_default().into_iter());
        }
        let answer = |place: Result<ShardId, ApiError>| {
            let answer = by_shard[place?.0].next();
            answer.expect("a shard answers each of its jobs")
        };
        self.places.into_iter().map(answer).collect()
    }
}
