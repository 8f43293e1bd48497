//! CreateTopics, CreatePartitions and DeleteTopics.
//!
//! A request is checked item by item, and what passes is stored in waves of one change each.

use std::collections::{BTreeMap, HashMap};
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

use super::bulk::{WAVE, count_mentions};
use super::describe_configs::source_code;
use super::draft::Draft;
use super::transport::Close;
use super::{Context, text};
use crate::cluster::{Change, Layout, Metadata, Planner, Topic, TopicRecord};
use crate::model::{
    ApiError, ErrorCode, Excerpt, METADATA_TOPIC, NodeId, SETTINGS, TopicConfig, TopicId,
    is_internal_topic, validate_topic_name,
};
use crate::security::{Operation, Resource};
use crate::service::TopicLine;

/// The response repeats every config of every topic, so this bounds its size.
const MAX_TOPICS_PER_REQUEST: usize = 5_000;

/// Keeps the first of the items with the same key, each with an error if it had a twin.
async fn refuse_duplicates<T, K: Hash + Eq>(
    context: &Context,
    items: Vec<T>,
    key: impl Fn(&T) -> K,
) -> Vec<(T, Result<(), ApiError>)> {
    let (mut places, mut unique) = (HashMap::with_capacity(items.len()), Vec::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(unique.len());
        match unique.get_mut(place) {
            Some((_, verdict)) => *verdict = Err(listed_twice()),
            None => unique.push((item, Ok(()))),
        }
        context.pace().await;
    }
    unique
}

/// Has `store` act on the items that are no errors, a wave at a time, and give each one's outcome.
/// If it fails, each item of the wave gets the error.
async fn in_waves<T, R>(
    context: &Context,
    items: Vec<Result<T, ApiError>>,
    store: impl AsyncFn(&[&T]) -> Result<Vec<Result<R, ApiError>>, ApiError>,
) -> Vec<Result<R, ApiError>> {
    let mut outcomes = Vec::new();
    for wave in Vec::from_iter(items.iter().flatten()).chunks(WAVE) {
        match store(wave).await {
            Ok(stored) => outcomes.extend(stored),
            Err(error) => outcomes.extend(wave.iter().map(|_| Err(error.clone()))),
        }
        context.pace().await;
    }
    let mut outcomes = outcomes.into_iter();
    let outcome = |item: Result<T, _>| item.and_then(|_| outcomes.next().expect("its outcome"));
    context.collect(items.into_iter().map(outcome)).await
}

/// Plans and stores each of the items that are no errors.
pub async fn plan_each<T, R>(
    context: &Context,
    validate_only: bool,
    items: Vec<Result<T, ApiError>>,
    plan: impl Fn(&Metadata, &mut Planner, &T) -> Result<R, ApiError>,
) -> Vec<Result<R, ApiError>> {
    let store = async |wave: &[&T]| {
        let planned = plan_audited(context, validate_only, |metadata, planner| {
            Vec::from_iter(wave.iter().map(|item| plan(metadata, planner, item)))
        });
        planned.await
    };
    in_waves(context, items, store).await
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
    context.service().audit_topics(&context.caller, lines);
    Ok(value)
}

