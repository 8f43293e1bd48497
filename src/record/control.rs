//! Control records, which clients act on but do not deliver.

use bytes::Bytes;

use super::{Batch, BatchBuilder, BatchError, Record};
use crate::model::{Codec, LeaderEpoch, Offset, Producer};

// A key is a version and a type, of two bytes each.
const ABORT: [u8; 4] = [0, 0, 0, 0];
const COMMIT: [u8; 4] = [0, 0, 0, 1];
/// No client knows this type, so all of them step over it.
const GAP: [u8; 4] = [0, 0, 0x7f, 0xff];

/// The batch that commits or aborts a producer's transaction.
pub fn transaction_end(
    producer: Producer,
    commit: bool,
    coordinator_epoch: i32,
    now_ms: i64,
) -> Bytes {
    let mut batch = control(
        if commit { COMMIT } else { ABORT },
        coordinator_epoch,
        now_ms,
    );
    batch.producer(producer, -1);
    batch.transactional();
    batch.header.seal(batch.buffer)
}

/// The batch that moves a consumer past a gap whose last offset is `offset`.
pub fn gap_filler(offset: Offset, epoch: LeaderEpoch, now_ms: i64) -> Bytes {
    let mut batch = control(GAP, 0, now_ms);
    batch.header.base_offset = offset;
    batch.header.leader_epoch = epoch;
    batch.header.seal(batch.buffer)
}

/// Whether a control record commits or aborts. `None` for any other type.
pub fn control_outcome(record: &Record) -> Option<bool> {
    match *record.key?.first_chunk()? {
        COMMIT => Some(true),
        ABORT => Some(false),
        _ => None,
    }
}

/// Whether a batch from [`transaction_end`] commits, and its coordinator's epoch.
pub fn read_transaction_end(batch: &Batch) -> Result<(bool, i32), BatchError> {
    let records = batch.records(0)?;
    let read = |record: Record| {
        let epoch = record.value?.last_chunk()?;
        Some((control_outcome(&record)?, i32::from_be_bytes(*epoch)))
    };
    let first = records.iter().next().transpose()?;
    let outcome = first.and_then(read);
    outcome.ok_or(BatchError::Malformed("a control record cannot be read"))
}

fn control(key: [u8; 4], coordinator_epoch: i32, now_ms: i64) -> BatchBuilder {
    let mut value = [0; 6];
    value[2..].copy_from_slice(&coordinator_epoch.to_be_bytes());
    let mut batch = BatchBuilder::new(Codec::None);
    batch.header.control = true;
    batch.push(now_ms, Some(&key), Some(&value), &[]);
    batch
}
