//! One partition as one share group sees it: Kafka's share-partition.
//!
//! It lives on the partition's shard, for one leader epoch and one claim on the group's progress.
//! Locks are only in memory. All else is stored with the group's coordinator, one write at a time,
//! and each write covers every change made while the last was under way.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;

use super::keeper::{self, Errand, Request};
use super::window::{Acknowledgement, Limits, Window};
use crate::cluster::Cluster;
use crate::coordinator::Quota;
use crate::coordinator::groups::records::Progress;
use crate::model::{
    ApiError, ErrorCode, GroupConfig, LeaderEpoch, Offset, OffsetReset, PartitionKey,
};
use crate::partition::{Partition, TimeQuery};
use crate::runtime::Reservation;
use crate::runtime::{AsyncMutex, Shard, Signal, within};

/// The queue, its task, and the first node of its window.
pub const QUEUE_BYTES: usize = 4096;
const RETRY: Duration = Duration::from_millis(100);
/// How long an acknowledgement waits to be stored. That outlasts the election of a coordinator.
const STORE_PATIENCE: Duration = Duration::from_secs(10);
/// A queue without locks that nobody has asked for this long is closed.
const IDLE: Duration = Duration::from_secs(60);
/// The shortest lock that can be configured, so a lock that is taken during a nap outlasts it.
const NAP: Duration = Duration::from_secs(1);

pub struct Queue {
    pub(super) shard: Rc<Shard>,
    pub(super) group: Rc<str>,
    key: PartitionKey,
    pub(super) partition: Rc<Partition>,
    epoch: LeaderEpoch,
    claim: u64,
    pub(super) config: RefCell<GroupConfig>,
    /// `None` until the progress has been claimed.
    window: RefCell<Option<Window>>,
    /// The last version of the window that is durable.
    stored: Cell<u64>,
    /// Nothing is delivered until this version is, which shows that the claim still stands.
    trusted_from: Cell<u64>,
    /// Why it has closed.
    end: Cell<Option<ErrorCode>>,
    changed: Signal,
    pub(super) reading: AsyncMutex,
    /// The size of a record in the last read.
    pub(super) record_bytes: Cell<usize>,
    last_used: Cell<Duration>,
    quota: Rc<Quota>,
    charge: RefCell<Reservation>,
}

fn limits(config: &GroupConfig) -> Limits {
    Limits {
        deliveries: config.share_delivery_count_limit,
        unfinished: config.share_max_record_locks,
    }
}

impl Queue {
    /// Does nothing until it is [run](Self::run).
    pub fn new(
        (shard, quota): (&Rc<Shard>, &Rc<Quota>),
        (group, config): (Rc<str>, GroupConfig),
        (key, partition, epoch): (PartitionKey, Rc<Partition>, LeaderEpoch),
    ) -> Self {
        Self {
            shard: shard.clone(),
            charge: RefCell::new(quota.charge(QUEUE_BYTES + group.len())),
            group,
            key,
            partition,
            epoch,
            claim: shard.scheduler().random(),
            config: RefCell::new(config),
            window: RefCell::default(),
            stored: Cell::new(0),
            trusted_from: Cell::new(0),
            end: Cell::new(None),
            changed: Signal::default(),
            reading: AsyncMutex::default(),
            record_bytes: Cell::new(0),
            last_used: Cell::new(shard.scheduler().uptime()),
            quota: quota.clone(),
        }
    }

    /// Returns when the queue has closed.
    pub async fn run(&self) {
        let deposed = self.partition.changed().until(|| self.check_open().err());
        let storing = async {
            let Err(code) = self.keep_stored().await;
            code
        };
        let code = or(deposed, or(storing, self.keep_time())).await;
        self.end.set(Some(code));
        self.changed.notify();
    }

    pub fn check_open(&self) -> Result<(), ErrorCode> {
        match self.end.get() {
            Some(code) => Err(code),
            None if self.partition.leader_epoch() == Ok(self.epoch) => Ok(()),
            None => Err(ErrorCode::NotLeaderOrFollower),
        }
    }

    /// Notes a request, and takes the configs that are in force for it.
    pub fn refresh(&self, config: &GroupConfig) {
        self.last_used.set(self.now());
        if *self.config.borrow() != *config {
            self.config.replace(config.clone());
            self.change(|window| window.limits = limits(config));
        }
    }

    /// For a new session. An administrator may have moved the group's offsets since the last one.
    pub fn confirm_claim(&self) {
        self.change(|window| self.trusted_from.set(window.touch()));
    }

