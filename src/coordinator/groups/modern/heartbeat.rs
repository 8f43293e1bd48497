//! What members ask of their group. A heartbeat is admitted, then targets are computed if they are
//! due, and then it is answered.

use std::sync::Arc;
use std::time::Duration;

use super::member::names_bytes;
use super::{
    AWAY, Assignor, Current, Group, Kind, Matches, Member, Names, Part, Partitions, Profile,
    Reconciliation,
};
use crate::coordinator::Now;
use crate::coordinator::groups::classic::MAX_MEMBERS;
use crate::coordinator::groups::member::Identity;
use crate::model::{ApiError, ErrorCode, Excerpt, PartitionKey};

/// A field that is `None` has not changed since the member's last heartbeat.
#[derive(Clone, Debug)]
pub struct Heartbeat {
    pub kind: Kind,
    pub member: Arc<str>,
    /// 0 to join, -1 to leave, and -2 for a static member that will be back.
    pub epoch: i32,
    pub instance: Option<Arc<str>>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Option<Duration>,
    pub topics: Option<Arc<Names>>,
    /// Empty to drop the pattern.
    pub pattern: Option<Arc<str>>,
    pub assignor: Option<Assignor>,
    pub owned: Option<Partitions>,
}

#[derive(Debug, PartialEq)]
pub struct Assigned {
    pub epoch: i32,
    /// `None` if the member knows them.
    pub partitions: Option<Vec<PartitionKey>>,
    /// Whether more will be its own as soon as others give it up.
    pub is_waiting: bool,
}

impl Heartbeat {
    /// A member says everything again after an error, since it may have missed an answer.
    fn is_full(&self) -> bool {
        let subscribes = self.topics.is_some() || self.pattern.is_some();
        subscribes
            && (self.kind == Kind::Share
                || self.rebalance_timeout.is_some() && self.owned.is_some())
    }

    fn applied_to(&self, old: &Profile) -> Profile {
        let pattern = self.pattern.as_ref().or(old.pattern.as_ref());
        Profile {
            instance: self.instance.clone().or_else(|| old.instance.clone()),
            rack: self.rack.clone().or_else(|| old.rack.clone()),
            client_id: self.client_id.clone(),
            client_host: self.client_host.clone(),
            topics: self.topics.as_ref().unwrap_or(&old.topics).clone(),
            pattern: pattern.filter(|it| !it.is_empty()).cloned(),
            rebalance_timeout: self.rebalance_timeout.unwrap_or(old.rebalance_timeout),
            assignor: self.assignor.or(old.assignor),
            classic: None,
        }
    }

    fn check_epoch(&self, current: &Current) -> Result<(), ApiError> {
        let is_held =
            |key| current.assigned.contains_key(key) || current.revoking.contains_key(key);
        let missed_answer = || {
            self.epoch == current.previous_epoch
                && match &self.owned {
                    Some(owned) => owned.iter().all(is_held),
                    None => self.kind == Kind::Share,
                }
        };
        if current.epoch != AWAY && ([0, current.epoch].contains(&self.epoch) || missed_answer()) {
            return Ok(());
        }
        let message = format!(
            "The member's epoch is {}, not {}; it must give up its partitions and join again",
            current.epoch, self.epoch
        );
        Err(ApiError::new(ErrorCode::FencedMemberEpoch, message))
    }
}

pub fn no_memory() -> ApiError {
    let message = "The broker's memory for groups is used up; raise --memory, or use fewer groups";
    ApiError::new(ErrorCode::GroupMaxSizeReached, message)
}

fn unknown_member(id: &str) -> ApiError {
    let message = format!("The group has no member {}", Excerpt(id));
    ApiError::new(ErrorCode::UnknownMemberId, message)
}

impl Group {
    /// Takes in what the member says. `admits` is asked before the group grows by so many bytes.
    pub fn admit(
        &mut self,
        beat: &Heartbeat,
        admits: impl FnOnce(usize) -> bool,
        now: Now,
    ) -> Result<(), ApiError> {
        let known = match (beat.epoch, &beat.instance) {
            (0, None) => self
                .members
                .get_key_value(&beat.member)
                .map(|it| it.0.clone()),
            (0, Some(instance)) => self.predecessor(&beat.member, instance)?,
            _ => Some(self.find(&beat.member, beat.instance.as_deref())?),
        };
        let member = known.as_ref().and_then(|id| self.member(id));
        if let Some(member) = member.filter(|_| beat.epoch != 0) {
            beat.check_epoch(&member.current)?;
        }
        let profile = match member.filter(|_| beat.epoch != 0) {
            Some(member) => beat.applied_to(&member.profile),
            None => beat.applied_to(&Profile::default()),
        };
        self.seat(&beat.member, known, profile, admits)?;
        if let Some(member) = self.members.get_mut(&beat.member) {
            member.session_end = now.uptime + beat.session_timeout;
        }
        Ok(())
    }

