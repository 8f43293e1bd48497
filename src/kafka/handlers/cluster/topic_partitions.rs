//! DescribeTopicPartitions: what Metadata says of topics, a page at a time.

use std::collections::BTreeSet;

use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition as Partition,
    DescribeTopicPartitionsResponseTopic as Topic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, TopicName,
};

use super::cluster_info::TOPIC_OPERATIONS;
use super::topics::broker_ids;
use crate::kafka::server::transport::Close;
use crate::kafka::{Context, text};
use crate::security::Resource;
use crate::service::{PartitionView, TopicSelector, invalid};

/// Kafka's `max.request.partition.size.limit`.
const MAX_PARTITIONS: i32 = 2000;

pub async fn describe_topic_partitions(
    context: &Context,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let (service, caller) = (context.service(), &context.caller);
    let (metadata, mut names) = (context.cluster().metadata(), BTreeSet::<&str>::new());
    if !context.cluster().has_majority() {
        // A client would go on asking the connection that it has.
        context.closing.set(Some(Close::CutOff));
    }
    for topic in &request.topics {
        names.insert(&topic.name);
        context.pace().await;
    }
    let cursor = request.cursor.as_ref();
    let (from, first) = cursor.map_or(("", 0), |it| (&it.topic_name, it.partition_index));
    let is_valid = first >= 0 && (cursor.is_none() || names.is_empty() || names.contains(from));
    if request.topics.is_empty() && is_valid {
        let visible = service.visible_topics(caller, &metadata).await;
        names.extend(visible.into_iter().map(|topic| &*topic.name));
    }
    let mut response = DescribeTopicPartitionsResponse::default();
    let mut room = request.response_partition_limit.clamp(1, MAX_PARTITIONS) as usize;
    for name in names.into_iter().filter(|name| !is_valid || *name >= from) {
        context.pace().await;
        let answer = Topic::default().with_name(Some(TopicName(text(name))));
        let found = match is_valid {
            true => service.describe_topic(caller, &metadata, TopicSelector::Name(name)),
            false => Err(invalid(
                "The cursor is not within the topics that are asked for",
            )),
        };
        let topic = match found {
            Ok(topic) => topic,
            Err(error) => {
                response
                    .topics
                    .push(answer.with_error_code(context.refuse(&error)));
                continue;
            }
        };
        let first = if name == from { first as usize } else { 0 };
        let mut views = service.partition_views(topic, first);
        if room > 0 {
            let partitions = context
                .collect(views.by_ref().take(room).map(partition))
                .await;
            room -= partitions.len();
            let operations = context.authorized_operations(TOPIC_OPERATIONS, Resource::Topic(name));
            let answer = answer
                .with_topic_id(topic.id.0)
                .with_is_internal(topic.is_internal())
                .with_topic_authorized_operations(operations);
            response.topics.push(answer.with_partitions(partitions));
        }
        if let Some(next) = views.next() {
            let cursor = Cursor::default().with_topic_name(TopicName(text(name)));
            return response.with_next_cursor(Some(cursor.with_partition_index(next.index)));
        }
    }
    response
}

fn partition(view: PartitionView) -> Partition {
    let partition = Partition::default()
        .with_partition_index(view.index)
        .with_replica_nodes(broker_ids(view.replicas))
        .with_offline_replicas(broker_ids(&view.offline))
        .with_eligible_leader_replicas(Some(Vec::new()))
        .with_last_known_elr(Some(Vec::new()));
    match view.leader {
        Ok((leader, epoch, in_sync)) => partition
            .with_leader_id(BrokerId(leader.0))
            .with_leader_epoch(epoch.0)
            .with_isr_nodes(broker_ids(&in_sync)),
        Err(_) => partition.with_leader_id(BrokerId(-1)),
    }
}
