//! The records of a cluster at format level 1. This is a stored format, and must not change.
//!
//! Keys and values are postcard, so the first byte of each is its variant.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Stored;
use crate::coordinator::groups::classic::Roster;
use crate::coordinator::groups::member::{Member, Profile, Protocol};
use crate::coordinator::groups::offsets::Commit;
use crate::coordinator::{Unreadable, Write, decode, encode};
use crate::model::{Offset, PartitionKey};

#[derive(Serialize, Deserialize)]
enum Key<'a> {
    Group(&'a str),
    Offset(&'a str, PartitionKey),
}

#[derive(Serialize, Deserialize)]
enum OffsetValue<'a> {
    V0 {
        offset: i64,
        leader_epoch: i32,
        metadata: &'a str,
        committed_ms: i64,
        expires_ms: Option<i64>,
        topic_seen_in: i64,
    },
}

#[derive(Serialize, Deserialize)]
enum GroupValue<'a> {
    V0 {
        protocol_type: &'a str,
        generation: i32,
        protocol: &'a str,
        leader: &'a str,
        emptied_ms: Option<i64>,
        members: Vec<StoredMember<'a>>,
    },
}

#[derive(Serialize, Deserialize)]
struct StoredMember<'a> {
    id: &'a str,
    instance: Option<&'a str>,
    client_id: &'a str,
    client_host: &'a str,
    session_timeout_ms: u32,
    rebalance_timeout_ms: u32,
    protocols: Vec<(&'a str, &'a [u8])>,
    assignment: &'a [u8],
}

/// Whether the record is of this format. A key of Kafka's can pass for that of a group whose name
/// starts with a zero byte, but then its value starts with two, and a roster's never does.
pub fn has((key, value): (&[u8], Option<&[u8]>)) -> bool {
    match postcard::take_from_bytes(key) {
        Ok((Key::Offset(..), [])) => true,
        Ok((Key::Group(_), [])) => value.is_none_or(|value| !value.starts_with(&[0, 0])),
        _ => false,
    }
}

/// As [`super::read`].
pub fn read<'a>(
    (key, value): (&'a [u8], Option<&[u8]>),
    loading: Option<Duration>,
) -> Result<(&'a str, Stored<'a>), Unreadable> {
    Ok(match (decode(key)?, loading) {
        (Key::Group(id), None) => (id, Stored::Skipped),
        (Key::Group(id), Some(now)) => {
            let stored = value.map(decode::<GroupValue>).transpose()?;
            (id, Stored::Roster(stored.map(|it| it.into_roster(now))))
        }
        (Key::Offset(id, partition), _) => {
            let stored = value.map(decode::<OffsetValue>).transpose()?;
            (
                id,
                Stored::Offset(partition, stored.map(OffsetValue::into_commit)),
            )
        }
    })
}

pub fn offset(id: &str, partition: PartitionKey, commit: Option<&Commit>) -> Write {
    let value = commit.map(|commit| encode(&OffsetValue::of(commit)));
    (encode(&Key::Offset(id, partition)), value)
}

pub fn roster(id: &str, roster: Option<&Roster>) -> Write {
    let value = roster.map(|roster| encode(&GroupValue::of(roster)));
    (encode(&Key::Group(id)), value)
}

impl<'a> OffsetValue<'a> {
    fn of(commit: &'a Commit) -> Self {
        Self::V0 {
            offset: commit.offset.0,
            leader_epoch: commit.leader_epoch,
            metadata: &commit.metadata,
            committed_ms: commit.committed_ms,
            expires_ms: commit.expires_ms,
            topic_seen_in: commit.topic_seen_in,
        }
    }

    fn into_commit(self) -> Commit {
        let Self::V0 {
            offset,
            leader_epoch,
            metadata,
            committed_ms,
            expires_ms,
            topic_seen_in,
        } = self;
        Commit {
            topic: None,
            offset: Offset(offset),
            leader_epoch,
            metadata: metadata.to_owned(),
            committed_ms,
            expires_ms,
            topic_seen_in,
        }
    }
}

impl<'a> GroupValue<'a> {
    fn of(roster: &'a Roster) -> Self {
        let members = roster.members.iter();
        Self::V0 {
            protocol_type: &roster.protocol_type,
            generation: roster.generation,
            protocol: &roster.protocol,
            leader: &roster.leader,
            emptied_ms: roster.emptied_ms,
            members: members.map(|(id, m)| StoredMember::of(id, m)).collect(),
        }
    }

    /// Every member gets a whole session from `now` to find the coordinator again.
    fn into_roster(self, now: Duration) -> Roster {
        let Self::V0 {
            protocol_type,
            generation,
            protocol,
            leader,
            emptied_ms,
            members,
        } = self;
        let restore = |stored: StoredMember| (stored.id.to_owned(), stored.into_member(now));
        Roster {
            protocol_type: protocol_type.to_owned(),
            generation,
            protocol: protocol.to_owned(),
            leader: leader.to_owned(),
            emptied_ms,
            members: members.into_iter().map(restore).collect(),
        }
    }
}

impl<'a> StoredMember<'a> {
    fn of(id: &'a str, member: &'a Member) -> Self {
        let profile = &member.profile;
        let ms = |timeout: Duration| u32::try_from(timeout.as_millis()).unwrap_or(u32::MAX);
        let protocols = profile.protocols.iter();
        Self {
            id,
            instance: member.instance.as_deref(),
            client_id: &profile.client_id,
            client_host: &profile.client_host,
            session_timeout_ms: ms(profile.session_timeout),
            rebalance_timeout_ms: ms(profile.rebalance_timeout),
            protocols: protocols.map(|p| (&*p.name, &*p.metadata)).collect(),
            assignment: &member.assignment,
        }
    }

    fn into_member(self, now: Duration) -> Member {
        let protocol = |(name, metadata): (&str, &[u8])| Protocol {
            name: name.to_owned(),
            metadata: Bytes::copy_from_slice(metadata),
        };
        let profile = Profile {
            client_id: self.client_id.to_owned(),
            client_host: self.client_host.to_owned(),
            session_timeout: Duration::from_millis(self.session_timeout_ms.into()),
            rebalance_timeout: Duration::from_millis(self.rebalance_timeout_ms.into()),
            protocols: self.protocols.into_iter().map(protocol).collect(),
        };
        let mut member = Member::new(self.instance.map(str::to_owned), profile, now);
        member.assignment = Bytes::copy_from_slice(self.assignment);
        member
    }
}