    /// Acts at once. The future says when that is durable.
    pub fn acknowledge(
        self: Rc<Self>,
        holder: &str,
        all: &[Acknowledgement],
    ) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let now = self.now();
        let version = self.change(|window| {
            window.expire(now);
            window.acknowledge(holder, all).map(|()| window.version())
        });
        async move {
            let version = version.unwrap_or_else(|| Err(not_held()))?;
            let outcome = || match self.stored.get() >= version {
                true => Some(true),
                false => self.end.get().map(|_| false),
            };
            let stored = within(
                self.shard.scheduler(),
                STORE_PATIENCE,
                self.changed.until(outcome),
            );
            let (code, cause) = match stored.await {
                Some(true) => return Ok(()),
                Some(false) => (
                    ErrorCode::NotLeaderOrFollower,
                    "this broker has lost the partition",
                ),
                None => (
                    ErrorCode::RequestTimedOut,
                    "the group's coordinator does not answer",
                ),
            };
            Err(ApiError::new(
                code,
                format!("The records may be delivered again: {cause}"),
            ))
        }
    }

    /// Waits until there may be something to acquire, or the queue has closed.
    pub async fn await_records(&self) {
        let has_news =
            || (self.check_open().is_err() || self.wanted(Offset(0)).is_some()).then_some(());
        or(
            self.changed.until(has_news),
            self.partition.changed().until(has_news),
        )
        .await;
    }

    /// The first offset from `from` on that a worker could be given.
    pub(super) fn wanted(&self, from: Offset) -> Option<Offset> {
        let is_trusted = self.stored.get() >= self.trusted_from.get();
        let may_grow = self.quota.used_bytes() < self.quota.limit_bytes();
        let wanted = self.window.borrow().as_ref()?.wanted(from, may_grow)?;
        let limit = self
            .partition
            .marks()
            .limit(self.config.borrow().share_committed_only);
        (is_trusted && wanted < limit).then_some(wanted)
    }

    /// `None` if there is no window yet.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Window) -> T) -> Option<T> {
        let mut slot = self.window.borrow_mut();
        let window = slot.as_mut()?;
        let (before, result) = (window.version(), change(window));
        (self.charge.borrow_mut()).resize(QUEUE_BYTES + self.group.len() + window.size_bytes());
        if window.version() != before {
            self.changed.notify();
        }
        Some(result)
    }

    pub(super) fn now(&self) -> Duration {
        self.shard.scheduler().uptime()
    }

    async fn keep_stored(&self) -> Result<Infallible, ErrorCode> {
        let topic_seen_in = self.shard.service::<Cluster>().metadata().version.0;
        let claimed = self.ask(|| Errand::Claim { topic_seen_in }).await?;
        let is_new = claimed.is_none();
        let progress = match claimed {
            Some(progress) => progress,
            None => Progress::at(self.first_offset().await?),
        };
        let limits = limits(&self.config.borrow());
        self.window.replace(Some(Window::restore(progress, limits)));
        // Were the start lost, `latest` would pass over the records that arrive from now on.
        if is_new {
            self.confirm_claim();
        }
        self.changed.notify();
        loop {
            let unstored = || {
                let window = self.window.borrow();
                let window = window
                    .as_ref()
                    .filter(|it| it.version() > self.stored.get())?;
                Some((window.version(), window.progress()))
            };
            let (sequence, progress) = self.changed.until(unstored).await;
            self.ask(|| Errand::Store {
                sequence,
                progress: progress.clone(),
            })
            .await?;
            self.stored.set(sequence);
            self.changed.notify();
        }
    }

    /// Asks until the coordinator has agreed, or has refused for good.
    async fn ask(&self, errand: impl Fn() -> Errand) -> Result<Option<Progress>, ErrorCode> {
        loop {
            let request = Request {
                group: &self.group,
                partition: self.key,
                claim: self.claim,
                errand: errand(),
            };
            match keeper::ask(&self.shard, request).await {
                Err(code @ (ErrorCode::FencedStateEpoch | ErrorCode::GroupIdNotFound)) => {
                    return Err(code);
                }
                Err(_) => self.shard.scheduler().sleep(RETRY).await,
                answer => return answer,
            }
        }
    }

    async fn first_offset(&self) -> Result<Offset, ErrorCode> {
        let (config, marks) = (self.config.borrow().clone(), self.partition.marks());
        let end = marks.limit(config.share_committed_only);
        match config.share_auto_offset_reset {
            OffsetReset::Earliest => Ok(marks.log_start),
            OffsetReset::Latest => Ok(end),
            OffsetReset::ByDuration(age) => {
                let since = self
                    .shard
                    .scheduler()
                    .now_ms()
                    .saturating_sub(age.as_millis() as i64);
                let found = (self.partition)
                    .offset_at_time(TimeQuery::AtOrAfter(since), config.share_committed_only);
                let found = found.await.map_err(|_| ErrorCode::KafkaStorageError)?;
                Ok(found.map_or(end, |(offset, _)| offset))
            }
        }
    }

    /// Times locks out, and returns once the queue is idle.
    async fn keep_time(&self) -> ErrorCode {
        loop {
            let now = self.now();
            let looked = self.change(|window| {
                window.expire(now);
                (window.deadline(), window.version())
            });
            let (deadline, version) = looked.unwrap_or_default();
            if deadline.is_none()
                && version <= self.stored.get()
                && now >= self.last_used.get() + IDLE
            {
                return ErrorCode::FencedStateEpoch;
            }
            let nap = deadline.map_or(NAP, |at| NAP.min(at.saturating_sub(now)));
            self.shard.scheduler().sleep(nap).await;
        }
    }
}

pub fn not_held() -> ApiError {
    let message = "The member holds no records here; the partition's leader may have changed";
    ApiError::new(ErrorCode::InvalidRecordState, message)
}
