//! Messages from other replicas, and when a follower stands for election.
//!
//! The Raft crate panics on a message that cannot be, so each is checked before it gets there.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use raft::StateRole;
use raft::eraftpb::{Message, MessageType};

use super::fitness::Assurance;
use super::group::{Core, Group};
use super::timing::{ELECTION_RETRY, ELECTION_SPREAD, PROMISE, TICK};
use super::wire::{Kind, RaftNote};
use super::{raft_id, raft_term, store};
use crate::model::NodeId;
use crate::storage::Frame;

/// What a replica keeps while it does not lead. Times are uptimes.
#[derive(Default)]
pub struct Follow {
    pub is_blank: bool,
    pub silent_until: Duration,
    /// A leader's lease may count on this replica until then.
    pub promised_until: Duration,
    pub election_at: Duration,
    /// When a fit replica could first have stood, after the last leader.
    pub unled_since: Duration,
    /// Given to this candidate, and not counted yet.
    pub blank_votes: BTreeMap<NodeId, Message>,
    pub assurance: Assurance,
    /// The first election is tried at every tick until then, since the others may not be open yet.
    pub hurry_until: Duration,
    /// The last term in which it gave its own candidacy more time.
    pub waited_in: u64,
    pub has_heard: bool,
    /// Of the heartbeat being answered.
    pub stamp: u64,
    /// The term that the next two are about.
    pub term: u64,
    /// A blank replica has caught up once it has what the leader had when it first spoke.
    pub goal: u64,
    /// The log is known to match the leader's up to here.
    pub matched: u64,
}

impl Group {
    pub fn receive(self: &Rc<Self>, from: NodeId, note: RaftNote, frames: &[Frame]) {
        let now = self.host.scheduler.uptime();
        self.step(|core| {
            if self.is_open() && from != self.host.node && core.may_hear(&note, frames, now) {
                self.hear(core, from, note, frames, now);
            }
        });
    }

    fn hear(&self, core: &mut Core, from: NodeId, note: RaftNote, frames: &[Frame], now: Duration) {
        let is_from_leader = matches!(note.kind, Kind::Append | Kind::Heartbeat);
        let is_from_leader = is_from_leader && note.term >= core.raft.term;
        let is_answer = matches!(note.kind, Kind::AppendResponse | Kind::HeartbeatResponse);
        if is_answer && !self.check_lineage(core, from, &note) {
            return;
        }
        let mut message = Message {
            msg_type: note.kind.message_type(),
            from: raft_id(from),
            to: core.raft.id,
            term: note.term,
            log_term: note.log_term,
            index: note.index,
            commit: note.commit,
            commit_term: note.commit_term,
            reject: note.reject,
            reject_hint: note.reject_hint,
            entries: frames.iter().map(store::entry_of).collect(),
            ..Message::default()
        };
        if note.is_handover && note.kind == Kind::Vote {
            message.context = raft::CAMPAIGN_TRANSFER.into();
        }
        if is_from_leader {
            core.follow.hear_leader(&note, now);
            core.follow.election_at = core.follow.promised_until + self.jitter(ELECTION_SPREAD);
        }
        if note.kind == Kind::Heartbeat && is_from_leader {
            core.follow.assurance = note.assurance();
            if (note.disputed_entry()).is_some_and(|entry| self.yield_to(core, entry)) {
                return;
            }
        }
        if note.kind == Kind::Heartbeat {
            core.follow.stamp = note.stamp;
            // The leader may remember entries as ours that went with our disk.
            if core.follow.is_blank || note.commit > core.raft.raft_log.last_index() {
                message.commit = note.commit.min(core.follow.matched);
            }
        }
        let (sent_before, term_before) = (core.raft.msgs.len(), core.raft.term);
        let is_ballot = matches!(note.kind, Kind::PreVoteResponse | Kind::VoteResponse);
        if is_ballot && note.is_blank && !note.reject {
            core.follow.blank_votes.insert(from, message);
        } else {
            // An error only says that the message was of no use.
            core.raft.step(message).ok();
        }
        if is_ballot {
            core.count_blank_votes();
        }
        core.follow.has_heard |= note.kind == Kind::Vote;
        self.note_leap(core, term_before);

        let answers = &core.raft.msgs[sent_before..];
        let granted = |kind| {
            answers
                .iter()
                .filter(move |m| m.msg_type == kind && !m.reject)
        };
        if is_from_leader {
            let acked = granted(MessageType::MsgAppendResponse).map(|ack| ack.index);
            core.follow.matched = acked.fold(core.follow.matched, u64::max);
        }
        if granted(MessageType::MsgRequestVoteResponse).count() > 0 || note.kind == Kind::TimeoutNow
        {
            core.follow.election_at = now + PROMISE + self.jitter(ELECTION_SPREAD);
        }
        if is_answer {
            self.hear_follower(core, from, &note, now);
        }
        self.note_progress(core);
    }

