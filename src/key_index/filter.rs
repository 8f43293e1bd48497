//! A Bloom filter that touches one cache line for each key.
//!
//! A digest's block follows from its top bits, so a sorted run fills the filter front to back. A key
//! sets one bit in each word of its block. So each word is a filter by itself, and memory is saved
//! by keeping fewer words of every block: the filter's *width*.

use std::rc::Rc;

use super::memory::{FilterShare, KeyMemory};
use crate::lifetime::{Digest, prefetch};

/// The width of a stored filter.
const FULL_WIDTH: usize = 8;
/// With this many keys in a block, a word passes two strangers in five, and all eight one in a thousand.
const KEYS_PER_BLOCK: u64 = 32;
const WORD_BYTES: usize = size_of::<u64>();

/// The bit that a digest sets in each word, which is the same for every filter.
pub struct Bits([u64; FULL_WIDTH]);

pub struct Filter {
    words: Vec<u64>,
    width: usize,
    block_count: usize,
    share: FilterShare,
}

impl Filter {
    pub fn for_keys(memory: &Rc<KeyMemory>, keys: u64) -> Self {
        let blocks = keys.div_ceil(KEYS_PER_BLOCK).max(1) as usize;
        // Only the top few bits of the count are set, so that it can be halved again and again.
        let blocks = blocks.next_multiple_of(1 << blocks.ilog2().saturating_sub(4));
        Self::within(memory.filter_bytes_for(keys), memory, blocks, keys)
    }

    /// An empty filter to read a stored one into.
    pub fn for_stored(memory: &Rc<KeyMemory>, blocks: usize, keys: u64) -> Self {
        let room_bytes = memory
            .filter_bytes_for(keys)
            .min(FilterShare::room_bytes(memory));
        Self::within(room_bytes, memory, blocks, keys)
    }

    fn within(room_bytes: usize, memory: &Rc<KeyMemory>, mut blocks: usize, keys: u64) -> Self {
        while blocks.is_multiple_of(2) && blocks * WORD_BYTES > room_bytes {
            blocks /= 2;
        }
        let width = (room_bytes / WORD_BYTES / blocks).clamp(1, FULL_WIDTH);
        Self {
            words: vec![0; blocks * width],
            width,
            block_count: blocks,
            share: memory.filter_share(blocks * width * WORD_BYTES, keys),
        }
    }

    pub fn block_count(&self) -> usize {
        self.block_count
    }

    #[inline]
    pub fn insert(&mut self, digest: Digest) {
        let at = self.start_of(digest);
        for (word, bit) in self.words[at..][..self.width]
            .iter_mut()
            .zip(Bits::of(digest).0)
        {
            *word |= bit;
        }
    }

    #[inline]
    pub fn prefetch(&self, digest: Digest) {
        prefetch(&self.words[self.start_of(digest)]);
    }

    #[inline(always)]
    pub fn may_hold(&self, digest: Digest, bits: &Bits) -> bool {
        #[inline(always)]
        fn has_all(block: &[u64], bits: &Bits) -> bool {
            let missing = block.iter().zip(&bits.0).map(|(have, want)| want & !have);
            missing.fold(0, |all, bits| all | bits) == 0
        }
        let from = &self.words[self.start_of(digest)..];
        // Most filters have the full width, and its being constant makes a few vector steps of this.
        match self.width {
            FULL_WIDTH => has_all(&from[..FULL_WIDTH], bits),
            width => has_all(&from[..width], bits),
        }
    }

    /// In proportion to the bytes that [`Self::shrink`] saves for each read that it adds, or 0 if it can do nothing.
    pub fn slack(&self) -> u64 {
        let can_shrink = self.width > 1 || self.block_count.is_multiple_of(2);
        let rarity = 2.5_f64.powi(self.width as i32);
        u64::from(can_shrink) * (self.block_count as f64 * rarity) as u64
    }

