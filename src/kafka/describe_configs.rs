//! DescribeConfigs, for topics and for this broker.

use std::collections::HashSet;

use kafka_protocol::messages::DescribeConfigsRequest;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult as Entry, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::protocol::buf::ByteBufMut;
use kafka_protocol::protocol::{Encodable, StrBytes};

use super::reply::put_length;
use super::topics::invalid;
use super::{Context, broker_configs, log_dirs, text};
use crate::cluster::TopicRecord;
use crate::model::{
    ApiError, ConfigSource, Kind, SETTINGS, Setting, TopicConfig, validate_topic_name,
};
use crate::security::{Operation, Resource};

pub const TOPIC: i8 = 2;
pub const BROKER: i8 = 4;

/// A response whose results are encoded one by one, since as structs they are five times the size.
pub struct Described {
    count: usize,
    results: anyhow::Result<Vec<u8>>,
}

impl Encodable for Described {
    fn encode<B: ByteBufMut>(&self, out: &mut B, version: i16) -> anyhow::Result<()> {
        let results = self.results.as_ref().map_err(|e| anyhow::anyhow!("{e}"))?;
        let (throttle_time_ms, is_flexible) = (0, version >= 4);
        out.put_i32(throttle_time_ms);
        put_length(out, self.count, is_flexible);
        out.put_slice(results);
        out.put_bytes(0, is_flexible.into());
        Ok(())
    }

    fn compute_size(&self, version: i16) -> anyhow::Result<usize> {
        let mut envelope = Vec::new();
        let results = Ok(Vec::new());
        Self { results, ..*self }.encode(&mut envelope, version)?;
        Ok(envelope.len() + self.results.as_ref().map_or(0, Vec::len))
    }
}

pub async fn describe_configs(context: &Context, mut request: DescribeConfigsRequest) -> Described {
    let mut seen = HashSet::new();
    let is_new =
        |r: &DescribeConfigsResource| seen.insert((r.resource_type, r.resource_name.clone()));
    request.resources.retain(is_new);
    Described {
        count: request.resources.len(),
        results: encode_results(context, &request).await,
    }
}

async fn encode_results(
    context: &Context,
    request: &DescribeConfigsRequest,
) -> anyhow::Result<Vec<u8>> {
    let mut out = Vec::new();
    for resource in &request.resources {
        let keys = resource.configuration_keys.as_deref().unwrap_or_default();
        let outcome = describe(context, resource, keys).await;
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
        result.encode(&mut out, context.version)?;
        context.pace().await;
    }
    Ok(out)
}

/// No `keys` means all of them.
async fn describe(
    context: &Context,
    resource: &DescribeConfigsResource,
    keys: &[StrBytes],
) -> Result<Vec<Entry>, ApiError> {
    let (name, config) = (resource.resource_name.as_str(), &context.front.config);
    let is_named = |name: &str| keys.iter().any(|key| key == name);
    let is_asked = |entry: &Entry| keys.is_empty() || is_named(&entry.name);
    if resource.resource_type != TOPIC {
        context.authorize(Operation::DescribeConfigs, Resource::Cluster)?;
        return match resource.resource_type {
            // The defaults for all brokers that were set through the API: none can be.
            BROKER if name.is_empty() => Ok(Vec::new()),
            BROKER if name.parse() == Ok(config.node_id.0) => {
                let entries = broker_configs::entries(config).into_iter();
                Ok(entries.filter(is_asked).collect())
            }
            BROKER => Err(invalid("A broker describes only its own configs")),
            _ => Err(invalid("Only topics and brokers have configs")),
        };
    }
    context.authorize(Operation::DescribeConfigs, Resource::Topic(name))?;
    validate_topic_name(name)?;
    let topic = context.cluster().metadata().topic(name)?.clone();
    let defaults = TopicRecord::defaults(name, &config.topic_defaults);
    let entries = SETTINGS.iter().map(|s| entry(s, &topic.config, defaults));
    let mut entries: Vec<_> = entries.filter(is_asked).collect();
    if is_named(log_dirs::PARTITIONS_CONFIG) {
        entries.extend(log_dirs::partition_entries(context, &topic).await?);
    }
    Ok(entries)
}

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
        .with_value(value.map(text))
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
