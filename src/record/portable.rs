//! Inflates only what both the Java client and librdkafka can read whole.
//!
//! Each codec has more forms than consumers know. A batch in one of them would stop a consumer for
//! good, or lose it records in silence, so a produced batch must be in the form that all clients write.

use std::io::Read;

use flate2::{Crc, Decompress, FlushDecompress, Status};

use super::BatchError;
use super::compression::{self, SNAPPY_MAGIC, drain, failed};
use crate::model::Codec;

/// Deflate's best case is a copy of 258 bytes written in 2 bits.
const GZIP_MAX_RATIO: usize = 1032;

const LZ4_MAGIC: [u8; 4] = 0x184d_2204_u32.to_le_bytes();
const LZ4_INDEPENDENT_BLOCKS: u8 = 0x20;
const LZ4_BLOCK_CHECKSUMS: u8 = 0x10;
const LZ4_CONTENT_SIZE: u8 = 0x08;
const LZ4_CONTENT_CHECKSUM: u8 = 0x04;
const LZ4_DICTIONARY: u8 = 0x01;
const LZ4_STORED_BLOCK: u32 = 1 << 31;
/// The reference decoder copies in wide steps, and so wants this many literals after the last match...
const LZ4_LAST_LITERALS: usize = 5;
/// ...and no match that starts this close to the end of its buffer.
const LZ4_MATCH_MARGIN: usize = 12;

const ZSTD_MAGIC: [u8; 4] = 0xfd2f_b528_u32.to_le_bytes();
/// The widest window that a streaming decoder takes unless it is told otherwise. Java's is not.
const ZSTD_MAX_WINDOW_LOG: u32 = 27;

pub fn inflate(codec: Codec, input: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
    match codec {
        Codec::Gzip => return inflate_gzip(input, limit),
        Codec::Zstd => return inflate_zstd(input, limit),
        Codec::Snappy => check_snappy(input)?,
        Codec::Lz4 => check_lz4(input)?,
        Codec::None => {}
    }
    compression::inflate(codec, input, limit)
}

fn require(holds: bool, rule: &'static str) -> Result<(), BatchError> {
    holds.then_some(()).ok_or_else(|| unportable(rule))
}

fn unportable(rule: &'static str) -> BatchError {
    failed(format_args!("{rule}, or some consumers could not read it"))
}

/// librdkafka stops after the first member. The stream is inflated in one call, since only then
/// does the decoder refuse a copy from before the start, as zlib does.
fn inflate_gzip(input: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
    const ONE_MEMBER: &str = "gzip must be one whole member, with nothing after it";
    let header = flate2::bufread::GzDecoder::new(input);
    require(header.header().is_some(), "gzip must begin with its header")?;
    let cut = || unportable(ONE_MEMBER);
    let (rest, size) = header.into_inner().split_last_chunk().ok_or_else(cut)?;
    let (stream, crc) = rest.split_last_chunk().ok_or_else(cut)?;
    let size = u32::from_le_bytes(*size) as usize;
    require(size / GZIP_MAX_RATIO <= stream.len(), ONE_MEMBER)?;
    if size > limit {
        return Err(BatchError::TooLarge(limit));
    }
    let (mut decoder, mut out) = (Decompress::new(false), vec![0; size]);
    let status = decoder.decompress(stream, &mut out, FlushDecompress::Finish);
    let ended = status.map_err(failed)? == Status::StreamEnd;
    let taken = (decoder.total_in() as usize, decoder.total_out() as usize);
    require(ended && taken == (stream.len(), size), ONE_MEMBER)?;
    let mut sum = Crc::new();
    sum.update(&out);
    if sum.sum() != u32::from_le_bytes(*crc) {
        return Err(failed("the gzip checksum does not match"));
    }
    Ok(out)
}

