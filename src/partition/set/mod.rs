//! The partitions of one shard: opening, finding and removing them, and their tick.

mod disk_watch;
mod metrics;
mod recopy;
mod removal;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};

use self::disk_watch::DiskWatch;
use self::recopy::Recopy;
use self::removal::PendingRemovals;
use super::cleaner::{JobQueues, TICK};
use super::shared::{Resources, Shared};
use super::{Partition, PartitionSpec, Unavailable};
use crate::model::{FormatLevel, NodeId, PartitionKey};
use crate::replication::{Assignment, Envelope, Fitness, Note, Replication};
use crate::runtime::{AsyncMutex, Pacer};
use crate::storage::{StorageError, Store};

/// How long a partition stays down after an I/O error, before it is recovered again.
const REOPEN: Duration = Duration::from_secs(1);
const MAX_QUEUED_BYTES: u64 = 16 << 20;
const CLOSES_AT_ONCE: usize = 32;

/// Lives on one shard.
pub struct Partitions {
    shared: Rc<Shared>,
    slots: RefCell<BTreeMap<PartitionKey, Rc<Slot>>>,
    pending_removals: PendingRemovals,
    jobs: Rc<JobQueues>,
    /// Set in a cluster, with the first replica.
    host: OnceCell<Rc<Replication>>,
    disk_watch: Rc<DiskWatch>,
    is_closed: Cell<bool>,
    was_disk_full: Cell<bool>,
}

/// A partition that this shard should have, whether or not it is open.
struct Slot {
    spec: RefCell<PartitionSpec>,
    /// [`StorageError::Closed`] before it is first opened, and once it is removed.
    current: RefCell<Result<Rc<Partition>, StorageError>>,
    /// Set in a cluster.
    replica: RefCell<Option<(Rc<Replication>, Assignment)>>,
    recopy: Recopy,
    /// Opening, closing and removing take turns.
    changing: AsyncMutex,
    /// An uptime.
    reopen_at: Cell<Duration>,
}

impl Slot {
    pub fn partition(&self) -> Option<Rc<Partition>> {
        self.current.borrow().as_ref().ok().cloned()
    }

    pub fn failure(&self) -> Option<StorageError> {
        match &*self.current.borrow() {
            Ok(partition) => partition.core().check_open().err(),
            Err(error) => Some(error.clone()),
        }
    }

    async fn close(&self, reason: StorageError) {
        if let Ok(partition) = self.current.replace(Err(reason)) {
            partition.close().await;
        }
    }
}

impl Partitions {
    pub fn start(resources: Resources) -> Rc<Self> {
        let partitions = Rc::new(Self {
            shared: Shared::new(resources),
            slots: RefCell::default(),
            pending_removals: PendingRemovals::default(),
            jobs: Rc::default(),
            host: OnceCell::new(),
            disk_watch: Rc::default(),
            is_closed: Cell::new(false),
            was_disk_full: Cell::new(false),
        });
        let ticks = Box::pin(Self::keep_ticking(Rc::downgrade(&partitions)));
        partitions.shared.scheduler().spawn(ticks);
        partitions
    }

    /// Recovers the partition, or gives one that is open its new config. One that cannot be
    /// opened stays known, and refuses every request.
    pub async fn open(&self, spec: PartitionSpec) {
        self.open_slot(spec, None).await;
    }

    /// As [`Self::open`], for a node of a cluster. It also takes a new assignment.
    pub async fn open_replica(
        &self,
        spec: PartitionSpec,
        host: &Rc<Replication>,
        assignment: Assignment,
    ) {
        self.host.get_or_init(|| host.clone());
        self.open_slot(spec, Some((host.clone(), assignment))).await;
    }

    pub fn store(&self) -> &Store {
        &self.shared.store
    }

    /// Keeps the cache smaller by this much, until the next call.
    pub fn lend_memory(&self, bytes: usize) {
        self.shared.store.lend_memory(bytes);
    }

    /// Lets the partitions use what every node of the cluster can now read.
    pub fn raise_format_level(&self, level: FormatLevel) {
        let current = &self.shared.store.format_level;
        current.update(|current| current.max(level));
    }

    /// Whether a write has been waiting for the disk for seconds. Only a node of a cluster can tell.
    pub fn is_disk_hung(&self) -> bool {
        self.disk_watch.fitness() == Fitness::Hung
    }

    /// Takes what the partition's replica on another node has sent.
    pub fn receive(self: &Rc<Self>, from: NodeId, envelope: Envelope) {
        let Some(slot) = self.slots.borrow().get(&envelope.key).cloned() else {
            return;
        };
        match (slot.failure(), slot.partition()) {
            (None, Some(partition)) => {
                if let Some(replica) = partition.replica() {
                    replica.receive(from, envelope);
                }
            }
            // Its leader holds back a sweep until it is open again.
            (Some(StorageError::Replaced), _) => self.reopen(slot),
            (Some(StorageError::Damaged { .. }), _) => self.repair_closed(slot, &envelope.note),
            _ => {}
        }
    }

