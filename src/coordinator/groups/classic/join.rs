//! The first phase of a rebalance, which ends when a generation starts.

use std::time::Duration;

use bytes::Bytes;

use super::{Group, Phase};
use crate::coordinator::Now;
use crate::coordinator::groups::member::{Join, Joined, Member, Profile, Waiter, answer};
use crate::model::ErrorCode;

pub const MAX_MEMBERS: usize = 5_000;
/// Clients offer two or three. Choosing one takes time in proportion to the square of this.
pub const MAX_PROTOCOLS: usize = 32;
/// How long a group that was empty waits for one more member. Kafka waits 3 s, which every first
/// run of a consumer feels; this still gathers the threads of one process into one generation.
const GATHERING: Duration = Duration::from_millis(300);
/// A new member that has waited this long for its first generation has probably given up.
const FIRST_JOIN_TIMEOUT: Duration = Duration::from_secs(5 * 60);

impl Group {
    /// On `MemberIdRequired` the client must come back as `join.fresh_id`.
    pub fn join(&mut self, join: Join, waiter: Waiter<Joined>, now: Now) {
        if let Err(code) = self.check_join(&join) {
            return answer(waiter, Err(code));
        }
        let identity = &join.identity;
        let instance = identity.instance.as_deref();
        if !identity.member.is_empty() {
            if instance.is_none() && self.promised.remove(&identity.member).is_some() {
                self.add(identity.member.clone(), join, waiter, now);
            } else {
                self.rejoin(join, waiter, now);
            }
        } else if let Some(holder) = instance.and_then(|name| self.holder_of(name).ok()) {
            self.replace(holder, join, waiter, now);
        } else if self.roster.members.len() + self.promised.len() >= MAX_MEMBERS {
            answer(waiter, Err(ErrorCode::GroupMaxSizeReached));
        } else if join.takes_id_first && instance.is_none() {
            let lapses = now.uptime + join.profile.session_timeout;
            self.promised.insert(join.fresh_id, lapses);
            answer(waiter, Err(ErrorCode::MemberIdRequired));
        } else {
            self.add(join.fresh_id.clone(), join, waiter, now);
        }
    }

    /// How much more memory the group would take if this join were accepted.
    pub fn growth_bytes(&self, join: &Join) -> usize {
        let instance = join.identity.instance.as_deref();
        let holder = instance.and_then(|name| self.holder_of(name).ok());
        let id = holder.as_ref().unwrap_or(&join.identity.member);
        let known = self.roster.members.get(id);
        let before = known.map_or(0, |member| member.size_bytes(&self.roster.protocol_type));
        join.size_bytes().saturating_sub(before)
    }

    fn check_join(&self, join: &Join) -> Result<(), ErrorCode> {
        let type_fits = if self.is_empty() {
            !join.protocol_type.is_empty()
        } else {
            join.protocol_type == self.roster.protocol_type
        };
        let protocols = &join.profile.protocols;
        let fits = type_fits
            && protocols.len() <= MAX_PROTOCOLS
            && protocols.iter().any(|p| self.all_support(&p.name));
        fits.then_some(())
            .ok_or(ErrorCode::InconsistentGroupProtocol)
    }

    fn add(&mut self, id: String, join: Join, waiter: Waiter<Joined>, now: Now) {
        let mut member = Member::new(join.identity.instance, join.profile, now.uptime);
        member.is_new = true;
        member.session_end = now.uptime + FIRST_JOIN_TIMEOUT;
        member.joining = Some(waiter);
        if self.roster.members.is_empty() {
            self.roster.protocol_type = join.protocol_type;
            self.roster.leader.clone_from(&id);
        }
        self.roster.members.insert(id, member);
        if let Phase::Gathering { until, limit } = &mut self.phase {
            *until = (now.uptime + GATHERING).min(*limit);
        }
        self.rebalance(now);
    }

    fn rejoin(&mut self, join: Join, waiter: Waiter<Joined>, now: Now) {
        let (phase, leads) = (self.phase, join.identity.member == self.roster.leader);
        let member = match self.member(&join.identity) {
            Ok(member) => member,
            Err(code) => return answer(waiter, Err(code)),
        };
        // Such a member only missed its answer. But a leader joins a stable group again when
        // it wants to assign anew, for instance because a topic has grown.
        if member.profile.protocols == join.profile.protocols
            && (phase == Phase::Syncing || (phase == Phase::Stable && !leads))
        {
            return answer(waiter, Ok(self.joined(&join.identity.member)));
        }
        member.refuse_waiters(ErrorCode::RebalanceInProgress);
        member.profile = join.profile;
        member.joining = Some(waiter);
        self.rebalance(now);
    }

