//! Metadata, DescribeCluster and FindCoordinator: which broker has what.

use std::collections::HashSet;

use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, FindCoordinatorRequest,
    FindCoordinatorResponse, MetadataRequest, MetadataResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::topics::broker_ids;
use crate::cluster::Topic;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{ApiError, Endpoint, ErrorCode, NodeId, TopicId};
use crate::security::Operation::{self, *};
use crate::security::Resource;
use crate::service::{CoordinatorKey, PartitionView, TopicSelector, invalid};

pub const TOPIC_OPERATIONS: &[Operation] = &[
    Read,
    Write,
    Create,
    Delete,
    Alter,
    Describe,
    DescribeConfigs,
    AlterConfigs,
];
const CLUSTER_OPERATIONS: &[Operation] = &[
    Create,
    Alter,
    Describe,
    ClusterAction,
    DescribeConfigs,
    AlterConfigs,
    IdempotentWrite,
];
/// Stands for authorized operations that were not asked for.
const OMITTED: i32 = i32::MIN;

pub async fn metadata(
    context: &Context,
    request: MetadataRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let cluster = context.cluster();
    // Version 0 has no null, so there an empty list means all topics.
    let topics = request.topics.as_ref();
    let topics = topics.filter(|t| context.version > 0 || !t.is_empty());
    let mut seen = HashSet::with_capacity(topics.map_or(0, Vec::len));
    let asked = topics.into_iter().flatten();
    let asked = asked.map(|it| seen.insert((&it.name, it.topic_id)).then_some(it));
    let asked = Vec::from_iter(context.collect(asked).await.into_iter().flatten());
    let (service, caller) = (context.service(), &context.caller);
    let selectors = context.collect(asked.iter().map(|it| selector(it))).await;
    let refusals = match request.allow_auto_topic_creation {
        true => service.create_on_first_use(caller, &selectors).await,
        false => vec![None; asked.len()],
    };

    let metadata = cluster.metadata();
    let visible = match topics {
        None => service.visible_topics(caller, &metadata).await,
        Some(_) => Vec::new(),
    };
    if !cluster.has_majority() {
        // A client would go on asking the connection that it has.
        context.closing.set(Some(Close::CutOff));
    }
    let brokers = context.brokers().into_iter().map(|(node, endpoint)| {
        MetadataResponseBroker::default()
            .with_node_id(BrokerId(node.0))
            .with_host(endpoint.host.into())
            .with_port(endpoint.port.into())
            .with_rack(context.cluster().rack_of(node).map(Into::into))
    });
    let operations = cluster_operations(context, request.include_cluster_authorized_operations);
    let response = MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(text(&cluster.id())))
        .with_controller_id(BrokerId(cluster.controller().0))
        .with_cluster_authorized_operations(operations);
    let response = |topics| response.clone().with_topics(topics);
    let rest = draft.open(visible.len() + asked.len(), response).await?;
    let with_operations = request.include_topic_authorized_operations;
    for topic in visible {
        describe_topic(context, topic, with_operations, draft).await?;
    }
    for (asked, refusal) in asked.into_iter().zip(refusals) {
        let refusal = refusal.map(|code| ApiError::new(code, ""));
        let find = || service.describe_topic(caller, &metadata, selector(asked));
        match refusal.map_or_else(find, Err) {
            Ok(topic) => describe_topic(context, topic, with_operations, draft).await?,
            Err(error) => {
                let nameless = (context.version < 12).then(TopicName::default);
                let topic = MetadataResponseTopic::default()
                    .with_error_code(context.refuse(&error))
                    .with_topic_id(asked.topic_id)
                    .with_name(asked.name.clone().or(nameless));
                draft.push(&topic).await?;
            }
        }
    }
    draft.close(rest).await
}

/// An id, if there is one, takes the place of the name.
fn selector(asked: &MetadataRequestTopic) -> TopicSelector<'_> {
    match &asked.name {
        Some(name) if asked.topic_id.is_nil() => TopicSelector::Name(name),
        _ => TopicSelector::Id(TopicId(asked.topic_id)),
    }
}

