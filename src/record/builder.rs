//! Writes a new batch.

use bytes::Bytes;

use super::records::{self, Header};
use super::{BatchError, BatchHeader};
use crate::model::{Codec, Producer};

pub struct BatchBuilder {
    pub(super) header: BatchHeader,
    /// Room for the header, then the records so far.
    pub(super) buffer: Vec<u8>,
}

impl BatchBuilder {
    pub fn new(codec: Codec) -> Self {
        Self::with_capacity(codec, 0)
    }

    /// A builder that takes this many bytes of records without growing.
    pub fn with_capacity(codec: Codec, bytes: usize) -> Self {
        let mut buffer = Vec::with_capacity(BatchHeader::SIZE + bytes);
        buffer.resize(BatchHeader::SIZE, 0);
        let header = BatchHeader {
            codec,
            ..BatchHeader::default()
        };
        Self { header, buffer }
    }

    pub fn producer(&mut self, producer: Producer, base_sequence: i32) {
        self.header.producer_id = producer.id;
        self.header.producer_epoch = producer.epoch;
        self.header.base_sequence = base_sequence;
    }

    pub fn transactional(&mut self) {
        self.header.transactional = true;
    }

    #[inline]
    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[Header],
    ) {
        let header = &mut self.header;
        if header.record_count == 0 {
            (header.base_timestamp, header.max_timestamp) = (timestamp, timestamp);
        }
        header.max_timestamp = header.max_timestamp.max(timestamp);
        header.record_count += 1;
        header.last_offset_delta += 1;
        let place = (header.last_offset(), timestamp);
        records::put(&mut self.buffer, header, place, (key, value), headers);
    }

    pub fn finish(self) -> Result<Bytes, BatchError> {
        self.header.compress_and_seal(self.buffer)
    }
}
