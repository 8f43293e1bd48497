//! Every group of one coordinator: no I/O, and time is an argument.
//!
//! Membership and the progress of share groups run ahead of the log, and are read from it only when
//! loading. Offsets follow the log: a commit or a deletion only yields records, and changes nothing
//! until they are replayed. So offsets are always what a reload would give, whichever way their
//! transactions end.

mod classic;
mod commits;
mod modern;
mod outbox;
mod replay;
mod shares;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

pub use self::commits::CommitRequest;
use self::outbox::Outbox;
use self::shares::Shares;
use super::classic::Group;
use super::membership::Membership;
use super::offsets::Offsets;
use crate::coordinator::{Now, Quota, Write};
use crate::model::{ErrorCode, Offset, TopicId};
use crate::runtime::Reservation;

/// How many groups one call acts on the timeouts of. After a load all may be due together.
const TIMEOUTS_PER_CALL: usize = 256;

/// What the table needs to know of the cluster's metadata.
pub trait Topics {
    fn version(&self) -> i64;
    fn name(&self, topic: TopicId) -> Option<&str>;
    /// A topic's id, and how many partitions it has.
    fn find(&self, name: &str) -> Option<(TopicId, i32)>;
}

struct Entry {
    membership: Membership,
    offsets: Offsets,
    shares: Shares,
    /// The log has the classic group's roster only in the first format.
    has_old_roster: bool,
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
    outbox: Outbox,
    /// Where the records of the first format end, as far as the log has been read.
    first_format_end: Offset,
    has_read_kafka_format: bool,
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
            outbox: Outbox::default(),
            first_format_end: Offset(0),
            has_read_kafka_format: false,
            commits: 0,
            deadline: None,
        }
    }

    /// The records that the calls since the last one gave rise to, in order.
    pub fn take_writes(&mut self) -> Vec<Write> {
        self.outbox.take()
    }

    /// For a cluster that has reached format level 2. There is no way back.
    pub fn use_kafka_format(&mut self) {
        self.outbox.use_kafka_format();
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    pub fn get(&self, id: &str) -> Option<(&Membership, &Offsets)> {
        let entry = self.entries.get(id)?;
        Some((&entry.membership, &entry.offsets))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Membership)> {
        let entries = self.entries.iter();
        entries.map(|(id, entry)| (id.as_str(), &entry.membership))
    }

    /// The first id that comes after `last`, or the first of all.
    pub fn id_after(&self, last: Option<&str>) -> Option<String> {
        let start = last.map_or(Bound::Unbounded, Bound::Excluded);
        let mut later = self.entries.range::<str, _>((start, Bound::Unbounded));
        later.next().map(|(id, _)| id.clone())
    }

    pub fn delete(&mut self, id: &str) -> Result<(), ErrorCode> {
        let entry = self.entries.get(id).ok_or(ErrorCode::GroupIdNotFound)?;
        if !entry.membership.is_empty() {
            return Err(ErrorCode::NonEmptyGroup);
        }
        self.remove(id);
        Ok(())
    }

    /// Acts on the timeouts of sessions and rebalances. The deadline stays past if some are left.
    pub fn expire_members(&mut self, topics: &impl Topics, now: Now) {
        let mut due = Vec::new();
        for (id, entry) in &mut self.entries {
            if due.len() < TIMEOUTS_PER_CALL && entry.deadline.is_some_and(|at| at <= now.uptime) {
                entry.membership.expire(now);
                due.push(id.clone());
            }
        }
        due.iter()
            .for_each(|id| self.after_departures(id, topics, now));
        self.deadline = self.entries.values().filter_map(|e| e.deadline).min();
    }

    fn entry(&mut self, id: &str) -> &mut Entry {
        let new = || {
            Box::new(Entry {
                membership: Membership::default(),
                offsets: Offsets::default(),
                shares: Shares::new(&self.quota),
                has_old_roster: false,
                last_commit: 0,
                deadline: None,
                membership_charge: self.quota.charge(Entry::bytes(id)),
                offsets_charge: self.quota.charge(0),
            })
        };
        self.entries.entry(id.to_owned()).or_insert_with(new)
    }

    /// Drops the group, and deletes all its records.
    fn remove(&mut self, id: &str) {
        let Some(entry) = self.entries.remove(id) else {
            return;
        };
        for (key, commit) in entry.offsets.all() {
            self.outbox.delete_offset(id, key, commit);
        }
        for key in entry.shares.keys() {
            self.outbox.store_share(id, key, None);
        }
        self.outbox.delete_group(id, entry.membership);
    }

    /// Puts a group of another kind in this one's place. The offsets stay.
    fn replace(&mut self, id: &str, membership: Membership) {
        let entry = self.entry(id);
        entry.has_old_roster = false;
        let old = std::mem::replace(&mut entry.membership, membership);
        self.outbox.delete_group(id, old);
    }

    fn forget_if_blank(&mut self, id: &str) {
        if self.entries.get(id).is_some_and(|entry| entry.is_blank()) {
            self.entries.remove(id);
        }
    }

    /// A consumer group that has only classic members left becomes a classic group again.
    fn after_departures(&mut self, id: &str, topics: &impl Topics, now: Now) {
        let roster = self.modern(id).and_then(|it| it.downgraded(topics, now));
        if let Some(roster) = roster {
            let mut group = Group::restore(roster, now.uptime);
            group.mark_unstored();
            self.replace(id, Membership::Classic(group));
        }
        self.after_change(id);
    }

    fn after_change(&mut self, id: &str) {
        let Some(entry) = self.entries.get_mut(id) else {
            return;
        };
        if self.outbox.store_changes(id, &mut entry.membership) {
            entry.has_old_roster = !self.outbox.is_kafka_format();
        }
        entry.charge_membership(id);
        entry.deadline = entry.membership.deadline();
        self.deadline = self.deadline.into_iter().chain(entry.deadline).min();
    }
}

impl Entry {
    /// What a group takes before it has members or offsets: its slot, and a node of each tree.
    fn bytes(id: &str) -> usize {
        2048 + id.len()
    }

    fn is_blank(&self) -> bool {
        self.membership.is_blank() && self.offsets.is_empty() && self.shares.is_empty()
    }

    fn charge_membership(&mut self, id: &str) {
        let bytes = Self::bytes(id) + self.membership.size_bytes();
        self.membership_charge.resize(bytes);
    }

    /// Each offset is charged for the group's id too, which its tombstone will repeat.
    fn change_offsets(&mut self, id: &str, change: impl FnOnce(&mut Offsets)) {
        change(&mut self.offsets);
        self.offsets_charge
            .resize(self.offsets.size_bytes() + self.offsets.count() * id.len());
    }
}
