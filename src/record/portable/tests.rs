use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use zstd::zstd_safe::CParameter;

use super::*;
use crate::record::{Batch, BatchHeader, BatchLimits};

const LIMIT: usize = 1 << 20;

fn content() -> Vec<u8> {
    let line = |n| format!("{n:05}").repeat(200).into_bytes();
    (0..300).flat_map(line).collect()
}

fn packed(codec: Codec, content: &[u8]) -> Vec<u8> {
    compression::compress(codec, content, Vec::new()).unwrap()
}

fn lz4(frame: FrameInfo, content: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// A frame with these bytes between its header and its end mark.
fn lz4_around(blocks: &[u8]) -> Vec<u8> {
    [&packed(Codec::Lz4, b"a")[..7], blocks, &[0; 4]].concat()
}

fn lz4_of_block(block: &[u8]) -> Vec<u8> {
    lz4_around(&[&(block.len() as u32).to_le_bytes(), block].concat())
}

fn zstd(parameter: CParameter, content: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.set_parameter(parameter).unwrap();
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

fn snappy_of_version(version: [u8; 4], content: &[u8]) -> Vec<u8> {
    let mut bytes = packed(Codec::Snappy, content);
    bytes[8..12].copy_from_slice(&version);
    bytes
}

#[test]
fn every_form_that_clients_write_is_taken() {
    let content = content();
    let named = flate2::GzBuilder::new().filename("batch").extra([1, 2]);
    let mut named = named.write(Vec::new(), flate2::Compression::none());
    named.write_all(&content).unwrap();
    let summed = FrameInfo::new()
        .block_size(BlockSize::Max4MB)
        .block_checksums(true)
        .content_checksum(true)
        .content_size(Some(content.len() as u64));
    let bare = snap::raw::Encoder::new().compress_vec(&content).unwrap();
    let mut forms = vec![
        (Codec::Gzip, named.finish().unwrap()),
        (Codec::Snappy, bare),
        (Codec::Snappy, snappy_of_version([1, 0, 0, 0], &content)),
        (Codec::Lz4, lz4(summed, &content)),
        (Codec::Zstd, zstd(CParameter::ChecksumFlag(true), &content)),
        (Codec::Zstd, zstd(CParameter::WindowLog(27), &content)),
    ];
    forms.extend(Codec::ALL.map(|codec| (codec, packed(codec, &content))));
    for (codec, form) in forms {
        let size = content.len();
        assert!(inflate(codec, &form, size).unwrap() == content, "{codec:?}");
        let cramped = inflate(codec, &form, size - 1);
        assert_eq!(cramped, Err(BatchError::TooLarge(size - 1)), "{codec:?}");
    }
}

#[test]
fn a_form_that_consumers_cannot_read_is_refused_but_opens_if_it_is_stored() {
    use Codec::{Gzip, Lz4, Snappy, Zstd};
    let content = content();
    let twice = |codec| [packed(codec, b"one"), packed(codec, b"two")].concat();
    let (frame, block) = (packed(Lz4, &content), lz4_flex::compress(&content));
    let size = (block.len() as u32).to_le_bytes();
    let legacy = [&b"\x02\x21\x4c\x18"[..], &size, &block].concat();
    let linked = lz4(FrameInfo::new().block_mode(BlockMode::Linked), &content);
    // One literal, and a match that leaves too little of 64 KiB for the next.
    let crowded = [&b"\x1fa\x01\0"[..], &[255; 256], b"\xe3\0\x01\0\x50abcde"].concat();
    let skippable = b"\x50\x2a\x4d\x18\x01\0\0\0x";
    let plain = packed(Zstd, &content);
    let wide = b"\x28\xb5\x2f\xfd\x80\xa0\x01\0\0\0\x09\0\0a";
    // Three bytes, copied from before the first.
    let mut zeros = Crc::new();
    zeros.update(&[0; 3]);
    let (header, crc) = (packed(Gzip, b""), zeros.sum().to_le_bytes());
    let early = [&header[..10], b"\x03\x02\0", &crc, b"\x03\0\0\0"].concat();
    let forms = [
        (Gzip, twice(Gzip), "one whole member"),
        (Gzip, early, "codec failed"),
        (Snappy, snappy_of_version([0; 4], &content), "version"),
        (Snappy, snappy_of_version([255; 4], &content), "version"),
        (Lz4, linked, "linked"),
        (Lz4, legacy, "legacy"),
        (Lz4, frame[..frame.len() - 4].to_vec(), "end mark"),
        (Lz4, [&frame[..], b"more"].concat(), "nothing after"),
        (Lz4, twice(Lz4), "nothing after"),
        (Lz4, lz4_around(b"\0\0\0\x80\x01\0\0\x80a"), "empty"),
        (Lz4, lz4_of_block(b"\0"), "empty"),
        (Lz4, lz4_of_block(b"\x1aa\x01\0\x40abcd"), "literals"),
        (Lz4, lz4_of_block(&crowded), "literals"),
        (Zstd, twice(Zstd), "one standard frame"),
        (Zstd, [skippable, &plain[..]].concat(), "one standard frame"),
        (Zstd, [&plain[..], skippable].concat(), "one standard frame"),
        (Zstd, wide.to_vec(), "too much memory"),
    ];
    for (codec, form, cause) in forms {
        let refusal = inflate(codec, &form, LIMIT).expect_err(cause).to_string();
        assert!(refusal.contains(cause), "{codec:?}, {cause}: {refusal}");
        compression::inflate(codec, &form, LIMIT).expect(cause);
    }
}

#[test]
fn nothing_may_be_missing_from_a_codec_or_follow_it() {
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let content = &content()[..3000];
        let whole = packed(codec, content);
        for end in 0..whole.len() {
            let read = inflate(codec, &whole[..end], LIMIT);
            // A snappy header without blocks is whole, and holds no record.
            assert!(!read.is_ok_and(|out| !out.is_empty()), "{codec:?} at {end}");
        }
        for extra in 1..20 {
            let longer = [&whole[..], &vec![0; extra]].concat();
            assert!(inflate(codec, &longer, LIMIT).is_err(), "{codec:?} {extra}");
        }
    }
}

#[test]
fn whatever_is_taken_reads_the_same_once_it_is_stored() {
    let mut taken = 0;
    for seed in 0..4000 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let codec = Codec::ALL[1 + seed as usize % 4];
        let content: Vec<u8> = (0..200).map(|_| rng.u8(..3)).collect();
        let mut form = packed(codec, &content);
        let at = rng.usize(..form.len());
        form[at] ^= 1 << rng.u8(..8);
        if let Ok(out) = inflate(codec, &form, LIMIT) {
            let stored = compression::inflate(codec, &form, LIMIT);
            assert_eq!(stored, Ok(out), "seed {seed}");
            taken += 1;
        }
    }
    assert!(taken > 100);
}

