//! Puts frames at the end of one segment's file.

use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::segment::{self, FIRST_FRAME, SegmentId};
use super::{
    Access, Aligned, BLOCK, Context, File, Frame, Frames, Segment, StorageError, Store, Summary,
    blob,
};
use crate::model::LogIndex;

const MIN_ALLOCATION_BYTES: u64 = 64 << 10;
const MAX_ALLOCATION_BYTES: u64 = 16 << 20;
/// A write below this size is mostly padding, so the cache takes a copy of its frames instead.
const SMALL_WRITE_BYTES: usize = 32 << 10;
/// The first write to preallocated space also updates the file system's own records. A stream
/// of small writes pays for that once, by writing zeros ahead of itself. Their number varies, since
/// partitions that fill at one rate would otherwise all do it at the same moment.
const MIN_ZERO_BYTES: usize = 64 << 10;
const ZERO_SPREAD_BYTES: usize = 256 << 10;
const SMALL_WRITES_BEFORE_ZEROING: u32 = 8;

/// It has one write in flight at most. After an error it must not be used again.
pub struct Writer {
    pub segment: Rc<Segment>,
    file: Rc<dyn File>,
    /// The used part of the last block, which the next write repeats.
    tail: Box<[u8]>,
    allocated_bytes: u64,
    /// The blocks below this have been written at least once.
    written_bytes: u64,
    small_writes: u32,
}

/// Frames that have become durable.
pub struct Written {
    pub position: u64,
    pub frames: Frames,
    /// The size of the allocation that they keep alive.
    pub held_bytes: usize,
}

impl Writer {
    /// Makes the file. Its header is durable before any frame is written, so that recovery can
    /// tell a file that was never used from one whose header is damaged.
    pub async fn create(store: &Store, dir: &Path, id: SegmentId) -> Result<Self, StorageError> {
        let salt = store.scheduler.random() as u32;
        let segment = Segment::new(dir, Summary::empty(id, salt), Some(Vec::new()));
        let mut tail = blob::encode(segment::MAGIC, &salt.to_le_bytes());
        tail.resize(FIRST_FRAME as usize, 0);
        let file = store.open(&segment.path, Access::Create).await?;
        let header = file.write(0, Aligned::of(&tail));
        let (header, entry) = futures_util::join!(header, store.sync_dir(dir));
        header.on("write", &segment.path).and(entry)?;
        Ok(Self::new(segment, file, tail))
    }

    /// Goes on with a segment that holds nothing but zeros after its last frame.
    pub async fn resume(store: &Store, segment: Rc<Segment>) -> Result<Self, StorageError> {
        let size = segment.summary().size_bytes;
        let used = size as usize % BLOCK;
        let file = store.open(&segment.path, Access::Write).await?;
        let tail = file.read(size - used as u64, used).await;
        let tail = tail.on("read", &segment.path)?.to_vec();
        if tail.len() != used {
            return Err(StorageError::damaged(
                &segment.path,
                size,
                "it is cut short",
            ));
        }
        Ok(Self::new(segment, file, tail))
    }

    fn new(segment: Rc<Segment>, file: Rc<dyn File>, tail: Vec<u8>) -> Self {
        let size = segment.summary().size_bytes.next_multiple_of(BLOCK as u64);
        segment.file.replace(Some(file.clone()));
        Self {
            segment,
            file,
            tail: tail.into(),
            allocated_bytes: size,
            written_bytes: size,
            small_writes: 0,
        }
    }

    /// Writes the frames in one go. The caller then gives them to [`Segment::extend`].
    pub async fn write(
        &mut self,
        store: &Store,
        frames: Vec<Frame>,
        durable_index: LogIndex,
    ) -> Result<Written, StorageError> {
        let summary = self.segment.summary();
        let start = summary.size_bytes - self.tail.len() as u64;
        let new_bytes: usize = frames.iter().map(|frame| frame.header.size_bytes()).sum();
        let used = self.tail.len()..self.tail.len() + new_bytes;
        let is_small = new_bytes < SMALL_WRITE_BYTES;
        self.small_writes = u32::from(is_small) * self.small_writes.saturating_add(1);
        let zero_ahead = self.small_writes > SMALL_WRITES_BEFORE_ZEROING
            && start + used.end as u64 > self.written_bytes
            && store.free_bytes() > MAX_ALLOCATION_BYTES * 64;
        let zero_bytes = match zero_ahead {
            true => MIN_ZERO_BYTES + store.scheduler.random() as usize % ZERO_SPREAD_BYTES,
            false => 0,
        };
        // The zeros only save time, so they leave half of the room to other writes.
        let writes = &store.memory.writes;
        let has_room = zero_ahead && writes.used() + zero_bytes <= writes.capacity() / 2;
        let zeros = has_room.then(|| writes.charge(zero_bytes));
        let zero_bytes = zeros.as_ref().map_or(0, |zeros| zeros.bytes());
        let size = (used.end + zero_bytes).next_multiple_of(BLOCK);
        let end = start + size as u64;
        self.allocate(store, end).await?;

        let mut buffer = Aligned::new(size);
        buffer.put(&self.tail);
        for mut frame in frames {
            frame.header.durable_index = durable_index;
            buffer.put(&frame.header.encode(summary.salt));
            buffer.put(&frame.head);
            buffer.put(&frame.body);
        }
        let bytes = self.file.write(start, buffer).await;
        let bytes = bytes.on("write", &self.segment.path)?;
        store.stats.written_bytes.add(size as u64);
        self.written_bytes = self.written_bytes.max(end);
        self.tail = bytes[used.end - used.end % BLOCK..used.end].into();
        let (frames, held_bytes) = match is_small {
            true => (Bytes::copy_from_slice(&bytes[used]), new_bytes),
            false => (bytes.slice(used), size),
        };
        Ok(Written {
            position: summary.size_bytes,
            frames: Frames::trusted(frames),
            held_bytes,
        })
    }

    /// Grows the file by about its size each time, and by less as the disk fills.
    async fn allocate(&mut self, store: &Store, needed_bytes: u64) -> Result<(), StorageError> {
        if needed_bytes <= self.allocated_bytes {
            return Ok(());
        }
        let spare = needed_bytes.clamp(MIN_ALLOCATION_BYTES, MAX_ALLOCATION_BYTES);
        let spare = spare.min(store.free_bytes() / 256);
        let size = (needed_bytes + spare).next_multiple_of(BLOCK as u64);
        match self.file.allocate(size).await {
            // Writes then grow the file themselves, which is only slower.
            Err(error) if error.kind() == std::io::ErrorKind::Unsupported => {}
            result => result.on("preallocate", &self.segment.path)?,
        }
        self.allocated_bytes = size;
        store.measure_free_space();
        Ok(())
    }

    /// Gives back the space that was allocated ahead. Failing to costs only that space.
    pub async fn finish(self) {
        self.segment.release();
        let size = self
            .segment
            .summary()
            .size_bytes
            .next_multiple_of(BLOCK as u64);
        if self.allocated_bytes > size
            && let Err(error) = self.file.truncate(size).await
        {
            tracing::warn!(path = ?self.segment.path, %error, "cannot free preallocated space");
        }
    }
}
