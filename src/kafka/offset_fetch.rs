//! OffsetFetch. From version 8 it asks about several groups, and has the same fields in new types.

use std::collections::HashMap;

use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};

use super::coordinated::first_time;
use super::{Context, text};
use crate::groups::{Groups, Position};
use crate::model::{ErrorCode, PartitionKey};
use crate::security::{Operation, Resource};

/// Topics with partition indexes, or `None` for all that the group has an offset for.
type Wanted = Option<Vec<(TopicName, Vec<i32>)>>;

pub async fn offset_fetch(context: &Context, request: OffsetFetchRequest) -> OffsetFetchResponse {
    if context.version < 8 {
        return fetch_one_group(context, request).await;
    }
    let mut is_first = first_time();
    let mut groups = Vec::new();
    for group in request.groups {
        if !is_first(group.group_id.clone()) {
            continue;
        }
        let topics = group.topics.map(Vec::into_iter);
        let wanted = topics.map(|topics| topics.map(|t| (t.name, t.partition_indexes)).collect());
        let outcome = fetch(context, &group.group_id, &wanted, request.require_stable).await;
        let response = OffsetFetchResponseGroup::default()
            .with_group_id(group.group_id)
            .with_error_code(context.code(&outcome));
        groups.push(response.with_topics(outcome.unwrap_or_default()));
        context.pace().await;
    }
    OffsetFetchResponse::default().with_groups(groups)
}

async fn fetch_one_group(context: &Context, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let topics = request.topics.map(Vec::into_iter);
    let wanted = topics.map(|topics| topics.map(|t| (t.name, t.partition_indexes)).collect());
    let outcome = fetch(context, &request.group_id, &wanted, request.require_stable).await;
    let (topics, code) = match outcome {
        // This version has no error code for the group as a whole.
        Err(code) if context.version < 2 => {
            let refuse = |(name, indexes): (TopicName, Vec<i32>)| {
                let partitions = indexes
                    .into_iter()
                    .map(|i| partition(context, i, Err(code)));
                topic(name, partitions.collect())
            };
            (wanted.into_iter().flatten().map(refuse).collect(), 0)
        }
        Err(_) => (Vec::new(), context.code(&outcome)),
        Ok(topics) => (topics, 0),
    };
    let older_partition = |partition: OffsetFetchResponsePartitions| {
        OffsetFetchResponsePartition::default()
            .with_partition_index(partition.partition_index)
            .with_committed_offset(partition.committed_offset)
            .with_committed_leader_epoch(partition.committed_leader_epoch)
            .with_metadata(partition.metadata)
            .with_error_code(partition.error_code)
    };
    let older_topic = |topic: OffsetFetchResponseTopics| {
        OffsetFetchResponseTopic::default()
            .with_name(topic.name)
            .with_partitions(topic.partitions.into_iter().map(older_partition).collect())
    };
    OffsetFetchResponse::default()
        .with_topics(topics.into_iter().map(older_topic).collect())
        .with_error_code(code)
}

async fn fetch(
    context: &Context,
    group: &str,
    wanted: &Wanted,
    require_stable: bool,
) -> Result<Vec<OffsetFetchResponseTopics>, ErrorCode> {
    context.admit(Operation::Describe, Resource::Group(group))?;
    let positions = |keys: Option<Vec<PartitionKey>>| {
        Groups::ask(context.shard(), group, async move |at, id| {
            at.positions(id, keys, require_stable).await
        })
    };
    let Some(wanted) = wanted else {
        return Ok(by_topic(context, &positions(None).await?));
    };
    let metadata = context.cluster().metadata();
    let mut is_first = first_time();
    let mut resolved = Vec::new();
    for (name, indexes) in wanted {
        let indexes = indexes.iter().copied().filter(|i| is_first((name, *i)));
        let indexes: Vec<i32> = indexes.collect();
        let asked = (name.as_str(), indexes.iter().copied());
        let keys = context.partition_keys(&metadata, Operation::Describe, asked);
        resolved.push((name, Vec::from_iter(keys.zip(indexes.iter().copied()))));
    }
    let keys = resolved.iter().flat_map(|(_, keys)| keys);
    let keys = keys.filter_map(|(key, _)| key.ok()).collect();
    let found: HashMap<_, _> = positions(Some(keys)).await?.into_iter().collect();
    let answer = |(key, index): (Result<PartitionKey, ErrorCode>, i32)| {
        let position = match key {
            Err(ErrorCode::UnknownTopicOrPartition) => Ok(&Position::None),
            key => key.map(|key| found.get(&key).unwrap_or(&Position::None)),
        };
        partition(context, index, position)
    };
    let topics = resolved.into_iter();
    let topics =
        topics.map(|(name, keys)| topic(name.clone(), keys.into_iter().map(answer).collect()));
    Ok(topics.collect())
}

/// Leaves out the topics that are deleted, and those that the client may not know of.
fn by_topic(
    context: &Context,
    positions: &[(PartitionKey, Position)],
) -> Vec<OffsetFetchResponseTopics> {
    let metadata = context.cluster().metadata();
    let runs = positions.chunk_by(|a, b| a.0.topic == b.0.topic);
    let topics = runs.filter_map(|run| {
        let name = &metadata.topic_by_id(run[0].0.topic).ok()?.name;
        let partitions = run
            .iter()
            .map(|(key, at)| partition(context, key.index, Ok(at)));
        let is_visible = context.may(Operation::Describe, Resource::Topic(name));
        is_visible.then(|| topic(TopicName(text(name)), partitions.collect()))
    });
    topics.collect()
}

fn topic(
    name: TopicName,
    partitions: Vec<OffsetFetchResponsePartitions>,
) -> OffsetFetchResponseTopics {
    OffsetFetchResponseTopics::default()
        .with_name(name)
        .with_partitions(partitions)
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
