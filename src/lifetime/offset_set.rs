//! A set of offsets whose size follows its edges, not its members.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use crate::model::Offset;

const PAGE: i64 = 1 << 20;

/// Offsets are grouped in pages. A page that is partly in the set is a compressed bitmap, and
/// any number of whole pages in a row are one entry, so a flood that has ended costs nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OffsetSet {
    /// By the page's first offset. None is empty or full.
    partial: BTreeMap<i64, RoaringBitmap>,
    /// From the first offset of a run of whole pages to the offset after it.
    whole: BTreeMap<i64, i64>,
}

fn split(offset: i64) -> (i64, u32) {
    (offset & !(PAGE - 1), (offset & (PAGE - 1)) as u32)
}

impl OffsetSet {
    pub fn is_empty(&self) -> bool {
        self.partial.is_empty() && self.whole.is_empty()
    }

    pub fn len(&self) -> u64 {
        let whole = self.whole.iter().map(|(start, end)| (end - start) as u64);
        whole
            .chain(self.partial.values().map(RoaringBitmap::len))
            .sum()
    }

    /// About the memory that it takes.
    pub fn size_bytes(&self) -> usize {
        let partial = self
            .partial
            .values()
            .map(|bitmap| bitmap.serialized_size() * 3 / 2 + 128);
        partial.sum::<usize>() + self.whole.len() * 32
    }

    /// From its first offset to its last.
    pub fn span(&self) -> Option<RangeInclusive<Offset>> {
        let partial = self.partial.last_key_value();
        let partial = partial.and_then(|(page, bitmap)| Some(page + i64::from(bitmap.max()?)));
        let whole = self.whole.last_key_value().map(|(_, end)| end - 1);
        Some(self.next_present(Offset(0))?..=Offset(partial.max(whole)?))
    }

    /// Whether a set that was read back is well formed, and has no offset outside `range`.
    pub fn is_sound_within(&self, range: Range<Offset>) -> bool {
        let is_page = |&offset: &i64| offset >= 0 && split(offset).1 == 0;
        let is_within = |first: i64, last: i64| range.start.0 <= first && last < range.end.0;
        let mut end_before = 0;
        self.whole.iter().all(|(&start, &end)| {
            std::mem::replace(&mut end_before, end) <= start
                && [start, end].iter().all(is_page)
                && start < end
                && is_within(start, end - 1)
        }) && self.partial.iter().all(|(page, bitmap)| {
            let edges = bitmap.min().zip(bitmap.max());
            let edges = edges.map(|(first, last)| (i64::from(first), i64::from(last)));
            is_page(page)
                && self.end_of_whole(*page).is_none()
                && edges.is_some_and(|(a, b)| b < PAGE && is_within(page + a, page + b))
        })
    }

    #[inline]
    pub fn contains(&self, offset: Offset) -> bool {
        let (page, low) = split(offset.0);
        match self.partial.get(&page) {
            Some(bitmap) => bitmap.contains(low),
            None => self.end_of_whole(page).is_some(),
        }
    }

    /// Returns whether the offset is new.
    #[inline]
    pub fn insert(&mut self, offset: Offset) -> bool {
        let (page, low) = split(offset.0);
        let Some(bitmap) = self.partial.get_mut(&page) else {
            return self.insert_range(offset..offset + 1) == 1;
        };
        let new = bitmap.insert(low);
        // Counting is slow, and a page can only have become full if these two are there.
        if new && bitmap.contains(low ^ 1) && bitmap.contains(low ^ (PAGE as u32 - 1)) {
            self.promote_if_full(page);
        }
        new
    }

    /// Returns how many offsets are new.
    pub fn insert_range(&mut self, range: Range<Offset>) -> u64 {
        let (mut at, mut added) = (range.start.0, 0);
        while at < range.end.0 {
            let (page, low) = split(at);
            if let Some(end) = self.end_of_whole(page) {
                at = end;
                continue;
            }
            let high = (range.end.0 - page).min(PAGE) as u32;
            let bitmap = self.partial.entry(page).or_default();
            added += bitmap.insert_range(low..high);
            self.promote_if_full(page);
            at = page.saturating_add(PAGE);
        }
        added
    }

