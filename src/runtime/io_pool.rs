//! Memory for direct I/O: each shard's own huge pages, which are faulted in once and used again.
//!
//! The kernel pins a buffer page by page, and hands the disk a segment for each, so a transfer in
//! a huge page costs far less. Where huge pages are off, the pool still saves the faults.
//! Only its shard takes blocks, going round, since the cache frees the oldest first. Any thread may free them.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::model::ShardId;

pub const BLOCK_BYTES: usize = 4096;
const PAGE_BYTES: usize = 2 << 20;
const WORD_BLOCKS: usize = u64::BITS as usize;
const PAGE_WORDS: usize = PAGE_BYTES / BLOCK_BYTES / WORD_BLOCKS;
/// Giving back more would hold the shard.
const TRIMMED_AT_ONCE: usize = 64;

static ARENA: OnceLock<Arena> = OnceLock::new();

thread_local! {
    static LOCAL: Cell<Option<&'static IoPool>> = const { Cell::new(None) };
}

/// The addresses of all pools, side by side. It is never unmapped.
struct Arena {
    start: usize,
    pool_pages: usize,
    /// A bit for each block, set if it is in use or its page is absent.
    taken: Box<[AtomicU64]>,
}

/// One shard's part of the arena.
pub struct IoPool {
    arena: &'static Arena,
    first_page: usize,
    is_present: Box<[Cell<bool>]>,
    present_pages: Cell<usize>,
    limit_pages: Cell<usize>,
    /// The words of all pages that have ever been present.
    words: Cell<usize>,
    /// The word where the last buffer ended.
    cursor: Cell<usize>,
}

impl Arena {
    fn map(pools: usize, pool_bytes: usize) -> io::Result<Self> {
        let pool_pages = pool_bytes / PAGE_BYTES;
        let size = (pools * pool_pages + 1) * PAGE_BYTES;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new anonymous mapping, at an address that the kernel picks, aliases nothing.
        let mapping = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, flags) }?;
        // SAFETY: it is only advice, about the mapping that was just made.
        _ = unsafe { mm::madvise(mapping, size, Advice::LinuxHugepage) };
        let words = 0..pools * pool_pages * PAGE_WORDS;
        Ok(Self {
            start: mapping.expose_provenance().next_multiple_of(PAGE_BYTES),
            pool_pages,
            taken: words.map(|_| AtomicU64::new(u64::MAX)).collect(),
        })
    }

    fn block_of(&self, address: *const u8) -> Option<usize> {
        let block = address.addr().wrapping_sub(self.start) / BLOCK_BYTES;
        (block < self.taken.len() * WORD_BLOCKS).then_some(block)
    }

    fn address_of(&self, block: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + block * BLOCK_BYTES)
    }

    /// Each word that has some of the blocks, with their bits.
    fn masks(&self, blocks: Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        (blocks.start / WORD_BLOCKS..blocks.end.div_ceil(WORD_BLOCKS)).map(move |at| {
            let first = at * WORD_BLOCKS;
            let skipped = blocks.start.saturating_sub(first);
            let left = (first + WORD_BLOCKS).saturating_sub(blocks.end);
            (&self.taken[at], (u64::MAX << skipped) & (u64::MAX >> left))
        })
    }

    fn free(&self, first: usize, size: usize) {
        for (word, mask) in self.masks(first..first + size.div_ceil(BLOCK_BYTES)) {
            word.fetch_and(!mask, Release);
        }
    }
}

/// mimalloc turns them off for the whole process. Before Linux 6.18 they cannot be allowed only where they are asked for.
fn allow_huge_pages() {
    const EXCEPT_ADVISED: libc::c_ulong = 1 << 1;
    let disable = |is_disabled: libc::c_ulong, flags: libc::c_ulong| {
        // SAFETY: this option takes only numbers. rustix has no call for it.
        unsafe {
            libc::prctl(
                libc::PR_SET_THP_DISABLE,
                is_disabled,
                flags,
                0_usize,
                0_usize,
            ) == 0
        }
    };
    _ = disable(1, EXCEPT_ADVISED) || disable(0, 0);
}

