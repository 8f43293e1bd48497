use bytes::Bytes;
use fastrand::Rng;

use super::*;
use crate::model::{Codec, Offset};

type Blob = Option<Vec<u8>>;

#[derive(Clone, Debug, PartialEq)]
struct Plain {
    offset: Offset,
    timestamp: i64,
    key: Blob,
    value: Blob,
    headers: Vec<(Vec<u8>, Blob)>,
}

fn blob(rng: &mut Rng) -> Blob {
    let size = [0, 1, 63, 64, 200, 9000][rng.usize(..6)];
    (rng.u8(..5) > 0).then(|| (0..size).map(|_| rng.u8(..4)).collect())
}

fn random_batch(rng: &mut Rng, codec: Codec) -> (Vec<Plain>, Batch) {
    let mut builder = BatchBuilder::new(codec);
    let record = |offset| Plain {
        offset: Offset(offset),
        timestamp: [-1, rng.i64(..), rng.i64(0..1000)][rng.usize(..3)],
        key: blob(rng),
        value: blob(rng),
        headers: (0..rng.u8(..4))
            .map(|_| (vec![rng.u8(..2)], blob(rng)))
            .collect(),
    };
    let sent: Vec<Plain> = (0..9).map(record).collect();
    for r in &sent {
        let headers = r.headers.iter().map(|(n, v)| (&n[..], v.as_deref()));
        let headers: Vec<_> = headers.collect();
        builder.push(r.timestamp, r.key.as_deref(), r.value.as_deref(), &headers);
    }
    (sent, Batch::parse(builder.finish().unwrap()).unwrap())
}

fn read(batch: &Batch) -> Result<Vec<Plain>, BatchError> {
    let own = |bytes: Option<&[u8]>| bytes.map(<[u8]>::to_vec);
    let plain = |r: Record| Plain {
        offset: r.offset,
        timestamp: r.timestamp,
        key: own(r.key),
        value: own(r.value),
        headers: r.headers().map(|(n, v)| (n.to_vec(), own(v))).collect(),
    };
    let records = batch.records(1 << 20)?;
    records.iter().map(|record| record.map(plain)).collect()
}

#[test]
fn records_come_back_from_every_codec() {
    for seed in 0..100 {
        let (sent, batch) = random_batch(&mut Rng::with_seed(seed), Codec::ALL[seed as usize % 5]);
        assert_eq!(batch.verify_crc(), Ok(()));
        assert_eq!(read(&batch).unwrap(), sent, "seed {seed}");
    }
}

#[test]
fn a_rewrite_changes_only_what_it_is_told_to_and_ends_at_its_last_record() {
    for seed in 0..100 {
        let rng = &mut Rng::with_seed(seed);
        let codec = Codec::ALL[seed as usize % 5];
        let (mut expected, batch) = random_batch(rng, codec);
        let (dropped, stripped) = (rng.u16(..) | rng.u16(..), rng.u16(..));
        let has = |set: u16, offset: Offset| set >> offset.0 & 1 == 1;
        let edit = |record: &Record| match record.offset {
            offset if has(dropped, offset) => Edit::Drop,
            offset if has(stripped, offset) => Edit::DropHeaders(|name| name == [0]),
            _ => Edit::Keep,
        };
        let rewritten = batch
            .records(1 << 20)
            .unwrap()
            .rewrite(codec, edit)
            .unwrap();

        expected.retain(|record| !has(dropped, record.offset));
        for record in expected.iter_mut().filter(|r| has(stripped, r.offset)) {
            record.headers.retain(|(name, _)| name != &[0]);
        }
        let summary = rewritten.as_ref().map(|batch| {
            batch.verify_crc().unwrap();
            (batch.header.last_offset(), batch.header.max_timestamp)
        });
        let newest = expected.iter().map(|record| record.timestamp).max();
        assert_eq!(summary, expected.last().map(|r| r.offset).zip(newest));
        let found = rewritten.map_or(vec![], |batch| read(&batch).unwrap());
        assert_eq!(found, expected, "seed {seed}");
    }
}

#[test]
fn a_batch_reads_and_is_rewritten_in_pieces_as_it_is_whole() {
    for seed in 0..100 {
        let (rng, codec) = (&mut Rng::with_seed(seed), Codec::ALL[seed as usize % 5]);
        let (mut expected, batch) = random_batch(rng, codec);
        let pieces: Vec<_> = batch.pieces().unwrap().map(Result::unwrap).collect();
        let records = pieces.iter().flat_map(Records::iter).map(Result::unwrap);
        let kept: Vec<_> = records.filter(|record| record.offset.0 % 3 < 2).collect();
        let size = kept.iter().map(Record::size_bytes).sum();
        let mut rewriter = Rewriter::of(&batch.header, size).unwrap();
        (kept.iter()).for_each(|it| rewriter.push(it).for_each(Result::unwrap));
        let rewritten = rewriter.finish().unwrap();
        expected.retain(|record| record.offset.0 % 3 < 2);
        assert!(pieces.len() > 1, "seed {seed}");
        assert_eq!(rewritten.verify_crc(), Ok(()));
        assert_eq!(rewritten.header.last_offset(), Offset(7));
        assert_eq!(read(&rewritten).unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn a_damaged_batch_never_panics_and_fails_its_crc() {
    for seed in 0..1000 {
        let rng = &mut Rng::with_seed(seed);
        let (_, batch) = random_batch(rng, Codec::ALL[seed as usize % 5]);
        let mut bytes = batch.bytes.to_vec();
        let at = rng.usize(BatchHeader::UNCHECKED_SIZE..bytes.len().min(150));
        bytes[at] ^= rng.u8(1..);
        if let Ok(batch) = Batch::parse(bytes.into()) {
            assert_eq!(batch.verify_crc(), Err(BatchError::Checksum));
            read(&batch).ok();
            batch.pieces().map(Iterator::count).ok();
        }
    }
}

#[test]
fn inflation_stops_exactly_at_the_limit() {
    for codec in Codec::ALL {
        let packed = compression::compress(codec, &[7; 100_000], Vec::new()).unwrap();
        let size = |limit| compression::inflate(codec, &packed, limit).map(|out| out.len());
        assert_eq!(size(100_000), Ok(100_000));
        assert_eq!(size(99_999), Err(BatchError::TooLarge(99_999)));
    }
}

#[test]
fn snappy_may_be_one_bare_block_but_may_not_claim_the_impossible() {
    let bare = snap::raw::Encoder::new()
        .compress_vec(&[0; 500_000])
        .unwrap();
    let inflate = |input| compression::inflate(Codec::Snappy, input, MAX_INFLATED_BYTES);
    assert_eq!(inflate(&bare).unwrap(), [0; 500_000]);
    assert!(matches!(
        inflate(b"\xff\xff\xff\x0f\0"),
        Err(BatchError::Codec(_))
    ));
}

#[test]
fn splitting_ignores_a_cut_off_last_batch() {
    let (_, batch) = random_batch(&mut Rng::with_seed(1), Codec::None);
    for cut in [0, 5, 30, 100] {
        let bytes = Bytes::from([&batch.bytes[..], &batch.bytes, &batch.bytes[..cut]].concat());
        assert_eq!(split(bytes).map(Result::unwrap).count(), 2);
    }
}
