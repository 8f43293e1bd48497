//! ListGroups, DescribeGroups and DeleteGroups.

use std::collections::{HashMap, HashSet};

use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::groups::{Listing, MemberSummary};
use crate::kafka::Context;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::model::{ErrorCode, Excerpt};
use crate::security::{Operation, Resource};

const GROUP_OPERATIONS: [Operation; 5] = [
    Operation::Read,
    Operation::Delete,
    Operation::Describe,
    Operation::DescribeConfigs,
    Operation::AlterConfigs,
];

pub(super) fn authorized_operations(context: &Context, group: &str) -> i32 {
    context.authorized_operations(&GROUP_OPERATIONS, Resource::Group(group))
}

pub async fn list_groups(
    context: &Context,
    request: ListGroupsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let passes = |filter: &[StrBytes], value: &str| {
        filter.is_empty() || filter.iter().any(|f| f.trim().eq_ignore_ascii_case(value))
    };
    // A filter may be long, and there are few types and states.
    let mut verdicts = HashMap::new();
    let is_wanted = |group: &Listing| {
        *verdicts
            .entry((group.group_type, group.state))
            .or_insert_with(|| {
                passes(&request.types_filter, group.group_type)
                    && passes(&request.states_filter, group.state)
            })
    };
    let listed = |group: Listing| {
        ListedGroup::default()
            .with_group_id(GroupId(group.id.into()))
            .with_protocol_type(group.protocol_type.into())
            .with_group_state(group.state.into())
            .with_group_type(group.group_type.into())
    };
    let outcome = context
        .service()
        .list_groups(&context.caller, is_wanted)
        .await;
    let response = ListGroupsResponse::default().with_error_code(context.code(&outcome));
    let response = |groups| response.clone().with_groups(groups);
    let shown = outcome.unwrap_or_default().into_iter();
    draft.list(response, shown.map(listed)).await
}

pub async fn describe_groups(
    context: &Context,
    request: DescribeGroupsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let response = |groups| DescribeGroupsResponse::default().with_groups(groups);
    let rest = draft.open(request.groups.len(), response).await?;
    for id in &request.groups {
        let mut group = describe_group(context, id).await.with_group_id(id.clone());
        if request.include_authorized_operations && group.error_code == 0 {
            group.authorized_operations = authorized_operations(context, id);
        }
        draft.push(&group).await?;
    }
    draft.close(rest).await
}

async fn describe_group(context: &Context, id: &str) -> DescribedGroup {
    let outcome = context
        .service()
        .describe_classic_group(&context.caller, id);
    let member = |member: MemberSummary| {
        DescribedGroupMember::default()
            .with_member_id(member.id.into())
            .with_group_instance_id(member.instance.map(Into::into))
            .with_client_id(member.client_id.into())
            .with_client_host(member.client_host.into())
            .with_member_metadata(member.metadata)
            .with_member_assignment(member.assignment)
    };
    let described = DescribedGroup::default();
    match outcome.await {
        Ok(group) => described
            .with_group_state(group.state.into())
            .with_protocol_type(group.protocol_type.into())
            .with_protocol_data(group.protocol.into())
            .with_members(group.members.into_iter().map(member).collect()),
        Err(ErrorCode::GroupIdNotFound) if context.version < 6 => {
            described.with_group_state("Dead".into())
        }
        missing @ Err(ErrorCode::GroupIdNotFound) => described
            .with_group_state("Dead".into())
            .with_error_code(context.code(&missing))
            .with_error_message(Some(format!("Group {} not found.", Excerpt(id)).into())),
        refusal => described.with_error_code(context.code(&refusal)),
    }
}

pub async fn delete_groups(
    context: &Context,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let (mut seen, mut results) = (HashSet::new(), Vec::new());
    for id in request.groups_names.iter().filter(|&id| seen.insert(id)) {
        let outcome = context.service().delete_group(&context.caller, id);
        let result = DeletableGroupResult::default().with_group_id(id.clone());
        results.push(result.with_error_code(context.code(&outcome.await)));
        context.pace().await;
    }
    DeleteGroupsResponse::default().with_results(results)
}
