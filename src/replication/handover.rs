//! When a leader gives its lead away, and to whom.
//!
//! Unasked, the lead moves only to a replica that is fitter, or is fit and preferred. So a group
//! whose replicas are all unwell keeps the leader that it has.

use std::rc::Rc;
use std::time::Duration;

use super::group::{Core, Group};
use super::lead::Follower;
use super::timing::{HANDOVER, REBALANCE};
use super::{Fitness, raft_id};
use crate::model::NodeId;

pub struct Handover {
    to: NodeId,
    deadline: Duration,
    /// From then on the successor may be elected at any moment, so the lease is void for good.
    pub is_called: bool,
}

impl Group {
    /// Begins a handover, to the given voter or to the best. Says whether one is under way.
    pub(super) fn hand_over(self: &Rc<Self>, to: Option<NodeId>) -> bool {
        let worst = match self.fitness() {
            Fitness::Leaving => Fitness::Damaged,
            _ => Fitness::Fit,
        };
        self.step(|core| self.begin_handover(core, to, worst, self.host.scheduler.uptime()))
    }

    fn begin_handover(
        &self,
        core: &mut Core,
        to: Option<NodeId>,
        worst: Fitness,
        now: Duration,
    ) -> bool {
        let Some(lead) = &core.lead else {
            return false;
        };
        let may_take = |&(node, follower): &(&NodeId, &Follower)| {
            to.is_none_or(|to| to == *node)
                && core.members.voters.contains(node)
                && follower.is_in_sync(now)
                && follower.fitness <= worst
        };
        let rank = |&(node, follower): &(&NodeId, &Follower)| {
            let place = core.assignment.replicas.iter().position(|it| it == node);
            let lags = core.matched(*node) < lead.sync_goal;
            (follower.fitness, place.is_none(), lags, place)
        };
        let best = lead.followers.iter().filter(may_take).min_by_key(rank);
        if let Some(to) = best.map(|(node, _)| *node)
            && let Some(lead) = &mut core.lead
        {
            lead.handover.get_or_insert(Handover {
                to,
                deadline: now + HANDOVER,
                is_called: false,
            });
        }
        let is_under_way = core.lead.as_ref().is_some_and(|it| it.handover.is_some());
        self.advance_lead(core);
        is_under_way
    }

    /// Has the successor stand, once it has the whole log.
    pub(super) fn call_successor(&self, core: &mut Core) {
        let (certain, last_index) = (core.certain_index(), core.raft.raft_log.last_index());
        let Some(handover) = core.lead.as_mut().and_then(|lead| lead.handover.as_mut()) else {
            return;
        };
        // Every write in flight is answered first, so that a handover fails none.
        let is_answered = certain == last_index || self.is_hung();
        let successor = core.raft.prs().get(raft_id(handover.to));
        if !handover.is_called
            && is_answered
            && successor.is_some_and(|to| to.matched == last_index)
        {
            handover.is_called = true;
            core.raft.send_timeout_now(raft_id(handover.to));
            self.version.update(|version| version + 1);
        }
    }

    fn is_hung(&self) -> bool {
        self.own_fitness.get().max(self.host.disk_fitness.get()) == Fitness::Hung
    }

    /// Gives up a handover that is overdue. Says whether the leader must step down all the same.
    pub(super) fn expire_handover(&self, core: &mut Core, now: Duration) -> bool {
        let Some(lead) = &mut core.lead else {
            return false;
        };
        let Some(overdue) = lead.handover.take_if(|handover| now >= handover.deadline) else {
            return false;
        };
        lead.failed_handover_at = Some(now);
        // What its successor lacks may be on the disk that hangs.
        overdue.is_called || self.is_hung()
    }

    /// Begins the handover that is due, if one is.
    pub(super) fn review_lead(&self, core: &mut Core, now: Duration) {
        let Some(lead) = &mut core.lead else { return };
        let fitness = self.fitness();
        lead.has_been_ready |= fitness != Fitness::Unready;
        // Each attempt holds up writes.
        let rest = match fitness {
            Fitness::Fit => 6 * REBALANCE,
            _ => HANDOVER,
        };
        if lead.handover.is_some() || lead.failed_handover_at.is_some_and(|at| now < at + rest) {
            return;
        }
        let worst = match fitness {
            Fitness::Ailing | Fitness::Damaged => Some(Fitness::Fit),
            // A full disk may be what keeps it from making its key index.
            Fitness::Unready if self.host.disk_fitness.get() == Fitness::Ailing => {
                Some(Fitness::Fit)
            }
            // One that falls behind later does so under a load that would follow the lead.
            Fitness::Unready if !lead.has_been_ready => Some(Fitness::Fit),
            // Followers that are behind with applying stay so for as long as it passes writes on.
            Fitness::Hung if core.can_elect_without_leader(now) => Some(Fitness::Unready),
            _ => None,
        };
        if !worst.is_some_and(|worst| self.begin_handover(core, None, worst, now))
            && fitness < Fitness::Hung
        {
            self.rebalance(core, now);
        }
    }

    fn rebalance(&self, core: &mut Core, now: Duration) {
        let Some(lead) = &core.lead else { return };
        let (wanted, members) = (&core.assignment.replicas, &core.members);
        if core.assignment.version < members.version || !core.proposed_members.is_empty() {
            return;
        }
        let is_steady = |node: &&NodeId| {
            let follower = lead.followers.get(node);
            follower.is_some_and(|it| it.is_in_sync(now) && now >= it.steady_since + REBALANCE)
        };
        if let Some(&preferred) = wanted.first().filter(is_steady) {
            self.begin_handover(core, Some(preferred), Fitness::Fit, now);
        } else if !wanted.contains(&self.host.node)
            && wanted.iter().all(|node| members.voters.contains(node))
        {
            // The move cannot end while it leads.
            let is_taker = |node: &&NodeId| {
                let follower = lead.followers.get(node);
                follower.is_some_and(|it| it.is_in_sync(now) && it.fitness == Fitness::Fit)
            };
            match wanted.iter().find(is_taker).copied() {
                Some(to) => self.begin_handover(core, Some(to), Fitness::Fit, now),
                None if self.fitness() == Fitness::Ailing => {
                    let first = wanted.first().copied();
                    self.begin_handover(core, first, Fitness::Ailing, now)
                }
                None => false,
            };
        }
    }
}

impl Core {
    /// A leader whose disk hangs cannot vote for its successor. Until others can, it still serves reads.
    fn can_elect_without_leader(&self, now: Duration) -> bool {
        let followers = self.lead.iter().flat_map(|lead| &lead.followers);
        let able = followers.filter(|(node, it)| {
            self.members.voters.contains(node) && it.is_in_sync(now) && it.fitness < Fitness::Hung
        });
        able.count() > self.members.voters.len() / 2
    }
}
