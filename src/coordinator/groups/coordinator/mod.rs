//! Joins a [`Table`] to its partition of `__consumer_offsets`.

mod modern;
mod rewrite;
mod shares;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::{or, pending};

pub use self::modern::Beat;
use super::classic::Description;
use super::member::{Identity, Join, Joined, Sync, Synced, Waiter};
use super::membership::Membership;
use super::offsets::{Commit, Offsets};
use super::table::{CommitRequest, Table, Topics};
use crate::cluster::{Cluster, Metadata};
use crate::coordinator::{Coordinator, LeaderTerm, Now, Quota};
use crate::model::{ErrorCode, FormatLevel, Offset, PartitionKey, Producer, TopicId};
use crate::record::{BatchHeader, Record, control_outcome};
use crate::runtime::{AsyncMutex, Pacer};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
const RECORDS_PER_BATCH: usize = 1000;

/// Is dropped once the table has a request, and so counts it against the quota.
pub type Taken = oneshot::Sender<()>;

pub struct GroupCoordinator {
    term: Rc<LeaderTerm>,
    cluster: Rc<Cluster>,
    table: RefCell<Table>,
    /// The first offset of the log that the table has not seen.
    position: Cell<Offset>,
    reading: AsyncMutex,
    /// Held while an assignor works.
    assigning: AsyncMutex,
    /// Taken to write offsets or their tombstones. Only the change of format holds it for long.
    writing_offsets: AsyncMutex,
}

pub struct Listing {
    pub id: String,
    pub group_type: &'static str,
    pub protocol_type: String,
    pub state: &'static str,
}

/// A partition's offset as a consumer may have it.
pub enum Position {
    None,
    Committed(Commit),
    /// An open transaction may yet move it, and the consumer asked to wait for that.
    Unstable,
}

impl Topics for Metadata {
    fn version(&self) -> i64 {
        self.version.0
    }

    fn name(&self, topic: TopicId) -> Option<&str> {
        Some(&self.topic_by_id(topic).ok()?.name)
    }

    fn find(&self, name: &str) -> Option<(TopicId, i32)> {
        let topic = self.topic(name).ok()?;
        Some((topic.id, topic.indexes().end))
    }
}

impl Coordinator for GroupCoordinator {
    type Error = ErrorCode;

    const TOPIC: &str = crate::model::OFFSETS_TOPIC;
    const SUBJECT: &str = "groups";

    async fn load(
        term: Rc<LeaderTerm>,
        cluster: Rc<Cluster>,
        quota: Rc<Quota>,
    ) -> Result<Self, ErrorCode> {
        let table = Table::new(quota, cluster.limits().offset_retention);
        let this = Self {
            term,
            cluster,
            table: RefCell::new(table),
            position: Cell::default(),
            reading: AsyncMutex::default(),
            assigning: AsyncMutex::default(),
            writing_offsets: AsyncMutex::default(),
        };
        this.read_log(true).await?;
        this.change(|table, now| table.finish_loading(now.uptime));
        Ok(this)
    }

    async fn run(self: Rc<Self>) -> Result<(), ErrorCode> {
        let upgrade = async {
            self.leave_first_format().await?;
            pending().await
        };
        or(or(self.follow_log(), self.keep_time()), upgrade).await
    }
}

impl GroupCoordinator {
    pub async fn join(&self, id: &str, join: Join, taken: Taken) -> Result<Joined, ErrorCode> {
        // A small request can have a large group stored whole.
        self.term.has_room().await;
        if self.table.borrow().has_modern_consumers(id) {
            return self.join_consumer_group(id, join, taken).await;
        }
        self.wait(taken, |table, waiter, now| {
            table.join(id, join, waiter, now)
        })
        .await
    }

    pub async fn sync(&self, id: &str, sync: Sync, taken: Taken) -> Result<Synced, ErrorCode> {
        self.term.has_room().await;
        self.wait(taken, |table, waiter, now| {
            table.sync(id, sync, waiter, &*self.cluster.metadata(), now)
        })
        .await
    }

