//! Walks a segment's file without its index, for recovery, for rebuilding and for inspection.

use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;

use super::{BLOCK, Context, File, FrameHeader, Frames, StorageError, Store};
use crate::model::LogIndex;

const READ_BYTES: usize = 1 << 20;
/// Most scans are of an empty or short tail, so they start small.
const FIRST_READ_BYTES: usize = 32 << 10;

pub struct Scanner<'a> {
    store: &'a Store,
    file: Rc<dyn File>,
    path: &'a Path,
    salt: u32,
    /// What has not been given out yet.
    pub rest: Range<u64>,
    read_bytes: usize,
    /// Reads grow to this size, or to that of a frame.
    pub max_read_bytes: usize,
    /// The size of the allocation behind the frames last given.
    pub last_read_bytes: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(
        store: &'a Store,
        file: Rc<dyn File>,
        path: &'a Path,
        salt: u32,
        rest: Range<u64>,
    ) -> Self {
        Self {
            store,
            file,
            path,
            salt,
            rest,
            read_bytes: FIRST_READ_BYTES,
            max_read_bytes: READ_BYTES,
            last_read_bytes: 0,
        }
    }

    /// The next sound frames, or `None` where there is no sound frame.
    pub async fn next(&mut self) -> Result<Option<Frames>, StorageError> {
        let mut bytes = self.read(self.read_bytes).await?;
        let Some(first) = FrameHeader::decode(&bytes, self.salt) else {
            return Ok(None);
        };
        if first.size_bytes() > bytes.len() {
            drop(bytes);
            bytes = self.read(first.size_bytes()).await?;
        }
        self.read_bytes = (bytes.len() * 4).min(self.max_read_bytes);
        // The next frame is likely to be of the same size, but no large read is made on a guess.
        if !self.store.is_large(first.size_bytes() + BLOCK) {
            self.read_bytes = self.read_bytes.max(first.size_bytes() + BLOCK);
        }
        self.last_read_bytes = bytes.len();
        let frames = Frames::take_checked(&mut bytes, self.salt);
        self.rest.start += frames.size_bytes() as u64;
        Ok((!frames.is_empty()).then_some(frames))
    }

    /// The indexes that frames in the rest can have, if none has been swept and the last before them has this one.
    pub fn indexes_after(&self, last: LogIndex) -> RangeInclusive<u64> {
        let frames = self.rest.end.saturating_sub(self.rest.start) / FrameHeader::SIZE as u64;
        last.0 + 1..=last.0.saturating_add(frames + 1)
    }

    /// Moves on by at least a byte to the next sound header with one of these indexes, and gives it.
    /// Among the old bytes of a reused file, a CRC alone would now and then match by chance.
    pub async fn skip_to_next_header(
        &mut self,
        indexes: &RangeInclusive<u64>,
    ) -> Result<Option<FrameHeader>, StorageError> {
        self.rest.start += 1;
        loop {
            let bytes = self.read(self.read_bytes).await?;
            let places = (bytes.len() + 1).saturating_sub(FrameHeader::SIZE);
            if places == 0 {
                return Ok(None);
            }
            if let Some((at, header)) = find_header(&bytes, self.salt, indexes) {
                self.rest.start += at as u64;
                self.read_bytes = FIRST_READ_BYTES;
                return Ok(Some(header));
            }
            self.rest.start += places as u64;
            self.read_bytes = self.max_read_bytes;
        }
    }

    async fn read(&self, at_most: usize) -> Result<Bytes, StorageError> {
        let left = self.rest.end.saturating_sub(self.rest.start);
        let length = left.min(at_most as u64) as usize;
        let read = self.store.read(&*self.file, self.rest.start, length);
        read.await.on("read", self.path)
    }
}

fn find_header(
    bytes: &[u8],
    salt: u32,
    indexes: &RangeInclusive<u64>,
) -> Option<(usize, FrameHeader)> {
    // Nearly all of what follows a log's end is preallocated space, which is quick to rule out.
    let is_zero = |part: &[u8]| part.iter().fold(0, |all, byte| all | byte) == 0;
    let blocks = bytes.chunks(BLOCK);
    let used = blocks.len() - blocks.rev().take_while(|block| is_zero(block)).count();
    let end = bytes.len().min(used * BLOCK);
    let may_start =
        |&at: &usize| FrameHeader::peek_index(&bytes[at..]).is_some_and(|it| indexes.contains(&it));
    (0..end)
        .filter(may_start)
        .find_map(|at| Some((at, FrameHeader::decode(&bytes[at..], salt)?)))
}
