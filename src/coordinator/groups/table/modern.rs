//! The heartbeats of consumer groups and share groups.

use std::sync::Arc;

use super::{Entry, Table, Topics};
use crate::coordinator::Now;
use crate::coordinator::groups::membership::Membership;
use crate::coordinator::groups::modern::{
    Assigned, Group, Heartbeat, Kind, Matches, Solution, Ticket,
};
use crate::model::{ApiError, ErrorCode, Excerpt};

impl Table {
    pub fn modern(&self, id: &str) -> Option<&Group> {
        match &self.entries.get(id)?.membership {
            Membership::Modern(group) => Some(group),
            Membership::Classic(_) => None,
        }
    }

    /// Says why, if there is no such group.
    pub fn of_kind(&self, id: &str, kind: Kind) -> Result<&Group, ApiError> {
        let group = self.modern(id).filter(|group| group.kind() == kind);
        group.ok_or_else(|| {
            let message = match self.entries.contains_key(id) {
                true => format!("Group {} is not a {} group.", Excerpt(id), kind.name()),
                false => format!("Group {} not found.", Excerpt(id)),
            };
            ApiError::new(ErrorCode::GroupIdNotFound, message)
        })
    }

    /// The first half of a heartbeat. A member that joins creates the group, or converts a classic one.
    pub fn admit(
        &mut self,
        id: &str,
        beat: &Heartbeat,
        topics: &impl Topics,
        now: Now,
    ) -> Result<(), ApiError> {
        let (mut group, grown) = match self.entries.get(id).map(|entry| &entry.membership) {
            None if beat.epoch == 0 => (Group::new(beat.kind), Entry::bytes(id)),
            Some(Membership::Classic(old)) if beat.epoch == 0 && beat.kind == Kind::Consumer => {
                let group = Group::upgraded(old.roster(), topics, now)?;
                let grown = group.size_bytes().saturating_sub(old.size_bytes());
                (group, grown)
            }
            _ => {
                let admits = self.admission(id, 0, now);
                return self.change_group(id, beat.kind, |group| group.admit(beat, admits, now));
            }
        };
        group.admit(beat, self.admission(id, grown, now), now)?;
        self.replace(id, Membership::Modern(group));
        self.after_change(id);
        Ok(())
    }

    pub fn resolve(
        &mut self,
        id: &str,
        member_and_pattern: (&str, Arc<str>),
        matches: Matches,
        now: Now,
    ) -> Result<(), ApiError> {
        let admits = self.admission(id, 0, now);
        self.change_group(id, Kind::Consumer, |it| {
            it.resolve(member_and_pattern, matches, admits)
        })
    }

    pub fn install(
        &mut self,
        id: &str,
        ticket: Ticket,
        solution: Solution,
        now: Now,
    ) -> Result<(), ApiError> {
        let admits = self.admission(id, 0, now);
        let Some(kind) = self.modern(id).map(Group::kind) else {
            return Ok(());
        };
        self.change_group(id, kind, |group| group.install(ticket, solution, admits))
    }

    /// The second half of a heartbeat.
    pub fn answer(&mut self, id: &str, beat: &Heartbeat, now: Now) -> Result<Assigned, ApiError> {
        self.change_group(id, beat.kind, |group| group.answer(beat, now))
    }

    /// A heartbeat with a negative epoch.
    pub fn depart(
        &mut self,
        id: &str,
        beat: &Heartbeat,
        topics: &impl Topics,
        now: Now,
    ) -> Result<(), ApiError> {
        self.change_group(id, beat.kind, |group| group.leave(beat, now))?;
        self.after_departures(id, topics, now);
        Ok(())
    }

    pub(super) fn modern_mut(&mut self, id: &str) -> Option<&mut Group> {
        match &mut self.entries.get_mut(id)?.membership {
            Membership::Modern(group) => Some(group),
            Membership::Classic(_) => None,
        }
    }

    /// Says whether the group may grow by some bytes, on top of `grown`.
    pub(super) fn admission<'a>(
        &self,
        id: &'a str,
        grown: usize,
        now: Now,
    ) -> impl FnOnce(usize) -> bool + use<'a> {
        let quota = self.quota.clone();
        move |bytes| quota.admits(id, grown + bytes, now.uptime)
    }

    /// Most heartbeats only renew a session, and then the other members are not looked at.
    fn change_group<T>(
        &mut self,
        id: &str,
        kind: Kind,
        change: impl FnOnce(&mut Group) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        self.of_kind(id, kind)?;
        let group = self.modern_mut(id).expect("it was just found");
        let outcome = change(group);
        if group.has_unstored() {
            self.after_change(id);
        }
        outcome
    }
}