fn inflate_zstd(input: &[u8], limit: usize) -> Result<Vec<u8>, BatchError> {
    let rule = "zstd must be one standard frame, with nothing before or after it";
    let frame = input.strip_prefix(&ZSTD_MAGIC);
    let frame = frame.ok_or_else(|| unportable(rule))?;
    // Given a whole frame at once, the decoder may skip its checks of the window. Java's never does.
    let decoder = zstd::Decoder::with_buffer(ZSTD_MAGIC.chain(frame));
    let mut decoder = decoder.map_err(failed)?.single_frame();
    decoder
        .window_log_max(ZSTD_MAX_WINDOW_LOG)
        .map_err(failed)?;
    let out = drain(&mut decoder, input.len().saturating_mul(4), limit)?;
    require(decoder.finish().into_inner().1.is_empty(), rule)?;
    let claimed = zstd::zstd_safe::get_frame_content_size(input);
    require(
        claimed.is_ok_and(|size| size.is_none_or(|size| size == out.len() as u64)),
        "a zstd frame that gives its size must give the right one",
    )?;
    Ok(out)
}

/// The decoder already takes nothing but one bare block, or whole blocks behind one header.
fn check_snappy(input: &[u8]) -> Result<(), BatchError> {
    let header = input.strip_prefix(SNAPPY_MAGIC);
    let version = header.and_then(<[u8]>::first_chunk);
    require(
        version.is_none_or(|version| i32::from_be_bytes(*version) >= 1),
        "the version in a snappy header must be at least 1",
    )
}

/// Checks the frame's layout. The decoder checks its sums, sizes and reserved bits.
fn check_lz4(input: &[u8]) -> Result<(), BatchError> {
    let Some(&[flags, sizes, ref rest @ ..]) = input.strip_prefix(&LZ4_MAGIC) else {
        return require(false, "lz4 must be a standard frame, not a legacy one");
    };
    let linked = flags & LZ4_INDEPENDENT_BLOCKS == 0;
    require(!linked, "lz4 blocks must be independent, not linked")?;
    require(flags & LZ4_DICTIONARY == 0, "lz4 may not use a dictionary")?;
    let max_block_bytes = 1 << (8 + 2 * (sizes >> 4 & 7));
    let field = |flag: u8, size: usize| if flags & flag == 0 { 0 } else { size };
    let cut = || unportable("an lz4 frame must be whole, up to its end mark");
    let mut rest = rest.get(field(LZ4_CONTENT_SIZE, 8) + 1..).ok_or_else(cut)?;
    loop {
        let (word, after) = rest.split_first_chunk().ok_or_else(cut)?;
        let word = u32::from_le_bytes(*word);
        if word == 0 {
            let extra = after.len().checked_sub(field(LZ4_CONTENT_CHECKSUM, 4));
            let rule = "lz4 must be one frame, with nothing after it";
            return require(extra.ok_or_else(cut)? == 0, rule);
        }
        let size = (word & !LZ4_STORED_BLOCK) as usize;
        let (block, after) = after.split_at_checked(size).ok_or_else(cut)?;
        let stored = word & LZ4_STORED_BLOCK != 0;
        // Java takes an empty block for the end of the frame.
        require(size > usize::from(!stored), "an lz4 block may not be empty")?;
        require(
            stored || ends_in_literals(block, max_block_bytes) == Some(true),
            "an lz4 block must end in literals, as its format prescribes",
        )?;
        rest = after.get(field(LZ4_BLOCK_CHECKSUMS, 4)..).ok_or_else(cut)?;
    }
}

/// Whether a compressed block keeps its matches clear of its end, or `None` if it is cut off.
fn ends_in_literals(mut block: &[u8], max_block_bytes: usize) -> Option<bool> {
    let (mut size, mut last_match) = (0, None);
    loop {
        let token = *block.split_off_first()?;
        let literals = take_lz4_length(token >> 4, &mut block)?;
        block = block.get(literals..)?;
        if block.is_empty() {
            return Some(last_match.is_none_or(|start| {
                literals >= LZ4_LAST_LITERALS && start + LZ4_MATCH_MARGIN <= max_block_bytes
            }));
        }
        last_match = Some(size + literals);
        block = block.get(2..)?;
        size += literals + 4 + take_lz4_length(token & 15, &mut block)?;
    }
}

#[inline]
fn take_lz4_length(nibble: u8, block: &mut &[u8]) -> Option<usize> {
    let (mut length, mut goes_on) = (usize::from(nibble), nibble == 15);
    while goes_on {
        let byte = *block.split_off_first()?;
        length += usize::from(byte);
        goes_on = byte == 255;
    }
    Some(length)
}

#[cfg(test)]
mod tests;
