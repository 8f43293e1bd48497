//! AlterConfigs, which replaces all that is set on a topic, and IncrementalAlterConfigs.

use std::collections::HashSet;
use std::sync::Arc;

use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::bulk::count_mentions;
use super::describe_configs::{BROKER, TOPIC, admit};
use super::topics::{invalid, listed_twice, plan_each};
use super::{Context, broker_configs};
use crate::cluster::{Topic, TopicRecord};
use crate::model::{ApiError, ErrorCode, Excerpt, TopicConfig};
use crate::security::Operation;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// What either API asks of one resource.
struct Alteration {
    kind: i8,
    name: StrBytes,
    /// The operation, the config and the value.
    edits: Vec<(i8, StrBytes, Option<StrBytes>)>,
    replaces_all: bool,
}

pub async fn alter_configs(
    context: &Context,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    let asked = request.resources.into_iter().map(|resource| Alteration {
        kind: resource.resource_type,
        name: resource.resource_name,
        edits: Vec::from_iter(resource.configs.into_iter().map(|c| (SET, c.name, c.value))),
        replaces_all: true,
    });
    let outcomes = alter(context, asked.collect(), request.validate_only).await;
    let responses = outcomes.map(|(asked, (code, message))| {
        alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.kind)
            .with_resource_name(asked.name)
            .with_error_code(code)
            .with_error_message(message)
    });
    AlterConfigsResponse::default().with_responses(context.collect(responses).await)
}

pub async fn incremental_alter_configs(
    context: &Context,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let asked = request.resources.into_iter().map(|resource| {
        let edits = resource.configs.into_iter();
        Alteration {
            kind: resource.resource_type,
            name: resource.resource_name,
            edits: edits
                .map(|c| (c.config_operation, c.name, c.value))
                .collect(),
            replaces_all: false,
        }
    });
    let outcomes = alter(context, asked.collect(), request.validate_only).await;
    let responses = outcomes.map(|(asked, (code, message))| {
        incremental_alter_configs_response::AlterConfigsResourceResponse::default()
            .with_resource_type(asked.kind)
            .with_resource_name(asked.name)
            .with_error_code(code)
            .with_error_message(message)
    });
    IncrementalAlterConfigsResponse::default().with_responses(context.collect(responses).await)
}

async fn alter(
    context: &Context,
    asked: Vec<Alteration>,
    validate_only: bool,
) -> impl Iterator<Item = (Alteration, (i16, Option<StrBytes>))> {
    let mentions = count_mentions(context, asked.iter().map(|it| (it.kind, &it.name))).await;
    let checked = asked.iter().map(|it| match mentions[&(it.kind, &it.name)] {
        1 => Ok(check(context, it)?.map(|planned| (it, planned))),
        _ => Err(listed_twice()),
    });
    let checked = context.collect(checked).await;
    let outcomes = plan_each(context, validate_only, checked, |metadata, planner, it| {
        let Some((asked, (seen, config))) = it else {
            return Ok(());
        };
        let topic = metadata.topic(&asked.name)?;
        match Arc::ptr_eq(topic, seen) {
            true => planner.configure(topic, config.clone()),
            false => planner.configure(topic, edited(context, topic, asked)?),
        }
    });
    let statuses = outcomes.await.into_iter().map(|o| context.status(&o));
    asked.into_iter().zip(statuses)
}

/// Gives the topic as it is and the configs that it is to have, unless nothing is to be done.
fn check(
    context: &Context,
    asked: &Alteration,
) -> Result<Option<(Arc<Topic>, TopicConfig)>, ApiError> {
    admit(context, Operation::AlterConfigs, asked.kind, &asked.name)?;
    let mut seen = HashSet::new();
    for (operation, name, value) in &asked.edits {
        let fault = match *operation {
            _ if !seen.insert(name) => "is listed twice",
            SET | APPEND | SUBTRACT if value.is_none() => "has a null value",
            SET | APPEND | SUBTRACT | DELETE => continue,
            _ => "has an unknown operation",
        };
        let message = format!("The config {} {fault}", Excerpt(name));
        return Err(ApiError::new(ErrorCode::InvalidRequest, message));
    }
    if asked.kind != TOPIC {
        return check_unchanged(context, asked).map(|()| None);
    }
    let topic = context.cluster().metadata().topic(&asked.name)?.clone();
    let config = edited(context, &topic, asked)?;
    Ok(Some((topic, config)))
}

/// Only topics have configs that can change. But tools write back what they have read, and Kafka's
/// reassignment tool deletes its throttles when it is done, whether or not it set any.
fn check_unchanged(context: &Context, asked: &Alteration) -> Result<(), ApiError> {
    let in_force = match asked.kind == BROKER && !asked.name.is_empty() {
        true => broker_configs::entries(&context.front.config),
        false => Vec::new(),
    };
    let changes_nothing = asked.edits.iter().all(|(operation, name, value)| {
        let is_in_force = || {
            in_force
                .iter()
                .any(|it| (&it.name, &it.value) == (name, value))
        };
        *operation == DELETE || (*operation == SET && is_in_force())
    });
    changes_nothing
        .then_some(())
        .ok_or(invalid(match asked.kind {
            BROKER => "A broker's configs are set when it starts, in its file or flags",
            _ => "Only the configs of topics can be altered",
        }))
}

fn edited(context: &Context, topic: &Topic, asked: &Alteration) -> Result<TopicConfig, ApiError> {
    let defaults = TopicRecord::defaults(&topic.name, &context.front.config.topic_defaults);
    let mut config = match asked.replaces_all {
        true => TopicConfig::new(),
        false => topic.config.clone(),
    };
    for (operation, name, value) in &asked.edits {
        let value = value.as_deref().unwrap_or_default();
        match *operation {
            SET => config.set_over(name, value, defaults)?,
            DELETE => config.unset(name)?,
            _ => config.edit_list(name, value, *operation == APPEND, defaults)?,
        }
    }
    Ok(config)
}
