//! One pinned executor, the services that live on it, and its way to the other shards.

use std::any::{Any, TypeId, type_name, type_name_of_val};
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join_all};
use rustc_hash::FxHashMap;

use super::deadlines::Deadlines;
use super::mesh::{Call, Ends, Mesh, Message};
use super::stall::{self, Culprit, Timed};
use super::{Report, Scheduler, Signal};
use crate::model::ShardId;

type Collector = Box<dyn Fn() -> LocalBoxFuture<'static, Report>>;

/// Never leaves its thread. It is itself one of its services.
pub struct Shard {
    id: ShardId,
    count: usize,
    scheduler: Rc<dyn Scheduler>,
    /// `None` on a shard that has no executor of its own.
    deadlines: Option<Deadlines>,
    mesh: Rc<Mesh>,
    services: RefCell<FxHashMap<TypeId, Rc<dyn Any>>>,
    collectors: RefCell<Vec<Collector>>,
    busy: Cell<Duration>,
    stopped: Cell<bool>,
    stop: Signal,
}

impl Shard {
    fn new(
        id: ShardId,
        count: usize,
        scheduler: Rc<dyn Scheduler>,
        deadlines: Option<Deadlines>,
        mesh: Mesh,
    ) -> Rc<Self> {
        let shard = Rc::new(Self {
            id,
            count,
            scheduler,
            deadlines,
            mesh: Rc::new(mesh),
            services: RefCell::default(),
            collectors: RefCell::default(),
            busy: Cell::default(),
            stopped: Cell::new(false),
            stop: Signal::default(),
        });
        shard.provide(shard.clone());
        shard
    }

    /// The only shard of a process that runs on `scheduler`, with no executor of its own.
    #[cfg(test)]
    pub fn alone(scheduler: Rc<dyn Scheduler>) -> Rc<Self> {
        Self::new(ShardId(0), 1, scheduler, None, Mesh::default())
    }

    /// Drops the services, which hold on to the shard, so that a simulated process is freed.
    #[cfg(test)]
    pub fn dismantle(&self) {
        drop((self.services.take(), self.collectors.take()));
    }

    pub(super) async fn connect(id: ShardId, count: usize, ends: Ends) -> Rc<Self> {
        let deadlines = Deadlines::start();
        let (mesh, receivers) = ends.connect().await;
        let shard = Self::new(id, count, Rc::new(deadlines.clone()), Some(deadlines), mesh);
        for (from, receiver) in receivers {
            let this = shard.clone();
            shard.spawn(async move {
                while let Some(message) = receiver.recv().await {
                    this.mesh.receive(&this, from, message);
                }
                // The peer is gone, and no shard outlives another.
                this.halt();
            });
        }
        shard
    }

    pub fn id(&self) -> ShardId {
        self.id
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Every shard of the process, this one included.
    pub fn all(&self) -> impl Iterator<Item = ShardId> + use<> {
        (0..self.count).map(ShardId)
    }

    pub fn scheduler(&self) -> &Rc<dyn Scheduler> {
        &self.scheduler
    }

    /// Runs a task to its end, starting no sooner than the caller's next `.await`.
    #[track_caller]
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.scheduler.spawn(Box::pin(task));
    }

