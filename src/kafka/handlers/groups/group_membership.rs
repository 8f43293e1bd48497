//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup: Kafka's classic group protocol.

use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_lite::future::zip;
use futures_util::FutureExt as _;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse, HeartbeatRequest,
    HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, LeaveGroupResponse,
    SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::groups::{
    Groups, Identity, Join, MemberSummary, Profile, Protocol, Sync, Taken,
};
use crate::kafka::handlers::coordinated::MAX_NAME_BYTES;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode};
use crate::security::Operation;

pub fn identity(member: &str, instance: &Option<StrBytes>) -> Identity {
    Identity {
        member: member.to_owned(),
        instance: instance.as_deref().map(str::to_owned),
    }
}

/// Waits for the coordinator's answer. The request keeps its room until the coordinator has `taken`
/// its copy, which then counts against that one's quota.
async fn hand_over<F: Future>(context: &Context, ask: impl FnOnce(Taken) -> F) -> F::Output {
    let (taken, notice) = oneshot::channel();
    let release = notice.map(|_| context.release_request());
    zip(ask(taken), release).await.0
}

pub async fn join_group(context: &Context, request: JoinGroupRequest) -> JoinGroupResponse {
    let (group, member) = (request.group_id.to_string(), text(&request.member_id));
    let join = read_join(context, request);
    let fresh_id = join.as_ref().map(|join| text(&join.fresh_id));
    let fresh_id = fresh_id.unwrap_or_default();
    let outcome = async {
        let join = join?;
        let ask = |taken| {
            Groups::ask(context.shard(), &group, async |at, id| {
                at.join(id, join, taken).await
            })
        };
        hand_over(context, ask).await
    };
    let outcome = outcome.await;
    let response = JoinGroupResponse::default();
    let joined = match outcome {
        Ok(joined) => joined,
        // It is a step of every first join, so it is not counted as an error.
        Err(code @ ErrorCode::MemberIdRequired) => {
            let response = response.with_error_code(code.code());
            return response.with_member_id(fresh_id);
        }
        Err(_) => {
            let response = response.with_error_code(context.code(&outcome));
            return response.with_member_id(member);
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

fn read_join(context: &Context, request: JoinGroupRequest) -> Result<Join, ErrorCode> {
    context.admit_named(Operation::Read, &request.group_id)?;
    let names = request.protocols.iter().map(|protocol| &protocol.name);
    let mut names = names
        .chain([&request.protocol_type, &request.member_id])
        .chain(&request.group_instance_id);
    if names.any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(ErrorCode::InvalidRequest);
    }
    let ms = |ms: i32| Duration::from_millis(ms.try_into().unwrap_or(0));
    let protocols = request.protocols.iter().map(|protocol| Protocol {
        name: protocol.name.to_string(),
        metadata: Bytes::copy_from_slice(&protocol.metadata),
    });
    let prefix = request.group_instance_id.as_deref();
    let prefix = prefix.unwrap_or(&context.caller.client_id);
    Ok(Join {
        identity: identity(&request.member_id, &request.group_instance_id),
        fresh_id: format!("{prefix:.255}-{}", uuid::Uuid::new_v4()),
        protocol_type: request.protocol_type.to_string(),
        profile: Profile {
            client_id: context.caller.client_id.clone(),
            client_host: format!("/{}", context.peer.ip().to_canonical()),
            session_timeout: ms(request.session_timeout_ms),
            rebalance_timeout: ms(match context.version {
                0 => request.session_timeout_ms,
                _ => request.rebalance_timeout_ms,
            }),
            protocols: protocols.collect(),
        },
        takes_id_first: context.version >= 4,
        can_skip_assignment: context.version >= 9,
    })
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
    let outcome = async {
        context.admit_named(Operation::Read, &group)?;
        if context.version >= 5 && (sync.protocol_type.is_none() || sync.protocol.is_none()) {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        let ask = |taken| {
            Groups::ask(context.shard(), &group, async |at, id| {
                at.sync(id, sync, taken).await
            })
        };
        // Clients don't expect this error here, and start the rebalance over on the other.
        hand_over(context, ask).await.map_err(|code| match code {
            ErrorCode::CoordinatorLoadInProgress => ErrorCode::RebalanceInProgress,
            code => code,
        })
    };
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
    let generation = request.generation_id;
    let outcome = async {
        context.admit_named(Operation::Read, &request.group_id)?;
        let ask = Groups::ask(context.shard(), &request.group_id, async move |at, id| {
            at.heartbeat(id, &who, generation)
        });
        match ask.await {
            // Its session starts anew when the load ends, so it may carry on.
            Err(ErrorCode::CoordinatorLoadInProgress) => Ok(()),
            outcome => outcome,
        }
    };
    HeartbeatResponse::default().with_error_code(context.code(&outcome.await))
}

/// Answers as a Kafka does that has the protocol of KIP-848 turned off.
pub async fn refuse_new_protocol(
    context: &Context,
    _: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let message = "The consumer group protocol is not supported; set group.protocol=classic";
    let refusal = ApiError::new(ErrorCode::UnsupportedVersion, message);
    ConsumerGroupHeartbeatResponse::default()
        .with_error_code(context.refuse(&refusal))
        .with_error_message(Some(text(message)))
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
        context.admit_named(Operation::Read, &request.group_id)?;
        let ask = Groups::ask(context.shard(), &request.group_id, async move |at, id| {
            Ok(at.leave(id, &leavers).await)
        });
        let results = ask.await?;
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
