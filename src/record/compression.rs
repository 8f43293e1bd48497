//! Kafka's codecs, with a bound on what they inflate to.

use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::BatchError;
use crate::model::Codec;

/// Java wraps snappy blocks in this header: a magic and two versions. librdkafka sends one bare block.
const SNAPPY_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
pub(super) const SNAPPY_MAGIC: &[u8] = SNAPPY_HEADER.split_at(8).0;
const SNAPPY_BLOCK_SIZE: usize = 32 << 10;
/// Snappy's best case is a copy of 64 bytes written in 3.
const SNAPPY_MAX_RATIO: usize = 22;

/// Takes every form that may be in a log, which is more than a producer may send.
pub fn inflate(codec: Codec, input: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
    let guess = input.len().saturating_mul(4);
    match codec {
        Codec::None => drain(input, input.len(), limit),
        Codec::Gzip => drain(flate2::bufread::MultiGzDecoder::new(input), guess, limit),
        Codec::Snappy => inflate_snappy(input, limit),
        Codec::Lz4 => drain(FrameDecoder::new(input), guess, limit),
        Codec::Zstd => {
            let decoder = zstd::Decoder::with_buffer(input).map_err(failed)?;
            drain(decoder, guess, limit)
        }
    }
}

/// Appends the compressed form of `input` to `out`.
pub fn compress(codec: Codec, input: &[u8], mut out: Vec<u8>) -> Result<Vec<u8>, BatchError> {
    let compress = || -> io::Result<Vec<u8>> {
        match codec {
            Codec::None => out.extend_from_slice(input),
            Codec::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(&mut out, Default::default());
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            Codec::Snappy => {
                out.extend_from_slice(SNAPPY_HEADER);
                let mut encoder = snap::raw::Encoder::new();
                for block in input.chunks(SNAPPY_BLOCK_SIZE) {
                    let block = encoder.compress_vec(block)?;
                    out.extend_from_slice(&(block.len() as u32).to_be_bytes());
                    out.extend_from_slice(&block);
                }
            }
            Codec::Lz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, &mut out);
                encoder.write_all(input)?;
                encoder.finish()?;
            }
            Codec::Zstd => out.extend_from_slice(&zstd::bulk::compress(input, 0)?),
        }
        Ok(out)
    };
    compress().map_err(failed)
}

/// Reads to the end, never holding room for more than one byte past `limit`.
pub(super) fn drain(
    mut reader: impl Read,
    guess: usize,
    limit: usize,
) -> Result<Vec<u8>, BatchError> {
    let mut out = Vec::new();
    loop {
        let room = (out.len() * 3).max(guess).max(256);
        let room = room.min(limit - out.len()) + 1;
        out.reserve_exact(room);
        let mut part = reader.by_ref().take(room as u64);
        let read = part.read_to_end(&mut out).map_err(failed)?;
        if out.len() > limit {
            return Err(BatchError::TooLarge(limit));
        }
        if read < room {
            return Ok(out);
        }
    }
}

fn inflate_snappy(input: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
    let mut out = Vec::new();
    let mut add = |block: &[u8]| {
        let (start, size) = (out.len(), snap::raw::decompress_len(block).map_err(failed)?);
        if size > limit - start {
            return Err(BatchError::TooLarge(limit));
        }
        if size > block.len() * SNAPPY_MAX_RATIO {
            return Err(failed("a snappy block claims more than it can hold"));
        }
        out.resize(start + size, 0);
        let inflated = snap::raw::Decoder::new().decompress(block, &mut out[start..]);
        inflated.map(drop).map_err(failed)
    };
    if input.starts_with(SNAPPY_MAGIC) {
        let cut = || failed("a snappy block is cut off");
        let mut rest = input.get(SNAPPY_HEADER.len()..).ok_or_else(cut)?;
        while !rest.is_empty() {
            let (size, after) = rest.split_first_chunk().ok_or_else(cut)?;
            let size = u32::from_be_bytes(*size) as usize;
            let (block, after) = after.split_at_checked(size).ok_or_else(cut)?;
            add(block)?;
            rest = after;
        }
    } else {
        add(input)?;
    }
    Ok(out)
}

pub(super) fn failed(cause: impl ToString) -> BatchError {
    BatchError::Codec(cause.to_string())
}
