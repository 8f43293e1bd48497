//! One open partition: it wires the parts, and is all that the layers above see of them.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;

use super::applier::Applier;
use super::checkpointer::{self, Checkpointer};
use super::cleaner::Cleaner;
use super::commit::{Commit, Replicated, SingleNode};
use super::core::Core;
use super::keys::Keys;
use super::reader::Reader;
use super::replica::Replica;
use super::sequencer::Sequencer;
use super::settler::Settler;
use super::shared::Shared;
use super::state::StateCell;
use super::{
    DryRun, FetchQuery, Fetched, Forgotten, KeyQuery, KeyRecords, Placing, Prepared, Produced,
    ProducerSummary, ReadError, Resources, TimeQuery, Unavailable, Watermarks, WriteError,
};
use crate::key_index::KeyIndex;
use crate::model::{
    LeaderEpoch, LogConfig, LogIndex, Offset, PartitionKey, PartitionName, Producer,
};
use crate::record::{BatchHeader, Record};
use crate::replication::{Assignment, Candidacy, Group, Replication};
use crate::runtime::Signal;
use crate::storage::{Log, StorageError};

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
///
/// Each part keeps its state to itself, and calls only the parts above it in this table.
///
/// | part | job | what runs at once |
/// | --- | --- | --- |
/// | [`Core`] | The log, the config, the [`Commit`] seam, faults | |
/// | [`Reader`] | Reads the log through the ended set | Any number, beside everything |
/// | [`Settler`] | Runs markers and rules, and keeps the key index | One, with the turn to fold |
/// | [`Sequencer`] | Checks writes and gives them their places | One batch is judged at a time, with the turn to fold. Any number wait for their answers |
/// | [`Keys`] | Reads and forgets one key | Any number. Each looks its offsets up with the turn to fold |
/// | [`Checkpointer`] | Saves the fold, the key index and the segments as one | One. It folds nothing, and holds that turn only to take its copy |
/// | [`Applier`] | Feeds committed entries to the fold | One task, with the turn to fold |
/// | [`Cleaner`] | Retention, expiry, compaction, sweeps, merges | One job of each kind |
/// | [`Replica`] | Raft's messages, fitness and snapshots | One catch-up, and one pull for each follower. They hold sweeps back |
///
/// Only the settler, the checkpointer and the applier can change the fold's state.
/// [`Turns`](super::turns::Turns) has the order in which turns are taken.
pub struct Partition {
    core: Rc<Core>,
    reader: Reader,
    keys: Rc<KeyIndex>,
    sequencer: Rc<Sequencer>,
    by_key: Keys,
    checkpointer: Rc<Checkpointer>,
    cleaner: Rc<Cleaner>,
    replica: Option<Replica>,
}

impl Partition {
    /// Opens a partition that belongs to no shard, as a single node would, and without a cleaner's tick.
    pub async fn open_alone(
        resources: Resources,
        spec: &PartitionSpec,
    ) -> Result<Rc<Self>, StorageError> {
        Self::open(Shared::new(resources), spec, None).await
    }

    /// Recovers it: loads the checkpoint, and applies the entries after that.
    pub(super) async fn open(
        shared: Rc<Shared>,
        spec: &PartitionSpec,
        replica: Option<(Rc<Replication>, Assignment)>,
    ) -> Result<Rc<Self>, StorageError> {
        let dir = shared.store.root.join(directory_name(spec.key));
        let (log, saved) = Log::open(shared.store.clone(), dir).await?;
        let (mut state, runs) = checkpointer::restore(&log, saved.as_deref())?;
        (state.lifetimes.keys).set_chunk_len(shared.key_memory.chunk_len());
        // After a catch-up, the segments that were kept have not heard of the leader's erasures.
        let missed_erasure = state.lifetimes.erasure.filter(|_| runs.is_none());
        let runs = runs.or((!state.lifetimes.is_indexed()).then(Vec::new));
        let keys = Rc::new(KeyIndex::open(&log, shared.key_memory.clone(), runs.as_deref()).await?);
        let (commit, group): (Box<dyn Commit>, _) = match replica {
            None => (Box::new(SingleNode(log.clone())), None),
            Some((host, assignment)) => {
                let (place, log) = ((spec.key, assignment), log.clone());
                let applied = (state.applied.index, state.members.clone());
                let group = Group::open(host, log.clone(), place, applied, spec.internal).await?;
                let replica = Some(group.clone());
                (Box::new(Replicated { group, log }), replica)
            }
        };

        let (core, state) = (Core::new(shared, spec, log, commit), StateCell::new(state));
        let reader = Reader::new(&core, &state);
        let settler = Settler::new(&core, &state, &keys);
        let sequencer = Sequencer::new(&core, &reader, &keys, &settler);
        let saved_size = saved.map(|bytes| bytes.len());
        let checkpointer = Checkpointer::new(&core, &state, &keys, &settler, saved_size);
        let applier = Applier::new(&core, &state, &settler, &checkpointer);
        if let Some(erasure) = missed_erasure {
            applier.begin_erasure(erasure.below);
        }
        let partition = Rc::new(Self {
            by_key: Keys {
                core: core.clone(),
                reader: reader.clone(),
                sequencer: sequencer.clone(),
                settler: settler.clone(),
            },
            cleaner: Cleaner::new(&core, &reader, &keys, &sequencer, &settler, &checkpointer),
            replica: group.map(|group| Replica::new(&core, group, &reader, &keys, &checkpointer)),
            core,
            reader,
            keys,
            sequencer,
            checkpointer,
        });
        if let Err(error) = applier.replay().await {
            partition.close().await;
            return Err(error);
        }
        if let Some(replica) = &partition.replica {
            replica.judge_fitness(partition.core.uptime());
        }
        partition.core.spawn(applier.keep_applying());
        Ok(partition)
    }

