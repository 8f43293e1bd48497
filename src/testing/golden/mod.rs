//! Pins the bytes of what is stored or sent, so that a changed type fails a test.

mod partition;

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use crate::model::{PartitionKey, TopicId};

pub const UUID: Uuid = Uuid::from_u128(7);
pub const KEY: PartitionKey = PartitionKey {
    topic: TopicId(UUID),
    index: 3,
};

/// Reads hexadecimal, in which spaces set the fields apart. `UUID` and `KEY` stand for the
/// postcard of [`UUID`] and [`KEY`].
pub fn bytes_of(hex: &str) -> Vec<u8> {
    let hex = hex.replace("KEY", "UUID 06");
    let hex = hex.replace("UUID", "10 00000000000000000000000000000007");
    let hex = hex.replace(' ', "");
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

/// The value's postcard is these bytes, and they read back as the value.
#[track_caller]
pub fn assert_golden<T: Serialize + DeserializeOwned + Debug>(value: &T, hex: &str) {
    let bytes = bytes_of(hex);
    assert_eq!(postcard::to_stdvec(value).unwrap(), bytes, "{value:?}");
    let read: T = postcard::from_bytes(&bytes).unwrap();
    assert_eq!(format!("{read:?}"), format!("{value:?}"));
}
