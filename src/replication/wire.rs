//! What the replicas of one partition say to each other, and its bytes.
//!
//! An envelope is a partition's key, a note, and then frames as they are on disk. The Raft
//! crate's protobuf parser never sees the network. These types are the wire's own, and may not change.

use bytes::{Buf, BufMut, Bytes};
use raft::eraftpb::MessageType;
use serde::{Deserialize, Serialize};

use super::Fitness;
use super::fitness::Assurance;
use crate::model::{LogIndex, Offset, PartitionKey};
use crate::storage::{Frame, Frames, TermStart, blob};

/// Has room for the largest batch, or for a large partition's state.
pub const MAX_ENVELOPE_BYTES: usize = 128 << 20;
/// A smaller body is copied, since a slice of its own would cost more.
const BY_REFERENCE_BYTES: usize = 4096;
/// Frames in flight belong to no segment.
pub(super) const SALT: u32 = 0;

#[derive(Clone, Debug)]
pub struct Envelope {
    pub key: PartitionKey,
    pub note: Note,
    pub frames: Vec<Frame>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Raft(RaftNote),
    CatchUp(CatchUp),
}

/// How a replica gets what the leader has swept. It asks for one part after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CatchUp {
    /// The entries that the receiver needs next are gone.
    Behind,
    Pull(Cursor),
    /// Comes with the frames between the two that are still needed.
    Part {
        from: Cursor,
        to: Cursor,
        /// Set in the last part: the log's terms, and the state that its entries add up to.
        end: Option<(Vec<TermStart>, Vec<u8>)>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// The last entry passed, and the offset after it.
    pub index: LogIndex,
    pub offset: Offset,
    /// Records that had ended by this entry may have been left out, so the state must be as new.
    pub as_of: LogIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Append,
    AppendResponse,
    Heartbeat,
    HeartbeatResponse,
    PreVote,
    PreVoteResponse,
    Vote,
    VoteResponse,
    TimeoutNow,
}

const KINDS: [(Kind, MessageType); 9] = [
    (Kind::Append, MessageType::MsgAppend),
    (Kind::AppendResponse, MessageType::MsgAppendResponse),
    (Kind::Heartbeat, MessageType::MsgHeartbeat),
    (Kind::HeartbeatResponse, MessageType::MsgHeartbeatResponse),
    (Kind::PreVote, MessageType::MsgRequestPreVote),
    (
        Kind::PreVoteResponse,
        MessageType::MsgRequestPreVoteResponse,
    ),
    (Kind::Vote, MessageType::MsgRequestVote),
    (Kind::VoteResponse, MessageType::MsgRequestVoteResponse),
    (Kind::TimeoutNow, MessageType::MsgTimeoutNow),
];

impl Kind {
    pub(super) fn of(message_type: MessageType) -> Option<Self> {
        let found = KINDS.iter().find(|(_, known)| *known == message_type);
        found.map(|&(kind, _)| kind)
    }

    pub(super) fn message_type(self) -> MessageType {
        KINDS[self as usize].1
    }
}

/// The fields of a Raft message, and what whittle adds to each.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RaftNote {
    pub(super) kind: Kind,
    pub(super) term: u64,
    pub(super) log_term: u64,
    pub(super) index: u64,
    pub(super) commit: u64,
    pub(super) commit_term: u64,
    pub(super) reject: bool,
    pub(super) reject_hint: u64,
    /// A vote that the leader asked for, which overrides promises made to that leader.
    pub(super) is_handover: bool,
    /// The leader's uptime in microseconds when it sent a heartbeat. The response repeats it.
    pub(super) stamp: u64,
    /// Of the sender's log.
    pub(super) last_index: u64,
    /// How much of it is both committed and durable.
    pub(super) certain_index: u64,
    pub(super) is_blank: bool,
    /// The sender should not be given the lead, for whatever reason.
    pub(super) is_leaving: bool,
}

/// What a note carries in fields that Raft has no use for in its kind. A node that knows nothing of
/// these ignores them, and leaves them zero, which therefore claims nothing.
impl RaftNote {
    /// Of an answer to a heartbeat.
    pub(super) fn fitness(&self) -> Fitness {
        match Fitness::ALL.get(self.reject_hint as usize) {
            Some(&fitness) if (fitness != Fitness::Fit) == self.is_leaving => fitness,
            _ => Fitness::Leaving,
        }
    }

