//! What a partition puts in a frame's payload.
//!
//! The head starts with a byte for its kind. A batch's head goes on with its markers and the
//! start of the batch, and the body is the rest, so that Kafka's CRC is the body's CRC too. If some
//! of its records have a time to live, those times follow the markers.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::lifetime::{Cleaning, Expiry, Marker, OffsetSet, RecordTtl, Rules};
use crate::model::{FormatLevel, Offset, Producer, TtlRules};
use crate::record::{Batch, BatchError, BatchHeader};
use crate::replication::Members;
use crate::storage::{Frame, FrameHeader, StoredFrame};

const BATCH: u8 = 0;
const COMMAND: u8 = 1;
const LOST: u8 = 3;
/// These are of the second format.
const BATCH_WITH_TTLS: u8 = 4;
const PLACED_BATCH: u8 = 5;
const GAP: u8 = 6;

/// A change that uses up no offset. Stored by its position here, so new ones go last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    DeleteRecords {
        before: Offset,
    },
    /// Retention by time or size.
    RetainFrom {
        start: Offset,
    },
    /// `version` is that of the topic's metadata in a cluster, and 0 on a single node.
    SetRules {
        rules: Option<Rules>,
        version: u64,
    },
    /// The records below are now older than `min.compaction.lag.ms`.
    Mature {
        below: Offset,
    },
    ExpireTombstones {
        below: Offset,
    },
    Clean(Cleaning),
    /// The coordinator has added this partition to the producer's transaction.
    BeginTransaction {
        producer: Producer,
        coordinator_epoch: i32,
    },
    ExpireProducers {
        idle_since_ms: i64,
    },
    /// The entries after it are settled by the rules of this level, which every node knows by now.
    RaiseFormatLevel {
        level: FormatLevel,
    },
    /// For a condition or a lookup. This and all below are of the second format.
    IndexKeys,
    /// `version` is as in `SetRules`.
    SetTtl {
        rules: Option<TtlRules>,
        version: u64,
    },
    Expire(Expiry),
    /// The records of a key, which is not named so that no file holds it.
    Forget(OffsetSet),
    /// Every replica sweeps at once what has ended below this offset.
    Erase {
        below: Offset,
    },
}

impl std::fmt::Display for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = match self {
            Self::DeleteRecords { before } => format!("DeleteRecords, below {before}"),
            Self::RetainFrom { start } => format!("retention, below {start}"),
            Self::SetRules { rules: None, .. } => "no rule".into(),
            Self::SetRules {
                rules: Some(rules), ..
            } => format!("whittle.keep={}", rules.keep),
            Self::Mature { below } => format!("min.compaction.lag.ms has passed, below {below}"),
            Self::ExpireTombstones { below } => format!("tombstones expire, below {below}"),
            Self::Clean(cleaning) => {
                let count = cleaning.ended.count(Offset(0)..Offset(i64::MAX >> 1));
                format!("compaction, of {count} record(s)")
            }
            Self::BeginTransaction { producer, .. } => {
                format!(
                    "producer {} epoch {} begins a transaction",
                    producer.id, producer.epoch
                )
            }
            Self::RaiseFormatLevel { level } => format!("format level {level}"),
            Self::IndexKeys => "keys are indexed".into(),
            Self::SetTtl { rules: None, .. } => "no whittle.ttl".into(),
            Self::SetTtl {
                rules: Some(rules), ..
            } => format!("whittle.ttl={rules}"),
            Self::Expire(Expiry { below, ended, .. }) if ended.is_empty() => {
                format!("whittle.ttl, below {below}")
            }
            Self::Expire(expiry) => format!("whittle.ttl, of {} record(s)", expiry.ended.len()),
            Self::Forget(offsets) => format!("whittle forget, of {} record(s)", offsets.len()),
            Self::Erase { below } => format!("erasure, below {below}"),
            Self::ExpireProducers { idle_since_ms } => {
                format!("producers expire, if idle since {idle_since_ms}")
            }
        };
        f.write_str(&text)
    }
}

