//! The keys and values of generated records.

use bytes::{Buf, BufMut};

use super::{KeyDistributor, Workload};

/// The number of keys that the OpenMessaging Benchmark's round robin uses.
const DEFAULT_KEYS: u64 = 10_000;
const MAX_POOL_BYTES: usize = 64 << 20;

/// The first bytes of every value: who sent it, its place in its stream, and when it was due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub run: u32,
    /// Counted within the topic.
    pub producer: u32,
    /// Counted from 0 for each producer and partition.
    pub sequence: u64,
    /// Since the start of the run.
    pub due_ns: u64,
}

impl Stamp {
    pub const SIZE: usize = 26;
    const MAGIC: u16 = u16::from_be_bytes(*b"wb");

    /// `None` for a value that no run of the load generator wrote.
    #[inline]
    pub fn read(mut value: &[u8]) -> Option<Self> {
        (value.len() >= Self::SIZE && value.get_u16() == Self::MAGIC).then(|| Self {
            run: value.get_u32(),
            producer: value.get_u32(),
            sequence: value.get_u64(),
            due_ns: value.get_u64(),
        })
    }

    #[inline]
    fn write(self, mut value: &mut [u8]) {
        value.put_u16(Self::MAGIC);
        value.put_u32(self.run);
        value.put_u32(self.producer);
        value.put_u64(self.sequence);
        value.put_u64(self.due_ns);
    }
}

/// Sixteen hexadecimal digits. The same number gives the same key and partition in every run.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    #[inline]
    pub fn text(&self) -> [u8; 16] {
        std::array::from_fn(|i| b"0123456789abcdef"[(self.0 >> (60 - 4 * i)) as usize & 15])
    }

    #[inline]
    pub fn partition(&self, partitions: usize) -> usize {
        let mixed = self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mixed = (mixed ^ (mixed >> 32)).wrapping_mul(0xD6E8_FEB8_6659_FD93);
        ((u128::from(mixed) * partitions as u128) >> 64) as usize
    }
}

/// One thread's supply of keys and values.
pub struct Source {
    distributor: KeyDistributor,
    keys: u64,
    key_repeat: u64,
    seed: u64,
    values: Vec<Vec<u8>>,
    next_value: usize,
}

impl Source {
    pub fn new(workload: &Workload, run: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(run.into());
        let size = workload.value_bytes;
        let count = workload.distinct_values.min(MAX_POOL_BYTES / size).max(1);
        let values = (0..count).map(|_| {
            let mut value = vec![0; size];
            random.fill(&mut value[..(size as f64 * workload.random_ratio) as usize]);
            value
        });
        Self {
            values: values.collect(),
            next_value: 0,
            distributor: workload.distributor,
            keys: workload.keys.unwrap_or(match workload.distributor {
                KeyDistributor::Random => u64::MAX,
                _ => DEFAULT_KEYS,
            }),
            key_repeat: workload.key_repeat,
            seed: random.u64(..),
        }
    }

    /// The key of a topic's `number`th record.
    #[inline]
    pub fn key(&self, number: u64) -> Option<Key> {
        let turn = || number / self.key_repeat;
        match self.distributor {
            KeyDistributor::None => None,
            KeyDistributor::RoundRobin => Some(Key(turn() % self.keys)),
            KeyDistributor::Random => {
                let seed = self.seed ^ turn().wrapping_mul(0x9E37_79B9_7F4A_7C15);
                Some(Key(fastrand::Rng::with_seed(seed).u64(..self.keys)))
            }
        }
    }

    #[inline]
    pub fn value(&mut self, stamp: Stamp) -> &[u8] {
        self.next_value += 1;
        if self.next_value == self.values.len() {
            self.next_value = 0;
        }
        let value = &mut self.values[self.next_value];
        stamp.write(value);
        value
    }
}
