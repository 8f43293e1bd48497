//! The process's allocator: mimalloc, except for very large blocks and for buffers of direct I/O.
//!
//! mimalloc keeps freed memory for some seconds, and may place the next large block elsewhere. A few
//! of the largest requests would then pass `--memory`, though only one is alive at a time.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

use mimalloc::MiMalloc;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::io_pool::{self, IoPool};

/// Above any buffer of the steady state, which would otherwise pay for fresh pages each time.
const MAPPED_BYTES: usize = 8 << 20;
/// The least that the kernel aligns a mapping to.
const PAGE_BYTES: usize = 4096;
/// A smaller buffer is soon used again, and is better off in the processor's cache.
const POOLED_BYTES: usize = 32 << 10;

/// Maps a very large block on its own, so that the kernel has it back as soon as it is freed.
pub struct Allocator;

fn is_mapped(size: usize, layout: Layout) -> bool {
    size >= MAPPED_BYTES && layout.align() <= PAGE_BYTES
}

/// glommio allocates its own buffers, and only they are aligned like this.
fn is_for_disk(layout: Layout) -> bool {
    layout.align() == io_pool::BLOCK_BYTES && (POOLED_BYTES..MAPPED_BYTES).contains(&layout.size())
}

fn or_null(mapping: rustix::io::Result<*mut std::ffi::c_void>) -> *mut u8 {
    mapping.map_or(ptr::null_mut(), <*mut _>::cast)
}

/// The block reads as zeros.
fn map(size: usize) -> *mut u8 {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping, at an address that the kernel picks, aliases nothing.
    let mapping = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) };
    if let Ok(mapping) = mapping {
        // SAFETY: it is only advice, about the mapping that was just made.
        _ = unsafe { mm::madvise(mapping, size, Advice::LinuxHugepage) };
    }
    or_null(mapping)
}

// SAFETY: a block's address says whether it is a pool's, and otherwise its layout says where it came
// from. The caller must give both again, so each block goes back there, and all sources meet the layout.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if is_for_disk(layout)
            && let Some(buffer) = IoPool::local().and_then(|pool| pool.take(layout.size()))
        {
            return buffer;
        }
        match is_mapped(layout.size(), layout) {
            true => map(layout.size()),
            // SAFETY: the caller's promises are passed on.
            false => unsafe { MiMalloc.alloc(layout) },
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        match is_mapped(layout.size(), layout) {
            true => map(layout.size()),
            // SAFETY: the caller's promises are passed on.
            false => unsafe { MiMalloc.alloc_zeroed(layout) },
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block is live, and its layout says where it came from.
        unsafe {
            match is_mapped(layout.size(), layout) {
                false if is_for_disk(layout) && IoPool::give_back(block, layout.size()) => {}
                true => _ = mm::munmap(block.cast(), layout.size()),
                false => MiMalloc.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let old_size = layout.size();
        // SAFETY: the block is live, its layout says where it came from, and the caller promises
        // that the new size makes a valid layout. A copy stays within the smaller of the two blocks.
        unsafe {
            match (is_mapped(old_size, layout), is_mapped(size, layout)) {
                (false, false) if !is_for_disk(layout) => MiMalloc.realloc(block, layout, size),
                (true, true) => or_null(mm::mremap(
                    block.cast(),
                    old_size,
                    size,
                    MremapFlags::MAYMOVE,
                )),
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !moved.is_null() {
                        ptr::copy_nonoverlapping(block, moved, old_size.min(size));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_content_and_alignment_as_it_crosses_between_the_sources() {
        let layout = |size| Layout::from_size_align(size, PAGE_BYTES).unwrap();
        let mut size = 100;
        // SAFETY: each call gets the block's current layout, and only its first 100 bytes are used.
        unsafe {
            let mut block = Allocator.alloc_zeroed(layout(size));
            block.add(99).write(7);
            for next in [200, MAPPED_BYTES, 3 * MAPPED_BYTES + 1, MAPPED_BYTES, 100] {
                block = Allocator.realloc(block, layout(size), next);
                size = next;
                assert!(!block.is_null() && block.addr().is_multiple_of(PAGE_BYTES));
                assert_eq!((block.read(), block.add(99).read()), (0, 7));
            }
            Allocator.dealloc(block, layout(size));
        }
    }
}
