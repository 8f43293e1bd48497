//! What the worker of a share group does: acknowledge records, and acquire more.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::zip;
use futures_util::future::{join_all, select_all};

use crate::cluster::Metadata;
use crate::coordinator::groups::delivery::{
    Acknowledgement, Allowance, CLOSING, Deliveries, Delivery, MAX_SESSION_PARTITIONS, OPENING,
    Step, Worker,
};
use crate::coordinator::groups::modern::Kind;
use crate::model::{ApiError, ErrorCode, GroupConfig, PartitionKey, ShardId};
use crate::runtime::{Shard, within};
use crate::security::Operation;
use crate::service::{Caller, Service, invalid};

/// Kafka's limit, which a UUID fills.
const MAX_MEMBER_ID_BYTES: usize = 36;
/// Shorter than the time after which a partition's queue counts as idle.
const MAX_WAIT: Duration = Duration::from_secs(30);

/// One connection. Dropping it ends the sessions that it opened, and releases their records.
#[derive(Default)]
pub struct ShareConnection(OnceCell<(Rc<Shard>, u64)>);

impl ShareConnection {
    pub fn is_used(&self) -> bool {
        self.0.get().is_some()
    }
}

pub struct ShareRequest {
    pub worker: Worker,
    pub session_epoch: i32,
    /// Each partition that it names, with acknowledgements in order, or with what is wrong with them.
    pub partitions: BTreeMap<PartitionKey, Result<Vec<Acknowledgement>, ApiError>>,
    pub forgotten: Vec<PartitionKey>,
    /// `None` if it only acknowledges.
    pub fetch: Option<ShareFetch>,
}

#[derive(Clone, Copy)]
pub struct ShareFetch {
    pub max_wait: Duration,
    pub max_bytes: usize,
    pub max_records: usize,
}

pub struct SharePartitionOutcome {
    pub acknowledged: Result<(), ApiError>,
    pub delivery: Result<Delivery, ApiError>,
}

pub struct ShareOutcome<Room> {
    pub lock_duration: Duration,
    /// Those that the request named, and those with records or an error.
    pub partitions: BTreeMap<PartitionKey, SharePartitionOutcome>,
    /// What was granted for the records.
    pub room: Option<Room>,
}

/// What a fetch needs of the budgets of its front end.
pub trait ShareMemory {
    type Room;

    /// The request's own room is no longer needed, and the fetch may now wait for long.
    fn release_request(&self);

    /// Waits for room for some of `wanted_bytes`, or for one batch. Gives it, and what may be read.
    async fn grant(&self, wanted_bytes: usize, batch_bytes: usize) -> (Self::Room, usize);
}

/// A session's partitions on this node, by shard.
#[derive(Default)]
struct Sources {
    by_shard: Vec<(ShardId, Arc<[PartitionKey]>)>,
    batch_bytes: usize,
}

type Found = Vec<(PartitionKey, Result<Delivery, ApiError>)>;

impl Default for SharePartitionOutcome {
    fn default() -> Self {
        Self {
            acknowledged: Ok(()),
            delivery: Ok(Delivery::default()),
        }
    }
}

impl Drop for ShareConnection {
    fn drop(&mut self) {
        if let Some((shard, id)) = self.0.take() {
            for to in shard.all() {
                shard.post(to, move |it: Rc<Deliveries>| it.disconnect(id));
            }
        }
    }
}

impl ShareRequest {
    fn check(&self) -> Result<(), ApiError> {
        let acknowledges = || {
            self.partitions
                .values()
                .any(|it| !it.as_ref().is_ok_and(Vec::is_empty))
        };
        if !(1..=MAX_MEMBER_ID_BYTES).contains(&self.worker.member.len()) {
            Err(invalid("A member id must have from 1 to 36 characters"))
        } else if self.partitions.len().max(self.forgotten.len()) > MAX_SESSION_PARTITIONS {
            Err(invalid("The request names too many partitions"))
        } else if self.session_epoch == OPENING && self.fetch.is_none() {
            Err(ApiError::new(
                ErrorCode::InvalidShareSessionEpoch,
                "Only a fetch can open a session",
            ))
        } else if self.session_epoch == OPENING && acknowledges() {
            Err(invalid(
                "The request that opens a session can't acknowledge",
            ))
        } else {
            Ok(())
        }
    }
}

