//! A map from digests that only grows, and whose memory can be fetched ahead of a batch of lookups.
//!
//! Its user meets keys in batches, at places that no cache predicts. Entries lie in the order of
//! their arrival, so a new key touches only a small index at random.

use super::Digest;

const FIRST_PLACES: usize = 8;

#[derive(Clone)]
pub struct DigestMap<V> {
    /// Probed linearly, a power of two long, and at most half full. A place is 0 if it is free.
    /// Otherwise its low bits count the entry from 1, and the rest repeat bits of the digest.
    places: Vec<u32>,
    entries: Vec<(Digest, V)>,
}

impl<V> Default for DigestMap<V> {
    fn default() -> Self {
        Self {
            places: Vec::new(),
            entries: Vec::new(),
        }
    }
}

impl<V> DigestMap<V> {
    pub fn size_bytes(&self) -> usize {
        self.places.len() * size_of::<u32>() + self.entries.capacity() * size_of::<(Digest, V)>()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().map(|(_, value)| value)
    }

    /// Whether a few more keys would double its size.
    pub fn is_about_to_grow(&self) -> bool {
        self.entries.len() * 32 >= self.places.len() * 15
    }

    /// Starts to fetch the digest's part of the index.
    #[inline]
    pub fn prefetch_place(&self, digest: Digest) {
        if let Some(place) = self.places.get(digest.low as usize & self.mask()) {
            prefetch(place);
        }
    }

    /// Starts to fetch the digest's entry, if it seems to have one. This reads the index.
    #[inline]
    pub fn prefetch_entry(&self, digest: Digest) {
        if let Ok(entry) = self.probe(digest, |_| true) {
            prefetch(&self.entries[entry].0);
            prefetch(std::ptr::from_ref(&self.entries[entry]).wrapping_add(1));
        }
    }

    #[inline]
    pub fn get(&self, digest: Digest) -> Option<&V> {
        let entry = self.probe(digest, |entry| self.entries[entry].0 == digest);
        entry.ok().map(|entry| &self.entries[entry].1)
    }

    #[inline]
    pub fn get_or_insert_with(&mut self, digest: Digest, make: impl FnOnce() -> V) -> &mut V {
        let entry = match self.probe(digest, |entry| self.entries[entry].0 == digest) {
            Ok(entry) => entry,
            Err(mut free) => {
                if self.entries.len() * 2 >= self.places.len() {
                    self.grow();
                    free = self.free_place(digest);
                }
                self.entries.push((digest, make()));
                self.places[free] = self.tag(digest) | self.entries.len() as u32;
                self.entries.len() - 1
            }
        };
        &mut self.entries[entry].1
    }

    /// The first entry with the digest's tag that passes `test`, or else the first free place.
    #[inline]
    fn probe(&self, digest: Digest, test: impl Fn(usize) -> bool) -> Result<usize, usize> {
        let (mask, tag) = (self.mask(), self.tag(digest));
        let mut at = digest.low as usize & mask;
        while let Some(&place) = self.places.get(at).filter(|place| **place != 0) {
            let number = (place ^ tag) as usize;
            if number <= mask && test(number - 1) {
                return Ok(number - 1);
            }
            at = (at + 1) & mask;
        }
        Err(at)
    }

    fn free_place(&self, digest: Digest) -> usize {
        self.probe(digest, |_| false).unwrap_or_else(|free| free)
    }

    #[cold]
    fn grow(&mut self) {
        let size = (self.places.len() * 2).max(FIRST_PLACES);
        self.places = vec![0; size];
        self.entries.reserve_exact(size / 2 - self.entries.len());
        for entry in 0..self.entries.len() {
            let digest = self.entries[entry].0;
            let free = self.free_place(digest);
            self.places[free] = self.tag(digest) | (entry + 1) as u32;
        }
    }

    #[inline]
    fn mask(&self) -> usize {
        self.places.len().wrapping_sub(1)
    }

    #[inline]
    fn tag(&self, digest: Digest) -> u32 {
        (digest.low >> 32) as u32 & !(self.mask() as u32)
    }
}

/// Asks the processor for a cache line, and does not wait for it.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is a hint. It reads nothing, and cannot fault at any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map_even_when_places_and_tags_collide() {
        for (seed, low_bits) in [(1, u64::MAX), (2, 0xF_0000_0007), (3, 0)] {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut map, mut model) = (DigestMap::default(), BTreeMap::new());
            for step in 0..4000 {
                let high = random.u64(..1500);
                let low = fastrand::Rng::with_seed(high).u64(..) & low_bits;
                let digest = Digest { high, low };
                map.prefetch_place(digest);
                map.prefetch_entry(digest);
                assert_eq!(map.get(digest), model.get(&digest));
                let first = *model.entry(digest).or_insert(step);
                assert_eq!(*map.get_or_insert_with(digest, || step), first);
            }
        }
    }
}
