//! What the group and the transaction coordinators have in common.
//!
//! Each partition of an internal topic has one coordinator, on that partition's shard. Its state is
//! read from the partition, and holds for one leader epoch.

mod error;
pub mod groups;
mod host;
mod leader_term;
mod quota;
pub mod transactions;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use error::CoordinatorError;
pub use host::{Coordinator, Host};
pub use leader_term::LeaderTerm;
pub use quota::Quota;

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// For deadlines that end with the process.
    pub uptime: Duration,
    /// For times that are stored.
    pub wall_ms: i64,
}

/// A key, and its value or a tombstone.
pub type Write = (Bytes, Option<Bytes>);

/// A record that is whole, and yet is none that this version writes.
#[derive(Debug, thiserror::Error)]
#[error("it was probably written by a newer version of whittle ({0})")]
pub struct Unreadable(#[from] postcard::Error);

pub fn encode(stored: &impl Serialize) -> Bytes {
    let encoded = postcard::to_stdvec(stored);
    encoded.expect("plain data has an encoding").into()
}

pub fn decode<'a, T: Deserialize<'a>>(stored: &'a [u8]) -> Result<T, Unreadable> {
    Ok(postcard::from_bytes(stored)?)
}
