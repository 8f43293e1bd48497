//! The subscriptions and assignments that classic consumers embed in their requests.

use bytes::Bytes;

use super::{Names, Partitions};
use crate::coordinator::groups::table::Topics;
use crate::coordinator::groups::wire::{Reader, Writer};
use crate::model::PartitionKey;

/// One is read without a pause. This holds 4,000 topics of the longest name.
const MAX_BYTES: usize = 1 << 20;

pub struct Subscription {
    pub topics: Names,
    /// What the consumer goes on consuming while it joins.
    pub owned: Partitions,
    pub rack: Option<String>,
}

fn open(bytes: &[u8]) -> Option<(i16, Reader<'_>)> {
    Reader::new(bytes, false).filter(|_| bytes.len() <= MAX_BYTES)
}

pub fn read_subscription(bytes: &[u8], catalog: &impl Topics) -> Option<Subscription> {
    let (version, mut input) = open(bytes)?;
    let topics = input.array(|it| it.string().map(str::to_owned))?;
    let _user_data = input.bytes()?;
    let (mut owned, mut rack) = (Partitions::new(), None);
    if version >= 1 {
        owned = read_partitions(&mut input, catalog)?;
    }
    if version >= 3 {
        let _generation = input.i32()?;
        rack = input
            .nullable()?
            .filter(|it| !it.is_empty())
            .map(str::to_owned);
    }
    Some(Subscription {
        topics,
        owned,
        rack,
    })
}

/// `None` also if it has data of the assignor's own, which no assignor here could go on making.
pub fn read_assignment(bytes: &[u8], catalog: &impl Topics) -> Option<Partitions> {
    if bytes.is_empty() {
        return Some(Partitions::new());
    }
    let (_, mut input) = open(bytes)?;
    let partitions = read_partitions(&mut input, catalog)?;
    input.bytes()?.is_empty().then_some(partitions)
}

/// In version 0, which has the same fields as every later one.
pub fn assignment<'a>(
    partitions: impl Iterator<Item = &'a PartitionKey>,
    catalog: &impl Topics,
) -> Bytes {
    let mut partitions = Vec::from_iter(partitions);
    partitions.sort();
    let topics = partitions.chunk_by(|a, b| a.topic == b.topic);
    let topics = topics.filter_map(|keys| Some((catalog.name(keys[0].topic)?, keys)));
    Writer::new(0, false)
        .array(Vec::from_iter(topics), |out, (name, keys)| {
            out.string(name).array(keys, |out, key| out.i32(key.index))
        })
        .bytes(&[])
        .finish()
}

/// Leaves out those that do not exist.
fn read_partitions(input: &mut Reader, catalog: &impl Topics) -> Option<Partitions> {
    let mut all = Partitions::new();
    input.array::<_, ()>(|input| {
        let found = catalog.find(input.string()?);
        input.array(|input| {
            let index = input.i32()?;
            let found = found.filter(|(_, count)| (0..*count).contains(&index));
            all.extend(found.map(|(topic, _)| PartitionKey { topic, index }));
            Some(())
        })
    })?;
    Some(all)
}