    pub fn heartbeat(&self, id: &str, who: &Identity, generation: i32) -> Result<(), ErrorCode> {
        self.change(|table, now| table.heartbeat(id, who, generation, now))
    }

    pub async fn leave(&self, id: &str, leavers: &[Identity]) -> Vec<Result<(), ErrorCode>> {
        let topics = self.cluster.metadata();
        let results = self.change(|table, now| table.leave(id, leavers, &*topics, now));
        self.term.settled().await;
        results
    }

    pub async fn commit(
        &self,
        id: &str,
        request: CommitRequest,
        transaction: Option<Producer>,
    ) -> Result<(), ErrorCode> {
        let commit = |table: &mut Table, now| table.commit(id, request, transaction.is_some(), now);
        let (records, _room) = self.change_offsets(commit).await?;
        let written = self.term.append(&records, transaction);
        drop(records);
        Ok(written.await?)
    }

    /// The positions of the partitions that are `wanted`, or of all that have one.
    pub async fn positions(
        &self,
        id: &str,
        wanted: Option<Vec<PartitionKey>>,
        require_stable: bool,
    ) -> Result<Vec<(PartitionKey, Position)>, ErrorCode> {
        self.catch_up().await?;
        let table = self.table.borrow();
        let Some((_, offsets)) = table.get(id) else {
            let none = wanted.into_iter().flatten();
            return Ok(none.map(|key| (key, Position::None)).collect());
        };
        let position = |key| match offsets.get(key) {
            _ if require_stable && offsets.is_pending(key) => (key, Position::Unstable),
            Some(commit) => (key, Position::Committed(commit.clone())),
            None => (key, Position::None),
        };
        let keys = wanted.unwrap_or_else(|| offsets.committed().map(|(key, _)| key).collect());
        Ok(keys.into_iter().map(position).collect())
    }

    pub async fn delete(&self, id: &str) -> Result<(), ErrorCode> {
        self.catch_up().await?;
        self.change_offsets(|table, _| table.delete(id)).await?;
        self.term.settled().await;
        Ok(())
    }

    pub async fn delete_offsets(
        &self,
        id: &str,
        partitions: &[PartitionKey],
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        self.catch_up().await?;
        let topics = self.cluster.metadata();
        let results = self
            .change_offsets(|table, _| table.delete_offsets(id, partitions, &*topics))
            .await;
        self.term.settled().await;
        results
    }

    pub fn describe(&self, id: &str) -> Result<Description, ErrorCode> {
        match self.table.borrow().get(id) {
            Some((Membership::Classic(group), _)) => Ok(group.describe()),
            _ => Err(ErrorCode::GroupIdNotFound),
        }
    }

    pub fn list(&self) -> Vec<Listing> {
        let table = self.table.borrow();
        let listings = table.iter().map(|(id, group)| Listing {
            id: id.to_owned(),
            group_type: group.types().0,
            protocol_type: group.types().1.to_owned(),
            state: group.state(),
        });
        listings.collect()
    }

    /// Looks at each group, once the table has read what the log holds now.
    pub(super) async fn inspect(
        &self,
        mut look: impl FnMut(&str, &Membership, &Offsets),
    ) -> Result<(), ErrorCode> {
        self.read_log(false).await?;
        let (mut pacer, mut last) = (Pacer::new(self.term.scheduler()), None);
        while let Some(id) = self.id_after(last) {
            if let Some((group, offsets)) = self.table.borrow().get(&id) {
                look(&id, group, offsets);
            }
            last = Some(id);
            pacer.pace().await;
        }
        Ok(())
    }

    fn id_after(&self, last: Option<String>) -> Option<String> {
        self.table.borrow().id_after(last.as_deref())
    }

