//! A group whose coordinator assigns the partitions: a consumer group of KIP-848, or a share group.
//! There is no I/O, and time is an argument.
//!
//! Whatever may change the assignment raises the group's epoch. An assignor then computes a target
//! for each member, and each heartbeat takes its member one step towards it. In a consumer group a
//! partition is given out only once its last holder has given it up. The caller stores the parts
//! that [`Group::take_unstored`] names, and lets no answer out before they are durable.

mod assignor;
mod describe;
mod embedded;
mod heartbeat;
mod member;
mod migration;
mod target;
mod uniform;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

#[cfg(test)]
pub use self::assignor::Applicant;
pub use self::assignor::{Assignor, Problem};
pub use self::describe::{Description, MemberDescription};
pub use self::heartbeat::{Assigned, Heartbeat, no_memory};
use self::member::names_bytes;
pub use self::member::{
    AWAY, Classic, Current, Epochs, Member, Names, Partitions, Profile, Reconciliation,
};
pub use self::migration::ClassicJoin;
pub use self::target::{Solution, Ticket};
use super::classic::{MAX_SUBSCRIPTIONS, Subscriptions};
use crate::coordinator::Now;
use crate::model::PartitionKey;

/// How long a member has to find the coordinator again after a load: Kafka's default session.
const SESSION_AFTER_LOAD: Duration = Duration::from_secs(45);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Consumer,
    Share,
}

/// What one record stores. They are written in this order, so any first few of them can be loaded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Epoch,
    Profile(Arc<str>),
    Pattern(Arc<str>),
    Target(Arc<str>),
    TargetEpoch,
    Current(Arc<str>),
}

/// A [`Part`] as it was read. Compaction leaves them in any order.
pub enum Restored {
    Epoch {
        epoch: i32,
        topics_hash: i64,
        emptied_ms: Option<i64>,
    },
    Profile(Arc<str>, Profile),
    Pattern(Arc<str>, Option<Matches>),
    Target(Arc<str>, Partitions),
    TargetEpoch(i32),
    Current(Arc<str>, Current),
    Left(Arc<str>),
    Deleted,
}

/// The topics that a pattern matches, in one version of the metadata.
pub struct Matches {
    pub topics: Arc<Names>,
    pub version: i64,
}

pub struct Group {
    kind: Kind,
    epoch: i32,
    /// The group's epoch that the targets were computed for.
    target_epoch: i32,
    /// Of the ids and sizes of the topics that the targets cover.
    topics_hash: i64,
    /// The version of the metadata that the hash was last found true of.
    checked_version: Option<i64>,
    emptied_ms: Option<i64>,
    members: BTreeMap<Arc<str>, Box<Member>>,
    patterns: BTreeMap<Arc<str>, Matches>,
    /// The member that has each instance id.
    instances: BTreeMap<Arc<str>, Arc<str>>,
    /// How many members hold each partition. Only a classic assignor can have made it several.
    holders: BTreeMap<PartitionKey, u32>,
    size_bytes: usize,
    unstored: BTreeSet<Part>,
    /// Tells this group from a later one of its name.
    identity: Rc<()>,
}

impl Kind {
    /// The group's type, and also its protocol's.
    pub fn name(self) -> &'static str {
        match self {
            Self::Consumer => "consumer",
            Self::Share => "share",
        }
    }
}

impl Group {
    pub fn new(kind: Kind) -> Self {
        Self {
            kind,
            epoch: 0,
            target_epoch: 0,
            topics_hash: 0,
            checked_version: None,
            emptied_ms: None,
            members: BTreeMap::new(),
            patterns: BTreeMap::new(),
            instances: BTreeMap::new(),
            holders: BTreeMap::new(),
            size_bytes: 0,
            unstored: BTreeSet::new(),
            identity: Rc::default(),
        }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    pub fn target_epoch(&self) -> i32 {
        self.target_epoch
    }

    pub fn topics_hash(&self) -> i64 {
        self.topics_hash
    }

    /// When the last member left.
    pub fn emptied_ms(&self) -> Option<i64> {
        self.emptied_ms
    }

    pub fn member(&self, id: &str) -> Option<&Member> {
        self.members.get(id).map(|member| &**member)
    }

    pub fn member_count(&self) -> usize {
        self.members.len()
    }

    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn matches(&self, pattern: &str) -> Option<&Matches> {
        self.patterns.get(pattern)
    }

    /// About how much memory the members take.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Every topic that a member has asked for, by name or by pattern.
    pub fn subscriptions(&self) -> Subscriptions<'_> {
        let named = self.members.values().map(|it| &it.profile.topics);
        let lists = named.chain(self.patterns.values().map(|it| &it.topics));
        match lists.clone().map(|names| names.len()).sum::<usize>() {
            ..=MAX_SUBSCRIPTIONS => {
                Subscriptions::Known(lists.flat_map(|it| it.iter().map(String::as_str)).collect())
            }
            _ => Subscriptions::Unknown,
        }
    }

    pub fn take_unstored(&mut self) -> BTreeSet<Part> {
        std::mem::take(&mut self.unstored)
    }