async fn describe_topic(
    context: &Context,
    topic: &Topic,
    with_operations: bool,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let partitions = context.service().partition_views(topic, 0);
    let partitions = partitions.map(|view: PartitionView| {
        let mut response = MetadataResponsePartition::default()
            .with_partition_index(view.index)
            .with_replica_nodes(broker_ids(view.replicas));
        if context.version >= 5 {
            response.offline_replicas = broker_ids(&view.offline);
        }
        match view.leader {
            Ok((leader, epoch, in_sync)) => response
                .with_leader_id(BrokerId(leader.0))
                .with_leader_epoch(epoch.0)
                .with_isr_nodes(broker_ids(&in_sync)),
            Err(error) => response
                .with_error_code(context.refuse(&error))
                .with_leader_id(BrokerId(-1)),
        }
    });
    let operations = match with_operations {
        true => context.authorized_operations(TOPIC_OPERATIONS, Resource::Topic(&topic.name)),
        false => OMITTED,
    };
    let response = MetadataResponseTopic::default()
        .with_name(Some(TopicName(text(&topic.name))))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal())
        .with_topic_authorized_operations(operations);
    let response = |partitions| response.clone().with_partitions(partitions);
    draft.list(response, partitions).await
}

fn cluster_operations(context: &Context, is_asked: bool) -> i32 {
    match (
        is_asked,
        is_asked && context.may(Describe, Resource::Cluster),
    ) {
        (false, _) => OMITTED,
        (true, false) => 0,
        (true, true) => context.authorized_operations(CLUSTER_OPERATIONS, Resource::Cluster),
    }
}

pub async fn describe_cluster(
    context: &Context,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    let (cluster, response) = (context.cluster(), DescribeClusterResponse::default());
    let refusal = match request.endpoint_type {
        1 => None,
        2 => Some(ErrorCode::MismatchedEndpointType),
        _ => Some(ErrorCode::UnsupportedEndpointType),
    };
    if let Some(code) = refusal {
        let error = ApiError::new(code, "Only the endpoints of brokers can be described");
        return response
            .with_error_code(context.refuse(&error))
            .with_error_message(Some(text(&error.message)));
    }
    let brokers = context.brokers().into_iter().map(|(node, endpoint)| {
        DescribeClusterBroker::default()
            .with_broker_id(BrokerId(node.0))
            .with_host(endpoint.host.into())
            .with_port(endpoint.port.into())
            .with_rack(context.cluster().rack_of(node).map(Into::into))
    });
    let operations = cluster_operations(context, request.include_cluster_authorized_operations);
    response
        .with_cluster_id(text(&cluster.id()))
        .with_controller_id(BrokerId(cluster.controller().0))
        .with_brokers(brokers.collect())
        .with_cluster_authorized_operations(operations)
}

pub async fn find_coordinator(
    context: &Context,
    request: FindCoordinatorRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    if context.version < 4 {
        let found = describe_coordinator(context, request.key_type, request.key).await;
        let response = FindCoordinatorResponse::default()
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port);
        return draft.push(&response).await;
    }
    let response = |found| FindCoordinatorResponse::default().with_coordinators(found);
    let rest = draft.open(request.coordinator_keys.len(), response).await?;
    for key in request.coordinator_keys {
        let found = describe_coordinator(context, request.key_type, key).await;
        draft.push(&found).await?;
    }
    draft.close(rest).await
}

async fn describe_coordinator(context: &Context, key_type: i8, key: StrBytes) -> Coordinator {
    let outcome = coordinator(context, key_type, &key).await;
    let (code, message) = context.status(&outcome);
    let response = Coordinator::default()
        .with_key(key)
        .with_error_code(code)
        .with_error_message(message);
    match outcome {
        Ok((node, endpoint)) => response
            .with_node_id(BrokerId(node.0))
            .with_host(endpoint.host.into())
            .with_port(endpoint.port.into()),
        Err(_) => response.with_node_id(BrokerId(-1)).with_port(-1),
    }
}

async fn coordinator(
    context: &Context,
    key_type: i8,
    key: &str,
) -> Result<(NodeId, Endpoint), ApiError> {
    let key = match key_type {
        0 => CoordinatorKey::Group(key),
        1 => CoordinatorKey::Transaction(key),
        _ => return Err(invalid("Only groups and transactions have coordinators")),
    };
    let service = context.service();
    let leader = service.find_coordinator(&context.caller, key).await?;
    let broker = context.brokers().into_iter().find(|(id, _)| *id == leader);
    let message = "The coordinator's address is unknown";
    broker.ok_or_else(|| ApiError::new(ErrorCode::CoordinatorNotAvailable, message))
}
