//! The part of a partition's key index that is in memory.
//!
//! The index is a set of (digest, offset) pairs. Nothing is deleted from it when a record ends:
//! the ended set says which pairs still count, and the rest fall away when they are next met.
//! A digest's *list* is its live records. A short one is held whole, and a [`LongList`] in chunks,
//! so that what a record costs does not depend on the length of its list.

use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::long_list::{ChunkCount, LongList, Wanted};
use super::slots::{Slot, Slots};
use super::{Digest, DigestMap, Liveness, OffsetSet};
use crate::model::{Offset, Period};

/// The table is cut up by digest, so that no growth or sort of one part stalls the shard.
const BUCKET_BITS: u32 = 6;
/// A busy digest fills one bucket alone. Sorting more than this would hold the shard.
const MAX_UNSAVED_PAIRS: usize = 1 << 17;
/// With no more long lists than this, looking in each costs less than reading a record to learn its list.
const FEW_LONG_LISTS: usize = 2;
/// Reading one record from the log costs about as much as counting this many in the index.
const PAIRS_PER_READ: u64 = 64;
const EVERYWHERE: RangeInclusive<Offset> = Offset(0)..=Offset(i64::MAX);

/// One pair of the index.
pub type KeyEntry = (Digest, Slot);

/// What the fold must be given before it can go on.
#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    /// What the runs hold for a digest: [`KeyTable::load`] or [`KeyTable::load_long`].
    List(Digest),
    /// What they hold for it among these offsets: [`KeyTable::load_chunk`].
    Chunk(Digest, Wanted),
    /// The digests of the records in [`KeyTable::take_unplaced`].
    Places,
    /// The first entry that was appended after this time: [`Lifetimes::note_horizon`](super::Lifetimes::note_horizon).
    Horizon(Period, i64),
    /// Nothing but a turn for the shard's other work. The table may be spilled meanwhile.
    Pause,
}

/// What a checkpoint keeps of the long lists, so that a start need not count them. This is a stored format.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LongCounts {
    lists: Vec<((u64, u64), Vec<ChunkCount>)>,
    unplaced: OffsetSet,
    counts_keys: bool,
}

#[derive(Default)]
struct Bucket {
    lists: DigestMap<Slots>,
    /// Pairs that are on no disk yet.
    unsaved: Vec<KeyEntry>,
}

pub struct KeyTable {
    /// Empty until the first key arrives.
    buckets: Vec<Bucket>,
    short_heap_bytes: usize,
    /// Counts the times that records ended anywhere but at the front of their lists.
    epoch: u32,
    /// The most records in a short list, and in a chunk of a long one.
    chunk_len: usize,
    /// Digests that are not loaded, and whose new records alone would make a long list.
    overgrown: Vec<Digest>,
    is_lopsided: bool,
    long: FxHashMap<Digest, LongList>,
    /// What they took when the table was last saved, and have grown by since.
    long_bytes: usize,
    /// Records that have ended, and that some long list may still count.
    unplaced: OffsetSet,
    /// Whether the long lists of keys are told of what counts end. Only `whittle.purge.key.keep` needs that.
    counts_keys: bool,
    /// Whether conditions ask for the newest records of keys.
    serves_conditions: bool,
}

/// The live records of one digest. A *rank* counts them from the oldest.
pub(super) enum List<'a> {
    Short(&'a mut Slots),
    Long(Digest, &'a mut LongList),
}

impl List<'_> {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Short(slots) => slots.get().len(),
            Self::Long(_, list) => list.len(),
        }
    }

    /// The record of this rank, if there is one, and some of those after it.
    #[inline]
    pub fn starting_at(&mut self, rank: usize) -> Result<&[Slot], Need> {
        match self {
            Self::Short(slots) => Ok(slots.get().get(rank..).unwrap_or_default()),
            Self::Long(digest, list) => list
                .starting_at(rank)
                .map_err(|it| Need::Chunk(*digest, it)),
        }
    }

    /// Some records in a row, with the first from this offset on, and an offset where the rest start.
    pub fn part_from(&self, offset: Offset) -> Result<(&[Slot], Offset), Need> {
        match self {
            Self::Short(slots) => Ok((slots.get(), Offset(i64::MAX))),
            Self::Long(digest, list) => {
                (list.chunk_from(offset)).map_err(|it| Need::Chunk(*digest, it))
            }
        }
    }

    /// An offset that the rest are below, and some records in a row, with the last below this offset.
    #[inline]
    pub fn part_before(&self, offset: Offset) -> Result<(Offset, &[Slot]), Need> {
        match self {
            Self::Short(slots) => Ok((Offset(0), slots.get())),
            Self::Long(digest, list) => {
                (list.chunk_before(offset)).map_err(|it| Need::Chunk(*digest, it))
            }
        }
    }

    /// Takes out records that [`Self::starting_at`] has just given.
    #[inline]
    pub fn remove(&mut self, rank: usize, count: usize) {
        match self {
            Self::Short(slots) => slots.remove(rank, count),
            Self::Long(_, list) => list.remove(rank, count),
        }
    }
}

