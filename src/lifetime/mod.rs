//! Which records are alive: markers, rules and the ended set.
//!
//! There is no I/O and no clock here. [`Lifetimes`] is a pure function of the records and
//! commands that it is given, so recovery and every replica reach the same state.

mod digest;
mod digest_map;
mod fold;
mod key_table;
mod liveness;
mod markers;
mod offset_set;

pub use digest::{Digest, DigestSeed};
pub use digest_map::{DigestMap, prefetch};
pub use fold::{Cleaning, Keyed, Lifetimes, Rules};
pub use key_table::{KeyEntry, KeyTable, Slot};
pub use liveness::{Cause, EndedCounts, Liveness, Verdict};
pub use markers::{Marker, MarkerScope, is_marker_header};
pub use offset_set::OffsetSet;
