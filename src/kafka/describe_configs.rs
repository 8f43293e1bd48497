//! DescribeConfigs, for topics and for this broker.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult as Entry, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::StrBytes;

use super::bulk::count_mentions;
use super::draft::Draft;
use super::topics::invalid;
use super::transport::Close;
use super::{Context, broker_configs, log_dirs, text};
use crate::cluster::TopicRecord;
use crate::model::{
    ApiError, ConfigSource, Kind, SETTINGS, Setting, TopicConfig, validate_topic_name,
};
use crate::security::{Operation, Resource};

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;
const LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

/// Checks the name of a resource of the config APIs, and that the client may do `operation` to it.
pub fn admit(
    context: &Context,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), ApiError> {
    let guard = match kind {
        TOPIC => Resource::Topic(name),
        GROUP => Resource::Group(name),
        BROKER | LOGGER | CLIENT_METRICS => Resource::Cluster,
        _ => return Err(invalid("The type of the resource is unknown")),
    };
    context.authorize(operation, guard)?;
    match kind {
        TOPIC => validate_topic_name(name),
        // It stands for the defaults of all brokers.
        BROKER if name.is_empty() => Ok(()),
        _ if name.is_empty() => Err(invalid("The resource has no name")),
        BROKER | LOGGER if name.parse() != Ok(context.front.config.node_id.0) => {
            Err(invalid("A broker answers only for its own configs"))
        }
        _ => Ok(()),
    }
}

pub async fn describe_configs(
    context: &Context,
    request: DescribeConfigsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let response = |results| DescribeConfigsResponse::default().with_results(results);
    let rest = draft.open(request.resources.len(), response).await?;
    for resource in &request.resources {
        let outcome = describe(context, resource).await;
        let (code, message) = context.status(&outcome);
        let mut entries = outcome.unwrap_or_default();
        for entry in &mut entries {
            entry.synonyms.retain(|_| request.include_synonyms);
            entry
                .documentation
                .take_if(|_| !request.include_documentation);
        }
        let result = DescribeConfigsResult::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name.clone())
            .with_error_code(code)
            .with_error_message(message)
            .with_configs(entries);
        draft.push(&result).await?;
    }
    draft.close(rest).await
}

async fn describe(
    context: &Context,
    resource: &DescribeConfigsResource,
) -> Result<Vec<Entry>, ApiError> {
    let (kind, name) = (resource.resource_type, resource.resource_name.as_str());
    admit(context, Operation::DescribeConfigs, kind, name)?;
    let keys = resource
        .configuration_keys
        .as_deref()
        .unwrap_or_default()
        .iter();
    let keys = count_mentions(context, keys.map(StrBytes::as_str)).await;
    let is_asked = |entry: &Entry| keys.is_empty() || keys.contains_key(entry.name.as_str());
    let config = &context.front.config;
    if kind != TOPIC {
        // Of the other resources, only a broker by its id has any.
        let has_configs = kind == BROKER && !name.is_empty();
        let entries = has_configs.then(|| broker_configs::entries(config));
        return Ok(entries.into_iter().flatten().filter(is_asked).collect());
    }
    let topic = context.cluster().metadata().topic(name)?.clone();
    let defaults = TopicRecord::defaults(name, &config.topic_defaults);
    let entries = SETTINGS.iter().map(|s| entry(s, &topic.config, defaults));
    let mut entries: Vec<_> = entries.filter(is_asked).collect();
    if keys.contains_key(log_dirs::PARTITIONS_CONFIG) {
        entries.extend(log_dirs::partition_entries(context, &topic).await?);
    }
    Ok(entries)
}

/// Its value is never null, which tools take for a secret and cannot write back.
pub fn entry(setting: &Setting, config: &TopicConfig, defaults: &TopicConfig) -> Entry {
    let broker_name = setting.broker_name.unwrap_or(setting.name);
    let layers = [
        (setting.name, config.get(setting.name), ConfigSource::Topic),
        (
            broker_name,
            defaults.get(setting.name),
            ConfigSource::Broker,
        ),
        (broker_name, setting.default, ConfigSource::Default),
    ];
    let synonyms = layers.into_iter().filter_map(|(name, value, source)| {
        let synonym = DescribeConfigsSynonym::default()
            .with_name(StrBytes::from_static_str(name))
            .with_value(Some(text(value?)));
        Some(synonym.with_source(source_code(source)))
    });
    let (value, source) = config.effective(setting, defaults);
    Entry::default()
        .with_name(StrBytes::from_static_str(setting.name))
        .with_value(Some(text(value.unwrap_or_default())))
        .with_config_source(source_code(source))
        .with_synonyms(synonyms.collect())
        .with_config_type(type_code(setting.kind))
        .with_documentation(Some(StrBytes::from_static_str(setting.doc)))
}

/// An entry that no request can alter.
pub fn read_only(name: &str, kind: Kind, value: String, source: ConfigSource) -> Entry {
    let synonym = DescribeConfigsSynonym::default()
        .with_name(text(name))
        .with_value(Some(value.into()))
        .with_source(source_code(source));
    Entry::default()
        .with_name(synonym.name.clone())
        .with_value(synonym.value.clone())
        .with_read_only(true)
        .with_config_source(synonym.source)
        .with_config_type(type_code(kind))
        .with_documentation(None)
        .with_synonyms(vec![synonym])
}

pub fn source_code(source: ConfigSource) -> i8 {
    match source {
        ConfigSource::Topic => 1,
        ConfigSource::Broker => 4,
        ConfigSource::Default => 5,
    }
}

fn type_code(kind: Kind) -> i8 {
    match kind {
        Kind::Boolean => 1,
        Kind::OneOf(_) | Kind::Text => 2,
        Kind::Int(..) => 3,
        Kind::Long(_) => 5,
        Kind::Ratio => 6,
        Kind::ListOf(_) | Kind::Replicas => 7,
    }
}
