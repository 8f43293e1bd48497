//! Keeps a coordinator loaded for each partition of an internal topic that this shard leads.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::FutureExt;

use super::{CoordinatorError, LeaderTerm, Quota};
use crate::cluster::Cluster;
use crate::model::{PartitionKey, PartitionName};
use crate::partition::{Partitions, Unavailable};
use crate::runtime::{Pacer, Report, Shard, Signal};

/// Most loads take milliseconds, so a request waits this long before it is told to come back.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
/// The pause before a partition that is closed, or whose last term failed, is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub trait Coordinator: Sized + 'static {
    type Error: From<CoordinatorError> + Send;

    const TOPIC: &str;
    /// What it keeps, in the plural, for messages and metrics.
    const SUBJECT: &str;

    async fn load(
        term: Rc<LeaderTerm>,
        cluster: Rc<Cluster>,
        quota: Rc<Quota>,
    ) -> Result<Self, Self::Error>;

    /// The work that no request asks for. It is dropped when the term ends.
    async fn run(self: Rc<Self>) -> Result<(), Self::Error>;
}

enum Seat<C> {
    Loading,
    Held(Rc<LeaderTerm>, Rc<C>),
    /// This node does not lead the partition.
    Elsewhere,
    /// Its log can't be read or written.
    Failed,
}

/// A service of every shard.
pub struct Host<C> {
    shard: Rc<Shard>,
    cluster: Rc<Cluster>,
    quota: Rc<Quota>,
    seats: RefCell<BTreeMap<i32, Seat<C>>>,
    seats_changed: Signal,
}

impl<C: Coordinator> Host<C> {
    /// Coordinators load without waiting for a request, so that their timeouts run.
    pub fn start(shard: &Rc<Shard>, memory_bytes: usize) -> Rc<Self> {
        let host = Rc::new(Self {
            shard: shard.clone(),
            cluster: shard.service(),
            quota: Quota::new(C::SUBJECT, memory_bytes),
            seats: RefCell::default(),
            seats_changed: Signal::default(),
        });
        shard.provide(host.clone());
        shard.spawn(host.clone().follow_metadata());
        let this = host.clone();
        shard.report_with(move || std::future::ready(this.report()));
        host
    }

