//! Which records are alive: markers, rules and the ended set.
//!
//! There is no I/O and no clock here. [`Lifetimes`] is a pure function of the records and
//! commands that it is given, so recovery and every replica reach the same state.

mod condition;
mod digest;
mod digest_map;
mod fold;
mod forecast;
mod headers;
mod key_table;
mod liveness;
mod long_list;
mod lookup;
mod markers;
mod offset_set;
mod settle;
mod slots;
mod stored;
mod ttl;

pub use condition::{Condition, Conflict, ConflictCause, Subject};
pub use digest::{Digest, DigestSeed};
pub use digest_map::{DigestMap, prefetch};
pub use fold::{Cleaning, Erasure, Keyed, Lifetimes, Rules, type_of};
pub use forecast::{Among, Arrival, Fate, Forecast, MAX_FORECAST_RECORDS, Newest};
pub use headers::{EXPECT_KEY_LAST, HeaderError, HeaderScope, Instructions, is_marker_header};
pub use key_table::{KeyEntry, KeyTable, Need};
pub use liveness::{Cause, EndedCounts, Liveness, Verdict};
pub use long_list::LongList;
pub use markers::{Marker, markers_of};
pub use offset_set::OffsetSet;
pub use settle::{Horizon, Settling};
pub use slots::Slot;
pub use ttl::{Deadlines, Expiry, RecordTtl, Tick, TtlCursor};
