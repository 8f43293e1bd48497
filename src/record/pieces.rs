//! Reads and rewrites a stored batch a piece at a time, so that no size of batch holds a shard or its memory.

use std::io::Read;

use bytes::Bytes;

use super::compression::{self, Compressor, failed};
use super::records::Records;
use super::varint::{self, MAX_LONG_SIZE};
use super::{Batch, BatchError, BatchHeader, MAX_INFLATED_BYTES, Record};
use crate::model::Codec;

/// A piece is the whole records among this many bytes, or else one record. Tests cut far smaller ones.
const PIECE_BYTES: usize = if cfg!(test) { 300 } else { 1 << 20 };

/// The records of one batch, in order.
pub struct Pieces {
    /// It counts the records that have not been given out.
    header: BatchHeader,
    /// Inflated, and not given out.
    pending: Bytes,
    /// `None` once it has given all.
    decoder: Option<Box<dyn Read>>,
    /// What the next read is expected to bring.
    guess_bytes: usize,
    inflated_bytes: usize,
}

impl Batch {
    pub fn pieces(&self) -> Result<Pieces, BatchError> {
        let stored = self.bytes.slice(BatchHeader::SIZE..);
        let guess_bytes = stored.len().saturating_mul(4);
        let (pending, decoder) = match self.header.codec {
            Codec::None => (stored, None),
            codec => (Bytes::new(), Some(compression::decoder(codec, stored)?)),
        };
        Ok(Pieces {
            header: self.header,
            pending,
            decoder,
            guess_bytes,
            inflated_bytes: 0,
        })
    }
}

impl Pieces {
    pub fn is_finished(&self) -> bool {
        self.header.record_count <= 0
    }

    /// Inflates this many more bytes, or all that are left.
    fn inflate(&mut self, bytes: usize) -> Result<(), BatchError> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(());
        };
        let mut buffer = Vec::with_capacity(self.pending.len() + bytes.min(self.guess_bytes));
        buffer.extend_from_slice(&self.pending);
        let read = decoder.take(bytes as u64).read_to_end(&mut buffer);
        let read = read.map_err(failed)?;
        (self.pending, self.guess_bytes) = (buffer.into(), usize::MAX);
        self.inflated_bytes += read;
        if read < bytes {
            self.decoder = None;
        }
        match self.inflated_bytes > MAX_INFLATED_BYTES {
            true => Err(BatchError::TooLarge(MAX_INFLATED_BYTES)),
            false => Ok(()),
        }
    }

    /// The number and the size of the whole records at the front that make a piece.
    fn measure(&self) -> (i32, usize) {
        let (mut rest, mut count, mut size) = (&self.pending[..], 0, 0);
        while size < PIECE_BYTES && varint::take_bytes(&mut rest, MAX_LONG_SIZE).is_some() {
            (count, size) = (count + 1, self.pending.len() - rest.len());
        }
        (count, size)
    }

    fn take(&mut self) -> Result<Records, BatchError> {
        if self.pending.len() < PIECE_BYTES {
            self.inflate(PIECE_BYTES)?;
        }
        let (record_count, size) = loop {
            let rest = (self.header.record_count, self.pending.len());
            if self.decoder.is_none() && rest.1 <= PIECE_BYTES {
                break rest;
            }
            match self.measure() {
                (count, size) if (1..rest.0).contains(&count) => break (count, size),
                _ if self.decoder.is_none() => break rest,
                _ => self.inflate(rest.1.max(1))?,
            }
        };
        self.header.record_count -= record_count;
        Ok(Records {
            header: BatchHeader {
                record_count,
                ..self.header
            },
            bytes: self.pending.split_to(size),
            max_int_size: MAX_LONG_SIZE,
        })
    }
}

impl Iterator for Pieces {
    type Item = Result<Records, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let piece = (!self.is_finished()).then(|| self.take())?;
        Some(piece.inspect_err(|_| self.header.record_count = 0))
    }
}

impl Records {
    pub fn count(&self) -> i32 {
        self.header.record_count
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }
}

impl Record<'_> {
    pub fn size_bytes(&self) -> usize {
        self.encoded.len()
    }
}

/// Makes a batch of some of another's records, as [`Records::rewrite`] does, and holds them only compressed.
pub struct Rewriter {
    header: BatchHeader,
    compressor: Compressor,
    pending: Vec<u8>,
}

impl Rewriter {
    /// `size_bytes` is that of all the records to come. Some clients need it ahead of them.
    pub fn of(batch: &BatchHeader, size_bytes: usize) -> Result<Self, BatchError> {
        let room = vec![0; BatchHeader::SIZE];
        Ok(Self {
            header: batch.emptied(batch.codec),
            compressor: Compressor::new(batch.codec, room, size_bytes)?,
            pending: Vec::new(),
        })
    }

    pub fn push(&mut self, record: &Record) -> Result<(), BatchError> {
        self.header.count_in(record);
        self.pending.extend_from_slice(record.encoded);
        if self.pending.len() >= PIECE_BYTES {
            self.compressor.write(&self.pending)?;
            self.pending.clear();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Batch, BatchError> {
        self.compressor.write(&self.pending)?;
        Batch::parse(self.header.seal(self.compressor.finish()?))
    }
}
