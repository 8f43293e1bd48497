//! CreateTopics, CreatePartitions and DeleteTopics. Each request is one change of the metadata.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest,
    CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;

use super::alter_configs::required_value;
use super::describe_configs::source_code;
use super::trail::TopicLine;
use super::{Context, text};
use crate::cluster::{Change, Layout, Metadata, Planner, Topic, TopicRecord};
use crate::model::{
    ApiError, ErrorCode, NodeId, SETTINGS, TopicConfig, TopicId, is_internal_topic,
};
use crate::security::{Operation, Resource};

/// The response repeats every config of every topic, so this bounds its size.
const MAX_TOPICS_PER_REQUEST: usize = 5_000;

/// Keeps the first of the items with the same key, each with an error if it had a twin.
pub fn refuse_duplicates<T, K: Hash + Eq>(
    items: Vec<T>,
    key: impl Fn(&T) -> K,
) -> Vec<(T, Result<(), ApiError>)> {
    let (mut places, mut unique) = (HashMap::new(), Vec::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(unique.len());
        match unique.get_mut(place) {
            Some((_, verdict)) => *verdict = Err(invalid("It is listed twice in the request")),
            None => unique.push((item, Ok(()))),
        }
    }
    unique
}

/// Plans each of `items`, and stores them together. If that fails, each gets the error.
pub async fn plan_each<T, R>(
    context: &Context,
    validate_only: bool,
    items: &[(T, Result<(), ApiError>)],
    plan: impl Fn(&Metadata, &mut Planner, &T) -> Result<R, ApiError>,
) -> Vec<Result<R, ApiError>> {
    let planned = plan_audited(context, validate_only, |metadata, planner| {
        let plan = |(item, verdict): &(T, Result<_, _>)| {
            verdict.clone().and_then(|()| plan(metadata, planner, item))
        };
        items.iter().map(plan).collect()
    });
    let fail_all = |error: ApiError| items.iter().map(|_| Err(error.clone())).collect();
    planned.await.unwrap_or_else(fail_all)
}

/// [`Cluster::plan_topics`](crate::cluster::Cluster::plan_topics), with a line for each topic changed.
pub async fn plan_audited<R>(
    context: &Context,
    validate_only: bool,
    mut plan: impl FnMut(&Metadata, &mut Planner) -> R,
) -> Result<R, ApiError> {
    let planned = context
        .cluster()
        .plan_topics(validate_only, |metadata, planner| {
            let value = plan(metadata, planner);
            let changes = planner.changes().iter().filter(|_| !validate_only);
            (
                value,
                changes
                    .filter_map(|it| TopicLine::of(metadata, it))
                    .collect(),
            )
        });
    let (value, lines) = planned.await?;
    context.audit_topics(lines);
    Ok(value)
}

