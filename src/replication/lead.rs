//! What a leader does beyond Raft: its lease, the in-sync replicas, and moving members.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::group::{Core, Group};
use super::handover::Handover;
use super::timing::{ABDICATION, ELECTION_SPREAD, LEASE, PROMISE, SYNC_LAG, SYNC_SILENCE};
use super::wire::{Kind, RaftNote};
use super::{CatchUp, Fitness, Leadership, Members, Note, epoch_of, node_of, raft_id, store};
use crate::model::{LeaderEpoch, LogIndex, NodeId};
use crate::storage::Frame;

/// One term of leading. Times are uptimes.
pub struct Lead {
    pub term: u64,
    /// The term's first entry. Until it is applied, the state may lack what earlier leaders acknowledged.
    pub opening: Frame,
    since: Duration,
    lease_until: Duration,
    pub followers: BTreeMap<NodeId, Follower>,
    /// What was committed at the last heartbeat, which a follower must reach to stay in sync.
    pub sync_goal: u64,
    pub handover: Option<Handover>,
    pub failed_handover_at: Option<Duration>,
    pub has_been_ready: bool,
    /// The damaged follower whose turn it is to start again, and until when.
    pub mending: Option<(NodeId, Duration)>,
    /// Whether a write waits for more copies than a majority.
    is_counting_copies: bool,
    had_lease: bool,
    reported: Option<Leadership>,
}

#[derive(Default)]
pub struct Follower {
    heard_at: Duration,
    /// When the last heartbeat that it answered was sent.
    vouched_at: Option<Duration>,
    caught_up_at: Option<Duration>,
    /// Since when it has been in sync and fit, if it is.
    pub steady_since: Duration,
    pub fitness: Fitness,
    /// The leader's last entry when this follower came in touch, or lost its files.
    pub backlog_end: Option<u64>,
    /// It has committed another entry than the leader has here.
    pub diverged_at: Option<u64>,
}

impl Follower {
    pub fn is_heard(&self, now: Duration) -> bool {
        now < self.heard_at + SYNC_SILENCE
    }

    pub fn is_in_sync(&self, now: Duration) -> bool {
        let is_recent = |caught_up_at| now < caught_up_at + SYNC_LAG;
        self.is_heard(now) && self.caught_up_at.is_some_and(is_recent)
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
        self.step(|core| {
            let (header, term) = (&frame.header, core.lead.as_ref().map(|lead| lead.term));
            assert_eq!(
                term.map(epoch_of),
                Some(header.term),
                "a replica writes without leading"
            );
            let next_index = core.raft.raft_log.last_index() + 1;
            assert_eq!(
                header.index.0, next_index,
                "an entry does not follow the last"
            );
            core.propose(frame);
        });
    }

    /// How many voters are in sync, and how many there are. The voters that an unclean election
    /// put out count until they are back.
    pub fn in_sync_count(&self) -> (usize, usize) {
        let core = self.core.borrow();
        let in_sync = self.in_sync(&core, self.host.scheduler.uptime()).count();
        let (voters, wanted) = (core.members.voters.len(), core.assignment.replicas.len());
        match voters < wanted && self.has_leapt() {
            true => (in_sync, wanted),
            false => (in_sync, voters),
        }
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

    pub(super) fn in_sync<'a>(
        &'a self,
        core: &'a Core,
        now: Duration,
    ) -> impl Iterator<Item = NodeId> {
        core.members.voters.iter().copied().filter(move |&node| {
            let lead = core.lead.as_ref();
            lead.is_some_and(|lead| node == self.host.node || lead.is_in_sync(node, now))
        })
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
            failed_handover_at: None,
            has_been_ready: false,
            mending: None,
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
            core.follow.unled_since = now + PROMISE;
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
        let has_lost_entries = note.last_index < progress.matched && (note.is_blank || note.reject);
        if has_lost_entries {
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
        if has_lost_entries || !follower.is_heard(now) {
            follower.backlog_end = None;
        }
        follower.backlog_end.get_or_insert(last_index);
        if !follower.is_in_sync(now) {
            (follower.steady_since, follower.caught_up_at) = (now, None);
        }
        follower.heard_at = now;
        if note.kind == Kind::HeartbeatResponse {
            follower.fitness = note.fitness();
        } else if note.is_leaving && follower.fitness == Fitness::Fit {
            follower.fitness = Fitness::Unready;
        }
        if follower.fitness != Fitness::Fit {
            follower.steady_since = now;
        }
        if note.is_blank {
            follower.caught_up_at = None;
        } else if matched >= lead.sync_goal
            && (follower.caught_up_at.is_some() || !note.is_erasing())
        {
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
            assert!(time <= now, "a lease outlasts the promises behind it");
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
        let Some(lead) = &core.lead else { return };
        if lead.reported.is_none() {
            self.report(core, self.host.scheduler.uptime());
        }
        self.call_successor(core);
    }

    pub(super) fn tick_lead(&self, core: &mut Core, now: Duration, is_heartbeat: bool) {
        self.renew_lease(core, now);
        let has_failed_over = self.expire_handover(core, now);
        let Some(lead) = &mut core.lead else { return };
        if has_failed_over || now >= lead.lease_until + ABDICATION {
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
        self.choose_follower_to_mend(core, now);
        core.raft.bcast_heartbeat();
        // One that has just caught up is noted as behind by the very answer that says so.
        let swept = self.log.swept_through().0;
        let is_behind =
            |id: &u64| (core.raft.prs().get(*id)).is_some_and(|it| it.next_idx <= swept);
        for id in (core.raft.store().behind.take().into_iter()).filter(is_behind) {
            self.send_to(
                core,
                node_of(id),
                Note::CatchUp(CatchUp::Behind),
                Vec::new(),
            );
        }
        self.move_members(core, now);
        self.review_lead(core, now);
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
            let changed = core.members.voters_changed_in(&next);
            assert!(changed <= 1, "two majorities of a group may share no voter");
            self.propose_members(core, &next);
        }
    }

    pub(super) fn propose_members(&self, core: &mut Core, members: &Members) {
        let header = store::opening_frame(core.raft.term, self.log.accepted()).header;
        core.propose(&Frame::new(
            header,
            members.encode(),
            bytes::Bytes::new(),
            0,
        ));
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

    pub fn matched(&self, node: NodeId) -> u64 {
        let progress = self.raft.prs().get(raft_id(node));
        progress.map_or(0, |progress| progress.matched)
    }
}