/// What a batch's frame holds besides the batch.
#[derive(Default)]
pub struct Head {
    pub markers: Vec<Marker>,
    pub ttls: Vec<RecordTtl>,
    /// Of a batch that a mirror has placed: its source, and those of its offsets that hold no record.
    pub placed: Option<Box<(Uuid, OffsetSet)>>,
}

pub enum Entry {
    Batch(Batch, Head),
    Command(Command),
    Members(Members),
    /// Opens a leader's term.
    Empty,
    /// A repair put it in the place of entries that could not be read. Its offsets have ended.
    Lost,
    /// Offsets that hold no record in the source of a mirror.
    Gap(Uuid),
}

impl Entry {
    pub fn decode(frame: &StoredFrame) -> Result<Self, BatchError> {
        let entry = Self::parse(frame)?;
        match entry.fits(&frame.header) {
            true => Ok(entry),
            false => Err(BatchError::Malformed("an entry does not fit its frame")),
        }
    }

    /// A CRC shows that the bytes are those written. This is what the fold takes for granted besides.
    fn fits(&self, frame: &FrameHeader) -> bool {
        let (offsets, before) = (frame.offsets(), Offset(0)..frame.base_offset);
        match self {
            Self::Batch(
                Batch { header, .. },
                Head {
                    markers,
                    ttls,
                    placed,
                },
            ) => {
                header.base_offset == offsets.start
                    && offsets.contains(&header.last_offset())
                    && markers.iter().all(|marker| marker.is_sound_in(&offsets))
                    && placed
                        .as_ref()
                        .is_none_or(|it| it.1.is_sound_within(offsets.clone()))
                    && ttls.is_sorted_by(|a, b| a.record < b.record)
                    && ttls
                        .last()
                        .is_none_or(|last| last.record < frame.offset_count)
            }
            Self::Lost | Self::Gap(_) => true,
            _ if frame.offset_count > 0 => false,
            Self::Command(
                Command::DeleteRecords { before: start } | Command::RetainFrom { start },
            ) => *start <= before.end,
            Self::Command(Command::Clean(cleaning)) => {
                cleaning.ended.is_sound_within(before.clone())
                    && cleaning.tombstones.is_sound_within(before)
            }
            Self::Command(Command::Expire(expiry)) => {
                let is_within = |offset| (Offset(0)..=before.end).contains(&offset);
                is_within(expiry.below)
                    && expiry.cursor.is_none_or(|(_, it)| is_within(it.offset))
                    && expiry.ended.is_sound_within(before)
            }
            Self::Command(Command::Forget(offsets)) => offsets.is_sound_within(before),
            Self::Command(Command::RaiseFormatLevel { level }) => *level <= FormatLevel::LATEST,
            _ => true,
        }
    }

    fn parse(frame: &StoredFrame) -> Result<Self, BatchError> {
        let unreadable = |_| BatchError::Malformed("an entry cannot be read");
        match frame.payload.split_first() {
            Some((&BATCH, rest)) => {
                let markers = postcard::from_bytes(rest).map_err(unreadable)?;
                Ok(Self::Batch(
                    batch_of(frame)?,
                    Head {
                        markers,
                        ..Head::default()
                    },
                ))
            }
            Some((&BATCH_WITH_TTLS, rest)) => {
                let (markers, ttls) = postcard::from_bytes(rest).map_err(unreadable)?;
                Ok(Self::Batch(
                    batch_of(frame)?,
                    Head {
                        markers,
                        ttls,
                        placed: None,
                    },
                ))
            }
            Some((&PLACED_BATCH, rest)) => {
                let placed = Some(postcard::from_bytes(rest).map_err(unreadable)?);
                Ok(Self::Batch(
                    batch_of(frame)?,
                    Head {
                        placed,
                        ..Head::default()
                    },
                ))
            }
            Some((&GAP, rest)) => postcard::from_bytes(rest)
                .map(Self::Gap)
                .map_err(unreadable),
            Some((&COMMAND, rest)) => postcard::from_bytes(rest)
                .map(Self::Command)
                .map_err(unreadable),
            Some((&LOST, _)) => Ok(Self::Lost),
            Some(_) => Members::decode(&frame.payload)
                .map(Self::Members)
                .ok_or(BatchError::Malformed("an entry is of an unknown kind")),
            None => Ok(Self::Empty),
        }
    }
}

