//! Kafka's codecs, with a bound on what they inflate to.

use std::io::{self, BufRead, Cursor, Read, Write};

use flate2::write::GzEncoder;
use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::{BatchError, MAX_INFLATED_BYTES};
use crate::model::Codec;

/// Java wraps snappy blocks in this header: a magic and two versions. librdkafka sends one bare block.
const SNAPPY_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
pub(super) const SNAPPY_MAGIC: &[u8] = SNAPPY_HEADER.split_at(8).0;
const SNAPPY_BLOCK_SIZE: usize = 32 << 10;
/// Snappy's best case is a copy of 64 bytes written in 3.
const SNAPPY_MAX_RATIO: usize = 22;

/// Takes every form that may be in a log, which is more than a producer may send.
pub fn inflate(codec: Codec, input: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
    match codec {
        Codec::Snappy => {
            let (mut blocks, mut out) = (SnappyBlocks::new(input)?, Vec::new());
            while blocks.inflate_next(&mut out, limit)? {}
            Ok(out)
        }
        _ => drain(decoder(codec, input)?, input.len().saturating_mul(4), limit),
    }
}

/// Gives what [`inflate`] does, as it is read.
pub fn decoder<'a>(
    codec: Codec,
    input: impl AsRef<[u8]> + 'a,
) -> Result<Box<dyn Read + 'a>, BatchError> {
    Ok(match codec {
        Codec::None => Box::new(Cursor::new(input)),
        Codec::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(Cursor::new(input))),
        Codec::Snappy => Box::new(SnappyBlocks::new(input)?),
        Codec::Lz4 => Box::new(FrameDecoder::new(Cursor::new(input))),
        Codec::Zstd => Box::new(zstd::Decoder::with_buffer(Cursor::new(input)).map_err(failed)?),
    })
}

/// How much of what it has inflated a [`decoder`] may keep, where the producer chooses that freely.
pub fn window_bytes(codec: Codec, input: &[u8]) -> usize {
    match codec {
        Codec::Zstd => zstd_window_bytes(input),
        Codec::Snappy => SnappyBlocks::new(input).map_or(0, SnappyBlocks::largest_block_bytes),
        Codec::None | Codec::Gzip | Codec::Lz4 => 0,
    }
}

/// As RFC 8878 has it. A frame that gives its size needs no more than that.
fn zstd_window_bytes(frame: &[u8]) -> usize {
    const SINGLE_SEGMENT: u8 = 0x20;
    let window = match *frame {
        [_, _, _, _, flags, window, ..] if flags & SINGLE_SEGMENT == 0 => {
            (8 + u64::from(window & 7)) << (7 + (window >> 3))
        }
        _ => u64::MAX,
    };
    let content = zstd::zstd_safe::get_frame_content_size(frame).unwrap_or(Some(0));
    usize::try_from(window.min(content.unwrap_or(u64::MAX))).unwrap_or(usize::MAX)
}

/// Appends the compressed form of `input` to `out`.
pub fn compress(codec: Codec, input: &[u8], out: Vec<u8>) -> Result<Vec<u8>, BatchError> {
    let mut compressor = Compressor::new(codec, out, input.len())?;
    compressor.write(input)?;
    compressor.finish()
}