impl Service {
    /// The acknowledgements act before anything is acquired, and are durable when this returns.
    pub async fn share_exchange<M: ShareMemory>(
        &self,
        caller: &Caller,
        connection: &ShareConnection,
        request: ShareRequest,
        memory: &M,
    ) -> Result<ShareOutcome<M::Room>, ApiError> {
        self.admit_modern(
            caller,
            Operation::Read,
            (Kind::Share, &request.worker.group),
        )?;
        request.check()?;
        let ShareRequest {
            worker,
            session_epoch,
            partitions,
            forgotten,
            fetch,
        } = request;
        let (_, connection) = connection
            .0
            .get_or_init(|| (self.shard.clone(), self.shard.scheduler().random()));
        let step = Step {
            connection: *connection,
            epoch: session_epoch,
            added: partitions
                .keys()
                .copied()
                .filter(|_| fetch.is_some())
                .collect(),
            forgotten,
        };
        let who = worker.clone();
        let advance = move |it: Rc<Deliveries>| ready(it.advance_session(&who, step));
        let session = self.shard.call(worker.home(&self.shard), advance).await?;

        let metadata = self.cluster.metadata();
        let config = metadata.configs.group(&worker.group);
        let mut outcomes = BTreeMap::<_, SharePartitionOutcome>::new();
        let mut by_shard = BTreeMap::<_, Vec<_>>::new();
        for (key, all) in partitions {
            let outcome = outcomes.entry(key).or_default();
            match all {
                Ok(all) if all.is_empty() && fetch.is_some() => {}
                Ok(all) => match self.route_share(caller, &metadata, key) {
                    Ok(_) if all.is_empty() => {}
                    Ok((shard, _)) => by_shard.entry(shard).or_default().push((key, all)),
                    Err(error) => outcome.acknowledged = Err(error),
                },
                Err(error) => outcome.acknowledged = Err(error),
            }
            caller.pace().await;
        }
        let acknowledged = self.acknowledge(&worker, by_shard);
        let fetched = async {
            let fetch = fetch.filter(|_| session_epoch != CLOSING)?;
            memory.release_request();
            let (sources, refused) = self.find_sources(caller, &metadata, &worker, session).await;
            let max_wait = if refused.is_empty() {
                fetch.max_wait
            } else {
                Duration::ZERO
            };
            let (fetch, turn) = (ShareFetch { max_wait, ..fetch }, session_epoch as usize);
            let (found, room) = self
                .poll(caller, (&worker, &config), (&sources, turn), fetch, memory)
                .await;
            Some((refused.into_iter().chain(found), room))
        };
        let (acknowledged, fetched) = zip(acknowledged, fetched).await;
        let (found, room) = fetched.unzip();
        for (key, outcome) in acknowledged.into_iter().flatten() {
            outcomes.entry(key).or_default().acknowledged = outcome;
        }
        for (key, delivery) in found.into_iter().flatten() {
            outcomes.entry(key).or_default().delivery = delivery;
        }
        if session_epoch == CLOSING {
            (self.shard)
                .call_all(async move |it: Rc<Deliveries>| it.dismiss(&worker))
                .await;
        }
        Ok(ShareOutcome {
            lock_duration: config.share_record_lock_duration,
            partitions: outcomes,
            room: room.flatten(),
        })
    }

    /// Gives the partition's shard, and the size of its largest batch.
    fn route_share(
        &self,
        caller: &Caller,
        metadata: &Metadata,
        key: PartitionKey,
    ) -> Result<(ShardId, usize), ApiError> {
        let topic = self.topic_by_id(caller, metadata, Operation::Read, key.topic)?;
        let (shard, _) = self.cluster.route(topic, key.index)?;
        Ok((shard, topic.log_config.max_message_bytes))
    }