    /// Makes `service` the shard's one value of its type.
    pub fn provide<T: 'static>(&self, service: Rc<T>) {
        let mut services = self.services.borrow_mut();
        services.insert(TypeId::of::<T>(), service);
    }

    /// Panics if none was provided: start-up provides every service before the first request.
    pub fn service<T: 'static>(&self) -> Rc<T> {
        let service = self.services.borrow().get(&TypeId::of::<T>()).cloned();
        service
            .and_then(|service| service.downcast().ok())
            .unwrap_or_else(|| panic!("shard {} has no {}", self.id, type_name::<T>()))
    }

    /// Runs `work` with the service `T` of shard `to`, which may be this one.
    ///
    /// The message is sent now. Calls from one shard to another start in the order made: `work`
    /// and the first poll of its future both run on receipt, before the next message.
    pub fn call<T: 'static, F>(
        &self,
        to: ShardId,
        work: impl FnOnce(Rc<T>) -> F + Send + 'static,
    ) -> Call<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        #[cfg(test)]
        if self.deadlines.is_none() {
            return Call::alone(super::alone::start(&*self.scheduler, work(self.service())));
        }
        let culprit = Culprit::Named(type_name_of_val(&work));
        if to == self.id {
            return Call::local(Timed::new(culprit, work(self.service())));
        }
        self.mesh.call(
            to,
            Box::new(move |shard| {
                let work = stall::time(culprit, || work(shard.service()));
                let work = work.map(|value| Box::new(value) as Box<dyn Any + Send>);
                Box::pin(Timed::new(culprit, work))
            }),
        )
    }

    /// Makes the same call on every shard. The answers are in shard order.
    pub async fn call_all<T: 'static, F>(
        &self,
        work: impl FnOnce(Rc<T>) -> F + Clone + Send + 'static,
    ) -> Vec<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        join_all(self.all().map(|to| self.call(to, work.clone()))).await
    }

    /// Like [`call`](Self::call), in order with calls, but with no answer and no way to cancel.
    pub fn post<T: 'static>(&self, to: ShardId, action: impl FnOnce(Rc<T>) + Send + 'static) {
        if to == self.id {
            return action(self.service());
        }
        let culprit = Culprit::Named(type_name_of_val(&action));
        let action = move |shard: &Shard| stall::time(culprit, || action(shard.service()));
        self.mesh.send(to, Message::Post(Box::new(action)));
    }

    /// Adds to what this shard says when metrics are gathered.
    pub fn report_with<F>(&self, collect: impl Fn() -> F + 'static)
    where
        F: Future<Output = Report> + 'static,
    {
        let collector = Box::new(move || Box::pin(collect()) as LocalBoxFuture<_>);
        self.collectors.borrow_mut().push(collector);
    }

    /// The metrics of all shards. Samples with the same name and labels are added up.
    pub async fn gather_metrics(&self) -> Report {
        let reports = self.call_all(Self::report).await;
        reports.into_iter().collect()
    }

    async fn report(self: Rc<Self>) -> Report {
        let parts: Vec<_> = self.collectors.borrow().iter().map(|c| c()).collect();
        let mut report: Report = join_all(parts).await.into_iter().collect();
        let Some(deadlines) = &self.deadlines else {
            return report;
        };
        // glommio starts its figures again each time they are read.
        let busy = self.busy.get() + glommio::executor().executor_stats().executor_runtime();
        self.busy.set(busy);
        let id = self.id.to_string();
        let labels = [("shard", id.as_str())];
        report.counter(
            "whittle_shard_busy_seconds_total",
            "Time that the shard spent running tasks.",
            &labels,
            busy.as_secs_f64(),
        );
        report.histogram(
            "whittle_shard_stall_seconds",
            "How late the shard's timer fired, because other work held the shard.",
            &labels,
            deadlines.lateness(),
        );
        report.gauge(
            "whittle_shard_longest_stall_seconds",
            "The most CPU time that a task has used without yielding, since the start.",
            &labels,
            stall::longest().as_secs_f64(),
        );
        report
    }

    pub(super) fn halt(&self) {
        self.stopped.set(true);
        self.stop.notify();
    }

    pub(super) async fn halted(&self) {
        self.stop.until(|| self.stopped.get().then_some(())).await;
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;
    use crate::runtime::on_shards;

    type Seen = RefCell<Vec<usize>>;

    async fn provide_seen(shard: &Shard) {
        let provide = async |shard: Rc<Shard>| shard.provide(Rc::new(Seen::default()));
        shard.call_all(provide).await;
    }

    #[test]
    fn calls_start_in_order_even_when_they_overflow_the_channel() {
        on_shards(3, async |shard| {
            provide_seen(&shard).await;
            for to in shard.all() {
                let calls = (0..5000).map(|n| {
                    shard.call(to, move |seen: Rc<Seen>| {
                        seen.borrow_mut().push(n);
                        ready(n)
                    })
                });
                let expected: Vec<_> = (0..5000).collect();
                assert_eq!(join_all(calls).await, expected);
                let seen = shard.call(to, async |seen: Rc<Seen>| seen.take()).await;
                assert_eq!(seen, expected);
            }
        });
    }

    #[test]
    fn dropping_a_call_cancels_its_task() {
        struct Witness(Rc<Seen>);
        impl Drop for Witness {
            fn drop(&mut self) {
                self.0.borrow_mut().push(1);
            }
        }
        on_shards(2, async |shard| {
            provide_seen(&shard).await;
            for to in shard.all() {
                let call = shard.call(to, async |seen: Rc<Seen>| {
                    let _witness = Witness(seen);
                    pending::<()>().await
                });
                let dropped = || shard.call(to, async |seen: Rc<Seen>| seen.borrow().len());
                assert_eq!(dropped().await, 0);
                drop(call);
                while dropped().await == 0 {
                    shard.scheduler().pause().await;
                }
            }
        });
    }

    #[test]
    fn metrics_are_added_up_over_the_shards() {
        let text = on_shards(2, async |shard| {
            let register = async |shard: Rc<Shard>| {
                shard.report_with(async || {
                    let mut report = Report::default();
                    report.gauge("things", "Things.", &[], 3.0);
                    report
                });
            };
            shard.call_all(register).await;
            shard.gather_metrics().await.to_string()
        });
        assert!(text.contains("\nthings 6\n"), "{text}");
        assert!(text.contains("whittle_shard_busy_seconds_total{shard=\"1\"}"));
    }
}
