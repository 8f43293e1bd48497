//! Logs of frames with opaque payloads: segments, the cache, checkpoints and recovery.
//!
//! All I/O goes through [`Disk`], so a simulation can stand in for the real one.
//! `docs/format.md` describes the files.

#[cfg(test)]
mod bench;
pub mod blob;
mod cache;
mod checkpoint;
mod courtesy;
mod direct;
mod disk;
mod error;
mod frame;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod lent;
mod log;
mod memory;
mod mend;
mod read;
mod read_only;
mod recovery;
mod replace;
mod rewrite;
mod scan;
mod segment;
mod store;
mod survey;
mod witness;
mod writer;

pub use courtesy::Courtesy;
pub use direct::DirectDisk;
#[cfg(any(test, feature = "internals"))]
pub use disk::Io;
pub use disk::{Access, Aligned, BLOCK, Disk, File};
pub use error::{Context, StorageError};
pub use frame::{Frame, FrameHeader, Frames, StoredFrame};
pub use log::{Log, TermStart, Tip};
pub use memory::{lendable_bytes, room_for_logs};
pub use mend::Mending;
pub use read::Seek;
pub use read_only::ReadOnly;
pub use rewrite::Rewrite;
pub use segment::{Segment, Summary};
pub use store::Store;
pub use survey::Survey;
pub use witness::witnesses_beside;
