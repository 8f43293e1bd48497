//! Every group of one coordinator: no I/O, and time is an argument.
//!
//! Membership runs ahead of the log, and is read from it only when loading. Offsets follow the log:
//! a commit or a deletion only yields records, and changes nothing until they are replayed. So
//! offsets are always what a reload would give, whichever way their transactions end.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use super::group::{Group, Subscriptions};
use super::member::{Identity, Join, Joined, Sync, Synced, Waiter, answer};
use super::offsets::{Commit, Offsets};
use super::records::{GroupValue, Key, OffsetValue};
use crate::coordinator::{Now, Quota, Unreadable, Write, decode, encode};
use crate::model::{ErrorCode, Excerpt, Offset, PartitionKey, TopicId};
use crate::runtime::Reservation;

/// How long an empty group without offsets can still be listed and described.
const EMPTY_GROUP_RETENTION_MS: i64 = 10 * 60 * 1000;

/// How many groups one call acts on the timeouts of. After a load all may be due together.
const TIMEOUTS_PER_CALL: usize = 256;

/// What the table needs to know of the cluster's metadata.
pub trait Topics {
    fn version(&self) -> i64;
    fn name(&self, topic: TopicId) -> Option<&str>;
}

pub struct CommitRequest {
    pub identity: Identity,
    pub generation: i32,
    pub offsets: Vec<(PartitionKey, Commit)>,
}

struct Entry {
    group: Group,
    offsets: Offsets,
    /// The table's count of commits when this group made its last.
    last_commit: u64,
    deadline: Option<Duration>,
    membership_charge: Reservation,
    offsets_charge: Reservation,
}

pub struct Table {
    /// In order, so that a walk can pause and go on. Boxed, since a tree's nodes may be nearly empty.
    entries: BTreeMap<String, Box<Entry>>,
    /// The groups that have offsets in each producer's open transaction.
    open_transactions: HashMap<i64, BTreeSet<String>>,
    quota: Rc<Quota>,
    offset_retention_ms: i64,
    writes: Vec<Write>,
    commits: u64,
    /// No group has anything to do before this.
    deadline: Option<Duration>,
}

impl Table {
    pub fn new(quota: Rc<Quota>, offset_retention: Duration) -> Self {
        Self {
            entries: BTreeMap::new(),
            open_transactions: HashMap::new(),
            quota,
            offset_retention_ms: offset_retention.as_millis() as i64,
            writes: Vec::new(),
            commits: 0,
            deadline: None,
        }
    }

    /// The records that the calls since the last one gave rise to, in order.
    pub fn take_writes(&mut self) -> Vec<Write> {
        std::mem::take(&mut self.writes)
    }

    /// How many commits were accepted so far.
    pub fn commits(&self) -> u64 {
        self.commits
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub fn get(&self, id: &str) -> Option<(&Group, &Offsets)> {
        let entry = self.entries.get(id)?;
        Some((&entry.group, &entry.offsets))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Group, &Offsets)> {
        let entries = self.entries.iter();
        entries.map(|(id, entry)| (id.as_str(), &entry.group, &entry.offsets))
    }

    /// The first id that comes after `last`, or the first of all.
    pub fn id_after(&self, last: Option<&str>) -> Option<String> {
        let start = last.map_or(Bound::Unbounded, Bound::Excluded);
        let mut later = self.entries.range::<str, _>((start, Bound::Unbounded));
        later.next().map(|(id, _)| id.clone())
    }

    /// Folds in one record. `loading` is the time while the table is first read, and `None` after.
    pub fn replay(
        &mut self,
        at: Offset,
        (key, value): (&[u8], Option<&[u8]>),
        transaction: Option<i64>,
        loading: Option<Duration>,
    ) -> Result<(), Unreadable> {
        match (decode(key)?, value, loading) {
            (Key::Group(_), _, None) => {}
            (Key::Group(id), value, Some(now)) => {
                let stored = value.map(decode::<GroupValue>).transpose()?;
                let roster = stored.map(|stored| stored.into_roster(now));
                self.entry(id).group = Group::restore(roster.unwrap_or_default());
                self.after_change(id);
                self.forget_if_blank(id);
            }
            (Key::Offset(id, partition), Some(value), _) => {
                let commit = decode::<OffsetValue>(value)?.into_commit();
                if let Some(producer) = transaction {
                    let groups = self.open_transactions.entry(producer).or_default();
                    groups.insert(id.to_owned());
                }
                self.entry(id).change_offsets(id, |offsets| {
                    offsets.put(partition, commit, at, transaction)
                });
            }
            (Key::Offset(id, partition), None, _) => {
                if let Some(entry) = self.entries.get_mut(id) {
                    entry.change_offsets(id, |offsets| offsets.remove(partition));
                }
                // The log may hold far more groups that are gone than would fit in memory.
                if loading.is_some() {
                    self.forget_if_blank(id);
                }
            }
        }
        Ok(())
    }

    /// Folds in a transaction's commit or abort record.
    pub fn replay_outcome(&mut self, producer: i64, commit: bool) {
        for id in self.open_transactions.remove(&producer).unwrap_or_default() {
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.change_offsets(&id, |offsets| offsets.end_transaction(producer, commit));
            }
        }
    }

