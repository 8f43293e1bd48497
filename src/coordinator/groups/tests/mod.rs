//! A coordinator's table on virtual time, over a list of records.

mod assignors;
mod consumers;
mod formats;
mod membership;
mod migration;
mod offsets;
mod stored;

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_channel::oneshot::{self, Receiver};

use super::classic::Group;
use super::member::{Identity, Join, Joined, Profile, Protocol, Sync, Synced};
use super::membership::Membership;
use super::offsets::Commit;
use super::table::{CommitRequest, Table, Topics};
use crate::coordinator::{Now, Quota, Write};
use crate::model::{ErrorCode, Offset, PartitionKey, TopicId};

const GROUP: &str = "g";
const SESSION_MS: u64 = 10_000;
const RETENTION_MS: u64 = 3 * 24 * 60 * 60 * 1000;
const REBALANCE_MS: u64 = 60_000;
/// Of each topic.
const PARTITIONS: i32 = 4;
const ORDERS: PartitionKey = first_partition_of(1);
const USERS: PartitionKey = first_partition_of(2);

const fn first_partition_of(topic: u128) -> PartitionKey {
    PartitionKey {
        topic: TopicId(uuid::Uuid::from_u128(topic)),
        index: 0,
    }
}

struct Catalog(i64, Vec<(PartitionKey, &'static str)>);

impl Topics for Catalog {
    fn version(&self) -> i64 {
        self.0
    }

    fn name(&self, topic: TopicId) -> Option<&str> {
        Some(self.1.iter().find(|(key, _)| key.topic == topic)?.1)
    }

    fn find(&self, name: &str) -> Option<(TopicId, i32)> {
        Some((self.1.iter().find(|it| it.1 == name)?.0.topic, PARTITIONS))
    }
}

enum Logged {
    Record(Write, Option<i64>),
    Outcome(i64, bool),
}

struct Pending<T>(Receiver<Result<T, ErrorCode>>);

impl<T> Pending<T> {
    fn waits(&mut self) -> bool {
        self.0.try_recv().unwrap().is_none()
    }

    fn answer(mut self) -> Result<T, ErrorCode> {
        self.0.try_recv().unwrap().expect("it has been answered")
    }

    fn error(self) -> Option<ErrorCode> {
        self.answer().err()
    }
}

struct World {
    table: Table,
    quota: Rc<Quota>,
    topics: Catalog,
    now: Now,
    log: Vec<Logged>,
    replayed: usize,
}

fn dynamic(member: &str) -> Identity {
    Identity {
        member: member.to_owned(),
        instance: None,
    }
}

fn instance(member: &str, instance: &str) -> Identity {
    Identity {
        instance: Some(instance.to_owned()),
        ..dynamic(member)
    }
}

fn protocols(names: &[&str], topic: &str) -> Vec<Protocol> {
    let mut metadata = vec![0, 3, 0, 0, 0, 1];
    metadata.put_i16(topic.len() as i16);
    metadata.put_slice(topic.as_bytes());
    let protocol = |name: &&str| Protocol {
        name: (*name).to_owned(),
        metadata: metadata.clone().into(),
    };
    names.iter().map(protocol).collect()
}

/// A consumer of `orders` that has no id yet, and will get this one.
fn newcomer(id: &str) -> Join {
    Join {
        identity: Identity::default(),
        fresh_id: id.to_owned(),
        protocol_type: "consumer".to_owned(),
        profile: Profile {
            client_id: "client".to_owned(),
            client_host: "/127.0.0.1".to_owned(),
            session_timeout: Duration::from_millis(SESSION_MS),
            rebalance_timeout: Duration::from_millis(REBALANCE_MS),
            protocols: protocols(&["range"], "orders"),
        },
        takes_id_first: false,
        can_skip_assignment: true,
    }
}

fn returning(id: &str) -> Join {
    Join {
        identity: dynamic(id),
        ..newcomer("unused")
    }
}

impl World {
    fn new() -> Self {
        Self::with_quota(1 << 30)
    }

    fn with_quota(bytes: usize) -> Self {
        let quota = Quota::new("groups", bytes);
        Self {
            table: Table::new(quota.clone(), Duration::from_millis(RETENTION_MS)),
            quota,
            topics: Catalog(1, vec![(ORDERS, "orders"), (USERS, "users")]),
            now: Now::default(),
            log: Vec::new(),
            replayed: 0,
        }
    }

    /// Generation 1, led by the first. Each member is assigned its own id.
    fn stable(members: &[&str]) -> Self {
        Self::stable_of(members.iter().map(|id| newcomer(id)).collect())
    }

    fn stable_of(joins: Vec<Join>) -> Self {
        let mut world = Self::new();
        let ids: Vec<_> = joins.iter().map(|join| join.fresh_id.clone()).collect();
        for join in joins {
            world.join(join);
        }
        world.pass(300);
        for id in &ids {
            world.sync(id, 1).answer().unwrap();
        }
        world
    }

    fn join(&mut self, join: Join) -> Pending<Joined> {
        let (waiter, reply) = oneshot::channel();
        if self.table.has_modern_consumers(GROUP) {
            let admitted = self
                .table
                .admit_classic(GROUP, &join, &self.topics, self.now);
            self.update_targets().unwrap();
            let joined = admitted.and_then(|it| self.table.answer_classic(GROUP, it, self.now));
            waiter.send(joined).unwrap();
        } else {
            self.table.join(GROUP, join, waiter, self.now);
        }
        self.store();
        Pending(reply)
    }

    fn sync(&mut self, member: &str, generation: i32) -> Pending<Synced> {
        let assignment = |id: String| (id.clone(), Bytes::from(id));
        self.send_sync(Sync {
            identity: dynamic(member),
            generation,
            protocol_type: None,
            protocol: None,
            assignments: self.members().into_iter().map(assignment).collect(),
        })
    }

    fn send_sync(&mut self, sync: Sync) -> Pending<Synced> {
        let (waiter, reply) = oneshot::channel();
        self.table.sync(GROUP, sync, waiter, &self.topics, self.now);
        self.store();
        Pending(reply)
    }

    fn heartbeat(&mut self, identity: Identity, generation: i32) -> Result<(), ErrorCode> {
        self.table.heartbeat(GROUP, &identity, generation, self.now)
    }

    fn leave(&mut self, identity: Identity) -> Result<(), ErrorCode> {
        let result = self.table.leave(GROUP, &[identity], &self.topics, self.now)[0];
        self.store();
        result
    }

    fn commit_request(
        &self,
        (member, generation): (&str, i32),
        (key, offset): (PartitionKey, i64),
    ) -> CommitRequest {
        let commit = Commit {
            topic: self.topics.name(key.topic).map(Into::into),
            offset: Offset(offset),
            leader_epoch: -1,
            metadata: String::new(),
            committed_ms: self.now.wall_ms,
            expires_ms: None,
            topic_seen_in: self.topics.0,
        };
        CommitRequest {
            identity: dynamic(member),
            generation,
            offsets: vec![(key, commit)],
        }
    }

    /// Appends the commit, which stays unread until the next `store`.
    fn commit(
        &mut self,
        committer: (&str, i32),
        position: (PartitionKey, i64),
        transaction: Option<i64>,
    ) -> Result<(), ErrorCode> {
        self.send_commit(self.commit_request(committer, position), transaction)
    }

    fn send_commit(
        &mut self,
        request: CommitRequest,
        transaction: Option<i64>,
    ) -> Result<(), ErrorCode> {
        let table = &mut self.table;
        let (writes, _) = table.commit(GROUP, request, transaction.is_some(), self.now)?;
        let records = writes.into_iter().map(|w| Logged::Record(w, transaction));
        self.log.extend(records);
        Ok(())
    }

    fn committed(&mut self, key: PartitionKey) -> Option<i64> {
        self.store();
        Some(self.table.get(GROUP)?.1.get(key)?.offset.0)
    }

    /// Wakes the table only when it asks to be woken.
    fn pass(&mut self, ms: u64) {
        let end = self.now.uptime + Duration::from_millis(ms);
        while let Some(deadline) = self.table.deadline().filter(|at| *at <= end) {
            self.set_clock(deadline.max(self.now.uptime));
            self.table.expire_members(&self.topics, self.now);
            self.store();
        }
        self.set_clock(end);
    }

    fn set_clock(&mut self, uptime: Duration) {
        let wall_ms = uptime.as_millis() as i64;
        self.now = Now { uptime, wall_ms };
    }

    fn store(&mut self) {
        let writes = self.table.take_writes().into_iter();
        self.log.extend(writes.map(|w| Logged::Record(w, None)));
        self.replay(None);
    }

    fn replay(&mut self, loading: Option<Duration>) {
        for (at, logged) in self.log.iter().enumerate().skip(self.replayed) {
            match logged {
                Logged::Record((key, value), transaction) => {
                    let (at, record) = (Offset(at as i64), (&**key, value.as_deref()));
                    let replayed = self.table.replay(at, record, *transaction, loading);
                    replayed.unwrap();
                }
                Logged::Outcome(producer, commit) => self.table.replay_outcome(*producer, *commit),
            }
        }
        self.replayed = self.log.len();
    }

    /// The log is compacted first, as far as it may be.
    fn restart(&mut self) {
        self.store();
        self.compact();
        self.reload();
    }

    fn reload(&mut self) {
        self.table = Table::new(self.quota.clone(), Duration::from_millis(RETENTION_MS));
        self.replayed = 0;
        self.replay(Some(self.now.uptime));
        self.table.finish_loading(self.now.uptime);
    }

    /// Compaction's first step, which leaves the records of transactions alone here.
    fn keep_latest(&mut self) {
        let mut seen = HashSet::new();
        self.log.reverse();
        self.log.retain(|logged| match logged {
            Logged::Record((key, _), None) => seen.insert(key.clone()),
            _ => true,
        });
        self.log.reverse();
    }

    /// A day later the tombstones go too, if nothing older is left that they stand for.
    fn compact(&mut self) {
        self.keep_latest();
        let has_transactions = self
            .log
            .iter()
            .any(|it| matches!(it, Logged::Record(_, Some(_))));
        let has_both_formats = self.table.first_format_end().is_some();
        if !has_transactions && !has_both_formats {
            self.log
                .retain(|it| !matches!(it, Logged::Record((_, None), _)));
        }
    }

    fn classic(&self) -> Option<&Group> {
        match self.table.get(GROUP)?.0 {
            Membership::Classic(group) => Some(group),
            Membership::Modern(_) => None,
        }
    }

    fn state(&self) -> &'static str {
        self.table
            .get(GROUP)
            .map_or("Dead", |found| found.0.state())
    }

    fn generation(&self) -> i32 {
        self.classic().map_or(0, |group| group.roster().generation)
    }

    fn members(&self) -> Vec<String> {
        let found = self.classic().into_iter();
        let ids = found.flat_map(|group| group.roster().members.keys());
        ids.cloned().collect()
    }
}
