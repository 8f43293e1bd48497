//! The end of a segment that is durable only in the journal, until it is written back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;

use super::Append;
use crate::runtime::AsyncMutex;
use crate::storage::{Aligned, BLOCK, Context, File, Segment, StorageError, Store};

/// A longer one goes out with its log's next write.
const LONG_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Backlog {
    unwritten: RefCell<Option<Box<Unwritten>>>,
    /// Whoever writes to the segment's last blocks holds this.
    pub turn: AsyncMutex,
    pub(super) last_lap: Cell<u64>,
}

struct Unwritten {
    file: Rc<dyn File>,
    /// The start of a block. The first part is what the file has of that block.
    start: u64,
    parts: Vec<Bytes>,
    size_bytes: usize,
}

impl Backlog {
    pub(super) fn push(&self, append: Append) {
        let mut unwritten = self.unwritten.borrow_mut();
        let unwritten = unwritten.get_or_insert_with(|| {
            Box::new(Unwritten {
                file: append.file,
                start: append.position - append.tail.len() as u64,
                size_bytes: append.tail.len(),
                parts: vec![append.tail],
            })
        });
        assert_eq!(
            unwritten.start + unwritten.size_bytes as u64,
            append.position
        );
        unwritten.size_bytes += append.frames.len();
        unwritten.parts.push(append.frames);
    }

    pub(super) fn is_long(&self) -> bool {
        self.size_bytes() >= Some(LONG_BYTES)
    }

    /// From the start of its first block, if there is a backlog.
    pub fn size_bytes(&self) -> Option<usize> {
        self.unwritten.borrow().as_ref().map(|it| it.size_bytes)
    }

    /// Whether the file lacks any byte below `end`.
    pub fn starts_before(&self, end: u64) -> bool {
        let in_file = |it: &Unwritten| it.start + it.parts[0].len() as u64;
        (self.unwritten.borrow().as_deref()).is_some_and(|it| in_file(it) < end)
    }

    pub fn copy_to(&self, buffer: &mut Aligned) {
        let unwritten = self.unwritten.borrow();
        let parts = unwritten.iter().flat_map(|it| &it.parts);
        parts.for_each(|part| buffer.put(part));
    }

    /// For one who has the turn and has written it all, while nothing could be added.
    pub fn clear(&self) {
        self.unwritten.take();
    }

    /// Drops the first `count` parts, which were written as `bytes`.
    fn advance(&self, count: usize, bytes: &[u8]) {
        let mut unwritten = self.unwritten.borrow_mut();
        unwritten.take_if(|it| it.parts.len() == count);
        if let Some(rest) = &mut *unwritten {
            let (blocks, tail) = bytes.split_at(bytes.len() / BLOCK * BLOCK);
            rest.parts.splice(..count, [Bytes::copy_from_slice(tail)]);
            rest.start += blocks.len() as u64;
            rest.size_bytes -= blocks.len();
        }
    }
}

impl Segment {
    /// Puts all that the journal has taken so far into the file. Appends go on meanwhile.
    pub(in crate::storage) async fn write_back(&self, store: &Store) -> Result<(), StorageError> {
        let backlog = &self.backlog;
        let _turn = backlog.turn.lock().await;
        let so_far = |it: &Unwritten| (it.file.clone(), it.start, it.parts.len(), it.size_bytes);
        let Some((file, start, count, size)) = backlog.unwritten.borrow().as_deref().map(so_far)
        else {
            return Ok(());
        };
        let _vacancy = store.cache.vacate(size);
        let mut buffer = Aligned::new(size);
        backlog.copy_to(&mut buffer);
        let bytes = file.write(start, buffer).await.on("write", &self.path)?;
        store.stats.written_bytes.add(bytes.len() as u64);
        backlog.advance(count, &bytes[..size]);
        Ok(())
    }
}
