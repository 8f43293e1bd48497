//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords: the positions in a partition's log.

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

use crate::kafka::Context;
use crate::kafka::server::bulk::merge_mentions;
use crate::model::{ApiError, ErrorCode, LeaderEpoch};
use crate::service::{LogPosition, LogQuery, RecordDeletion};

/// What a ListOffsets timestamp asks for.
fn position(timestamp: i64, version: i16) -> Result<LogPosition, ApiError> {
    Ok(match (timestamp, version) {
        (0.., _) => LogPosition::AtTime(timestamp),
        (-1, _) => LogPosition::End,
        (-2, _) | (-4, 8..) => LogPosition::Start,
        (-3, 7..) => LogPosition::LatestTime,
        (-5, 9..) => LogPosition::Tiered,
        _ => {
            let message = format!("ListOffsets v{version} has no timestamp {timestamp}");
            return Err(ApiError::new(ErrorCode::UnsupportedVersion, message));
        }
    })
}

pub async fn list_offsets(context: &Context, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let queries = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|it| LogQuery {
            topic: &topic.name,
            index: it.partition_index,
            known_epoch: it.current_leader_epoch,
            asked: position(it.timestamp, context.version),
        })
    });
    let (service, committed_only) = (context.service(), request.isolation_level == 1);
    let found = service.list_offsets(&context.caller, queries, committed_only);
    let mut outcomes = found.await.into_iter();
    let mut topics = Vec::new();
    for topic in &request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes);
        let partitions = partitions.map(|(partition, outcome)| {
            let response = ListOffsetsPartitionResponse::default()
                .with_partition_index(partition.partition_index);
            match outcome {
                Ok(Some(found)) => response
                    .with_offset(found.offset.0)
                    .with_timestamp(found.timestamp)
                    .with_leader_epoch(if context.version >= 4 {
                        found.epoch.0
                    } else {
                        -1
                    }),
                Ok(None) => response,
                Err(error) => response.with_error_code(context.refuse(&error)),
            }
        });
        let response = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
        topics.push(response.with_partitions(context.collect(partitions).await));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

pub async fn offset_for_leader_epoch(
    context: &Context,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let queries = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|it| LogQuery {
            topic: &topic.topic,
            index: it.partition,
            known_epoch: it.current_leader_epoch,
            asked: LeaderEpoch(it.leader_epoch),
        })
    });
    let ends = context.service().ends_of_epochs(&context.caller, queries);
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
