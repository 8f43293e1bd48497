//! DescribeConfigs and ListConfigResources.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult as Entry, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    DescribeConfigsRequest, DescribeConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse, list_config_resources_response,
};
use kafka_protocol::protocol::StrBytes;

use crate::kafka::Context;
use crate::kafka::handlers::records::log_dirs;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::model::{ApiError, ConfigSource, ErrorCode, Kind};
use crate::service::{ConfigEntry, ConfigResource, ConfigResourceType, invalid};

const RESOURCE_TYPES: [(i8, ConfigResourceType); 5] = [
    (2, ConfigResourceType::Topic),
    (4, ConfigResourceType::Broker),
    (8, ConfigResourceType::BrokerLogger),
    (16, ConfigResourceType::ClientMetrics),
    (32, ConfigResourceType::Group),
];

pub fn config_resource(code: i8, name: &str) -> Result<ConfigResource<'_>, ApiError> {
    let known = RESOURCE_TYPES.into_iter().find(|it| it.0 == code);
    let (_, kind) = known.ok_or_else(|| invalid("The type of the resource is unknown"))?;
    Ok(ConfigResource { kind, name })
}

pub async fn list_config_resources(
    context: &Context,
    request: ListConfigResourcesRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let codes = &request.resource_types;
    let is_asked = |(code, kind): &(i8, _)| match context.version {
        0 => *kind == ConfigResourceType::ClientMetrics,
        _ => codes.is_empty() || codes.contains(code),
    };
    let kinds = RESOURCE_TYPES.into_iter().filter(is_asked).map(|it| it.1);
    let kinds = match codes.iter().all(|code| config_resource(*code, "").is_ok()) {
        true => Ok(kinds.collect()),
        false => Err(ApiError::new(
            ErrorCode::UnsupportedVersion,
            "A type of resource is unknown",
        )),
    };
    let listed = context
        .service()
        .list_config_resources(&context.caller, kinds)
        .await;
    let response =
        ListConfigResourcesResponse::default().with_error_code(context.status(&listed).0);
    let resources = listed.unwrap_or_default().into_iter().map(|(kind, name)| {
        let code = RESOURCE_TYPES.into_iter().find(|it| it.1 == kind);
        list_config_resources_response::ConfigResource::default()
            .with_resource_name(name.into())
            .with_resource_type(code.map_or(0, |it| it.0))
    });
    draft
        .list(|all| response.clone().with_config_resources(all), resources)
        .await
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
    let keys = resource.configuration_keys.iter().flatten();
    let resource = config_resource(resource.resource_type, &resource.resource_name)?;
    let entries = context
        .service()
        .describe_configs(&context.caller, resource)?;
    let keys = context
        .caller
        .count_mentions(keys.map(StrBytes::as_str))
        .await;
    let is_asked = |entry: &ConfigEntry| keys.is_empty() || keys.contains_key(entry.name);
    let mut entries: Vec<_> = entries.into_iter().filter(is_asked).map(entry).collect();
    if resource.kind == ConfigResourceType::Topic && keys.contains_key(log_dirs::PARTITIONS_CONFIG)
    {
        entries.extend(log_dirs::partition_entries(context, resource.name).await?);
    }
    Ok(entries)
}

fn entry(config: ConfigEntry) -> Entry {
    let synonyms = config.synonyms.into_iter().map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(StrBytes::from_static_str(synonym.name))
            .with_value(Some(synonym.value.into()))
            .with_source(source_code(synonym.source))
    });
    Entry::default()
        .with_name(StrBytes::from_static_str(config.name))
        .with_value(Some(config.value.into()))
        .with_read_only(config.is_read_only)
        .with_config_source(source_code(config.source))
        .with_synonyms(synonyms.collect())
        .with_config_type(type_code(config.kind))
        .with_documentation(config.documentation.map(StrBytes::from_static_str))
}

pub fn source_code(source: ConfigSource) -> i8 {
    match source {
        ConfigSource::Topic => 1,
        ConfigSource::OneBroker => 2,
        ConfigSource::AllBrokers => 3,
        ConfigSource::Broker => 4,
        ConfigSource::Default => 5,
        ConfigSource::Logger => 6,
        ConfigSource::Group => 8,
    }
}

pub fn type_code(kind: Kind) -> i8 {
    match kind {
        Kind::Boolean => 1,
        Kind::BooleanOr(_) => 2,
        Kind::OneOf(_) | Kind::OffsetReset | Kind::Text => 2,
        Kind::Int(..) => 3,
        Kind::Long(_) => 5,
        Kind::Ratio => 6,
        Kind::ListOf(_) | Kind::Replicas => 7,
    }
}