/// The batch in a frame that has offsets, as a consumer is sent it.
#[inline]
pub fn batch_bytes(StoredFrame { header, payload }: &StoredFrame) -> Bytes {
    payload.slice((header.head_size as usize).saturating_sub(BatchHeader::UNCHECKED_SIZE)..)
}

pub fn batch_of(frame: &StoredFrame) -> Result<Batch, BatchError> {
    Batch::parse(batch_bytes(frame))
}

pub fn has_ttls(frame: &StoredFrame) -> bool {
    frame.payload.first() == Some(&BATCH_WITH_TTLS)
}

/// Whether it is a [`Command::Erase`].
pub fn is_erase(frame: &Frame) -> bool {
    // A kind, a variant and an offset.
    let is_short = frame.header.offset_count == 0 && frame.head.len() <= 12;
    let command = frame.head.strip_prefix(&[COMMAND]).filter(|_| is_short);
    command.is_some_and(|it| matches!(postcard::from_bytes(it), Ok(Command::Erase { .. })))
}

/// `header` says where the frame goes, and the batch is given that offset and epoch.
pub fn batch_frame(
    header: FrameHeader,
    batch: &Batch,
    markers: &[Marker],
    ttls: &[RecordTtl],
) -> Frame {
    let head = match ttls {
        [] => tagged(BATCH, markers),
        _ => tagged(BATCH_WITH_TTLS, &(markers, ttls)),
    };
    frame_of(header, batch, head)
}

pub fn placed_frame(header: FrameHeader, batch: &Batch, placed: (Uuid, &OffsetSet)) -> Frame {
    frame_of(header, batch, tagged(PLACED_BATCH, &placed))
}

pub fn gap_frame(header: FrameHeader, source: Uuid) -> Frame {
    Frame::new(header, tagged(GAP, &source).into(), Bytes::new(), 0)
}

/// Gives the batch in a frame the frame's epoch.
pub fn with_batch_epoch(frame: Frame) -> Frame {
    let mut head = frame.head.to_vec();
    if let Some(start) = head.last_chunk_mut() {
        BatchHeader::set_epoch(start, frame.header.term);
    }
    Frame::new(frame.header, head.into(), frame.body, frame.header.body_crc)
}

fn frame_of(header: FrameHeader, batch: &Batch, mut head: Vec<u8>) -> Frame {
    let placed = BatchHeader {
        base_offset: header.base_offset,
        leader_epoch: header.term,
        ..batch.header
    };
    head.extend_from_slice(&placed.unchecked_part(batch.bytes.len()));
    let header = FrameHeader {
        record_count: batch.header.record_count as u32,
        max_timestamp: batch.header.max_timestamp,
        ..header
    };
    Frame::new(header, head.into(), batch.checked_part(), batch.header.crc)
}

pub fn command_frame(header: FrameHeader, command: &Command) -> Frame {
    Frame::new(header, tagged(COMMAND, command).into(), Bytes::new(), 0)
}

pub fn lost_frame(header: FrameHeader) -> Frame {
    Frame::new(header, Bytes::from_static(&[LOST]), Bytes::new(), 0)
}

fn tagged(kind: u8, value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    let mut head = Vec::with_capacity(64);
    head.push(kind);
    crate::storage::blob::serialize(value, head)
}
