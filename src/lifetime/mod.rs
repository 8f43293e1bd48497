//! Which records are alive: markers, rules and the ended set.
//!
//! There is no I/O and no clock here. [`Lifetimes`] is a pure function of the records and
//! commands that it is given, so recovery and every replica reach the same state.

mod digest;
mod digest_map;
mod fold;
mod key_table;
mod liveness;
mod long_list;
mod markers;
mod offset_set;
mod settle;
mod slots;
mod stored;

pub use digest::{Digest, DigestSeed};
pub use digest_map::{DigestMap, prefetch};
pub use fold::{Cleaning, Keyed, Lifetimes, Rules};
pub use key_table::{KeyEntry, KeyTable, Need};
pub use liveness::{Cause, EndedCounts, Liveness, Verdict};
pub use long_list::LongList;
pub use markers::{HeaderError, Marker, MarkerScope, is_marker_header, markers_of};
pub use offset_set::OffsetSet;
pub use settle::Settling;
pub use slots::Slot;