impl Default for KeyTable {
    fn default() -> Self {
        Self::new(Self::MAX_CHUNK_LEN)
    }
}

impl KeyTable {
    /// Three pages of a run, which take some microseconds to look through.
    pub const MAX_CHUNK_LEN: usize = 512;

    pub fn new(chunk_len: usize) -> Self {
        Self {
            buckets: Vec::new(),
            short_heap_bytes: 0,
            epoch: 0,
            chunk_len,
            overgrown: Vec::new(),
            is_lopsided: false,
            long: FxHashMap::default(),
            long_bytes: 0,
            unplaced: OffsetSet::default(),
            counts_keys: false,
            serves_conditions: false,
        }
    }

    /// The counts are only a saving, so any that cannot be right are left out.
    pub fn restore(counts: LongCounts, log_end: Offset) -> Self {
        let mut table = Self::default();
        if counts.unplaced.is_sound_within(Offset(0)..log_end) {
            let lists = counts
                .lists
                .into_iter()
                .filter_map(|((high, low), chunks)| {
                    let list = LongList::restore(chunks).filter(|it| it.last() < Some(log_end))?;
                    Some((Digest { high, low }, list))
                });
            table.long = lists.collect();
            table.measure_long();
            (table.unplaced, table.counts_keys) = (counts.unplaced, counts.counts_keys);
        }
        table
    }

    /// `None` if there is no long list.
    pub fn long_counts(&self) -> Option<LongCounts> {
        let lists = self.long.iter();
        (!self.long.is_empty()).then(|| LongCounts {
            lists: Vec::from_iter(lists.map(|(it, list)| ((it.high, it.low), list.counts()))),
            unplaced: self.unplaced.clone(),
            counts_keys: self.counts_keys,
        })
    }

    /// For a table that has nothing in memory yet.
    pub fn set_chunk_len(&mut self, chunk_len: usize) {
        self.chunk_len = chunk_len;
    }

    pub fn chunk_len(&self) -> usize {
        self.chunk_len
    }

    /// Leaves the digests that are not loaded. Their cache misses overlap, instead of queueing.
    pub fn retain_missing(&self, digests: &mut Vec<Digest>) {
        self.prefetch(digests);
        digests.retain(|&digest| !self.is_loaded(digest));
    }

    /// Leaves the digests whose newest record is not in memory, and keeps that of each from now on.
    pub fn retain_unknown_newest(&mut self, digests: &mut Vec<Digest>, liveness: &Liveness) {
        self.serves_conditions = true;
        self.prefetch(digests);
        let end = Offset(i64::MAX);
        digests.retain(|&digest| self.newest_unloaded(digest, end, liveness).is_none());
    }

    /// What is in memory of a list that is not loaded is its end, which may settle the question.
    #[inline]
    pub(super) fn newest_unloaded(
        &self,
        digest: Digest,
        below: Offset,
        liveness: &Liveness,
    ) -> Option<Slot> {
        let slots = self.buckets.get(bucket_of(digest))?.lists.get(digest)?;
        let newest = slots.get().last().filter(|_| slots.sifted == 0)?;
        Some(*newest).filter(|it| it.offset() < below && liveness.is_live(it.offset()))
    }

    fn prefetch(&self, digests: &[Digest]) {
        if !self.buckets.is_empty() {
            let map = |digest| &self.buckets[bucket_of(digest)].lists;
            digests.iter().for_each(|&d| map(d).prefetch_place(d));
            digests.iter().for_each(|&d| map(d).prefetch_entry(d));
        }
    }

    #[inline]
    fn is_loaded(&self, digest: Digest) -> bool {
        let bucket = self.buckets.get(bucket_of(digest));
        let slots = bucket.and_then(|bucket| bucket.lists.get(digest));
        slots.is_some_and(|slots| slots.sifted != 0) || self.is_long(digest)
    }

    #[inline]
    pub(super) fn is_long(&self, digest: Digest) -> bool {
        !self.long.is_empty() && self.long.contains_key(&digest)
    }

