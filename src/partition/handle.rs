//! One open partition: its parts, and how it opens, fails and closes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::checkpoint::{self, Checkpoints};
use super::cleaner::Schedule;
use super::health::{CONVALESCENCE, Vitals};
use super::producers::ProducerSummary;
use super::sequencer::Sequencer;
use super::shared::Shared;
use super::snapshot::SnapshotTransfer;
use super::state::{State, Watermarks};
use crate::key_index::KeyIndex;
use crate::model::{
    ApiError, ErrorCode, LeaderEpoch, LogConfig, LogIndex, NodeId, Offset, PartitionKey,
    PartitionName,
};
use crate::record::BatchError;
use crate::replication::{Assignment, Candidacy, Envelope, Group, Note, Replication};
use crate::runtime::{AsyncMutex, Signal};
use crate::storage::{Log, StorageError};

/// The same fault is logged this often at most.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct PartitionSpec {
    pub key: PartitionKey,
    pub name: PartitionName,
    pub config: Arc<LogConfig>,
    /// Whether it holds the broker's own state.
    pub internal: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PartitionStatus {
    pub marks: Watermarks,
    pub live_records: u64,
    /// Between the log's start and its end, swept or not.
    pub ended_records: u64,
    pub size_bytes: u64,
    /// An estimate of what a sweep would free.
    pub backlog_bytes: u64,
}

/// Lives on one shard. After a failed write it is closed, and a new one is recovered from the disk.
pub struct Partition {
    pub(super) name: PartitionName,
    pub(super) internal: bool,
    pub(super) config: RefCell<Arc<LogConfig>>,
    pub(super) shared: Rc<Shared>,
    pub(super) log: Rc<Log>,
    /// `None` on a single node, where an entry is committed once it is durable.
    pub(super) group: Option<Rc<Group>>,
    pub(super) snapshot: SnapshotTransfer,
    pub(super) vitals: Vitals,
    pub(super) state: RefCell<State>,
    pub(super) keys: KeyIndex,
    pub(super) sequencer: RefCell<Sequencer>,
    pub(super) checkpoints: Checkpoints,
    pub(super) schedule: Schedule,
    /// Held while entries are folded. Whoever else takes it sees the state between two entries.
    pub(super) folding: AsyncMutex,
    /// The last entry that may be acknowledged.
    pub(super) done: Cell<LogIndex>,
    pub(super) changed: Signal,
    /// Set once a read has met damage. The rest of the partition is still served.
    pub(super) is_damaged: Cell<bool>,
    tasks: Cell<usize>,
    /// An uptime.
    last_complaint: Cell<Option<Duration>>,
}

impl Partition {
    /// Recovers it: loads the checkpoint, and applies the entries after that.
    pub(super) async fn open(
        shared: Rc<Shared>,
        spec: &PartitionSpec,
        replica: Option<(Rc<Replication>, Assignment)>,
    ) -> Result<Rc<Self>, StorageError> {
        let dir = shared.store.root.join(directory_name(spec.key));
        let (log, saved) = Log::open(shared.store.clone(), dir).await?;
        log.set_segment_bytes(spec.config.segment_bytes);
        let (mut state, runs) = checkpoint::restore(&log, saved.as_deref())?;
        (state.lifetimes.keys).set_chunk_len(shared.key_memory.chunk_len());
        let runs = runs.or((!state.lifetimes.is_indexed()).then(Vec::new));
        let keys = KeyIndex::open(&log, shared.key_memory.clone(), runs.as_deref()).await?;
        let mut group = None;
        if let Some((host, assignment)) = replica {
            let (place, applied) = (
                (spec.key, assignment),
                (state.applied.index, state.members.clone()),
            );
            group = Some(Group::open(host, log.clone(), place, applied, spec.internal).await?);
        }
        let partition = Rc::new(Self {
            name: spec.name.clone(),
            internal: spec.internal,
            config: RefCell::new(spec.config.clone()),
            checkpoints: Checkpoints::new(saved.map(|bytes| bytes.len())),
            done: Cell::new(state.applied.index),
            state: RefCell::new(state),
            shared,
            log,
            group,
            snapshot: SnapshotTransfer::default(),
            vitals: Vitals::default(),
            keys,
            sequencer: RefCell::default(),
            schedule: Schedule::default(),
            folding: AsyncMutex::default(),
            changed: Signal::default(),
            is_damaged: Cell::new(false),
            tasks: Cell::new(0),
            last_complaint: Cell::new(None),
        });
        if let Err(error) = partition.apply_committed().await {
            partition.close().await;
            return Err(error);
        }
        if let Some(group) = &partition.group {
            partition.judge_fitness(group, partition.shared.scheduler().uptime());
        }
        // These were counted when they first ended.
        partition.state.borrow_mut().lifetimes.take_counts();
        partition.spawn(partition.clone().keep_applying());
        Ok(partition)
    }

