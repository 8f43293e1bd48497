//! Moving replicas and leaders, and retiring nodes.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use kafka_protocol::messages::alter_partition_reassignments_request::ReassignableTopic;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, BrokerId,
    ElectLeadersRequest, ElectLeadersResponse, ListPartitionReassignmentsRequest,
    ListPartitionReassignmentsResponse, TopicName, UnregisterBrokerRequest,
    UnregisterBrokerResponse,
};

use super::topics::{invalid, nodes, plan_audited};
use crate::cluster::{Elected, Metadata, Planner, Topic};
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode, METADATA_TOPIC, NodeId};
use crate::security::{Operation, Resource};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

pub async fn alter_partition_reassignments(
    context: &Context,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let may_resize = request.allow_replication_factor_change;
    let plan = |metadata: &Metadata, planner: &mut Planner, asked: &ReassignableTopic| {
        let results = asked.partitions.iter().map(|partition| {
            let (index, replicas) = (partition.partition_index, partition.replicas.as_deref());
            let topic = metadata.topic(&asked.name)?;
            planner.reassign(topic, index, replicas.map(nodes), may_resize)
        });
        results.collect::<Vec<_>>()
    };
    let planned = async {
        context.authorize(Operation::Alter, Resource::Cluster)?;
        let all = plan_audited(context, false, |metadata, planner| {
            Vec::from_iter(request.topics.iter().map(|it| plan(metadata, planner, it)))
        });
        all.await
    };
    let outcome = planned.await;
    let (code, message) = context.status(&outcome);
    let topics = request.topics.into_iter().zip(outcome.unwrap_or_default());
    let topics = topics.map(|(asked, results)| {
        let partitions = asked.partitions.iter().zip(results).map(|(asked, result)| {
            let (code, message) = context.status(&result);
            ReassignablePartitionResponse::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code)
                .with_error_message(message)
        });
        ReassignableTopicResponse::default()
            .with_partitions(partitions.collect())
            .with_name(asked.name)
    });
    AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(may_resize)
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(topics.collect())
}

/// The partitions that a request names, each once. With no list, all there are.
fn named<'a>(
    metadata: &'a Metadata,
    asked: Option<impl Iterator<Item = (&'a str, &'a [i32])>>,
) -> BTreeMap<&'a str, BTreeSet<i32>> {
    let Some(asked) = asked else {
        let all = metadata.topics();
        return all.map(|it| (&*it.name, it.indexes().collect())).collect();
    };
    let mut named = BTreeMap::<_, BTreeSet<_>>::new();
    asked.for_each(|(name, indexes)| named.entry(name).or_default().extend(indexes));
    named
}

pub async fn list_partition_reassignments(
    context: &Context,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    let allowed = context.authorize(Operation::Describe, Resource::Cluster);
    let (code, message) = context.status(&allowed);
    let response = ListPartitionReassignmentsResponse::default()
        .with_error_code(code)
        .with_error_message(message);
    if allowed.is_err() {
        return response;
    }
    let metadata = context.cluster().metadata();
    let asked = request.topics.as_ref();
    let asked = asked.map(|all| all.iter().map(|it| (&**it.name, &it.partition_indexes[..])));
    let topics = named(&metadata, asked).into_iter();
    let topics = topics.filter_map(|(name, indexes)| {
        let topic = metadata.topic(name).ok()?;
        let moving: Vec<_> = indexes.iter().filter_map(|i| ongoing(topic, *i)).collect();
        let listed = OngoingTopicReassignment::default().with_name(TopicName(text(name)));
        (!moving.is_empty()).then(|| listed.with_partitions(moving))
    });
    response.with_topics(topics.collect())
}

fn ongoing(topic: &Topic, index: i32) -> Option<OngoingPartitionReassignment> {
    let placement = topic.placement(index).ok()?;
    let moving = placement.moving.as_ref()?;
    let without = |nodes: &[NodeId], left_out: &[NodeId]| {
        let kept = nodes.iter().filter(|node| !left_out.contains(node));
        kept.map(|node| BrokerId(node.0)).collect()
    };
    let listed = OngoingPartitionReassignment::default()
        .with_partition_index(index)
        .with_replicas(without(&moving.holders, &[]))
        .with_adding_replicas(without(&placement.replicas, &moving.from))
        .with_removing_replicas(without(&moving.holders, &placement.replicas));
    Some(listed)
}