#[test]
fn a_number_padded_beyond_five_bytes_is_refused_but_opens_if_it_is_stored() {
    // The fields of a record with one header, after its attributes and timestamp.
    let fields = [0u8, 1, 1, 2, 0, 1];
    let padded = |byte: u8, size: usize| [&[byte | 0x80], &vec![0x80; size - 2][..], &[0]].concat();
    for (size, place) in (5..=6).flat_map(|size| (0..=6).map(move |place| (size, place))) {
        let number = |at, byte| match at == place {
            true => padded(byte, size),
            false => vec![byte],
        };
        let mut body = vec![0, 0];
        body.extend((0..).zip(fields).flat_map(|(at, byte)| number(at, byte)));
        let length = number(6, body.len() as u8 * 2);
        let header = BatchHeader {
            record_count: 1,
            ..BatchHeader::default()
        };
        let bytes = header.seal([vec![0; BatchHeader::SIZE], length, body].concat());
        let batch = Batch::parse(bytes).unwrap();
        assert!(batch.records(0).unwrap().iter().all(|it| it.is_ok()));
        let records = batch.produced_records(BatchLimits::inflated(0)).unwrap();
        assert_eq!(records.iter().all(|it| it.is_ok()), size == 5, "{place}");
    }
}

#[test]
fn the_window_is_what_a_decoder_would_keep() {
    let (content, window) = (content(), compression::window_bytes);
    for log in [10, 17, 27] {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.set_parameter(CParameter::WindowLog(log)).unwrap();
        encoder.write_all(&content).unwrap();
        assert_eq!(window(Codec::Zstd, &encoder.finish().unwrap()), 1 << log);
    }
    let one_segment = zstd::bulk::compress(&content, 3).unwrap();
    assert_eq!(window(Codec::Zstd, &one_segment), content.len());
    let bare = snap::raw::Encoder::new().compress_vec(&content).unwrap();
    assert_eq!(window(Codec::Snappy, &bare), content.len());
    assert_eq!(
        window(Codec::Snappy, &packed(Codec::Snappy, &content)),
        32 << 10
    );
}