    /// Runs a task that [`Self::close`] waits for.
    pub(super) fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        let busy = self.busy();
        self.shared.scheduler().spawn(Box::pin(async move {
            task.await;
            drop(busy);
        }));
    }

    /// Keeps [`Self::close`] waiting while the partition's files are being changed.
    pub(super) fn busy(self: &Rc<Self>) -> impl Drop + use<> {
        struct Busy(Rc<Partition>);
        impl Drop for Busy {
            fn drop(&mut self) {
                self.0.tasks.update(|tasks| tasks - 1);
                self.0.changed.notify();
            }
        }
        self.tasks.update(|tasks| tasks + 1);
        Busy(self.clone())
    }

    /// Refuses all that is pending or to come. When it returns, nothing touches the files any more.
    pub(super) async fn close(&self) {
        self.log.close().await;
        if let Some(group) = &self.group {
            group.close().await;
        }
        self.changed.notify();
        let is_idle = || (self.tasks.get() == 0).then_some(());
        self.changed.until(is_idle).await;
    }

    /// For long work, which gives up once the partition has failed or closed.
    pub(super) fn check_open(&self) -> Result<(), StorageError> {
        self.log.failure().map_or(Ok(()), Err)
    }

    pub(super) fn config(&self) -> Arc<LogConfig> {
        self.config.borrow().clone()
    }

    pub fn marks(&self) -> Watermarks {
        self.state.borrow().marks()
    }

    /// Notified when the watermarks or the leader change, and when the partition closes.
    pub fn changed(&self) -> &Signal {
        &self.changed
    }

    /// Fails once the partition has failed or closed. Its successor, if any, must then be looked up.
    pub fn check_alive(&self) -> Result<(), ApiError> {
        self.check_open()
            .map_err(|error| refusal(&self.name, &error))
    }

    /// The epoch in which this node leads the partition, if it may serve reads.
    pub fn leader_epoch(&self) -> Result<LeaderEpoch, ApiError> {
        self.epoch_by(Group::reading_epoch)
    }

    pub(super) fn epoch_by(
        &self,
        ask: fn(&Group, LogIndex) -> Option<LeaderEpoch>,
    ) -> Result<LeaderEpoch, ApiError> {
        self.check_alive()?;
        let Some(group) = &self.group else {
            return Ok(LeaderEpoch(0));
        };
        ask(group, self.done.get()).ok_or_else(not_leader)
    }

    pub(super) fn receive(self: &Rc<Self>, from: NodeId, Envelope { note, frames, .. }: Envelope) {
        let Some(group) = self.group.clone().filter(|_| self.check_open().is_ok()) else {
            return;
        };
        // The last of the reserve is for the checkpoints that free space.
        let is_full =
            !self.internal && self.shared.store.free_bytes() < self.shared.min_free_bytes / 4;
        match note {
            Note::Raft(_) if is_full && !frames.is_empty() => {}
            Note::Raft(note) => group.receive(from, note, &frames),
            Note::CatchUp(note) => self.hear_catch_up(group, from, note, frames),
        }
    }

    /// `None` on a single node.
    pub fn candidacy(&self) -> Option<Candidacy> {
        Some(self.group.as_ref()?.candidacy())
    }

    /// Leads without a majority, in a term far above this one. Says whether it has begun to.
    pub fn seize_lead(&self, term: u64) -> bool {
        self.group.as_ref().is_some_and(|group| group.seize(term))
    }

    /// How many records a consumer at this offset has yet to be given.
    pub fn survivors_from(&self, offset: Offset) -> u64 {
        let state = self.state.borrow();
        let unread = offset..state.marks().high_watermark;
        state.lifetimes.count_deliverable(unread)
    }

    pub fn producers(&self) -> Vec<ProducerSummary> {
        let state = self.state.borrow();
        let producers = state.producers.by_id.iter();
        let mut all: Vec<_> = producers
            .map(|(&id, producer)| producer.summary(id, state.transactions.start_of(id)))
            .collect();
        all.sort_by_key(|summary| summary.producer);
        all
    }

    pub fn status(&self) -> PartitionStatus {
        let state = self.state.borrow();
        let marks = state.marks();
        let all = marks.log_start..marks.log_end;
        let not_ended = state.lifetimes.liveness().count_live(all.clone());
        let segments = self.segment_loads();
        PartitionStatus {
            marks,
            live_records: state.lifetimes.count_deliverable(all),
            ended_records: (marks.log_end - marks.log_start) as u64 - not_ended,
            size_bytes: segments.iter().map(|load| load.summary.size_bytes).sum(),
            backlog_bytes: segments.iter().map(|load| load.dead_bytes()).sum(),
        }
    }

    /// Logs and counts a fault of the disk, and gives what to tell the client.
    pub(super) fn complain(&self, error: StorageError) -> ApiError {
        if error.is_fault() {
            self.shared.storage_errors.add(1);
            // A key index is made again from the log.
            let is_in_log = error.is_damage() && !self.is_key_index_damage(&error);
            let is_news = is_in_log && !self.is_damaged.replace(true);
            let now = self.shared.scheduler().uptime();
            if !error.is_damage() {
                self.vitals.note_failure(now + CONVALESCENCE);
            }
            let is_recent = |last| now < last + COMPLAINT_INTERVAL;
            if is_news || !self.last_complaint.get().is_some_and(is_recent) {
                self.last_complaint.set(Some(now));
                tracing::error!(partition = %self.name, "{error}");
            }
        }
        refusal(&self.name, &error)
    }

    fn is_key_index_damage(&self, error: &StorageError) -> bool {
        let known = self.keys.damage();
        known.is_some_and(|known| known.to_string() == error.to_string())
    }

    /// A frame that matches its CRC, and yet does not hold what was checked on arrival.
    pub(super) fn unreadable(&self, _: BatchError) -> StorageError {
        StorageError::damaged(
            self.log.dir(),
            0,
            "an entry has a sound CRC but cannot be read",
        )
    }
}

pub(super) fn not_leader() -> ApiError {
    ApiError::new(
        ErrorCode::NotLeaderOrFollower,
        "this broker does not lead the partition",
    )
}

pub(super) fn refusal(name: &PartitionName, error: &StorageError) -> ApiError {
    match error {
        StorageError::Closed | StorageError::Replaced => {
            ApiError::new(ErrorCode::NotLeaderOrFollower, format!("{name} is closed"))
        }
        _ => ApiError::new(
            ErrorCode::KafkaStorageError,
            format!("{name} has a storage error; the broker's log names the file"),
        ),
    }
}

/// Holds no text of a user's, so that a topic's name can never shape a path.
pub fn directory_name(key: PartitionKey) -> String {
    format!("{}-{}", key.topic, key.index)
}

pub fn parse_directory_name(name: &str) -> Option<PartitionKey> {
    let (topic, index) = name.split_once('-')?;
    Some(PartitionKey {
        topic: crate::model::TopicId(topic.parse().ok()?),
        index: index.parse().ok()?,
    })
}
