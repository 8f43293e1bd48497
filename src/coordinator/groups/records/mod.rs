//! The records of `__consumer_offsets`. This is a stored format.
//!
//! From format level 2 they are Kafka's, since lag monitors parse them: a key starts with its type,
//! and a value with its version. What whittle needs besides is in tags and types that Kafka does
//! not use, which its readers pass over. A log may begin with records of the [first
//! format](first_format), and none of those follows one of Kafka's.

mod classic;
pub mod first_format;
mod modern;
mod share;

use std::time::Duration;

pub use self::classic::{offset, offset_tombstone, roster};
pub use self::modern::part;
pub use self::share::{Progress, ShareState, Unfinished, share_state};
use super::classic::Roster;
use super::modern::{Kind, Restored};
use super::offsets::Commit;
use super::wire::{Reader, Writer};
use crate::coordinator::{Unreadable, Write};
use crate::model::PartitionKey;

/// The first of whittle's own tags.
const OWN_TAG: usize = 10_000;
/// Deletes an offset by its topic's id, which is all that a record of the first format has.
const OFFSET_BY_ID: i16 = 0x7701;
const SHARE_STATE: i16 = 0x7702;

/// What a record says of its group. `None` stands for a tombstone.
pub enum Stored<'a> {
    Offset(PartitionKey, Option<Commit>),
    OffsetDeleted {
        topic: &'a str,
        index: i32,
    },
    Roster(Option<Roster>),
    Modern(Kind, Restored),
    Share(PartitionKey, Option<ShareState>),
    /// Anything but an offset, after the load.
    Skipped,
}

/// Gives a record's group and its meaning. `loading` is the time during the load.
pub fn read<'a>(
    (key, value): (&'a [u8], Option<&[u8]>),
    loading: Option<Duration>,
) -> Result<(&'a str, Stored<'a>), Unreadable> {
    let read = || {
        let (kind, mut key) = Reader::new(key, false)?;
        let id = key.string()?;
        let stored = match (kind, loading) {
            (classic::OFFSET, _) => classic::read_offset(key, value)?,
            (OFFSET_BY_ID, _) => Stored::Offset(read_partition(key)?, None),
            (_, None) => Stored::Skipped,
            (classic::ROSTER, Some(now)) => {
                Stored::Roster(if_any(value, |it| classic::read_roster(it, now))?)
            }
            (SHARE_STATE, _) => Stored::Share(read_partition(key)?, if_any(value, share::read)?),
            _ => modern::read(kind, key, value)?,
        };
        Some((id, stored))
    };
    read().ok_or(postcard::Error::DeserializeBadEncoding.into())
}

pub fn offset_tombstone_by_id(id: &str, partition: PartitionKey) -> Write {
    (partition_key(OFFSET_BY_ID, id, partition), None)
}

fn key(kind: i16, id: &str) -> Writer {
    let mut key = Writer::new(kind, false);
    key.string(id);
    key
}

fn partition_key(kind: i16, id: &str, partition: PartitionKey) -> bytes::Bytes {
    let PartitionKey { topic, index } = partition;
    key(kind, id).topic_id(topic).i32(index).finish()
}

fn read_partition(mut key: Reader) -> Option<PartitionKey> {
    let (topic, index) = (key.topic_id()?, key.i32()?);
    Some(PartitionKey { topic, index })
}

/// `None` if there is a value and it can't be read.
fn if_any<V, T>(value: Option<V>, read: impl FnOnce(V) -> Option<T>) -> Option<Option<T>> {
    value.map_or(Some(None), |value| read(value).map(Some))
}

fn open(value: &[u8], version: i16, is_flexible: bool) -> Option<Reader<'_>> {
    let (found, reader) = Reader::new(value, is_flexible)?;
    (found == version).then_some(reader)
}
