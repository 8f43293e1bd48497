//! Finds frames in the cache or on disk, and reads ahead.

use std::iter::successors;
use std::ops::Range;
use std::rc::Rc;

use futures_util::future::join_all;

use super::segment::Stretch;
use super::{Context, FrameHeader, Frames, Log, Segment, StorageError, Summary};
use crate::model::{LogIndex, Offset};

pub(super) const MAX_READ_BYTES: usize = 1 << 20;
/// On one shard.
const MAX_READS_AHEAD: usize = 4;
/// The reads that one of those has in flight.
const MAX_DEPTH: usize = 4;
/// Of one log.
const MAX_SEGMENTS_IN_USE: usize = 4;

/// Names the first frame wanted.
#[derive(Clone, Copy, Debug)]
pub enum Seek {
    Index(LogIndex),
    /// The first that holds this offset or a later one.
    Offset(Offset),
    /// The first appended after this time.
    AppendedAfter(i64),
}

impl Seek {
    /// Whether the frame wanted comes after one that ends like this.
    fn is_past_end(self, index: LogIndex, end_offset: Offset, append_ms: i64) -> bool {
        match self {
            Self::Index(wanted) => wanted > index,
            Self::Offset(wanted) => wanted >= end_offset,
            Self::AppendedAfter(time) => time >= append_ms,
        }
    }

    pub(super) fn is_past(self, frame: &FrameHeader) -> bool {
        self.is_past_end(frame.index, frame.end_offset(), frame.append_time_ms)
    }

    /// Whether the frame wanted cannot come before one that starts like this.
    pub(super) fn is_at_or_after(self, index: LogIndex, base: Offset, append_ms: i64) -> bool {
        self.is_past_end(index.previous(), base, append_ms)
    }
}

impl Log {
    /// Durable frames from the one sought on: at least one, unless the log ends before it.
    ///
    /// `want_bytes` is how much the caller means to go through. It sizes a read from disk, and
    /// decides whether to read ahead.
    pub async fn read(&self, seek: Seek, want_bytes: usize) -> Result<Frames, StorageError> {
        Ok(self.read_counted(seek, want_bytes).await?.0)
    }

    /// As [`Self::read`], with about how many bytes it asked of the disk.
    pub(super) async fn read_counted(
        &self,
        seek: Seek,
        want_bytes: usize,
    ) -> Result<(Frames, usize), StorageError> {
        loop {
            let Some(segment) = self.segment_for(seek) else {
                return Ok(Default::default());
            };
            let cached = segment.chunks.borrow().find(seek);
            let was_cached = cached.is_some();
            let (frames, end) = match cached {
                Some(found) => found,
                None => match Box::pin(self.load(&segment, seek, want_bytes)).await {
                    // A sweep has replaced it meanwhile, so look again.
                    Err(_) if segment.retired.get() => continue,
                    loaded => loaded?,
                },
            };
            let mut disk_bytes = if was_cached { 0 } else { frames.size_bytes() };
            if want_bytes >= MAX_READ_BYTES / 2 {
                let started = self.read_ahead(segment, end, self.depth_for(want_bytes));
                disk_bytes += started * self.store.memory.read_bytes();
            }
            return Ok((frames, disk_bytes));
        }
    }

    /// As [`Self::read`], if that would not have to wait.
    pub fn cached(&self, seek: Seek) -> Option<Frames> {
        let found = self.segment_for(seek)?.chunks.borrow().find(seek);
        found.map(|(frames, _)| frames)
    }

    /// The first offset that was appended after this time, or else the end of the log.
    pub async fn offset_after_time(&self, time_ms: i64) -> Result<Offset, StorageError> {
        Ok(self.first_after_time(time_ms).await?.0)
    }

