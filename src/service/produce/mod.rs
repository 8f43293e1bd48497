//! Produce: batches are checked on the caller's shard, and stored on their partitions'.
//!
//! A front end adds a request's batches to a [`Produce`], sends them, and finishes the
//! [`PendingWrites`]. Once they are sent the next request may follow, and its batches stay behind.

mod check;
mod memory;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, TryFutureExt};
use smallvec::SmallVec;

use self::check::Checker;
pub use self::memory::RequestMemory;
use super::{Caller, Service, WAVE};
use crate::cluster::{Metadata, Route, Scatter, Topic};
use crate::lifetime::Instructions;
use crate::model::{ApiError, Codec, ErrorCode, PartitionName, ShardId, TopicId};
use crate::partition::{Partition, Prepared, Produced};
use crate::security::Operation;

/// How much of an oversize request is being written at a time.
const WAVE_BYTES: usize = 8 << 20;
/// Inflating a batch of this size takes longer than crossing to another shard.
const COSTLY_BYTES: usize = 16 << 10;

/// A batch and where it goes, or why it is refused.
type Job = Result<(Route, Prepared), ApiError>;

/// The markers of a batch, with the batch's place in the request.
type Marked = (usize, PartitionName, Arc<Instructions>);

pub struct ProduceOptions<'a> {
    pub transactional_id: Option<&'a str>,
    /// Whether a transactional batch adds its partition to the transaction.
    pub joins_transaction: bool,
    /// Why the client may not use zstd, if it may not.
    pub zstd_refusal: Option<&'static str>,
}

/// A topic that the caller may write to. Only a [`Produce`] makes one.
pub struct WritableTopic<'a>(&'a Arc<Topic>);

/// The batches of one request, checked and not yet sent.
pub struct Produce<'a, M> {
    service: &'a Service,
    caller: &'a Caller,
    memory: &'a M,
    checker: Checker<'a, M>,
    /// The transaction that the batches' partitions are to join.
    joining: Option<&'a str>,
    jobs: Vec<Job>,
    marked: Vec<Marked>,
}

/// The batches of one request, on their way to their partitions.
#[must_use = "markers are audited when the writes are finished"]
pub struct PendingWrites {
    /// Those of the first batches, if they are stored already.
    outcomes: Vec<Result<Produced, ApiError>>,
    waves: SmallVec<[Scatter<Produced>; 1]>,
    routes: Vec<Option<Route>>,
    marked: Vec<Marked>,
}

impl<'a, M: RequestMemory> Produce<'a, M> {
    pub fn topic<'m>(
        &self,
        metadata: &'m Metadata,
        name: &str,
    ) -> Result<WritableTopic<'m>, ApiError> {
        let topic = self
            .service
            .topic(self.caller, metadata, Operation::Write, name);
        topic.map(WritableTopic)
    }

    pub fn topic_by_id<'m>(
        &self,
        metadata: &'m Metadata,
        id: TopicId,
    ) -> Result<WritableTopic<'m>, ApiError> {
        let topic = self
            .service
            .topic_by_id(self.caller, metadata, Operation::Write, id);
        topic.map(WritableTopic)
    }

    /// Checks a batch. `is_follower` is what the client's
    /// [`ProducerOrder`](crate::partition::ProducerOrder) says of it.
    pub async fn add(
        &mut self,
        topic: &WritableTopic<'_>,
        index: i32,
        batch: Bytes,
        is_follower: bool,
    ) {
        let mut job = self.checker.check(topic.0, index, batch).await;
        if let Ok((_, prepared)) = &mut job {
            prepared.is_follower = is_follower;
            if let Some(markers) = prepared
                .shared_instructions()
                .filter(|it| !it.markers.is_empty())
            {
                let partition = topic.0.partition_name(index);
                self.marked.push((self.jobs.len(), partition, markers));
            }
        }
        self.jobs.push(job);
    }

    /// Where each batch would best have been checked. That is here if it was costly, which spreads the cost.
    pub fn best_shards(&self) -> impl Iterator<Item = ShardId> {
        self.jobs.iter().flatten().map(|((shard, _), batch)| {
            match batch.header().codec != Codec::None && batch.size_bytes() >= COSTLY_BYTES {
                true => self.service.shard.id(),
                false => *shard,
            }
        })
    }

    /// Keeps the place of a batch that is refused unseen.
    pub fn refuse(&mut self, error: ApiError) {
        self.jobs.push(Err(error));
    }

    async fn join_transaction(&mut self, id: &str) {
        let write_of = |job: &Job| {
            let (route, batch) = job.as_ref().ok().filter(|it| it.1.header().transactional)?;
            Some((*route, batch.header().producer()?))
        };
        let writes = Vec::from_iter(self.jobs.iter().filter_map(write_of));
        let outcomes = self
            .service
            .join_transaction(self.caller, id, &writes)
            .await;
        let joining = self.jobs.iter_mut().filter(|job| write_of(job).is_some());
        for (job, outcome) in joining.zip(outcomes) {
            if let Err(error) = outcome {
                *job = Err(error);
            }
        }
    }

    pub async fn send(mut self, timeout: Option<Duration>) -> PendingWrites {
        if let Some(id) = self.joining {
            Box::pin(self.join_transaction(id)).await;
        }
        let (service, mut jobs) = (self.service, self.jobs);
        let routes = Vec::from_iter(jobs.iter().map(|job| job.as_ref().ok().map(|job| job.0)));
        let mut outcomes = Vec::new();
        // Each batch is copied for its write, so an oversize request goes to the disk a part at a time.
        while self.memory.holds_oversize()
            && let Some(count) = first_wave(&jobs)
        {
            outcomes.extend(service.store(jobs.drain(..count), timeout).gather().await);
        }
        let (mut jobs, mut waves) = (jobs.into_iter(), SmallVec::new());
        while jobs.len() > 0 {
            waves.push(service.store(jobs.by_ref().take(WAVE), timeout));
            if jobs.len() > 0 {
                self.caller.pace().await;
            }
        }
        PendingWrites {
            outcomes,
            waves,
            routes,
            marked: self.marked,
        }
    }
}