    /// Refuses all that is pending or to come. When it returns, nothing touches the files any more.
    pub(super) async fn close(&self) {
        self.core.log.close().await;
        if let Some(replica) = &self.replica {
            replica.group().close().await;
        }
        self.core.changed.notify();
        self.core.idle().await;
    }

    /// Takes a new config. A change of rule is in the log when this returns, and has settled unless a transaction is open.
    pub(super) async fn configure(&self, config: Arc<LogConfig>) -> Result<(), WriteError> {
        let lag_ms = config.min_compaction_lag_ms;
        let has_longer_lag = self.core.replace_config(config).min_compaction_lag_ms < lag_ms;
        if has_longer_lag || self.sequencer.has_stale_rules() {
            self.cleaner.mature().await?;
            self.sequencer.update_rules().await?;
        }
        Ok(())
    }

    pub(super) fn core(&self) -> &Rc<Core> {
        &self.core
    }

    pub(super) fn reader(&self) -> &Reader {
        &self.reader
    }

    pub(super) fn keys(&self) -> &KeyIndex {
        &self.keys
    }

    pub(super) fn sequencer(&self) -> &Sequencer {
        &self.sequencer
    }

    pub(super) fn cleaner(&self) -> &Rc<Cleaner> {
        &self.cleaner
    }

    /// `None` on a single node.
    pub(super) fn replica(&self) -> Option<&Replica> {
        self.replica.as_ref()
    }

    /// Writes a checkpoint, unless the last one has everything.
    pub async fn save(&self) -> Result<(), StorageError> {
        match self.checkpointer.due_ms() {
            Some(_) => self.checkpointer.checkpoint().await,
            None => Ok(()),
        }
    }

    /// Rewrites all of the log as one segment.
    #[cfg(any(test, feature = "internals"))]
    pub async fn sweep_all(&self) -> Result<(), StorageError> {
        self.core.log.seal().await;
        self.cleaner.sweep(self.reader.segment_loads()).await
    }

    /// Notified when the watermarks or the leader change, and when the partition closes.
    pub fn changed(&self) -> &Signal {
        &self.core.changed
    }

    /// Fails once the partition has failed or closed. Its successor, if any, must then be looked up.
    pub fn check_alive(&self) -> Result<(), Unavailable> {
        self.core.check_alive()
    }

    /// The epoch in which this node leads the partition, if it may serve reads.
    pub fn leader_epoch(&self) -> Result<LeaderEpoch, Unavailable> {
        self.reader.leader_epoch()
    }

    /// `None` on a single node.
    pub fn candidacy(&self) -> Option<Candidacy> {
        Some(self.replica()?.group().candidacy())
    }

    /// Leads without a majority, in a term far above this one. Says whether it has begun to.
    pub fn seize_lead(&self, term: u64) -> bool {
        self.replica().is_some_and(|it| it.group().seize(term))
    }
}

/// Writes. Each is sequenced when it is called, and goes on if its future is dropped.
impl Partition {
    pub fn produce(
        &self,
        prepared: Prepared,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Produced, WriteError>> + use<> {
        self.sequencer.produce(prepared, timeout)
    }

    pub fn append(
        &self,
        records: &[(Bytes, Option<Bytes>)],
        transaction: Option<Producer>,
    ) -> impl Future<Output = Result<Offset, WriteError>> + use<> {
        self.sequencer.append(records, transaction)
    }

    pub fn begin_transaction(
        &self,
        producer: Producer,
        coordinator_epoch: i32,
    ) -> impl Future<Output = Result<(), WriteError>> + use<> {
        (self.sequencer).begin_transaction(producer, coordinator_epoch)
    }

    pub fn end_transaction(
        &self,
        producer: Producer,
        commit: bool,
        coordinator_epoch: i32,
    ) -> impl Future<Output = Result<(), WriteError>> + use<> {
        (self.sequencer).end_transaction(producer, commit, coordinator_epoch)
    }

    pub fn delete_records(
        &self,
        before: Option<Offset>,
    ) -> impl Future<Output = Result<Offset, WriteError>> + use<> {
        self.sequencer.delete_records(before)
    }

    /// It is sequenced once the writes before it are applied.
    pub async fn place(&self, placing: Placing) -> Result<Offset, WriteError> {
        self.sequencer.place(placing).await
    }

    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        self.sequencer.drained()
    }
}

