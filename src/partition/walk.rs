//! Goes through the frames that hold live records, and reads no stretch that holds none.

use std::ops::Range;

use super::Partition;
use super::entry;
use super::transactions::Position;
use crate::lifetime::Verdict;
use crate::model::{LogIndex, Offset};
use crate::record::{Batch, Edit, MAX_INFLATED_BYTES, Record};
use crate::runtime::Pacer;
use crate::storage::{Courtesy, Frame, Frames, Seek, StorageError, StoredFrame};

/// How far ahead the share of live records is judged.
const SAMPLE: i64 = 1 << 14;
/// Where fewer than one record in this many lives, reads are kept short.
const SPARSE: u64 = 256;

pub struct Walk<'a> {
    partition: &'a Partition,
    /// The offsets not yet passed.
    pub rest: Range<Offset>,
    want_bytes: usize,
    is_for_consumer: bool,
    frames: Frames,
    pacer: Pacer,
    courtesy: Courtesy<'a>,
}

impl Walk<'_> {
    /// Has its reads from disk give way to producers.
    pub fn for_consumer(mut self) -> Self {
        self.is_for_consumer = true;
        self
    }

    /// The next frame with a live record in range.
    pub async fn next(&mut self) -> Result<Option<StoredFrame>, StorageError> {
        loop {
            let (live, end) = (self.partition.next_live(self.rest.start), self.rest.end);
            if live >= end {
                self.rest.start = end;
                return Ok(None);
            }
            if let Some(frame) = self.frames.find(|frame| frame.header.end_offset() > live) {
                self.rest.start = frame.header.end_offset().min(end);
                match frame.header.offsets() {
                    offsets if offsets.contains(&live) => return Ok(Some(frame)),
                    _ => return Err(self.lacks_live_record()),
                }
            }
            self.partition.check_open()?;
            let sample = live..end.min(live + SAMPLE);
            let is_sparse =
                self.partition.count_live(sample.clone()) * SPARSE < (sample.end - live) as u64;
            let want_bytes = if is_sparse { 0 } else { self.want_bytes };
            let (log, seek) = (&self.partition.log, Seek::Offset(live));
            self.frames = match self.is_for_consumer {
                true => log.read_courteously(seek, want_bytes).await?,
                false => log.read(seek, want_bytes).await?,
            };
            if self.frames.is_empty() && self.partition.is_live(live) {
                return Err(self.lacks_live_record());
            }
        }
    }

    /// As [`Self::next`], for work that is done in slices.
    pub async fn next_paced(&mut self) -> Result<Option<StoredFrame>, StorageError> {
        self.pacer.pace().await;
        self.next().await
    }

    /// As [`Self::next`], for the cleaner, which nobody waits for.
    pub async fn next_in_background(&mut self) -> Result<Option<StoredFrame>, StorageError> {
        self.want_bytes = self.courtesy.read_bytes();
        let frame = self.next().await?;
        let size = frame.as_ref().map_or(0, |frame| frame.payload.len());
        self.partition.shared.cleaner_read_bytes.add(size as u64);
        self.courtesy.pace(size).await;
        Ok(frame)
    }

    fn lacks_live_record(&self) -> StorageError {
        StorageError::damaged(
            self.partition.log.dir(),
            0,
            "a live record is in no segment",
        )
    }
}

/// The frames in a range that a log cannot do without: the live records of settled entries, and
/// every later entry as it is, since its markers have yet to run.
pub struct Needed<'a> {
    settled: Walk<'a>,
    /// The entries after the start, up to and with the end.
    unsettled: Range<LogIndex>,
    frames: Frames,
}

impl Needed<'_> {
    pub async fn next(&mut self) -> Result<Option<Frame>, StorageError> {
        let partition = self.settled.partition;
        while let Some(frame) = self.settled.next_in_background().await? {
            if partition.verdict(&frame) == Verdict::AsStored {
                return Ok(Some(frame.into()));
            }
            if let Some(batch) = partition.survivors(&frame)? {
                return Ok(Some(entry::batch_frame(frame.header, &batch, &[])));
            }
        }
        if self.unsettled.is_empty() {
            return Ok(None);
        }
        if self.frames.is_empty() {
            let next = Seek::Index(self.unsettled.start.next());
            self.frames = partition.log.read(next, usize::MAX).await?;
        }
        let frame = self
            .frames
            .next()
            .filter(|frame| frame.header.index <= self.unsettled.end);
        self.unsettled.start = frame
            .as_ref()
            .map_or(self.unsettled.end, |frame| frame.header.index);
        Ok(frame.map(Frame::from))
    }
}

impl Partition {
    pub(super) fn needed(&self, Range { start, end }: Range<Position>) -> Needed<'_> {
        let settled = self.state.borrow().settled;
        Needed {
            settled: self.walk(start.offset..end.offset.min(settled.offset), usize::MAX),
            unsettled: start.index.max(settled.index)..end.index,
            frames: Frames::default(),
        }
    }

    /// `want_bytes` is how much the caller means to go through.
    pub(super) fn walk(&self, offsets: Range<Offset>, want_bytes: usize) -> Walk<'_> {
        Walk {
            partition: self,
            rest: offsets,
            want_bytes,
            is_for_consumer: false,
            frames: Frames::default(),
            pacer: Pacer::new(self.shared.scheduler()),
            courtesy: Courtesy::new(&self.shared.store),
        }
    }

    #[inline]
    pub(super) fn is_live(&self, offset: Offset) -> bool {
        self.state.borrow().lifetimes.liveness().is_live(offset)
    }

    pub(super) fn next_live(&self, from: Offset) -> Offset {
        self.state.borrow().lifetimes.liveness().next_live(from)
    }

    pub(super) fn count_live(&self, offsets: Range<Offset>) -> u64 {
        self.state.borrow().lifetimes.liveness().count_live(offsets)
    }

    pub(super) fn verdict(&self, frame: &StoredFrame) -> Verdict {
        let state = self.state.borrow();
        let liveness = state.lifetimes.liveness();
        liveness.verdict(frame.header.offsets(), frame.header.record_count)
    }

    /// The frame's batch without its ended records.
    pub(super) fn survivors(&self, frame: &StoredFrame) -> Result<Option<Batch>, StorageError> {
        let state = self.state.borrow();
        let edit = |record: &Record| match state.lifetimes.liveness().is_live(record.offset) {
            true => Edit::Keep,
            false => Edit::Drop,
        };
        entry::batch_of(frame)
            .and_then(|batch| {
                batch
                    .records(MAX_INFLATED_BYTES)?
                    .rewrite(batch.header.codec, edit)
            })
            .map_err(|error| self.unreadable(error))
    }

    /// Shows each live record of the frame, within `offsets`, to `visit`.
    pub(super) fn visit_live(
        &self,
        frame: &StoredFrame,
        offsets: &Range<Offset>,
        mut visit: impl FnMut(&crate::record::BatchHeader, Record),
    ) -> Result<(), StorageError> {
        let all_live = self.verdict(frame) == Verdict::AsStored;
        let mut visit_all = || {
            let batch = entry::batch_of(frame)?;
            for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
                let record = record?;
                if offsets.contains(&record.offset) && (all_live || self.is_live(record.offset)) {
                    visit(&batch.header, record);
                }
            }
            Ok(())
        };
        visit_all().map_err(|error| self.unreadable(error))
    }
}