    /// Takes all that the runs hold for a digest, in any order, unless it is loaded.
    #[inline]
    pub fn load(&mut self, digest: Digest, stored: &[Slot], liveness: &Liveness) {
        if self.is_long(digest) {
            return;
        }
        let slots = bucket(&mut self.buckets, digest).slots_of(digest);
        if slots.sifted != 0 {
            return;
        }
        slots.sifted = self.epoch.saturating_add(1);
        if stored.is_empty() && slots.get().is_empty() {
            return;
        }
        self.short_heap_bytes -= slots.heap_bytes();
        slots.merge(stored, liveness);
        self.short_heap_bytes += slots.heap_bytes();
        if slots.get().len() > self.chunk_len {
            self.load_long(digest, LongList::default());
        }
    }

    /// Takes a count of all that the runs hold for a digest.
    #[cold]
    pub fn load_long(&mut self, digest: Digest, mut list: LongList) {
        let slots = std::mem::take(bucket(&mut self.buckets, digest).slots_of(digest));
        self.short_heap_bytes -= slots.heap_bytes();
        let counted = list.last();
        for &slot in slots.get().iter().filter(|it| Some(it.offset()) > counted) {
            list.push(slot, self.chunk_len);
        }
        list.mark_stale(counted.map_or(Offset(0), |last| last + 1)..=*EVERYWHERE.end());
        self.long_bytes += list.size_bytes();
        self.long.insert(digest, list);
    }

    pub fn load_chunk(
        &mut self,
        digest: Digest,
        wanted: &Wanted,
        stored: &[Slot],
        liveness: &Liveness,
    ) {
        if let Some(list) = self.long.get_mut(&digest) {
            self.long_bytes -= list.size_bytes();
            list.supply(wanted, stored, liveness);
            self.long_bytes += list.size_bytes();
        }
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

    /// Whether some part has grown so far that the table must be saved, however much memory there is.
    pub fn is_lopsided(&self) -> bool {
        self.is_lopsided
    }

    /// Once all pairs are saved, lets go of the records of busy digests that nothing has asked for.
    pub fn forget_overgrown(&mut self) {
        self.is_lopsided = false;
        self.measure_long();
        for digest in std::mem::take(&mut self.overgrown) {
            let slots = bucket(&mut self.buckets, digest).slots_of(digest);
            if slots.sifted == 0 {
                self.short_heap_bytes -= std::mem::take(slots).heap_bytes();
            }
        }
    }

    /// Once all pairs are saved, cuts short lists down to what conditions need, if there are any.
    pub fn forget_all_but_newest(&mut self) {
        if self.serves_conditions {
            let lists = self.buckets.iter_mut().flat_map(|it| it.lists.values_mut());
            lists.for_each(Slots::unload);
            self.short_heap_bytes = 0;
        }
    }

    /// Once all pairs are saved, lets go of everything but the counts of the lists that are still long.
    pub fn forget_slots(&mut self) {
        (self.buckets, self.overgrown, self.short_heap_bytes) = Default::default();
        let chunk_len = self.chunk_len;
        self.long.retain(|_, list| list.len() > chunk_len / 2);
        self.long
            .values_mut()
            .for_each(|it| it.forget_slots(chunk_len));
        self.long.shrink_to_fit();
        self.measure_long();
    }

    /// Lets go of a list whose records have all ended.
    pub(super) fn forget(&mut self, digest: Digest) {
        let slots = std::mem::take(bucket(&mut self.buckets, digest).slots_of(digest));
        self.short_heap_bytes -= slots.heap_bytes();
        let long = self.long.remove(&digest);
        self.long_bytes = (self.long_bytes).saturating_sub(long.map_or(0, |it| it.size_bytes()));
    }

    fn measure_long(&mut self) {
        self.long_bytes = self.long.values().map(LongList::size_bytes).sum();
    }

    pub fn size_bytes(&self) -> usize {
        let bucket_bytes = |bucket: &Bucket| {
            size_of::<Bucket>()
                + bucket.lists.size_bytes()
                + bucket.unsaved.capacity() * size_of::<KeyEntry>()
        };
        let buckets = self.buckets.iter().map(bucket_bytes);
        self.short_heap_bytes + self.long_bytes + buckets.sum::<usize>()
    }

    #[inline]
    pub(super) fn push(&mut self, digest: Digest, slot: Slot) {
        let bucket = bucket(&mut self.buckets, digest);
        bucket.unsaved.push((digest, slot));
        self.is_lopsided |= bucket.unsaved.len() >= MAX_UNSAVED_PAIRS;
        if !self.long.is_empty()
            && let Some(list) = self.long.get_mut(&digest)
        {
            self.long_bytes -= list.size_bytes();
            list.push(slot, self.chunk_len);
            self.long_bytes += list.size_bytes();
            return;
        }
        let slots = bucket.slots_of(digest);
        self.short_heap_bytes -= slots.heap_bytes();
        slots.push(slot);
        self.short_heap_bytes += slots.heap_bytes();
        match slots.get().len() {
            len if len <= self.chunk_len => {}
            _ if slots.sifted != 0 => self.load_long(digest, LongList::default()),
            len if len == self.chunk_len + 1 => self.overgrown.push(digest),
            len => self.is_lopsided |= len >= MAX_UNSAVED_PAIRS,
        }
    }

    /// A digest's list. Unless it is `exact`, a long one may hold and count records that have ended.
    #[inline]
    pub(super) fn list(
        &mut self,
        digest: Digest,
        liveness: &Liveness,
        exact: bool,
    ) -> Result<List<'_>, Need> {
        if self.is_long(digest) {
            return self.long_list(digest, liveness, exact);
        }
        let slots = bucket(&mut self.buckets, digest).slots_of(digest);
        let current = self.epoch.saturating_add(1);
        if slots.sifted == 0 {
            return Err(Need::List(digest));
        }
        if slots.sifted != current || current == u32::MAX {
            slots.sift(liveness);
            slots.sifted = current;
        }
        let purged = |slot: &Slot| slot.offset() < liveness.log_start();
        if slots.get().first().is_some_and(purged) {
            slots.remove(0, slots.get().partition_point(purged));
        }
        Ok(List::Short(slots))
    }

