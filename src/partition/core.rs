//! What every part of one open partition stands on: its log, its config, its tasks and its faults.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::agenda::Agenda;
use super::clock::{Clock, LogClock};
use super::commit::Commit;
use super::shared::Shared;
use super::turns::Turns;
use super::{PartitionSpec, Unavailable};
use crate::key_index;
use crate::model::{LogConfig, PartitionName};
use crate::record::BatchError;
use crate::runtime::{Pacer, Scheduler, Signal};
use crate::storage::{Context, Log, StorageError};

pub struct Core {
    pub name: PartitionName,
    /// Whether it holds the broker's own state.
    pub is_internal: bool,
    pub shared: Rc<Shared>,
    pub log: Rc<Log>,
    pub commit: Box<dyn Commit>,
    pub turns: Turns,
    pub agenda: Rc<Agenda>,
    /// Notified when the watermarks or the leader change, when a task ends, and when the partition closes.
    pub changed: Signal,
    config: RefCell<Arc<LogConfig>>,
    clock: LogClock,
    tasks: Cell<usize>,
    is_damaged: Cell<bool>,
    /// The uptime of the last fault of the disk that was not damage.
    failed_at: Cell<Option<Duration>>,
}

impl Core {
    pub fn new(
        shared: Rc<Shared>,
        spec: &PartitionSpec,
        log: Rc<Log>,
        commit: Box<dyn Commit>,
    ) -> Rc<Self> {
        log.set_segment_bytes(spec.config.segment_bytes);
        Rc::new(Self {
            name: spec.name.clone(),
            is_internal: spec.internal,
            shared,
            log,
            commit,
            turns: Turns::default(),
            agenda: Rc::default(),
            changed: Signal::default(),
            config: RefCell::new(spec.config.clone()),
            clock: LogClock::default(),
            tasks: Cell::new(0),
            is_damaged: Cell::new(false),
            failed_at: Cell::new(None),
        })
    }

    pub fn config(&self) -> Ref<'_, Arc<LogConfig>> {
        self.config.borrow()
    }

    /// Gives the old one.
    pub fn replace_config(&self, config: Arc<LogConfig>) -> Arc<LogConfig> {
        self.log.set_segment_bytes(config.segment_bytes);
        self.agenda.look_again();
        self.config.replace(config)
    }

    pub fn scheduler(&self) -> &Rc<dyn Scheduler> {
        self.shared.scheduler()
    }

    pub fn pacer(&self) -> Pacer {
        Pacer::new(self.scheduler())
    }

    pub fn uptime(&self) -> Duration {
        self.scheduler().uptime()
    }

    pub fn clock(&self) -> Clock {
        let last_stamp_ms = self.log.accepted().append_time_ms;
        self.clock.read(&**self.scheduler(), last_stamp_ms)
    }

    /// Runs a task that [`Self::idle`] waits for.
    pub fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        let busy = self.busy();
        self.scheduler().spawn(Box::pin(async move {
            task.await;
            drop(busy);
        }));
    }

    /// Keeps [`Self::idle`] waiting while the partition's files are being changed.
    pub fn busy(self: &Rc<Self>) -> impl Drop + use<> {
        struct Busy(Rc<Core>);
        impl Drop for Busy {
            fn drop(&mut self) {
                self.0.tasks.update(|tasks| tasks - 1);
                self.0.changed.notify();
            }
        }
        self.tasks.update(|tasks| tasks + 1);
        Busy(self.clone())
    }

    pub async fn idle(&self) {
        let is_idle = || (self.tasks.get() == 0).then_some(());
        self.changed.until(is_idle).await;
    }

    /// For long work, which gives up once the partition has failed or closed.
    pub fn check_open(&self) -> Result<(), StorageError> {
        self.log.failure().map_or(Ok(()), Err)
    }

    /// As [`Self::check_open`], for a caller outside.
    pub fn check_alive(&self) -> Result<(), Unavailable> {
        self.check_open()
            .map_err(|error| Unavailable::after(&error, &self.name))
    }

    /// Gives up a wait once the partition has failed or closed.
    pub async fn while_open<T>(&self, wait: impl Future<Output = T>) -> Result<T, StorageError> {
        let closed = async { Err(self.log.progress.until(|| self.log.failure()).await) };
        closed.or(async { Ok(wait.await) }).await
    }

    /// Logs and counts a fault of the disk, and gives what to tell the client.
    pub fn complain(&self, error: StorageError) -> Unavailable {
        if error.is_fault() {
            self.shared.storage_errors.add(1);
            // A key index is made again from the log.
            let is_in_log = error.is_damage() && !key_index::is_own_damage(&error);
            let is_news = is_in_log && !self.is_damaged.replace(true);
            if !error.is_damage() {
                self.note_failure();
            }
            if is_news || self.shared.complaints.admit(self.uptime()).is_some() {
                tracing::error!(partition = %self.name, "{error}");
            }
        }
        Unavailable::after(&error, &self.name)
    }

    pub fn note_failure(&self) {
        self.failed_at.set(Some(self.uptime()));
    }

    pub fn failed_at(&self) -> Option<Duration> {
        self.failed_at.get()
    }

    /// Whether a read has met damage. The rest of the partition is still served.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged.get()
    }

    /// A frame that matches its CRC, and yet does not hold what was checked on arrival.
    pub fn unreadable(&self, _: BatchError) -> StorageError {
        self.damaged("an entry has a sound CRC but cannot be read")
    }

    pub fn damaged(&self, cause: &'static str) -> StorageError {
        StorageError::damaged(self.log.dir(), 0, cause)
    }

    /// A sweep may use half the reserve. The rest is for checkpoints, without which no space comes back.
    pub fn check_room_to_sweep(&self) -> Result<(), StorageError> {
        if self.shared.store.free_bytes() < self.shared.min_free_bytes / 2 {
            let full = std::io::Error::from(std::io::ErrorKind::StorageFull);
            return Err(full).on("sweep", self.log.dir());
        }
        Ok(())
    }
}