    pub fn shrink(&mut self) {
        match self.width {
            1 if self.block_count.is_multiple_of(2) => self.halve(),
            1 => {}
            _ => self.narrow(),
        }
    }

    /// Gives up blocks that were made for more keys than came.
    pub fn fit_to(&mut self, keys: u64) {
        while self.block_count.is_multiple_of(2)
            && self.block_count as u64 * KEYS_PER_BLOCK >= 2 * keys
        {
            self.halve();
        }
    }

    fn narrow(&mut self) {
        let (mut place, width) = (0, self.width);
        self.words.retain(|_| {
            place = if place == width { 1 } else { place + 1 };
            place < width
        });
        self.width -= 1;
        self.release();
    }

    /// Merges neighbouring blocks.
    fn halve(&mut self) {
        self.block_count /= 2;
        for block in 0..self.block_count {
            let (to, from) = (block * self.width, 2 * block * self.width);
            for n in 0..self.width {
                self.words[to + n] = self.words[from + n] | self.words[from + self.width + n];
            }
        }
        self.release();
    }

    fn release(&mut self) {
        self.words.truncate(self.block_count * self.width);
        self.words.shrink_to_fit();
        self.share.shrink_to(self.words.len() * WORD_BYTES);
    }

    /// As it is stored. The words that it lacks pass every key.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        let blocks = self.words.chunks(self.width);
        blocks.flat_map(|block| (0..FULL_WIDTH).map(|n| block.get(n).copied().unwrap_or(u64::MAX)))
    }

    /// Takes in word `n` of a stored filter that has `stored_blocks` blocks.
    pub fn load_word(&mut self, n: usize, word: u64, stored_blocks: usize) {
        if n % FULL_WIDTH < self.width {
            let block = n / FULL_WIDTH / (stored_blocks / self.block_count);
            self.words[block * self.width + n % FULL_WIDTH] |= word;
        }
    }

    /// Drops the words that the stored filter lacked.
    pub fn finish_loading(&mut self) {
        while self.width > 1
            && (self.words.chunks(self.width)).all(|block| block[self.width - 1] == u64::MAX)
        {
            self.narrow();
        }
    }

    #[inline]
    fn start_of(&self, digest: Digest) -> usize {
        ((u128::from(digest.high) * self.block_count as u128) >> 64) as usize * self.width
    }
}

impl Bits {
    #[inline]
    pub fn of(digest: Digest) -> Self {
        Self(std::array::from_fn(|n| 1 << (digest.low >> (6 * n) & 63)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifetime::DigestSeed;

    #[test]
    fn it_passes_every_key_it_holds_and_few_others_however_it_is_shrunk_and_stored() {
        let memory = Rc::new(KeyMemory::new(1 << 20));
        let digests =
            |keys: std::ops::Range<u32>| keys.map(|n| DigestSeed(1, 2).of_key(&n.to_le_bytes()));
        let mut filter = Filter::for_keys(&memory, 60_000);
        digests(0..15_000).for_each(|digest| filter.insert(digest));
        filter.fit_to(15_000);
        for most_per_mille in [2, 4, 8, 16, 32, 72, 170, 410, 640] {
            let mut loaded = Filter::for_stored(&memory, filter.block_count, 15_000);
            (filter.words().enumerate())
                .for_each(|(n, it)| loaded.load_word(n, it, filter.block_count));
            loaded.finish_loading();
            assert_eq!(loaded.words, filter.words);
            let passes = |digest: &Digest| filter.may_hold(*digest, &Bits::of(*digest));
            assert_eq!(digests(0..15_000).filter(passes).count(), 15_000);
            assert!(digests(20_000..40_000).filter(passes).count() <= 20 * most_per_mille);
            filter.shrink();
        }
        assert_eq!(memory.used_bytes(), filter.block_count * WORD_BYTES);
        drop(filter);
        assert_eq!(memory.used_bytes(), 0);
    }
}
