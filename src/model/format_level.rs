//! What every node of a cluster can read, and so what may be sent to a peer or put in a replicated log.

use std::fmt;

use serde::{Deserialize, Serialize};

/// It is kept in the metadata log, and only rises: once every node has taken a higher one as its format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FormatLevel(pub u32);

impl FormatLevel {
    /// Of a cluster whose metadata names no level.
    pub const FIRST: Self = Self(1);
    /// Whatever ends a key's records ends its aborted ones too.
    pub const SECOND: Self = Self(2);
    /// The highest that this build knows.
    pub const LATEST: Self = Self::SECOND;
}

impl Default for FormatLevel {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
