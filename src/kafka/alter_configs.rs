//! AlterConfigs, which replaces all that is set on a topic, and IncrementalAlterConfigs.

use std::collections::HashSet;

use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::Context;
use super::describe_configs::{BROKER, TOPIC};
use super::topics::{invalid, plan_each, refuse_duplicates};
use crate::cluster::{Metadata, Planner, TopicRecord};
use crate::model::{ApiError, ErrorCode, Excerpt, TopicConfig};
use crate::security::{Operation, Resource};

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
    AlterConfigsResponse::default().with_responses(responses.collect())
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
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

async fn alter(
    context: &Context,
    asked: Vec<Alteration>,
    validate_only: bool,
) -> impl Iterator<Item = (Alteration, (i16, Option<StrBytes>))> {
    let asked = refuse_duplicates(asked, |asked| (asked.kind, asked.name.clone()));
    let outcomes = plan_each(
        context,
        validate_only,
        &asked,
        |metadata, planner, asked| plan(context, metadata, planner, asked),
    );
    let statuses = outcomes.await.into_iter().map(|o| context.status(&o));
    asked.into_iter().map(|(asked, _)| asked).zip(statuses)
}

fn plan(
    context: &Context,
    metadata: &Metadata,
    planner: &mut Planner,
    asked: &Alteration,
) -> Result<(), ApiError> {
    if asked.kind != TOPIC {
        context.authorize(Operation::AlterConfigs, Resource::Cluster)?;
        // Kafka's reassignment tool deletes its throttles when it is done, whether or not it set any.
        let only_deletes = asked
            .edits
            .iter()
            .all(|(operation, ..)| *operation == DELETE);
        if asked.kind == BROKER && !asked.replaces_all && only_deletes {
            return Ok(());
        }
        return Err(invalid(match asked.kind {
            BROKER => "A broker's configs are set when it starts, in its file or flags",
            _ => "Only the configs of topics can be altered",
        }));
    }
    let topic = context.topic(metadata, Operation::AlterConfigs, &asked.name)?;
    let defaults = TopicRecord::defaults(&topic.name, &context.front.config.topic_defaults);
    let mut config = match asked.replaces_all {
        true => TopicConfig::new(),
        false => topic.config.clone(),
    };
    let mut seen = HashSet::new();
    for (operation, name, value) in &asked.edits {
        if !seen.insert(name) {
            return Err(invalid("A config is listed twice"));
        }
        let value = || required_value(name, value);
        match *operation {
            SET => config.set(name, value()?)?,
            DELETE => config.unset(name)?,
            APPEND | SUBTRACT => {
                config.edit_list(name, value()?, *operation == APPEND, defaults)?
            }
            _ => return Err(invalid("The operation on a config is unknown")),
        }
    }
    planner.configure(topic, config)
}

pub fn required_value<'a>(name: &str, value: &'a Option<StrBytes>) -> Result<&'a str, ApiError> {
    value.as_deref().ok_or_else(|| {
        let message = format!("The config {} has a null value", Excerpt(name));
        ApiError::new(ErrorCode::InvalidConfig, message)
    })
}
