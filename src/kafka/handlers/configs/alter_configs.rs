//! AlterConfigs, which replaces all that is set on a resource, and IncrementalAlterConfigs.

use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::describe_configs::config_resource;
use crate::kafka::Context;
use crate::service::{ConfigAlteration, ConfigEdit, ConfigOperation, listed_twice};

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
    let named = asked.iter().map(|it| (it.kind, &it.name));
    let mentions = context.caller.count_mentions(named).await;
    let alterations = asked.iter().map(|it| {
        if mentions[&(it.kind, &it.name)] > 1 {
            return Err(listed_twice());
        }
        let edits = it.edits.iter().map(|(code, name, value)| ConfigEdit {
            operation: operation(*code),
            name,
            value: value.as_deref(),
        });
        Ok(ConfigAlteration {
            resource: config_resource(it.kind, &it.name)?,
            edits: edits.collect(),
            replaces_all: it.replaces_all,
        })
    });
    let outcomes = context
        .service()
        .alter_configs(&context.caller, alterations, validate_only);
    let statuses = outcomes.await.into_iter().map(|o| context.status(&o));
    asked.into_iter().zip(statuses)
}

fn operation(code: i8) -> ConfigOperation {
    match code {
        SET => ConfigOperation::Set,
        DELETE => ConfigOperation::Delete,
        APPEND => ConfigOperation::Append,
        SUBTRACT => ConfigOperation::Subtract,
        _ => ConfigOperation::Unknown,
    }
}
