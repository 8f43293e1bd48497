//! CreateAcls, DescribeAcls and DeleteAcls.

use std::collections::BTreeSet;

use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use super::{Context, text};
use crate::cluster::{Change, Metadata};
use crate::model::{ApiError, ErrorCode};
use crate::security::{Acl, AclFields, AclFilter, Entry, Operation, Resource};

const MAX_ACLS: usize = 100_000;
/// Each filter is a pass over all ACLs.
const MAX_FILTERS: usize = 1000;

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

fn allow(context: &Context, operation: Operation) -> Result<(), ApiError> {
    if !context.front.config.security.acls {
        let message = "ACLs are off; start the broker with --acls";
        return Err(ApiError::new(ErrorCode::SecurityDisabled, message));
    }
    context.authorize(operation, Resource::Cluster)
}

fn too_many(what: &str, limit: usize) -> ApiError {
    ApiError::new(
        ErrorCode::PolicyViolation,
        format!("{what} at most {limit}"),
    )
}

fn audit(context: &Context, action: &'static str, Acl { pattern, entry }: &Acl) {
    let resource = format!("{:?}:{:?}:{}", pattern.resource, pattern.kind, pattern.name);
    let Entry {
        principal,
        host,
        operation,
        permission,
    } = entry;
    let detail = format!("{permission:?} {operation:?} to {principal} from {host}");
    context.audit_change(action, resource, detail);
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
    let parsed: Vec<_> = parsed.collect();
    let plan = |metadata: &Metadata| {
        allow(context, Operation::Alter)?;
        let new = parsed
            .iter()
            .flatten()
            .filter(|it| !metadata.acls.contains(it));
        let new: BTreeSet<_> = new.collect();
        if metadata.acls.count() + new.len() > MAX_ACLS {
            return Err(too_many("The ACLs may number", MAX_ACLS));
        }
        let changes = new.iter().map(|acl| Change::Acl(Acl::clone(acl)));
        Ok((changes.collect(), new))
    };
    let created = context.cluster().update(plan).await;
    for acl in created.iter().flatten() {
        audit(context, "create_acl", acl);
    }
    let results = parsed.iter().map(|own| {
        let outcome = created.as_ref().and(own.as_ref()).map_err(Clone::clone);
        let (code, message) = context.status(&outcome);
        AclCreationResult::default()
            .with_error_code(code)
            .with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

pub async fn describe_acls(
    context: &Context,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let filter = allow(context, Operation::Describe).and_then(|()| filter!(request));
    let found = filter.map(|filter| context.cluster().metadata().acls.select(&filter));
    let (code, message) = context.status(&found);
    let found = found.unwrap_or_default();
    let resources = found.chunk_by(|a, b| a.pattern == b.pattern).map(|acls| {
        let entries = acls.iter().map(|Acl { entry, .. }| {
            AclDescription::default()
                .with_principal(text(&entry.principal))
                .with_host(text(&entry.host))
                .with_operation(entry.operation as i8)
                .with_permission_type(entry.permission as i8)
        });
        let pattern = &acls[0].pattern;
        DescribeAclsResource::default()
            .with_resource_type(pattern.resource as i8)
            .with_resource_name(text(&pattern.name))
            .with_pattern_type(pattern.kind as i8)
            .with_acls(entries.collect())
    });
    DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect())
}

pub async fn delete_acls(context: &Context, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let plan = |metadata: &Metadata| {
        allow(context, Operation::Alter)?;
        if request.filters.len() > MAX_FILTERS {
            return Err(too_many("A request's filters may number", MAX_FILTERS));
        }
        let (mut matches, mut count) = (Vec::new(), 0);
        for filter in &request.filters {
            let found = filter!(filter).map(|filter| metadata.acls.select(&filter));
            count += found.as_ref().map_or(0, Vec::len);
            if count > MAX_ACLS {
                return Err(too_many("A request's matches may number", MAX_ACLS));
            }
            matches.push(found);
        }
        let gone: BTreeSet<_> = matches.iter().flatten().flatten().cloned().collect();
        let changes = gone.iter().cloned().map(Change::DeleteAcl);
        Ok((changes.collect(), (gone, matches)))
    };
    let (gone, matches) = match context.cluster().update(plan).await {
        Ok(outcome) => outcome,
        Err(error) => (BTreeSet::new(), vec![Err(error); request.filters.len()]),
    };
    gone.iter()
        .for_each(|acl| audit(context, "delete_acl", acl));
    let results = matches.iter().map(|found| {
        let (code, message) = context.status(found);
        let acls = found.iter().flatten().map(|Acl { pattern, entry }| {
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
        DeleteAclsFilterResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_matching_acls(acls.collect())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}
