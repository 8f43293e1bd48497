//! A log of frames in one directory, and its group commit.
//!
//! Appends queue up while a write is in flight, and the next write takes them all. A failed
//! write stops the log for good: only recovery can say what then is on the disk.

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::memory::{MANY_SEGMENTS, WRITE_BYTES};
use super::segment::SegmentId;
use super::spare::Reuse;
use super::writer::Writer;
use super::{Frame, FrameHeader, Segment, StorageError, Store};
use crate::model::{LeaderEpoch, LogIndex, Offset};
use crate::runtime::{AsyncMutex, Signal};

/// A write takes no more frames once it is this large.
const MAX_WRITE_BYTES: usize = 4 << 20;
/// A sweep rewrites whole segments, so their size bounds the time and the free space that it needs.
const MAX_SEGMENT_BYTES: u64 = 128 << 20;

/// The end of a log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tip {
    pub index: LogIndex,
    pub end_offset: Offset,
    pub append_time_ms: i64,
}

impl Tip {
    pub fn after(frame: &FrameHeader) -> Self {
        Self {
            index: frame.index,
            end_offset: frame.end_offset(),
            append_time_ms: frame.append_time_ms,
        }
    }
}

/// The first entry of a term.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TermStart {
    pub term: LeaderEpoch,
    pub index: LogIndex,
    pub offset: Offset,
}

/// Lives on one shard. Appends, reads, a rewrite and a checkpoint may all be under way at once.
pub struct Log {
    pub(super) store: Rc<Store>,
    pub(super) dir: PathBuf,
    pub(super) state: RefCell<State>,
    /// Notified when entries become durable, and when the log fails or closes.
    pub progress: Signal,
    pub(super) writing: AsyncMutex,
    /// For a search that holds a copy of the list of segments.
    pub searching: AsyncMutex,
    segment_bytes: Cell<u64>,
    /// What its shard's memory counts for it.
    pub(super) charged_segments: Cell<Option<usize>>,
    pub(super) charged_terms: Cell<usize>,
}

#[derive(Default)]
pub(super) struct State {
    /// In order, and none is empty.
    pub segments: Vec<Rc<Segment>>,
    /// Whether the last segment still takes appends.
    pub last_is_open: bool,
    /// Out of the log, but needed by the checkpoint on disk.
    pub retired: Vec<Rc<Segment>>,
    /// Those that readers have opened, most recent last.
    pub in_use: VecDeque<Rc<Segment>>,
    pub terms: Vec<TermStart>,
    /// Entries up to here may have been removed or rewritten.
    pub swept_through: LogIndex,
    pub last_generation: u64,
    pub has_dir: bool,
    pub is_witnessed: bool,
    pub durable: Tip,
    pub accepted: Tip,
    pub queue: VecDeque<Frame>,
    pub writer: Option<Writer>,
    pub is_flushing: bool,
    pub reuse: Reuse,
    /// Tasks that change a file off the path of appends.
    pub chores: usize,
    /// Whether anything was read or written since [`Log::rest`] last looked.
    pub was_used: bool,
    pub failure: Option<StorageError>,
}

impl State {
    pub fn accept(&mut self, frame: &FrameHeader) {
        if self.terms.last().is_none_or(|last| last.term != frame.term) {
            self.terms.push(TermStart {
                term: frame.term,
                index: frame.index,
                offset: frame.base_offset,
            });
        }
        self.accepted = Tip::after(frame);
    }

    pub fn open_segment(&self) -> Option<&Rc<Segment>> {
        self.segments.last().filter(|_| self.last_is_open)
    }
}

impl Log {
    pub(super) fn new(store: Rc<Store>, dir: PathBuf, state: State) -> Rc<Self> {
        let log = Rc::new(Self {
            store,
            dir,
            state: RefCell::new(state),
            progress: Signal::default(),
            writing: AsyncMutex::default(),
            searching: AsyncMutex::default(),
            segment_bytes: Cell::new(MAX_SEGMENT_BYTES),
            charged_segments: Cell::new(None),
            charged_terms: Cell::new(0),
        });
        log.charge();
        log
    }

    pub fn store(&self) -> &Rc<Store> {
        &self.store
    }

    pub fn dir(&self) -> &std::path::Path {
        &self.dir
    }

    /// The last entry appended, durable or not.
    pub fn accepted(&self) -> Tip {
        self.state.borrow().accepted
    }

    pub fn durable(&self) -> Tip {
        self.state.borrow().durable
    }

    pub fn failure(&self) -> Option<StorageError> {
        self.state.borrow().failure.clone()
    }

