//! Turns Raft's messages into notes, and holds back those that promise what is not durable yet.

use raft::eraftpb::{Message, MessageType};

use super::group::{Core, Group};
use super::wire::{Kind, RaftNote};
use super::{Fitness, Note, node_of, store};
use crate::model::NodeId;

/// While a disk hangs, older ones are dropped as a network might drop them.
const MAX_HELD_MESSAGES: usize = 128;

impl Group {
    pub(super) fn send_messages(&self, core: &mut Core) {
        if core.held.is_empty() && core.raft.msgs.is_empty() {
            return;
        }
        let is_saved = core.is_vote_saved();
        let (term, persisted) = (core.raft.term, core.raft.raft_log.persisted);
        let mut messages = std::mem::take(&mut core.held);
        messages.append(&mut core.raft.msgs);
        let mut last_ack = None;
        for message in messages {
            let is_ack = message.msg_type == MessageType::MsgAppendResponse && !message.reject;
            let is_promise = is_ack
                || matches!(
                    message.msg_type,
                    MessageType::MsgRequestVote
                        | MessageType::MsgRequestVoteResponse
                        | MessageType::MsgHeartbeatResponse
                );
            if !is_promise {
                self.send_message(core, message);
            } else if message.term < term {
                // The entries that it speaks of may have been replaced since.
            } else if !is_saved || is_ack && message.index > persisted {
                core.held.push(message);
            } else if is_ack && message.to == core.raft.leader_id {
                // One acknowledgement covers all those below it.
                let acks = last_ack.into_iter().chain([message]);
                last_ack = acks.max_by_key(|ack: &Message| ack.index);
            } else {
                self.send_message(core, message);
            }
        }
        if let Some(ack) = last_ack {
            self.send_message(core, ack);
        }
        let excess = core.held.len().saturating_sub(MAX_HELD_MESSAGES);
        core.held.drain(..excess);
    }

    fn send_message(&self, core: &mut Core, message: Message) {
        let Some(kind) = Kind::of(message.msg_type) else {
            return;
        };
        if kind == Kind::AppendResponse && !message.reject {
            let is_durable = message.index <= core.raft.raft_log.persisted;
            assert!(
                is_durable && core.is_vote_saved(),
                "an acknowledgement is ahead of the disk"
            );
        }
        let mut note = RaftNote {
            kind,
            term: message.term,
            log_term: message.log_term,
            index: message.index,
            commit: message.commit,
            commit_term: message.commit_term,
            reject: message.reject,
            reject_hint: message.reject_hint,
            is_handover: kind == Kind::Vote && message.context == raft::CAMPAIGN_TRANSFER,
            stamp: 0,
            last_index: core.raft.raft_log.last_index(),
            certain_index: core.certain_index(),
            is_blank: core.follow.is_blank,
            is_leaving: self.fitness() != Fitness::Fit,
        };
        self.annotate(core, node_of(message.to), &mut note);
        let opening = || core.lead.as_ref().map(|lead| lead.opening.clone());
        let frames = message.entries.iter();
        let frames = frames.map_while(|entry| store::frame_of(entry).or_else(opening));
        let is_sent = self.send_to(
            core,
            node_of(message.to),
            Note::Raft(note),
            frames.collect(),
        );
        if !is_sent
            && kind == Kind::Append
            && let Some(progress) = core.raft.mut_prs().get_mut(message.to)
        {
            // Its next answer to a heartbeat resumes it.
            progress.become_probe();
            progress.pause();
        }
    }

    /// Adds what only some kinds of note carry.
    fn annotate(&self, core: &Core, to: NodeId, note: &mut RaftNote) {
        match note.kind {
            Kind::Heartbeat => {
                let now = self.host.scheduler.uptime();
                note.stamp = now.as_micros() as u64;
                note.set_assurance(self.assurance_for(core, to, now));
                let lead = core.lead.as_ref();
                if let Some(index) = lead.and_then(|lead| lead.followers.get(&to)?.diverged_at) {
                    note.set_disputed_entry(index, self.raft_term_at(index));
                }
            }
            Kind::HeartbeatResponse => {
                note.stamp = core.follow.stamp;
                note.set_fitness(self.fitness());
                note.set_erasing(self.is_erasing.get());
                note.set_certain_term(self.raft_term_at(note.certain_index));
            }
            Kind::AppendResponse => {
                note.set_erasing(self.is_erasing.get());
                note.set_certain_term(self.raft_term_at(note.certain_index));
            }
            Kind::PreVote | Kind::Vote => note.set_asks_blank(core.counts_blank_votes()),
            Kind::Append | Kind::PreVoteResponse | Kind::VoteResponse | Kind::TimeoutNow => {}
        }
    }
}
