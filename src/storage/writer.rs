//! Puts frames at the end of one segment's file.

use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_channel::oneshot;

use super::journal::Append;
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
/// Copying more of one frame would hold the shard.
const COPIED_AT_ONCE: usize = 2 << 20;
/// The first write to preallocated space also updates the file system's own records. A stream
/// of small writes has that done ahead of it, with zeros. Their number varies, since
/// partitions that fill at one rate would otherwise all do it at the same moment.
const MIN_ZERO_BYTES: usize = 64 << 10;
const ZERO_SPREAD_BYTES: usize = 256 << 10;
const SMALL_WRITES_BEFORE_ZEROING: u32 = 6;
/// The next zeros are written once less than this is left of the last.
const ZEROS_IN_HAND_BYTES: u64 = 32 << 10;

/// It has one write of frames in flight at most. After an error it must not be used again.
pub struct Writer {
    pub segment: Rc<Segment>,
    file: Rc<dyn File>,
    /// The used part of the last block, which the next write repeats.
    tail: Bytes,
    allocated_bytes: u64,
    /// The blocks below this have been written at least once.
    written_bytes: u64,
    small_writes: u32,
    /// Gives the end of the zeros that are being written after those blocks.
    zeroing: Option<oneshot::Receiver<Result<u64, StorageError>>>,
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
        let path = dir.join(id.file_name());
        let file = store.open(&path, Access::Create).await?;
        let header = Self::write_header(&*file, salt);
        let (header, entry) = futures_util::join!(header, store.sync_dir(dir));
        header.on("write", &path).and(entry)?;
        Ok(Self::of_empty(dir, id, salt, (file, BLOCK as u64)))
    }

    pub async fn write_header(file: &dyn File, salt: u32) -> std::io::Result<()> {
        file.write(0, Aligned::of(&header(salt))).await.map(drop)
    }

    /// For a file of this size that has its header, and all of whose blocks have been written.
    pub fn of_empty(
        dir: &Path,
        id: SegmentId,
        salt: u32,
        (file, size): (Rc<dyn File>, u64),
    ) -> Self {
        let segment = Segment::new(dir, Summary::empty(id, salt), Some(Vec::new()));
        let size = size.next_multiple_of(BLOCK as u64);
        Self {
            allocated_bytes: size,
            written_bytes: size,
            ..Self::new(segment, file, header(salt))
        }
    }

    /// Goes on with a segment that holds nothing but zeros after its last frame.
    pub async fn resume(store: &Store, segment: Rc<Segment>) -> Result<Self, StorageError> {
        let size = segment.summary().size_bytes;
        let used = size as usize % BLOCK;
        segment.write_back(store).await?;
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
            zeroing: None,
        }
    }

    /// Makes the frames durable in one go. The caller then gives them to [`Segment::extend`].
    pub async fn write(
        &mut self,
        store: &Rc<Store>,
        frames: Vec<Frame>,
        durable_index: LogIndex,
    ) -> Result<Written, StorageError> {
        let Summary {
            salt,
            size_bytes: position,
            ..
        } = self.segment.summary();
        let new_bytes: usize = frames.iter().map(|frame| frame.header.size_bytes()).sum();
        let is_small = new_bytes < SMALL_WRITE_BYTES;
        self.small_writes = u32::from(is_small) * self.small_writes.saturating_add(1);
        let end = (position + new_bytes as u64).next_multiple_of(BLOCK as u64);
        if end > self.written_bytes {
            self.await_zeros().await?;
        }
        if let Some(size) = self.plan_allocation(store, end) {
            allocate(&*self.file, &self.segment.path, size).await?;
            store.measure_free_space();
        }

        let header_of = |frame: &mut Frame| {
            frame.header.durable_index = durable_index;
            frame.header.encode(salt)
        };
        let (frames, held_bytes) = if is_small {
            let mut bytes = Vec::with_capacity(new_bytes);
            for mut frame in frames {
                bytes.extend_from_slice(&header_of(&mut frame));
                bytes.extend_from_slice(&frame.head);
                bytes.extend_from_slice(&frame.body);
            }
            let bytes = Bytes::from(bytes);
            self.write_small(store, &bytes).await?;
            (bytes, new_bytes)
        } else {
            let fill = async |buffer: &mut Aligned| {
                for mut frame in frames {
                    buffer.put(&header_of(&mut frame));
                    buffer.put(&frame.head);
                    for (n, piece) in frame.body.chunks(COPIED_AT_ONCE).enumerate() {
                        if n > 0 {
                            store.scheduler.pause().await;
                        }
                        buffer.put(piece);
                    }
                }
            };
            self.write_direct(store, new_bytes, fill).await?
        };
        self.written_bytes = self.written_bytes.max(end);
        Ok(Written {
            position,
            frames: Frames::trusted(frames),
            held_bytes,
        })
    }

    async fn write_small(&mut self, store: &Rc<Store>, frames: &Bytes) -> Result<(), StorageError> {
        let summary = self.segment.summary();
        let append = Append {
            segment: self.segment.clone(),
            file: self.file.clone(),
            tail: self.tail.clone(),
            position: summary.size_bytes,
            frames: frames.clone(),
        };
        // Nobody waits for the writes of a sweep.
        let journal = (summary.id.generation == 0).then_some(&store.journal);
        let Some(journaled) = journal.and_then(|it| it.append(store, append)) else {
            let _counted = journal.map(|it| it.direct_write());
            let written = self.write_direct(store, frames.len(), async |buffer| buffer.put(frames));
            return written.await.map(drop);
        };
        journaled.await?;
        self.small_writes = 0;
        let used = (self.tail.len() + frames.len()) % BLOCK;
        self.tail = match frames.len().checked_sub(used) {
            Some(start) => Bytes::copy_from_slice(&frames[start..]),
            None => [&self.tail[..], frames].concat().into(),
        };
        Ok(())
    }

    /// Writes any backlog too. Gives what `fill` added, and the size of the allocation that it is in.
    async fn write_direct(
        &mut self,
        store: &Store,
        new_bytes: usize,
        fill: impl AsyncFnOnce(&mut Aligned),
    ) -> Result<(Bytes, usize), StorageError> {
        let (segment, backlog) = (&self.segment, &self.segment.backlog);
        let _turn = backlog.turn.lock().await;
        let old_bytes = backlog.size_bytes().unwrap_or(self.tail.len());
        let used = old_bytes + new_bytes;
        let size = used.next_multiple_of(BLOCK);
        let _vacancy = store.cache.vacate(size);
        let mut buffer = Aligned::new(size);
        match backlog.size_bytes() {
            Some(_) => backlog.copy_to(&mut buffer),
            None => buffer.put(&self.tail),
        }
        fill(&mut buffer).await;
        let start = segment.summary().size_bytes - old_bytes as u64;
        let bytes = self.file.write(start, buffer).await;
        let bytes = bytes.on("write", &segment.path)?;
        backlog.clear();
        store.stats.written_bytes.add(size as u64);
        self.tail = Bytes::copy_from_slice(&bytes[used - used % BLOCK..used]);
        Ok((bytes.slice(old_bytes..used), size))
    }

    /// A task that writes zeros ahead of a stream of small writes, if that is due. It must be run.
    pub fn zero_ahead(&mut self, store: &Store) -> Option<impl Future<Output = ()> + use<>> {
        let size_bytes = self.segment.summary().size_bytes;
        if self.small_writes < SMALL_WRITES_BEFORE_ZEROING
            || self.zeroing.is_some()
            || size_bytes + ZEROS_IN_HAND_BYTES <= self.written_bytes
            || store.free_bytes() <= MAX_ALLOCATION_BYTES * 64
        {
            return None;
        }
        let size = MIN_ZERO_BYTES + store.scheduler.random() as usize % ZERO_SPREAD_BYTES;
        let (size, writes) = (size.next_multiple_of(BLOCK), &store.memory.writes);
        // The zeros only save time, so they leave half of the room to other writes.
        let room = (writes.used() + size <= writes.capacity() / 2).then(|| writes.charge(size))?;
        let (start, end) = (self.written_bytes, self.written_bytes + size as u64);
        let allocation = self.plan_allocation(store, end);
        store.stats.written_bytes.add(size as u64);
        let (segment, file) = (self.segment.clone(), self.file.clone());
        let (done, outcome) = oneshot::channel();
        self.zeroing = Some(outcome);
        let write = async move {
            if let Some(size) = allocation {
                allocate(&*file, &segment.path, size).await?;
            }
            let written = file.write(start, Aligned::new(size)).await;
            drop(room);
            written.on("write", &segment.path).map(|_| end)
        };
        Some(async { _ = done.send(write.await) })
    }

    async fn await_zeros(&mut self) -> Result<(), StorageError> {
        if let Some(zeroing) = self.zeroing.take() {
            self.written_bytes = zeroing.await.unwrap_or(Err(StorageError::Closed))?;
        }
        Ok(())
    }

    /// The size to grow the file to: by about its size each time, and by less as the disk fills.
    fn plan_allocation(&mut self, store: &Store, needed_bytes: u64) -> Option<u64> {
        if needed_bytes <= self.allocated_bytes {
            return None;
        }
        let spare = needed_bytes.clamp(MIN_ALLOCATION_BYTES, MAX_ALLOCATION_BYTES);
        let spare = spare.min(store.free_bytes() / 256);
        self.allocated_bytes = (needed_bytes + spare).next_multiple_of(BLOCK as u64);
        Some(self.allocated_bytes)
    }

    fn used_bytes(&self) -> u64 {
        (self.segment.summary().size_bytes).next_multiple_of(BLOCK as u64)
    }

    /// Durably drops all that is after the last frame.
    pub async fn cut_off_rest(&mut self, store: &Store) -> Result<(), StorageError> {
        self.await_zeros().await?;
        self.segment.write_back(store).await?;
        let (size, path) = (self.used_bytes(), &self.segment.path);
        self.file.truncate(size).await.on("truncate", path)?;
        (self.allocated_bytes, self.written_bytes) = (size, size);
        self.file.sync().await.on("sync", path)
    }

    /// Gives back the space that was allocated ahead. Failing to costs only that space.
    pub async fn finish(mut self) {
        self.segment.release();
        self.await_zeros().await.ok();
        if self.allocated_bytes > self.used_bytes()
            && let Err(error) = self.file.truncate(self.used_bytes()).await
        {
            tracing::warn!(path = ?self.segment.path, %error, "cannot free preallocated space");
        }
    }
}

