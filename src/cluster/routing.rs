//! Reaches partitions on their shards, with one message for each shard, and on other nodes.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use smallvec::SmallVec;

use super::leaders::no_leader;
use super::wire::{Request, TransactionStep};
use super::{Cluster, StepError, Topic};
use crate::model::{ApiError, ErrorCode, LeaderEpoch, Offset, PartitionKey, Producer, ShardId};
use crate::partition::{Partition, Partitions};
use crate::runtime::{Call, within};

/// Metrics go without the figures of a node that takes longer.
const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);

pub type Route = (ShardId, PartitionKey);
type Answers<R> = Vec<Result<R, ApiError>>;

/// Work that is under way on several shards. Dropping it cancels what has not been sequenced.
pub struct Scatter<R> {
    /// For each job, the call that has its answer.
    places: Vec<Result<usize, ApiError>>,
    calls: Vec<Option<Call<Answers<R>>>>,
}

impl TransactionStep {
    /// Only under the leadership of `epoch`.
    pub async fn take(
        self,
        partitions: &Rc<Partitions>,
        key: PartitionKey,
        epoch: LeaderEpoch,
    ) -> Result<(), ApiError> {
        let (partition, producer) = (partitions.get(key)?, self.producer);
        if epoch != partition.leader_epoch()? {
            return Err(no_leader());
        }
        let epoch = self.coordinator_epoch;
        match self.commit {
            None => partition.begin_transaction(producer, epoch).await?,
            Some(commit) => partition.end_transaction(producer, commit, epoch).await?,
        }
        Ok(())
    }
}

impl Cluster {
    /// The way to this node's replica.
    pub fn route(&self, topic: &Topic, index: i32) -> Result<Route, ApiError> {
        let placement = topic.placement(index)?;
        if !placement.holders().contains(&self.config.node_id) {
            let message = "this broker has no replica of the partition";
            return Err(ApiError::new(ErrorCode::NotLeaderOrFollower, message));
        }
        Ok((self.shard_of(placement.slot), topic.key(index)))
    }

    pub(super) fn shard_of(&self, slot: u64) -> ShardId {
        ShardId(slot as usize % self.shard.count())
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
        let mut groups = SmallVec::<[(ShardId, Vec<_>); 2]>::new();
        let mut assign = |((shard, key), input): (Route, I)| {
            let known = groups.iter().position(|(known, _)| *known == shard);
            let group = known.unwrap_or_else(|| {
                groups.push((shard, Vec::new()));
                groups.len() - 1
            });
            groups[group].1.push((key, input));
            group
        };
        let places = jobs.into_iter().map(|job| job.map(&mut assign)).collect();
        let mut calls = Vec::from_iter(groups.iter().map(|_| None));
        // This shard comes last, so that the others work while it does.
        for is_here in [false, true] {
            for ((to, jobs), call) in groups.iter_mut().zip(&mut calls) {
                if (*to == self.shard.id()) != is_here {
                    continue;
                }
                let jobs = std::mem::take(jobs);
                *call = Some(self.shard.call(*to, move |partitions: Rc<Partitions>| {
                    join_all(jobs.into_iter().map(|(key, input)| {
                        let started = partitions.get(key).map(|partition| work(partition, input));
                        async move { started?.await }
                    }))
                }));
            }
        }
        Scatter { places, calls }
    }

    /// Durably admits the producer's transactional writes to a partition, wherever it is.
    pub async fn begin_transaction(
        self: &Rc<Self>,
        key: PartitionKey,
        producer: Producer,
        coordinator_epoch: i32,
    ) -> Result<(), StepError> {
        let step = TransactionStep {
            producer,
            coordinator_epoch,
            commit: None,
        };
        self.transact(key, step).await
    }

    /// Writes the producer's commit or abort record to a partition, wherever it is.
    pub async fn end_transaction(
        self: &Rc<Self>,
        key: PartitionKey,
        producer: Producer,
        commit: bool,
        coordinator_epoch: i32,
    ) -> Result<(), StepError> {
        let step = TransactionStep {
            producer,
            coordinator_epoch,
            commit: Some(commit),
        };
        self.transact(key, step).await
    }

    async fn transact(
        self: &Rc<Self>,
        key: PartitionKey,
        step: TransactionStep,
    ) -> Result<(), StepError> {
        let metadata = self.metadata();
        let topic = metadata.topic_by_id(key.topic);
        let placement = topic.and_then(|topic| topic.placement(key.index));
        let slot = placement.map_err(StepError::Unavailable)?.slot;
        let led = self.leader_of(key);
        let (leader, lead) = led.ok_or_else(|| StepError::Unavailable(no_leader()))?;
        let request = Request::Transact(key, lead.epoch, step);
        Ok(self.ask(leader, slot, request).await?)
    }

    /// How many records a consumer at each of these offsets has yet to be given, if that is known.
    pub async fn survivors(self: &Rc<Self>, asked: &[(PartitionKey, Offset)]) -> Vec<Option<u64>> {
        let mut counts = self.survivors_here(asked).await;
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (place, (key, _)) in asked.iter().enumerate() {
            if let Some((leader, _)) = self.leader_of(*key)
                && leader != self.config.node_id
                && counts[place].is_none()
            {
                by_leader.entry(leader).or_default().push(place);
            }
        }
        let answers = by_leader.iter().map(|(leader, places)| {
            let request = Request::Survivors(places.iter().map(|place| asked[*place]).collect());
            let answer = self.ask::<Vec<Option<u64>>>(*leader, 0, request);
            within(self.shard.scheduler(), SURVEY_TIMEOUT, answer)
        });
        for (places, answer) in by_leader.values().zip(join_all(answers).await) {
            let found = answer.and_then(Result::ok).unwrap_or_default();
            places
                .iter()
                .zip(found)
                .for_each(|(place, count)| counts[*place] = count);
        }
        counts
    }

    /// Only a leader answers, since another replica may be far behind.
    pub(super) async fn survivors_here(
        &self,
        asked: &[(PartitionKey, Offset)],
    ) -> Vec<Option<u64>> {
        let metadata = self.metadata();
        let jobs = asked.iter().map(|(key, offset)| {
            Ok((
                self.route(metadata.topic_by_id(key.topic)?, key.index)?,
                *offset,
            ))
        });
        let counts = self.scatter(jobs, |partition, offset| async move {
            partition.leader_epoch()?;
            Ok(partition.survivors_from(offset))
        });
        counts.gather().await.into_iter().map(Result::ok).collect()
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
        let answer = |place: Result<usize, ApiError>| {
            let answer = by_shard[place?].next();
            answer.expect("a shard answers each of its jobs")
        };
        self.places.into_iter().map(answer).collect()
    }
}
