//! Carries out the transactions of one partition of `__transaction_state`.
//!
//! A partition joins a transaction in this log before it admits the producer, and an outcome is in
//! this log before any partition hears of it. So whatever a crash interrupts can be finished from here.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::or;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::slot::Slot;
use super::transaction::{Init, InitStep, Lapse, Phase, Transaction};
use super::{TransactionError, records};
use crate::cluster::{Cluster, StepError};
use crate::coordinator::{Coordinator, CoordinatorError, LeaderTerm, Quota};
use crate::model::{Excerpt, Offset, PartitionKey, Producer};
use crate::runtime::Pacer;

/// A request that takes longer is told to try again, and its work goes on.
const PATIENCE: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(1);
/// Looking at every id for each of many close deadlines would cost more than this delay does.
const SHORTEST_SLEEP: Duration = Duration::from_millis(100);
/// How many partitions one transaction talks to at once.
const STEPS_AT_ONCE: usize = 256;
/// How many ids are attended to in one round. After a long outage all may be due.
const LAPSES_PER_ROUND: usize = 500;

pub struct TransactionCoordinator {
    term: Rc<LeaderTerm>,
    cluster: Rc<Cluster>,
    quota: Rc<Quota>,
    slots: RefCell<BTreeMap<Rc<str>, Rc<Slot>>>,
}

/// What a list of transactions says of one.
pub struct Listing {
    pub id: String,
    pub producer_id: i64,
    pub phase: Phase,
    pub started_ms: Option<i64>,
}

impl Coordinator for TransactionCoordinator {
    type Error = TransactionError;

    const TOPIC: &str = crate::model::TRANSACTIONS_TOPIC;
    const SUBJECT: &str = "transactions";

    async fn load(
        term: Rc<LeaderTerm>,
        cluster: Rc<Cluster>,
        quota: Rc<Quota>,
    ) -> Result<Self, TransactionError> {
        let this = Self {
            term,
            cluster,
            quota,
            slots: RefCell::default(),
        };
        let read = this.term.read(Offset(0), |_, record| {
            match records::read(record.key.unwrap_or_default(), record.value)? {
                (id, None) => _ = this.slots.borrow_mut().remove(id),
                (id, state) => this.slot(id).set(state, this.term.now()),
            }
            Ok(())
        });
        read.await?;
        Ok(this)
    }

    async fn run(self: Rc<Self>) -> Result<(), TransactionError> {
        loop {
            self.attend_to_lapses();
            self.term.scheduler().sleep(SHORTEST_SLEEP).await;
            self.term.alarm().await;
        }
    }
}

impl TransactionCoordinator {
    /// Gives `id` a new epoch, after aborting the transaction that the last one left open.
    pub async fn init(self: &Rc<Self>, id: &str, init: Init) -> Result<Producer, TransactionError> {
        init.check(self.cluster.limits().max_transaction_timeout)?;
        let is_known = self.slots.borrow().contains_key(id);
        if !is_known && !self.admits(id, Slot::bytes(id, 0)) {
            return Err(TransactionError::NoRoom);
        }
        let work = async move |this: &Self, slot: &Slot| {
            let next = loop {
                let step = slot.get().map(|state| state.init(init, this.now_ms()));
                match step.unwrap_or(Ok(InitStep::NewProducerId))? {
                    InitStep::Repeat(producer) => return Ok(producer),
                    InitStep::Abort(decided) => this.decide(slot, decided).await?,
                    InitStep::Bump(next) => break next,
                    InitStep::NewProducerId => {
                        let id = this.cluster.new_producer_id().await;
                        let id = id.map_err(|_| CoordinatorError::Unavailable)?;
                        break Transaction::new(id, init, this.now_ms());
                    }
                }
            };
            let producer = next.producer;
            this.store(slot, Some(next)).await?;
            Ok(producer)
        };
        self.serve(self.slot(id), work).await
    }