impl IoPool {
    /// Sets addresses aside for each shard's pool. They take no memory yet.
    pub fn reserve(shards: usize, most_bytes: usize) -> io::Result<()> {
        allow_huge_pages();
        _ = ARENA.set(Arena::map(shards, most_bytes)?);
        Ok(())
    }

    /// Gives this thread the shard's pool, if there is one. No two threads may name the same shard.
    pub(super) fn attach(shard: ShardId) {
        let pool = ARENA.get().map(|arena| Self::new(arena, shard.0));
        LOCAL.set(pool.map(|pool| &*Box::leak(Box::new(pool))));
    }

    fn new(arena: &'static Arena, number: usize) -> Self {
        Self {
            arena,
            first_page: number * arena.pool_pages,
            is_present: vec![Cell::new(false); arena.pool_pages].into(),
            present_pages: Cell::new(0),
            limit_pages: Cell::new(0),
            words: Cell::new(0),
            cursor: Cell::new(0),
        }
    }

    pub fn local() -> Option<&'static Self> {
        LOCAL.get()
    }

    /// Whether the address is in any shard's pool.
    pub fn holds(address: *const u8) -> bool {
        ARENA.get().and_then(|it| it.block_of(address)).is_some()
    }

    /// Says whether the buffer was a pool's.
    ///
    /// # Safety
    /// If so, it came from [`Self::take`] with this size, and is not used again.
    pub(super) unsafe fn give_back(buffer: *mut u8, size: usize) -> bool {
        let found = ARENA.get().and_then(|it| Some((it, it.block_of(buffer)?)));
        found
            .map(|(arena, first)| arena.free(first, size))
            .is_some()
    }

    /// A buffer that starts at a block, if there is room within the limit. It holds old bytes.
    pub(super) fn take(&self, size: usize) -> Option<*mut u8> {
        let count = size.div_ceil(BLOCK_BYTES);
        let first = loop {
            let (cursor, words) = (self.cursor.get(), self.words.get());
            let found = self.find(count, cursor..words);
            match found.or_else(|| self.find(count, 0..words)) {
                Some(first) => break first,
                None => self.grow().then_some(())?,
            }
        };
        self.cursor.set((first + count - 1) / WORD_BLOCKS);
        let first = first + self.first_page * PAGE_WORDS * WORD_BLOCKS;
        for (word, mask) in self.arena.masks(first..first + count) {
            word.fetch_or(mask, Relaxed);
        }
        Some(self.arena.address_of(first))
    }

    fn taken(&self) -> &[AtomicU64] {
        &self.arena.taken[self.first_page * PAGE_WORDS..][..self.is_present.len() * PAGE_WORDS]
    }

    /// The first of `count` free blocks in a row. It overlooks gaps in the middle of a word.
    fn find(&self, count: usize, words: Range<usize>) -> Option<usize> {
        let mut free_before = 0;
        for at in words {
            let word = self.taken()[at].load(Acquire);
            if free_before + word.trailing_zeros() as usize >= count {
                return Some(at * WORD_BLOCKS - free_before);
            }
            free_before = free_before * usize::from(word == 0) + word.leading_zeros() as usize;
        }
        None
    }

    fn page(&self, page: usize) -> (*mut u8, &[AtomicU64]) {
        let block = (self.first_page + page) * PAGE_WORDS * WORD_BLOCKS;
        let words = &self.taken()[page * PAGE_WORDS..][..PAGE_WORDS];
        (self.arena.address_of(block), words)
    }

    /// Faults in another page, if the limit allows one.
    pub fn grow(&self) -> bool {
        let absent = || self.is_present.iter().position(|it| !it.get());
        let has_room = self.present_pages.get() < self.limit_pages.get();
        let Some(page) = has_room.then(absent).flatten() else {
            return false;
        };
        let (start, words) = self.page(page);
        for at in (0..PAGE_BYTES).step_by(BLOCK_BYTES) {
            // SAFETY: the page is mapped, and holds no buffer while it is absent.
            unsafe { start.add(at).write_volatile(0) };
        }
        words.iter().for_each(|word| word.store(0, Relaxed));
        self.is_present[page].set(true);
        self.present_pages.update(|count| count + 1);
        self.words.update(|end| end.max((page + 1) * PAGE_WORDS));
        true
    }

    pub fn set_limit(&self, bytes: usize) {
        let pages = bytes / PAGE_BYTES;
        if pages < self.limit_pages.replace(pages) {
            self.trim();
        }
    }

    /// Gives the kernel free pages that are beyond the limit.
    pub fn trim(&self) {
        let excess = (self.present_pages.get()).saturating_sub(self.limit_pages.get());
        let is_free = |&page: &usize| self.page(page).1.iter().all(|it| it.load(Acquire) == 0);
        let pages = (0..self.words.get() / PAGE_WORDS).rev();
        for page in pages.filter(is_free).take(excess.min(TRIMMED_AT_ONCE)) {
            let (start, words) = self.page(page);
            words.iter().for_each(|word| word.store(u64::MAX, Relaxed));
            self.is_present[page].set(false);
            self.present_pages.update(|count| count - 1);
            // SAFETY: the page holds no buffer, and only this thread could take one from it.
            _ = unsafe { mm::madvise(start.cast(), PAGE_BYTES, Advice::LinuxDontNeed) };
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.present_pages.get() * PAGE_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pools(pages: usize) -> [IoPool; 2] {
        let arena = Box::leak(Box::new(Arena::map(2, pages * PAGE_BYTES).unwrap()));
        [0, 1].map(|number| IoPool::new(arena, number))
    }

    fn free(pool: &IoPool, (buffer, size): (*mut u8, usize)) {
        pool.arena.free(pool.arena.block_of(buffer).unwrap(), size);
    }

    #[test]
    fn no_two_buffers_overlap_and_no_page_in_use_is_given_back() {
        let (pools, mut random) = (pools(6), fastrand::Rng::with_seed(1));
        let (mut held, mut taken) = (Vec::<((*mut u8, usize), u8)>::new(), 0);
        for step in 0..5000 {
            let pool = &pools[random.usize(..2)];
            if step % 50 < 2 {
                pool.set_limit(random.usize(..8 * PAGE_BYTES));
            }
            let size = random.usize(1..=1 << random.clone().u32(12..22));
            if let Some(buffer) = pool.take(size) {
                let mark = random.u8(1..);
                for at in (0..size).step_by(BLOCK_BYTES) {
                    // SAFETY: it is within the buffer.
                    unsafe { buffer.add(at).write(mark) };
                }
                held.push(((buffer, size), mark));
                taken += 1;
            }
            while held.len() > random.usize(..60) {
                let ((buffer, size), mark) = held.remove(random.usize(..held.len()));
                // SAFETY: it is within the buffer.
                let read = |at| unsafe { buffer.add(at).read() };
                assert!((0..size).step_by(BLOCK_BYTES).all(|at| read(at) == mark));
                free(pool, (buffer, size));
            }
        }
        assert!(taken > 4000, "{taken}");
    }

    #[test]
    fn it_grows_only_when_it_is_full_and_shrinks_as_its_pages_come_free() {
        let ([pool, _], size) = (pools(4), PAGE_BYTES / 2);
        pool.set_limit(3 * PAGE_BYTES);
        (0..100).for_each(|_| free(&pool, (pool.take(size).unwrap(), size)));
        assert_eq!(pool.size_bytes(), PAGE_BYTES);
        let held = Vec::from_iter(std::iter::from_fn(|| pool.take(size)));
        assert_eq!((held.len(), pool.size_bytes()), (6, 3 * PAGE_BYTES));
        pool.set_limit(PAGE_BYTES);
        assert_eq!(pool.size_bytes(), 3 * PAGE_BYTES);
        held.into_iter().for_each(|it| free(&pool, (it, size)));
        pool.trim();
        assert_eq!(pool.size_bytes(), PAGE_BYTES);
    }
}
