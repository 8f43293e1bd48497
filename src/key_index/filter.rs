//! A Bloom filter that touches one cache line for each key.
//!
//! A digest's block follows from its top bits, so a sorted run fills the filter front to back,
//! and neighbouring blocks can be merged to make it half the size.

use std::rc::Rc;

use super::memory::{FilterShare, KeyMemory};
use crate::lifetime::{Digest, prefetch};

pub const BLOCK_BYTES: usize = 64;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub struct Block([u64; 8]);

pub struct Filter {
    blocks: Vec<Block>,
    share: FilterShare,
}

impl Filter {
    pub fn for_keys(memory: &Rc<KeyMemory>, keys: u64) -> Self {
        let blocks = memory.filter_bytes_for(keys).div_ceil(BLOCK_BYTES).max(1);
        // Only the top few bits of the count are set, so that it can be halved again and again.
        let step = 1 << blocks.ilog2().saturating_sub(4);
        Self::with_blocks(memory, blocks.next_multiple_of(step), keys)
    }

    /// An empty filter to read a stored one into: of the same size, or halved until it fits.
    pub fn for_stored(memory: &Rc<KeyMemory>, mut blocks: usize, keys: u64) -> Self {
        while blocks.is_multiple_of(2) && blocks * BLOCK_BYTES > FilterShare::room_bytes(memory) {
            blocks /= 2;
        }
        Self::with_blocks(memory, blocks, keys)
    }

    fn with_blocks(memory: &Rc<KeyMemory>, blocks: usize, keys: u64) -> Self {
        Self {
            blocks: vec![Block::default(); blocks],
            share: memory.filter_share(blocks * BLOCK_BYTES, keys),
        }
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// Its size, or 0 if it cannot be made smaller.
    pub fn halvable_bytes(&self) -> usize {
        usize::from(self.blocks.len().is_multiple_of(2)) * self.blocks.len() * BLOCK_BYTES
    }

    #[inline]
    pub fn insert(&mut self, digest: Digest) {
        let at = self.block_of(digest);
        self.blocks[at].merge(Block::of(digest));
    }

    #[inline]
    pub fn prefetch(&self, digest: Digest) {
        prefetch(&self.blocks[self.block_of(digest)]);
    }

    #[inline]
    pub fn may_hold(&self, digest: Digest) -> bool {
        self.has_bits(digest, &Block::of(digest))
    }

    /// `wanted` is the digest's own block, which is the same for every filter.
    #[inline]
    pub fn has_bits(&self, digest: Digest, wanted: &Block) -> bool {
        let block = &self.blocks[self.block_of(digest)];
        let missing = block
            .0
            .iter()
            .zip(wanted.0)
            .map(|(have, want)| want & !have);
        missing.fold(0, |all, bits| all | bits) == 0
    }

    pub fn halve(&mut self) {
        if self.halvable_bytes() == 0 {
            return;
        }
        let half = self.blocks.len() / 2;
        for n in 0..half {
            let mut block = self.blocks[2 * n];
            block.merge(self.blocks[2 * n + 1]);
            self.blocks[n] = block;
        }
        self.blocks.truncate(half);
        self.blocks.shrink_to_fit();
        self.share.halve();
    }

    pub fn words(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().flat_map(|block| block.0)
    }

    /// Takes in word `n` of a stored filter that has `stored_blocks` blocks.
    pub fn load_word(&mut self, n: usize, word: u64, stored_blocks: usize) {
        let merged = stored_blocks / self.blocks.len();
        self.blocks[n / 8 / merged].0[n % 8] |= word;
    }

    #[inline]
    fn block_of(&self, digest: Digest) -> usize {
        ((u128::from(digest.high) * self.blocks.len() as u128) >> 64) as usize
    }
}

impl Block {
    /// One bit in each word.
    #[inline]
    pub fn of(digest: Digest) -> Self {
        Self(std::array::from_fn(|n| 1 << (digest.low >> (6 * n) & 63)))
    }

    #[inline]
    fn merge(&mut self, other: Self) {
        for (word, bits) in self.0.iter_mut().zip(other.0) {
            *word |= bits;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lifetime::DigestSeed;

    #[test]
    fn it_passes_every_key_it_holds_and_few_others_even_when_halved() {
        let memory = Rc::new(KeyMemory::new(1 << 20));
        let digests =
            |keys: std::ops::Range<u32>| keys.map(|n| DigestSeed(1, 2).of_key(&n.to_le_bytes()));
        let mut filter = Filter::for_keys(&memory, 20_000);
        digests(0..20_000).for_each(|digest| filter.insert(digest));
        for most_strangers in [40, 800] {
            assert!(digests(0..20_000).all(|digest| filter.may_hold(digest)));
            let strangers = digests(20_000..40_000).filter(|&digest| filter.may_hold(digest));
            assert!(strangers.count() <= most_strangers);
            filter.halve();
        }
        assert_eq!(memory.used_bytes(), filter.block_count() * BLOCK_BYTES);
        drop(filter);
        assert_eq!(memory.used_bytes(), 0);
    }
}
