//! Goes through the frames that hold live records, and reads no stretch that holds none.

use std::ops::Range;

use super::Reader;
use crate::lifetime::{RecordTtl, Verdict};
use crate::model::{LogIndex, Offset};
use crate::partition::entry::{self, Entry};
use crate::partition::state::Position;
use crate::runtime::Pacer;
use crate::storage::{BackgroundThrottle, Frame, Frames, Seek, StorageError, StoredFrame};

/// How far ahead the share of live records is judged.
const SAMPLE: i64 = 1 << 14;
/// Where fewer than one record in this many lives, reads are kept short.
const SPARSE: u64 = 256;

pub struct Walk<'a> {
    reader: &'a Reader,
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
            let (live, end) = (self.reader.next_live(self.rest.start), self.rest.end);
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
            self.reader.core.check_open()?;
            let sample = live..end.min(live + SAMPLE);
            let is_sparse =
                self.reader.count_live(sample.clone()) * SPARSE < (sample.end - live) as u64;
            let want_bytes = if is_sparse { 0 } else { self.want_bytes };
            let (log, seek) = (&self.reader.core.log, Seek::Offset(live));
            self.frames = match self.is_for_consumer {
                true => log.read_throttled(seek, want_bytes).await?,
                false => log.read(seek, want_bytes).await?,
            };
            if self.frames.is_empty() && self.reader.is_live(live) {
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
        self.reader.core.shared.cleaner_read_bytes.add(size as u64);
        self.throttle.pace(size).await;
        Ok(frame)
    }

    fn lacks_live_record(&self) -> StorageError {
        self.reader.core.damaged("a live record is in no segment")
    }
}

/// The frames in a range that a log cannot do without: the live records of settled entries, and
/// every later entry as it is, since its markers have yet to run.
pub struct Needed<'a> {
    settled: Walk<'a>,
    /// The entries after the start, up to and with the end.
    unsettled: Range<LogIndex>,
    frames: Frames,
    /// Whether it goes ahead whatever producers do.
    is_urgent: bool,
}

impl Needed<'_> {
    pub async fn next(&mut self) -> Result<Option<Frame>, StorageError> {
        let reader = self.settled.reader;
        while let Some(frame) = match self.is_urgent {
            true => self.settled.next_paced().await?,
            false => self.settled.next_in_background().await?,
        } {
            if reader.verdict(&frame) == Verdict::AsStored {
                return Ok(Some(frame.into()));
            }
            if let Some(batch) = Box::pin(reader.survivors(&frame)).await? {
                let ttls = reader.live_ttls(&frame)?;
                return Ok(Some(entry::batch_frame(frame.header, &batch, &[], &ttls)));
            }
        }
        if self.unsettled.is_empty() {
            return Ok(None);
        }
        if self.frames.is_empty() {
            let next = Seek::Index(self.unsettled.start.next());
            self.frames = reader.core.log.read(next, usize::MAX).await?;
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

impl Reader {
    pub fn needed(&self, Range { start, end }: Range<Position>) -> Needed<'_> {
        let settled = self.state.borrow().settled;
        Needed {
            settled: self.walk(start.offset..end.offset.min(settled.offset), usize::MAX),
            unsettled: start.index.max(settled.index)..end.index,
            frames: Frames::default(),
            is_urgent: false,
        }
    }

    /// Gives `take` the needed frames after `position`, until the sizes that it returns come to
    /// `room_bytes`. Says whether it reached the last entry applied.
    pub async fn gather_needed(
        &self,
        position: &mut Position,
        (mut room_bytes, is_urgent): (usize, bool),
        mut take: impl FnMut(Frame) -> usize,
    ) -> Result<bool, StorageError> {
        let end = self.state().applied;
        let mut needed = Needed {
            is_urgent,
            ..self.needed(*position..end)
        };
        while room_bytes > 0 {
            let Some(frame) = needed.next().await? else {
                *position = end;
                return Ok(true);
            };
            *position = Position::after(&frame.header);
            room_bytes = room_bytes.saturating_sub(take(frame));
        }
        Ok(false)
    }

    /// A key index that is made again needs them.
    fn live_ttls(&self, frame: &StoredFrame) -> Result<Vec<RecordTtl>, StorageError> {
        let entry = entry::has_ttls(frame).then(|| Entry::decode(frame));
        let mut ttls = match entry.transpose().map_err(|it| self.core.unreadable(it))? {
            Some(Entry::Batch(_, head)) => head.ttls,
            _ => Vec::new(),
        };
        ttls.retain(|ttl| self.is_live(frame.header.base_offset + i64::from(ttl.record)));
        Ok(ttls)
    }

    /// `want_bytes` is how much the caller means to go through.
    pub fn walk(&self, offsets: Range<Offset>, want_bytes: usize) -> Walk<'_> {
        Walk {
            reader: self,
            rest: offsets,
            want_bytes,
            is_for_consumer: false,
            frames: Frames::default(),
            pacer: self.core.pacer(),
            throttle: BackgroundThrottle::new(&self.core.shared.store),
        }
    }
}