    /// As [`Self::offset_after_time`], with the append time of the entry found, if there is one.
    pub async fn first_after_time(
        &self,
        time_ms: i64,
    ) -> Result<(Offset, Option<i64>), StorageError> {
        let (seek, end) = (Seek::AppendedAfter(time_ms), self.durable().end_offset);
        let first = match self.segment_for(seek).map(|segment| segment.summary()) {
            None => None,
            Some(first) if first.first_append_ms > time_ms => {
                Some((first.base_offset, first.first_append_ms))
            }
            Some(_) => {
                let first = self.read(seek, 0).await?.next();
                first.map(|frame| (frame.header.base_offset, frame.header.append_time_ms))
            }
        };
        Ok(first.map_or((end, None), |(offset, append_ms)| (offset, Some(append_ms))))
    }

    /// A bound that costs no I/O.
    pub fn appended_no_sooner_than(&self, offset: Offset) -> i64 {
        let Some(segment) = self.segment_for(Seek::Offset(offset)) else {
            return self.durable().append_time_ms;
        };
        let stretches = segment.stretches.borrow();
        let mut known = stretches.iter().flat_map(|stretches| stretches.iter());
        let stretch = known.rfind(|stretch| stretch.base_offset <= offset);
        stretch.map_or(segment.summary().first_append_ms, |s| s.first_append_ms)
    }

    /// The offsets of each stretch of a segment, with the highest timestamp stored there.
    pub async fn time_index(
        &self,
        segment: &Rc<Segment>,
    ) -> Result<Vec<(Range<Offset>, i64)>, StorageError> {
        self.note_use(segment);
        let stretches = match segment.stretches(&self.store).await {
            Err(_) if segment.retired.get() => {
                let all = segment.summary();
                return Ok(vec![(all.base_offset..all.end_offset, all.max_timestamp)]);
            }
            stretches => stretches?,
        };
        let ends = stretches.iter().skip(1).map(|next| next.base_offset);
        let ends = ends.chain([segment.summary().end_offset]);
        let entry = |(s, end): (&Stretch, Offset)| (s.base_offset..end, s.max_timestamp);
        Ok(stretches.iter().zip(ends).map(entry).collect())
    }

    fn segment_for(&self, seek: Seek) -> Option<Rc<Segment>> {
        let segments = self.segments();
        let at = segments.partition_point(|segment| {
            let Summary {
                last_index,
                end_offset,
                last_append_ms,
                ..
            } = segment.summary();
            seek.is_past_end(last_index, end_offset, last_append_ms)
        });
        segments.get(at).cloned()
    }

    async fn load(
        &self,
        segment: &Rc<Segment>,
        seek: Seek,
        want_bytes: usize,
    ) -> Result<(Frames, u64), StorageError> {
        self.note_use(segment);
        let want_bytes = want_bytes.min(self.store.memory.read_bytes());
        let _turn = segment.loading.lock().await;
        if let Some(found) = segment.chunks.borrow().find(seek) {
            return Ok(found);
        }
        let stretches = segment.stretches(&self.store).await?;
        let early =
            |s: &Stretch| seek.is_at_or_after(s.first_index, s.base_offset, s.first_append_ms);
        let first = stretches.get(stretches.partition_point(early).saturating_sub(1));
        let mut start = first.map_or(u64::MAX, |stretch| stretch.position);
        while start < segment.summary().size_bytes {
            let range = extent(segment, &stretches, start, want_bytes);
            let mut frames = read_range(&self.store, segment, range.clone()).await?;
            start += frames.size_bytes() as u64;
            frames.take_front(|frame| seek.is_past(frame));
            if !frames.is_empty() {
                return Ok((frames, start));
            }
            if start < range.end {
                let cause = "a frame does not match its CRC";
                return Err(StorageError::damaged(&segment.path, start, cause));
            }
        }
        let cause = "it lacks a frame that the checkpoint lists";
        Err(StorageError::damaged(&segment.path, start, cause))
    }

