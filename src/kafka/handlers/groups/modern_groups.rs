//! The heartbeats and descriptions of consumer groups (KIP-848) and share groups (KIP-932).

use std::time::Duration;

use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse, GroupId, ShareGroupDescribeRequest, ShareGroupDescribeResponse,
    ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse, TopicName,
    consumer_group_describe_response, consumer_group_heartbeat_response,
    share_group_describe_response, share_group_heartbeat_response,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::group_admin::authorized_operations;
use crate::coordinator::groups::modern::{Kind, MemberDescription, Partitions};
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{PartitionKey, TopicId};
use crate::service::groups::{Described, HeartbeatRequest};

/// Each topic's id, with its indexes.
fn by_topic(keys: &[PartitionKey]) -> impl Iterator<Item = (Uuid, Vec<i32>)> {
    let runs = keys.chunk_by(|a, b| a.topic == b.topic);
    runs.map(|run| (run[0].topic.0, run.iter().map(|key| key.index).collect()))
}

async fn names<'a>(context: &Context, topics: &'a Option<Vec<TopicName>>) -> Option<Vec<&'a str>> {
    let names = topics.as_ref()?.iter().map(|name| name.as_str());
    Some(context.collect(names).await)
}

/// The two kinds have the same fields, in types of their own.
macro_rules! heartbeat_response {
    ($context:expr, $outcome:expr, $response:ident, $module:ident) => {{
        let (code, message) = $context.status(&$outcome);
        let response = $response::default()
            .with_error_code(code)
            .with_error_message(message);
        let topic = |(id, indexes)| {
            $module::TopicPartitions::default()
                .with_topic_id(id)
                .with_partitions(indexes)
        };
        let assignment = |keys: Vec<_>| {
            $module::Assignment::default()
                .with_topic_partitions(by_topic(&keys).map(topic).collect())
        };
        match $outcome {
            Err(_) => response,
            Ok(reply) => response
                .with_member_id(Some(text(&reply.member)))
                .with_member_epoch(reply.assigned.epoch)
                .with_heartbeat_interval_ms(reply.interval.as_millis().max(1) as i32)
                .with_assignment(reply.assigned.partitions.map(assignment)),
        }
    }};
}

pub async fn consumer_group_heartbeat(
    context: &Context,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let mut owned = Partitions::new();
    for topic in request.topic_partitions.iter().flatten() {
        for &index in &topic.partitions {
            let topic = TopicId(topic.topic_id);
            owned.insert(PartitionKey { topic, index });
            context.pace().await;
        }
    }
    let beat = HeartbeatRequest {
        // From version 1 a member chooses its own id.
        member: Some(request.member_id.as_str())
            .filter(|id| !id.is_empty() || context.version >= 1),
        epoch: request.member_epoch,
        instance: request.instance_id.as_deref(),
        rack: request.rack_id.as_deref(),
        rebalance_timeout: request
            .rebalance_timeout_ms
            .try_into()
            .ok()
            .map(Duration::from_millis),
        topics: names(context, &request.subscribed_topic_names).await,
        pattern: request.subscribed_topic_regex.as_deref(),
        assignor: request.server_assignor.as_deref(),
        owned: request.topic_partitions.is_some().then_some(owned),
    };
    let group = (Kind::Consumer, request.group_id.as_str());
    let outcome = context
        .service()
        .modern_heartbeat(&context.caller, group, beat)
        .await;
    heartbeat_response!(
        context,
        outcome,
        ConsumerGroupHeartbeatResponse,
        consumer_group_heartbeat_response
    )
}

pub async fn share_group_heartbeat(
    context: &Context,
    request: ShareGroupHeartbeatRequest,
) -> ShareGroupHeartbeatResponse {
    let beat = HeartbeatRequest {
        member: Some(&request.member_id),
        epoch: request.member_epoch,
        rack: request.rack_id.as_deref(),
        topics: names(context, &request.subscribed_topic_names).await,
        ..HeartbeatRequest::default()
    };
    let group = (Kind::Share, request.group_id.as_str());
    let outcome = context
        .service()
        .modern_heartbeat(&context.caller, group, beat)
        .await;
    heartbeat_response!(
        context,
        outcome,
        ShareGroupHeartbeatResponse,
        share_group_heartbeat_response
    )
}

