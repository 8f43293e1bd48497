//! Replaces sealed segments with one that holds some of their frames.

use std::rc::Rc;

use super::segment::SegmentId;
use super::writer::Writer;
use super::{Frame, Log, Segment, StorageError};

/// Small, since an append may have to queue behind it at the disk.
const WRITE_BYTES: usize = 512 << 10;

/// One per log at a time. Readers see the new segment once it is durable, and the next
/// checkpoint makes the change final. A crash before that leaves the old ones in force.
pub struct Rewrite<'a> {
    log: &'a Log,
    /// Neighbours, in order. With none, the new segment is only written aside.
    inputs: &'a [Rc<Segment>],
    /// Made when there is a first frame to keep.
    writer: Option<Writer>,
    pending: Vec<Frame>,
    pending_bytes: usize,
}

impl<'a> Rewrite<'a> {
    pub fn new(log: &'a Log, inputs: &'a [Rc<Segment>]) -> Self {
        Self {
            log,
            inputs,
            writer: None,
            pending: Vec::new(),
            pending_bytes: 0,
        }
    }

    /// Whether the new segment would stay within the log's size for one, and this span of time.
    pub fn has_room_for(&self, frame: &Frame, span_ms: i64) -> bool {
        let written = self.writer.as_ref().map(|writer| writer.segment.summary());
        let first_ms = written.map(|written| written.first_append_ms);
        let first_ms = first_ms.or(self
            .pending
            .first()
            .map(|first| first.header.append_time_ms));
        let size = written.map_or(0, |written| written.size_bytes) + self.pending_bytes as u64;
        first_ms.is_none_or(|first_ms| {
            size + frame.header.size_bytes() as u64 <= self.log.segment_bytes()
                && frame.header.append_time_ms.saturating_sub(first_ms) <= span_ms
        })
    }

    pub async fn push(&mut self, frame: Frame) -> Result<(), StorageError> {
        self.pending_bytes += frame.header.size_bytes();
        self.pending.push(frame);
        let store = &self.log.store;
        let limit = store.traffic.cleaner_limit(store.scheduler.uptime());
        if self.pending_bytes >= limit.unwrap_or(WRITE_BYTES) {
            self.write_pending().await?;
        }
        Ok(())
    }

    /// Leaves no frame in memory.
    pub async fn write_pending(&mut self) -> Result<(), StorageError> {
        let (Some(first), Some(last)) = (self.pending.first(), self.pending.last()) else {
            return Ok(());
        };
        let durable_index = last.header.index;
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => {
                self.log.state.borrow_mut().last_generation += 1;
                let id = SegmentId {
                    first_index: first.header.index,
                    generation: self.log.state.borrow().last_generation,
                };
                none.insert(Writer::create(&self.log.store, &self.log.dir, id).await?)
            }
        };
        self.pending_bytes = 0;
        let frames = std::mem::take(&mut self.pending);
        let written = writer.write(&self.log.store, frames, durable_index).await?;
        writer.segment.extend(&written.frames);
        Ok(())
    }

    /// Puts the new segment, if it has any frame, in the place of the old ones.
    pub async fn finish(mut self) -> Result<Option<Rc<Segment>>, StorageError> {
        self.write_pending().await?;
        let output = self.writer.as_ref().map(|writer| writer.segment.clone());
        if let Some(writer) = self.writer.take() {
            writer.finish().await;
        }
        let mut state = self.log.state.borrow_mut();
        for input in self.inputs {
            input.retired.set(true);
            state.retired.push(input.clone());
            state.swept_through = state.swept_through.max(input.summary().last_index);
        }
        let place = state.segments.iter().position(|s| s.retired.get());
        state.segments.retain(|segment| !segment.retired.get());
        state.in_use.retain(|segment| !segment.retired.get());
        if let Some((place, output)) = place.zip(output.clone()) {
            state.segments.insert(place, output);
        }
        Ok(output)
    }
}

impl Drop for Rewrite<'_> {
    /// The output of a rewrite that failed holds records too, so the next checkpoint removes it.
    fn drop(&mut self) {
        if let Some(writer) = self.writer.take() {
            self.log.state.borrow_mut().retired.push(writer.segment);
        }
    }
}