    /// Takes the member a step towards its target.
    pub fn answer(&mut self, beat: &Heartbeat, now: Now) -> Result<Assigned, ApiError> {
        let id = &beat.member;
        // Other requests may have come in since it was admitted.
        let member = self.member(id).ok_or_else(|| unknown_member(id))?;
        beat.check_epoch(&member.current)?;
        let has_changed = self.reconcile(id, beat.epoch, beat.owned.as_ref(), now);
        let current = &self.members[id].current;
        let must_tell = has_changed || beat.epoch == 0 || beat.is_full();
        Ok(Assigned {
            epoch: current.epoch,
            partitions: must_tell.then(|| current.assigned.keys().copied().collect()),
            is_waiting: current.state == Reconciliation::Waiting,
        })
    }

    pub fn leave(&mut self, beat: &Heartbeat, now: Now) -> Result<(), ApiError> {
        let id = self.find(&beat.member, beat.instance.as_deref())?;
        if beat.epoch != AWAY {
            self.remove(&id);
            self.after_departures(now);
            return Ok(());
        }
        self.edit(&id, |member| {
            member.step_deadline = None;
            member.current.epoch = AWAY;
            member.current.revoking.clear();
        });
        self.unstored.insert(Part::Current(id));
        Ok(())
    }

    /// Removes members of either protocol. An administrator names a static one by its instance alone.
    pub fn dismiss(&mut self, leavers: &[Identity], now: Now) -> Vec<Result<(), ErrorCode>> {
        let before = self.members.len();
        let mut dismiss = |who: &Identity| {
            let instance = who.instance.as_deref();
            let holder = instance.and_then(|it| self.instances.get(it));
            let id = holder
                .filter(|_| who.member.is_empty())
                .map_or(&*who.member, |it| it);
            let id = self.find(id, instance).map_err(|error| error.code)?;
            self.remove(&id);
            Ok(())
        };
        let results = leavers.iter().map(&mut dismiss).collect();
        if self.members.len() < before {
            self.after_departures(now);
        }
        results
    }

    /// The member's pattern, if it has not been matched against this version of the metadata.
    pub fn stale_pattern(&self, id: &str, version: i64) -> Option<Arc<str>> {
        let pattern = self.member(id)?.profile.pattern.as_ref()?;
        let is_stale = self.matches(pattern).is_none_or(|it| it.version < version);
        is_stale.then(|| pattern.clone())
    }

    /// Takes what a member's pattern was found to match.
    pub fn resolve(
        &mut self,
        (id, pattern): (&str, Arc<str>),
        matches: Matches,
        admits: impl FnOnce(usize) -> bool,
    ) -> Result<(), ApiError> {
        if self.stale_pattern(id, matches.version).as_ref() != Some(&pattern) {
            return Ok(());
        }
        let old = self.matches(&pattern).map(|it| &it.topics);
        if old != Some(&matches.topics) {
            let before = old.map_or(0, |names| names_bytes(names));
            if !admits(names_bytes(&matches.topics).saturating_sub(before)) {
                return Err(no_memory());
            }
            self.raise_epoch();
            self.unstored.insert(Part::Pattern(pattern.clone()));
        }
        self.set_matches(pattern, Some(matches));
        Ok(())
    }

    /// Says whether offsets of these partitions may be committed in this name.
    pub fn admit_commit(
        &self,
        (who, epoch): (&Identity, i32),
        mut partitions: impl Iterator<Item = PartitionKey>,
        transactional: bool,
    ) -> Result<(), ErrorCode> {
        if self.kind == Kind::Share {
            return Err(ErrorCode::GroupIdNotFound);
        }
        let anonymous = epoch < 0 && who.member.is_empty() && who.instance.is_none();
        if (epoch < 0 && self.is_empty()) || (anonymous && transactional) {
            return Ok(());
        }
        let member = self.member(&who.member).ok_or(ErrorCode::UnknownMemberId)?;
        let current = &member.current;
        // A commit may cross a heartbeat. It stands if the member has held the partition all along.
        let has_held = |key| {
            let since = current.assigned.get(&key).or(current.revoking.get(&key));
            since.is_some_and(|since| *since <= epoch)
        };
        match epoch == current.epoch || (epoch < current.epoch && partitions.all(has_held)) {
            true => Ok(()),
            false if transactional => Err(ErrorCode::IllegalGeneration),
            false => Err(stale(member)),
        }
    }

    /// Says whether offsets may be read in this name.
    pub fn admit_reader(&self, id: &str, epoch: i32) -> Result<(), ErrorCode> {
        match self.member(id) {
            _ if self.kind == Kind::Share => Ok(()),
            None => Err(ErrorCode::UnknownMemberId),
            Some(member) if member.current.epoch != epoch => Err(stale(member)),
            Some(_) => Ok(()),
        }
    }

