//! Kafka's records of consumer groups and share groups, one for each [`Part`].

use std::sync::Arc;

use bytes::Bytes;

use super::{OWN_TAG, Stored, if_any, key, open};
use crate::coordinator::Write;
use crate::coordinator::groups::member::Protocol;
use crate::coordinator::groups::modern::{
    Assignor, Classic, Current, Epochs, Group, Kind, Matches, Part, Partitions, Profile,
    Reconciliation, Restored,
};
use crate::coordinator::groups::wire::{Reader, Writer};
use crate::model::PartitionKey;

const VERSION: i16 = 0;
const EMPTIED_TAG: usize = OWN_TAG;

/// The types of one kind's records.
struct Types {
    epoch: i16,
    profile: i16,
    target_epoch: i16,
    target: i16,
    current: i16,
}

const PATTERN: i16 = 16;

fn types(kind: Kind) -> Types {
    let [epoch, profile, target_epoch, target, current] = match kind {
        Kind::Consumer => [3, 5, 6, 7, 8],
        Kind::Share => [11, 10, 12, 13, 14],
    };
    Types {
        epoch,
        profile,
        target_epoch,
        target,
        current,
    }
}

/// The record of a part as `group` has it now: a tombstone if it lacks it, or if it is `None`.
pub fn part(id: &str, kind: Kind, part: &Part, group: Option<&Group>) -> Write {
    let (types, out) = (types(kind), &mut Writer::new(VERSION, true));
    let member = |id| group?.member(id);
    let (kind_of_key, name, value) = match part {
        Part::Epoch => (types.epoch, None, group.map(|it| epoch(out, it))),
        Part::Profile(id) => {
            let value = member(id).map(|it| profile(out, kind, &it.profile));
            (types.profile, Some(id), value)
        }
        Part::Pattern(pattern) => {
            let value = group.and_then(|it| it.matches(pattern)).map(|matches| {
                let timestamp = 0;
                let topics = out.array(&*matches.topics, |out, name| out.string(name));
                topics.i64(matches.version).i64(timestamp).tags([])
            });
            (PATTERN, Some(pattern), value)
        }
        Part::Target(id) => {
            let value = member(id).map(|it| target(out, &it.target));
            (types.target, Some(id), value)
        }
        Part::TargetEpoch => {
            let value = group.map(|it| out.i32(it.target_epoch()).tags([]));
            (types.target_epoch, None, value)
        }
        Part::Current(id) => {
            let value = member(id).map(|it| current(out, kind, &it.current));
            (types.current, Some(id), value)
        }
    };
    let mut key = key(kind_of_key, id);
    if let Some(name) = name {
        key.string(name);
    }
    (key.finish(), value.map(Writer::finish))
}

pub(super) fn read(
    kind_of_key: i16,
    mut key: Reader,
    value: Option<&[u8]>,
) -> Option<Stored<'static>> {
    let kind = match kind_of_key {
        10..=14 => Kind::Share,
        _ => Kind::Consumer,
    };
    let (types, value) = (types(kind), if_any(value, |it| open(it, VERSION, true))?);
    let mut name = || key.string().map(Arc::<str>::from);
    let restored = match (kind_of_key, value) {
        (it, None) if it == types.epoch => Restored::Deleted,
        (it, Some(value)) if it == types.epoch => read_epoch(kind, value)?,
        (it, None) if it == types.target_epoch => return Some(Stored::Skipped),
        (it, Some(mut value)) if it == types.target_epoch => Restored::TargetEpoch(value.i32()?),
        (PATTERN, value) => Restored::Pattern(name()?, if_any(value, read_matches)?),
        (it, None) if [types.profile, types.target, types.current].contains(&it) => {
            Restored::Left(name()?)
        }
        (it, Some(value)) if it == types.profile => {
            Restored::Profile(name()?, read_profile(kind, value)?)
        }
        (it, Some(mut value)) if it == types.target => {
            Restored::Target(name()?, read_epochs(&mut value)?.into_keys().collect())
        }
        (it, Some(value)) if it == types.current => {
            Restored::Current(name()?, read_current(kind, value)?)
        }
        _ => return None,
    };
    Some(Stored::Modern(kind, restored))
}

fn epoch<'a>(out: &'a mut Writer, group: &Group) -> &'a mut Writer {
    let (hash, emptied_ms) = (group.topics_hash(), group.emptied_ms());
    let emptied = emptied_ms.and_then(|ms| Writer::tag(EMPTIED_TAG, |it| it.i64(ms)));
    match (group.kind(), out.i32(group.epoch())) {
        (Kind::Consumer, out) => out.tags([Writer::tag(0, |it| it.i64(hash)), emptied]),
        (Kind::Share, out) => out.i64(hash).tags([emptied]),
    }
}

fn read_epoch(kind: Kind, mut value: Reader) -> Option<Restored> {
    let epoch = value.i32()?;
    let hash = (kind == Kind::Share).then(|| value.i64());
    let tag = value.tags()?;
    Some(Restored::Epoch {
        epoch,
        topics_hash: hash.unwrap_or_else(|| tag(0)?.i64())?,
        emptied_ms: tag(EMPTIED_TAG).and_then(|mut it| it.i64()),
    })
}

