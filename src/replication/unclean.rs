//! An election without a majority, and what becomes of the replicas that had no part in it.
//!
//! The chosen replica makes itself the only voter, and adds the others again as they catch up. Its
//! term leaps far ahead, so that it outranks any leader that the old voters may yet elect. A replica
//! that sees such a leap turns blank, since it no longer knows who votes. One that has committed
//! what the leader lacks has *diverged*, and must give up its files.

use std::rc::Rc;

use raft::eraftpb::{Message, MessageType};

use super::group::{Core, Group};
use super::wire::RaftNote;
use super::{Members, raft_term};
use crate::model::{LogIndex, NodeId, Offset};
use crate::storage::StorageError;

/// No run of ordinary elections that a replica could miss comes near half of this.
const LEAP: u64 = 1 << 16;
/// Leaves room below Kafka's highest epoch for ordinary elections.
const LAST_TERM_TO_LEAP_FROM: u64 = 1 << 30;

/// What a replica brings to an unclean election.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidacy {
    /// The term and the index of its last entry. The replica with the highest is the best.
    pub last_entry: (u64, u64),
    pub end_offset: Offset,
    pub term: u64,
    pub has_leader: bool,
    pub has_vote: bool,
    pub voters: usize,
    /// How many of a majority must have their vote, for an ordinary election.
    pub quorum: usize,
}

impl Group {
    pub fn candidacy(&self) -> Candidacy {
        let (core, tip) = (self.core.borrow(), self.log.accepted());
        let voters = core.members.voters.len();
        Candidacy {
            last_entry: (self.raft_term_at(tip.index.0), tip.index.0),
            end_offset: tip.end_offset,
            term: core.raft.term,
            has_leader: self.has_leader(),
            has_vote: !core.follow.is_blank && core.raft.promotable(),
            voters,
            quorum: (1..voters)
                .find(|&count| core.can_elect_with(count))
                .unwrap_or(voters),
        }
    }

    /// Takes the lead alone. `term` is the highest that any replica knows. Says whether it did.
    pub fn seize(self: &Rc<Self>, term: u64) -> bool {
        if !self.is_open() || self.has_leader() {
            return false;
        }
        let members = self.step(|core| self.elect_alone(core, term));
        // The entry that opens the term is in the log only now.
        members.is_some_and(|members| {
            self.step(|core| self.propose_members(core, &members));
            true
        })
    }

    fn elect_alone(&self, core: &mut Core, term: u64) -> Option<Members> {
        let (term, log) = (term.max(core.raft.term), &core.raft.raft_log);
        if term > LAST_TERM_TO_LEAP_FROM || log.persisted != log.last_index() {
            return None;
        }
        let members = Members {
            voters: vec![self.host.node],
            version: core.assignment.version,
            ..Members::default()
        };
        // Two such elections, on the two sides of a broken network, should not share a term.
        let term = term + LEAP + self.host.scheduler.random() % LEAP;
        core.raft.become_follower(term, 0);
        core.proposed_members.clear();
        let last_index = core.raft.raft_log.last_index();
        self.adopt_members(core, last_index, members.clone());
        (core.follow.is_blank, core.follow.has_heard) = (false, true);
        core.follow.silent_until = self.host.scheduler.uptime();
        let hup = Message {
            msg_type: MessageType::MsgHup,
            ..Message::default()
        };
        core.raft.step(hup).ok();
        self.note_role(core);
        core.lead.is_some().then_some(members)
    }

    /// Whether the log holds an unclean election.
    pub(super) fn has_leapt(&self) -> bool {
        let terms = self.log.terms();
        let mut terms = terms.iter().map(|start| raft_term(start.term));
        let step = |before, term| (!is_leap(before, term)).then_some(term);
        terms.try_fold(0, step).is_none()
    }

    /// `before` is the term that it was in before the last message.
    pub(super) fn note_leap(&self, core: &mut Core, before: u64) {
        if is_leap(before, core.raft.term) && !std::mem::replace(&mut core.follow.is_blank, true) {
            tracing::warn!(
                dir = ?self.log.dir(),
                "there has been an unclean election; this replica has no vote until it has caught up"
            );
        }
    }

    /// Says whether what the follower has committed is in this leader's log. If not, its
    /// acknowledgements are about other entries, and its next heartbeat tells it so.
    pub(super) fn check_lineage(&self, core: &mut Core, from: NodeId, note: &RaftNote) -> bool {
        let lead = core.lead.as_mut().filter(|lead| lead.term == note.term);
        let Some((lead, (index, term))) = lead.zip(note.certain_entry()) else {
            return true;
        };
        let last_index = core.raft.raft_log.last_index();
        let is_shared = index <= last_index && self.raft_term_at(index) == term;
        let follower = lead.followers.entry(from).or_default();
        follower.diverged_at = (!is_shared).then_some(index.min(last_index));
        is_shared
    }

    /// Gives the log up if it has committed another entry than the leader has at this index.
    /// Says whether it did.
    pub(super) fn yield_to(&self, core: &mut Core, (index, term): (u64, u64)) -> bool {
        let differs = index <= core.certain_index() && self.raft_term_at(index) != term;
        if differs {
            self.note_divergence();
        }
        differs
    }

    pub fn note_divergence(&self) {
        self.has_diverged.set(true);
        self.log.fail(StorageError::Replaced);
    }

    pub fn has_diverged(&self) -> bool {
        self.has_diverged.get()
    }

    pub(super) fn raft_term_at(&self, index: u64) -> u64 {
        self.log.term_at(LogIndex(index)).map_or(0, raft_term)
    }
}

fn is_leap(before: u64, after: u64) -> bool {
    after >= before + LEAP / 2
}