    /// Adds every offset of `other` from `from` on. Returns how many are new.
    pub fn insert_all(&mut self, other: &Self, from: Offset) -> u64 {
        let mut other = other.clone();
        other.remove_below(from);
        let mut added = 0;
        for (start, end) in other.whole {
            added += self.insert_range(Offset(start)..Offset(end));
        }
        for (page, offsets) in other.partial {
            if self.end_of_whole(page).is_none() {
                let bitmap = self.partial.entry(page).or_default();
                let before = bitmap.len();
                *bitmap |= offsets;
                added += bitmap.len() - before;
                self.promote_if_full(page);
            }
        }
        added
    }

    pub fn remove_all(&mut self, other: &Self) {
        let whole = other
            .whole
            .iter()
            .flat_map(|(&a, &b)| (a..b).step_by(PAGE as usize));
        for page in whole.chain(other.partial.keys().copied()) {
            self.open_whole(page);
            let rest = self.partial.remove(&page).zip(other.partial.get(&page));
            let rest = rest.map(|(ours, theirs)| ours - theirs);
            self.partial.extend(
                rest.filter(|rest| !rest.is_empty())
                    .map(|rest| (page, rest)),
            );
        }
    }

    /// Removes the offsets below `limit`, and returns them.
    pub fn take_below(&mut self, limit: Offset) -> Self {
        let mut taken = self.clone();
        self.remove_below(limit);
        taken.remove_all(self);
        taken
    }

    pub fn remove_below(&mut self, limit: Offset) {
        if self
            .next_present(Offset(0))
            .is_none_or(|first| first >= limit)
        {
            return;
        }
        let (page, low) = split(limit.0);
        self.open_whole(page);
        self.whole = self.whole.split_off(&page);
        self.partial = self.partial.split_off(&page);
        if let Some(bitmap) = self.partial.get_mut(&page) {
            bitmap.remove_range(..low);
            if bitmap.is_empty() {
                self.partial.remove(&page);
            }
        }
        self.promote_if_full(page);
    }

    pub fn count(&self, range: Range<Offset>) -> u64 {
        let (start, end) = (range.start.0, range.end.0);
        if start >= end {
            return 0;
        }
        let whole = self.whole.range(..end).rev();
        let whole = whole.take_while(|&(_, &run_end)| run_end > start);
        let whole = whole.map(|(&from, &to)| (to.min(end) - from.max(start)) as u64);
        let partial = self
            .partial
            .range(split(start).0..end)
            .map(|(page, bitmap)| {
                bitmap
                    .range_cardinality((start - page).max(0) as u32..(end - page).min(PAGE) as u32)
            });
        whole.chain(partial).sum()
    }

    /// The first offset from `from` on that is not in the set.
    pub fn next_absent(&self, from: Offset) -> Offset {
        let mut at = from.0;
        loop {
            let (page, low) = split(at);
            let next = match self.partial.get(&page) {
                Some(bitmap) if bitmap.contains(low) => {
                    let run = bitmap.range(low..).next_range();
                    run.map(|run| page + i64::from(*run.end()) + 1)
                }
                Some(_) => None,
                None => self.end_of_whole(page),
            };
            match next {
                Some(next) => at = next,
                None => return Offset(at),
            }
        }
    }

    /// The first offset from `from` on that is in the set.
    pub fn next_present(&self, from: Offset) -> Option<Offset> {
        let (first_page, low) = split(from.0);
        if self.end_of_whole(first_page).is_some() {
            return Some(from);
        }
        let partial = self
            .partial
            .range(first_page..)
            .find_map(|(&page, bitmap)| {
                let low = if page == first_page { low } else { 0 };
                Some(page + i64::from(bitmap.range(low..).next()?))
            });
        let whole = self.whole.range(from.0..).next().map(|(&start, _)| start);
        partial.into_iter().chain(whole).min().map(Offset)
    }

    /// The unbroken runs of members within `range`, in order.
    pub fn runs(&self, range: Range<Offset>) -> impl Iterator<Item = Range<Offset>> {
        let mut at = range.start;
        std::iter::from_fn(move || {
            let start = self.next_present(at).filter(|&start| start < range.end)?;
            at = self.next_absent(start);
            Some(start..at.min(range.end))
        })
    }

    /// Picks the smallest encoding for each page. Single inserts do not.
    pub fn shrink(&mut self) {
        for bitmap in self.partial.values_mut() {
            bitmap.optimize();
        }
    }

