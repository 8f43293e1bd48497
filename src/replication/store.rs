//! The log as the Raft crate sees it. The crate cannot wait, so what is not in memory is
//! reported as unavailable for now, and noted for the group to fetch.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use raft::eraftpb::{Entry, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::wire::SALT;
use super::{epoch_of, raft_term};
use crate::model::LogIndex;
use crate::storage::{Frame, FrameHeader, Frames, Log, Seek, Tip};

pub struct RaftStore {
    pub log: Rc<Log>,
    pub initial: RaftState,
    pub unwritten: Unwritten,
    /// Just read from disk for a follower, whatever the cache has made of them.
    pub fetched: Frames,
    /// Only learners lack the entries up to this one. They get none from the cache, so that the rate holds.
    pub throttled_through: LogIndex,
    /// The lowest entry that a follower needs from disk.
    pub wanted: Cell<Option<LogIndex>>,
    /// Followers whose next entry has been swept.
    pub behind: RefCell<Vec<u64>>,
}

/// Appended and not yet durable, so not yet in the log's cache.
#[derive(Default)]
pub struct Unwritten {
    frames: VecDeque<Frame>,
    size_bytes: usize,
}

impl Unwritten {
    pub fn push(&mut self, frame: Frame) {
        self.size_bytes += Self::cost(&frame);
        self.frames.push_back(frame);
    }

    pub fn drop_through(&mut self, index: LogIndex) {
        while (self.frames.front()).is_some_and(|frame| frame.header.index <= index)
            && let Some(frame) = self.frames.pop_front()
        {
            self.size_bytes -= Self::cost(&frame);
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// The log's queue has each frame too.
    fn cost(frame: &Frame) -> usize {
        frame.header.size_bytes() + 2 * size_of::<Frame>()
    }
}

/// A frame's header and head travel in an entry's context, and its body, uncopied, as its data.
pub fn entry_of(frame: &Frame) -> Entry {
    Entry {
        index: frame.header.index.0,
        term: raft_term(frame.header.term),
        context: [&frame.header.encode(SALT)[..], &frame.head]
            .concat()
            .into(),
        data: frame.body.clone(),
        ..Entry::default()
    }
}

/// `None` for the empty entry with which the crate opens a term.
pub fn frame_of(entry: &Entry) -> Option<Frame> {
    Some(Frame {
        header: FrameHeader::decode(&entry.context, SALT)?,
        head: entry.context.slice(FrameHeader::SIZE..),
        body: entry.data.clone(),
    })
}

/// The frame for that empty entry, which follows `tip`.
pub fn opening_frame(term: u64, tip: Tip) -> Frame {
    let header = FrameHeader {
        index: tip.index.next(),
        term: epoch_of(term),
        base_offset: tip.end_offset,
        append_time_ms: tip.append_time_ms,
        max_timestamp: -1,
        ..FrameHeader::default()
    };
    Frame::new(header, Bytes::new(), Bytes::new(), 0)
}

impl RaftStore {
    /// The frames from this one on, as far as one place in memory has them.
    fn in_memory(&self, first: LogIndex) -> Option<Box<dyn Iterator<Item = Frame> + '_>> {
        let unwritten = &self.unwritten.frames;
        let oldest = unwritten.front().map(|frame| frame.header.index.0);
        if let Some(skip) = oldest.and_then(|oldest| first.0.checked_sub(oldest)) {
            return Some(Box::new(unwritten.iter().skip(skip as usize).cloned()));
        }
        let frames = match self.fetched.headers().any(|frame| frame.index == first) {
            true => self.fetched.clone(),
            false if first <= self.throttled_through => return None,
            false => self.log.cached(Seek::Index(first))?,
        };
        let frames = frames.skip_while(move |frame| frame.header.index < first);
        Some(Box::new(frames.map(Frame::from)))
    }
}

impl raft::Storage for RaftStore {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        // The crate is looking for changes of membership that are committed and not yet in
        // force. There are none, since the group applies each as soon as it is committed.
        if !context.can_async() {
            return Ok(Vec::new());
        }
        let Some(frames) = self.in_memory(LogIndex(low)) else {
            let lowest = |wanted: Option<LogIndex>| wanted.into_iter().chain([LogIndex(low)]).min();
            self.wanted.update(lowest);
            return Err(StorageError::LogTemporarilyUnavailable.into());
        };
        let (max_size, mut size) = (max_size.into().unwrap_or(u64::MAX), 0);
        let fits = |frame: &Frame| {
            let is_first = size == 0;
            size += frame.header.size_bytes() as u64;
            frame.header.index.0 < high && (is_first || size <= max_size)
        };
        Ok(frames
            .take_while(fits)
            .map(|frame| entry_of(&frame))
            .collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        Ok(self.log.term_at(LogIndex(index)).map_or(0, raft_term))
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.log.swept_through().next().0)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.log.accepted().index.0)
    }

    /// A follower pulls its catch-up by itself, so the crate never gets a snapshot to send.
    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        let mut behind = self.behind.borrow_mut();
        if !behind.contains(&to) {
            behind.push(to);
        }
        Err(StorageError::SnapshotTemporarilyUnavailable.into())
    }
}
