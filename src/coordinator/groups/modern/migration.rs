//! A consumer group that has classic members, while its consumers change protocol one at a time.
//!
//! To such a member the coordinator plays a group in which it never leads: its generation is its
//! epoch, a join reports what it owns, and a sync fetches what it is assigned.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::embedded::{assignment, read_assignment, read_subscription};
use super::{Classic, Current, Group, Kind, Member, Partitions, Profile, Reconciliation};
use crate::coordinator::Now;
use crate::coordinator::groups::classic::{MAX_PROTOCOLS, Roster};
use crate::coordinator::groups::member::{self, Identity, Join, Joined, Sync, Synced};
use crate::coordinator::groups::table::Topics;
use crate::model::{ApiError, ErrorCode};

/// A join that has been admitted, and is answered once the targets are up to date.
pub struct ClassicJoin {
    id: Arc<str>,
    owned: Partitions,
}

/// Gives the profile of a classic member, and what it said that it owns.
fn translate(
    instance: Option<&str>,
    profile: &member::Profile,
    catalog: &impl Topics,
) -> Option<(Profile, Partitions)> {
    let subscription = read_subscription(&profile.protocols.first()?.metadata, catalog)?;
    let profile = Profile {
        instance: instance.map(Arc::from),
        rack: subscription.rack,
        client_id: profile.client_id.clone(),
        client_host: profile.client_host.clone(),
        topics: Arc::new(subscription.topics),
        rebalance_timeout: profile.rebalance_timeout,
        classic: Some(Classic {
            session_timeout: profile.session_timeout,
            protocols: profile.protocols.clone(),
        }),
        ..Profile::default()
    };
    Some((profile, subscription.owned))
}

impl Group {
    /// The consumer group that takes over from a classic one. Each member must join it again.
    pub fn upgraded(roster: &Roster, catalog: &impl Topics, now: Now) -> Result<Self, ApiError> {
        let refuse = |cause: &str| {
            let message = format!("The group uses the classic protocol, and can't change: {cause}");
            ApiError::new(ErrorCode::GroupIdNotFound, message)
        };
        let mut group = Self::new(Kind::Consumer);
        (group.epoch, group.target_epoch) = (roster.generation, roster.generation);
        // One that has not been in a generation owns nothing, and may not even know its id.
        for (id, member) in roster.members.iter().filter(|(_, it)| !it.is_new) {
            if roster.protocol_type != Kind::Consumer.name() {
                return Err(refuse("its members are not consumers"));
            }
            let translated = translate(member.instance.as_deref(), &member.profile, catalog);
            let (profile, mut held) =
                translated.ok_or_else(|| refuse("a subscription is unreadable"))?;
            let assigned = read_assignment(&member.assignment, catalog);
            let assigned = assigned.ok_or_else(|| refuse("its assignor sends data of its own"))?;
            // In the middle of a rebalance it may be consuming either.
            held.extend(&assigned);
            let target = if member.assignment.is_empty() {
                held.clone()
            } else {
                assigned
            };
            let current = Current {
                epoch: roster.generation,
                previous_epoch: roster.generation,
                assigned: held
                    .into_iter()
                    .map(|key| (key, roster.generation))
                    .collect(),
                ..Current::default()
            };
            group.edit(&id.as_str().into(), |it| {
                (it.profile, it.target, it.current) = (profile, Rc::new(target), current);
            });
        }
        group.resume(now.uptime);
        group.raise_epoch();
        group.touch_all();
        Ok(group)
    }

    /// The classic group that takes over, if classic members are all that is left. It has no
    /// leader, so it rebalances at once.
    pub fn downgraded(&self, catalog: &impl Topics, now: Now) -> Option<Roster> {
        if self.members.values().any(|it| it.profile.classic.is_none()) {
            return None;
        }
        let mut offered = self.classics().next()?.protocols.iter();
        let protocol = offered.find(|it| self.all_support(&it.name))?;
        let mut members = BTreeMap::new();
        for (id, member) in &self.members {
            let (profile, classic) = (&member.profile, member.profile.classic.as_ref()?);
            let instance = profile.instance.as_deref().map(str::to_owned);
            let profile = member::Profile {
                client_id: profile.client_id.clone(),
                client_host: profile.client_host.clone(),
                session_timeout: classic.session_timeout,
                rebalance_timeout: profile.rebalance_timeout,
                protocols: classic.protocols.clone(),
            };
            let mut classic = member::Member::new(instance, profile, now.uptime);
            classic.assignment = assignment(member.current.held(), catalog);
            members.insert(id.to_string(), classic);
        }
        Some(Roster {
            protocol_type: Kind::Consumer.name().to_owned(),
            // The members that are up to date can then commit before they join again.
            generation: self.members.values().map(|it| it.current.epoch).max()?,
            protocol: protocol.name.clone(),
            members,
            ..Roster::default()
        })
    }

