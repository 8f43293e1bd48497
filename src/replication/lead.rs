//! What a leader does beyond Raft: its lease, the in-sync replicas, moving members, and handing over.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::group::{Core, Group};
use super::timing::{
    ABDICATION, ELECTION_SPREAD, HANDOVER, LEASE, PROMISE, REBALANCE, SYNC_LAG, SYNC_SILENCE,
};
use super::wire::{Kind, RaftNote};
use super::{CatchUp, Leadership, Note, epoch_of, node_of, raft_id, store};
use crate::model::{LeaderEpoch, LogIndex, NodeId};
use crate::storage::Frame;

/// One term of leading. Times are uptimes.
pub struct Lead {
    term: u64,
    /// The term's first entry. Until it is applied, the state may lack what earlier leaders acknowledged.
    pub opening: Frame,
    since: Duration,
    lease_until: Duration,
    followers: BTreeMap<NodeId, Follower>,
    /// What was committed at the last heartbeat, which a follower must reach to stay in sync.
    sync_goal: u64,
    handover: Option<Handover>,
    /// No handover is begun unasked before this, after one that failed.
    rebalance_at: Duration,
    /// Whether a write waits for more copies than a majority.
    is_counting_copies: bool,
    had_lease: bool,
    reported: Option<Leadership>,
}

#[derive(Default)]
struct Follower {
    heard_at: Duration,
    /// When the last heartbeat that it answered was sent.
    vouched_at: Option<Duration>,
    caught_up_at: Option<Duration>,
    in_sync_since: Duration,
    is_leaving: bool,
}

struct Handover {
    to: NodeId,
    deadline: Duration,
    /// From then on the successor may be elected at any moment, so the lease is void for good.
    is_called: bool,
}

impl Follower {
    fn is_in_sync(&self, now: Duration) -> bool {
        let is_recent = |caught_up_at| now < caught_up_at + SYNC_LAG;
        now < self.heard_at + SYNC_SILENCE && self.caught_up_at.is_some_and(is_recent)
    }
}

impl Lead {
    pub fn has_lease(&self, now: Duration) -> bool {
        now < self.lease_until && !self.handover.as_ref().is_some_and(|h| h.is_called)
    }

    pub fn needs_tick(&self, now: Duration) -> bool {
        self.handover.is_some() || self.had_lease != self.has_lease(now)
    }

    fn is_in_sync(&self, node: NodeId, now: Duration) -> bool {
        self.followers
            .get(&node)
            .is_some_and(|follower| follower.is_in_sync(now))
    }
}

impl Group {
    /// The epoch in which this replica takes writes, given the last entry that has been applied.
    pub fn writing_epoch(&self, applied: LogIndex) -> Option<LeaderEpoch> {
        self.epoch_if(applied, |lead| lead.handover.is_none())
    }

    /// The epoch in which it serves reads, which no other replica can be doing.
    pub fn reading_epoch(&self, applied: LogIndex) -> Option<LeaderEpoch> {
        self.epoch_if(applied, |lead| lead.has_lease(self.host.scheduler.uptime()))
    }

    /// Whether it is still the leader that it was in this epoch.
    pub fn leads_in(&self, epoch: LeaderEpoch) -> bool {
        self.epoch_if(LogIndex(u64::MAX), |_| true) == Some(epoch)
    }

    fn epoch_if(&self, applied: LogIndex, test: impl Fn(&Lead) -> bool) -> Option<LeaderEpoch> {
        let core = self.core.borrow();
        let lead = core.lead.as_ref().filter(|lead| test(lead))?;
        (applied >= lead.opening.header.index).then(|| epoch_of(lead.term))
    }

    /// Appends the frame that follows the log's last, under the [`Self::writing_epoch`].
    pub fn propose(self: &Rc<Self>, frame: &Frame) {
        self.step(|core| core.propose(frame));
    }

    /// How many voters are in sync, and how many there are.
    pub fn in_sync_count(&self) -> (usize, usize) {
        let core = self.core.borrow();
        let in_sync = self.in_sync(&core, self.host.scheduler.uptime()).count();
        (in_sync, core.members.voters.len())
    }