    pub(super) fn set_fitness(&mut self, fitness: Fitness) {
        self.reject_hint = fitness as u64;
    }

    /// Of an answer to a leader: the index and the term of the entry at `certain_index`.
    pub(super) fn certain_entry(&self) -> Option<(u64, u64)> {
        (self.commit_term > 0).then_some((self.certain_index, self.commit_term))
    }

    pub(super) fn set_certain_term(&mut self, term: u64) {
        self.commit_term = term;
    }

    /// Of an answer to a leader: the sender may have yet to erase records, and must not join those in sync.
    pub(super) fn is_erasing(&self) -> bool {
        self.is_handover
    }

    pub(super) fn set_erasing(&mut self, is_erasing: bool) {
        self.is_handover = is_erasing;
    }

    /// Of a heartbeat.
    pub(super) fn assurance(&self) -> Assurance {
        Assurance {
            sound_copies: self.reject_hint,
            may_mend: self.reject,
        }
    }

    pub(super) fn set_assurance(&mut self, assurance: Assurance) {
        (self.reject_hint, self.reject) = (assurance.sound_copies, assurance.may_mend);
    }

    /// Of a heartbeat: the index and the term of an entry in which the two logs seem to differ.
    pub(super) fn disputed_entry(&self) -> Option<(u64, u64)> {
        (self.index > 0).then_some((self.index, self.log_term))
    }

    pub(super) fn set_disputed_entry(&mut self, index: u64, term: u64) {
        (self.index, self.log_term) = (index, term);
    }

    /// Of a request for a vote: the candidate knows what a blank replica's vote is worth.
    pub(super) fn asks_blank(&self) -> bool {
        self.reject_hint == 1
    }

    pub(super) fn set_asks_blank(&mut self, asks: bool) {
        self.reject_hint = asks.into();
    }
}

impl Note {
    /// Whether its sender has every committed entry, and knows of nothing wrong with its copy.
    pub fn shows_sound_copy(&self, replicas: usize) -> bool {
        let Self::Raft(note) = self else { return false };
        // Of two voters, each has all that was committed.
        let is_whole = match note.kind {
            Kind::Heartbeat => true,
            Kind::PreVote => replicas == 2 && note.asks_blank(),
            _ => false,
        };
        is_whole && !note.is_leaving
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("a replication message cannot be read")]
    Unreadable,
    #[error("a replicated frame does not match its CRC")]
    Checksum,
}

impl Envelope {
    /// Whether it may be large, and so should not go ahead of a heartbeat or a vote.
    pub fn is_bulk(&self) -> bool {
        // An append without frames must not overtake those with, or it would be rejected.
        match &self.note {
            Note::Raft(note) => note.kind == Kind::Append,
            Note::CatchUp(note) => matches!(note, CatchUp::Part { .. }),
        }
    }

    /// Reads what [`Outbox::push`] wrote after the length.
    pub fn decode(mut bytes: Bytes) -> Result<Self, WireError> {
        let taken = postcard::take_from_bytes(&bytes);
        let ((key, note), rest) = taken.map_err(|_| WireError::Unreadable)?;
        bytes.advance(bytes.len() - rest.len());
        let frames = Frames::take_checked(&mut bytes, SALT);
        if !bytes.is_empty() {
            return Err(WireError::Checksum);
        }
        let frames = frames.map(Frame::from).collect();
        Ok(Self { key, note, frames })
    }
}

/// Envelopes on their way to one connection.
#[derive(Default)]
pub struct Outbox {
    parts: Vec<Bytes>,
    /// Follows `parts`.
    open: Vec<u8>,
    size_bytes: usize,
}