    fn long_list(
        &mut self,
        digest: Digest,
        liveness: &Liveness,
        exact: bool,
    ) -> Result<List<'_>, Need> {
        let list = self.long.get_mut(&digest).ok_or(Need::List(digest))?;
        list.follow_start(liveness.log_start());
        if exact {
            if !self.unplaced.is_empty() {
                return Err(Need::Places);
            }
            let need = |wanted: Option<_>| wanted.map_or(Need::Pause, |it| Need::Chunk(digest, it));
            list.recount(liveness).map_err(need)?;
        }
        Ok(List::Long(digest, list))
    }

    /// Notes that records may have ended which a short list still holds.
    pub(super) fn disturb(&mut self) {
        self.epoch = self.epoch.saturating_add(1);
    }

    /// Notes that these records have ended, unknown to some list that may hold them.
    #[inline]
    pub(super) fn note_ended(&mut self, offsets: Range<Offset>) {
        let lists = self.long.len();
        if lists <= FEW_LONG_LISTS || offsets.end - offsets.start >= (lists * self.chunk_len) as i64
        {
            self.place_everywhere(offsets.start..=offsets.end - 1);
        } else {
            self.unplaced.insert_range(offsets);
        }
    }

    /// Whether the lists of keys must be told of the records that counts end.
    pub(super) fn counts_keys(&self) -> bool {
        self.counts_keys
    }

    pub(super) fn start_counting_keys(&mut self) {
        if !std::mem::replace(&mut self.counts_keys, true) {
            self.place_everywhere(EVERYWHERE);
        }
    }

    /// The records whose lists are worth finding out. Each must then be placed, here or everywhere.
    pub fn take_unplaced(&mut self) -> OffsetSet {
        let unplaced = std::mem::take(&mut self.unplaced);
        let pairs: usize = self.long.values().map(LongList::len).sum();
        if unplaced.len().saturating_mul(PAIRS_PER_READ)
            < pairs.max(PAIRS_PER_READ as usize * 4) as u64
        {
            return unplaced;
        }
        self.place_everywhere(EVERYWHERE);
        OffsetSet::default()
    }

    /// Tells one list that a record of its has ended.
    pub fn place(&mut self, digest: Digest, offset: Offset) {
        if let Some(list) = self.long.get_mut(&digest) {
            list.mark_stale(offset..=offset);
        }
    }

    /// Tells every long list that records among these offsets have ended.
    pub fn place_everywhere(&mut self, offsets: RangeInclusive<Offset>) {
        for list in self.long.values_mut() {
            list.mark_stale(offsets.clone());
        }
    }
}

impl Bucket {
    #[inline]
    fn slots_of(&mut self, digest: Digest) -> &mut Slots {
        self.lists.get_or_insert_with(digest, Slots::default)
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