    /// Whether `count` voters, or all there are, have a committed entry. Until they do, each
    /// acknowledgement is news.
    pub fn has_copies(&self, index: LogIndex, count: usize) -> bool {
        let core = &mut *self.core.borrow_mut();
        let voters = &core.members.voters;
        let has_it = |node: &&NodeId| core.matched(**node) >= index.0;
        let count = count.min(voters.len());
        let is_met = count <= voters.len() / 2 + 1 || voters.iter().filter(has_it).count() >= count;
        if let Some(lead) = core.lead.as_mut().filter(|_| !is_met) {
            lead.is_counting_copies = true;
        }
        is_met
    }

    /// The last entry that every follower in touch has. Sweeping past it would cost one a catch-up.
    pub fn replicated_through(&self) -> LogIndex {
        let (core, now) = (self.core.borrow(), self.host.scheduler.uptime());
        let is_in_touch = |node: &NodeId| {
            core.lead.as_ref().is_some_and(|lead| {
                let heard_at = lead.followers.get(node).map_or(lead.since, |f| f.heard_at);
                now < heard_at + SYNC_LAG
            })
        };
        let others = core.members.all().filter(|&node| node != self.host.node);
        let matched = others.filter(is_in_touch).map(|node| core.matched(node));
        LogIndex(matched.min().unwrap_or(u64::MAX))
    }

    pub(super) fn leadership(&self) -> Option<Leadership> {
        self.core.borrow().lead.as_ref()?.reported.clone()
    }

