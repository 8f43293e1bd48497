//! Looks up a group's offsets.

use std::collections::{BTreeSet, HashMap};

use crate::coordinator::groups::{Commit, Groups, Position};
use crate::model::{ErrorCode, PartitionKey};
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// A partition's index, and its key unless it is refused.
type Row = (i32, Result<PartitionKey, ErrorCode>);

/// One group's offsets. A partition's is held once, however often it was asked for.
#[derive(Default)]
pub struct Positions {
    topics: Vec<(String, Vec<Row>)>,
    by_key: HashMap<PartitionKey, Position>,
}

/// A partition's index, and its offset if it has one.
pub type Found<'a> = (i32, Result<Option<&'a Commit>, ErrorCode>);

impl Positions {
    /// Every partition with the same error.
    pub fn refused<'a>(code: ErrorCode, asked: impl Iterator<Item = (&'a str, &'a [i32])>) -> Self {
        let refuse = |(name, indexes): (&str, &[i32])| {
            let rows = indexes.iter().map(|&index| (index, Err(code)));
            (name.to_owned(), rows.collect())
        };
        Self {
            topics: asked.map(refuse).collect(),
            by_key: HashMap::new(),
        }
    }

    pub fn topics(
        &self,
    ) -> impl ExactSizeIterator<Item = (&str, impl ExactSizeIterator<Item = Found<'_>>)> {
        let topics = self.topics.iter();
        topics.map(|(name, rows)| (name.as_str(), rows.iter().map(|row| self.find(row))))
    }

    fn find(&self, &(index, key): &Row) -> Found<'_> {
        let commit = match key.map(|key| self.by_key.get(&key)) {
            Ok(Some(Position::Committed(commit))) => Ok(Some(commit)),
            Ok(Some(Position::Unstable)) => Err(ErrorCode::UnstableOffsetCommit),
            Ok(_) | Err(ErrorCode::UnknownTopicOrPartition) => Ok(None),
            Err(code) => Err(code),
        };
        (index, commit)
    }
}

impl Service {
    /// The offsets of the `wanted` partitions, or all that the group has and the caller may see.
    /// With `require_stable`, one that an open transaction may move is an error.
    /// A member of a consumer group may give its id and epoch, and is then refused if they are stale.
    pub async fn fetch_offsets<'a>(
        &self,
        caller: &Caller,
        (group, member): (&str, Option<(&str, i32)>),
        wanted: Option<impl Iterator<Item = (&'a str, &'a [i32])>>,
        require_stable: bool,
    ) -> Result<Positions, ErrorCode> {
        self.admit_group(caller, Operation::Describe, group)?;
        let (metadata, wants_all) = (self.cluster.metadata(), wanted.is_none());
        let (mut topics, mut keys) = (Vec::new(), BTreeSet::new());
        for (name, indexes) in wanted.into_iter().flatten() {
            let find = self.partition_finder(caller, &metadata, Operation::Describe, name);
            let rows = indexes.iter().map(|&index| (index, find(index)));
            let rows = rows.inspect(|(_, key)| keys.extend(key.ok()));
            topics.push((name.to_owned(), caller.collect(rows).await));
        }
        let keys = (!wants_all).then(|| Vec::from_iter(keys));
        let member = member.map(|(id, epoch)| (id.to_owned(), epoch));
        let positions = Groups::ask(&self.shard, group, async move |at, id| {
            if let Some((member, epoch)) = member {
                at.admit_reader(id, &member, epoch)?;
            }
            at.positions(id, keys, require_stable).await
        });
        let positions = positions.await?;
        if wants_all {
            topics = self.by_visible_topic(caller, &positions).await;
        }
        let by_key = positions.into_iter().collect();
        Ok(Positions { topics, by_key })
    }

    /// Leaves out the topics that are deleted, and those that the caller may not know of.
    async fn by_visible_topic(
        &self,
        caller: &Caller,
        positions: &[(PartitionKey, Position)],
    ) -> Vec<(String, Vec<Row>)> {
        let metadata = self.cluster.metadata();
        let runs = positions.chunk_by(|a, b| a.0.topic == b.0.topic);
        let topics = runs.map(|run| {
            let name = &metadata.topic_by_id(run[0].0.topic).ok()?.name;
            let rows = run.iter().map(|(key, _)| (key.index, Ok(*key)));
            let is_visible = self.may(caller, Operation::Describe, Resource::Topic(name));
            is_visible.then(|| (name.to_string(), rows.collect()))
        });
        Vec::from_iter(caller.collect(topics).await.into_iter().flatten())
    }
}
