//! Hands the records of this node's partitions to the workers of share groups (KIP-932).
//!
//! The group's coordinator says which partitions a worker fetches from. Which records it gets is up
//! to each partition's [`Queue`], on the partition's own shard.

mod acquire;
mod keeper;
mod queue;
mod sessions;
#[cfg(test)]
mod tests;
mod window;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_all;

pub use self::acquire::{Allowance, Delivery};
use self::queue::{QUEUE_BYTES, Queue, not_held};
use self::sessions::Sessions;
pub use self::sessions::{CLOSING, MAX_SESSION_PARTITIONS, OPENING, Step, Worker};
pub use self::window::{Acknowledgement, Verdict};
use crate::cluster::GroupRelay;
use crate::coordinator::Quota;
use crate::model::{ApiError, ErrorCode, Excerpt, GroupConfig, PartitionKey, ShardId};
use crate::partition::Partitions;
use crate::runtime::{Pacer, Shard};

/// How long a queue that could not open goes on saying why, before another tries.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

type QueuesOfGroup = BTreeMap<PartitionKey, Rc<Queue>>;

/// A service of every shard.
pub struct Deliveries {
    shard: Rc<Shard>,
    quota: Rc<Quota>,
    queues: RefCell<BTreeMap<Rc<str>, QueuesOfGroup>>,
    sessions: RefCell<Sessions>,
}

impl Worker {
    /// The shard that has its session.
    pub fn home(&self, shard: &Shard) -> ShardId {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(self);
        ShardId(hash as usize % shard.count())
    }
}

impl Deliveries {
    pub(super) fn start(shard: &Rc<Shard>, quota: Rc<Quota>) {
        shard.provide(Rc::new(GroupRelay(|shard, request| {
            keeper::serve(shard, request).boxed_local()
        })));
        shard.provide(Rc::new(Self {
            shard: shard.clone(),
            quota,
            queues: RefCell::default(),
            sessions: RefCell::default(),
        }));
    }

    /// On the worker's home shard. Gives the session's partitions, each with whether it is new.
    pub fn advance_session(
        &self,
        worker: &Worker,
        step: Step,
    ) -> Result<Vec<(PartitionKey, bool)>, ApiError> {
        let now = self.shard.scheduler().uptime();
        self.sessions
            .borrow_mut()
            .advance(worker, step, &self.quota, now)
    }

    /// Ends the worker's session and releases its records, as far as they are on this shard.
    pub fn dismiss(&self, worker: &Worker) {
        self.sessions.borrow_mut().close(worker);
        self.release(worker);
    }

    /// Ends this shard's sessions that a connection opened.
    pub fn disconnect(&self, connection: u64) {
        let workers = self.sessions.borrow_mut().disconnect(connection);
        for to in self.shard.all().filter(|_| !workers.is_empty()) {
            let workers = workers.clone();
            let release = move |this: Rc<Self>| workers.iter().for_each(|it| this.release(it));
            self.shard.post(to, release);
        }
    }

    /// Must come before a session's first fetch from these partitions.
    pub fn attach(&self, group: &str, keys: &[PartitionKey]) {
        let queues = keys.iter().filter_map(|key| self.queue(group, *key));
        queues.for_each(|queue| queue.confirm_claim());
    }

