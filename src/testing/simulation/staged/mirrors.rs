//! Records that a mirror places at their own offsets.

use std::ops::Range;

use uuid::Uuid;

use super::stage::{Stage, secs};
use crate::model::{Codec, Offset};
use crate::partition::{Placing, WriteError};
use crate::record::{BatchBuilder, BatchLimits, MAX_INFLATED_BYTES};

const SOURCE: Uuid = Uuid::from_u128(1);
const FAR: i64 = 10 << 32;

/// A stretch in which only these offsets have a record, all with one key. Gives the log's end.
fn place(stage: &Stage, source: Uuid, span: Range<i64>, held: &[i64]) -> Result<i64, WriteError> {
    let batch = |offset: &i64| {
        let mut batch = BatchBuilder::new(Codec::None);
        batch.push(5, Some(b"k"), Some(offset.to_string().as_bytes()), &[]);
        [&offset.to_be_bytes()[..], &batch.finish().unwrap()[8..]].concat()
    };
    let bytes = held.iter().flat_map(batch).collect();
    let offsets = (Offset(span.start)..Offset(span.end), Offset(0));
    let placing = Placing::check(
        source,
        offsets,
        bytes,
        BatchLimits::inflated(MAX_INFLATED_BYTES),
    )
    .unwrap();
    Ok(stage.world.block_on(stage.led(0).place(placing))?.0)
}

#[test]
fn a_mirror_goes_on_through_failovers_and_lost_disks_without_a_repeat() {
    let config = [("whittle.keep", "first"), ("max.compaction.lag.ms", "500")];
    let mut stage = Stage::seeded(0, 3, &config);
    assert_eq!(place(&stage, SOURCE, 0..9, &[2, 3, 7]).ok(), Some(9));
    stage.cut_power(0);
    stage.within(secs(10), "one leads", |stage| stage.leader().is_some());
    assert_eq!(place(&stage, SOURCE, 0..12, &[2, 3, 7, 9]).ok(), Some(12));
    stage.wait(secs(5));
    stage.wipe(0);
    stage.settle();
    let end = place(&stage, SOURCE, 12..FAR + 5, &[FAR]);
    assert_eq!(end.ok(), Some(FAR + 5));

    assert_eq!(stage.led(0).marks().high_watermark, Offset(FAR + 5));
    assert_eq!(stage.fetch_offsets().unwrap(), [2, 3, 7, 9, FAR as usize]);
    stage.write(&["k", "new"]);
    stage.expect_everywhere(&["2", "3", "7", "9", &FAR.to_string(), "new"]);
}

#[test]
fn a_mirror_is_refused_where_someone_else_has_written() {
    let stage = Stage::seeded(0, 1, &[]);
    place(&stage, SOURCE, 0..2, &[0, 1]).unwrap();
    let is_foreign = |outcome| matches!(outcome, Err(WriteError::NotAMirror(_)));
    assert!(is_foreign(place(&stage, Uuid::nil(), 2..3, &[2])));
    let beyond = place(&stage, SOURCE, 3..4, &[3]);
    assert!(matches!(beyond, Err(WriteError::OutOfRange { .. })));
    stage.write(&["own"]);
    assert!(is_foreign(place(&stage, SOURCE, 3..4, &[3])));
    stage.expect_everywhere(&["0", "1", "own"]);
}
