//! The part of a partition's key index that is in memory.
//!
//! The index is a set of (digest, offset) pairs. Nothing is deleted from it when a record ends:
//! the ended set says which pairs still count, and the rest fall away when they are next met.

use smallvec::SmallVec;

use super::{Digest, DigestMap, Liveness};
use crate::model::Offset;

/// The table is cut up by digest, so that no growth or sort of one part stalls the shard.
const BUCKET_BITS: u32 = 6;

/// A record's offset, and whether it is a tombstone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u64);

/// One pair of the index.
pub type KeyEntry = (Digest, Slot);

impl Slot {
    pub(super) fn new(offset: Offset, tombstone: bool) -> Self {
        Self((offset.0 as u64) << 1 | u64::from(tombstone))
    }

    pub fn offset(self) -> Offset {
        Offset((self.0 >> 1) as i64)
    }

    pub(super) fn is_tombstone(self) -> bool {
        self.0 & 1 == 1
    }
}

/// The records of one digest, oldest first.
#[derive(Default)]
pub(super) struct Members {
    slots: SmallVec<[Slot; 3]>,
    /// How many at the front are gone. They are moved out in bulk, to keep a large count cheap.
    gone: u32,
    /// 0 while the disk may hold more. Otherwise the table's epoch when they were last sifted.
    sifted: u32,
}

impl Members {
    pub(super) fn slots(&self) -> &[Slot] {
        &self.slots[self.gone as usize..]
    }

    pub(super) fn drop_oldest(&mut self, count: usize) {
        let gone = self.gone as usize + count;
        match u32::try_from(gone) {
            Ok(few) if gone * 4 < self.slots.len() => self.gone = few,
            _ => {
                self.slots.drain(..gone);
                self.gone = 0;
            }
        }
    }

    /// Keeps the oldest, and drops this many after it.
    pub(super) fn drop_after_oldest(&mut self, count: usize) {
        let oldest = self.gone as usize;
        self.slots.swap(oldest, oldest + count);
        self.drop_oldest(count);
    }

    fn heap_bytes(&self) -> usize {
        usize::from(self.slots.spilled()) * self.slots.capacity() * size_of::<Slot>()
    }
}

#[derive(Default)]
struct Bucket {
    members: DigestMap<Members>,
    /// Pairs that are on no disk yet.
    unsaved: Vec<KeyEntry>,
}

impl Bucket {
    #[inline]
    fn members_of(&mut self, digest: Digest) -> &mut Members {
        self.members.get_or_insert_with(digest, Members::default)
    }
}

#[derive(Default)]
pub struct KeyTable {
    /// Empty until the first key arrives.
    buckets: Vec<Bucket>,
    members_heap_bytes: usize,
    /// Counts the times that records ended anywhere but at the front of their groups.
    epoch: u32,
}

impl KeyTable {
    /// Leaves the digests that are not loaded. Their cache misses overlap, instead of queueing.
    pub fn retain_missing(&self, digests: &mut Vec<Digest>) {
        if self.buckets.is_empty() {
            return;
        }
        let map = |digest| &self.buckets[bucket_of(digest)].members;
        digests.iter().for_each(|&d| map(d).prefetch_place(d));
        digests.iter().for_each(|&d| map(d).prefetch_entry(d));
        digests.retain(|&digest| !self.is_loaded(digest));
    }

    /// Whether all the digest's records are in memory, as the fold needs them to be.
    #[inline]
    pub fn is_loaded(&self, digest: Digest) -> bool {
        let bucket = self.buckets.get(bucket_of(digest));
        let members = bucket.and_then(|bucket| bucket.members.get(digest));
        members.is_some_and(|members| members.sifted != 0)
    }

    /// Takes in what the disk holds for a digest, in any order.
    #[inline]
    pub fn load(&mut self, digest: Digest, stored: &[Slot], liveness: &Liveness) {
        let members = bucket(&mut self.buckets, digest).members_of(digest);
        members.sifted = self.epoch.saturating_add(1);
        if stored.is_empty() && members.slots.is_empty() {
            return;
        }
        self.members_heap_bytes -= members.heap_bytes();
        members.slots.extend_from_slice(stored);
        members.slots.retain(|slot| liveness.is_live(slot.offset()));
        members.slots.sort_unstable();
        members.slots.dedup();
        members.gone = 0;
        self.members_heap_bytes += members.heap_bytes();
    }

    /// The unsaved pairs, in lists that follow each other in the order of digests.
    pub fn take_unsaved(&mut self) -> Vec<Vec<KeyEntry>> {
        let buckets = self.buckets.iter_mut();
        buckets.map(|b| std::mem::take(&mut b.unsaved)).collect()
    }

    /// Takes back pairs that could not be saved.
    pub fn restore_unsaved(&mut self, entries: impl IntoIterator<Item = KeyEntry>) {
        for entry in entries {
            bucket(&mut self.buckets, entry.0).unsaved.push(entry);
        }
    }

    pub fn size_bytes(&self) -> usize {
        let bucket_bytes = |bucket: &Bucket| {
            bucket.members.size_bytes() + bucket.unsaved.capacity() * size_of::<KeyEntry>()
        };
        self.members_heap_bytes + self.buckets.iter().map(bucket_bytes).sum::<usize>()
    }

    #[inline]
    pub(super) fn push(&mut self, digest: Digest, slot: Slot) {
        let bucket = bucket(&mut self.buckets, digest);
        bucket.unsaved.push((digest, slot));
        let members = bucket.members_of(digest);
        self.members_heap_bytes -= members.heap_bytes();
        members.slots.push(slot);
        self.members_heap_bytes += members.heap_bytes();
    }

    /// The live records of a digest that is loaded.
    #[inline]
    pub(super) fn live(&mut self, digest: Digest, liveness: &Liveness) -> &mut Members {
        let members = bucket(&mut self.buckets, digest).members_of(digest);
        debug_assert!(members.sifted != 0, "a digest is loaded before it is used");
        let current = self.epoch.saturating_add(1);
        if members.sifted != current || current == u32::MAX {
            members.slots.retain(|slot| liveness.is_live(slot.offset()));
            (members.gone, members.sifted) = (0, current);
        }
        let purged = |slot: &Slot| slot.offset() < liveness.log_start();
        if members.slots().first().is_some_and(purged) {
            members.drop_oldest(members.slots().partition_point(purged));
        }
        members
    }

    /// Notes that records have ended which some list may still hold.
    pub(super) fn disturb(&mut self) {
        self.epoch = self.epoch.saturating_add(1);
    }
}

fn bucket_of(digest: Digest) -> usize {
    (digest.high >> (64 - BUCKET_BITS)) as usize
}

#[inline]
fn bucket(buckets: &mut Vec<Bucket>, digest: Digest) -> &mut Bucket {
    if buckets.is_empty() {
        buckets.resize_with(1 << BUCKET_BITS, Bucket::default);
    }
    &mut buckets[bucket_of(digest)]
}
