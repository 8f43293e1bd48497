//! Frames kept in memory: the tail of each log as it was written, and what was read or read ahead.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use super::{FrameHeader, Frames, Seek, Segment};
use crate::runtime::IoPool;

/// What a chunk costs beyond its bytes: its place in two queues, and the allocator's share.
const OVERHEAD_BYTES: usize = 320;
/// Freeing more would hold the shard. The next insertion or tick goes on.
const EVICTED_AT_ONCE: usize = 8192;

/// One budget for all the segments of a shard. The oldest chunk goes first.
pub struct Cache {
    limit_bytes: Cell<usize>,
    size_bytes: Cell<usize>,
    /// The part of that which is not in the pool, and which the pool must therefore leave.
    heap_bytes: Cell<usize>,
    /// What the pool may have beyond the cache's limit, for reads and writes in flight.
    buffer_bytes: usize,
    pool: Option<&'static IoPool>,
    arrivals: RefCell<VecDeque<Arrival>>,
}

struct Arrival {
    segment: Weak<Segment>,
    position: u64,
    cost_bytes: usize,
    heap_bytes: usize,
}

/// Room for frames that are on their way in.
pub struct Vacancy<'a>(&'a Cache, usize);

impl Drop for Vacancy<'_> {
    fn drop(&mut self) {
        self.0.size_bytes.update(|size| size - self.1);
    }
}

/// The cached frames of one segment, by position.
#[derive(Default)]
pub struct Chunks(VecDeque<Chunk>);

pub struct Chunk {
    position: u64,
    first: FrameHeader,
    frames: Frames,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.position + self.frames.size_bytes() as u64
    }
}

impl Cache {
    pub fn new(limit_bytes: usize, buffer_bytes: usize) -> Self {
        let cache = Self {
            limit_bytes: Cell::new(limit_bytes),
            size_bytes: Cell::new(0),
            heap_bytes: Cell::new(0),
            buffer_bytes,
            pool: IoPool::local(),
            arrivals: RefCell::default(),
        };
        cache.evict();
        cache
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.get()
    }

    /// Frees the oldest chunks ahead of time, so that the pool has their blocks to give.
    pub fn vacate(&self, bytes: usize) -> Vacancy<'_> {
        self.size_bytes.update(|size| size + bytes);
        self.evict();
        Vacancy(self, bytes)
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes.get()
    }

    /// `held_bytes` is the size of the allocation that `frames` keeps alive.
    pub fn insert(&self, segment: &Rc<Segment>, position: u64, frames: Frames, held_bytes: usize) {
        let Some(first) = frames.headers().next() else {
            return;
        };
        let cost_bytes = held_bytes + OVERHEAD_BYTES;
        let heap_bytes = cost_bytes - usize::from(frames.is_pooled()) * held_bytes;
        self.size_bytes.update(|size| size + cost_bytes);
        self.heap_bytes.update(|size| size + heap_bytes);
        self.evict();
        self.arrivals.borrow_mut().push_back(Arrival {
            segment: Rc::downgrade(segment),
            position,
            cost_bytes,
            heap_bytes,
        });
        segment.chunks.borrow_mut().insert(Chunk {
            position,
            first,
            frames,
        });
    }

    pub fn set_limit(&self, limit_bytes: usize) {
        self.limit_bytes.set(limit_bytes);
        self.evict();
    }

    /// Gives the kernel what has come free since the limit fell.
    pub fn trim(&self) {
        self.evict();
        self.pool.inspect(|pool| pool.trim());
    }

    fn evict(&self) {
        let mut arrivals = self.arrivals.borrow_mut();
        let kept = arrivals.len().saturating_sub(EVICTED_AT_ONCE);
        while self.size_bytes.get() > self.limit_bytes.get()
            && arrivals.len() > kept
            && let Some(oldest) = arrivals.pop_front()
        {
            self.size_bytes.update(|size| size - oldest.cost_bytes);
            self.heap_bytes.update(|size| size - oldest.heap_bytes);
            if let Some(segment) = oldest.segment.upgrade() {
                segment.chunks.borrow_mut().remove(oldest.position);
            }
        }
        if let Some(pool) = self.pool {
            let room = self.limit_bytes.get().saturating_sub(self.heap_bytes.get());
            pool.set_limit(room + self.buffer_bytes);
        }
    }
}

impl Chunks {
    /// The frames from the one sought on, and the position after them.
    pub fn find(&self, seek: Seek) -> Option<(Frames, u64)> {
        let starts_early = |chunk: &Chunk| {
            let first = &chunk.first;
            seek.is_at_or_after(first.index, first.base_offset, first.append_time_ms)
        };
        let at = self.0.partition_point(starts_early).checked_sub(1)?;
        let mut frames = self.0[at].frames.clone();
        frames.take_front(|frame| seek.is_past(frame));
        (!frames.is_empty()).then(|| (frames, self.0[at].end()))
    }

    pub fn holds(&self, position: u64) -> bool {
        let after = self.0.partition_point(|chunk| chunk.position <= position);
        after > 0 && self.0[after - 1].end() > position
    }

    /// Where what is cached from `position` on ends, or a chunk's end after `most_bytes` of it.
    pub fn end_of_run(&self, position: u64, most_bytes: usize) -> u64 {
        let after = self.0.partition_point(|chunk| chunk.position <= position);
        let mut end = position;
        for chunk in self.0.range(after.saturating_sub(1)..) {
            if chunk.position > end || end - position >= most_bytes as u64 {
                break;
            }
            end = end.max(chunk.end());
        }
        end
    }

    fn insert(&mut self, new: Chunk) {
        let from = self.0.partition_point(|old| old.position < new.position);
        let replaced = |old: &&Chunk| old.end() <= new.end() || old.position == new.position;
        let count = self.0.range(from..).take_while(replaced).count();
        self.0.drain(from..from + count);
        // Most segments have one chunk at most.
        if self.0.capacity() == 0 {
            self.0.reserve_exact(1);
        }
        self.0.insert(from, new);
    }

    fn remove(&mut self, position: u64) {
        if let Ok(at) = self.0.binary_search_by_key(&position, |c| c.position) {
            self.0.remove(at);
        }
        if self.0.len() <= self.0.capacity() / 4 {
            self.0.shrink_to(self.0.len() * 2);
        }
    }
}
