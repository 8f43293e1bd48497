//! What partitions hold: DescribeLogDirs, and the config through which `whittle topic` asks.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;

use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult as Entry;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse, TopicName};
use serde_json::json;

use super::describe_configs::read_only;
use super::{Context, text};
use crate::cluster::Topic;
use crate::model::{ApiError, ConfigSource, Kind};
use crate::partition::PartitionStatus;
use crate::runtime::FileSystem;
use crate::security::{Operation, Resource};

/// DescribeConfigs reports it only when it is asked for by name.
pub const PARTITIONS_CONFIG: &str = "whittle.partitions";
/// The longest string of the versions before 4.
const MAX_VALUE_BYTES: usize = i16::MAX as usize;

async fn statuses<'a>(
    context: &Context,
    partitions: impl Iterator<Item = (&'a Topic, i32)>,
) -> Vec<Result<PartitionStatus, ApiError>> {
    let cluster = context.cluster();
    let jobs = partitions.map(|(topic, index)| Ok((cluster.route(topic, index)?, ())));
    context
        .scatter(jobs, |partition, ()| ready(Ok(partition.status())))
        .await
}

pub async fn describe_log_dirs(
    context: &Context,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let response = DescribeLogDirsResponse::default();
    if let Err(error) = context.authorize(Operation::Describe, Resource::Cluster) {
        return response.with_error_code(context.refuse(&error));
    }
    let metadata = context.cluster().metadata();
    let mut asked: BTreeMap<&str, BTreeSet<i32>> = BTreeMap::new();
    for topic in request.topics.iter().flatten() {
        let indexes = asked.entry(&topic.topic).or_default();
        indexes.extend(&topic.partitions);
    }
    let is_asked = |(topic, index): &(&Topic, i32)| {
        let indexes = asked.get(&*topic.name);
        request.topics.is_none() || indexes.is_some_and(|indexes| indexes.contains(index))
    };
    let all = metadata
        .topics()
        .flat_map(|t| t.indexes().map(|index| (&**t, index)));
    let partitions: Vec<_> = all.filter(is_asked).collect();
    let statuses = statuses(context, partitions.iter().copied()).await;

    let mut sizes: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for ((topic, index), status) in partitions.into_iter().zip(statuses) {
        let size = status.map(|status| {
            DescribeLogDirsPartition::default()
                .with_partition_index(index)
                .with_partition_size(status.size_bytes as i64)
        });
        sizes.entry(&topic.name).or_default().extend(size);
    }
    let topics = sizes.into_iter().map(|(name, partitions)| {
        DescribeLogDirsTopic::default()
            .with_name(TopicName(text(name)))
            .with_partitions(partitions)
    });
    let data_dir = &context.front.config.data_dir;
    let mut result = DescribeLogDirsResult::default()
        .with_log_dir(text(&data_dir.to_string_lossy()))
        .with_topics(topics.collect());
    if let Ok(file_system) = FileSystem::of(data_dir) {
        result.total_bytes = file_system.total_bytes as i64;
        result.usable_bytes = file_system.usable_bytes as i64;
    }
    response.with_results(vec![result])
}

/// A JSON array with an object for each partition that this node leads. If it would be too long for one
/// value, it is several arrays, in `whittle.partitions.0` and on.
pub async fn partition_entries(context: &Context, topic: &Topic) -> Result<Vec<Entry>, ApiError> {
    let statuses = statuses(context, topic.indexes().map(|index| (topic, index))).await;
    let mut arrays = vec![String::new()];
    for (index, status) in topic.indexes().zip(statuses) {
        let leader = context.cluster().leader(topic, index);
        let is_led = leader.is_ok_and(|(node, ..)| node == context.front.config.node_id);
        let (Ok(status), true) = (status, is_led) else {
            continue;
        };
        let row = json!({
            "partition": index,
            "shard": context.cluster().route(topic, index)?.0,
            "log_start": status.marks.log_start,
            "high_watermark": status.marks.high_watermark,
            "log_end": status.marks.log_end,
            "live_records": status.live_records,
            "ended_records": status.ended_records,
            "size_bytes": status.size_bytes,
            "backlog_bytes": status.backlog_bytes,
        });
        let row = row.to_string();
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
        let entry = read_only(
            &name,
            Kind::Text,
            format!("[{rows}]"),
            ConfigSource::Default,
        );
        entry.with_synonyms(Vec::new())
    });
    Ok(entries.collect())
}