    /// A replica that damage keeps closed has no vote anyway, so it need not wait for its turn.
    fn repair_closed(self: &Rc<Self>, slot: Rc<Slot>, note: &Note) {
        let replicas = (slot.replica.borrow().as_ref()).map(|(_, it)| it.replicas.len());
        if replicas.is_some_and(|count| note.shows_sound_copy(count)) && slot.recopy.begin() {
            let name = slot.spec.borrow().name.clone();
            tracing::warn!(partition = %name, "copying this damaged replica again");
            self.reopen(slot);
        }
    }

    /// False while the disk is behind with the frames that have arrived already.
    pub fn has_room_for_frames(&self) -> bool {
        let host = self.host.get();
        self.shared.store.queued_bytes() <= MAX_QUEUED_BYTES
            && host.is_none_or(|host| host.backlogs.has_room_to_receive())
    }

    async fn open_slot(&self, spec: PartitionSpec, replica: Option<(Rc<Replication>, Assignment)>) {
        let slot = self
            .slots
            .borrow_mut()
            .entry(spec.key)
            .or_insert_with(|| {
                Rc::new(Slot {
                    spec: RefCell::new(spec.clone()),
                    current: RefCell::new(Err(StorageError::Closed)),
                    replica: RefCell::default(),
                    recopy: Recopy::default(),
                    changing: AsyncMutex::default(),
                    reopen_at: Cell::default(),
                })
            })
            .clone();
        slot.spec.replace(spec);
        slot.replica.replace(replica);
        let turn = slot.changing.lock().await;
        if matches!(slot.failure(), Some(StorageError::Closed)) {
            self.recover(&slot).await;
        }
        drop(turn);
        if let Some(partition) = slot.partition() {
            let config = slot.spec.borrow().config.clone();
            let replica = slot.replica.borrow().clone();
            if let Some((replica, (_, assignment))) = partition.replica().zip(replica) {
                replica.group().assign(assignment);
            }
            // A partition that cannot take a change of rule now takes it before its next batch.
            partition.configure(config).await.ok();
        }
    }

    /// The caller has the slot's turn.
    async fn recover(&self, slot: &Rc<Slot>) {
        drop(self.pending_removals.retrying.lock().await);
        let key = slot.spec.borrow().key;
        let known = self.slots.borrow().get(&key).cloned();
        if self.is_closed.get() || !known.is_some_and(|known| Rc::ptr_eq(&known, slot)) {
            return;
        }
        let failure = slot.failure().unwrap_or(StorageError::Closed);
        let has_failed = matches!(failure, StorageError::Io { .. });
        slot.note_divergence();
        slot.close(failure).await;
        let spec = slot.spec.borrow().clone();
        let opened = self.open_partition(slot, &spec).await;
        if let (Ok(partition), true) = (&opened, has_failed) {
            partition.core().note_failure();
        }
        if let (Ok(_), Some((_, assignment))) = (&opened, &mut *slot.replica.borrow_mut()) {
            assignment.may_found = false;
        }
        match &opened {
            Err(error) if error.is_damage() => tracing::error!(
                partition = %spec.name,
                "{error}; the partition is offline, and `whittle inspect` can say more"
            ),
            Err(error) => tracing::error!(partition = %spec.name, "{error}; trying again"),
            Ok(_) => {}
        }
        self.shared.storage_errors.add(u64::from(opened.is_err()));
        slot.reopen_at
            .set(self.shared.scheduler().uptime() + REOPEN);
        slot.current.replace(opened).ok();
    }

    async fn open_partition(
        &self,
        slot: &Slot,
        spec: &PartitionSpec,
    ) -> Result<Rc<Partition>, StorageError> {
        let mut replica = slot.replica.borrow().clone();
        if let Some((_, assignment)) = &mut replica {
            slot.recopy.prepare(&self.shared.store, spec.key).await?;
            assignment.may_found &= !slot.recopy.is_under_way();
        }
        Partition::open(self.shared.clone(), spec, replica).await
    }

    pub fn get(&self, key: PartitionKey) -> Result<Rc<Partition>, Unavailable> {
        let slots = self.slots.borrow();
        let slot = slots.get(&key).ok_or(Unavailable::Unknown)?;
        let current = slot.current.borrow().clone();
        current.map_err(|error| Unavailable::after(&error, &slot.spec.borrow().name))
    }

