//! The membership of one group under Kafka's classic protocol: no I/O, and time is an argument.
//!
//! A rebalance has two phases. Every member joins (see `join`), which starts a generation; then
//! every member syncs, and gets what the leader assigned to it. The caller stores the group when
//! [`Group::take_unstored`] says so, and lets no answer out before that write is durable.

mod join;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use bytes::Bytes;

use super::member::{
    Identity, Member, MemberSummary, Sync, Synced, Waiter, answer, subscribed_topics,
};
use crate::coordinator::Now;
use crate::model::ErrorCode;

pub use join::{MAX_MEMBERS, MAX_PROTOCOLS};

const CONSUMER_PROTOCOL: &str = "consumer";
/// A group whose members name more topics than this, in all, is taken to be using every topic.
pub const MAX_SUBSCRIPTIONS: usize = 200_000;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Empty,
    /// A group that was empty waits for more members, while they keep coming and until `limit`.
    Gathering {
        until: Duration,
        limit: Duration,
    },
    Joining {
        until: Duration,
    },
    Syncing,
    Stable,
}

/// The part of a group that outlives a restart.
#[derive(Default)]
pub struct Roster {
    /// Empty for a group that only ever held offsets.
    pub protocol_type: String,
    pub generation: i32,
    pub protocol: String,
    pub leader: String,
    /// When the last member left.
    pub emptied_ms: Option<i64>,
    pub members: BTreeMap<String, Member>,
}

#[derive(Default)]
pub struct Group {
    roster: Roster,
    phase: Phase,
    /// Ids that were given out and have not joined yet, and when each lapses.
    promised: BTreeMap<String, Duration>,
    /// When members that have not synced are removed.
    sync_deadline: Option<Duration>,
    unstored: bool,
}

#[derive(Debug, PartialEq)]
pub struct Description {
    pub state: &'static str,
    pub protocol_type: String,
    pub protocol: String,
    pub members: Vec<MemberSummary>,
}

/// The topics whose offsets a group is using.
pub enum Subscriptions<'a> {
    Known(BTreeSet<&'a str>),
    /// Its members are consumers whose metadata can't be read or is vast, or are between generations.
    Unknown,
    /// Its members are not consumers.
    Foreign,
}

impl Group {
    /// The group as it was stored. Its members' sessions started when they were read.
    /// One that was a consumer group until then has no leader, and must rebalance.
    pub fn restore(roster: Roster, now: Duration) -> Self {
        let mut group = Self {
            roster,
            ..Self::default()
        };
        group.phase = match (group.roster.members.len(), &*group.roster.leader) {
            (0, _) => Phase::Empty,
            (_, "") => Phase::Joining {
                until: now + group.rebalance_timeout(),
            },
            _ => Phase::Stable,
        };
        group
    }

    /// A consumer group has taken over, and those who wait are to ask again.
    pub fn dissolve(mut self) {
        for member in self.roster.members.values_mut() {
            member.refuse_waiters(ErrorCode::RebalanceInProgress);
        }
    }

    pub fn mark_unstored(&mut self) {
        self.unstored = true;
    }

    /// Whether the roster is as it was last stored, or may be stored as it is.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.phase, Phase::Empty | Phase::Stable)
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Whether the roster must be written, since the last call.
    pub fn take_unstored(&mut self) -> bool {
        std::mem::take(&mut self.unstored)
    }

    pub fn is_empty(&self) -> bool {
        self.phase == Phase::Empty
    }

    /// Nobody is in it or on the way in.
    pub fn is_idle(&self) -> bool {
        self.is_empty() && self.promised.is_empty()
    }

    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Gathering { .. } | Phase::Joining { .. } => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn describe(&self) -> Description {
        let protocol = (self.phase == Phase::Stable).then_some(self.roster.protocol.as_str());
        Description {
            state: self.state(),
            protocol_type: self.roster.protocol_type.clone(),
            protocol: protocol.unwrap_or_default().to_owned(),
            members: self.summaries(protocol),
        }
    }

