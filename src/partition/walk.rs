//! Goes through the frames that hold live records, and reads no stretch that holds none.

use std::ops::Range;

use super::Partition;
use super::entry;
use super::transactions::Position;
use crate::lifetime::{OffsetSet, Verdict};
use crate::model::{Codec, LogIndex, Offset};
use crate::record::{Batch, BatchError, BatchHeader, Edit, Record, Records, Rewriter};
use crate::runtime::Pacer;
use crate::storage::{BackgroundThrottle, Frame, Frames, Seek, StorageError, StoredFrame};

/// How far ahead the share of live records is judged.
const SAMPLE: i64 = 1 << 14;
/// Where fewer than one record in this many lives, reads are kept short.
const SPARSE: u64 = 256;
/// A piece, the one before it, and a codec's window.
const DECODER_BYTES: usize = 4 << 20;

pub struct Walk<'a> {
    partition: &'a Partition,
    /// The offsets not yet passed.
    pub rest: Range<Offset>,
    want_bytes: usize,
    is_for_consumer: bool,
    frames: Frames,
    pacer: Pacer,
    throttle: BackgroundThrottle<'a>,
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
                true => log.read_throttled(seek, want_bytes).await?,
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
        self.want_bytes = self.throttle.read_bytes();
        let frame = self.next().await?;
        let size = frame.as_ref().map_or(0, |frame| frame.payload.len());
        self.partition.shared.cleaner_read_bytes.add(size as u64);
        self.throttle.pace(size).await;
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
            if let Some(batch) = Box::pin(partition.survivors(&frame)).await? {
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
            throttle: BackgroundThrottle::new(&self.shared.store),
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

    /// A batch's pieces, which hold memory for themselves. The caller needs `own_bytes` more to work on them. With
    /// none it is done with each piece before it waits for anything, and a batch of one piece is free.
    pub(super) async fn pieces(
        &self,
        batch: &Batch,
        own_bytes: usize,
    ) -> Result<impl Iterator<Item = Result<Records, BatchError>> + use<>, StorageError> {
        let mut memory = None;
        loop {
            let mut rest = batch.pieces().map_err(|error| self.unreadable(error))?;
            let first = rest.next();
            let held_bytes = match &first {
                _ if batch.header.codec == Codec::None => 0,
                _ if !rest.is_finished() => DECODER_BYTES,
                Some(Ok(only)) if own_bytes > 0 => 2 * only.size_bytes(),
                _ => 0,
            };
            let (budget, bytes) = (&self.shared.inflated, own_bytes + held_bytes);
            if bytes > 0 && memory.is_none() {
                memory = budget.try_reserve(bytes);
            }
            if bytes == 0 || memory.is_some() {
                let later = std::iter::from_fn(move || {
                    let piece = rest.next();
                    if let Some(memory) = &mut memory {
                        memory.resize(memory.bytes().max(bytes + rest.large_record_bytes()));
                    }
                    piece
                });
                return Ok(first.into_iter().chain(later));
            }
            drop((first, rest));
            memory = Some(budget.reserve(bytes).await);
        }
    }

    /// The frame's batch without its ended records.
    pub(super) async fn survivors(
        &self,
        frame: &StoredFrame,
    ) -> Result<Option<Batch>, StorageError> {
        let unreadable = |error| self.unreadable(error);
        let batch = entry::batch_of(frame).map_err(unreadable)?;
        let mut pieces = self.pieces(&batch, 0).await?;
        let mut pacer = Pacer::new(self.shared.scheduler());
        let (mut kept, mut size_bytes) = (OffsetSet::default(), 0);
        for piece in &mut pieces {
            let piece = piece.map_err(unreadable)?;
            if piece.count() == batch.header.record_count {
                let edit = |record: &Record| match self.is_live(record.offset) {
                    true => Edit::Keep,
                    false => Edit::Drop,
                };
                return piece.rewrite(batch.header.codec, edit).map_err(unreadable);
            }
            for record in piece.iter() {
                let record = record.map_err(unreadable)?;
                if self.is_live(record.offset) && kept.insert(record.offset) {
                    size_bytes += record.size_bytes();
                }
            }
            pacer.pace().await;
        }
        if kept.is_empty() {
            return Ok(None);
        }
        // The size had to be known first, so a large batch is read twice.
        let rewrite = async {
            let mut rewriter = Rewriter::of(&batch.header, size_bytes)?;
            for piece in batch.pieces()? {
                for record in piece?.iter() {
                    let record = record?;
                    if kept.contains(record.offset) {
                        rewriter.push(&record)?;
                    }
                }
                pacer.pace().await;
            }
            rewriter.finish()
        };
        rewrite.await.map(Some).map_err(unreadable)
    }

    /// Shows each live record of the frame, within `offsets`, to `visit`.
    pub(super) async fn visit_live(
        &self,
        frame: &StoredFrame,
        offsets: &Range<Offset>,
        mut visit: impl FnMut(&BatchHeader, Record),
    ) -> Result<(), StorageError> {
        let unreadable = |error| self.unreadable(error);
        let batch = entry::batch_of(frame).map_err(unreadable)?;
        let mut pieces = self.pieces(&batch, 0).await?;
        let mut pacer = None;
        while let Some(piece) = pieces.next().transpose().map_err(unreadable)? {
            let all_live = self.verdict(frame) == Verdict::AsStored;
            for record in piece.iter() {
                let record = record.map_err(unreadable)?;
                if offsets.contains(&record.offset) && (all_live || self.is_live(record.offset)) {
                    visit(&batch.header, record);
                }
            }
            if piece.count() < batch.header.record_count {
                let scheduler = self.shared.scheduler();
                pacer
                    .get_or_insert_with(|| Pacer::new(scheduler))
                    .pace()
                    .await;
            }
        }
        Ok(())
    }
}