fn header(salt: u32) -> Vec<u8> {
    let mut header = blob::encode(segment::MAGIC, &salt.to_le_bytes());
    header.resize(FIRST_FRAME as usize, 0);
    header
}

async fn allocate(file: &dyn File, path: &Path, size: u64) -> Result<(), StorageError> {
    match file.allocate(size).await {
        // Writes then grow the file themselves, which is only slower.
        Err(error) if error.kind() == std::io::ErrorKind::Unsupported => Ok(()),
        result => result.on("preallocate", path),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::testing::simulation::World;
    use crate::testing::simulation::one_log::OneLog;

    #[test]
    fn zeros_that_are_written_ahead_never_land_on_a_frame() {
        for seed in 0..20 {
            let (world, mut random) = (World::new(seed), fastrand::Rng::with_seed(seed));
            let mut rig = OneLog::new(&world);
            let mut log = rig.open().unwrap();
            for _ in 0..200 {
                let largest = if random.u8(..12) == 0 { 99_000 } else { 9000 };
                rig.write(&log, random.usize(..largest));
                if random.u8(..12) == 0 {
                    world.block_on(log.close());
                    log = rig.open().unwrap();
                }
            }
            let stored_bytes = log.segments()[0].summary().size_bytes;
            assert!(rig.store.stats.written_bytes.get() > stored_bytes + 200 * 8192);
            let durable = log.durable();
            world.run_until(Duration::from_micros(random.u64(..3000)), || false);
            rig.cut_power();
            assert_eq!(rig.open().unwrap().durable(), durable, "seed {seed}");
        }
    }
}