    pub fn subscriptions(&self) -> Subscriptions<'_> {
        if !self.is_empty() && self.roster.protocol_type != CONSUMER_PROTOCOL {
            return Subscriptions::Foreign;
        }
        let (mut topics, mut left) = (BTreeSet::new(), MAX_SUBSCRIPTIONS);
        for member in self.roster.members.values() {
            let metadata = member.profile.metadata(&self.roster.protocol);
            match metadata.and_then(|metadata| subscribed_topics(metadata, left)) {
                Some(more) => {
                    left -= more.len();
                    topics.extend(more);
                }
                None => return Subscriptions::Unknown,
            }
        }
        Subscriptions::Known(topics)
    }

    /// About how much memory the members take.
    pub fn size_bytes(&self) -> usize {
        let protocol_type = &self.roster.protocol_type;
        let member = |member: &Member| member.size_bytes(protocol_type) + member.assignment.len();
        let members: usize = self.roster.members.values().map(member).sum();
        // A group keeps its type when it has no member left.
        members.max(protocol_type.len())
            + self.promised.keys().map(|id| 64 + id.len()).sum::<usize>()
    }

    pub fn sync(&mut self, sync: Sync, waiter: Waiter<Synced>, now: Now) {
        let differs = |said: &Option<String>, own| said.as_ref().is_some_and(|said| said != own);
        let inconsistent = differs(&sync.protocol_type, &self.roster.protocol_type)
            || differs(&sync.protocol, &self.roster.protocol);
        let phase = self.phase;
        let member = match self.current_member(&sync.identity, sync.generation) {
            Err(code) => return answer(waiter, Err(code)),
            Ok(_) if inconsistent => {
                return answer(waiter, Err(ErrorCode::InconsistentGroupProtocol));
            }
            Ok(_) if !matches!(phase, Phase::Syncing | Phase::Stable) => {
                return answer(waiter, Err(ErrorCode::RebalanceInProgress));
            }
            Ok(member) => member,
        };
        member.refuse_waiters(ErrorCode::RebalanceInProgress);
        member.syncing = Some(waiter);
        member.owes_sync = false;
        if phase == Phase::Syncing && sync.identity.member == self.roster.leader {
            for (id, assignment) in sync.assignments {
                if let Some(member) = self.roster.members.get_mut(&id) {
                    member.assignment = assignment;
                }
            }
            self.phase = Phase::Stable;
            self.unstored = true;
        }
        if self.phase == Phase::Stable {
            self.hand_out_assignments(now);
        }
    }

    pub fn heartbeat(
        &mut self,
        identity: &Identity,
        generation: i32,
        now: Now,
    ) -> Result<(), ErrorCode> {
        let member = self.current_member(identity, generation)?;
        member.renew_session(now.uptime);
        match self.phase {
            Phase::Syncing | Phase::Stable => Ok(()),
            _ => Err(ErrorCode::RebalanceInProgress),
        }
    }

    /// An administrator names a static member by its instance id alone.
    pub fn leave(&mut self, leavers: &[Identity], now: Now) -> Vec<Result<(), ErrorCode>> {
        let before = self.roster.members.len();
        // Both the request and the group may be large, so neither is searched for each of the other.
        let mut holders = HashMap::new();
        if leavers.iter().any(|identity| identity.instance.is_some()) {
            let members = self.roster.members.iter();
            holders.extend(members.filter_map(|(id, m)| Some((m.instance.clone()?, id.clone()))));
        }
        let mut leave = |identity: &Identity| {
            if self.promised.remove(&identity.member).is_some() {
                return Ok(());
            }
            let mut id = &identity.member;
            if let Some(instance) = &identity.instance {
                let holder = holders.get(instance);
                let holder = holder.filter(|id| self.roster.members.contains_key(*id));
                id = holder.ok_or(ErrorCode::UnknownMemberId)?;
                if !identity.member.is_empty() && identity.member != *id {
                    return Err(ErrorCode::FencedInstanceId);
                }
            }
            let member = self.roster.members.remove(id);
            let mut member = member.ok_or(ErrorCode::UnknownMemberId)?;
            member.refuse_waiters(ErrorCode::UnknownMemberId);
            Ok(())
        };
        let results = leavers.iter().map(&mut leave).collect();
        self.after_departures(before, now);
        results
    }

    /// Says whether offsets may be committed in this name. A commit also counts as a heartbeat.
    pub fn admit_commit(
        &mut self,
        identity: &Identity,
        generation: i32,
        transactional: bool,
        now: Now,
    ) -> Result<(), ErrorCode> {
        let anonymous = generation < 0 && identity.member.is_empty() && identity.instance.is_none();
        // Producers older than Kafka 2.5 don't say which member they commit for.
        if (generation < 0 && self.is_empty()) || (anonymous && transactional) {
            return Ok(());
        }
        let phase = self.phase;
        let member = self.current_member(identity, generation)?;
        if !transactional {
            if phase == Phase::Syncing {
                return Err(ErrorCode::RebalanceInProgress);
            }
            member.renew_session(now.uptime);
        }
        Ok(())
    }

    /// When [`Group::expire`] next has something to do. Heartbeats and commits never bring it forward.
    pub fn deadline(&self) -> Option<Duration> {
        let sessions = self.roster.members.values().filter_map(Member::deadline);
        let phase = match self.phase {
            Phase::Gathering { until, .. } | Phase::Joining { until } => Some(until),
            _ => self.sync_deadline,
        };
        let promises = self.promised.values().copied();
        sessions.chain(promises).chain(phase).min()
    }

    pub fn expire(&mut self, now: Now) {
        let passed = |deadline: Duration| deadline <= now.uptime;
        let before = self.roster.members.len();
        let sync_is_over = self.sync_deadline.take_if(|at| passed(*at)).is_some();
        self.promised.retain(|_, lapses| !passed(*lapses));
        self.remove_if(|_, m| m.deadline().is_some_and(passed) || (sync_is_over && m.owes_sync));
        self.after_departures(before, now);
        if let Phase::Gathering { until, .. } | Phase::Joining { until } = self.phase
            && passed(until)
        {
            self.start_generation(now);
        }
    }

    fn after_departures(&mut self, members_before: usize, now: Now) {
        if self.roster.members.len() < members_before {
            self.rebalance(now);
        } else {
            self.start_generation_if_all_joined(now);
        }
    }

    fn hand_out_assignments(&mut self, now: Now) {
        let roster = &mut self.roster;
        for member in roster.members.values_mut() {
            if let Some(waiter) = member.syncing.take() {
                member.renew_session(now.uptime);
                let synced = Synced {
                    protocol_type: roster.protocol_type.clone(),
                    protocol: roster.protocol.clone(),
                    assignment: Bytes::clone(&member.assignment),
                };
                answer(waiter, Ok(synced));
            }
        }
    }

    fn remove_if(&mut self, goes: impl Fn(&str, &Member) -> bool) {
        self.roster.members.retain(|id, member| {
            let goes = goes(id, member);
            if goes {
                member.refuse_waiters(ErrorCode::UnknownMemberId);
            }
            !goes
        });
    }

    fn summaries(&self, protocol: Option<&str>) -> Vec<MemberSummary> {
        let members = self.roster.members.iter();
        members.map(|(id, m)| m.summary(id, protocol)).collect()
    }

    fn holder_of(&self, instance: &str) -> Result<String, ErrorCode> {
        let mut members = self.roster.members.iter();
        let found = members.find(|(_, member)| member.instance.as_deref() == Some(instance));
        Ok(found.ok_or(ErrorCode::UnknownMemberId)?.0.clone())
    }

    fn member(&mut self, identity: &Identity) -> Result<&mut Member, ErrorCode> {
        let known = self.roster.members.get(&identity.member);
        if let Some(instance) = &identity.instance
            && known.is_none_or(|member| member.instance != identity.instance)
        {
            self.holder_of(instance)?;
            return Err(ErrorCode::FencedInstanceId);
        }
        let member = self.roster.members.get_mut(&identity.member);
        member.ok_or(ErrorCode::UnknownMemberId)
    }

    fn current_member(
        &mut self,
        identity: &Identity,
        generation: i32,
    ) -> Result<&mut Member, ErrorCode> {
        let is_current = generation == self.roster.generation;
        let member = self.member(identity)?;
        is_current
            .then_some(member)
            .ok_or(ErrorCode::IllegalGeneration)
    }
}
