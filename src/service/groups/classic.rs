//! Membership under the classic protocol: join, sync, heartbeat and leave.

use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::zip;
use futures_util::FutureExt as _;

use super::{MAX_NAME_BYTES, client_host};
use crate::coordinator::groups::{
    Groups, Identity, Join, Joined, Profile, Protocol, Sync, Synced, Taken,
};
use crate::model::{DynamicConfigs, ErrorCode};
use crate::security::Operation;
use crate::service::{Caller, Service};

/// What a client says when it joins. [`Join`] explains the fields.
pub struct JoinRequest {
    pub identity: Identity,
    pub protocol_type: String,
    pub protocols: Vec<Protocol>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub takes_id_first: bool,
    pub can_skip_assignment: bool,
}

/// Why a client has not joined, and the id under which it may try again.
pub struct JoinRefusal {
    pub code: ErrorCode,
    pub member: String,
}

/// Waits for the coordinator's answer. The request must keep its room until the coordinator has
/// taken its copy, which then counts against that one's quota.
async fn hand_over<F: Future>(release: impl FnOnce(), ask: impl FnOnce(Taken) -> F) -> F::Output {
    let (taken, notice) = oneshot::channel();
    zip(ask(taken), notice.map(|_| release())).await.0
}

impl JoinRequest {
    fn check(&self, configs: &DynamicConfigs) -> Result<(), ErrorCode> {
        if !configs
            .classic_session_timeouts()
            .contains(&self.session_timeout)
        {
            return Err(ErrorCode::InvalidSessionTimeout);
        }
        let names = self.protocols.iter().map(|protocol| &protocol.name);
        let mut names = names
            .chain([&self.protocol_type, &self.identity.member])
            .chain(&self.identity.instance);
        match names.any(|name| name.len() > MAX_NAME_BYTES) {
            true => Err(ErrorCode::InvalidRequest),
            false => Ok(()),
        }
    }

    fn into_join(self, caller: &Caller, fresh_id: String) -> Join {
        Join {
            identity: self.identity,
            fresh_id,
            protocol_type: self.protocol_type,
            profile: Profile {
                client_id: caller.client_id.clone(),
                client_host: client_host(caller),
                session_timeout: self.session_timeout,
                rebalance_timeout: self.rebalance_timeout,
                protocols: self.protocols,
            },
            takes_id_first: self.takes_id_first,
            can_skip_assignment: self.can_skip_assignment,
        }
    }
}

impl Service {
    /// May wait for a whole rebalance. It calls `release` once the request's room is not needed.
    pub async fn join_group(
        &self,
        caller: &Caller,
        group: &str,
        request: JoinRequest,
        release: impl FnOnce(),
    ) -> Result<Joined, JoinRefusal> {
        let prefix = request.identity.instance.as_ref();
        let prefix = prefix.unwrap_or(&caller.client_id);
        let fresh_id = format!("{prefix:.255}-{}", uuid::Uuid::new_v4());
        let member = request.identity.member.clone();
        let joined = async {
            self.admit_named_group(caller, Operation::Read, group)?;
            request.check(&self.cluster.metadata().configs)?;
            let join = request.into_join(caller, fresh_id.clone());
            let ask = |taken| {
                Groups::ask(&self.shard, group, async |at, id| {
                    at.join(id, join, taken).await
                })
            };
            hand_over(release, ask).await
        };
        joined.await.map_err(|code| JoinRefusal {
            code,
            member: match code {
                ErrorCode::MemberIdRequired => fresh_id,
                _ => member,
            },
        })
    }

    /// May wait for the leader, and calls `release` as [`Service::join_group`] does.
    /// With `names_protocol` the client is one that must say which protocol it follows.
    pub async fn sync_group(
        &self,
        caller: &Caller,
        group: &str,
        sync: Sync,
        names_protocol: bool,
        release: impl FnOnce(),
    ) -> Result<Synced, ErrorCode> {
        self.admit_named_group(caller, Operation::Read, group)?;
        if names_protocol && (sync.protocol_type.is_none() || sync.protocol.is_none()) {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        let ask = |taken| {
            Groups::ask(&self.shard, group, async |at, id| {
                at.sync(id, sync, taken).await
            })
        };
        // Clients don't expect this error here, and start the rebalance over on the other.
        hand_over(release, ask).await.map_err(|code| match code {
            ErrorCode::CoordinatorLoadInProgress => ErrorCode::RebalanceInProgress,
            code => code,
        })
    }

    pub async fn classic_heartbeat(
        &self,
        caller: &Caller,
        group: &str,
        who: Identity,
        generation: i32,
    ) -> Result<(), ErrorCode> {
        self.admit_named_group(caller, Operation::Read, group)?;
        let ask = Groups::ask(&self.shard, group, async move |at, id| {
            at.heartbeat(id, &who, generation)
        });
        match ask.await {
            // Its session starts anew when the load ends, so it may carry on.
            Err(ErrorCode::CoordinatorLoadInProgress) => Ok(()),
            outcome => outcome,
        }
    }

    /// Gives each leaver's outcome, in order.
    pub async fn leave_group(
        &self,
        caller: &Caller,
        group: &str,
        leavers: Vec<Identity>,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        self.admit_named_group(caller, Operation::Read, group)?;
        let ask = Groups::ask(&self.shard, group, async move |at, id| {
            Ok(at.leave(id, &leavers).await)
        });
        ask.await
    }
}