    pub fn has_unstored(&self) -> bool {
        !self.unstored.is_empty()
    }

    /// Every part that the log may have, for a group that is to go.
    pub fn into_parts(mut self) -> BTreeSet<Part> {
        self.touch_all();
        self.unstored
    }

    /// Folds in a record. [`Group::resume`] must follow the last.
    pub fn restore(&mut self, restored: Restored) {
        match restored {
            Restored::Epoch {
                epoch,
                topics_hash,
                emptied_ms,
            } => {
                (self.epoch, self.topics_hash, self.emptied_ms) = (epoch, topics_hash, emptied_ms);
            }
            Restored::TargetEpoch(epoch) => self.target_epoch = epoch,
            Restored::Pattern(pattern, matches) => self.set_matches(pattern, matches),
            Restored::Profile(id, profile) => self.edit(&id, |it| it.profile = profile),
            Restored::Target(id, target) => self.edit(&id, |it| it.target = Rc::new(target)),
            Restored::Current(id, current) => self.edit(&id, |it| it.current = current),
            Restored::Left(id) => drop(self.take(&id)),
            Restored::Deleted => *self = Self::new(self.kind),
        }
    }

    /// Starts the members' timeouts.
    pub fn resume(&mut self, now: Duration) {
        for member in self.members.values_mut() {
            let classic = member.profile.classic.as_ref();
            let session = classic.map_or(SESSION_AFTER_LOAD, |it| it.session_timeout);
            member.session_end = now + session;
            let is_revoking = member.current.state == Reconciliation::Revoking;
            member.step_deadline = is_revoking.then(|| now + member.profile.rebalance_timeout);
        }
    }

    /// When [`Group::expire`] next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        self.members.values().map(|it| it.deadline()).min()
    }

    pub fn expire(&mut self, now: Now) {
        let late = (self.members.iter()).filter(|(_, it)| it.deadline() <= now.uptime);
        let late = Vec::from_iter(late.map(|(id, _)| id.clone()));
        if !late.is_empty() {
            late.iter().for_each(|id| drop(self.remove(id)));
            self.after_departures(now);
        }
    }

    fn after_departures(&mut self, now: Now) {
        self.forget_unused_patterns();
        self.raise_epoch();
        if self.members.is_empty() {
            self.emptied_ms = Some(now.wall_ms);
        }
    }

    pub fn raise_epoch(&mut self) {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        self.unstored.insert(Part::Epoch);
    }

    fn forget_unused_patterns(&mut self) {
        if self.patterns.is_empty() {
            return;
        }
        let used = self
            .members
            .values()
            .filter_map(|it| it.profile.pattern.as_ref());
        let used = BTreeSet::from_iter(used);
        let unused = self.patterns.keys().filter(|it| !used.contains(it));
        for pattern in Vec::from_iter(unused.cloned()) {
            self.unstored.insert(Part::Pattern(pattern.clone()));
            self.set_matches(pattern, None);
        }
    }

    fn set_matches(&mut self, pattern: Arc<str>, matches: Option<Matches>) {
        let old = self.patterns.remove(&pattern);
        self.size_bytes -= old.map_or(0, |it| names_bytes(&it.topics));
        if let Some(matches) = matches {
            self.size_bytes += names_bytes(&matches.topics);
            self.patterns.insert(pattern, matches);
        }
    }

    fn touch_all(&mut self) {
        for id in Vec::from_iter(self.members.keys().cloned()) {
            self.touch(&id);
        }
        let patterns = self.patterns.keys().cloned().map(Part::Pattern);
        self.unstored
            .extend(patterns.chain([Part::Epoch, Part::TargetEpoch]));
    }

    fn touch(&mut self, id: &Arc<str>) {
        let parts = [Part::Profile, Part::Target, Part::Current];
        self.unstored.extend(parts.map(|part| part(id.clone())));
    }

    fn remove(&mut self, id: &Arc<str>) -> Option<Box<Member>> {
        let member = self.take(id)?;
        self.touch(id);
        Some(member)
    }

    /// Every change of a member but of its deadlines goes through here, which keeps the indexes.
    fn edit(&mut self, id: &Arc<str>, change: impl FnOnce(&mut Member)) {
        let mut member = self.take(id).unwrap_or_default();
        change(&mut member);
        self.size_bytes += member.size_bytes(id);
        if let Some(instance) = &member.profile.instance {
            self.instances.insert(instance.clone(), id.clone());
        }
        if self.kind == Kind::Consumer {
            for key in member.current.held() {
                *self.holders.entry(*key).or_default() += 1;
            }
        }
        self.members.insert(id.clone(), member);
    }

    fn take(&mut self, id: &Arc<str>) -> Option<Box<Member>> {
        let member = self.members.remove(id)?;
        self.size_bytes -= member.size_bytes(id);
        // During a load a static member's successor may come before its own tombstone.
        if let Some(instance) = &member.profile.instance
            && self.instances.get(instance) == Some(id)
        {
            self.instances.remove(instance);
        }
        for key in member.current.held() {
            match self.holders.get_mut(key) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.holders.remove(key),
            }
        }
        Some(member)
    }
}