    /// Keeps up to twice `depth` reads cached after `position`. Says how many it started.
    fn read_ahead(&self, segment: Rc<Segment>, position: u64, depth: usize) -> usize {
        let read_bytes = self.store.memory.read_bytes();
        let start = segment
            .chunks
            .borrow()
            .end_of_run(position, (depth - 1) * read_bytes + 1);
        let is_missing = move |segment: &Segment| {
            start < segment.summary().size_bytes && !segment.chunks.borrow().holds(start)
        };
        if !is_missing(&segment)
            || start - position > ((depth - 1) * read_bytes) as u64
            || segment.is_reading_ahead.get()
            || self.store.reads_ahead.get() >= MAX_READS_AHEAD
        {
            return 0;
        }
        self.note_use(&segment);
        let store = self.store.clone();
        store.reads_ahead.update(|count| count + 1);
        segment.is_reading_ahead.set(true);
        self.store.scheduler.spawn(Box::pin(async move {
            let _turn = segment.loading.lock().await;
            let stretches = segment.stretches.borrow().clone();
            if let Some(stretches) = stretches.filter(|_| is_missing(&segment)) {
                let from = |start| Some(extent(&segment, &stretches, start, read_bytes));
                let ranges = successors(from(start), |last| from(last.end)).take(depth);
                let ranges = ranges.take_while(|range| {
                    !range.is_empty() && !store.is_large((range.end - range.start) as usize)
                });
                // The reader who needs these frames will meet the same error, and report it.
                join_all(ranges.map(|range| read_range(&store, &segment, range))).await;
            }
            segment.is_reading_ahead.set(false);
            store.reads_ahead.update(|count| count - 1);
        }));
        depth
    }

    /// Only a reader that goes through all has several reads in flight, since there are few such.
    fn depth_for(&self, want_bytes: usize) -> usize {
        let room = self.store.cache.limit_bytes() / 16 / self.store.memory.read_bytes();
        match want_bytes {
            usize::MAX => room.clamp(1, MAX_DEPTH),
            _ => 1,
        }
    }

    fn note_use(&self, segment: &Rc<Segment>) {
        let mut state = self.state.borrow_mut();
        state.was_used = true;
        state.in_use.retain(|other| !Rc::ptr_eq(other, segment));
        state.in_use.push_back(segment.clone());
        if state.in_use.len() > MAX_SEGMENTS_IN_USE
            && let Some(oldest) = state.in_use.pop_front()
        {
            oldest.release();
        }
    }
}

/// From a frame's start to the end of a stretch, so that only whole frames are read.
fn extent(segment: &Segment, stretches: &[Stretch], start: u64, want_bytes: usize) -> Range<u64> {
    let goal = start + want_bytes.clamp(1, MAX_READ_BYTES) as u64;
    let next = stretches.get(stretches.partition_point(|stretch| stretch.position < goal));
    let size = segment.summary().size_bytes;
    start..next.map_or(size, |stretch| stretch.position.min(size))
}

/// Reads into the cache, and gives the frames up to the first that is damaged.
async fn read_range(
    store: &super::Store,
    segment: &Rc<Segment>,
    range: Range<u64>,
) -> Result<Frames, StorageError> {
    let length = (range.end - range.start) as usize;
    // A large read has a queue and a charge of its own.
    let is_large = store.is_large(length);
    let cached_bytes = if is_large { 0 } else { length };
    let _room = store.memory.reads.reserve(cached_bytes).await;
    let file = segment.file(store, range.end).await?;
    let started = store.scheduler.uptime();
    let vacancy = store.cache.vacate(cached_bytes);
    let mut bytes = store
        .read(&*file, range.start, length)
        .await
        .on("read", &segment.path)?;
    store
        .stats
        .read_latency
        .record(store.scheduler.uptime() - started);
    store.stats.read_bytes.add(length as u64);
    drop(vacancy);
    let frames = Frames::take_checked(&mut bytes, segment.summary().salt);
    if !is_large {
        (store.cache).insert(segment, range.start, frames.clone(), length);
    }
    Ok(frames)
}