    /// Runs `work` with the coordinator of a group or transactional id, on that one's shard.
    /// Nothing succeeds unless the coordinator was the rightful one from start to end.
    pub async fn ask<T: Send + 'static>(
        shard: &Shard,
        id: &str,
        work: impl AsyncFnOnce(&Rc<C>, &str) -> Result<T, C::Error> + Send + 'static,
    ) -> Result<T, C::Error> {
        let cluster = shard.service::<Cluster>();
        let topic = cluster.internal_topic(C::TOPIC).await;
        let topic = topic.map_err(|_| CoordinatorError::Unavailable)?;
        let route = cluster.route(&topic, topic.index_for(id));
        let (to, key) = route.map_err(|_| CoordinatorError::NotHere)?;
        let id = id.to_owned();
        let call = shard.call(to, async move |host: Rc<Self>| {
            let (term, coordinator) = host.seated(key.index).await?;
            let result = term.during(work(&coordinator, &id)).await;
            match term.holds() {
                true => result,
                false => Err(CoordinatorError::NotHere.into()),
            }
        });
        call.await
    }

    /// Gathers from every coordinator of this node. A list with a part missing would mislead, so
    /// one that is loading or has failed fails it all.
    pub async fn ask_all<T: Send + 'static>(
        shard: &Shard,
        work: impl Fn(&C) -> Vec<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>, C::Error> {
        Self::ask_each(shard, async move |coordinator| work(coordinator)).await
    }

    /// As [`Self::ask_all`], for work that yields.
    pub async fn ask_each<T: Send + 'static>(
        shard: &Shard,
        work: impl AsyncFn(&C) -> Vec<T> + Clone + Send + 'static,
    ) -> Result<Vec<T>, C::Error> {
        let gather = async move |host: Rc<Self>| {
            let indexes: Vec<i32> = host.seats.borrow().keys().copied().collect();
            let (mut found, mut pacer) = (Vec::new(), Pacer::new(host.shard.scheduler()));
            for index in indexes {
                pacer.pace().await;
                match host.seated(index).await {
                    Ok((_, coordinator)) => found.extend(work(&coordinator).await),
                    Err(CoordinatorError::NotHere) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(found)
        };
        let parts: Result<Vec<_>, _> = shard.call_all(gather).await.into_iter().collect();
        Ok(parts?.into_iter().flatten().collect())
    }

    pub fn quota(&self) -> &Rc<Quota> {
        &self.quota
    }

    /// The coordinators that are at work on this shard.
    pub fn coordinators(&self) -> Vec<Rc<C>> {
        let held = |seat: &Seat<C>| match seat {
            Seat::Held(term, coordinator) if term.holds() => Some(coordinator.clone()),
            _ => None,
        };
        self.seats.borrow().values().filter_map(held).collect()
    }

    async fn seated(&self, index: i32) -> Result<(Rc<LeaderTerm>, Rc<C>), CoordinatorError> {
        let look = || match self.seats.borrow().get(&index) {
            None | Some(Seat::Loading) => None,
            Some(Seat::Held(term, held)) if term.holds() => Some(Ok((term.clone(), held.clone()))),
            Some(Seat::Held(..) | Seat::Elsewhere) => Some(Err(CoordinatorError::NotHere)),
            Some(Seat::Failed) => Some(Err(CoordinatorError::Unavailable)),
        };
        let overdue = async {
            self.shard.scheduler().sleep(LOAD_PATIENCE).await;
            Err(CoordinatorError::Loading)
        };
        or(self.seats_changed.until(look), overdue).await
    }

    async fn follow_metadata(self: Rc<Self>) {
        loop {
            let metadata = self.cluster.metadata();
            if let Ok(topic) = metadata.topic(C::TOPIC) {
                for index in self.cluster.local_indexes(topic) {
                    if !self.seats.borrow().contains_key(&index) {
                        self.seat(index, Seat::Loading);
                        let (key, name) = (topic.key(index), topic.partition_name(index));
                        self.shard.spawn(self.clone().attend(key, name));
                    }
                }
            }
            let seen = metadata.version;
            drop(metadata);
            let newer = || (self.cluster.metadata().version != seen).then_some(());
            self.cluster.changed().until(newer).await;
        }
    }

    /// Gives the partition a new coordinator for each of its leader epochs on this node.
    async fn attend(self: Rc<Self>, key: PartitionKey, name: PartitionName) {
        let scheduler = self.shard.scheduler();
        loop {
            let partition = self.shard.service::<Partitions>().get(key);
            let led = partition.clone().and_then(|p| Ok((p.leader_epoch()?, p)));
            let (epoch, partition) = match led {
                Ok(led) => led,
                Err(error) => {
                    let failed = matches!(error, Unavailable::Storage(_));
                    self.seat(
                        key.index,
                        if failed {
                            Seat::Failed
                        } else {
                            Seat::Elsewhere
                        },
                    );
                    let Ok(partition) = partition else {
                        scheduler.sleep(RETRY).await;
                        continue;
                    };
                    let elected = || partition.leader_epoch().ok().map(drop);
                    or(partition.changed().until(elected), scheduler.sleep(RETRY)).await;
                    continue;
                }
            };
            let term = LeaderTerm::new(name.clone(), partition.clone(), epoch, scheduler.clone());
            let deposed = term.deposed().map(Ok);
            let held = or(deposed, self.hold(key.index, &term));
            term.during(held).await.ok();
            term.end();
            let failed = partition.leader_epoch() == Ok(epoch);
            self.seat(
                key.index,
                if failed {
                    Seat::Failed
                } else {
                    Seat::Elsewhere
                },
            );
            // The next coordinator must find all that this one wrote.
            term.settled().await;
            if failed {
                scheduler.sleep(RETRY).await;
            }
        }
    }

    async fn hold(&self, index: i32, term: &Rc<LeaderTerm>) -> Result<(), C::Error> {
        self.seat(index, Seat::Loading);
        let load = C::load(term.clone(), self.cluster.clone(), self.quota.clone());
        let coordinator = Rc::new(load.await?);
        self.seat(index, Seat::Held(term.clone(), coordinator.clone()));
        coordinator.run().await
    }

    fn seat(&self, index: i32, seat: Seat<C>) {
        self.seats.borrow_mut().insert(index, seat);
        self.seats_changed.notify();
    }

    fn report(&self) -> Report {
        let mut report = Report::default();
        let shard = self.shard.id().to_string();
        let labels = [("kind", C::SUBJECT), ("shard", shard.as_str())];
        report.gauge(
            "whittle_coordinator_memory_bytes",
            "Memory that groups or transactions are reckoned to take.",
            &labels,
            self.quota.used_bytes() as f64,
        );
        report.gauge(
            "whittle_coordinator_memory_limit_bytes",
            "The memory at which new groups, members, offsets or transactional ids are refused.",
            &labels,
            self.quota.limit_bytes() as f64,
        );
        report.counter(
            "whittle_coordinator_refusals_total",
            "Requests that were refused because that limit was reached.",
            &labels,
            self.quota.refusals() as f64,
        );
        report
    }
}
