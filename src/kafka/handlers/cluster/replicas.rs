//! Moving replicas and leaders, and retiring nodes.

use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, ElectLeadersRequest,
    ElectLeadersResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse,
    TopicName, UnregisterBrokerRequest, UnregisterBrokerResponse,
};

use super::topics::{broker_ids, nodes};
use crate::kafka::{Context, text};
use crate::model::{ErrorCode, NodeId};
use crate::service::{Election, Move, Reassignment, invalid};

pub async fn alter_partition_reassignments(
    context: &Context,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let may_resize = request.allow_replication_factor_change;
    let asked = request.topics.iter().flat_map(|topic| {
        topic.partitions.iter().map(|it| Reassignment {
            topic: &topic.name,
            index: it.partition_index,
            replicas: it.replicas.as_deref().map(nodes),
        })
    });
    let service = context.service();
    let outcome = service.reassign(&context.caller, asked, may_resize).await;
    let (code, message) = context.status(&outcome);
    let mut response = AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_resize)
        .with_error_code(code)
        .with_error_message(message);
    let Ok(mut outcomes) = outcome.map(Vec::into_iter) else {
        return response;
    };
    for topic in request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes);
        let partitions = partitions.map(|(asked, outcome)| {
            let (code, message) = context.status(&outcome);
            ReassignablePartitionResponse::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code)
                .with_error_message(message)
        });
        let answer = ReassignableTopicResponse::default()
            .with_partitions(context.collect(partitions).await)
            .with_name(topic.name);
        response.responses.push(answer);
    }
    response
}

pub async fn list_partition_reassignments(
    context: &Context,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let (caller, metadata) = (&context.caller, context.cluster().metadata());
    let asked = request.topics.as_ref();
    let asked = asked.map(|all| all.iter().map(|it| (&**it.name, &it.partition_indexes[..])));
    let asked = caller.partition_set(&metadata, asked).await;
    let outcome = context.service().list_reassignments(caller, asked).await;
    let (code, message) = context.status(&outcome);
    let ongoing = |it: Move| {
        OngoingPartitionReassignment::default()
            .with_partition_index(it.index)
            .with_replicas(broker_ids(&it.replicas))
            .with_adding_replicas(broker_ids(&it.adding))
            .with_removing_replicas(broker_ids(&it.removing))
    };
    let mut topics = Vec::new();
    for (name, moves) in outcome.unwrap_or_default() {
        let moves = context.collect(moves.into_iter().map(ongoing)).await;
        let topic = OngoingTopicReassignment::default().with_name(TopicName(text(name)));
        topics.push(topic.with_partitions(moves));
    }
    ListPartitionReassignmentsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_topics(topics)
}

pub async fn elect_leaders(
    context: &Context,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let election = match request.election_type {
        0 => Ok(Election::Preferred),
        1 => Ok(Election::Unclean),
        _ => Err(invalid("The type of election is unknown")),
    };
    let (caller, metadata) = (&context.caller, context.cluster().metadata());
    let asked = request.topic_partitions.as_ref();
    let is_for_all = asked.is_none();
    let asked = asked.map(|all| all.iter().map(|it| (&**it.topic, &it.partitions[..])));
    let asked = caller.partition_set(&metadata, asked).await;
    let service = context.service();
    let held = service.elect_leaders(caller, election, &asked, is_for_all);
    let held = held.await;
    let mut response = ElectLeadersResponse::default();
    // Version 0 has no field for it.
    if context.version > 0 {
        response.error_code = context.status(&held).0;
    }
    let mut place = 0;
    for (name, indexes) in asked.into_iter().filter(|_| held.is_ok() || !is_for_all) {
        let mut result = ReplicaElectionResult::default().with_topic(TopicName(text(name)));
        for index in indexes {
            let outcome = held.as_ref().and_then(|all| all[place].as_ref());
            place += 1;
            if !is_for_all || outcome.err().map(|it| it.code) != Some(ErrorCode::ElectionNotNeeded)
            {
                let (code, message) = context.status(&outcome.map_err(Clone::clone));
                let partition = PartitionResult::default()
                    .with_partition_id(index)
                    .with_error_code(code)
                    .with_error_message(message);
                result.partition_result.push(partition);
            }
            context.pace().await;
        }
        response.replica_election_results.push(result);
        context.pace().await;
    }
    response
}

pub async fn unregister_broker(
    context: &Context,
    request: UnregisterBrokerRequest,
) -> UnregisterBrokerResponse {
    let node = NodeId(request.broker_id.0);
    let outcome = context.service().retire_node(&context.caller, node).await;
    let (code, message) = context.status(&outcome);
    UnregisterBrokerResponse::default()
        .with_error_code(code)
        .with_error_message(message)
}