/// Appends to a buffer the compressed form of all that it is given.
pub enum Compressor {
    None(Vec<u8>),
    Gzip(GzEncoder<Vec<u8>>),
    Snappy(Vec<u8>),
    Lz4(FrameEncoder<Vec<u8>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

impl Compressor {
    /// It must be given exactly `size_bytes`.
    pub fn new(codec: Codec, mut out: Vec<u8>, size_bytes: usize) -> Result<Self, BatchError> {
        Ok(match codec {
            Codec::None => {
                out.reserve_exact(size_bytes);
                Self::None(out)
            }
            Codec::Gzip => Self::Gzip(GzEncoder::new(out, Default::default())),
            Codec::Snappy => {
                out.extend_from_slice(SNAPPY_HEADER);
                Self::Snappy(out)
            }
            Codec::Lz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                Self::Lz4(FrameEncoder::with_frame_info(frame, out))
            }
            Codec::Zstd => {
                let mut encoder = zstd::Encoder::new(out, 0).map_err(failed)?;
                let pledged = encoder.set_pledged_src_size(Some(size_bytes as u64));
                pledged.map_err(failed)?;
                Self::Zstd(encoder)
            }
        })
    }

    pub fn write(&mut self, input: &[u8]) -> Result<(), BatchError> {
        match self {
            Self::None(out) => out.write_all(input),
            Self::Gzip(encoder) => encoder.write_all(input),
            Self::Snappy(out) => {
                let mut encoder = snap::raw::Encoder::new();
                input.chunks(SNAPPY_BLOCK_SIZE).try_for_each(|block| {
                    let block = encoder.compress_vec(block)?;
                    out.write_all(&(block.len() as u32).to_be_bytes())?;
                    out.write_all(&block)
                })
            }
            Self::Lz4(encoder) => encoder.write_all(input),
            Self::Zstd(encoder) => encoder.write_all(input),
        }
        .map_err(failed)
    }

    pub fn finish(self) -> Result<Vec<u8>, BatchError> {
        match self {
            Self::None(out) | Self::Snappy(out) => Ok(out),
            Self::Gzip(encoder) => encoder.finish().map_err(failed),
            Self::Lz4(encoder) => encoder.finish().map_err(failed),
            Self::Zstd(encoder) => encoder.finish().map_err(failed),
        }
    }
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

/// One bare block, or blocks behind Java's header.
struct SnappyBlocks<T> {
    input: T,
    /// Where the next block starts, if there is one.
    position: Option<usize>,
    /// The block that is being read.
    block: Cursor<Vec<u8>>,
}

fn snappy_is_cut() -> BatchError {
    failed("a snappy block is cut off")
}

impl<T: AsRef<[u8]>> SnappyBlocks<T> {
    fn new(input: T) -> Result<Self, BatchError> {
        let position = match input.as_ref() {
            bare if !bare.starts_with(SNAPPY_MAGIC) => Some(0),
            framed if framed.len() < SNAPPY_HEADER.len() => return Err(snappy_is_cut()),
            framed => Some(SNAPPY_HEADER.len()).filter(|&start| start < framed.len()),
        };
        Ok(Self {
            input,
            position,
            block: Cursor::default(),
        })
    }

    fn largest_block_bytes(mut self) -> usize {
        let size = |block: &[u8]| snap::raw::decompress_len(block).ok();
        let sizes = std::iter::from_fn(|| size(self.next_block().ok()??));
        sizes.max().unwrap_or(0)
    }

    fn next_block(&mut self) -> Result<Option<&[u8]>, BatchError> {
        let input = self.input.as_ref();
        let (block, rest) = match self.position {
            None => return Ok(None),
            Some(0) => (input, &[][..]),
            Some(at) => {
                let (size, rest) = input[at..].split_first_chunk().ok_or_else(snappy_is_cut)?;
                let size = u32::from_be_bytes(*size) as usize;
                rest.split_at_checked(size).ok_or_else(snappy_is_cut)?
            }
        };
        self.position = (!rest.is_empty()).then_some(input.len() - rest.len());
        Ok(Some(block))
    }

    /// Appends a block to `out`, which may grow to `limit`. Says whether there was one.
    fn inflate_next(&mut self, out: &mut Vec<u8>, limit: usize) -> Result<bool, BatchError> {
        let Some(block) = self.next_block()? else {
            return Ok(false);
        };
        let (start, size) = (out.len(), snap::raw::decompress_len(block).map_err(failed)?);
        if size > limit - start {
            return Err(BatchError::TooLarge(limit));
        }
        if size > block.len() * SNAPPY_MAX_RATIO {
            return Err(failed("a snappy block claims more than it can hold"));
        }
        out.resize(start + size, 0);
        let inflated = snap::raw::Decoder::new().decompress(block, &mut out[start..]);
        inflated.map(|_| true).map_err(failed)
    }
}

impl<T: AsRef<[u8]>> Read for SnappyBlocks<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.block.fill_buf()?.is_empty() && self.position.is_some() {
            let mut block = std::mem::take(&mut self.block).into_inner();
            block.clear();
            let inflated = self.inflate_next(&mut block, MAX_INFLATED_BYTES);
            inflated.map_err(io::Error::other)?;
            self.block = Cursor::new(block);
        }
        self.block.read(buffer)
    }
}

pub(super) fn failed(cause: impl ToString) -> BatchError {
    BatchError::Codec(cause.to_string())
}
