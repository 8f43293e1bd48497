//! The little that storage asks of a file system.
//!
//! A write is durable when it completes, and one that is cut short by a power loss leaves each
//! sector either old or new. A change to a directory is durable after [`Disk::sync_dir`].

use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use glommio::io::DmaBuffer;

/// Writes start and end on multiples of this.
pub const BLOCK: usize = 4096;

pub type Io<'a, T> = LocalBoxFuture<'a, io::Result<T>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// Makes the file, or empties one that is there.
    Create,
}

pub trait Disk {
    fn open<'a>(&'a self, path: &'a Path, access: Access) -> Io<'a, Rc<dyn File>>;

    /// The names in a directory, in any order.
    fn list<'a>(&'a self, dir: &'a Path) -> Io<'a, Vec<String>>;

    /// Succeeds if the directory is there already.
    fn create_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()>;

    fn sync_dir<'a>(&'a self, dir: &'a Path) -> Io<'a, ()>;

    fn rename<'a>(&'a self, from: &'a Path, to: &'a Path) -> Io<'a, ()>;

    /// Removes a file, or a directory with all that is in it. Succeeds if there is none.
    fn remove<'a>(&'a self, path: &'a Path) -> Io<'a, ()>;

    /// The space left on the file system that holds `path`.
    fn free_bytes(&self, path: &Path) -> io::Result<u64>;
}

pub trait File {
    fn size(&self) -> Io<'_, u64>;

    /// Reads at any position. Gives fewer bytes only at the end of the file.
    fn read(&self, position: u64, length: usize) -> Io<'_, Bytes>;

    /// Writes durably, and gives the buffer back to be read from.
    fn write(&self, position: u64, buffer: Aligned) -> Io<'_, Bytes>;

    /// Grows the file to this size with space that reads as zeros.
    fn allocate(&self, size: u64) -> Io<'_, ()>;

    /// The new size is durable after [`Self::sync`].
    fn truncate(&self, size: u64) -> Io<'_, ()>;

    /// Makes durable whatever can be read from the file, whoever wrote it.
    fn sync(&self) -> Io<'_, ()>;

    /// Whether a hard link, as a repair or an operator's copy makes, shares its bytes.
    fn has_other_names(&self) -> bool {
        false
    }
}

/// Whole blocks of memory that direct I/O can write from, filled from the front.
pub struct Aligned {
    memory: DmaBuffer,
    filled: usize,
}

// SAFETY: `memory` always comes from `allocate_dma_buffer_global`, which makes it a plain heap
// allocation that this value alone owns. Only glommio's pooled buffers are tied to their thread.
unsafe impl Send for Aligned {}

impl Aligned {
    /// Has room for at least `capacity` bytes.
    pub fn new(capacity: usize) -> Self {
        Self {
            memory: glommio::allocate_dma_buffer_global(capacity.max(1).next_multiple_of(BLOCK)),
            filled: 0,
        }
    }

    pub fn of(bytes: &[u8]) -> Self {
        let mut buffer = Self::new(bytes.len());
        buffer.put(bytes);
        buffer
    }

    #[inline]
    pub fn put(&mut self, bytes: &[u8]) {
        let end = self.filled + bytes.len();
        self.memory.as_bytes_mut()[self.filled..end].copy_from_slice(bytes);
        self.filled = end;
    }

    /// All its blocks, to be written. New memory may hold records that have since been erased,
    /// so what was not filled is zeroed.
    pub fn padded(mut self) -> Self {
        self.memory.as_bytes_mut()[self.filled..].fill(0);
        self.filled = self.memory.len();
        self
    }

    /// Lends the padded memory to a write. It comes back as `Bytes`, uncopied if the write let go.
    pub(super) async fn lend<F: Future<Output = io::Result<()>>>(
        self,
        write: impl FnOnce(Rc<DmaBuffer>) -> F,
    ) -> io::Result<Bytes> {
        let Self { memory, filled } = self.padded();
        let memory = Rc::new(memory);
        write(memory.clone()).await?;
        Ok(match Rc::try_unwrap(memory) {
            Ok(memory) => Bytes::from_owner(Self { memory, filled }),
            Err(shared) => Bytes::copy_from_slice(shared.as_bytes()),
        })
    }
}

impl AsRef<[u8]> for Aligned {
    fn as_ref(&self) -> &[u8] {
        &self.memory.as_bytes()[..self.filled]
    }
}
