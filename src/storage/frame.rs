//! A log entry as it is stored: a header, then a payload in two parts.
//!
//! The payload's *body* arrives with its CRC already known, so a large one is summed only once.
//! Its *head* is whatever the layer above puts in front.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use crate::model::{LeaderEpoch, LogIndex, Offset};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FrameHeader {
    pub index: LogIndex,
    pub term: LeaderEpoch,
    pub base_offset: Offset,
    /// The offsets that the entry uses up: none for a command.
    pub offset_count: u32,
    /// The records stored, which a sweep makes fewer.
    pub record_count: u32,
    /// The broker's clock. It never goes back within a log.
    pub append_time_ms: i64,
    pub max_timestamp: i64,
    /// The highest index that was durable when this frame was written. It tells damage from a torn tail.
    pub durable_index: LogIndex,
    pub head_size: u32,
    pub body_size: u32,
    pub head_crc: u32,
    pub body_crc: u32,
}

impl FrameHeader {
    pub const SIZE: usize = 72;

    pub fn offsets(&self) -> Range<Offset> {
        self.base_offset..self.end_offset()
    }

    pub fn end_offset(&self) -> Offset {
        self.base_offset + i64::from(self.offset_count)
    }

    /// Of the whole frame.
    pub fn size_bytes(&self) -> usize {
        Self::SIZE + self.head_size as usize + self.body_size as usize
    }

    /// The salt is its segment's, so that no record's value can pass for a frame.
    pub fn encode(&self, salt: u32) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let mut out = &mut bytes[4..];
        out.put_i32_le(self.term.0);
        out.put_u64_le(self.index.0);
        out.put_u64_le(self.durable_index.0);
        out.put_i64_le(self.base_offset.0);
        out.put_u32_le(self.offset_count);
        out.put_u32_le(self.record_count);
        out.put_i64_le(self.append_time_ms);
        out.put_i64_le(self.max_timestamp);
        out.put_u32_le(self.head_size);
        out.put_u32_le(self.body_size);
        out.put_u32_le(self.head_crc);
        out.put_u32_le(self.body_crc);
        let crc = crc32c::crc32c_append(salt, &bytes[4..]);
        bytes[..4].copy_from_slice(&crc.to_le_bytes());
        bytes
    }

    /// Reads the header at the front of `bytes`, if a sound one is there.
    pub fn decode(bytes: &[u8], salt: u32) -> Option<Self> {
        let header = Self::decode_unchecked(bytes).filter(|header| header.index.0 > 0)?;
        let crc = crc32c::crc32c_append(salt, &bytes[4..Self::SIZE]);
        (bytes[..4] == crc.to_le_bytes()).then_some(header)
    }

    #[inline]
    pub fn peek_index(bytes: &[u8]) -> Option<u64> {
        Some(u64::from_le_bytes(*bytes.get(8..)?.first_chunk()?))
    }

    #[inline]
    pub fn decode_unchecked(bytes: &[u8]) -> Option<Self> {
        let mut fields = &bytes.first_chunk::<{ Self::SIZE }>()?[4..];
        Some(Self {
            term: LeaderEpoch(fields.get_i32_le()),
            index: LogIndex(fields.get_u64_le()),
            durable_index: LogIndex(fields.get_u64_le()),
            base_offset: Offset(fields.get_i64_le()),
            offset_count: fields.get_u32_le(),
            record_count: fields.get_u32_le(),
            append_time_ms: fields.get_i64_le(),
            max_timestamp: fields.get_i64_le(),
            head_size: fields.get_u32_le(),
            body_size: fields.get_u32_le(),
            head_crc: fields.get_u32_le(),
            body_crc: fields.get_u32_le(),
        })
    }

    /// Whether `frame`, which starts with this header, holds the whole payload unharmed.
    pub fn matches_payload(&self, frame: &[u8]) -> bool {
        frame
            .get(Self::SIZE..self.size_bytes())
            .is_some_and(|payload| {
                let (head, body) = payload.split_at(self.head_size as usize);
                crc32c::crc32c(head) == self.head_crc
                    && crate::record::checksum(body) == self.body_crc
            })
    }
}

/// A frame on its way to a log.
#[derive(Clone, Debug)]
pub struct Frame {
    pub header: FrameHeader,
    pub head: Bytes,
    pub body: Bytes,
}

impl Frame {
    /// Fills in the sizes and CRCs of `header`.
    pub fn new(header: FrameHeader, head: Bytes, body: Bytes, body_crc: u32) -> Self {
        let header = FrameHeader {
            head_size: head.len() as u32,
            body_size: body.len() as u32,
            head_crc: crc32c::crc32c(&head),
            body_crc,
            ..header
        };
        Self { header, head, body }
    }
}

/// A frame that was read back, with its CRCs checked.
#[derive(Clone, Debug)]
pub struct StoredFrame {
    pub header: FrameHeader,
    /// The head, then the body.
    pub payload: Bytes,
}

impl From<StoredFrame> for Frame {
    fn from(
        StoredFrame {
            header,
            mut payload,
        }: StoredFrame,
    ) -> Self {
        let head = payload.split_to(header.head_size as usize);
        Self {
            header,
            head,
            body: payload,
        }
    }
}

/// Whole, checked frames that follow each other in one segment.
#[derive(Clone, Debug, Default)]
pub struct Frames(Bytes);

impl Frames {
    /// Takes frames that were just encoded or checked.
    pub(super) fn trusted(bytes: Bytes) -> Self {
        Self(bytes)
    }

    /// Takes the sound frames off the front of `bytes`.
    pub fn take_checked(bytes: &mut Bytes, salt: u32) -> Self {
        let mut size = 0;
        while let Some(header) = FrameHeader::decode(&bytes[size..], salt)
            && header.matches_payload(&bytes[size..])
        {
            size += header.size_bytes();
        }
        Self(bytes.split_to(size))
    }

    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_pooled(&self) -> bool {
        crate::runtime::IoPool::holds(self.0.as_ptr())
    }

    pub fn headers(&self) -> impl Iterator<Item = FrameHeader> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let header = FrameHeader::decode_unchecked(rest)?;
            rest = rest.get(header.size_bytes()..)?;
            Some(header)
        })
    }

    /// Splits off the frames at the front for which `test` holds.
    pub(super) fn take_front(&mut self, mut test: impl FnMut(&FrameHeader) -> bool) -> Self {
        let front = self.headers().take_while(|header| test(header));
        let size = front.map(|header| header.size_bytes()).sum();
        Self(self.0.split_to(size))
    }
}

impl Iterator for Frames {
    type Item = StoredFrame;

    #[inline]
    fn next(&mut self) -> Option<StoredFrame> {
        let header = self.headers().next()?;
        let mut payload = self.0.split_to(header.size_bytes());
        payload.advance(FrameHeader::SIZE);
        Some(StoredFrame { header, payload })
    }
}
