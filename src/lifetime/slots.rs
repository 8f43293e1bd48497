//! The offsets of one digest, or of a part of them, oldest first.

use smallvec::SmallVec;

use super::Liveness;
use crate::model::Offset;

/// A record's offset, and whether it is a tombstone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u64);

impl Slot {
    pub fn new(offset: Offset, tombstone: bool) -> Self {
        Self((offset.0 as u64) << 1 | u64::from(tombstone))
    }

    pub fn offset(self) -> Offset {
        Offset((self.0 >> 1) as i64)
    }

    pub fn is_tombstone(self) -> bool {
        self.0 & 1 == 1
    }
}

/// Cheap to take from at the front.
#[derive(Default)]
pub(super) struct Slots {
    all: SmallVec<[Slot; 3]>,
    /// How many at the front are gone. They are moved out in bulk.
    gone: u32,
    /// The table's epoch when the ended ones were last taken out, or 0 while the disk may hold more.
    pub sifted: u32,
}

impl Slots {
    #[inline]
    pub fn get(&self) -> &[Slot] {
        &self.all[self.gone as usize..]
    }

    #[inline]
    pub fn push(&mut self, slot: Slot) {
        self.all.push(slot);
    }

    /// Adds more, in any order, and drops those that have ended.
    pub fn merge(&mut self, more: &[Slot], liveness: &Liveness) {
        self.sift(liveness);
        let live = more.iter().filter(|slot| liveness.is_live(slot.offset()));
        self.all.extend(live.copied());
        self.all.sort_unstable();
        self.all.dedup();
    }

    /// Keeps only the newest, if it takes memory of its own.
    pub fn unload(&mut self) {
        if self.all.spilled() {
            *self = Self {
                all: SmallVec::from_iter(self.get().last().copied()),
                ..Self::default()
            };
        }
    }

    pub fn sift(&mut self, liveness: &Liveness) {
        self.all.drain(..std::mem::take(&mut self.gone) as usize);
        self.all.retain(|slot| liveness.is_live(slot.offset()));
    }

    /// Takes time for those before them, and not for those after.
    #[inline]
    pub fn remove(&mut self, rank: usize, count: usize) {
        let first = self.gone as usize;
        self.all.copy_within(first..first + rank, first + count);
        let gone = first + count;
        match u32::try_from(gone) {
            Ok(few) if gone * 4 < self.all.len() => self.gone = few,
            _ => {
                self.all.drain(..gone);
                self.gone = 0;
            }
        }
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        usize::from(self.all.spilled()) * self.all.capacity() * size_of::<Slot>()
    }
}