    /// Once this succeeds, each partition takes the producer's writes.
    /// `seen_in` is a version of the metadata that has their topics.
    pub async fn add(
        self: &Rc<Self>,
        id: &str,
        producer: Producer,
        (partitions, seen_in): (Vec<PartitionKey>, Offset),
        connection: u64,
    ) -> Result<(), TransactionError> {
        let work = async move |this: &Self, slot: &Slot| {
            let state = slot.get()?;
            if let Some(mut next) = state.add(producer, &partitions, this.now_ms())? {
                next.topics_seen_in = next.topics_seen_in.max(seen_in.0);
                let bytes = |state: &Transaction| Slot::bytes(&slot.id, state.partitions.len());
                if !this.admits(&slot.id, bytes(&next) - bytes(&state)) {
                    return Err(TransactionError::NoRoom);
                }
                if state.phase != Phase::Ongoing {
                    slot.opened_on.set(connection);
                }
                // Charged now, or others would be admitted to the same room during the write.
                slot.charge_for(next.partitions.len());
                this.store(slot, Some(next)).await?;
            }
            // Also for a repeated request, since the first may have got no further than the log.
            let epoch = this.term.epoch().0;
            let begin = |key| this.cluster.begin_transaction(key, producer, epoch);
            let failures = this.take_step(partitions, seen_in.0, begin).await;
            let Some((_, error)) = failures.into_iter().next() else {
                return Ok(());
            };
            if error == StepError::StaleCoordinator {
                this.term.end();
            }
            Err(TransactionError::Partition(error))
        };
        self.serve(self.known(id)?, work).await
    }

    /// Once this succeeds, each partition has made the outcome durable and applied it.
    pub async fn end(
        self: &Rc<Self>,
        id: &str,
        producer: Producer,
        commit: bool,
        connection: u64,
    ) -> Result<(), TransactionError> {
        let work = async move |this: &Self, slot: &Slot| {
            let Some(decided) = slot.get()?.end(producer, commit, this.now_ms())? else {
                return Ok(());
            };
            // The client has moved on to a newer connection, so it meant this for an earlier
            // transaction. Were it still listening here, this error would make it try again.
            if connection < slot.opened_on.get() {
                return Err(CoordinatorError::NotHere.into());
            }
            this.decide(slot, decided).await
        };
        self.serve(self.known(id)?, work).await
    }

    /// As [`Self::end`]. Gives the producer's id and epoch for its next transaction.
    pub async fn end_epoch(
        self: &Rc<Self>,
        id: &str,
        producer: Producer,
        commit: bool,
    ) -> Result<Producer, TransactionError> {
        let work = async move |this: &Self, slot: &Slot| {
            match slot.get()?.end_epoch(producer, commit, this.now_ms())? {
                Some(decided) if decided.phase == (Phase::Ending { commit }) => {
                    this.decide(slot, decided).await?
                }
                Some(ended) => this.store(slot, Some(ended)).await?,
                None => {}
            }
            if slot.get()?.has_used_up_epochs() {
                let id = this.cluster.new_producer_id().await;
                let id = id.map_err(|_| CoordinatorError::Unavailable)?;
                this.store(slot, Some(slot.get()?.renumbered(id))).await?;
            }
            Ok(slot.get()?.producer)
        };
        self.serve(self.known(id)?, work).await
    }

    pub fn describe(&self, id: &str) -> Result<Transaction, TransactionError> {
        let state = self.known(id).and_then(|slot| slot.get());
        state.map_err(|_| TransactionError::UnknownId)
    }

    pub fn for_each(&self, mut visit: impl FnMut(&str, &Transaction)) {
        for slot in self.slots.borrow().values() {
            slot.look(|state| visit(&slot.id, state));
        }
    }

    /// It yields, so an id that is added or forgotten meanwhile may be left out.
    pub async fn list(&self) -> Vec<Listing> {
        let (mut pacer, mut listed) = (Pacer::new(self.term.scheduler()), Vec::new());
        let mut last = Bound::Unbounded;
        loop {
            let range = (last, Bound::Unbounded);
            let next = self
                .slots
                .borrow()
                .range(range)
                .next()
                .map(|it| it.1.clone());
            let Some(slot) = next else { return listed };
            listed.extend(slot.look(|state| Listing {
                id: slot.id.to_string(),
                producer_id: state.producer.id,
                phase: state.phase,
                started_ms: state.started_ms,
            }));
            last = Bound::Excluded(slot.id.clone());
            // Whoever holds a slot keeps it from being forgotten.
            drop(slot);
            pacer.pace().await;
        }
    }

