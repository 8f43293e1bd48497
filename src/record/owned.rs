//! A record that is apart from its batch.

use serde::{Deserialize, Serialize};

use super::{JsonBytes, JsonRecord, Record};
use crate::model::Offset;

type Header = (Vec<u8>, Option<Vec<u8>>);

/// It is sent between nodes and to whittle's own commands, so its fields are a format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnedRecord {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<Header>,
}

impl From<Record<'_>> for OwnedRecord {
    fn from(record: Record) -> Self {
        let headers = record.headers();
        Self {
            offset: record.offset,
            timestamp: record.timestamp,
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
            headers: Vec::from_iter(
                headers.map(|(name, value)| (name.into(), value.map(Vec::from))),
            ),
        }
    }
}

impl OwnedRecord {
    /// In memory.
    pub fn size_bytes(&self) -> usize {
        let len = |bytes: &Option<Vec<u8>>| bytes.as_ref().map_or(0, Vec::len);
        let headers = self.headers.iter();
        let headers = headers.map(|(name, value)| size_of::<Header>() + name.len() + len(value));
        size_of::<Self>() + len(&self.key) + len(&self.value) + headers.sum::<usize>()
    }

    pub fn as_json<'a>(&'a self, partition: i32) -> JsonRecord<'a> {
        let bytes = |bytes: &'a Vec<u8>| JsonBytes(bytes.into());
        let headers = self.headers.iter();
        JsonRecord {
            topic: None,
            partition: Some(partition),
            offset: Some(self.offset.0),
            timestamp: Some(self.timestamp),
            key: self.key.as_ref().map(bytes),
            value: self.value.as_ref().map(bytes),
            headers: headers
                .map(|(name, value)| (bytes(name), value.as_ref().map(bytes)))
                .collect(),
        }
    }
}