    pub fn segments(&self) -> Ref<'_, [Rc<Segment>]> {
        Ref::map(self.state.borrow(), |state| &state.segments[..])
    }

    /// The segment that takes appends, if one has been started.
    pub fn open_segment(&self) -> Option<Rc<Segment>> {
        self.state.borrow().open_segment().cloned()
    }

    pub fn terms(&self) -> Ref<'_, [TermStart]> {
        Ref::map(self.state.borrow(), |state| &state.terms[..])
    }

    /// Known for every entry that there has been, swept or not.
    pub fn term_at(&self, index: LogIndex) -> Option<LeaderEpoch> {
        let terms = self.terms();
        let begun = &terms[..terms.partition_point(|start| start.index <= index)];
        begun.last().map(|start| start.term)
    }

    /// Every entry after this one is stored as it was appended.
    pub fn swept_through(&self) -> LogIndex {
        self.state.borrow().swept_through
    }

    /// The size that was asked for, doubled for each [`MANY_SEGMENTS`] that the log has. It is the
    /// largest while the shard has no room for more segments.
    pub fn segment_bytes(&self) -> u64 {
        if self.is_crowded() {
            return MAX_SEGMENT_BYTES;
        }
        let doublings = self.charged_segments.get().unwrap_or(0) / MANY_SEGMENTS;
        (self.segment_bytes.get() << doublings.min(27)).min(MAX_SEGMENT_BYTES)
    }

    /// Whether segments that were replaced are still on disk.
    pub fn has_retired_files(&self) -> bool {
        !self.state.borrow().retired.is_empty()
    }

    pub fn set_segment_bytes(&self, bytes: u64) {
        self.segment_bytes.set(bytes.min(MAX_SEGMENT_BYTES));
    }

    /// Queues the frame that follows [`Self::accepted`]. [`Self::progress`] tells when it is durable.
    pub fn append(self: &Rc<Self>, frame: Frame) {
        let mut state = self.state.borrow_mut();
        if state.failure.is_some() {
            return;
        }
        debug_assert_eq!(frame.header.index, state.accepted.index.next());
        debug_assert_eq!(frame.header.base_offset, state.accepted.end_offset);
        state.accept(&frame.header);
        let size = frame.header.size_bytes() as u64;
        self.store.queued_bytes.update(|queued| queued + size);
        state.queue.push_back(frame);
        if !std::mem::replace(&mut state.is_flushing, true) {
            self.store.scheduler.spawn(Box::pin(self.clone().flush()));
        }
    }

    async fn flush(self: Rc<Self>) {
        while !self.state.borrow().queue.is_empty() {
            let _turn = self.writing.lock().await;
            let _room = self.store.memory.writes.reserve(WRITE_BYTES).await;
            // Boxed, so that a log that waits for room holds little.
            match Box::pin(self.write_queued()).await {
                Ok(()) => self.progress.notify(),
                Err(error) => self.fail(error),
            }
        }
        let mut state = self.state.borrow_mut();
        state.is_flushing = false;
        state.queue = VecDeque::new();
        drop(state);
        self.progress.notify();
    }

    async fn write_queued(self: &Rc<Self>) -> Result<(), StorageError> {
        let Some(first) = self.state.borrow().queue.front().map(|frame| frame.header) else {
            return Ok(());
        };
        let mut writer = self.writer_for(&first).await?;
        let filled = writer.segment.summary().size_bytes;
        let room = self.segment_bytes().saturating_sub(filled) as usize;
        let frames = self.dequeue(room.min(MAX_WRITE_BYTES));
        let Some(last) = frames.last().map(|frame| frame.header) else {
            return Ok(());
        };
        let started = self.store.scheduler.uptime();
        if frames.iter().any(|frame| frame.header.record_count > 0) {
            let bytes = frames.iter().map(|frame| frame.header.size_bytes()).sum();
            self.store.traffic.note_write(bytes, started);
        }
        let written = writer
            .write(&self.store, frames, self.durable().index)
            .await?;
        let took = self.store.scheduler.uptime() - started;
        self.store.stats.write_latency.record(took);
        // A log that was cut back to nothing has lost its witness.
        self.state.borrow_mut().is_witnessed &= first.index > LogIndex(1);
        if !self.state.borrow().is_witnessed {
            Box::pin(self.be_witnessed()).await?;
        }

        if writer.segment.summary().is_empty() {
            let mut state = self.state.borrow_mut();
            state.segments.push(writer.segment.clone());
            state.last_is_open = true;
            drop(state);
            self.charge();
        }
        writer.segment.extend(&written.frames);
        let cache = &self.store.cache;
        cache.insert(
            &writer.segment,
            written.position,
            written.frames,
            written.held_bytes,
        );
        if let Some(zeroing) = writer.zero_ahead(&self.store) {
            self.start_chore(zeroing);
        }
        let mut state = self.state.borrow_mut();
        state.durable = Tip::after(&last);
        state.writer = Some(writer);
        state.was_used = true;
        Ok(())
    }

    /// Takes at least one frame, and more while they fit.
    fn dequeue(&self, room: usize) -> Vec<Frame> {
        let mut state = self.state.borrow_mut();
        let (mut frames, mut size) = (Vec::new(), 0);
        while let Some(next) = state.queue.front().map(|frame| frame.header.size_bytes())
            && (frames.is_empty() || size + next <= room)
        {
            frames.extend(state.queue.pop_front());
            size += next;
        }
        self.store
            .queued_bytes
            .update(|queued| queued - size as u64);
        frames
    }

    /// The writer of the open segment, or of a new one if `next` does not fit in that.
    async fn writer_for(self: &Rc<Self>, next: &FrameHeader) -> Result<Writer, StorageError> {
        let room = self.segment_bytes();
        let fits =
            |open: &Rc<Segment>| open.summary().size_bytes + next.size_bytes() as u64 <= room;
        if self.open_segment().is_some_and(|open| !fits(&open)) {
            self.note_full_segment();
            self.cut_off_old_bytes().await;
            self.failure().map_or(Ok(()), Err)?;
        }
        let (open, writer) = (self.open_segment(), self.state.borrow_mut().writer.take());
        match (open.filter(fits), writer) {
            (Some(_), Some(writer)) => Ok(writer),
            (Some(open), None) => Writer::resume(&self.store, open).await,
            (None, full) => {
                self.state.borrow_mut().last_is_open = false;
                if let Some(full) = full {
                    self.start_chore(full.finish());
                }
                self.create_dir().await?;
                let id = SegmentId {
                    first_index: next.index,
                    generation: 0,
                };
                self.start_segment(id).await
            }
        }
    }

    fn start_chore(self: &Rc<Self>, chore: impl Future<Output = ()> + 'static) {
        self.state.borrow_mut().chores += 1;
        let log = self.clone();
        self.store.scheduler.spawn(Box::pin(async move {
            chore.await;
            log.state.borrow_mut().chores -= 1;
            log.progress.notify();
        }));
    }

    /// Takes the turn to write, once no file is being changed outside it.
    pub(super) async fn quiet(&self) -> impl Drop {
        let turn = self.writing.lock().await;
        let is_quiet = || (self.state.borrow().chores == 0).then_some(());
        self.progress.until(is_quiet).await;
        turn
    }

    /// A log has no directory until it has something to keep.
    pub async fn create_dir(&self) -> Result<(), StorageError> {
        if !self.state.borrow().has_dir {
            self.store.create_dir(&self.dir).await?;
            self.state.borrow_mut().has_dir = true;
        }
        Ok(())
    }

    /// Ends the open segment. The next append starts another.
    pub async fn seal(&self) {
        let _turn = self.writing.lock().await;
        self.cut_off_old_bytes().await;
        // After a failed write the file may hold more than we know of, which recovery must see.
        if self.failure().is_none() {
            self.state.borrow_mut().last_is_open = false;
            self.finish_writer().await;
        }
    }

    /// Whether it holds files or spare space that [`Self::rest`] could give back.
    pub fn holds_files(&self) -> bool {
        let state = self.state.borrow();
        state.writer.is_some() || !state.in_use.is_empty()
    }

    /// Closes its files, unless they were used since the last call.
    pub async fn rest(&self) {
        if !std::mem::take(&mut self.state.borrow_mut().was_used) {
            let _turn = self.writing.lock().await;
            self.release_files().await;
        }
    }

    /// Stops the log as a failed write would, but without the alarm. Waits for a write in flight.
    pub async fn close(&self) {
        self.fail(StorageError::Closed);
        let _turn = self.quiet().await;
        self.release_files().await;
    }

    async fn release_files(&self) {
        let in_use = std::mem::take(&mut self.state.borrow_mut().in_use);
        in_use.iter().for_each(|segment| segment.release());
        self.finish_writer().await;
        // Recovery removes it otherwise.
        self.remove_spare().await.ok();
    }

    pub(super) async fn finish_writer(&self) {
        self.cut_off_old_bytes().await;
        let writer = self.state.borrow_mut().writer.take();
        if let Some(writer) = writer {
            writer.finish().await;
        }
    }

    /// Stops the log. What is queued is never written.
    pub fn fail(&self, error: StorageError) {
        self.state.borrow_mut().failure.get_or_insert(error);
        self.dequeue(usize::MAX);
        self.progress.notify();
    }
}