    /// Runs a request's work in the id's turn. Once begun it goes on without the client.
    async fn serve<T: 'static>(
        self: &Rc<Self>,
        slot: Rc<Slot>,
        work: impl AsyncFnOnce(&Self, &Slot) -> Result<T, TransactionError> + 'static,
    ) -> Result<T, TransactionError> {
        let (mut done, result) = oneshot::channel();
        let this = self.clone();
        self.term.spawn(async move {
            let abandoned = done.cancellation().map(|()| None);
            if let Some(_turn) = or(abandoned, slot.turn.lock().map(Some)).await {
                done.send(work(&this, &slot).await).ok();
            }
            this.release(slot);
        });
        let result = result.map(|result| result.unwrap_or(Err(CoordinatorError::NotHere.into())));
        let overdue = self.term.scheduler().sleep(PATIENCE);
        or(result, overdue.map(|()| Err(TransactionError::Busy))).await
    }

    fn attend_to_lapses(self: &Rc<Self>) {
        let (now, mut started) = (self.term.now().uptime, 0);
        for slot in self.slots.borrow().values() {
            match slot.due().filter(|_| !slot.is_lapsing.get()) {
                None => {}
                Some(due) if due > now => self.term.wake_by(due),
                Some(_) if started == LAPSES_PER_ROUND => return self.term.wake_by(now),
                Some(_) => {
                    started += 1;
                    slot.is_lapsing.set(true);
                    let (this, slot) = (self.clone(), slot.clone());
                    self.term.spawn(async move {
                        // It fails only when the term ends, and the next one starts over.
                        this.lapse(&slot).await.ok();
                        this.release(slot);
                    });
                }
            }
        }
    }

    async fn lapse(&self, slot: &Slot) -> Result<(), TransactionError> {
        let _turn = slot.turn.lock().await;
        let now = self.term.now();
        let state = slot.get().ok().filter(|_| slot.due() <= Some(now.uptime));
        match state.map(|state| state.lapse(now.wall_ms)) {
            Some(Lapse::Abort(decided)) => {
                let (id, timeout_ms) = (Excerpt(&slot.id), decided.timeout_ms);
                tracing::info!("aborting the transaction of {id}: it is over {timeout_ms} ms old");
                self.decide(slot, decided).await?;
            }
            Some(Lapse::Finish) => self.finish(slot).await?,
            Some(Lapse::Forget) => self.store(slot, None).await?,
            None => {}
        }
        slot.is_lapsing.set(false);
        self.wake_for(slot);
        Ok(())
    }

    async fn decide(&self, slot: &Slot, decided: Transaction) -> Result<(), TransactionError> {
        self.store(slot, Some(decided)).await?;
        self.finish(slot).await
    }

    /// Tells every partition the outcome, however long that takes.
    async fn finish(&self, slot: &Slot) -> Result<(), TransactionError> {
        let state = slot.get()?;
        let Phase::Ending { commit } = state.phase else {
            unreachable!("partitions are told of an outcome that is not in the log");
        };
        self.tell(&slot.id, &state, commit).await?;
        let finished = state.finished(commit, self.now_ms());
        state.assert_may_become(Some(&finished));
        // Nobody waits for this write. If it is lost, the partitions are told again, which is
        // harmless because the next transaction can't begin before a later write is durable.
        let record = records::write(&slot.id, Some(&finished));
        drop(self.term.append(&[record], None));
        slot.set(Some(finished), self.term.now());
        self.wake_for(slot);
        Ok(())
    }

    async fn tell(
        &self,
        id: &str,
        state: &Transaction,
        commit: bool,
    ) -> Result<(), TransactionError> {
        let (cluster, producer, epoch) = (&self.cluster, state.producer, self.term.epoch().0);
        let end = |key| cluster.end_transaction(key, producer, commit, epoch);
        let mut untold = Vec::from_iter(state.partitions.iter().copied());
        let mut pause = FIRST_RETRY;
        loop {
            let mut failures = self.take_step(untold, state.topics_seen_in, end).await;
            // A newer epoch can reach a partition only after this outcome has.
            failures.retain(|(_, error)| *error != StepError::StaleProducer);
            let Some((_, error)) = failures.first() else {
                return Ok(());
            };
            if failures
                .iter()
                .any(|it| it.1 == StepError::StaleCoordinator)
            {
                self.term.end();
                return Err(CoordinatorError::NotHere.into());
            }
            if pause < LAST_RETRY && 2 * pause >= LAST_RETRY {
                let id = Excerpt(id);
                tracing::warn!("still trying to end the transaction of {id}: {error}");
            }
            untold = failures.into_iter().map(|(key, _)| key).collect();
            self.term.scheduler().sleep(pause).await;
            pause = LAST_RETRY.min(2 * pause);
        }
    }

    /// Tries `step` once on each partition. Gives those that failed, unless their topic is deleted.
    async fn take_step<F: Future<Output = Result<(), StepError>>>(
        &self,
        partitions: Vec<PartitionKey>,
        seen_in: i64,
        step: impl Fn(PartitionKey) -> F,
    ) -> Vec<(PartitionKey, StepError)> {
        let steps = partitions.into_iter();
        let mut steps = steps.map(|key| step(key).map(move |result| (key, result)));
        let mut running = FuturesUnordered::from_iter(steps.by_ref().take(STEPS_AT_ONCE));
        let (mut pacer, mut failures) = (Pacer::new(self.term.scheduler()), Vec::new());
        while let Some((key, result)) = running.next().await {
            let error = result.err().filter(|_| !self.is_deleted(key, seen_in));
            failures.extend(error.map(|error| (key, error)));
            if let Some(next) = steps.next() {
                running.push(next);
                pacer.pace().await;
            }
        }
        failures
    }

    async fn store(&self, slot: &Slot, next: Option<Transaction>) -> Result<(), TransactionError> {
        slot.look(|state| state.assert_may_become(next.as_ref()));
        let record = records::write(&slot.id, next.as_ref());
        self.term.append(&[record], None).await?;
        let is_ending = matches!(&next, Some(next) if matches!(next.phase, Phase::Ending { .. }));
        slot.set(next, self.term.now());
        if !is_ending {
            self.wake_for(slot);
        }
        Ok(())
    }

    fn wake_for(&self, slot: &Slot) {
        if let Some(due) = slot.due() {
            self.term.wake_by(due);
        }
    }

    fn known(&self, id: &str) -> Result<Rc<Slot>, TransactionError> {
        let slot = self.slots.borrow().get(id).cloned();
        slot.ok_or(TransactionError::WrongProducer)
    }

    fn slot(&self, id: &str) -> Rc<Slot> {
        self.known(id).unwrap_or_else(|_| {
            let slot = Slot::new(id, &self.quota);
            let mut slots = self.slots.borrow_mut();
            slots.insert(slot.id.clone(), slot.clone());
            slot
        })
    }

    /// Forgets a slot without a state, unless another task waits for its turn.
    fn release(&self, slot: Rc<Slot>) {
        if slot.look(|_| ()).is_none() && Rc::strong_count(&slot) == 2 {
            self.slots.borrow_mut().remove(&slot.id);
        }
    }

    /// An error alone does not show this: the partition may not be open yet, or this node's
    /// metadata may be behind.
    fn is_deleted(&self, key: PartitionKey, seen_in: i64) -> bool {
        let metadata = self.cluster.metadata();
        metadata.version.0 > seen_in && metadata.topic_by_id(key.topic).is_err()
    }

    fn admits(&self, id: &str, growth_bytes: usize) -> bool {
        self.quota.admits(id, growth_bytes, self.term.now().uptime)
    }

    fn now_ms(&self) -> i64 {
        self.term.now().wall_ms
    }
}