    /// The messages are sent now.
    fn acknowledge(
        &self,
        worker: &Worker,
        by_shard: BTreeMap<ShardId, Vec<(PartitionKey, Vec<Acknowledgement>)>>,
    ) -> impl Future<Output = Vec<Vec<(PartitionKey, Result<(), ApiError>)>>> + use<> {
        join_all(Vec::from_iter(by_shard.into_iter().map(|(to, jobs)| {
            let worker = worker.clone();
            self.shard.call(to, move |it: Rc<Deliveries>| {
                join_all(jobs.into_iter().map(|(key, all)| {
                    let stored = it.acknowledge(&worker, key, &all);
                    async move { (key, stored.await) }
                }))
            })
        })))
    }

    /// Also gives the partitions that can't be fetched from.
    async fn find_sources(
        &self,
        caller: &Caller,
        metadata: &Metadata,
        worker: &Worker,
        session: Vec<(PartitionKey, bool)>,
    ) -> (Sources, Found) {
        let (mut sources, mut refused) = (Sources::default(), Found::new());
        let mut by_shard = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (key, is_new) in session {
            match self.route_share(caller, metadata, key) {
                Ok((shard, batch_bytes)) => {
                    let (all, new) = by_shard.entry(shard).or_default();
                    all.push(key);
                    new.extend(is_new.then_some(key));
                    sources.batch_bytes = sources.batch_bytes.max(batch_bytes);
                }
                Err(error) => refused.push((key, Err(error))),
            }
            caller.pace().await;
        }
        for (to, (all, new)) in by_shard {
            if !new.is_empty() {
                let group = worker.group.clone();
                self.shard
                    .post(to, move |it: Rc<Deliveries>| it.attach(&group, &new));
            }
            sources.by_shard.push((to, all.into()));
        }
        (sources, refused)
    }

    /// Tries until there is something to say, or the wait is over. No room is held while it waits.
    async fn poll<M: ShareMemory>(
        &self,
        caller: &Caller,
        (worker, config): (&Worker, &GroupConfig),
        (sources, turn): (&Sources, usize),
        fetch: ShareFetch,
        memory: &M,
    ) -> (Found, Option<M::Room>) {
        let scheduler = self.shard.scheduler();
        let deadline = scheduler.uptime() + fetch.max_wait.min(MAX_WAIT);
        if sources.by_shard.is_empty() || fetch.max_records == 0 || fetch.max_bytes == 0 {
            return (Found::new(), None);
        }
        loop {
            let (room, bytes) = memory.grant(fetch.max_bytes, sources.batch_bytes).await;
            let allowance = Allowance {
                records: fetch.max_records,
                bytes,
                is_untouched: true,
            };
            let found = self
                .acquire((worker, config), (sources, turn), allowance)
                .await;
            let left = deadline.saturating_sub(scheduler.uptime());
            if !found.is_empty() || left.is_zero() {
                return (found, Some(room));
            }
            drop(room);
            let waits = sources.by_shard.iter().map(|(to, keys)| {
                let (group, keys) = (worker.group.clone(), keys.clone());
                let wait = async move |it: Rc<Deliveries>| it.await_records(&group, &keys).await;
                Box::pin(self.shard.call(*to, wait))
            });
            if within(scheduler, left, select_all(waits)).await.is_none() {
                return (Found::new(), None);
            }
            caller.pace().await;
        }
    }

    /// Each `turn` starts at another partition, so that a busy one can't starve the rest.
    async fn acquire(
        &self,
        (worker, config): (&Worker, &GroupConfig),
        (sources, turn): (&Sources, usize),
        mut allowance: Allowance,
    ) -> Found {
        let (shards, mut found) = (&sources.by_shard, Found::new());
        for (to, keys) in shards
            .iter()
            .cycle()
            .skip(turn % shards.len())
            .take(shards.len())
        {
            let (worker, config, keys) = (worker.clone(), config.clone(), keys.clone());
            let first = turn / shards.len() % keys.len();
            let acquire = async move |it: Rc<Deliveries>| {
                let keys = keys[first..].iter().chain(&keys[..first]).copied();
                let found = it.acquire((&worker, &config), keys, &mut allowance).await;
                (found, allowance)
            };
            let (more, left) = self.shard.call(*to, acquire).await;
            found.extend(more);
            allowance = left;
            if allowance.is_spent() {
                break;
            }
        }
        found
    }
}