    pub(super) fn find(&self, id: &str, instance: Option<&str>) -> Result<Arc<str>, ApiError> {
        let found = match instance {
            None => self.members.get_key_value(id).map(|it| it.0),
            Some(instance) => self.instances.get(instance),
        };
        let found = found.ok_or_else(|| unknown_member(id))?;
        if **found != *id {
            let message = format!("Member {} has taken over the instance id", Excerpt(found));
            return Err(ApiError::new(ErrorCode::FencedInstanceId, message));
        }
        Ok(found.clone())
    }

    /// The member whose place a static member takes when it joins.
    fn predecessor(&self, id: &Arc<str>, instance: &str) -> Result<Option<Arc<str>>, ApiError> {
        let Some(holder) = self.instances.get(instance) else {
            return Ok(self.members.contains_key(id).then(|| id.clone()));
        };
        let member = &self.members[holder];
        // A classic member does not say that it stops.
        if holder != id && member.current.epoch != AWAY && member.profile.classic.is_none() {
            let (holder, instance) = (Excerpt(holder), Excerpt(instance));
            let message = format!("Member {holder} still has the instance id {instance}");
            return Err(ApiError::new(ErrorCode::UnreleasedInstanceId, message));
        }
        Ok(Some(holder.clone()))
    }

    /// Makes `id` a member with this profile, in the place of the `known` one if there is any.
    pub(super) fn seat(
        &mut self,
        id: &Arc<str>,
        known: Option<Arc<str>>,
        profile: Profile,
        admits: impl FnOnce(usize) -> bool,
    ) -> Result<(), ApiError> {
        let old = known.as_ref().map(|id| (id, &self.members[id]));
        let is_successor = old.is_some_and(|(old, it)| old != id || it.current.epoch == AWAY);
        if !is_successor && old.is_some_and(|(_, it)| it.profile == profile) {
            return Ok(());
        }
        if old.is_none() && self.members.len() >= MAX_MEMBERS {
            let message = format!("The group has its limit of {MAX_MEMBERS} members");
            return Err(ApiError::new(ErrorCode::GroupMaxSizeReached, message));
        }
        if is_successor && known.as_ref() != Some(id) && self.members.contains_key(id) {
            let message = "The member id and the instance id belong to two members";
            return Err(ApiError::new(ErrorCode::FencedInstanceId, message));
        }
        let before = old.map_or(0, |(id, it)| it.profile.size_bytes(id));
        if !admits(profile.size_bytes(id).saturating_sub(before)) {
            return Err(no_memory());
        }
        let asks_the_same = old.is_some_and(|(_, it)| it.profile.asks_the_same(&profile));
        match known
            .as_ref()
            .filter(|_| is_successor)
            .and_then(|old| self.remove(old))
        {
            Some(mut old) => {
                (old.current.epoch, old.current.previous_epoch) = (0, 0);
                self.edit(id, |member| *member = Member { profile, ..*old });
            }
            None => self.edit(id, |member| member.profile = profile),
        }
        match known.is_none() || is_successor {
            true => self.touch(id),
            false => _ = self.unstored.insert(Part::Profile(id.clone())),
        }
        if !asks_the_same {
            self.emptied_ms = None;
            self.forget_unused_patterns();
            self.raise_epoch();
        }
        Ok(())
    }

    /// Says whether the member's assignment has changed. `epoch` is the one that it believes in.
    pub(super) fn reconcile(
        &mut self,
        id: &Arc<str>,
        epoch: i32,
        owned: Option<&Partitions>,
        now: Now,
    ) -> bool {
        let (member, nothing) = (&self.members[id], Partitions::new());
        // The members of a share group have nothing to give up, and the index of holders is empty.
        let owned = owned.or((self.kind == Kind::Share).then_some(&nothing));
        let is_free = |key: &PartitionKey| !self.holders.contains_key(key);
        let target = (&*member.target, self.target_epoch);
        let Some(mut next) = member.current.step(target, owned, is_free) else {
            return false;
        };
        next.previous_epoch = epoch;
        let has_changed = !next.assigned.keys().eq(member.current.assigned.keys());
        self.edit(id, |member| {
            let is_revoking = next.state == Reconciliation::Revoking;
            member.step_deadline =
                is_revoking.then(|| now.uptime + member.profile.rebalance_timeout);
            member.current = next;
        });
        self.unstored.insert(Part::Current(id.clone()));
        has_changed
    }
}

fn stale(member: &Member) -> ErrorCode {
    match member.profile.classic {
        Some(_) => ErrorCode::IllegalGeneration,
        None => ErrorCode::StaleMemberEpoch,
    }
}
