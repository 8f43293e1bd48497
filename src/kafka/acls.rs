//! CreateAcls, DescribeAcls and DeleteAcls.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use super::draft::Draft;
use super::transport::Close;
use super::{Context, text};
use crate::cluster::{Change, Metadata};
use crate::model::{ApiError, ErrorCode};
use crate::security::{Acl, AclFields, AclFilter, Entry, Operation, Resource};

const MAX_ACLS: usize = 100_000;
/// How many ACLs are stored as one change. Of more, denials come first and go last, so that no
/// step on the way allows what neither end does.
const ACLS_AT_ONCE: usize = 2048;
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

async fn create(context: &Context, acls: impl Iterator<Item = &Acl>) -> Result<(), ApiError> {
    allow(context, Operation::Alter)?;
    let (known, mut new) = (context.cluster().metadata().acls.clone(), BTreeSet::new());
    for acl in acls {
        new.extend((!known.contains(acl)).then_some((acl.entry.permission, acl)));
        context.pace().await;
    }
    drop(known);
    let new = Vec::from_iter(new.into_iter().map(|(_, acl)| acl));
    for (done, wave) in (0..).step_by(ACLS_AT_ONCE).zip(new.chunks(ACLS_AT_ONCE)) {
        let plan = |metadata: &Metadata| {
            if metadata.acls.count() + new.len() - done > MAX_ACLS {
                return Err(too_many("The ACLs may number", MAX_ACLS));
            }
            let changes = wave.iter().map(|acl| Change::Acl(Acl::clone(acl)));
            Ok((changes.collect(), ()))
        };
        context.cluster().update(plan).await?;
        audit_all(context, "create_acl", wave).await;
    }
    Ok(())
}

async fn audit_all(context: &Context, action: &'static str, acls: &[&Acl]) {
    for acl in acls {
        audit(context, action, acl);
        context.pace().await;
    }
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
    let created = create(context, parsed.iter().flatten()).await;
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
    let filter = allow(context, Operation::Describe).and_then(|()| filter!(request));
    let found = filter.map(|filter| context.cluster().metadata().acls.select(&filter));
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

/// Deletes what the filters select, and gives that for each.
async fn delete(
    context: &Context,
    request: &DeleteAclsRequest,
) -> Result<Vec<Result<Vec<Acl>, ApiError>>, ApiError> {
    'search: loop {
        allow(context, Operation::Alter)?;
        if request.filters.len() > MAX_FILTERS {
            return Err(too_many("A request's filters may number", MAX_FILTERS));
        }
        let acls = context.cluster().metadata().acls.clone();
        let (mut matches, mut count) = (Vec::new(), 0);
        for filter in &request.filters {
            let found = filter!(filter).map(|filter| acls.select(&filter));
            count += found.as_ref().map_or(0, Vec::len);
            if count > MAX_ACLS {
                return Err(too_many("A request's matches may number", MAX_ACLS));
            }
            matches.push(found);
            context.pace().await;
        }
        let mut gone = BTreeSet::new();
        for acl in matches.iter().flatten().flatten() {
            gone.insert((Reverse(acl.entry.permission), acl));
            context.pace().await;
        }
        let gone = Vec::from_iter(gone.into_iter().map(|(_, acl)| acl));
        for (n, wave) in gone.chunks(ACLS_AT_ONCE).enumerate() {
            let plan = |metadata: &Metadata| {
                // The search yields, so the ACLs may have changed under it.
                let holds = n > 0 || Arc::ptr_eq(&metadata.acls, &acls);
                let wave = wave.iter().filter(|_| holds).map(|acl| Acl::clone(acl));
                Ok((wave.map(Change::DeleteAcl).collect(), holds))
            };
            if !context.cluster().update(plan).await? {
                continue 'search;
            }
            audit_all(context, "delete_acl", wave).await;
        }
        return Ok(matches);
    }
}

pub async fn delete_acls(
    context: &Context,
    request: DeleteAclsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let outcome = delete(context, &request).await;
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
