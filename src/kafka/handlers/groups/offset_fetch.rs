//! OffsetFetch. From version 8 it asks about several groups, and has the same fields in new types.

use std::collections::{BTreeSet, HashMap};

use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};

use crate::coordinator::groups::{Groups, Position};
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{ErrorCode, PartitionKey};
use crate::security::{Operation, Resource};

/// Topics with partition indexes, or `None` for all that the group has an offset for.
type Wanted = Option<Vec<(TopicName, Vec<i32>)>>;
/// A partition's index, and its key unless it is refused.
type Row = (i32, Result<PartitionKey, ErrorCode>);

/// One group's answer. A partition has its position once, however often it was asked for.
#[derive(Default)]
struct Found {
    topics: Vec<(TopicName, Vec<Row>)>,
    positions: HashMap<PartitionKey, Position>,
}

impl Found {
    fn answer(&self, context: &Context, &(index, key): &Row) -> OffsetFetchResponsePartitions {
        let position = match key {
            Err(ErrorCode::UnknownTopicOrPartition) => Ok(&Position::None),
            key => key.map(|key| self.positions.get(&key).unwrap_or(&Position::None)),
        };
        partition(context, index, position)
    }
}

pub async fn offset_fetch(
    context: &Context,
    request: OffsetFetchRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    if context.version < 8 {
        return fetch_one_group(context, request, draft).await;
    }
    let response = |groups| OffsetFetchResponse::default().with_groups(groups);
    let after_groups = draft.open(request.groups.len(), response).await?;
    for group in request.groups {
        let topics = group.topics.map(Vec::into_iter);
        let wanted = topics.map(|topics| topics.map(|t| (t.name, t.partition_indexes)).collect());
        let outcome = fetch(context, &group.group_id, &wanted, request.require_stable).await;
        let response = OffsetFetchResponseGroup::default()
            .with_group_id(group.group_id)
            .with_error_code(context.code(&outcome));
        let found = outcome.unwrap_or_default();
        let response = |topics| response.clone().with_topics(topics);
        let after_topics = draft.open(found.topics.len(), response).await?;
        for (name, rows) in &found.topics {
            let topic = OffsetFetchResponseTopics::default().with_name(name.clone());
            let rows = rows.iter().map(|row| found.answer(context, row));
            draft
                .list(|rows| topic.clone().with_partitions(rows), rows)
                .await?;
        }
        draft.close(after_topics).await?;
    }
    draft.close(after_groups).await
}

async fn fetch_one_group(
    context: &Context,
    request: OffsetFetchRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let topics = request.topics.map(Vec::into_iter);
    let wanted = topics.map(|topics| topics.map(|t| (t.name, t.partition_indexes)).collect());
    let mut outcome = fetch(context, &request.group_id, &wanted, request.require_stable).await;
    // This version has no error code for the group as a whole.
    if let (&Err(code), ..2) = (&outcome, context.version) {
        let refuse = |(name, indexes): (TopicName, Vec<i32>)| {
            (name, indexes.into_iter().map(|i| (i, Err(code))).collect())
        };
        outcome = Ok(Found {
            topics: wanted.into_iter().flatten().map(refuse).collect(),
            ..Found::default()
        });
    }
    let response = OffsetFetchResponse::default().with_error_code(context.code(&outcome));
    let found = outcome.unwrap_or_default();
    let older = |partition: OffsetFetchResponsePartitions| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_committed_offset(partition.committed_offset)
            .with_committed_leader_epoch(partition.committed_leader_epoch)
            .with_metadata(partition.metadata)
            .with_error_code(partition.error_code)
    };
    let response = |topics| response.clone().with_topics(topics);
    let rest = draft.open(found.topics.len(), response).await?;
    for (name, rows) in &found.topics {
        let topic = OffsetFetchResponseTopic::default().with_name(name.clone());
        let rows = rows.iter().map(|row| older(found.answer(context, row)));
        draft
            .list(|rows| topic.clone().with_partitions(rows), rows)
            .await?;
    }
    draft.close(rest).await
}

async fn fetch(
    context: &Context,
    group: &str,
    wanted: &Wanted,
    require_stable: bool,
) -> Result<Found, ErrorCode> {
    context.admit(Operation::Describe, Resource::Group(group))?;
    let metadata = context.cluster().metadata();
    let (mut topics, mut keys) = (Vec::new(), BTreeSet::new());
    for (name, indexes) in wanted.iter().flatten() {
        let asked = (name.as_str(), indexes.iter().copied());
        let found = context.partition_keys(&metadata, Operation::Describe, asked);
        let found = found.inspect(|key| keys.extend(key.ok()));
        let rows = context.collect(indexes.iter().copied().zip(found)).await;
        topics.push((name.clone(), rows));
    }
    let keys = wanted.as_ref().map(|_| Vec::from_iter(keys));
    let positions = Groups::ask(context.shard(), group, async move |at, id| {
        at.positions(id, keys, require_stable).await
    });
    let positions = positions.await?;
    if wanted.is_none() {
        topics = by_topic(context, &positions).await;
    }
    let positions = positions.into_iter().collect();
    Ok(Found { topics, positions })
}

/// Leaves out the topics that are deleted, and those that the client may not know of.
async fn by_topic(
    context: &Context,
    positions: &[(PartitionKey, Position)],
) -> Vec<(TopicName, Vec<Row>)> {
    let metadata = context.cluster().metadata();
    let runs = positions.chunk_by(|a, b| a.0.topic == b.0.topic);
    let topics = runs.map(|run| {
        let name = &metadata.topic_by_id(run[0].0.topic).ok()?.name;
        let rows = run.iter().map(|(key, _)| (key.index, Ok(*key)));
        let is_visible = context.may(Operation::Describe, Resource::Topic(name));
        is_visible.then(|| (TopicName(text(name)), rows.collect()))
    });
    Vec::from_iter(context.collect(topics).await.into_iter().flatten())
}

fn partition(
    context: &Context,
    index: i32,
    position: Result<&Position, ErrorCode>,
) -> OffsetFetchResponsePartitions {
    let none = OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_committed_offset(-1)
        .with_committed_leader_epoch(-1)
        .with_metadata(Some(Default::default()));
    match position {
        Ok(Position::None) => none,
        Ok(Position::Committed(commit)) => none
            .with_committed_offset(commit.offset.0)
            .with_committed_leader_epoch(commit.leader_epoch)
            .with_metadata(Some(text(&commit.metadata))),
        Ok(Position::Unstable) => partition(context, index, Err(ErrorCode::UnstableOffsetCommit)),
        Err(_) => none.with_error_code(context.code(&position)),
    }
}
