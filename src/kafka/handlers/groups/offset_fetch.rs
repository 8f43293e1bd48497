//! OffsetFetch. From version 8 it asks about several groups, and has the same fields in new types.

use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};

use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::service::groups::{Found, Positions};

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
        let topics = group.topics.as_ref().map(|topics| topics.iter());
        let wanted = topics.map(|topics| topics.map(|t| (t.name.as_str(), &*t.partition_indexes)));
        let member = (
            group.member_id.as_deref().unwrap_or_default(),
            group.member_epoch,
        );
        let member = Some(member).filter(|(id, epoch)| !id.is_empty() || *epoch >= 0);
        let (id, require_stable) = ((group.group_id.as_str(), member), request.require_stable);
        let outcome = context
            .service()
            .fetch_offsets(&context.caller, id, wanted, require_stable)
            .await;
        let response = OffsetFetchResponseGroup::default()
            .with_group_id(group.group_id)
            .with_error_code(context.code(&outcome));
        let found = outcome.unwrap_or_default();
        let response = |topics| response.clone().with_topics(topics);
        let after_topics = draft.open(found.topics().len(), response).await?;
        for (name, rows) in found.topics() {
            let topic = OffsetFetchResponseTopics::default().with_name(TopicName(text(name)));
            let rows = rows.map(|row| partition(context, row));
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
    let topics = request.topics.as_ref().map(|topics| topics.iter());
    let wanted = topics.map(|topics| topics.map(|t| (t.name.as_str(), &*t.partition_indexes)));
    let (id, require_stable) = ((request.group_id.as_str(), None), request.require_stable);
    let mut outcome = context
        .service()
        .fetch_offsets(&context.caller, id, wanted.clone(), require_stable)
        .await;
    // This version has no error code for the group as a whole.
    if let (&Err(code), ..2) = (&outcome, context.version) {
        outcome = Ok(Positions::refused(code, wanted.into_iter().flatten()));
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
    let rest = draft.open(found.topics().len(), response).await?;
    for (name, rows) in found.topics() {
        let topic = OffsetFetchResponseTopic::default().with_name(TopicName(text(name)));
        let rows = rows.map(|row| older(partition(context, row)));
        draft
            .list(|rows| topic.clone().with_partitions(rows), rows)
            .await?;
    }
    draft.close(rest).await
}

fn partition(context: &Context, (index, found): Found) -> OffsetFetchResponsePartitions {
    let commit = found.unwrap_or_default();
    OffsetFetchResponsePartitions::default()
        .with_partition_index(index)
        .with_committed_offset(commit.map_or(-1, |it| it.offset.0))
        .with_committed_leader_epoch(commit.map_or(-1, |it| it.leader_epoch))
        .with_metadata(Some(text(commit.map_or("", |it| &it.metadata))))
        .with_error_code(context.code(&found))
}