    /// Acts at once. The future says when that is durable.
    pub fn acknowledge(
        &self,
        worker: &Worker,
        key: PartitionKey,
        all: &[Acknowledgement],
    ) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let find = || {
            self.shard
                .service::<Partitions>()
                .get(key)?
                .leader_epoch()?;
            let queue = self
                .queue(&worker.group, key)
                .filter(|it| it.check_open().is_ok());
            queue.ok_or_else(not_held)
        };
        let stored = find().map(|queue| queue.acknowledge(&worker.member, all));
        async move { stored?.await }
    }

    /// Takes from each partition in turn, and leaves out those that have nothing to say.
    pub async fn acquire(
        self: &Rc<Self>,
        (worker, config): (&Worker, &GroupConfig),
        keys: impl Iterator<Item = PartitionKey>,
        allowance: &mut Allowance,
    ) -> Vec<(PartitionKey, Result<Delivery, ApiError>)> {
        let (mut found, mut pacer) = (Vec::new(), Pacer::new(self.shard.scheduler()));
        for key in keys {
            match self.open(&worker.group, key, config) {
                Ok(Some(queue)) if !allowance.is_spent() => {
                    match queue.acquire(&worker.member, allowance).await {
                        Ok(delivery) if delivery.batches.is_empty() => {}
                        outcome => found.push((key, outcome)),
                    }
                }
                Ok(_) => {}
                Err(error) => found.push((key, Err(error))),
            }
            pacer.pace().await;
        }
        found
    }

    /// Waits until another [`Deliveries::acquire`] may have something to say.
    pub async fn await_records(&self, group: &str, keys: &[PartitionKey]) {
        let wait = async |key| match self.queue(group, key) {
            Some(queue) => queue.await_records().await,
            // There was no memory for it.
            None => self.shard.scheduler().sleep(REFUSAL_TIME).await,
        };
        select_all(keys.iter().map(|key| Box::pin(wait(*key)))).await;
    }

    fn release(&self, worker: &Worker) {
        let queues = self.queues.borrow();
        for queue in queues
            .get(&*worker.group)
            .into_iter()
            .flat_map(BTreeMap::values)
        {
            queue.change(|window| window.release(&worker.member));
        }
    }

    fn queue(&self, group: &str, key: PartitionKey) -> Option<Rc<Queue>> {
        self.queues.borrow().get(group)?.get(&key).cloned()
    }

    /// `None` if memory is short.
    fn open(
        self: &Rc<Self>,
        group: &str,
        key: PartitionKey,
        config: &GroupConfig,
    ) -> Result<Option<Rc<Queue>>, ApiError> {
        let partition = self.shard.service::<Partitions>().get(key)?;
        let epoch = partition.leader_epoch()?;
        if let Some(queue) = self.queue(group, key) {
            match queue.check_open().err().map(|code| refusal(group, code)) {
                None => {
                    queue.refresh(config);
                    return Ok(Some(queue));
                }
                Some(Some(error)) => return Err(error),
                Some(None) => {}
            }
        }
        if !(self.quota).admits(
            group,
            QUEUE_BYTES + group.len(),
            self.shard.scheduler().uptime(),
        ) {
            return Ok(None);
        }
        let place = (key, partition, epoch);
        let queue = Rc::new(Queue::new(
            (&self.shard, &self.quota),
            (group.into(), config.clone()),
            place,
        ));
        let mut queues = self.queues.borrow_mut();
        queues
            .entry(queue.group.clone())
            .or_default()
            .insert(key, queue.clone());
        self.shard.spawn(self.clone().tend(key, queue.clone()));
        Ok(Some(queue))
    }

    async fn tend(self: Rc<Self>, key: PartitionKey, queue: Rc<Queue>) {
        queue.run().await;
        self.shard.scheduler().sleep(REFUSAL_TIME).await;
        let mut queues = self.queues.borrow_mut();
        if let Some(own) = queues.get_mut(&queue.group)
            && own.get(&key).is_some_and(|it| Rc::ptr_eq(it, &queue))
        {
            own.remove(&key);
            if own.is_empty() {
                queues.remove(&queue.group);
            }
        }
    }
}

/// What a worker is told of a queue that has closed with `code`, unless a new queue would work.
fn refusal(group: &str, code: ErrorCode) -> Option<ApiError> {
    match code {
        // Clients take any error that is not about the partition for a fatal one.
        ErrorCode::GroupIdNotFound => {
            let message = format!("There is no share group {}; join it first", Excerpt(group));
            Some(ApiError::new(ErrorCode::UnknownTopicOrPartition, message))
        }
        ErrorCode::KafkaStorageError => Some(ApiError::new(
            code,
            "The partition can't be searched by time",
        )),
        _ => None,
    }
}
