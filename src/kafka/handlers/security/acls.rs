//! CreateAcls, DescribeAcls and DeleteAcls.

use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::security::{Acl, AclFields, AclFilter};

/// A filter has the same fields in two of the requests.
macro_rules! filter {
    ($it:expr) => {
        AclFilter::parse(AclFields {
            resource: $it.resource_type_filter,
            name: $it.resource_name_filter.as_deref(),
            pattern: $it.pattern_type_filter,
            principal: $it.principal_filter.as_deref(),
            host: $it.host_filter.as_deref(),
            operation: $it.operation,
            permission: $it.permission_type,
        })
    };
}

pub async fn create_acls(context: &Context, request: CreateAclsRequest) -> CreateAclsResponse {
    let parsed = request.creations.iter().map(|it| {
        Acl::parse(AclFields {
            resource: it.resource_type,
            name: Some(&it.resource_name),
            pattern: it.resource_pattern_type,
            principal: Some(&it.principal),
            host: Some(&it.host),
            operation: it.operation,
            permission: it.permission_type,
        })
    });
    let parsed = context.collect(parsed).await;
    let created = context
        .service()
        .create_acls(&context.caller, parsed.iter().flatten())
        .await;
    let results = parsed.iter().map(|own| {
        let outcome = created.as_ref().and(own.as_ref()).map_err(Clone::clone);
        let (code, message) = context.status(&outcome);
        AclCreationResult::default()
            .with_error_code(code)
            .with_error_message(message)
    });
    CreateAclsResponse::default().with_results(context.collect(results).await)
}

pub async fn describe_acls(
    context: &Context,
    request: DescribeAclsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let found = context
        .service()
        .describe_acls(&context.caller, filter!(request))
        .await;
    let (code, message) = context.status(&found);
    let found = found.unwrap_or_default();
    let response = DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message);
    let runs = context
        .collect(found.chunk_by(|a, b| a.pattern == b.pattern))
        .await;
    let response = |resources| response.clone().with_resources(resources);
    let rest = draft.open(runs.len(), response).await?;
    for acls in runs {
        let entries = acls.iter().map(|Acl { entry, .. }| {
            AclDescription::default()
                .with_principal(text(&entry.principal))
                .with_host(text(&entry.host))
                .with_operation(entry.operation as i8)
                .with_permission_type(entry.permission as i8)
        });
        let pattern = &acls[0].pattern;
        let resource = DescribeAclsResource::default()
            .with_resource_type(pattern.resource as i8)
            .with_resource_name(text(&pattern.name))
            .with_pattern_type(pattern.kind as i8);
        draft
            .list(|acls| resource.clone().with_acls(acls), entries)
            .await?;
    }
    draft.close(rest).await
}

pub async fn delete_acls(
    context: &Context,
    request: DeleteAclsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let filters = request.filters.iter().map(|it| filter!(it));
    let outcome = context
        .service()
        .delete_acls(&context.caller, filters)
        .await;
    let response = |results| DeleteAclsResponse::default().with_filter_results(results);
    let rest = draft.open(request.filters.len(), response).await?;
    for at in 0..request.filters.len() {
        let found = outcome.as_ref().and_then(|matches| matches[at].as_deref());
        let found = found.map_err(Clone::clone);
        let (code, message) = context.status(&found);
        let acls = found
            .unwrap_or_default()
            .iter()
            .map(|Acl { pattern, entry }| {
                DeleteAclsMatchingAcl::default()
                    .with_error_message(None)
                    .with_resource_type(pattern.resource as i8)
                    .with_resource_name(text(&pattern.name))
                    .with_pattern_type(pattern.kind as i8)
                    .with_principal(text(&entry.principal))
                    .with_host(text(&entry.host))
                    .with_operation(entry.operation as i8)
                    .with_permission_type(entry.permission as i8)
            });
        let result = DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message);
        draft
            .list(|acls| result.clone().with_matching_acls(acls), acls)
            .await?;
    }
    draft.close(rest).await
}
