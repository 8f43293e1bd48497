//! Frames kept in memory: the tail of each log as it was written, and what was read or read ahead.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use super::{FrameHeader, Frames, Seek, Segment};

/// What a chunk costs beyond its bytes: its place in two queues, and the allocator's share.
const OVERHEAD_BYTES: usize = 320;

/// One budget for all the segments of a shard. The oldest chunk goes first.
pub struct Cache {
    limit_bytes: Cell<usize>,
    size_bytes: Cell<usize>,
    arrivals: RefCell<VecDeque<Arrival>>,
}

struct Arrival {
    segment: Weak<Segment>,
    position: u64,
    cost_bytes: usize,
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
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            limit_bytes: Cell::new(limit_bytes),
            size_bytes: Cell::new(0),
            arrivals: RefCell::default(),
        }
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
        self.size_bytes.update(|size| size + cost_bytes);
        self.evict();
        self.arrivals.borrow_mut().push_back(Arrival {
            segment: Rc::downgrade(segment),
            position,
            cost_bytes,
        });
        segment.chunks.borrow_mut().insert(Chunk {
            position,
            first,
            frames,
        });
    }

    pub fn set_limit(&self, limit_bytes: usize) {
        if limit_bytes < self.limit_bytes.replace(limit_bytes) {
            self.evict();
        }
    }

    fn evict(&self) {
        let mut arrivals = self.arrivals.borrow_mut();
        while self.size_bytes.get() > self.limit_bytes.get()
            && let Some(oldest) = arrivals.pop_front()
        {
            self.size_bytes.update(|size| size - oldest.cost_bytes);
            if let Some(segment) = oldest.segment.upgrade() {
                segment.chunks.borrow_mut().remove(oldest.position);
            }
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