    /// Drops the groups of which the log holds only tombstones.
    pub fn finish_loading(&mut self) {
        self.entries.retain(|_, entry| !entry.is_blank());
    }

    pub fn join(&mut self, id: &str, join: Join, waiter: Waiter<Joined>, now: Now) {
        let known = self.entries.get(id);
        let growth = match known {
            Some(entry) => entry.group.growth_bytes(&join),
            None if join.identity.member.is_empty() => Entry::bytes(id) + join.size_bytes(),
            None => return answer(waiter, Err(ErrorCode::UnknownMemberId)),
        };
        if !self.quota.admits(id, growth, now.uptime) {
            return answer(waiter, Err(ErrorCode::GroupMaxSizeReached));
        }
        let is_new = known.is_none();
        self.entry(id).group.join(join, waiter, now);
        if is_new {
            self.forget_if_blank(id);
        }
        self.after_change(id);
    }

    pub fn sync(&mut self, id: &str, sync: Sync, waiter: Waiter<Synced>, now: Now) {
        let Some(entry) = self.entries.get_mut(id) else {
            return answer(waiter, Err(ErrorCode::UnknownMemberId));
        };
        let assigned: usize = sync.assignments.iter().map(|(_, bytes)| bytes.len()).sum();
        // A group of ordinary members must be able to rebalance when the quota is full.
        let growth = assigned.saturating_sub(entry.group.size_bytes());
        if !self.quota.admits(id, growth, now.uptime) {
            return answer(waiter, Err(ErrorCode::GroupMaxSizeReached));
        }
        entry.group.sync(sync, waiter, now);
        self.after_change(id);
    }

    pub fn heartbeat(
        &mut self,
        id: &str,
        identity: &Identity,
        generation: i32,
        now: Now,
    ) -> Result<(), ErrorCode> {
        let entry = self.entries.get_mut(id).ok_or(ErrorCode::UnknownMemberId)?;
        entry.group.heartbeat(identity, generation, now)
    }

    pub fn leave(
        &mut self,
        id: &str,
        leavers: &[Identity],
        now: Now,
    ) -> Vec<Result<(), ErrorCode>> {
        let Some(entry) = self.entries.get_mut(id) else {
            return vec![Err(ErrorCode::UnknownMemberId); leavers.len()];
        };
        let results = entry.group.leave(leavers, now);
        self.after_change(id);
        results
    }

