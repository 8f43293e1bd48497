//! One batch: reading it, and writing a changed copy.

use bytes::Bytes;

use super::records::{self, Records};
use super::{
    BatchError, BatchHeader, MAX_INFLATED_BYTES, Record, Rewriter, compression, portable, varint,
};
use crate::model::Codec;

/// A rewrite of more than this compresses as it goes, so that it makes no second inflated copy.
const STAGED_BYTES: usize = if cfg!(test) { 1000 } else { 1 << 20 };

/// How large a batch from a producer may be.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    pub inflated_bytes: usize,
    /// For what cannot be read in pieces later: the batch as it is stored, one record, and its codec's window.
    pub whole_bytes: usize,
}

impl BatchLimits {
    /// Only the size once inflated is limited.
    pub const fn inflated(inflated_bytes: usize) -> Self {
        Self {
            inflated_bytes,
            whole_bytes: usize::MAX,
        }
    }

    pub fn check_whole(self, what: &'static str, bytes: usize) -> Result<(), BatchError> {
        match bytes <= self.whole_bytes {
            true => Ok(()),
            false => Err(BatchError::Unwieldy(what, self.whole_bytes)),
        }
    }
}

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
    pub fn produced_records(&self, limits: BatchLimits) -> Result<Records, BatchError> {
        limits.check_whole("the batch", self.bytes.len())?;
        let sent = self.bytes.slice(BatchHeader::SIZE..);
        let bytes = match self.header.codec {
            Codec::None => sent,
            codec => inflate_within(codec, &sent, limits)?.into(),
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

fn inflate_within(codec: Codec, sent: &[u8], limits: BatchLimits) -> Result<Vec<u8>, BatchError> {
    let most = limits.inflated_bytes.min(MAX_INFLATED_BYTES);
    // A decoder fills no more of its window than it inflates.
    if most > limits.whole_bytes && compression::window_bytes(codec, sent) > limits.whole_bytes {
        return portable::inflate(codec, sent, limits.whole_bytes).map_err(|error| match error {
            BatchError::TooLarge(limit) => BatchError::Unwieldy("the codec's window", limit),
            other => other,
        });
    }
    let inflated = portable::inflate(codec, sent, most)?;
    let mut rest = &inflated[..];
    while rest.len() > limits.whole_bytes
        && let Some(record) = varint::take_bytes(&mut rest, varint::MAX_INT_SIZE)
    {
        limits.check_whole("a record", record.map_or(0, <[u8]>::len))?;
    }
    Ok(inflated)
}

impl Records {
    /// The size of a batch of the records that `edit` keeps, if it is not compressed.
    pub fn size_after(&self, edit: impl Fn(&Record) -> Edit) -> Result<usize, BatchError> {
        let (mut size, mut one) = (BatchHeader::SIZE, Vec::new());
        for record in self.iter() {
            let record = record?;
            one.clear();
            put_edited(&mut one, &record, edit(&record));
            size += one.len();
        }
        Ok(size)
    }

    /// A batch of the records that `edit` keeps, which ends at the last of them, or `None` if it
    /// keeps none. Offsets, timestamps and sequence numbers stay as they were.
    pub fn rewrite(
        &self,
        codec: Codec,
        edit: impl Fn(&Record) -> Edit,
    ) -> Result<Option<Batch>, BatchError> {
        if codec != Codec::None && self.bytes.len() > STAGED_BYTES {
            return self.rewrite_in_stages(codec, edit);
        }
        let mut header = self.header.emptied(codec);
        let mut buffer = Vec::with_capacity(BatchHeader::SIZE + self.bytes.len());
        buffer.resize(BatchHeader::SIZE, 0);
        for record in self.iter() {
            let record = record?;
            if put_edited(&mut buffer, &record, edit(&record)) {
                header.count_in(&record);
            }
        }
        if header.record_count == 0 {
            return Ok(None);
        }
        if buffer.len() < buffer.capacity() / 2 {
            buffer.shrink_to_fit();
        }
        Batch::parse(header.compress_and_seal(buffer)?).map(Some)
    }

    fn rewrite_in_stages(
        &self,
        codec: Codec,
        edit: impl Fn(&Record) -> Edit,
    ) -> Result<Option<Batch>, BatchError> {
        let size_bytes = self.size_after(&edit)? - BatchHeader::SIZE;
        if size_bytes == 0 {
            return Ok(None);
        }
        let mut rewriter = Rewriter::of(&self.header.emptied(codec), size_bytes)?;
        for record in self.iter() {
            let record = record?;
            rewriter.push_edited(&record, edit(&record))?;
        }
        rewriter.finish().map(Some)
    }
}

/// Says whether the record is kept.
#[inline(always)]
pub(super) fn put_edited(out: &mut Vec<u8>, record: &Record, edit: Edit) -> bool {
    match edit {
        Edit::Drop => return false,
        Edit::Keep => out.extend_from_slice(record.encoded),
        Edit::DropHeaders(drop) => records::put_without(out, record, drop),
    }
    true
}
