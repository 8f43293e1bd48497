//! CreateTopics, CreatePartitions and DeleteTopics.

use std::collections::HashMap;
use std::hash::Hash;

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

use crate::cluster::{Layout, TopicRecord};
use crate::kafka::handlers::configs::describe_configs::source_code;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode, NodeId, TopicId};
use crate::service::{NewPartitions, NewTopic, TopicSelector, invalid, listed_twice};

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

pub fn broker_ids(nodes: &[NodeId]) -> Vec<BrokerId> {
    nodes.iter().map(|node| BrokerId(node.0)).collect()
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
    let asked = topics.iter().map(|(topic, verdict)| {
        verdict.clone()?;
        let configs = topic.configs.iter();
        Ok(NewTopic {
            name: &topic.name,
            configs: configs
                .map(|it| (it.name.as_str(), it.value.as_deref()))
                .collect(),
            layout: layout(topic),
        })
    });
    let outcomes = context
        .service()
        .create_topics(&context.caller, asked, request.validate_only);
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
    let Some(configs) = context
        .service()
        .configs_of_new_topic(&context.caller, record)
    else {
        return result.with_topic_config_error_code(ErrorCode::TopicAuthorizationFailed.code());
    };
    let configs = configs.into_iter().map(|entry| {
        CreatableTopicConfigs::default()
            .with_name(StrBytes::from_static_str(entry.name))
            .with_value(Some(entry.value.into()))
            .with_config_source(source_code(entry.source))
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
    let asked = topics.iter().map(|(asked, verdict)| {
        verdict.clone()?;
        let assigned = asked.assignments.as_ref();
        Ok(NewPartitions {
            topic: &asked.name,
            total: asked.count,
            assigned: assigned.map(|all| all.iter().map(|a| nodes(&a.broker_ids)).collect()),
        })
    });
    let outcomes = context
        .service()
        .create_partitions(&context.caller, asked, request.validate_only)
        .await;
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
    let (service, caller) = (context.service(), &context.caller);
    let selectors = asked.iter().map(|(asked, verdict)| {
        verdict.clone()?;
        match (&asked.name, asked.topic_id.is_nil()) {
            (Some(name), true) => Ok(TopicSelector::Name(name)),
            (None, false) => Ok(TopicSelector::Id(TopicId(asked.topic_id))),
            _ => Err(invalid("Give a topic's name or its id, and not both")),
        }
    });
    let selectors = context.collect(selectors).await;
    let outcomes = service.delete_topics(caller, &selectors).await;
    let results = asked.iter().zip(outcomes).map(|((asked, _), outcome)| {
        let (code, message) = context.status(&outcome);
        let (name, id) = match outcome {
            Ok(topic) => (Some(TopicName(text(&topic.name))), topic.id.0),
            Err(_) => {
                let name = service.topic_name(caller, &metadata, TopicId(asked.topic_id));
                let name = name.map(|name| TopicName(text(name)));
                (asked.name.clone().or(name), asked.topic_id)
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
