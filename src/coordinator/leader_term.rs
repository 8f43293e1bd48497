//! One coordinator's hold on its partition: its log, its clock and its tasks.
//!
//! A term ends when the leader epoch changes or a write fails, since the coordinator's memory may
//! then differ from its log. Everything that runs under it is dropped, and it never resumes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::or;
use futures_util::FutureExt;
use futures_util::future::Shared;

use super::{CoordinatorError, Now, Unreadable, Write};
use crate::model::{ApiError, ErrorCode, LeaderEpoch, Offset, PartitionName, Producer};
use crate::partition::Partition;
use crate::record::{BatchHeader, Record};
use crate::runtime::{Scheduler, Signal};

/// A request that may add much to the log waits while this much is on its way there.
const BACKLOG_BYTES: usize = 1 << 20;

type Written = Shared<oneshot::Receiver<Result<(), CoordinatorError>>>;

pub struct LeaderTerm {
    name: PartitionName,
    partition: Rc<Partition>,
    epoch: LeaderEpoch,
    scheduler: Rc<dyn Scheduler>,
    last_write: RefCell<Option<Written>>,
    unwritten_bytes: Cell<usize>,
    over: Cell<bool>,
    ending: Signal,
    alarm: Cell<Duration>,
    alarm_moved: Signal,
}

impl LeaderTerm {
    pub(super) fn new(
        name: PartitionName,
        partition: Rc<Partition>,
        epoch: LeaderEpoch,
        scheduler: Rc<dyn Scheduler>,
    ) -> Rc<Self> {
        Rc::new(Self {
            name,
            partition,
            epoch,
            scheduler,
            last_write: RefCell::default(),
            unwritten_bytes: Cell::new(0),
            over: Cell::new(false),
            ending: Signal::default(),
            alarm: Cell::new(Duration::MAX),
            alarm_moved: Signal::default(),
        })
    }

    pub fn epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    pub fn now(&self) -> Now {
        Now {
            uptime: self.scheduler.uptime(),
            wall_ms: self.scheduler.now_ms(),
        }
    }

    pub fn scheduler(&self) -> &Rc<dyn Scheduler> {
        &self.scheduler
    }

    pub fn holds(&self) -> bool {
        if !self.over.get() && self.partition.leader_epoch() != Ok(self.epoch) {
            self.end();
        }
        !self.over.get()
    }

    pub fn end(&self) {
        self.over.set(true);
        self.ending.notify();
    }

    /// Runs `work` for as long as the term lasts.
    pub async fn during<T, E: From<CoordinatorError>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let over = || {
            self.over
                .get()
                .then(|| Err(CoordinatorError::NotHere.into()))
        };
        or(self.ending.until(over), work).await
    }

    /// Starts a task that no client can cancel.
    pub fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        let this = self.clone();
        let task = async move { _ = this.during(task.map(Ok::<_, CoordinatorError>)).await };
        self.scheduler.spawn(Box::pin(task));
    }

    /// Puts one batch in the log now. The future resolves once it and all earlier ones are
    /// durable, and may be dropped.
    pub fn append(
        self: &Rc<Self>,
        records: &[Write],
        transaction: Option<Producer>,
    ) -> impl Future<Output = Result<(), CoordinatorError>> + use<> {
        let (done, written) = oneshot::channel();
        let written = written.shared();
        if self.holds() {
            let append = self.partition.append(records, transaction);
            let earlier = self.settled();
            self.last_write.replace(Some(written.clone()));
            let size = |(key, value): &Write| key.len() + value.as_ref().map_or(0, |it| it.len());
            let (this, bytes) = (self.clone(), records.iter().map(size).sum::<usize>());
            self.unwritten_bytes.update(|sum| sum + bytes);
            self.scheduler.spawn(Box::pin(async move {
                let result = append.await;
                this.unwritten_bytes.update(|sum| sum - bytes);
                earlier.await;
                let result = result
                    .map(drop)
                    .map_err(|error| this.write_failed(error.into()));
                done.send(result).ok();
            }));
        }
        written.map(|result| result.unwrap_or(Err(CoordinatorError::NotHere)))
    }

    /// Moves the start of the log.
    pub async fn delete_before(&self, offset: Offset) -> Result<(), CoordinatorError> {
        let deleted = self.partition.delete_records(Some(offset)).await;
        deleted
            .map(drop)
            .map_err(|error| self.write_failed(error.into()))
    }

    /// Resolves when every write made so far is durable or has failed.
    pub fn settled(&self) -> impl Future<Output = ()> + use<> {
        let last = self.last_write.borrow().clone();
        async move {
            if let Some(last) = last {
                last.await.ok();
            }
        }
    }

    /// Waits until the log has little left to write.
    pub async fn has_room(&self) {
        while self.unwritten_bytes.get() > BACKLOG_BYTES {
            self.settled().await;
        }
    }

    /// Shows `visit` the records from `from` to the end, and returns where to go on.
    pub async fn read(
        &self,
        from: Offset,
        mut visit: impl FnMut(&BatchHeader, Record) -> Result<(), Unreadable>,
    ) -> Result<Offset, CoordinatorError> {
        let mut fault = None;
        let scan = self.partition.scan(from, |header, record| {
            let at = record.offset;
            if fault.is_none() {
                let result = visit(header, record);
                fault = result.err().map(|cause| format!("offset {at}: {cause}"));
            }
        });
        let scanned = scan.await.map_err(|error| error.to_string());
        let next = fault.map_or(scanned, Err);
        next.map_err(|cause| {
            if self.holds() {
                tracing::error!("the coordinator can't read {}: {cause}", self.name);
            }
            self.end();
            CoordinatorError::Unavailable
        })
    }

    pub fn has_records_from(&self, offset: Offset) -> bool {
        self.partition.marks().high_watermark > offset
    }

    pub async fn records_from(&self, offset: Offset) {
        let arrived = || self.has_records_from(offset).then_some(());
        self.partition.changed().until(arrived).await;
    }

    /// Makes [`LeaderTerm::alarm`] resolve at this uptime, or sooner.
    pub fn wake_by(&self, uptime: Duration) {
        if uptime < self.alarm.get() {
            self.alarm.set(uptime);
            self.alarm_moved.notify();
        }
    }

    /// Waits for the earliest time given to [`LeaderTerm::wake_by`], and forgets them all.
    pub async fn alarm(&self) {
        while let Some(wait) = self.alarm.get().checked_sub(self.scheduler.uptime()) {
            let set = self.alarm.get();
            let moved = || (self.alarm.get() != set).then_some(());
            let sleep = self.scheduler.sleep(wait.min(Duration::from_secs(3600)));
            or(self.alarm_moved.until(moved), sleep).await;
        }
        self.alarm.set(Duration::MAX);
    }

    pub(super) async fn deposed(&self) {
        let deposed = || (!self.holds()).then_some(());
        self.partition.changed().until(deposed).await;
    }

    fn write_failed(&self, error: ApiError) -> CoordinatorError {
        // The partition turned a transactional write away, and stored nothing.
        match error.code {
            ErrorCode::InvalidTxnState => return CoordinatorError::NotInTransaction,
            ErrorCode::InvalidProducerEpoch => return CoordinatorError::StaleProducer,
            _ => {}
        }
        if self.holds() {
            tracing::warn!("the coordinator can't write to {}: {error}", self.name);
        }
        self.end();
        CoordinatorError::NotHere
    }
}