pub fn invalid(message: &'static str) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

pub fn listed_twice() -> ApiError {
    invalid("It is listed twice in the request")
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
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let topics = refuse_duplicates(context, request.topics, |topic| topic.name.clone()).await;
    let checked = topics.iter().map(|(topic, verdict)| {
        verdict.clone()?;
        if topic.name.as_str() == METADATA_TOPIC {
            return Err(invalid("The name of the metadata log is reserved"));
        }
        authorize_creation(context, &topic.name)?;
        if topics.len() > MAX_TOPICS_PER_REQUEST {
            let message = format!("One request may create at most {MAX_TOPICS_PER_REQUEST} topics");
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        check_new_name(context, &topic.name)?;
        Ok((&topic.name, first_config(context, topic)?, layout(topic)?))
    });
    let checked = context.collect(checked).await;
    let outcomes = plan_each(
        context,
        request.validate_only,
        checked,
        |_, planner, (name, config, layout)| planner.create(name, layout.clone(), config.clone()),
    );
    let results = topics.iter().zip(outcomes.await);
    let results = results.map(|((topic, _), outcome)| {
        let (code, message) = context.status(&outcome);
        let result = outcome.map(|record| describe_created(context, &record));
        let result = result.unwrap_or_default().with_name(topic.name.clone());
        result.with_error_code(code).with_error_message(message)
    });
    let response = |topics| CreateTopicsResponse::default().with_topics(topics);
    draft.list(response, results).await
}

/// It comes first, since a program that makes sure of a topic goes on if that exists already.
fn check_new_name(context: &Context, name: &str) -> Result<(), ApiError> {
    if context.cluster().metadata().topic(name).is_ok() {
        let message = format!("Topic '{name}' already exists.");
        return Err(ApiError::new(ErrorCode::TopicAlreadyExists, message));
    }
    if is_internal_topic(name) {
        return Err(invalid("The broker creates its internal topics itself"));
    }
    validate_topic_name(name)
}

/// Of a config that is listed twice, the last value counts.
fn first_config(context: &Context, topic: &CreatableTopic) -> Result<TopicConfig, ApiError> {
    let (mut values, mut config) = (BTreeMap::new(), TopicConfig::new());
    for pair in &topic.configs {
        let value = pair.value.as_deref().ok_or_else(|| {
            let message = format!("The config {} has a null value", Excerpt(&pair.name));
            ApiError::new(ErrorCode::InvalidConfig, message)
        })?;
        values.insert(pair.name.as_str(), value);
    }
    for (name, value) in values {
        config.set_over(name, value, &context.front.config.topic_defaults)?;
    }
    Ok(config)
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
            .with_value(Some(text(value.unwrap_or_default())))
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
    let topics = refuse_duplicates(context, request.topics, |topic| topic.name.clone()).await;
    let checked = topics.iter().map(|(asked, verdict)| {
        verdict.clone()?;
        context.topic(&context.cluster().metadata(), Operation::Alter, &asked.name)?;
        Ok(asked)
    });
    let grow = |metadata: &Metadata, planner: &mut Planner, asked: &&CreatePartitionsTopic| {
        let assigned = asked.assignments.as_ref();
        let assigned = assigned.map(|all| all.iter().map(|a| nodes(&a.broker_ids)).collect());
        planner.grow(metadata.topic(&asked.name)?, asked.count, assigned)
    };
    let checked = context.collect(checked).await;
    let outcomes = plan_each(context, request.validate_only, checked, grow).await;
    let results = topics.into_iter().zip(outcomes);
    let results = results.map(|((topic, _), outcome)| {
        let (code, message) = context.status(&outcome);
        CreatePartitionsTopicResult::default()
            .with_name(topic.name)
            .with_error_code(code)
            .with_error_message(message)
    });
    CreatePartitionsResponse::default().with_results(context.collect(results).await)
}

pub async fn delete_topics(
    context: &Context,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let by_name = request.topic_names.into_iter();
    let by_name = by_name.map(|name| DeleteTopicState::default().with_name(Some(name)));
    let asked = by_name.chain(request.topics).collect();
    let asked = refuse_duplicates(context, asked, |it| (it.name.clone(), it.topic_id)).await;
    let metadata = context.cluster().metadata();
    let found = asked.iter().map(|(asked, verdict)| {
        verdict.clone()?;
        deletable(context, &metadata, asked)
    });
    let found = context.collect(found).await;
    // One may be named both by its name and by its id.
    let mentions = count_mentions(context, found.iter().flatten().map(|topic| topic.id)).await;
    let once = |topic: Arc<Topic>| match mentions[&topic.id] {
        1 => Ok(topic),
        _ => Err(listed_twice()),
    };
    let found = found.into_iter().map(|it| it.and_then(once)).collect();
    let delete = async |wave: &[&Arc<Topic>]| {
        let deleted = context.cluster().update(|metadata| {
            let present = wave.iter().map(|it| metadata.topic_by_id(it.id).cloned());
            let present: Vec<_> = present.collect();
            let names = present.iter().flatten().map(|it| it.name.to_string());
            Ok((names.map(Change::DeleteTopic).collect(), present))
        });
        deleted.await
    };
    let results = asked
        .into_iter()
        .zip(in_waves(context, found, delete).await);
    let results = results.map(|((asked, _), outcome)| {
        // Another request was first. A client that gave the name knows nothing of ids.
        let outcome = outcome.map_err(|error| match error.code {
            ErrorCode::UnknownTopicId if asked.name.is_some() => {
                ApiError::new(ErrorCode::UnknownTopicOrPartition, "The topic is gone")
            }
            _ => error,
        });
        let (code, message) = context.status(&outcome);
        let (name, id) = match outcome {
            Ok(topic) => {
                context.audit_change("delete_topic", &topic.name, format!("id={}", topic.id));
                (Some(TopicName(text(&topic.name))), topic.id.0)
            }
            Err(_) => {
                let topic = metadata.topic_by_id(TopicId(asked.topic_id)).ok();
                let name = topic.map(|topic| &*topic.name);
                let name =
                    name.filter(|name| context.may(Operation::Describe, Resource::Topic(name)));
                (
                    asked.name.or(name.map(|name| TopicName(text(name)))),
                    asked.topic_id,
                )
            }
        };
        DeletableTopicResult::default()
            .with_name(name)
            .with_topic_id(id)
            .with_error_code(code)
            .with_error_message(message)
    });
    DeleteTopicsResponse::default().with_responses(context.collect(results).await)
}

fn deletable(
    context: &Context,
    metadata: &Metadata,
    asked: &DeleteTopicState,
) -> Result<Arc<Topic>, ApiError> {
    let authorize = |operation, name| match context.may(Operation::Delete, Resource::Cluster) {
        true => Ok(()),
        false => context.authorize(operation, Resource::Topic(name)),
    };
    let topic = match (&asked.name, asked.topic_id.is_nil()) {
        (Some(name), true) => {
            authorize(Operation::Describe, name)?;
            metadata.topic(name)?
        }
        (None, false) => metadata.topic_by_id(TopicId(asked.topic_id))?,
        _ => return Err(invalid("Give a topic's name or its id, and not both")),
    };
    authorize(Operation::Delete, &topic.name)?;
    match topic.is_internal() {
        true => Err(invalid("An internal topic cannot be deleted")),
        false => Ok(topic.clone()),
    }
}