fn profile<'a>(out: &'a mut Writer, kind: Kind, profile: &Profile) -> &'a mut Writer {
    if kind == Kind::Consumer {
        out.nullable(profile.instance.as_deref());
    }
    out.nullable(profile.rack.as_deref())
        .string(&profile.client_id)
        .string(&profile.client_host)
        .array(&*profile.topics, |out, name| out.string(name));
    if kind == Kind::Share {
        return out.tags([]);
    }
    let classic = profile.classic.as_ref().and_then(|classic| {
        Writer::tag(0, |out| {
            // A tagged struct that may be null starts with a varint that says it is not.
            let out = out.i8(1).millis(classic.session_timeout);
            out.array(&classic.protocols, |out, it| {
                out.string(&it.name).bytes(&it.metadata).tags([])
            })
            .tags([])
        })
    });
    out.nullable(profile.pattern.as_deref())
        .millis(profile.rebalance_timeout)
        .nullable(profile.assignor.map(Assignor::name))
        .tags([classic])
}

fn read_profile(kind: Kind, mut value: Reader) -> Option<Profile> {
    let mut profile = Profile::default();
    if kind == Kind::Consumer {
        profile.instance = value.nullable()?.map(Arc::from);
    }
    profile.rack = value.nullable()?.map(str::to_owned);
    profile.client_id = value.string()?.to_owned();
    profile.client_host = value.string()?.to_owned();
    profile.topics = Arc::new(value.array(|it| it.string().map(str::to_owned))?);
    if kind == Kind::Consumer {
        profile.pattern = value.nullable()?.map(Arc::from);
        profile.rebalance_timeout = value.millis()?;
        profile.assignor = if_any(value.nullable()?, Assignor::named)?;
        profile.classic = if_any(value.tags()?(0), read_classic)?;
    }
    Some(profile)
}

fn read_classic(mut value: Reader) -> Option<Classic> {
    let protocol = |value: &mut Reader| {
        let name = value.string()?.to_owned();
        let metadata = Bytes::copy_from_slice(value.bytes()?);
        value.end(Protocol { name, metadata })
    };
    let _is_present = value.i8()?;
    Some(Classic {
        session_timeout: value.millis()?,
        protocols: value.array(protocol)?,
    })
}

fn read_matches(mut value: Reader) -> Option<Matches> {
    Some(Matches {
        topics: Arc::new(value.array(|it| it.string().map(str::to_owned))?),
        version: value.i64()?,
    })
}

fn target<'a>(out: &'a mut Writer, target: &Partitions) -> &'a mut Writer {
    epochs(out, target.iter().map(|key| (*key, 0)), false).tags([])
}

fn current<'a>(out: &'a mut Writer, kind: Kind, current: &Current) -> &'a mut Writer {
    let state = match current.state {
        Reconciliation::Stable => 0,
        Reconciliation::Revoking => 1,
        Reconciliation::Waiting => 2,
    };
    out.i32(current.epoch).i32(current.previous_epoch).i8(state);
    let is_consumer = kind == Kind::Consumer;
    epochs(out, current.assigned.clone(), is_consumer);
    if is_consumer {
        epochs(out, current.revoking.clone(), true);
    }
    out.tags([])
}

fn read_current(kind: Kind, mut value: Reader) -> Option<Current> {
    Some(Current {
        epoch: value.i32()?,
        previous_epoch: value.i32()?,
        state: match value.i8()? {
            0 => Reconciliation::Stable,
            1 => Reconciliation::Revoking,
            2 => Reconciliation::Waiting,
            _ => return None,
        },
        assigned: read_epochs(&mut value)?,
        revoking: match kind {
            Kind::Consumer => read_epochs(&mut value)?,
            Kind::Share => Epochs::new(),
        },
    })
}

/// Partitions by topic, and perhaps the epoch in which each was assigned.
fn epochs(
    out: &mut Writer,
    partitions: impl IntoIterator<Item = (PartitionKey, i32)>,
    has_epochs: bool,
) -> &mut Writer {
    let partitions = Vec::from_iter(partitions);
    let topics = Vec::from_iter(partitions.chunk_by(|a, b| a.0.topic == b.0.topic));
    out.array(topics, |out, rows| {
        let epochs = || Writer::tag(0, |out| out.array(rows, |out, row| out.i32(row.1)));
        out.topic_id(rows[0].0.topic)
            .array(rows, |out, row| out.i32(row.0.index))
            .tags(has_epochs.then(epochs))
    })
}

fn read_epochs(value: &mut Reader) -> Option<Epochs> {
    let mut all = Epochs::new();
    value.array::<_, ()>(|value| {
        let (topic, indexes): (_, Vec<_>) = (value.topic_id()?, value.array(Reader::i32)?);
        let epochs: Option<Vec<_>> = if_any(value.tags()?(0), |mut it| it.array(Reader::i32))?;
        let epochs = epochs.into_iter().flatten().chain(std::iter::repeat(0));
        let keys = indexes
            .into_iter()
            .map(|index| PartitionKey { topic, index });
        all.extend(keys.zip(epochs));
        Some(())
    })?;
    Some(all)
}