impl PendingWrites {
    /// Gives each batch's outcome, in order, and audits the markers of those that were stored.
    pub async fn finish(
        mut self,
        service: &Service,
        caller: &Caller,
        memory: &impl RequestMemory,
    ) -> Vec<Result<Produced, ApiError>> {
        for wave in self.waves {
            self.outcomes.extend(wave.gather().await);
        }
        for (place, partition, found) in self.marked {
            if let Some(Ok(produced)) = self.outcomes.get(place) {
                service.audit_markers(caller, &partition, &found.markers, produced.base_offset);
            }
        }
        service.hold_for_late_writes(memory, self.routes, &self.outcomes);
        self.outcomes
    }
}

impl Service {
    pub fn produce<'a, M: RequestMemory>(
        &'a self,
        caller: &'a Caller,
        memory: &'a M,
        options: ProduceOptions<'a>,
    ) -> Produce<'a, M> {
        Produce {
            service: self,
            caller,
            memory,
            joining: options
                .transactional_id
                .filter(|_| options.joins_transaction),
            checker: Checker::new(self, caller, memory, options),
            jobs: Vec::new(),
            marked: Vec::new(),
        }
    }

    fn store(
        &self,
        jobs: impl IntoIterator<Item = Job>,
        timeout: Option<Duration>,
    ) -> Scatter<Produced> {
        let timed = |job: Job| job.map(|(route, prepared)| (route, (prepared, timeout)));
        let produce = |partition: Rc<Partition>, (prepared, timeout)| {
            partition.produce(prepared, timeout).err_into()
        };
        self.cluster.scatter(jobs.into_iter().map(timed), produce)
    }

    /// A write that timed out is still in memory, so its request's memory is kept until the disk has it.
    fn hold_for_late_writes(
        &self,
        memory: &impl RequestMemory,
        routes: Vec<Option<Route>>,
        outcomes: &[Result<Produced, ApiError>],
    ) {
        let is_late = |outcome: &Result<_, ApiError>| {
            (outcome.as_ref()).is_err_and(|error| error.code == ErrorCode::RequestTimedOut)
        };
        if !outcomes.iter().any(is_late) {
            return;
        }
        let late = routes
            .into_iter()
            .zip(outcomes)
            .filter(|(_, outcome)| is_late(outcome));
        let jobs = late.filter_map(|(route, _)| Some(Ok((route?, ()))));
        let drained = self
            .cluster
            .scatter(jobs, |partition, ()| partition.drained().map(Ok));
        let held = memory.detach();
        self.shard.spawn(async move {
            drained.gather().await;
            drop(held);
        });
    }
}

/// How many of the jobs fill a wave, if they come to more than one.
fn first_wave(jobs: &[Job]) -> Option<usize> {
    let mut bytes = 0;
    let is_over = |job: &Job| {
        bytes += job.as_ref().map_or(0, |(_, batch)| batch.size_bytes());
        bytes > WAVE_BYTES
    };
    jobs.iter().position(is_over).map(|count| count.max(1))
}
