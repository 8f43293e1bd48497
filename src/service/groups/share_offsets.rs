//! Shows, moves and deletes where a share group starts in its partitions.

use std::collections::{BTreeMap, BTreeSet};

use crate::coordinator::groups::modern::Kind;
use crate::model::{ApiError, ErrorCode, Offset, PartitionKey, TopicId};
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// A topic's name and id, or why it is refused, with something for each of its partitions.
pub struct TopicRows<T> {
    pub name: String,
    pub id: Option<TopicId>,
    pub rows: Vec<(i32, Result<T, ErrorCode>)>,
}

impl Service {
    /// The first offset that is not done, of the `wanted` partitions or of all that the caller may see.
    pub async fn share_starts<'a>(
        &self,
        caller: &Caller,
        group: &str,
        wanted: Option<impl Iterator<Item = (&'a str, &'a [i32])>>,
    ) -> Result<Vec<TopicRows<Option<Offset>>>, ApiError> {
        self.admit_share_admin(caller, Operation::Describe, group)?;
        let starts = self.ask_about(group, async |at, id| Ok(at.share_starts(id).await));
        let (starts, metadata, mut topics) = (starts.await?, self.cluster.metadata(), Vec::new());
        let Some(wanted) = wanted else {
            for run in starts.chunk_by(|a, b| a.0.topic == b.0.topic) {
                if let Ok(topic) = metadata.topic_by_id(run[0].0.topic)
                    && self.may(caller, Operation::Describe, Resource::Topic(&topic.name))
                {
                    let rows = run.iter().map(|(key, start)| (key.index, Ok(Some(*start))));
                    let (name, rows) = (topic.name.to_string(), caller.collect(rows).await);
                    topics.push(TopicRows {
                        name,
                        id: Some(topic.id),
                        rows,
                    });
                }
            }
            return Ok(topics);
        };
        let starts = BTreeMap::from_iter(starts);
        for (name, indexes) in wanted {
            let topic = self.topic(caller, &metadata, Operation::Describe, name);
            let start = |index| match &topic {
                Ok(topic) => Ok(starts.get(&topic.key(index)).copied()),
                Err(error) if error.code == ErrorCode::UnknownTopicOrPartition => Ok(None),
                Err(error) => Err(error.code),
            };
            let rows = caller
                .collect(indexes.iter().map(|&index| (index, start(index))))
                .await;
            let (name, id) = (name.to_owned(), topic.ok().map(|it| it.id));
            topics.push(TopicRows { name, id, rows });
        }
        Ok(topics)
    }

    /// Has a group without members deliver all that is from these offsets on, and nothing before.
    pub async fn set_share_starts<'a>(
        &self,
        caller: &Caller,
        group: &str,
        asked: impl Iterator<Item = (&'a str, impl Iterator<Item = (i32, Offset)>)>,
    ) -> Result<Vec<TopicRows<()>>, ApiError> {
        self.admit_share_admin(caller, Operation::Read, group)?;
        let metadata = self.cluster.metadata();
        let (mut topics, mut starts) = (Vec::new(), BTreeMap::<PartitionKey, Offset>::new());
        for (name, rows) in asked {
            let find = self.partition_finder(caller, &metadata, Operation::Read, name);
            let mut id = None;
            let rows = rows.map(|(index, start)| {
                let key = find(index).inspect(|key| id = Some(key.topic));
                let key = key.and_then(|key| {
                    (start.0 >= 0)
                        .then_some(key)
                        .ok_or(ErrorCode::InvalidRequest)
                });
                (index, key.map(|key| _ = starts.insert(key, start)))
            });
            let (name, rows) = (name.to_owned(), caller.collect(rows).await);
            topics.push(TopicRows { name, id, rows });
        }
        let (starts, version) = (Vec::from_iter(starts), metadata.version.0);
        let stored = self.ask_about(group, async move |at, id| {
            at.set_share_starts(id, &starts, version).await
        });
        stored.await.map(|()| topics)
    }

    /// Has a group without members forget these topics. Gives each one's outcome, in order.
    pub async fn delete_share_starts<'a>(
        &self,
        caller: &Caller,
        group: &str,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<Vec<Result<TopicId, ApiError>>, ApiError> {
        self.admit_share_admin(caller, Operation::Delete, group)?;
        let (metadata, mut found) = (self.cluster.metadata(), BTreeSet::new());
        let find = |name| Ok(self.topic(caller, &metadata, Operation::Read, name)?.id);
        let ids = names
            .map(find)
            .inspect(|id: &Result<_, ApiError>| found.extend(id.as_ref().ok().copied()));
        let (ids, found) = (caller.collect(ids).await, Vec::from_iter(found));
        let deleted = self.ask_about(group, async move |at, id| {
            let were_known = at.delete_shares(id, &found).await?;
            Ok(BTreeMap::from_iter(found.into_iter().zip(were_known)))
        });
        let were_known = deleted.await?;
        let unknown = || {
            ApiError::new(
                ErrorCode::UnknownTopicOrPartition,
                "The group has no offsets for the topic",
            )
        };
        let outcomes = ids
            .into_iter()
            .map(|id| id.and_then(|id| were_known[&id].then_some(id).ok_or_else(unknown)));
        Ok(caller.collect(outcomes).await)
    }

    fn admit_share_admin(
        &self,
        caller: &Caller,
        operation: Operation,
        group: &str,
    ) -> Result<(), ApiError> {
        self.admit_modern(caller, operation, (Kind::Share, group))?;
        match group {
            "" => Err(ApiError::new(
                ErrorCode::InvalidGroupId,
                "The group id can't be empty",
            )),
            _ => Ok(()),
        }
    }
}
