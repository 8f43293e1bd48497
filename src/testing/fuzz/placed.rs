//! What a mirror sends: batches that bring their own offsets.

use bytes::Bytes;
use uuid::Uuid;

use super::Target;
use super::produced::batch_of;
use crate::lifetime::is_marker_header;
use crate::model::{Codec, Offset};
use crate::partition::Placing;
use crate::record::{BatchHeader, BatchLimits};

const INFLATED_BYTES: usize = 1 << 20;

/// A byte each for the first offset and the end, then a batch. Its length and CRC are made to match.
pub const PLACED: Target = Target {
    run: |input| placed(input).is_some(),
    samples: || {
        let records = [("a", &[][..]), ("b", &[("whittle.delete", "0")])];
        let sample = |codec| [&[0, 9][..], &batch_of(codec, &records)].concat();
        Codec::ALL.map(sample).into()
    },
};

fn placed(input: &[u8]) -> Option<()> {
    let (&[start, end], batch) = input.split_first_chunk()?;
    let (offsets, mut sent) = (Offset(start.into())..Offset(end.into()), batch.to_vec());
    let crc = crc32c::crc32c(batch.get(BatchHeader::UNCHECKED_SIZE..)?);
    sent[8..12].copy_from_slice(&(batch.len() as u32 - 12).to_be_bytes());
    sent[17..21].copy_from_slice(&crc.to_be_bytes());
    let place = (offsets.clone(), Offset(0));
    let placing = Placing::check(
        Uuid::nil(),
        place,
        Bytes::from(sent),
        BatchLimits::inflated(INFLATED_BYTES),
    )
    .ok()?;
    for (batch, missing) in &placing.batches {
        assert_eq!(batch.verify_crc(), Ok(()));
        let (header, mut count) = (batch.header, 0);
        let records = batch.records(INFLATED_BYTES).expect("checked records");
        for record in records.iter().map(|it| it.expect("a checked record")) {
            assert!(offsets.contains(&record.offset));
            assert!(!record.headers().any(|it| is_marker_header(it.0)));
            count += 1;
        }
        assert_eq!(count + missing.len(), header.last_offset_delta as u64 + 1);
        assert!(!header.transactional && !header.control && header.producer_id < 0);
    }
    Some(())
}
