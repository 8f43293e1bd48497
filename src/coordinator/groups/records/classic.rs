//! Kafka's `OffsetCommit` and `GroupMetadata` records, in the versions that Kafka 4.3 writes.

use std::time::Duration;

use bytes::Bytes;

use super::{OWN_TAG, Stored, key, open};
use crate::coordinator::Write;
use crate::coordinator::groups::classic::Roster;
use crate::coordinator::groups::member::{Member, Profile, Protocol};
use crate::coordinator::groups::offsets::Commit;
use crate::coordinator::groups::wire::{Reader, Writer};
use crate::model::{Offset, PartitionKey};

pub(super) const OFFSET: i16 = 1;
pub(super) const ROSTER: i16 = 2;
const OFFSET_VERSION: i16 = 4;
const ROSTER_VERSION: i16 = 3;
const TOPIC_ID_TAG: usize = 0;
const TOPIC_SEEN_IN_TAG: usize = OWN_TAG;
const EXPIRES_TAG: usize = OWN_TAG + 1;

pub fn offset(id: &str, topic: &str, partition: PartitionKey, commit: &Commit) -> Write {
    let value = Writer::new(OFFSET_VERSION, true)
        .i64(commit.offset.0)
        .i32(commit.leader_epoch)
        .string(&commit.metadata)
        .i64(commit.committed_ms)
        .tags([
            Writer::tag(TOPIC_ID_TAG, |it| it.topic_id(partition.topic)),
            Writer::tag(TOPIC_SEEN_IN_TAG, |it| it.i64(commit.topic_seen_in)),
            (commit.expires_ms).and_then(|ms| Writer::tag(EXPIRES_TAG, |it| it.i64(ms))),
        ])
        .finish();
    (offset_tombstone(id, topic, partition.index).0, Some(value))
}

pub fn offset_tombstone(id: &str, topic: &str, index: i32) -> Write {
    (key(OFFSET, id).string(topic).i32(index).finish(), None)
}

pub(super) fn read_offset<'a>(mut key: Reader<'a>, value: Option<&[u8]>) -> Option<Stored<'a>> {
    let (topic, index) = (key.string()?, key.i32()?);
    let Some(value) = value else {
        return Some(Stored::OffsetDeleted { topic, index });
    };
    let mut value = open(value, OFFSET_VERSION, true)?;
    let (offset, leader_epoch) = (Offset(value.i64()?), value.i32()?);
    let (metadata, committed_ms) = (value.string()?.to_owned(), value.i64()?);
    let tag = value.tags()?;
    let commit = Commit {
        topic: Some(topic.into()),
        offset,
        leader_epoch,
        metadata,
        committed_ms,
        expires_ms: tag(EXPIRES_TAG).and_then(|mut it| it.i64()),
        topic_seen_in: tag(TOPIC_SEEN_IN_TAG)?.i64()?,
    };
    let topic = tag(TOPIC_ID_TAG)?.topic_id()?;
    Some(Stored::Offset(PartitionKey { topic, index }, Some(commit)))
}

/// Of each member's protocols it has only the group's.
pub fn roster(id: &str, roster: Option<&Roster>) -> Write {
    let value = roster.map(|roster| {
        Writer::new(ROSTER_VERSION, false)
            .string(&roster.protocol_type)
            .i32(roster.generation)
            .nullable(Some(&*roster.protocol).filter(|it| !it.is_empty()))
            .nullable(Some(&*roster.leader).filter(|it| !it.is_empty()))
            .i64(roster.emptied_ms.unwrap_or(-1))
            .array(&roster.members, |out, (id, member)| {
                let profile = &member.profile;
                let metadata = profile.metadata(&roster.protocol);
                out.string(id)
                    .nullable(member.instance.as_deref())
                    .string(&profile.client_id)
                    .string(&profile.client_host)
                    .millis(profile.rebalance_timeout)
                    .millis(profile.session_timeout)
                    .bytes(metadata.map_or(&[], |it| it))
                    .bytes(&member.assignment)
            })
            .finish()
    });
    (key(ROSTER, id).finish(), value)
}

/// Every member gets a whole session from `now` to find the coordinator again.
pub(super) fn read_roster(value: &[u8], now: Duration) -> Option<Roster> {
    let mut value = open(value, ROSTER_VERSION, false)?;
    let (protocol_type, generation) = (value.string()?.to_owned(), value.i32()?);
    let protocol = value.nullable()?.unwrap_or_default();
    let member = |value: &mut Reader| {
        let (id, instance) = (value.string()?, value.nullable()?);
        let profile = Profile {
            client_id: value.string()?.to_owned(),
            client_host: value.string()?.to_owned(),
            rebalance_timeout: value.millis()?,
            session_timeout: value.millis()?,
            protocols: vec![Protocol {
                name: protocol.to_owned(),
                metadata: Bytes::copy_from_slice(value.bytes()?),
            }],
        };
        let mut member = Member::new(instance.map(str::to_owned), profile, now);
        member.assignment = Bytes::copy_from_slice(value.bytes()?);
        Some((id.to_owned(), member))
    };
    Some(Roster {
        protocol_type,
        generation,
        protocol: protocol.to_owned(),
        leader: value.nullable()?.unwrap_or_default().to_owned(),
        emptied_ms: Some(value.i64()?).filter(|ms| *ms != -1),
        members: value.array(member)?,
    })
}