pub async fn elect_leaders(
    context: &Context,
    request: ElectLeadersRequest,
) -> ElectLeadersResponse {
    let allowed = context.authorize(Operation::Alter, Resource::Cluster);
    let allowed = allowed.and(match request.election_type {
        PREFERRED | UNCLEAN => Ok(()),
        _ => Err(invalid("The type of election is unknown")),
    });
    let (cluster, metadata) = (context.cluster(), context.cluster().metadata());
    let asked = request.topic_partitions.as_ref();
    let is_for_all = asked.is_none();
    let asked = asked.map(|all| all.iter().map(|it| (&**it.topic, &it.partitions[..])));
    let topics = named(&metadata, asked);
    let is_known = |(name, indexes): (&&str, &BTreeSet<i32>)| {
        let topic = metadata.topic(name);
        topic.is_ok_and(|topic| indexes.iter().any(|&it| topic.placement(it).is_ok()))
    };
    let is_unclean = allowed.is_ok() && request.election_type == UNCLEAN;
    let restored = match is_unclean && (is_for_all || topics.iter().any(is_known)) {
        true => restore_metadata(context).await,
        false => Ok(()),
    };
    let elect = async |name, index| {
        allowed.clone()?;
        let topic = metadata.topic(name)?;
        restored.clone()?;
        if request.election_type == PREFERRED {
            return cluster.elect_preferred(topic, index).await;
        }
        let elected = cluster.elect_unclean(topic, index).await;
        audit_election(context, topic.partition_name(index), elected)
    };
    let topics = topics.into_iter();
    let topics = topics.filter(|_| allowed.is_ok() || !is_for_all);
    let topics = topics.map(async |(name, indexes)| {
        let outcomes = join_all(indexes.iter().map(|index| elect(name, *index))).await;
        let is_told = |(_, outcome): &(i32, Result<(), ApiError>)| {
            let code = outcome.as_ref().err().map(|error| error.code);
            !is_for_all || code != Some(ErrorCode::ElectionNotNeeded)
        };
        let results = indexes.into_iter().zip(outcomes).filter(is_told);
        let results = results.map(|(index, outcome)| {
            let (code, message) = context.status(&outcome);
            PartitionResult::default()
                .with_partition_id(index)
                .with_error_code(code)
                .with_error_message(message)
        });
        ReplicaElectionResult::default()
            .with_topic(TopicName(text(name)))
            .with_partition_result(results.collect())
    });
    let results = join_all(topics).await;
    // Version 0 has no field for it.
    let code = (context.version > 0).then(|| context.status(&allowed).0);
    ElectLeadersResponse::default()
        .with_error_code(code.unwrap_or(0))
        .with_replica_election_results(results)
}

/// Without a leader of the metadata no node can open a replica, and no producer can get an id.
async fn restore_metadata(context: &Context) -> Result<(), ApiError> {
    let elected = context.cluster().elect_unclean_controller().await;
    match audit_election(context, format!("{METADATA_TOPIC}-0"), elected) {
        Ok(()) => context.cluster().skip_lost_metadata().await,
        Err(error) if error.code == ErrorCode::ElectionNotNeeded => Ok(()),
        Err(error) => Err(error),
    }
}

/// An election that timed out may yet take effect, so it is noted too.
fn audit_election(
    context: &Context,
    partition: impl ToString,
    outcome: Result<Elected, ApiError>,
) -> Result<(), ApiError> {
    let detail = match &outcome {
        Ok(Elected { node, end_offset }) => format!("leader={node} end_offset={end_offset}"),
        Err(error) if error.code == ErrorCode::RequestTimedOut => error.message.to_string(),
        Err(_) => return outcome.map(drop),
    };
    context.audit_change("unclean_election", partition, detail);
    outcome.map(drop)
}

pub async fn unregister_broker(
    context: &Context,
    request: UnregisterBrokerRequest,
) -> UnregisterBrokerResponse {
    let node = NodeId(request.broker_id.0);
    let retire = async {
        context.authorize(Operation::Alter, Resource::Cluster)?;
        let planned = context
            .cluster()
            .plan_topics(false, |metadata, planner| planner.retire(metadata, node));
        planned.await??;
        context.audit_change("retire_node", node, String::new());
        Ok(())
    };
    let (code, message) = context.status(&retire.await);
    UnregisterBrokerResponse::default()
        .with_error_code(code)
        .with_error_message(message)
}