/// One key, and questions that take a walk through the log.
impl Partition {
    pub async fn read_key(self: &Rc<Self>, query: KeyQuery) -> Result<KeyRecords, WriteError> {
        let this = self.clone();
        self.run_to_end(async move { this.by_key.read(&query).await })
            .await
    }

    /// `timeout` is how long it waits for an open transaction.
    pub async fn forget_key(
        self: &Rc<Self>,
        key: Vec<u8>,
        timeout: Duration,
    ) -> Result<Forgotten, WriteError> {
        let this = self.clone();
        self.run_to_end(async move { this.by_key.forget(&key, timeout).await })
            .await
    }

    pub async fn erase(&self, below: Offset) -> Result<LogIndex, WriteError> {
        self.by_key.erase(below).await
    }

    /// Of any replica.
    pub fn has_erased_through(&self, index: LogIndex) -> Result<bool, Unavailable> {
        self.check_alive()?;
        Ok(self.reader.has_erased_through(index))
    }

    pub async fn dry_run(&self, config: &LogConfig) -> Result<DryRun, Unavailable> {
        self.cleaner.dry_run(config).await
    }

    /// What became of the record at this offset, in words.
    pub async fn explain(&self, offset: Offset) -> Result<String, Unavailable> {
        self.reader.explain(offset).await
    }

    /// A lookup may be moving the key table to disk, so no client may cancel it.
    async fn run_to_end<T: 'static>(
        &self,
        work: impl Future<Output = Result<T, WriteError>> + 'static,
    ) -> Result<T, WriteError> {
        let (sender, outcome) = oneshot::channel();
        self.core
            .spawn(async move { drop(sender.send(work.await)) });
        outcome
            .await
            .map_err(|_| Unavailable::Closed(self.core.name.clone()))?
    }
}

/// Reads.
impl Partition {
    pub fn marks(&self) -> Watermarks {
        self.reader.marks()
    }

    pub async fn fetch(&self, query: FetchQuery) -> Result<Fetched, ReadError> {
        self.reader.fetch(query).await
    }

    pub async fn scan(
        &self,
        from: Offset,
        visit: impl FnMut(&BatchHeader, Record),
    ) -> Result<Offset, Unavailable> {
        self.reader.scan(from, visit).await
    }

    pub async fn offset_at_time(
        &self,
        query: TimeQuery,
        committed_only: bool,
    ) -> Result<Option<(Offset, i64)>, Unavailable> {
        self.reader.offset_at_time(query, committed_only).await
    }

    pub fn epoch_at(&self, offset: Offset) -> LeaderEpoch {
        self.reader.epoch_at(offset)
    }

    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        self.reader.end_of_epoch(epoch)
    }

    /// How many records a consumer at this offset has yet to be given.
    pub fn survivors_from(&self, offset: Offset) -> u64 {
        let state = self.reader.state();
        let unread = offset..state.marks().high_watermark;
        state.lifetimes.count_deliverable(unread)
    }

    /// The first stretch of these offsets in which no record has ended.
    pub fn first_live_run(&self, offsets: Range<Offset>) -> Option<Range<Offset>> {
        (self.reader.state().lifetimes.liveness()).first_live_run(offsets)
    }

    pub fn is_in_transaction(&self, producer: Producer) -> Result<bool, Unavailable> {
        self.sequencer.writing_epoch()?;
        let state = self.reader.state();
        Ok((state.producers.by_id.get(&producer.id))
            .is_some_and(|it| it.is_in_transaction(producer.epoch)))
    }

    pub fn knows_producer(&self, id: i64) -> Result<bool, Unavailable> {
        self.leader_epoch()?;
        Ok(self.reader.state().producers.by_id.contains_key(&id))
    }

    pub fn producers(&self) -> Vec<ProducerSummary> {
        self.reader.state().producer_summaries()
    }

    pub fn status(&self) -> PartitionStatus {
        let state = self.reader.state();
        let marks = state.marks();
        let all = marks.log_start..marks.log_end;
        let not_ended = state.lifetimes.liveness().count_live(all.clone());
        let segments = self.reader.segment_loads();
        PartitionStatus {
            marks,
            live_records: state.lifetimes.count_deliverable(all),
            ended_records: (marks.log_end - marks.log_start) as u64 - not_ended,
            size_bytes: segments.iter().map(|load| load.summary.size_bytes).sum(),
            backlog_bytes: segments.iter().map(|load| load.dead_bytes).sum(),
        }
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
