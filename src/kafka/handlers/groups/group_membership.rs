//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: Kafka's classic group protocol.

use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::groups::{Identity, MemberSummary, Protocol, Sync};
use crate::kafka::Context;
use crate::model::ErrorCode;
use crate::service::groups::JoinRequest;

pub fn identity(member: &str, instance: &Option<StrBytes>) -> Identity {
    Identity {
        member: member.to_owned(),
        instance: instance.as_deref().map(str::to_owned),
    }
}

pub async fn join_group(context: &Context, request: JoinGroupRequest) -> JoinGroupResponse {
    let group = request.group_id.to_string();
    let (join, release) = (read_join(context, request), || context.release_request());
    let outcome = context
        .service()
        .join_group(&context.caller, &group, join, release);
    let response = JoinGroupResponse::default();
    let joined = match outcome.await {
        Ok(joined) => joined,
        Err(refusal) => {
            let code = match refusal.code {
                // It is a step of every first join, so it is not counted as an error.
                code @ ErrorCode::MemberIdRequired => code.code(),
                code => context.code::<()>(&Err(code)),
            };
            return response
                .with_error_code(code)
                .with_member_id(refusal.member.into());
        }
    };
    let member = |member: MemberSummary| {
        JoinGroupResponseMember::default()
            .with_member_id(member.id.into())
            .with_group_instance_id(member.instance.map(Into::into))
            .with_metadata(member.metadata)
    };
    response
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skip_assignment)
        .with_member_id(joined.member.into())
        .with_members(joined.members.into_iter().map(member).collect())
}

/// Copies all that it keeps, since a request's strings pin its buffer.
fn read_join(context: &Context, request: JoinGroupRequest) -> JoinRequest {
    let ms = |ms: i32| Duration::from_millis(ms.try_into().unwrap_or(0));
    let protocols = request.protocols.iter().map(|protocol| Protocol {
        name: protocol.name.to_string(),
        metadata: Bytes::copy_from_slice(&protocol.metadata),
    });
    JoinRequest {
        identity: identity(&request.member_id, &request.group_instance_id),
        protocol_type: request.protocol_type.to_string(),
        protocols: protocols.collect(),
        session_timeout: ms(request.session_timeout_ms),
        rebalance_timeout: ms(match context.version {
            0 => request.session_timeout_ms,
            _ => request.rebalance_timeout_ms,
        }),
        takes_id_first: context.version >= 4,
        can_skip_assignment: context.version >= 9,
    }
}

pub async fn sync_group(context: &Context, request: SyncGroupRequest) -> SyncGroupResponse {
    let group = request.group_id.to_string();
    let assignments = request.assignments.iter();
    let sync = Sync {
        identity: identity(&request.member_id, &request.group_instance_id),
        generation: request.generation_id,
        protocol_type: request.protocol_type.as_deref().map(str::to_owned),
        protocol: request.protocol_name.as_deref().map(str::to_owned),
        assignments: assignments
            .map(|a| {
                (
                    a.member_id.to_string(),
                    Bytes::copy_from_slice(&a.assignment),
                )
            })
            .collect(),
    };
    drop(request);
    let (names_protocol, release) = (context.version >= 5, || context.release_request());
    let outcome =
        context
            .service()
            .sync_group(&context.caller, &group, sync, names_protocol, release);
    match outcome.await {
        Ok(synced) => SyncGroupResponse::default()
            .with_protocol_type(Some(synced.protocol_type.into()))
            .with_protocol_name(Some(synced.protocol.into()))
            .with_assignment(synced.assignment),
        refusal => SyncGroupResponse::default().with_error_code(context.code(&refusal)),
    }
}

pub async fn heartbeat(context: &Context, request: HeartbeatRequest) -> HeartbeatResponse {
    let who = identity(&request.member_id, &request.group_instance_id);
    let (group, generation) = (&request.group_id, request.generation_id);
    let outcome = context
        .service()
        .classic_heartbeat(&context.caller, group, who, generation);
    HeartbeatResponse::default().with_error_code(context.code(&outcome.await))
}

pub async fn leave_group(context: &Context, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let is_batch = context.version >= 3;
    let members = request.members.iter();
    let leavers: Vec<_> = match is_batch {
        true => members
            .map(|m| identity(&m.member_id, &m.group_instance_id))
            .collect(),
        false => vec![identity(&request.member_id, &None)],
    };
    let outcome = async {
        let left = context
            .service()
            .leave_group(&context.caller, &request.group_id, leavers);
        let results = left.await?;
        if !is_batch {
            results.into_iter().collect::<Result<(), _>>()?;
            return Ok(Vec::new());
        }
        let members = request.members.iter().zip(results).map(|(member, result)| {
            MemberResponse::default()
                .with_member_id(member.member_id.clone())
                .with_group_instance_id(member.group_instance_id.clone())
                .with_error_code(context.code(&result))
        });
        Ok(context.collect(members).await)
    };
    let outcome = outcome.await;
    LeaveGroupResponse::default()
        .with_error_code(context.code(&outcome))
        .with_members(outcome.unwrap_or_default())
}
