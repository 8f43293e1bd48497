//! The work that `benches/` times. It does no I/O, so it shows what the CPU is spent on.

use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::block_on;

use super::disk::{self, Files, MemoryDisk};
use super::in_memory::{SEGMENT, encoded, frames_of, open, path};
use super::produced::prepared;
use crate::lifetime::Rules;
use crate::model::{Codec, KeepRules, LogConfig, Offset};
use crate::partition::entry::Command;
use crate::partition::{FetchQuery, Partition};
use crate::record::BatchBuilder;

pub const BATCH_RECORDS: u64 = 100;

fn batch(codec: Codec, keys: impl Iterator<Item = u64>) -> Bytes {
    let mut batch = BatchBuilder::new(codec);
    for key in keys {
        let (key, value) = (
            format!("{key:016x}"),
            format!("{:100x}", key.wrapping_mul(key)),
        );
        batch.push(5, Some(key.as_bytes()), Some(value.as_bytes()), &[]);
    }
    batch.finish().expect("a batch")
}

/// For each codec, its name and the check of one produced batch.
pub fn validations() -> impl Iterator<Item = (String, impl Fn())> {
    Codec::ALL.into_iter().map(|codec| {
        let (batch, config) = (batch(codec, 0..BATCH_RECORDS), LogConfig::default());
        let validate = move || assert!(prepared(batch.clone(), &config).is_some());
        (format!("{codec:?}").to_lowercase(), validate)
    })
}

/// The files of a log of 100-byte records that has no checkpoint.
pub struct Log(Files);

impl Log {
    /// Record `n` has the key `key(n)`.
    pub fn new(keep: Option<&str>, records: u64, key: impl Fn(u64) -> u64) -> Self {
        let keep = KeepRules::parse(keep, None).expect("a rule");
        let rules = keep.map(|keep| Rules {
            keep,
            lagged: false,
        });
        let firsts = (0..records).step_by(BATCH_RECORDS as usize);
        let batches = firsts.map(|n| Ok(batch(Codec::None, (n..n + BATCH_RECORDS).map(&key))));
        let steps = [Err(Command::SetRules { rules, version: 0 })].into_iter();
        let frames = encoded(&frames_of(steps.chain(batches)));
        Self([(path(SEGMENT), disk::segment_file(&frames, usize::MAX))].into())
    }

    /// Folds every record, with 16 MiB for the key index.
    pub fn replay(&self) -> Replayed {
        let disk = MemoryDisk::holding(self.0.clone());
        Replayed(block_on(open(&disk)).expect("a sound log"))
    }
}

pub struct Replayed(Rc<Partition>);

impl Replayed {
    pub fn live_records(&self) -> u64 {
        self.0.status().live_records
    }

    /// Gives the size of the answer.
    pub fn fetch_all(&self) -> usize {
        let fetched = block_on(self.0.fetch(FetchQuery {
            offset: Offset(0),
            max_bytes: usize::MAX,
            at_least_one: true,
            max_batch_bytes: usize::MAX,
            committed_only: false,
        }));
        fetched.expect("a fetch").size_bytes
    }

    pub fn sweep(&self) {
        block_on(self.0.sweep_all()).expect("a sweep");
    }
}