    /// Acts on a longer, or more committed, log.
    pub(super) fn note_progress(&self, core: &mut Core) {
        let (follow, raft) = (&mut core.follow, &mut core.raft);
        let held = follow
            .matched
            .max(raft.raft_log.committed)
            .min(raft.raft_log.persisted);
        if follow.is_blank
            && follow.term == raft.term
            && raft.leader_id != 0
            && held >= follow.goal
            && self.raft_term_at(follow.goal) == follow.term
        {
            follow.is_blank = false;
            // It may have voted in this term before it lost its disk.
            raft.vote = raft.leader_id;
        }
        self.advance_lead(core);
    }

    pub(super) fn plan_first_election(&self, core: &mut Core, now: Duration, is_fresh: bool) {
        let is_preferred = core.assignment.replicas.first() == Some(&self.host.node);
        let is_alone = core.members.voters == [self.host.node];
        let follow = &mut core.follow;
        if is_alone || is_fresh && is_preferred {
            (follow.election_at, follow.promised_until) = (now, now);
            follow.hurry_until = now + PROMISE;
        } else {
            // The preferred replica gets a head start.
            let wait = ELECTION_SPREAD * u32::from(!is_preferred);
            follow.election_at = now + PROMISE + wait + self.jitter(ELECTION_SPREAD);
        }
    }

    pub(super) fn tick(self: &Rc<Self>, now: Duration, is_heartbeat: bool) {
        let is_due = {
            let core = self.core.borrow();
            match &core.lead {
                Some(lead) => is_heartbeat || lead.needs_tick(now),
                None => now >= core.follow.election_at,
            }
        };
        if is_due && self.is_open() {
            self.step(|core| match core.lead.is_some() {
                true => self.tick_lead(core, now, is_heartbeat),
                false => self.stand(core, now),
            });
        }
    }

    fn stand(&self, core: &mut Core, now: Duration) {
        // The votes that it has asked for may only be waiting for their disks.
        if core.raft.state == StateRole::Candidate && core.follow.waited_in != core.raft.term {
            core.follow.waited_in = core.raft.term;
            core.follow.election_at = now + ELECTION_RETRY + self.jitter(ELECTION_RETRY);
            return;
        }
        core.follow.election_at = match now < core.follow.hurry_until {
            true => now + TICK / 2,
            false => now + ELECTION_RETRY + self.jitter(ELECTION_RETRY),
        };
        let is_alone = core.members.voters == [self.host.node];
        let is_willing = (self.fitness().reluctance()).is_some_and(|wait| {
            is_alone || wait.is_zero() || now >= core.follow.unled_since + wait
        });
        if core.can_lead() && is_willing && now >= core.follow.promised_until {
            let hup = Message {
                msg_type: MessageType::MsgHup,
                ..Message::default()
            };
            core.raft.step(hup).ok();
        }
    }

    pub fn has_leader(&self) -> bool {
        let (core, now) = (self.core.borrow(), self.host.scheduler.uptime());
        match &core.lead {
            Some(lead) => lead.has_lease(now),
            None => core.raft.leader_id != 0 && now < core.follow.promised_until,
        }
    }

    pub(super) fn jitter(&self, at_most: Duration) -> Duration {
        Duration::from_micros(self.host.scheduler.random() % at_most.as_micros() as u64)
    }
}

impl Follow {
    fn hear_leader(&mut self, note: &RaftNote, now: Duration) {
        (self.has_heard, self.hurry_until) = (true, Duration::ZERO);
        (self.promised_until, self.unled_since) = (now + PROMISE, now + PROMISE);
        if self.term != note.term {
            (self.term, self.goal, self.matched) = (note.term, note.last_index, 0);
        }
    }
}

impl Core {
    /// A leader must start with its whole log durable.
    fn can_lead(&self) -> bool {
        let log = &self.raft.raft_log;
        !self.follow.is_blank && self.raft.promotable() && log.persisted == log.last_index()
    }

    fn may_hear(&self, note: &RaftNote, frames: &[Frame], now: Duration) -> bool {
        if now < self.follow.silent_until || !(1..=i32::MAX as u64).contains(&note.term) {
            return false;
        }
        let is_ours = note.term == self.raft.term;
        match note.kind {
            Kind::PreVote | Kind::Vote => {
                let is_promised = match &self.lead {
                    Some(lead) => lead.has_lease(now),
                    None => now < self.follow.promised_until,
                };
                (!self.follow.is_blank || note.asks_blank()) && (note.is_handover || !is_promised)
            }
            Kind::TimeoutNow => self.can_lead(),
            Kind::Append => {
                let follows = |(n, frame): (u64, &Frame)| {
                    Some(frame.header.index.0) == note.index.checked_add(n)
                        && (note.log_term.max(1)..=note.term)
                            .contains(&raft_term(frame.header.term))
                };
                (note.index == 0) == (note.log_term == 0) && (1..).zip(frames).all(follows)
            }
            Kind::AppendResponse => {
                !is_ours || note.index.max(note.reject_hint) <= self.raft.raft_log.last_index()
            }
            Kind::Heartbeat
            | Kind::HeartbeatResponse
            | Kind::PreVoteResponse
            | Kind::VoteResponse => true,
        }
    }
}