    /// Takes in a classic member's join. The session timeout has been checked.
    pub fn admit_classic(
        &mut self,
        join: &Join,
        catalog: &impl Topics,
        admits: impl FnOnce(usize) -> bool,
        now: Now,
    ) -> Result<ClassicJoin, ErrorCode> {
        let (who, protocols) = (&join.identity, &join.profile.protocols);
        let instance = who.instance.as_deref();
        let fits = join.protocol_type == Kind::Consumer.name()
            && protocols.len() <= MAX_PROTOCOLS
            && protocols.iter().any(|it| self.all_support(&it.name));
        let translated = fits
            .then(|| translate(instance, &join.profile, catalog))
            .flatten();
        let (profile, owned) = translated.ok_or(ErrorCode::InconsistentGroupProtocol)?;
        let (id, known) = match (&*who.member, instance) {
            ("", None) if join.takes_id_first => return Err(ErrorCode::MemberIdRequired),
            ("", _) => (
                &*join.fresh_id,
                instance.and_then(|it| self.instances.get(it)).cloned(),
            ),
            (id, None) => (id, self.find(id, None).ok()),
            (id, _) => (id, Some(self.find(id, instance).map_err(|it| it.code)?)),
        };
        let id = Arc::from(id);
        self.seat(&id, known, profile, admits)
            .map_err(|it| it.code)?;
        if let Some(member) = self.members.get_mut(&id) {
            member.session_end = now.uptime + join.profile.session_timeout;
            member.step_deadline = None;
        }
        Ok(ClassicJoin { id, owned })
    }

    pub fn answer_classic(&mut self, join: ClassicJoin, now: Now) -> Result<Joined, ErrorCode> {
        let id = &join.id;
        let member = self.member(id).ok_or(ErrorCode::UnknownMemberId)?;
        self.reconcile(id, member.current.epoch, Some(&join.owned), now);
        let generation = self.members[id].current.epoch;
        let (member, protocol) = self.classic_member(id, None, generation, now)?;
        member.step_deadline = Some(now.uptime + member.profile.rebalance_timeout);
        Ok(Joined {
            member: id.to_string(),
            generation,
            protocol_type: Kind::Consumer.name().to_owned(),
            protocol,
            leader: String::new(),
            members: Vec::new(),
            skip_assignment: false,
        })
    }

    pub fn sync_classic(
        &mut self,
        sync: &Sync,
        catalog: &impl Topics,
        now: Now,
    ) -> Result<Synced, ErrorCode> {
        let (who, epoch, protocol_type) = (&sync.identity, self.epoch, Kind::Consumer.name());
        let (member, protocol) =
            self.classic_member(&who.member, who.instance.as_deref(), sync.generation, now)?;
        let differs = |said: &Option<String>, own: &str| said.as_ref().is_some_and(|it| it != own);
        if differs(&sync.protocol_type, protocol_type) || differs(&sync.protocol, &protocol) {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        let current = &member.current;
        // One that must revoke stays in its epoch, and learns here what to give up.
        if current.epoch != epoch && current.state != Reconciliation::Revoking {
            return Err(ErrorCode::RebalanceInProgress);
        }
        member.step_deadline = None;
        Ok(Synced {
            protocol_type: protocol_type.to_owned(),
            protocol,
            assignment: assignment(current.assigned.keys(), catalog),
        })
    }

    /// `RebalanceInProgress` has the member join, which is the only way for it to take a step.
    pub fn heartbeat_classic(
        &mut self,
        who: &Identity,
        generation: i32,
        now: Now,
    ) -> Result<(), ErrorCode> {
        let has_step = self
            .member(&who.member)
            .is_some_and(|it| self.has_step_for(it));
        let (member, _) =
            self.classic_member(&who.member, who.instance.as_deref(), generation, now)?;
        if !has_step {
            return Ok(());
        }
        (member.step_deadline).get_or_insert(now.uptime + member.profile.rebalance_timeout);
        Err(ErrorCode::RebalanceInProgress)
    }

    fn has_step_for(&self, member: &Member) -> bool {
        let current = &member.current;
        let is_ready = |key| current.assigned.contains_key(key) || !self.holders.contains_key(key);
        current.epoch != self.epoch
            || match current.state {
                Reconciliation::Stable => false,
                Reconciliation::Revoking => true,
                // A join may stop the consumer, so it is asked for once, when all is free.
                Reconciliation::Waiting => member.target.iter().all(is_ready),
            }
    }

    /// Renews the member's session. Gives it and the name of its protocol.
    fn classic_member(
        &mut self,
        id: &str,
        instance: Option<&str>,
        generation: i32,
        now: Now,
    ) -> Result<(&mut Member, String), ErrorCode> {
        let id = self.find(id, instance).map_err(|error| error.code)?;
        let member = self
            .members
            .get_mut(&id)
            .ok_or(ErrorCode::UnknownMemberId)?;
        let classic = member
            .profile
            .classic
            .as_ref()
            .ok_or(ErrorCode::UnknownMemberId)?;
        if member.current.epoch != generation {
            return Err(ErrorCode::IllegalGeneration);
        }
        member.session_end = now.uptime + classic.session_timeout;
        let protocol = classic.protocols.first().map(|it| it.name.clone());
        Ok((member, protocol.unwrap_or_default()))
    }

    fn classics(&self) -> impl Iterator<Item = &Classic> {
        self.members
            .values()
            .filter_map(|it| it.profile.classic.as_ref())
    }

    fn all_support(&self, protocol: &str) -> bool {
        self.classics()
            .all(|it| it.protocols.iter().any(|it| it.name == protocol))
    }
}