impl Outbox {
    pub fn push(&mut self, envelope: &Envelope) {
        let start = self.open.len();
        self.open.put_u32(0);
        let open = std::mem::take(&mut self.open);
        self.open = blob::serialize(&(envelope.key, &envelope.note), open);
        let frames = envelope
            .frames
            .iter()
            .map(|frame| frame.header.size_bytes());
        let size = self.open.len() - start + frames.sum::<usize>();
        self.open[start..start + 4].copy_from_slice(&(size as u32 - 4).to_be_bytes());
        self.size_bytes += size;
        for frame in &envelope.frames {
            self.open.put_slice(&frame.header.encode(SALT));
            self.open.put_slice(&frame.head);
            if frame.body.len() < BY_REFERENCE_BYTES {
                self.open.put_slice(&frame.body);
            } else {
                self.parts.push(std::mem::take(&mut self.open).into());
                self.parts.push(frame.body.clone());
            }
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn take(&mut self) -> Vec<Bytes> {
        let Self {
            mut parts, open, ..
        } = std::mem::take(self);
        parts.extend((!open.is_empty()).then(|| open.into()));
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::TopicId;
    use crate::storage::FrameHeader;
    use crate::testing::golden::{KEY, assert_golden, bytes_of};

    #[test]
    fn notes_keep_their_bytes() {
        use Kind::*;
        let kinds = [Append, AppendResponse, Heartbeat, HeartbeatResponse];
        let votes = [PreVote, PreVoteResponse, Vote, VoteResponse, TimeoutNow];
        for (number, kind) in kinds.into_iter().chain(votes).enumerate() {
            // No two flags are set in the same notes.
            let flag = |bit: usize| number >> bit & 1 == 1;
            let note = RaftNote {
                kind,
                term: 1,
                log_term: 2,
                index: 3,
                commit: 4,
                commit_term: 5,
                reject: flag(0),
                reject_hint: 6,
                is_handover: flag(1),
                stamp: 7,
                last_index: 8,
                certain_index: 9,
                is_blank: flag(2),
                is_leaving: flag(3),
            };
            let [a, b, c, d] = [0, 1, 2, 3].map(|bit| u8::from(flag(bit)));
            let hex = format!("00 0{number} 0102030405 0{a} 06 0{b} 070809 0{c} 0{d}");
            assert_golden(&Note::Raft(note), &hex);
            assert_eq!(Kind::of(kind.message_type()), Some(kind));
        }
        let cursor = |n| Cursor {
            index: LogIndex(n),
            offset: Offset(n as i64 + 1),
            as_of: LogIndex(n + 2),
        };
        let term = TermStart {
            term: crate::model::LeaderEpoch(1),
            index: LogIndex(7),
            offset: Offset(8),
        };
        let part = CatchUp::Part {
            from: cursor(1),
            to: cursor(4),
            end: Some((vec![term], vec![9])),
        };
        assert_golden(&Note::CatchUp(CatchUp::Pull(cursor(1))), "01 01 010403");
        assert_golden(&Note::CatchUp(part), "01 02 010403 040a06 01 01020710 0109");
    }

    #[test]
    fn a_fitness_keeps_its_number() {
        use Fitness::*;
        let numbers = [Fit, Ailing, Damaged, Unready, Hung, Leaving].map(|it| it as u8);
        assert_eq!(numbers, [0, 1, 2, 3, 4, 5]);
        assert_eq!(Fitness::ALL.map(|it| it as u8), numbers);
    }

    #[test]
    fn an_envelope_keeps_its_bytes() {
        let mut outbox = Outbox::default();
        outbox.push(&Envelope {
            key: KEY,
            note: Note::CatchUp(CatchUp::Behind),
            frames: Vec::new(),
        });
        assert_eq!(outbox.take().concat(), bytes_of("00000014 KEY 0100"));
    }

    #[test]
    fn envelopes_come_back_and_a_changed_frame_is_refused() {
        let frame = |size| {
            let header = FrameHeader {
                index: LogIndex(1),
                ..FrameHeader::default()
            };
            let body = Bytes::from(vec![7; size]);
            Frame::new(header, "head".into(), body.clone(), crc32c::crc32c(&body))
        };
        let envelope = Envelope {
            key: PartitionKey {
                topic: TopicId(uuid::Uuid::from_u128(5)),
                index: 3,
            },
            note: Note::CatchUp(CatchUp::Behind),
            frames: vec![frame(10), frame(10_000), frame(0)],
        };
        let mut outbox = Outbox::default();
        outbox.push(&envelope);
        outbox.push(&envelope);
        let size = outbox.size_bytes();
        let mut bytes = Bytes::from(outbox.take().concat());
        assert_eq!(bytes.len(), size);
        for _ in 0..2 {
            let length = bytes.get_u32() as usize;
            let one = bytes.split_to(length);
            let decoded = Envelope::decode(one.clone()).unwrap();
            assert_eq!(format!("{decoded:?}"), format!("{envelope:?}"));
            let mut changed = one.to_vec();
            changed[500] ^= 1;
            assert_eq!(
                Envelope::decode(changed.into()).unwrap_err(),
                WireError::Checksum
            );
        }
    }
}
