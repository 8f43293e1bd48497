//! The requests behind `whittle mirror` and `whittle backup`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Outcome;
use crate::model::{Offset, PartitionKey, at_most};
use crate::partition::{BackupCursor, BackupPart};

pub const MAX_PLACEMENTS: usize = 512;

/// Asks a leader to store records at the offsets that they have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlaceRequest {
    #[serde(deserialize_with = "at_most::<MAX_PLACEMENTS, _, _>")]
    pub placements: Vec<Placement>,
}

/// With no batches and an `end` of 0, it only asks how far the copy has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub topic: String,
    pub partition: i32,
    /// Names the topic that is copied.
    pub source: Uuid,
    /// The offsets from here to `end` that no batch holds become a gap. What the log has already is passed over.
    pub from: Offset,
    pub end: Offset,
    pub batches: Bytes,
    pub log_start: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placed {
    pub log_end: Offset,
    pub dropped_headers: u64,
}

/// In the order of the request.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PlaceResponse(pub Vec<Outcome<Placed>>);

/// Asks any node for all that is not in a partition.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupMetadataRequest;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupMetadata {
    pub cluster_id: String,
    /// Keys and values, as the metadata log has them.
    pub records: Vec<(String, String)>,
}

/// Asks a leader for the next part of a partition.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct BackupPullRequest {
    pub partition: PartitionKey,
    pub cursor: BackupCursor,
    /// Whether it follows producers, and so must not give way to them.
    pub is_at_tail: bool,
}

pub type BackupPullResponse = Outcome<BackupPart>;
