//! The fixed part of a batch.

use bytes::{Buf, BufMut, Bytes};

use super::{BatchError, Record, compression};
use crate::model::{Codec, LeaderEpoch, Offset, Producer};

const FORMAT: i8 = 2;
const CODEC: u16 = 0x07;
const LOG_APPEND_TIME: u16 = 0x08;
const TRANSACTIONAL: u16 = 0x10;
const CONTROL: u16 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub crc: u32,
    pub codec: Codec,
    pub log_append_time: bool,
    pub transactional: bool,
    pub control: bool,
    pub last_offset_delta: i32,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl Default for BatchHeader {
    fn default() -> Self {
        Self {
            base_offset: Offset(0),
            leader_epoch: LeaderEpoch(-1),
            crc: 0,
            codec: Codec::None,
            log_append_time: false,
            transactional: false,
            control: false,
            last_offset_delta: -1,
            base_timestamp: -1,
            max_timestamp: -1,
            producer_id: -1,
            producer_epoch: -1,
            base_sequence: -1,
            record_count: 0,
        }
    }
}

impl BatchHeader {
    pub const SIZE: usize = 61;
    /// The offset, length, epoch, format and CRC: the part that the batch's CRC does not cover.
    pub const UNCHECKED_SIZE: usize = 21;
    /// The offset and length, which the length does not count.
    const PREFIX_SIZE: usize = 12;

    /// Reads the header at the front of `bytes`, and the size that it claims for its batch.
    pub(super) fn parse(mut bytes: &[u8]) -> Result<(Self, usize), BatchError> {
        // The older formats keep their number in the same place, and can be shorter than this header.
        match bytes.get(16).map(|&format| format as i8) {
            Some(format) if format != FORMAT => return Err(BatchError::Format(format)),
            _ if bytes.len() < Self::SIZE => return Err(BatchError::Truncated),
            _ => {}
        }
        let base_offset = Offset(bytes.get_i64());
        let size = usize::try_from(bytes.get_i32()).map_or(0, |n| n + Self::PREFIX_SIZE);
        if size < Self::SIZE {
            return Err(BatchError::Malformed("the batch is shorter than a header"));
        }
        let leader_epoch = LeaderEpoch(bytes.get_i32());
        bytes.advance(1);
        let crc = bytes.get_u32();
        let attributes = bytes.get_u16();
        let codec = attributes & CODEC;
        let header = Self {
            base_offset,
            leader_epoch,
            crc,
            codec: Codec::from_id(codec).ok_or(BatchError::UnknownCodec(codec))?,
            log_append_time: attributes & LOG_APPEND_TIME != 0,
            transactional: attributes & TRANSACTIONAL != 0,
            control: attributes & CONTROL != 0,
            last_offset_delta: bytes.get_i32(),
            base_timestamp: bytes.get_i64(),
            max_timestamp: bytes.get_i64(),
            producer_id: bytes.get_i64(),
            producer_epoch: bytes.get_i16(),
            base_sequence: bytes.get_i32(),
            record_count: bytes.get_i32(),
        };
        Ok((header, size))
    }

    /// The header at the front of `bytes`, if there is one, whatever follows it.
    pub fn peek(bytes: &[u8]) -> Option<Self> {
        Self::parse(bytes).ok().map(|(header, _)| header)
    }

    pub fn set_epoch(unchecked_part: &mut [u8; Self::UNCHECKED_SIZE], epoch: LeaderEpoch) {
        unchecked_part[Self::PREFIX_SIZE..][..4].copy_from_slice(&epoch.0.to_be_bytes());
    }

    /// For a copy of its batch that has no record yet.
    pub(super) fn emptied(self, codec: Codec) -> Self {
        Self {
            codec,
            record_count: 0,
            max_timestamp: i64::MIN,
            ..self
        }
    }

    /// Makes `record` the last of its batch.
    #[inline]
    pub(super) fn count_in(&mut self, record: &Record) {
        self.record_count += 1;
        self.last_offset_delta = (record.offset - self.base_offset) as i32;
        self.max_timestamp = self.max_timestamp.max(record.timestamp);
    }

    /// Makes a batch of `buffer`: room for a header, then uncompressed records.
    pub(super) fn compress_and_seal(self, buffer: Vec<u8>) -> Result<Bytes, BatchError> {
        if self.codec == Codec::None {
            return Ok(self.seal(buffer));
        }
        let room = vec![0; Self::SIZE];
        Ok(self.seal(compression::compress(
            self.codec,
            &buffer[Self::SIZE..],
            room,
        )?))
    }

    /// Makes a batch of `buffer`: room for a header, then records that are in its codec already.
    pub(super) fn seal(mut self, mut buffer: Vec<u8>) -> Bytes {
        let flag = |set: bool, bit: u16| if set { bit } else { 0 };
        let mut checked = &mut buffer[Self::UNCHECKED_SIZE..Self::SIZE];
        checked.put_u16(
            self.codec as u16
                | flag(self.log_append_time, LOG_APPEND_TIME)
                | flag(self.transactional, TRANSACTIONAL)
                | flag(self.control, CONTROL),
        );
        checked.put_i32(self.last_offset_delta);
        checked.put_i64(self.base_timestamp);
        checked.put_i64(self.max_timestamp);
        checked.put_i64(self.producer_id);
        checked.put_i16(self.producer_epoch);
        checked.put_i32(self.base_sequence);
        checked.put_i32(self.record_count);
        self.crc = super::checksum(&buffer[Self::UNCHECKED_SIZE..]);
        let unchecked = self.unchecked_part(buffer.len());
        buffer[..Self::UNCHECKED_SIZE].copy_from_slice(&unchecked);
        buffer.into()
    }

    /// The first bytes of a batch of this size, which a broker may change without a new CRC.
    pub fn unchecked_part(&self, batch_size: usize) -> [u8; Self::UNCHECKED_SIZE] {
        let mut part = [0; Self::UNCHECKED_SIZE];
        let mut out = &mut part[..];
        out.put_i64(self.base_offset.0);
        out.put_i32(batch_size.saturating_sub(Self::PREFIX_SIZE) as i32);
        out.put_i32(self.leader_epoch.0);
        out.put_i8(FORMAT);
        out.put_u32(self.crc);
        part
    }

    /// The offset after the last record of a stored batch.
    pub fn end_offset_of(batch: &[u8]) -> Offset {
        Self::parse(batch).map_or(Offset(0), |(header, _)| header.last_offset() + 1)
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + i64::from(self.last_offset_delta)
    }

    pub fn producer(&self) -> Option<Producer> {
        (self.producer_id >= 0).then_some(Producer {
            id: self.producer_id,
            epoch: self.producer_epoch,
        })
    }

    pub fn is_control(&self) -> bool {
        self.control
    }

    pub fn is_transactional(&self) -> bool {
        self.transactional
    }
}
