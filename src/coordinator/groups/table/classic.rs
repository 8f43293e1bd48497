//! The requests of the classic protocol, which may also be for a consumer group.

use super::{Entry, Table, Topics};
use crate::coordinator::Now;
use crate::coordinator::groups::classic::Group;
use crate::coordinator::groups::member::{Identity, Join, Joined, Sync, Synced, Waiter, answer};
use crate::coordinator::groups::membership::Membership;
use crate::coordinator::groups::modern::{ClassicJoin, Kind};
use crate::model::ErrorCode;

impl Table {
    /// Whether a classic member joins the group with [`Table::admit_classic`].
    pub fn has_modern_consumers(&self, id: &str) -> bool {
        (self.modern(id)).is_some_and(|it| it.kind() == Kind::Consumer && !it.is_empty())
    }

    pub fn join(&mut self, id: &str, join: Join, waiter: Waiter<Joined>, now: Now) {
        let known = self.entries.get(id).map(|entry| &entry.membership);
        let growth = match known {
            Some(Membership::Classic(group)) => group.growth_bytes(&join),
            Some(Membership::Modern(group)) if group.kind() == Kind::Share || !group.is_empty() => {
                return answer(waiter, Err(ErrorCode::InconsistentGroupProtocol));
            }
            _ if join.identity.member.is_empty() => Entry::bytes(id) + join.size_bytes(),
            _ => return answer(waiter, Err(ErrorCode::UnknownMemberId)),
        };
        if !self.quota.admits(id, growth, now.uptime) {
            return answer(waiter, Err(ErrorCode::GroupMaxSizeReached));
        }
        if let Some(Membership::Classic(group)) = self.membership(id) {
            group.join(join, waiter, now);
        } else {
            let mut group = Group::default();
            group.join(join, waiter, now);
            if !group.is_idle() {
                self.replace(id, Membership::Classic(group));
            }
        }
        self.after_change(id);
    }

    /// The first half of a join to a consumer group. Targets are computed between the two.
    pub fn admit_classic(
        &mut self,
        id: &str,
        join: &Join,
        topics: &impl Topics,
        now: Now,
    ) -> Result<ClassicJoin, ErrorCode> {
        let admits = self.admission(id, 0, now);
        let group = self.modern_mut(id).ok_or(ErrorCode::UnknownMemberId)?;
        let admitted = group.admit_classic(join, topics, admits, now);
        // It may have taken the place of the last member that was not classic.
        self.after_departures(id, topics, now);
        admitted
    }

    pub fn answer_classic(
        &mut self,
        id: &str,
        join: ClassicJoin,
        now: Now,
    ) -> Result<Joined, ErrorCode> {
        let group = self.modern_mut(id).ok_or(ErrorCode::RebalanceInProgress)?;
        let joined = group.answer_classic(join, now);
        self.after_change(id);
        joined
    }

    pub fn sync(
        &mut self,
        id: &str,
        sync: Sync,
        waiter: Waiter<Synced>,
        topics: &impl Topics,
        now: Now,
    ) {
        let admits = self.admission(id, 0, now);
        match self.membership(id) {
            None => return answer(waiter, Err(ErrorCode::UnknownMemberId)),
            Some(Membership::Modern(group)) => {
                answer(waiter, group.sync_classic(&sync, topics, now))
            }
            Some(Membership::Classic(group)) => {
                let assigned: usize = sync.assignments.iter().map(|(_, bytes)| bytes.len()).sum();
                // A group of ordinary members must be able to rebalance when the quota is full.
                if !admits(assigned.saturating_sub(group.size_bytes())) {
                    return answer(waiter, Err(ErrorCode::GroupMaxSizeReached));
                }
                group.sync(sync, waiter, now);
            }
        }
        self.after_change(id);
    }

    pub fn heartbeat(
        &mut self,
        id: &str,
        identity: &Identity,
        generation: i32,
        now: Now,
    ) -> Result<(), ErrorCode> {
        match self.membership(id).ok_or(ErrorCode::UnknownMemberId)? {
            Membership::Classic(group) => group.heartbeat(identity, generation, now),
            Membership::Modern(group) => {
                let outcome = group.heartbeat_classic(identity, generation, now);
                // It has a deadline for its join now.
                outcome.inspect_err(|_| self.after_change(id))
            }
        }
    }

    pub fn leave(
        &mut self,
        id: &str,
        leavers: &[Identity],
        topics: &impl Topics,
        now: Now,
    ) -> Vec<Result<(), ErrorCode>> {
        let results = match self.membership(id) {
            Some(Membership::Classic(group)) => group.leave(leavers, now),
            Some(Membership::Modern(group)) if group.kind() == Kind::Consumer => {
                group.dismiss(leavers, now)
            }
            _ => return vec![Err(ErrorCode::UnknownMemberId); leavers.len()],
        };
        self.after_departures(id, topics, now);
        results
    }

    fn membership(&mut self, id: &str) -> Option<&mut Membership> {
        Some(&mut self.entries.get_mut(id)?.membership)
    }
}