    fn end_of_whole(&self, page: i64) -> Option<i64> {
        let (_, &end) = self.whole.range(..=page).next_back()?;
        (end > page).then_some(end)
    }

    fn promote_if_full(&mut self, page: i64) {
        if self.partial.get(&page).map(RoaringBitmap::len) != Some(PAGE as u64) {
            return;
        }
        self.partial.remove(&page);
        let end = self.whole.remove(&(page + PAGE)).unwrap_or(page + PAGE);
        let before = self.whole.range(..page).next_back();
        let start = before.filter(|&(_, &end)| end == page);
        self.whole.insert(start.map_or(page, |(&s, _)| s), end);
    }

    /// Turns a whole page back into a bitmap, so that offsets can leave it.
    fn open_whole(&mut self, page: i64) {
        let run = self.whole.range(..=page).next_back();
        let Some((&start, &end)) = run.filter(|&(_, &end)| end > page) else {
            return;
        };
        self.whole.remove(&start);
        let sides = [(start, page), (page + PAGE, end)];
        self.whole.extend(sides.into_iter().filter(|(a, b)| a < b));
        let bitmap = self.partial.entry(page).or_default();
        bitmap.insert_range(0..PAGE as u32);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An offset near a page's edge, where the cases are.
    fn near_an_edge(rng: &mut fastrand::Rng) -> Offset {
        Offset((rng.i64(0..5) * PAGE + rng.i64(-4..4)).max(0))
    }

    #[test]
    fn it_agrees_with_a_list_of_changes() {
        for seed in 0..150 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut set = OffsetSet::default();
            let mut changes: Vec<(Range<Offset>, bool)> = Vec::new();
            for _ in 0..12 {
                let (a, b) = (near_an_edge(rng), near_an_edge(rng));
                let size = set.count(Offset(0)..Offset(9 * PAGE));
                let (change, added) = match rng.u8(..8) {
                    0 => {
                        let below = set.count(Offset(0)..a);
                        assert_eq!(set.take_below(a).count(Offset(0)..a + PAGE), below);
                        ((Offset(0)..a, false), None)
                    }
                    1 => {
                        let mut other = OffsetSet::default();
                        other.insert_range(a..b);
                        set.remove_all(&other);
                        ((a..b, false), None)
                    }
                    2 | 3 => ((a..b, true), Some(set.insert_range(a..b))),
                    4 => {
                        let mut other = OffsetSet::default();
                        other.insert_range(Offset(0)..b);
                        ((a..b, true), Some(set.insert_all(&other, a)))
                    }
                    _ => ((a..a + 1, true), Some(u64::from(set.insert(a)))),
                };
                changes.push(change);
                set.shrink();
                let new_size = set.count(Offset(0)..Offset(9 * PAGE));
                assert!(added.is_none_or(|added| size + added == new_size));

                let has = |offset: Offset| {
                    let last = changes.iter().rfind(|(range, _)| range.contains(&offset));
                    last.is_some_and(|&(_, present)| present)
                };
                let (from, to) = (near_an_edge(rng), near_an_edge(rng));
                let edges = changes.iter().flat_map(|(r, _)| [r.start, r.end]);
                let mut edges: Vec<_> = edges.chain([from, to]).filter(|&e| e >= from).collect();
                edges.sort();
                let pieces = edges.windows(2).filter(|w| w[1] <= to && has(w[0]));
                let count: i64 = pieces.map(|w| w[1] - w[0]).sum();
                let first = |present| edges.iter().copied().find(|&e| has(e) == present);
                assert_eq!(set.contains(from), has(from), "seed {seed}");
                assert_eq!(set.count(from..to), count as u64, "seed {seed}");
                assert_eq!(set.next_present(from), first(true), "seed {seed}");
                assert_eq!(Some(set.next_absent(from)), first(false), "seed {seed}");
            }
        }
    }

    #[test]
    fn a_long_flood_takes_a_few_bytes() {
        let mut set = OffsetSet::default();
        set.insert_range(Offset(1)..Offset(300 * PAGE - 3));
        for offset in [300 * PAGE - 1, 300 * PAGE - 3, 300 * PAGE - 2, 0] {
            set.insert(Offset(offset));
        }
        assert!(postcard::to_stdvec(&set).unwrap().len() < 16);
    }
}