/// Leaves out the topics that are deleted.
macro_rules! assignment {
    ($module:ident, $described:expr, $keys:expr) => {{
        let topic = |(id, indexes)| {
            let name = TopicName(text($described.topics.get(&TopicId(id))?));
            let topic = $module::TopicPartitions::default().with_topic_id(id);
            Some(topic.with_topic_name(name).with_partitions(indexes))
        };
        $module::Assignment::default()
            .with_topic_partitions(by_topic($keys).filter_map(topic).collect())
    }};
}

/// The fields that the members of both kinds have.
macro_rules! member {
    ($module:ident, $described:expr, $member:expr) => {{
        let profile = &$member.profile;
        $module::Member::default()
            .with_member_id(text(&$member.id))
            .with_rack_id(profile.rack.as_deref().map(text))
            .with_member_epoch($member.epoch)
            .with_client_id(text(&profile.client_id))
            .with_client_host(text(&profile.client_host))
            .with_subscribed_topic_names(
                profile
                    .topics
                    .iter()
                    .map(|it| TopicName(text(it)))
                    .collect(),
            )
            .with_assignment(assignment!($module, $described, &$member.assigned))
    }};
}

macro_rules! describe {
    ($name:ident($request:ident) -> $response:ident, $module:ident, $kind:expr, $member:expr) => {
        pub async fn $name(
            context: &Context,
            request: $request,
            draft: &mut Draft<'_>,
        ) -> Result<(), Close> {
            let response = |groups| $response::default().with_groups(groups);
            let rest = draft.open(request.group_ids.len(), response).await?;
            for id in &request.group_ids {
                let outcome = context
                    .service()
                    .describe_modern_group(&context.caller, ($kind, id))
                    .await;
                let (code, message) = context.status(&outcome);
                let group = $module::DescribedGroup::default().with_group_id(GroupId::clone(id));
                let Ok(described) = outcome else {
                    draft
                        .push(&group.with_error_code(code).with_error_message(message))
                        .await?;
                    continue;
                };
                let mut group = group
                    .with_group_state(StrBytes::from_static_str(described.group.state))
                    .with_group_epoch(described.group.epoch)
                    .with_assignment_epoch(described.group.target_epoch)
                    .with_assignor_name(described.group.assignor.into());
                if request.include_authorized_operations {
                    group.authorized_operations = authorized_operations(context, id);
                }
                let members = described
                    .group
                    .members
                    .iter()
                    .map(|it| $member(&described, it));
                draft
                    .list(|members| group.clone().with_members(members), members)
                    .await?;
            }
            draft.close(rest).await
        }
    };
}

fn consumer(
    described: &Described,
    member: &MemberDescription,
) -> consumer_group_describe_response::Member {
    let profile = &member.profile;
    member!(consumer_group_describe_response, described, member)
        .with_instance_id(profile.instance.as_deref().map(text))
        .with_subscribed_topic_regex(Some(text(profile.pattern.as_deref().unwrap_or_default())))
        .with_target_assignment(assignment!(
            consumer_group_describe_response,
            described,
            &member.target
        ))
        .with_member_type(profile.classic.is_none().into())
}

fn worker(
    described: &Described,
    member: &MemberDescription,
) -> share_group_describe_response::Member {
    member!(share_group_describe_response, described, member)
}

describe!(
    consumer_group_describe(ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse,
    consumer_group_describe_response, Kind::Consumer, consumer
);
describe!(
    share_group_describe(ShareGroupDescribeRequest) -> ShareGroupDescribeResponse,
    share_group_describe_response, Kind::Share, worker
);
