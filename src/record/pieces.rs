//! Reads and rewrites a stored batch a piece at a time, so that no size of batch holds a shard or its memory.

use std::io::Read;

use bytes::Bytes;

use super::batch::put_edited;
use super::compression::{self, Compressor, failed};
use super::records::Records;
use super::varint::{self, MAX_LONG_SIZE};
use super::{Batch, BatchError, BatchHeader, Edit, MAX_INFLATED_BYTES, Record};
use crate::model::Codec;

/// A piece is the whole records among this many bytes, or else one record. Tests cut far smaller ones.
const PIECE_BYTES: usize = if cfg!(test) { 300 } else { 1 << 20 };

/// The records of one batch, in order. Pieces are empty while a large record is being inflated.
pub struct Pieces {
    /// It counts the records that have not been given out.
    header: BatchHeader,
    /// Inflated, and not given out.
    pending: Bytes,
    /// Takes the place of `pending` once it is as long as it must be.
    gathered: Vec<u8>,
    /// `None` once it has given all.
    decoder: Option<Box<dyn Read>>,
    /// What the next read is expected to bring.
    guess_bytes: usize,
    inflated_bytes: usize,
    window_bytes: usize,
}

impl Batch {
    pub fn pieces(&self) -> Result<Pieces, BatchError> {
        let stored = self.bytes.slice(BatchHeader::SIZE..);
        let guess_bytes = stored.len().saturating_mul(4);
        let window_bytes = compression::window_bytes(self.header.codec, &stored);
        let (pending, decoder) = match self.header.codec {
            Codec::None => (stored, None),
            codec => (Bytes::new(), Some(compression::decoder(codec, stored)?)),
        };
        Ok(Pieces {
            header: self.header,
            pending,
            gathered: Vec::new(),
            decoder,
            guess_bytes,
            inflated_bytes: 0,
            window_bytes,
        })
    }
}

impl Pieces {
    pub fn is_finished(&self) -> bool {
        self.header.record_count <= 0
    }

    /// What it may come to hold by the time that it gives its next record: that, and the codec's window.
    pub fn needed_bytes(&self) -> usize {
        match self.decoder {
            Some(_) => {
                let goal_bytes = self.goal_bytes();
                goal_bytes + self.window_bytes.min(self.inflated_bytes + goal_bytes)
            }
            None => 0,
        }
    }

    /// Inflates up to a piece more, towards having `goal_bytes` pending. Says whether that is done.
    fn inflate(&mut self, goal_bytes: usize) -> Result<bool, BatchError> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(true);
        };
        if self.gathered.capacity() == 0 {
            self.gathered
                .reserve_exact(goal_bytes.min(self.guess_bytes));
            self.gathered.extend_from_slice(&self.pending);
        }
        let wanted = goal_bytes
            .saturating_sub(self.gathered.len())
            .min(PIECE_BYTES);
        let read = decoder.take(wanted as u64).read_to_end(&mut self.gathered);
        let read = read.map_err(failed)?;
        (self.inflated_bytes, self.guess_bytes) = (self.inflated_bytes + read, usize::MAX);
        if self.inflated_bytes > MAX_INFLATED_BYTES {
            return Err(BatchError::TooLarge(MAX_INFLATED_BYTES));
        }
        if read < wanted {
            self.decoder = None;
        } else if self.gathered.len() < goal_bytes {
            return Ok(false);
        }
        self.pending = std::mem::take(&mut self.gathered).into();
        Ok(true)
    }

    /// A piece, or the first pending record if that is larger.
    fn goal_bytes(&self) -> usize {
        let claimed = varint::take(&mut &self.pending[..], MAX_LONG_SIZE).unwrap_or(0);
        let size = claimed.clamp(0, MAX_INFLATED_BYTES as i64) as usize + MAX_LONG_SIZE;
        size.max(PIECE_BYTES)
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
        let goal_bytes = self.goal_bytes();
        let was_at_hand = self.decoder.is_none() || self.pending.len() >= goal_bytes;
        let is_at_hand = was_at_hand || self.inflate(goal_bytes)?;
        let rest = (self.header.record_count, self.pending.len());
        let (record_count, size) = if !is_at_hand {
            (0, 0)
        } else if self.decoder.is_none() && rest.1 <= PIECE_BYTES {
            rest
        } else {
            match self.measure() {
                // Reading has only just shown how large the next record is.
                (0, _) if !was_at_hand => (0, 0),
                (count, size) if (1..rest.0).contains(&count) => (count, size),
                // These are the last records, or no records at all, as reading them will say.
                _ => rest,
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

    /// Takes a record a part at a time, as the result is iterated. Most records are one part.
    pub fn push<'a>(
        &'a mut self,
        record: &Record<'a>,
    ) -> impl Iterator<Item = Result<(), BatchError>> + use<'a> {
        self.header.count_in(record);
        record
            .encoded
            .chunks(PIECE_BYTES)
            .map(|part| self.write(part))
    }

    pub(super) fn push_edited(&mut self, record: &Record, edit: Edit) -> Result<(), BatchError> {
        if put_edited(&mut self.pending, record, edit) {
            self.header.count_in(record);
        }
        self.compress_piece()
    }

    fn write(&mut self, part: &[u8]) -> Result<(), BatchError> {
        self.pending.extend_from_slice(part);
        self.compress_piece()
    }

    /// Once a whole one is pending.
    fn compress_piece(&mut self) -> Result<(), BatchError> {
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