    fn in_sync<'a>(&'a self, core: &'a Core, now: Duration) -> impl Iterator<Item = NodeId> {
        core.members.voters.iter().copied().filter(move |&node| {
            let lead = core.lead.as_ref();
            lead.is_some_and(|lead| node == self.host.node || lead.is_in_sync(node, now))
        })
    }

    /// Begins a handover, to the given voter or to the best. Says whether one is under way.
    pub(super) fn hand_over(self: &Rc<Self>, to: Option<NodeId>) -> bool {
        self.step(|core| self.begin_handover(core, to, self.host.scheduler.uptime()))
    }

    fn begin_handover(&self, core: &mut Core, to: Option<NodeId>, now: Duration) -> bool {
        let Some(lead) = &mut core.lead else {
            return false;
        };
        let is_fit = |node: &NodeId| {
            let follower = lead.followers.get(node);
            to.is_none_or(|to| to == *node)
                && core.members.voters.contains(node)
                && follower.is_some_and(|follower| follower.is_in_sync(now) && !follower.is_leaving)
        };
        if lead.handover.is_none()
            && let Some(to) = core.assignment.replicas.iter().copied().find(is_fit)
        {
            lead.handover = Some(Handover {
                to,
                deadline: now + HANDOVER,
                is_called: false,
            });
        }
        let is_under_way = lead.handover.is_some();
        self.advance_lead(core);
        is_under_way
    }

    /// Starts or ends a [`Lead`], as Raft's role has changed.
    pub(super) fn note_role(&self, core: &mut Core) {
        let term = (core.raft.state == StateRole::Leader).then_some(core.raft.term);
        if term == core.lead.as_ref().map(|lead| lead.term) {
            return;
        }
        self.end_lead(core);
        let Some(term) = term else { return };
        let now = self.host.scheduler.uptime();
        core.lead = Some(Lead {
            term,
            opening: store::opening_frame(term, self.log.accepted()),
            since: now,
            lease_until: now,
            followers: BTreeMap::new(),
            sync_goal: core.raft.raft_log.last_index(),
            handover: None,
            rebalance_at: now,
            is_counting_copies: false,
            had_lease: false,
            reported: None,
        });
        core.raft.bcast_heartbeat();
        self.renew_lease(core, now);
    }

    pub(super) fn end_lead(&self, core: &mut Core) {
        if core.lead.take().is_some() {
            let now = self.host.scheduler.uptime();
            core.follow.election_at = now + PROMISE + self.jitter(ELECTION_SPREAD);
            self.version.update(|version| version + 1);
            self.host.note_change();
        }
    }

    pub(super) fn hear_follower(
        &self,
        core: &mut Core,
        from: NodeId,
        note: &RaftNote,
        now: Duration,
    ) {
        let (id, last_index) = (raft_id(from), core.raft.raft_log.last_index());
        let lead = core.lead.as_mut().filter(|lead| lead.term == note.term);
        let (Some(lead), Some(progress)) = (lead, core.raft.mut_prs().get_mut(id)) else {
            return;
        };
        // A heartbeat's answer may have been overtaken by a later acknowledgement, and prove nothing.
        if note.last_index < progress.matched && (note.is_blank || note.reject) {
            // It has lost entries that it had, with its disk.
            progress.matched = 0;
            progress.become_probe();
            progress.next_idx = note.last_index + 1;
        }
        if (progress.matched + 1..=last_index).contains(&note.certain_index) {
            // It got those by a catch-up. Committed entries are the same everywhere.
            let ack = Message {
                msg_type: MessageType::MsgAppendResponse,
                from: id,
                term: note.term,
                index: note.certain_index,
                ..Message::default()
            };
            core.raft.step(ack).ok();
        }

        let matched = core
            .raft
            .prs()
            .get(id)
            .map_or(0, |progress| progress.matched);
        let follower = lead.followers.entry(from).or_default();
        if !follower.is_in_sync(now) {
            (follower.in_sync_since, follower.caught_up_at) = (now, None);
        }
        (follower.heard_at, follower.is_leaving) = (now, note.is_leaving);
        if note.is_blank {
            follower.caught_up_at = None;
        } else if matched >= lead.sync_goal {
            follower.caught_up_at = Some(now);
        }
        if std::mem::take(&mut lead.is_counting_copies) {
            self.version.update(|version| version + 1);
        }
        if note.kind == Kind::HeartbeatResponse {
            let sent_at = Duration::from_micros(note.stamp).min(now);
            follower.vouched_at = follower.vouched_at.max(Some(sent_at));
            self.renew_lease(core, now);
        }
    }

    fn renew_lease(&self, core: &mut Core, now: Duration) {
        let Some(lead) = &mut core.lead else { return };
        let voters = &core.members.voters;
        let vouched_at = |node: &NodeId| match *node == self.host.node {
            true => Some(now),
            false => lead.followers.get(node)?.vouched_at,
        };
        let has_majority = |&time: &Duration| {
            let since = voters.iter().filter(|node| vouched_at(node) >= Some(time));
            since.count() > voters.len() / 2
        };
        if let Some(time) = voters
            .iter()
            .filter_map(vouched_at)
            .filter(has_majority)
            .max()
        {
            lead.lease_until = lead.lease_until.max(time + LEASE);
        }
        self.note_lease(lead, now);
    }

    fn note_lease(&self, lead: &mut Lead, now: Duration) {
        let has_lease = lead.has_lease(now);
        if std::mem::replace(&mut lead.had_lease, has_lease) != has_lease {
            self.version.update(|version| version + 1);
        }
    }

    /// Does at once what need not wait for a tick.
    pub(super) fn advance_lead(&self, core: &mut Core) {
        self.note_role(core);
        let (certain, last_index) = (core.certain_index(), core.raft.raft_log.last_index());
        let Some(lead) = &core.lead else { return };
        if lead.reported.is_none() {
            self.report(core, self.host.scheduler.uptime());
        }
        // Every write in flight is answered first, so that a handover fails none.
        if let Some(handover) = core.lead.as_mut().and_then(|lead| lead.handover.as_mut())
            && !handover.is_called
            && certain == last_index
            && core
                .raft
                .prs()
                .get(raft_id(handover.to))
                .is_some_and(|to| to.matched == last_index)
        {
            handover.is_called = true;
            core.raft.send_timeout_now(raft_id(handover.to));
            self.version.update(|version| version + 1);
        }
    }

    pub(super) fn tick_lead(&self, core: &mut Core, now: Duration, is_heartbeat: bool) {
        self.renew_lease(core, now);
        let Some(lead) = &mut core.lead else { return };
        let overdue = lead.handover.take_if(|handover| now >= handover.deadline);
        if overdue.is_some() {
            lead.rebalance_at = now + 6 * REBALANCE;
        }
        if overdue.is_some_and(|handover| handover.is_called)
            || now >= lead.lease_until + ABDICATION
        {
            let term = core.raft.term;
            return core.raft.become_follower(term, 0);
        }
        if !is_heartbeat {
            return;
        }
        lead.sync_goal = core
            .raft
            .raft_log
            .committed
            .max(lead.opening.header.index.0);
        if std::mem::take(&mut lead.is_counting_copies) {
            self.version.update(|version| version + 1);
        }
        core.raft.bcast_heartbeat();
        for id in core.raft.store().behind.take() {
            self.send_to(
                core,
                node_of(id),
                Note::CatchUp(CatchUp::Behind),
                Vec::new(),
            );
        }
        self.move_members(core, now);
        self.rebalance(core, now);
        self.report(core, now);
    }

    fn move_members(&self, core: &mut Core, now: Duration) {
        let Some(lead) = &core.lead else { return };
        let is_settled =
            core.proposed_members.is_empty() && core.certain_index() >= lead.opening.header.index.0;
        let is_done = core.members.is_final && core.members.version == core.assignment.version;
        if is_done || !is_settled || lead.handover.is_some() {
            return;
        }
        let is_in_sync = |node| node == self.host.node || lead.is_in_sync(node, now);
        if let Some(next) = core
            .members
            .step_towards(&core.assignment, self.host.node, is_in_sync)
        {
            let header = store::opening_frame(lead.term, self.log.accepted()).header;
            core.propose(&Frame::new(header, next.encode(), bytes::Bytes::new(), 0));
        }
    }

    fn rebalance(&self, core: &mut Core, now: Duration) {
        let Some(lead) = core.lead.as_ref().filter(|lead| now >= lead.rebalance_at) else {
            return;
        };
        let (wanted, members) = (&core.assignment.replicas, &core.members);
        if core.assignment.version < members.version || !core.proposed_members.is_empty() {
            return;
        }
        let is_steady = |node: &&NodeId| {
            let follower = lead.followers.get(node);
            follower.is_some_and(|follower| now >= follower.in_sync_since + REBALANCE)
        };
        if let Some(&preferred) = wanted.first().filter(is_steady) {
            self.begin_handover(core, Some(preferred), now);
        } else if !wanted.contains(&self.host.node)
            && wanted.iter().all(|node| members.voters.contains(node))
        {
            self.begin_handover(core, None, now);
        }
    }

    /// Tells the shard what to tell the cluster, once this leader can serve.
    fn report(&self, core: &mut Core, now: Duration) {
        let Some(lead) = &core.lead else { return };
        let is_serving = lead.has_lease(now) && core.certain_index() >= lead.opening.header.index.0;
        let is_news = match &lead.reported {
            Some(old) => {
                old.members != core.members
                    || !self.in_sync(core, now).eq(old.in_sync.iter().copied())
            }
            None => is_serving,
        };
        if is_news {
            let leadership = Leadership {
                epoch: epoch_of(lead.term),
                in_sync: self.in_sync(core, now).collect(),
                members: core.members.clone(),
            };
            core.lead
                .iter_mut()
                .for_each(|lead| lead.reported = Some(leadership.clone()));
            self.host.note_change();
        }
    }
}

impl Core {
    fn propose(&mut self, frame: &Frame) {
        if self.raft.append_entry(&mut [store::entry_of(frame)]) {
            self.raft.bcast_append();
        }
    }

    fn matched(&self, node: NodeId) -> u64 {
        let progress = self.raft.prs().get(raft_id(node));
        progress.map_or(0, |progress| progress.matched)
    }
}