pub fn invalid(message: &'static str) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

pub fn authorize_creation(context: &Context, name: &str) -> Result<(), ApiError> {
    match context.may(Operation::Create, Resource::Cluster) {
        true => Ok(()),
        false => context.authorize(Operation::Create, Resource::Topic(name)),
    }
}

pub fn nodes(brokers: &[BrokerId]) -> Vec<NodeId> {
    brokers.iter().map(|broker| NodeId(broker.0)).collect()
}

pub async fn create_topics(
    context: &Context,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let topics = refuse_duplicates(request.topics, |topic| topic.name.clone());
    let outcomes = plan_each(
        context,
        request.validate_only,
        &topics,
        |_, planner, topic| {
            authorize_creation(context, &topic.name)?;
            if topics.len() > MAX_TOPICS_PER_REQUEST {
                let message =
                    format!("One request may create at most {MAX_TOPICS_PER_REQUEST} topics");
                return Err(ApiError::new(ErrorCode::PolicyViolation, message));
            }
            if is_internal_topic(&topic.name) {
                return Err(invalid("The broker creates its internal topics itself"));
            }
            let mut config = TopicConfig::new();
            for pair in &topic.configs {
                config.set(&pair.name, required_value(&pair.name, &pair.value)?)?;
            }
            planner.create(&topic.name, layout(topic)?, config)
        },
    )
    .await;
    let results = topics.into_iter().zip(outcomes);
    let results = results.map(|((topic, _), outcome)| {
        let (code, message) = context.status(&outcome);
        let result = outcome.map(|record| describe_created(context, &record));
        let result = result.unwrap_or_default().with_name(topic.name);
        result.with_error_code(code).with_error_message(message)
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

fn layout(topic: &CreatableTopic) -> Result<Layout, ApiError> {
    let partitions = Some(topic.num_partitions).filter(|count| *count != -1);
    let replicas = Some(topic.replication_factor).filter(|count| *count != -1);
    if topic.assignments.is_empty() {
        return Ok(Layout::Spread {
            partitions,
            replicas,
        });
    }
    if partitions.is_some() || replicas.is_some() {
        return Err(invalid(
            "With an assignment, the number of partitions and the replication factor must be -1",
        ));
    }
    let mut assignments: Vec<_> = topic.assignments.iter().collect();
    assignments.sort_by_key(|assignment| assignment.partition_index);
    let indexes = assignments.iter().map(|a| a.partition_index);
    if !indexes.eq(0..assignments.len() as i32) {
        let message = "Assigned partitions must count up from 0, each once";
        return Err(ApiError::new(ErrorCode::InvalidReplicaAssignment, message));
    }
    let replicas = assignments.iter().map(|a| nodes(&a.broker_ids));
    Ok(Layout::Assigned(replicas.collect()))
}

fn describe_created(context: &Context, record: &TopicRecord) -> CreatableTopicResult {
    let result = CreatableTopicResult::default().with_topic_id(record.id.0);
    if context.version < 5 {
        return result;
    }
    if !context.may(Operation::DescribeConfigs, Resource::Topic(&record.name)) {
        return result.with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.code());
    }
    let configs = SETTINGS.iter().map(|setting| {
        let defaults = &context.front.config.topic_defaults;
        let (value, source) = record.config.effective(setting, defaults);
        CreatableTopicConfigs::default()
            .with_name(StrBytes::from_static_str(setting.name))
            .with_value(value.map(text))
            .with_config_source(source_code(source))
    });
    let replicas = record.partitions.first().map_or(0, |p| p.replicas.len());
    result
        .with_num_partitions(record.partitions.len() as i32)
        .with_replication_factor(replicas as i16)
        .with_configs(Some(configs.collect()))
}

pub async fn create_partitions(
    context: &Context,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let topics = refuse_duplicates(request.topics, |topic| topic.name.clone());
    let grow = |metadata: &Metadata, planner: &mut Planner, asked: &CreatePartitionsTopic| {
        let topic = context.topic(metadata, Operation::Alter, &asked.name)?;
        let assigned = asked.assignments.as_ref();
        let assigned = assigned.map(|all| all.iter().map(|a| nodes(&a.broker_ids)).collect());
        planner.grow(topic, asked.count, assigned)
    };
    let outcomes = plan_each(context, request.validate_only, &topics, grow).await;
    let results = topics.into_iter().zip(outcomes);
    let results = results.map(|((topic, _), outcome)| {
        let (code, message) = context.status(&outcome);
        CreatePartitionsTopicResult::default()
            .with_name(topic.name)
            .with_error_code(code)
            .with_error_message(message)
    });
    CreatePartitionsResponse::default().with_results(results.collect())
}

pub async fn delete_topics(
    context: &Context,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let by_name = request.topic_names.into_iter();
    let by_name = by_name.map(|name| DeleteTopicState::default().with_name(Some(name)));
    let asked = by_name.chain(request.topics).collect();
    let asked = refuse_duplicates(asked, |topic| (topic.name.clone(), topic.topic_id));
    let deleted = context.cluster().update(|metadata| {
        let mut names = HashSet::new();
        let outcomes = asked.iter().map(|(asked, verdict)| {
            let topic = verdict
                .clone()
                .and_then(|()| deletable(context, metadata, asked))?;
            names.insert(topic.name.to_string());
            Ok(topic)
        });
        let outcomes: Vec<_> = outcomes.collect();
        Ok((
            names.into_iter().map(Change::DeleteTopic).collect(),
            outcomes,
        ))
    });
    let fail_all = |error| vec![Err(error); asked.len()];
    let outcomes = deleted.await.unwrap_or_else(fail_all);
    let results = asked.into_iter().zip(outcomes);
    let results = results.map(|((asked, _), outcome)| {
        let (code, message) = context.status(&outcome);
        let (name, id) = match outcome {
            Ok(topic) => {
                context.audit_change("delete_topic", &topic.name, format!("id={}", topic.id));
                (Some(TopicName(text(&topic.name))), topic.id.0)
            }
            Err(_) => (asked.name, asked.topic_id),
        };
        DeletableTopicResult::default()
            .with_name(name)
            .with_topic_id(id)
            .with_error_code(code)
            .with_error_message(message)
    });
    DeleteTopicsResponse::default().with_responses(results.collect())
}

fn deletable(
    context: &Context,
    metadata: &Metadata,
    asked: &DeleteTopicState,
) -> Result<Arc<Topic>, ApiError> {
    let topic = match (&asked.name, asked.topic_id.is_nil()) {
        (Some(name), true) => context.topic(metadata, Operation::Describe, name)?,
        (None, false) => metadata.topic_by_id(TopicId(asked.topic_id))?,
        _ => return Err(invalid("Give a topic's name or its id, and not both")),
    };
    context.authorize(Operation::Delete, Resource::Topic(&topic.name))?;
    match topic.is_internal() {
        true => Err(invalid("An internal topic cannot be deleted")),
        false => Ok(topic.clone()),
    }
}
