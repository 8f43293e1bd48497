//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords: the positions in a partition's log.

use std::rc::Rc;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse,
};

use super::fetch::check_leader_epoch;
use crate::cluster::{Metadata, Route};
use crate::kafka::Context;
use crate::kafka::server::bulk::merge_mentions;
use crate::model::{ApiError, ErrorCode, LeaderEpoch, Offset};
use crate::partition::{Partition, TimeQuery};
use crate::security::{Operation, Resource};
use crate::service::{RecordDeletion, listed_twice};

/// What a ListOffsets timestamp asks for.
#[derive(Clone, Copy)]
enum Position {
    End,
    Start,
    /// The end of tiered storage, of which there is none.
    Tiered,
    AtTime(i64),
    LatestTime,
}

struct Lookup {
    position: Position,
    leader_epoch: i32,
    committed_only: bool,
}

impl Position {
    fn parse(timestamp: i64, version: i16) -> Result<Self, ApiError> {
        Ok(match (timestamp, version) {
            (0.., _) => Self::AtTime(timestamp),
            (-1, _) => Self::End,
            (-2, _) | (-4, 8..) => Self::Start,
            (-3, 7..) => Self::LatestTime,
            (-5, 9..) => Self::Tiered,
            _ => {
                let message = format!("ListOffsets v{version} has no timestamp {timestamp}");
                return Err(ApiError::new(ErrorCode::UnsupportedVersion, message));
            }
        })
    }
}

fn route(
    context: &Context,
    metadata: &Metadata,
    topic: &str,
    index: i32,
) -> Result<Route, ApiError> {
    let topic = context.topic(metadata, Operation::Describe, topic)?;
    context.cluster().route(topic, index)
}

pub async fn list_offsets(context: &Context, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let metadata = context.cluster().metadata();
    let asked = || {
        let topics = request.topics.iter();
        topics.flat_map(|topic| topic.partitions.iter().map(|p| (topic.name.as_str(), p)))
    };
    let named = asked().map(|(name, partition)| (name, partition.partition_index));
    let mentions = context.caller.count_mentions(named).await;
    let jobs = asked().map(|(name, partition)| {
        let route = route(context, &metadata, name, partition.partition_index)?;
        if mentions[&(name, partition.partition_index)] > 1 {
            return Err(listed_twice());
        }
        let lookup = Lookup {
            position: Position::parse(partition.timestamp, context.version)?,
            leader_epoch: partition.current_leader_epoch,
            committed_only: request.isolation_level == 1,
        };
        Ok((route, lookup))
    });
    let mut outcomes = context
        .service()
        .scatter(&context.caller, jobs, look_up)
        .await
        .into_iter();
    let mut topics = Vec::new();
    for topic in &request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes);
        let partitions = partitions.map(|(partition, outcome)| {
            let response = ListOffsetsPartitionResponse::default()
                .with_partition_index(partition.partition_index);
            match outcome {
                Ok(Some((offset, timestamp, epoch))) => response
                    .with_offset(offset.0)
                    .with_timestamp(timestamp)
                    .with_leader_epoch(if context.version >= 4 { epoch.0 } else { -1 }),
                Ok(None) => response,
                Err(error) => response.with_error_code(context.refuse(&error)),
            }
        });
        let response = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
        topics.push(response.with_partitions(context.collect(partitions).await));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

/// An offset, its timestamp or -1, and its leader epoch.
async fn look_up(
    partition: Rc<Partition>,
    lookup: Lookup,
) -> Result<Option<(Offset, i64, LeaderEpoch)>, ApiError> {
    let epoch = check_leader_epoch(&partition, lookup.leader_epoch)?;
    let (marks, committed_only) = (partition.marks(), lookup.committed_only);
    let at_time = |query| partition.offset_at_time(query, committed_only);
    let found = match lookup.position {
        Position::End => return Ok(Some((marks.limit(committed_only), -1, epoch))),
        Position::Start => Some((marks.log_start, -1)),
        Position::Tiered => None,
        Position::AtTime(time) => at_time(TimeQuery::AtOrAfter(time)).await?,
        Position::LatestTime => at_time(TimeQuery::Latest).await?,
    };
    Ok(found.map(|(offset, time)| (offset, time, partition.epoch_at(offset))))
}

pub async fn offset_for_leader_epoch(
    context: &Context,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let metadata = context.cluster().metadata();
    let is_broker = context.may(Operation::ClusterAction, Resource::Cluster);
    let jobs = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|asked| {
            let (name, index) = (&topic.topic, asked.partition);
            let route = match is_broker {
                true => context.cluster().route(metadata.topic(name)?, index)?,
                false => route(context, &metadata, name, index)?,
            };
            Ok((route, (asked.current_leader_epoch, asked.leader_epoch)))
        })
    });
    let ends = context.service().scatter(
        &context.caller,
        jobs,
        |partition, (current, asked)| async move {
            check_leader_epoch(&partition, current)?;
            Ok(partition.end_of_epoch(LeaderEpoch(asked)))
        },
    );
    let mut outcomes = ends.await.into_iter();
    let mut topics = Vec::new();
    for topic in &request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes);
        let partitions = partitions.map(|(asked, outcome)| {
            let response = EpochEndOffset::default().with_partition(asked.partition);
            match outcome {
                Ok(Some((epoch, end))) => {
                    response.with_leader_epoch(epoch.0).with_end_offset(end.0)
                }
                Ok(None) => response,
                Err(error) => response.with_error_code(context.refuse(&error)),
            }
        });
        let result = OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone());
        topics.push(result.with_partitions(context.collect(partitions).await));
    }
    OffsetForLeaderEpochResponse::default().with_topics(topics)
}

pub async fn delete_records(
    context: &Context,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    // Of a partition that is listed twice, only the last offset counts.
    let asked = request.topics.into_iter().map(|topic| {
        let offsets = topic.partitions.into_iter();
        (topic.name, offsets.map(|p| (p.partition_index, p.offset)))
    });
    let asked = merge_mentions(context, asked).await;
    let deletions = asked.iter().flat_map(|(topic, offsets)| {
        offsets.iter().map(|&(index, before)| RecordDeletion {
            topic,
            index,
            before,
        })
    });
    let deletions = context.service().delete_records(&context.caller, deletions);
    let mut outcomes = deletions.await.into_iter();
    let mut topics = Vec::new();
    for (name, offsets) in asked {
        let partitions = offsets.into_iter().zip(&mut outcomes);
        let partitions = partitions.map(|((index, _), outcome)| {
            DeleteRecordsPartitionResult::default()
                .with_partition_index(index)
                .with_error_code(context.status(&outcome).0)
                .with_low_watermark(outcome.map_or(-1, |log_start| log_start.0))
        });
        let partitions = context.collect(partitions).await;
        let result = DeleteRecordsTopicResult::default().with_name(name);
        topics.push(result.with_partitions(partitions));
    }
    DeleteRecordsResponse::default().with_topics(topics)
}