    /// Changes the table, and starts the writes and sets the alarm that the change calls for.
    fn change<T>(&self, change: impl FnOnce(&mut Table, Now) -> T) -> T {
        let mut table = self.table.borrow_mut();
        if self.is_at_kafka_format() {
            table.use_kafka_format();
        }
        let result = change(&mut table, self.term.now());
        for batch in table.take_writes().chunks(RECORDS_PER_BATCH) {
            // A failure ends the term, and with it every request that depends on the write.
            drop(self.term.append(batch, None));
        }
        if let Some(deadline) = table.deadline() {
            self.term.wake_by(deadline);
        }
        result
    }

    async fn change_offsets<T>(&self, change: impl FnOnce(&mut Table, Now) -> T) -> T {
        let _turn = self.writing_offsets.lock().await;
        self.change(change)
    }

    fn is_at_kafka_format(&self) -> bool {
        self.cluster.metadata().format_level >= FormatLevel::SECOND
    }

    async fn wait<T>(
        &self,
        taken: Taken,
        ask: impl FnOnce(&mut Table, Waiter<T>, Now),
    ) -> Result<T, ErrorCode> {
        let (waiter, reply) = oneshot::channel();
        self.change(|table, now| ask(table, waiter, now));
        drop(taken);
        let reply = reply.await.map_err(|_| ErrorCode::NotCoordinator)??;
        self.term.settled().await;
        Ok(reply)
    }

    /// Brings the offsets up to every write made so far, here or by a transaction's coordinator.
    async fn catch_up(&self) -> Result<(), ErrorCode> {
        self.term.settled().await;
        self.read_log(false).await
    }

    async fn read_log(&self, loading: bool) -> Result<(), ErrorCode> {
        let _turn = self.reading.lock().await;
        let from = self.position.get();
        if !self.term.has_records_from(from) {
            return Ok(());
        }
        let replay = |header: &BatchHeader, record: Record| {
            let mut table = self.table.borrow_mut();
            // The request that reads may be cancelled, and no record may count twice.
            self.position.set(record.offset + 1);
            if header.is_control() {
                if let Some(commit) = control_outcome(&record) {
                    table.replay_outcome(header.producer_id, commit);
                }
                return Ok(());
            }
            let transaction = header.is_transactional().then_some(header.producer_id);
            let loading = loading.then(|| self.term.now().uptime);
            let entry = (record.key.unwrap_or_default(), record.value);
            table.replay(record.offset, entry, transaction, loading)
        };
        self.position.set(self.term.read(from, replay).await?);
        Ok(())
    }

    /// Reads each write while it is still in the cache, and before compaction can pass it.
    async fn follow_log(&self) -> Result<(), ErrorCode> {
        loop {
            self.term.records_from(self.position.get()).await;
            self.read_log(false).await?;
        }
    }

    async fn expire_offsets(&self) -> Result<(), ErrorCode> {
        let commits = self.table.borrow().commits();
        self.catch_up().await?;
        let (mut pacer, mut last) = (Pacer::new(self.term.scheduler()), None);
        while let Some(id) = self.id_after(last) {
            let topics = self.cluster.metadata();
            self.change_offsets(|table, now| table.expire_offsets(&id, commits, &*topics, now))
                .await;
            last = Some(id);
            self.term.has_room().await;
            pacer.pace().await;
        }
        Ok(())
    }

    async fn keep_time(&self) -> Result<(), ErrorCode> {
        let mut next_expiry = self.term.now().uptime + EXPIRY_INTERVAL;
        loop {
            self.term.wake_by(next_expiry);
            self.term.alarm().await;
            self.change(|table, now| table.expire_members(&*self.cluster.metadata(), now));
            // More groups may be due, and then the alarm does not wait.
            self.term.scheduler().pause().await;
            if self.term.now().uptime >= next_expiry {
                self.expire_offsets().await?;
                next_expiry = self.term.now().uptime + EXPIRY_INTERVAL;
            }
        }
    }
}