    /// A static member has restarted. It keeps its assignment, and its old id is fenced.
    fn replace(&mut self, old_id: String, join: Join, waiter: Waiter<Joined>, now: Now) {
        let id = join.fresh_id;
        let mut member = Member::new(join.identity.instance, join.profile, now.uptime);
        if let Some(mut old) = self.roster.members.remove(&old_id) {
            old.refuse_waiters(ErrorCode::FencedInstanceId);
            member.assignment = old.assignment;
        }
        let leads = self.roster.leader == old_id;
        if leads {
            self.roster.leader.clone_from(&id);
        }
        self.roster.members.insert(id.clone(), member);
        if self.phase == Phase::Stable && self.choose_protocol() == self.roster.protocol {
            self.unstored = true;
            let mut joined = self.joined(&id);
            joined.skip_assignment = leads && join.can_skip_assignment;
            if leads && !join.can_skip_assignment {
                // It would assign if it knew that it leads, and nobody would hear of the result.
                joined.leader = old_id;
                joined.members.clear();
            }
            return answer(waiter, Ok(joined));
        }
        if let Some(member) = self.roster.members.get_mut(&id) {
            member.joining = Some(waiter);
        }
        self.rebalance(now);
    }

    /// Makes every member join again, unless that is under way.
    pub(super) fn rebalance(&mut self, now: Now) {
        let limit = now.uptime + self.rebalance_timeout();
        match self.phase {
            Phase::Empty => {
                let until = now.uptime + GATHERING;
                self.phase = Phase::Gathering { until, limit };
            }
            Phase::Syncing | Phase::Stable => {
                for member in self.roster.members.values_mut() {
                    if let Some(waiter) = member.syncing.take() {
                        member.renew_session(now.uptime);
                        answer(waiter, Err(ErrorCode::RebalanceInProgress));
                    }
                }
                self.sync_deadline = None;
                self.phase = Phase::Joining { until: limit };
            }
            Phase::Gathering { .. } | Phase::Joining { .. } => {}
        }
        self.start_generation_if_all_joined(now);
    }

    pub(super) fn start_generation_if_all_joined(&mut self, now: Now) {
        if matches!(self.phase, Phase::Joining { .. })
            && self.promised.is_empty()
            && self.roster.members.values().all(|m| m.joining.is_some())
        {
            self.start_generation(now);
        }
    }

    pub(super) fn start_generation(&mut self, now: Now) {
        // A static member that is away stays until its session ends.
        self.remove_if(|_, member| member.joining.is_none() && member.instance.is_none());
        let deadline = now.uptime + self.rebalance_timeout();
        let roster = &mut self.roster;
        if roster.members.is_empty() {
            roster.generation = roster.generation.checked_add(1).unwrap_or(1);
            roster.protocol.clear();
            roster.leader.clear();
            roster.emptied_ms = Some(now.wall_ms);
            self.phase = Phase::Empty;
            self.unstored = true;
            return;
        }
        let present = roster.members.iter().filter(|(_, m)| m.joining.is_some());
        let Some((leader, _)) = present.min_by_key(|(id, _)| **id != roster.leader) else {
            let until = deadline.max(now.uptime + GATHERING);
            self.phase = Phase::Joining { until };
            return;
        };
        roster.leader = leader.clone();
        roster.generation = roster.generation.checked_add(1).unwrap_or(1);
        roster.emptied_ms = None;
        self.roster.protocol = self.choose_protocol();
        self.phase = Phase::Syncing;
        self.sync_deadline = Some(deadline);
        let mut waiters = Vec::new();
        for (id, member) in &mut self.roster.members {
            member.renew_session(now.uptime);
            member.assignment = Bytes::new();
            member.is_new = false;
            member.owes_sync = true;
            waiters.extend(member.joining.take().map(|waiter| (id.clone(), waiter)));
        }
        for (id, waiter) in waiters {
            answer(waiter, Ok(self.joined(&id)));
        }
    }

    fn joined(&self, id: &str) -> Joined {
        let roster = &self.roster;
        let members = (id == roster.leader).then(|| self.summaries(Some(&roster.protocol)));
        Joined {
            member: id.to_owned(),
            generation: roster.generation,
            protocol_type: roster.protocol_type.clone(),
            protocol: roster.protocol.clone(),
            leader: roster.leader.clone(),
            members: members.unwrap_or_default(),
            skip_assignment: false,
        }
    }

    /// Each member votes for its favourite among the protocols that all support.
    /// A tie goes to the leader's preference.
    fn choose_protocol(&self) -> String {
        let leader = self.roster.members.get(&self.roster.leader);
        let offered = leader.iter().flat_map(|leader| &leader.profile.protocols);
        let common = offered.filter(|protocol| self.all_support(&protocol.name));
        let mut votes: Vec<(&str, usize)> = common.map(|p| (p.name.as_str(), 0)).collect();
        for profile in self.profiles() {
            let mut names = profile.protocols.iter().map(|protocol| &protocol.name);
            if let Some(at) = names.find_map(|name| votes.iter().position(|vote| vote.0 == name)) {
                votes[at].1 += 1;
            }
        }
        let winner = votes.into_iter().rev().max_by_key(|vote| vote.1);
        winner.map_or_else(String::new, |(name, _)| name.to_owned())
    }

    fn all_support(&self, protocol: &str) -> bool {
        self.profiles().all(|p| p.metadata(protocol).is_some())
    }

    pub(super) fn rebalance_timeout(&self) -> Duration {
        let timeouts = self.profiles().map(|profile| profile.rebalance_timeout);
        timeouts.max().unwrap_or_default()
    }

    fn profiles(&self) -> impl Iterator<Item = &Profile> {
        self.roster.members.values().map(|member| &member.profile)
    }
}
