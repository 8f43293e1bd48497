//! Checks batches that are to keep their offsets, as a mirror's do. This runs on the connection's shard.

use bytes::Bytes;
use uuid::Uuid;

use crate::lifetime::{OffsetSet, is_marker_header};
use crate::model::Offset;
use crate::record::{self, Batch, BatchError, BatchHeader, BatchLimits, Edit, Record};

/// Far beyond any log. A gap takes an entry for each 2^32 offsets.
pub const MAX_PLACED_OFFSET: Offset = Offset(1 << 48);

/// A stretch of another broker's partition.
pub struct Placing {
    pub source: Uuid,
    pub offsets: std::ops::Range<Offset>,
    pub log_start: Offset,
    /// In order, each with those of its offsets that hold no record.
    pub batches: Vec<(Batch, OffsetSet)>,
    pub dropped_headers: u64,
}

impl Placing {
    pub fn check(
        source: Uuid,
        (offsets, log_start): (std::ops::Range<Offset>, Offset),
        bytes: Bytes,
        limits: BatchLimits,
    ) -> Result<Self, BatchError> {
        if ![Offset(0), offsets.start, offsets.end, MAX_PLACED_OFFSET].is_sorted() {
            return Err(BatchError::Malformed(
                "the offsets to place are out of range",
            ));
        }
        let (mut rest_bytes, mut next) = (bytes.len(), offsets.start);
        let mut placing = Self {
            source,
            offsets,
            log_start,
            batches: Vec::new(),
            dropped_headers: 0,
        };
        for batch in record::split(bytes) {
            let batch = batch?;
            rest_bytes -= batch.bytes.len();
            let BatchHeader {
                base_offset,
                last_offset_delta,
                control,
                ..
            } = batch.header;
            let room = placing.offsets.end - base_offset.clamp(Offset(0), placing.offsets.end);
            if control || base_offset < next || !(0..room).contains(&last_offset_delta.into()) {
                return Err(BatchError::Malformed("a batch is out of place"));
            }
            next = batch.header.last_offset() + 1;
            placing.add(batch, limits)?;
        }
        match rest_bytes {
            0 => Ok(placing),
            _ => Err(BatchError::Truncated),
        }
    }

    fn add(&mut self, mut batch: Batch, limits: BatchLimits) -> Result<(), BatchError> {
        batch.verify_crc()?;
        let (records, sent) = (batch.produced_records(limits)?, batch.header);
        let (mut missing, mut next, mut markers) = (OffsetSet::default(), sent.base_offset, 0);
        let mut max_timestamp = i64::MIN;
        for record in records.iter() {
            let record = record?;
            if !(next..=sent.last_offset()).contains(&record.offset) {
                return Err(BatchError::Malformed(
                    "the records of a batch are out of order",
                ));
            }
            if next < record.offset {
                missing.insert_range(next..record.offset);
            }
            (next, max_timestamp) = (record.offset + 1, max_timestamp.max(record.timestamp));
            markers += record.headers().filter(|it| is_marker_header(it.0)).count() as u64;
        }
        if next == sent.base_offset {
            return Ok(());
        }
        if markers > 0 {
            self.dropped_headers += markers;
            let edit = |_: &Record| Edit::DropHeaders(is_marker_header);
            batch = records.rewrite(sent.codec, edit)?.unwrap_or(batch);
        }
        // Its producer's id means another producer here, and its transaction is over.
        let unowned = BatchHeader::default();
        let wanted = BatchHeader {
            transactional: false,
            producer_id: unowned.producer_id,
            producer_epoch: unowned.producer_epoch,
            base_sequence: unowned.base_sequence,
            last_offset_delta: (next - 1 - sent.base_offset) as i32,
            max_timestamp,
            ..batch.header
        };
        missing.shrink();
        self.batches.push((batch.with_header(wanted)?, missing));
        Ok(())
    }

    pub fn size_bytes(&self) -> usize {
        let size = |(batch, missing): &(Batch, OffsetSet)| batch.bytes.len() + missing.size_bytes();
        self.batches.iter().map(size).sum::<usize>() + size_of_val(&self.batches[..])
    }
}
