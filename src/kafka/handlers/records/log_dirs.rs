//! What partitions hold: the APIs of log directories, DescribePartitions, and the config that older commands read.

use std::path::Path;

use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult as Entry;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest,
    DescribeLogDirsResponse, TopicName,
};
use serde_json::json;

use crate::kafka::handlers::configs::describe_configs::{source_code, type_code};
use crate::kafka::server::bulk::merge_mentions;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ConfigSource, Kind};
use crate::protocol::{DescribePartitionsRequest, DescribePartitionsResponse, PartitionReport};
use crate::service::LedPartition;

/// DescribeConfigs reports it only when it is asked for by name.
pub const PARTITIONS_CONFIG: &str = "whittle.partitions";
/// The longest string of the versions before 4.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

pub async fn describe_log_dirs(
    context: &Context,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let response = DescribeLogDirsResponse::default();
    let (caller, metadata) = (&context.caller, context.cluster().metadata());
    let asked = request.topics.as_ref();
    let asked = asked.map(|all| all.iter().map(|it| (&**it.topic, &it.partitions[..])));
    let asked = caller.partition_set(&metadata, asked).await;
    let dir = match context.service().describe_log_dir(caller, asked).await {
        Ok(dir) => dir,
        Err(error) => return response.with_error_code(context.refuse(&error)),
    };
    let topics = dir.sizes.into_iter().map(|(name, sizes)| {
        let partitions = sizes.into_iter().map(|(index, size_bytes)| {
            DescribeLogDirsPartition::default()
                .with_partition_index(index)
                .with_partition_size(size_bytes as i64)
        });
        DescribeLogDirsTopic::default()
            .with_name(TopicName(text(name)))
            .with_partitions(partitions.collect())
    });
    let mut result = DescribeLogDirsResult::default()
        .with_log_dir(text(&dir.path.to_string_lossy()))
        .with_topics(context.collect(topics).await);
    if let Some(file_system) = dir.file_system {
        result.total_bytes = file_system.total_bytes as i64;
        result.usable_bytes = file_system.usable_bytes as i64;
    }
    response.with_results(vec![result])
}

pub async fn alter_replica_log_dirs(
    context: &Context,
    request: AlterReplicaLogDirsRequest,
) -> AlterReplicaLogDirsResponse {
    // Of a partition that is listed twice, only the last directory counts.
    let asked = request.dirs.iter().flat_map(|dir| {
        dir.topics.iter().map(|topic| {
            let paths = topic
                .partitions
                .iter()
                .map(|index| (*index, Path::new(&*dir.path)));
            (topic.name.clone(), paths)
        })
    });
    let asked = merge_mentions(context, asked).await;
    let moves = asked.iter().flat_map(|(topic, paths)| {
        paths
            .iter()
            .map(|&(index, path)| (topic.as_str(), index, path))
    });
    let moved = context.service().move_to_log_dirs(&context.caller, moves);
    let (mut outcomes, mut results) = (moved.await.into_iter(), Vec::new());
    for (name, paths) in asked {
        let partitions = paths
            .iter()
            .zip(&mut outcomes)
            .map(|((index, _), outcome)| {
                AlterReplicaLogDirPartitionResult::default()
                    .with_partition_index(*index)
                    .with_error_code(context.status(&outcome).0)
            });
        let result = AlterReplicaLogDirTopicResult::default().with_topic_name(name);
        results.push(result.with_partitions(context.collect(partitions).await));
    }
    AlterReplicaLogDirsResponse::default().with_results(results)
}

pub async fn describe_partitions(
    context: &Context,
    request: DescribePartitionsRequest,
) -> DescribePartitionsResponse {
    let outcome = reports(context, &request.topic).await;
    let (error_code, message) = context.status(&outcome);
    DescribePartitionsResponse {
        error_code,
        error_message: message.map(|it| it.to_string()),
        partitions: outcome.unwrap_or_default(),
    }
}

async fn reports(context: &Context, topic: &str) -> Result<Vec<PartitionReport>, ApiError> {
    let led = context
        .service()
        .describe_partitions(&context.caller, topic)
        .await?;
    let report = |LedPartition {
                      index,
                      shard,
                      status,
                  }| PartitionReport {
        partition: index,
        shard: shard.0 as u64,
        log_start: status.marks.log_start.0,
        high_watermark: status.marks.high_watermark.0,
        log_end: status.marks.log_end.0,
        live_records: status.live_records,
        ended_records: status.ended_records,
        size_bytes: status.size_bytes,
        backlog_bytes: status.backlog_bytes,
    };
    Ok(context.collect(led.into_iter().map(report)).await)
}

/// A JSON array with an object for each partition that this node leads. If it would be too long for one
/// value, it is several arrays, in `whittle.partitions.0` and on.
pub async fn partition_entries(context: &Context, topic: &str) -> Result<Vec<Entry>, ApiError> {
    let mut arrays = vec![String::new()];
    for report in reports(context, topic).await? {
        let row = json!(report).to_string();
        match arrays.last_mut() {
            Some(rows) if rows.is_empty() => *rows = row,
            Some(rows) if rows.len() + row.len() + "[,]".len() <= MAX_VALUE_BYTES => {
                rows.extend([",", &row]);
            }
            _ => arrays.push(row),
        }
    }
    let entries = arrays.iter().enumerate().map(|(n, rows)| {
        let name = match arrays.len() {
            1 => PARTITIONS_CONFIG.to_owned(),
            _ => format!("{PARTITIONS_CONFIG}.{n}"),
        };
        Entry::default()
            .with_name(name.into())
            .with_value(Some(format!("[{rows}]").into()))
            .with_read_only(true)
            .with_config_source(source_code(ConfigSource::Default))
            .with_config_type(type_code(Kind::Text))
            .with_documentation(None)
    });
    Ok(entries.collect())
}
