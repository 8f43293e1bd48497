//! The requests about one key, and about what ends records. Any node takes them.
//!
//! `timeout_ms` is how long the broker waits for a leader, or for an open transaction.

use serde::{Deserialize, Serialize};

use crate::model::Offset;
use crate::record::{JsonRecord, OwnedRecord};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GetKeyRequest {
    pub topic: String,
    pub key: Vec<u8>,
    pub partition: Option<i32>,
    pub from: Option<i64>,
    pub last: Option<u64>,
    pub limit: Option<u32>,
    /// It takes the place of `partition`, `from` and `last`.
    pub cursor: Option<String>,
    pub timeout_ms: u64,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyPage {
    /// Each with its partition.
    pub records: Vec<(i32, OwnedRecord)>,
    pub next: Option<String>,
    /// The partitions that have the key, each with its newest record.
    pub holders: Vec<(i32, Offset)>,
}

#[derive(Serialize)]
pub struct JsonPage<'a> {
    records: Vec<JsonRecord<'a>>,
    next: Option<&'a str>,
}

impl KeyPage {
    pub fn as_json(&self) -> JsonPage<'_> {
        let records = self.records.iter();
        JsonPage {
            records: records
                .map(|(index, record)| record.as_json(*index))
                .collect(),
            next: self.next.as_deref(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ForgetKeyRequest {
    pub topic: String,
    pub key: Vec<u8>,
    pub partition: Option<i32>,
    pub erase: bool,
    pub tombstone: bool,
    pub timeout_ms: u64,
}

/// It is JSON for users too, so its fields keep their names.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    pub topic: String,
    pub ended_records: u64,
    pub partitions: Vec<PartitionReceipt>,
    pub erased_on: Vec<i32>,
    /// As in RFC 3339.
    pub at: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionReceipt {
    pub partition: i32,
    pub ended_records: u64,
    pub below_offset: i64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DryRunRequest {
    pub topic: String,
    /// A config without a value goes back to its default.
    pub changes: Vec<(String, Option<String>)>,
    pub timeout_ms: u64,
}

/// It is JSON for users too.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DryRunReport {
    pub live_records: u64,
    pub would_end: u64,
    pub unmatched_types: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ExplainRequest {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    pub timeout_ms: u64,
}