    /// The records of a commit, which the caller must write at once, as one batch, and the room that
    /// it must hold for them until then.
    pub fn commit(
        &mut self,
        id: &str,
        request: CommitRequest,
        transactional: bool,
        now: Now,
    ) -> Result<(Vec<Write>, Reservation), ErrorCode> {
        let (identity, generation) = (&request.identity, request.generation);
        let (mut growth, mut entry_bytes) = (0, 0);
        match self.entries.get_mut(id) {
            Some(entry) => {
                entry
                    .group
                    .admit_commit(identity, generation, transactional, now)?;
            }
            None if generation < 0 => entry_bytes = Entry::bytes(id),
            None => return Err(ErrorCode::GroupIdNotFound),
        }
        let offsets = self.get(id).map(|(_, offsets)| offsets);
        let bytes = |commit: &Commit| commit.size_bytes() + id.len();
        for (key, commit) in &request.offsets {
            // One transaction may move a known offset when the quota is full, but not any number.
            let offsets = offsets.filter(|it| !(transactional && it.is_pending(*key)));
            let old = offsets.and_then(|offsets| offsets.get(*key));
            growth += bytes(commit).saturating_sub(old.map_or(0, bytes));
        }
        if !self.quota.admits(id, entry_bytes + growth, now.uptime) {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        self.commits += 1;
        self.entry(id).last_commit = self.commits;
        let record = |(key, commit)| {
            let value = encode(&OffsetValue::of(&commit));
            (encode(&Key::Offset(id, key)), Some(value))
        };
        let records = request.offsets.into_iter().map(record).collect();
        Ok((records, self.quota.charge(growth)))
    }

    pub fn delete(&mut self, id: &str) -> Result<(), ErrorCode> {
        let entry = self.entries.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        if !entry.group.is_empty() {
            return Err(ErrorCode::NonEmptyGroup);
        }
        let offsets = entry.offsets.keys().map(|key| Key::Offset(id, key));
        self.writes.extend(offsets.map(tombstone));
        self.writes.push(tombstone(Key::Group(id)));
        self.entries.remove(id);
        Ok(())
    }

    pub fn delete_offsets(
        &mut self,
        id: &str,
        partitions: &[PartitionKey],
        topics: &impl Topics,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let entry = self.entries.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        let subscriptions = entry.group.subscriptions();
        if matches!(subscriptions, Subscriptions::Foreign) {
            return Err(ErrorCode::NonEmptyGroup);
        }
        let delete = |&key: &PartitionKey| {
            if is_in_use(&subscriptions, topics.name(key.topic)) {
                return Err(ErrorCode::GroupSubscribedToTopic);
            }
            if entry.offsets.get(key).is_some() || entry.offsets.is_pending(key) {
                self.writes.push(tombstone(Key::Offset(id, key)));
            }
            Ok(())
        };
        Ok(partitions.iter().map(delete).collect())
    }

    /// Acts on the timeouts of sessions and rebalances. The deadline stays past if some are left.
    pub fn expire_members(&mut self, now: Now) {
        let mut due = Vec::new();
        for (id, entry) in &mut self.entries {
            if due.len() < TIMEOUTS_PER_CALL && entry.deadline.is_some_and(|at| at <= now.uptime) {
                entry.group.expire(now);
                due.push(id.clone());
            }
        }
        due.iter().for_each(|id| self.after_change(id));
        self.deadline = self.entries.values().filter_map(|e| e.deadline).min();
    }

    /// Deletes the group's offsets that are too old or whose topic is gone, or the group if it has
    /// nothing left. `replayed_commits` is what [`Table::commits`] gave before the log was last read
    /// to its end.
    pub fn expire_offsets(
        &mut self,
        id: &str,
        replayed_commits: u64,
        topics: &impl Topics,
        now: Now,
    ) {
        // A tombstone would follow a commit that is on its way, and delete it.
        let entry = self.entries.get(id);
        let Some(entry) = entry.filter(|entry| entry.last_commit <= replayed_commits) else {
            return;
        };
        let expired = entry.expired_offsets(topics, self.offset_retention_ms, now.wall_ms);
        let keys = expired.into_iter().map(|key| Key::Offset(id, key));
        self.writes.extend(keys.map(tombstone));
        let emptied_ms = entry.group.roster().emptied_ms;
        if entry.group.is_idle()
            && entry.offsets.is_empty()
            && emptied_ms.is_none_or(|at| now.wall_ms - at >= EMPTY_GROUP_RETENTION_MS)
        {
            self.writes
                .extend(emptied_ms.map(|_| tombstone(Key::Group(id))));
            self.entries.remove(id);
        }
    }

    fn entry(&mut self, id: &str) -> &mut Entry {
        let new = || {
            Box::new(Entry {
                group: Group::default(),
                offsets: Offsets::default(),
                last_commit: 0,
                deadline: None,
                membership_charge: self.quota.charge(Entry::bytes(id)),
                offsets_charge: self.quota.charge(0),
            })
        };
        self.entries.entry(id.to_owned()).or_insert_with(new)
    }

    fn forget_if_blank(&mut self, id: &str) {
        if self.entries.get(id).is_some_and(|entry| entry.is_blank()) {
            self.entries.remove(id);
        }
    }

    fn after_change(&mut self, id: &str) {
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        if entry.group.take_unstored() {
            let roster = entry.group.roster();
            tracing::info!(
                "group {} has {} members in generation {}",
                Excerpt(id),
                roster.members.len(),
                roster.generation,
            );
            let value = encode(&GroupValue::of(roster));
            self.writes.push((encode(&Key::Group(id)), Some(value)));
        }
        let bytes = Entry::bytes(id) + entry.group.size_bytes();
        entry.membership_charge.resize(bytes);
        entry.deadline = entry.group.deadline();
        self.deadline = self.deadline.into_iter().chain(entry.deadline).min();
    }
}

impl Entry {
    /// What a group takes before it has members or offsets: its slot, and a node of each tree.
    fn bytes(id: &str) -> usize {
        2048 + id.len()
    }

    fn is_blank(&self) -> bool {
        self.group.is_idle() && self.group.roster().generation == 0 && self.offsets.is_empty()
    }

    /// Each offset is charged for the group's id too, which its tombstone will repeat.
    fn change_offsets(&mut self, id: &str, change: impl FnOnce(&mut Offsets)) {
        change(&mut self.offsets);
        self.offsets_charge
            .resize(self.offsets.size_bytes() + self.offsets.count() * id.len());
    }

    fn expired_offsets(
        &self,
        topics: &impl Topics,
        retention_ms: i64,
        now_ms: i64,
    ) -> Vec<PartitionKey> {
        let subscriptions = self.group.subscriptions();
        let emptied_ms = self.group.roster().emptied_ms;
        let expired = |(key, commit): &(PartitionKey, &Commit)| {
            let Some(name) = topics.name(key.topic) else {
                return topics.version() > commit.topic_seen_in;
            };
            let unused_since_ms = commit.committed_ms.max(emptied_ms.unwrap_or(i64::MIN));
            let default_ms = unused_since_ms.saturating_add(retention_ms);
            commit.expires_ms.unwrap_or(default_ms) <= now_ms
                && !is_in_use(&subscriptions, Some(name))
                && !self.offsets.is_pending(*key)
        };
        let committed = self.offsets.committed();
        committed.filter(expired).map(|(key, _)| key).collect()
    }
}

fn is_in_use(subscriptions: &Subscriptions, topic: Option<&str>) -> bool {
    match subscriptions {
        Subscriptions::Known(topics) => topic.is_some_and(|topic| topics.contains(topic)),
        Subscriptions::Unknown | Subscriptions::Foreign => true,
    }
}

fn tombstone(key: Key) -> Write {
    (encode(&key), None)
}
