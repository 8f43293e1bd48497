//! DescribeShareGroupOffsets, AlterShareGroupOffsets and DeleteShareGroupOffsets.

use kafka_protocol::messages::alter_share_group_offsets_response::{
    AlterShareGroupOffsetsResponsePartition, AlterShareGroupOffsetsResponseTopic,
};
use kafka_protocol::messages::delete_share_group_offsets_response::DeleteShareGroupOffsetsResponseTopic;
use kafka_protocol::messages::describe_share_group_offsets_response::{
    DescribeShareGroupOffsetsResponseGroup, DescribeShareGroupOffsetsResponsePartition,
    DescribeShareGroupOffsetsResponseTopic,
};
use kafka_protocol::messages::{
    AlterShareGroupOffsetsRequest, AlterShareGroupOffsetsResponse, DeleteShareGroupOffsetsRequest,
    DeleteShareGroupOffsetsResponse, DescribeShareGroupOffsetsRequest,
    DescribeShareGroupOffsetsResponse, TopicName,
};

use crate::kafka::Context;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::model::{ErrorCode, Offset};

pub async fn describe(
    context: &Context,
    request: DescribeShareGroupOffsetsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let response = |groups| DescribeShareGroupOffsetsResponse::default().with_groups(groups);
    let after_groups = draft.open(request.groups.len(), response).await?;
    for group in &request.groups {
        let topics = group.topics.as_ref().map(|topics| topics.iter());
        let wanted = topics.map(|topics| topics.map(|t| (t.topic_name.as_str(), &*t.partitions)));
        let outcome = context
            .service()
            .share_starts(&context.caller, &group.group_id, wanted)
            .await;
        let (code, message) = context.status(&outcome);
        let response = DescribeShareGroupOffsetsResponseGroup::default()
            .with_group_id(group.group_id.clone())
            .with_error_code(code)
            .with_error_message(message);
        let topics = outcome.unwrap_or_default();
        let after_topics = draft
            .open(topics.len(), |topics| response.clone().with_topics(topics))
            .await?;
        for topic in topics {
            let response = DescribeShareGroupOffsetsResponseTopic::default()
                .with_topic_name(TopicName(topic.name.into()))
                .with_topic_id(topic.id.map(|id| id.0).unwrap_or_default());
            let row = |(index, start): (i32, Result<Option<Offset>, ErrorCode>)| {
                DescribeShareGroupOffsetsResponsePartition::default()
                    .with_partition_index(index)
                    .with_start_offset(start.unwrap_or_default().map_or(-1, |it| it.0))
                    .with_leader_epoch(-1)
                    .with_error_code(context.code(&start))
            };
            let rows = topic.rows.into_iter().map(row);
            draft
                .list(|rows| response.clone().with_partitions(rows), rows)
                .await?;
        }
        draft.close(after_topics).await?;
    }
    draft.close(after_groups).await
}

pub async fn alter(
    context: &Context,
    request: AlterShareGroupOffsetsRequest,
) -> AlterShareGroupOffsetsResponse {
    let asked = request.topics.iter().map(|topic| {
        let rows = topic
            .partitions
            .iter()
            .map(|p| (p.partition_index, Offset(p.start_offset)));
        (topic.topic_name.as_str(), rows)
    });
    let outcome = context
        .service()
        .set_share_starts(&context.caller, &request.group_id, asked)
        .await;
    let ((code, message), mut topics) = (context.status(&outcome), Vec::new());
    for topic in outcome.unwrap_or_default() {
        let rows = topic.rows.into_iter().map(|(index, outcome)| {
            AlterShareGroupOffsetsResponsePartition::default()
                .with_partition_index(index)
                .with_error_code(context.code(&outcome))
        });
        let response = AlterShareGroupOffsetsResponseTopic::default()
            .with_topic_name(TopicName(topic.name.into()))
            .with_topic_id(topic.id.map(|id| id.0).unwrap_or_default());
        topics.push(response.with_partitions(context.collect(rows).await));
    }
    AlterShareGroupOffsetsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(topics)
}

pub async fn delete(
    context: &Context,
    request: DeleteShareGroupOffsetsRequest,
) -> DeleteShareGroupOffsetsResponse {
    let names = request.topics.iter().map(|topic| topic.topic_name.as_str());
    let outcome = context
        .service()
        .delete_share_starts(&context.caller, &request.group_id, names)
        .await;
    let (code, message) = context.status(&outcome);
    let topics = request
        .topics
        .iter()
        .zip(outcome.unwrap_or_default())
        .map(|(topic, outcome)| {
            let (code, message) = context.status(&outcome);
            DeleteShareGroupOffsetsResponseTopic::default()
                .with_topic_name(topic.topic_name.clone())
                .with_topic_id(outcome.map(|id| id.0).unwrap_or_default())
                .with_error_code(code)
                .with_error_message(message)
        });
    DeleteShareGroupOffsetsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(context.collect(topics).await)
}
