//! One batch: reading it, and writing a changed copy.

use bytes::Bytes;

use super::records::{self, Records};
use super::{BatchError, BatchHeader, Record, compression, portable, varint};
use crate::model::Codec;

#[derive(Clone, Debug)]
pub struct Batch {
    pub header: BatchHeader,
    /// The whole batch, header included.
    pub bytes: Bytes,
}

/// What a rewrite does with one record.
pub enum Edit {
    Keep,
    Drop,
    /// Keeps it without the headers whose names match.
    DropHeaders(fn(&[u8]) -> bool),
}

/// The batches in a fetch response, where the last may be cut off and is then ignored.
pub fn split(mut bytes: Bytes) -> impl Iterator<Item = Result<Batch, BatchError>> {
    std::iter::from_fn(move || match Batch::take(&mut bytes) {
        Ok(batch) => Some(Ok(batch)),
        Err(BatchError::Truncated) => None,
        Err(error) => {
            bytes.clear();
            Some(Err(error))
        }
    })
}

impl Batch {
    /// Reads exactly one batch. Its CRC and records are not looked at.
    pub fn parse(mut bytes: Bytes) -> Result<Self, BatchError> {
        let batch = Self::take(&mut bytes)?;
        if !bytes.is_empty() {
            return Err(BatchError::Malformed("there must be exactly one batch"));
        }
        Ok(batch)
    }

    fn take(bytes: &mut Bytes) -> Result<Self, BatchError> {
        let (header, size) = BatchHeader::parse(bytes)?;
        if size > bytes.len() {
            return Err(BatchError::Truncated);
        }
        let bytes = bytes.split_to(size);
        Ok(Self { header, bytes })
    }

    /// The bytes that the CRC covers.
    pub fn checked_part(&self) -> Bytes {
        self.bytes.slice(BatchHeader::UNCHECKED_SIZE..)
    }

    pub fn verify_crc(&self) -> Result<(), BatchError> {
        let crc = super::checksum(&self.bytes[BatchHeader::UNCHECKED_SIZE..]);
        (crc == self.header.crc)
            .then_some(())
            .ok_or(BatchError::Checksum)
    }

    /// The records of a batch that is already in a log.
    pub fn records(&self, max_inflated_bytes: usize) -> Result<Records, BatchError> {
        let stored = self.bytes.slice(BatchHeader::SIZE..);
        let bytes = match self.header.codec {
            Codec::None => stored,
            codec => compression::inflate(codec, &stored, max_inflated_bytes)?.into(),
        };
        Ok(Records {
            header: self.header,
            bytes,
            max_int_size: varint::MAX_LONG_SIZE,
        })
    }

    /// The records of a batch from a producer, unless some consumer could not read them all.
    pub fn produced_records(&self, max_inflated_bytes: usize) -> Result<Records, BatchError> {
        let sent = self.bytes.slice(BatchHeader::SIZE..);
        let bytes = match self.header.codec {
            Codec::None => sent,
            codec => portable::inflate(codec, &sent, max_inflated_bytes)?.into(),
        };
        Ok(Records {
            header: self.header,
            bytes,
            max_int_size: varint::MAX_INT_SIZE,
        })
    }

    /// The same records under a changed header, which must name the same codec.
    pub fn with_header(&self, header: BatchHeader) -> Result<Self, BatchError> {
        Self::parse(header.seal(self.bytes.to_vec()))
    }
}

impl Records {
    /// A batch of the records that `edit` keeps, which ends at the last of them, or `None` if it
    /// keeps none. Offsets, timestamps and sequence numbers stay as they were.
    pub fn rewrite(
        &self,
        codec: Codec,
        mut edit: impl FnMut(&Record) -> Edit,
    ) -> Result<Option<Batch>, BatchError> {
        let mut header = self.header.emptied(codec);
        let mut buffer = Vec::with_capacity(BatchHeader::SIZE + self.bytes.len());
        buffer.resize(BatchHeader::SIZE, 0);
        for record in self.iter() {
            let record = record?;
            match edit(&record) {
                Edit::Drop => continue,
                Edit::Keep => buffer.extend_from_slice(record.encoded),
                Edit::DropHeaders(drop) => records::put_without(&mut buffer, &record, drop),
            }
            header.count_in(&record);
        }
        if header.record_count == 0 {
            return Ok(None);
        }
        if buffer.len() < buffer.capacity() / 2 {
            buffer.shrink_to_fit();
        }
        Batch::parse(header.compress_and_seal(buffer)?).map(Some)
    }
}
