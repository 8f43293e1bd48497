//! Logs of frames with opaque payloads: segments, the journal, the cache, checkpoints and recovery.
//!
//! All I/O goes through [`Disk`], so a simulation can stand in for the real one.
//! `docs/format.md` describes the files.

mod background_throttle;
pub mod blob;
mod cache;
pub mod checkpoint;
mod direct;
mod disk;
mod error;
mod foreign_buffer;
mod frame;
mod freeing;
mod journal;
mod large;
mod log;
mod memory;
mod read;
mod read_only;
mod recovery;
mod repair;
mod replace;
mod rewrite;
mod scan;
pub mod segment;
mod spare;
mod store;
mod survey;
mod witness;
mod writer;

pub use background_throttle::BackgroundThrottle;
pub use direct::DirectDisk;
#[cfg(any(test, feature = "internals"))]
pub use disk::Io;
pub use disk::{Access, Aligned, BLOCK, Disk, File};
pub use error::{Context, StorageError};
pub use frame::{Frame, FrameHeader, Frames, StoredFrame};
pub use journal::{JournalConfig, WithJournals, replay_journals};
pub use large::LargeCharge;
pub use log::{Log, TermStart, Tip};
pub use memory::{lendable_bytes, room_for_logs};
pub use read::Seek;
pub use read_only::ReadOnly;
pub use repair::Repair;
pub use rewrite::Rewrite;
pub use segment::{Segment, Summary};
pub use spare::OldBytes;
pub use store::Store;
pub use survey::Survey;
pub use witness::witnesses_beside;