    pub fn keys(&self) -> Vec<PartitionKey> {
        self.slots.borrow().keys().copied().collect()
    }

    /// Closes the partition and deletes its files.
    pub async fn remove(&self, key: PartitionKey) {
        let slot = self.slots.borrow_mut().remove(&key);
        if let Some(slot) = slot {
            let _turn = slot.changing.lock().await;
            slot.close(StorageError::Closed).await;
        }
        self.delete_files(key).await;
    }

    /// Saves and closes every partition, so that the next start has nothing to replay.
    pub async fn close(&self) {
        self.is_closed.set(true);
        let slots: Vec<_> = self.slots.borrow().values().cloned().collect();
        let close = async |slot: Rc<Slot>| {
            let _turn = slot.changing.lock().await;
            if let Some(partition) = slot.partition()
                && let Err(error) = partition.save().await
            {
                partition.core().complain(error);
            }
            slot.close(StorageError::Closed).await;
        };
        stream::iter(slots)
            .for_each_concurrent(CLOSES_AT_ONCE, close)
            .await;
        if let Err(error) = self.shared.store.remove_journal().await {
            tracing::warn!(%error, "the journal stays, for the next start to replay");
        }
    }

    async fn keep_ticking(partitions: Weak<Self>) {
        let open = || {
            partitions
                .upgrade()
                .filter(|partitions| !partitions.is_closed.get())
        };
        while let Some(sleep) = open().map(|partitions| partitions.shared.scheduler().sleep(TICK)) {
            sleep.await;
            if let Some(partitions) = open() {
                partitions.tick().await;
            }
        }
    }

    async fn tick(self: &Rc<Self>) {
        let (shared, uptime) = (&self.shared, self.shared.scheduler().uptime());
        self.watch_free_space();
        self.retry_deletions();
        if let Some(host) = self.host.get() {
            self.watch_replicas(host, uptime).await;
        }
        let mut open = Vec::with_capacity(self.slots.borrow().len());
        for slot in self.slots.borrow().values() {
            match slot.failure() {
                None => open.extend(slot.partition()),
                Some(StorageError::Io { .. } | StorageError::Replaced)
                    if uptime >= slot.reopen_at.get() =>
                {
                    self.reopen(slot.clone());
                }
                Some(_) => {}
            }
        }
        let producers = open
            .iter()
            .map(|p| p.reader().state().producers.by_id.len());
        shared.producers.set(producers.sum());
        let open = Vec::from_iter(open.iter().map(|it| it.cleaner().clone()));
        self.jobs.trim_key_memory(shared, &open);
        shared.key_memory.lend_to(&shared.store);
        shared.store.trim_memory();
        let mut pacer = Pacer::new(shared.scheduler());
        for some in open.chunks(32) {
            for cleaner in some {
                self.jobs.look_at(cleaner, uptime);
            }
            pacer.pace().await;
        }
    }

    async fn watch_replicas(&self, host: &Replication, uptime: Duration) {
        let slots: Vec<_> = self.slots.borrow().values().cloned().collect();
        let (mut pacer, mut batch_bytes) = (Pacer::new(self.shared.scheduler()), 0);
        for some in slots.chunks(128) {
            for slot in some {
                let Some(partition) = slot.partition().filter(|it| it.core().check_open().is_ok())
                else {
                    continue;
                };
                if !partition.core().is_internal {
                    batch_bytes = batch_bytes.max(partition.core().config().max_message_bytes);
                }
                if let Some(replica) = partition.replica() {
                    let fitness = replica.judge_fitness(uptime);
                    slot.repair((&partition, replica.group()), fitness, uptime);
                }
            }
            pacer.pace().await;
        }
        let watch = &self.disk_watch;
        host.set_disk_fitness(watch.tick(&self.shared, batch_bytes as u64, uptime));
    }

    fn reopen(self: &Rc<Self>, slot: Rc<Slot>) {
        if slot.reopen_at.replace(Duration::MAX) == Duration::MAX {
            return;
        }
        let partitions = self.clone();
        self.shared.scheduler().spawn(Box::pin(async move {
            let _turn = slot.changing.lock().await;
            partitions.recover(&slot).await;
        }));
    }

    fn watch_free_space(&self) {
        let (shared, store) = (&self.shared, &self.shared.store);
        store.measure_free_space();
        let (is_full, free_bytes) = (shared.is_disk_full(), store.free_bytes());
        match (self.was_disk_full.replace(is_full), is_full) {
            (false, true) => tracing::error!(
                free_bytes,
                "the disk is nearly full: produces are refused until records or topics are deleted"
            ),
            (true, false) => tracing::info!(free_bytes, "the disk has room again"),
            _ => {}
        }
    }
}
