//! What one node asks of another.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Cluster;
use super::controller::Controller;
use super::liveness::Liveness;
use super::replicas::METADATA_LOG;
use super::wire::{Reply, Request, WireBulletin, WireCandidacy};
use crate::model::{ApiError, ErrorCode, NodeId, Offset, ShardId};
use crate::partition::Partitions;
use crate::peer::{MAX_CALL_BYTES, Receiver};
use crate::replication::Envelope;

fn encode<T: Serialize>(outcome: Result<T, ApiError>) -> Vec<u8> {
    let reply: Reply<T> = outcome.map_err(|error| (error.code.code(), error.message.into()));
    postcard::to_stdvec(&reply).expect("plain data has an encoding")
}

impl Cluster {
    /// Asks the shard that has `slot` on node `to`, which may be this node.
    /// `NETWORK_EXCEPTION` leaves open whether it was done.
    pub(super) async fn ask<T: DeserializeOwned>(
        self: &Rc<Self>,
        to: NodeId,
        slot: u64,
        request: Request,
    ) -> Result<T, ApiError> {
        let reply = match self.member.as_ref().filter(|_| to != self.config.node_id) {
            None => {
                let answer = move |cluster: Rc<Self>| cluster.answer(request);
                Some(self.shard.call(self.shard_of(slot), answer).await.into())
            }
            Some(member) => {
                let request = postcard::to_stdvec(&request).expect("plain data has an encoding");
                if request.len() > MAX_CALL_BYTES {
                    let message = "The request changes too much at once; split it";
                    return Err(ApiError::new(ErrorCode::PolicyViolation, message));
                }
                member.peers.call(to, slot, &request).await
            }
        };
        match reply.and_then(|reply: Bytes| postcard::from_bytes::<Reply<T>>(&reply).ok()) {
            Some(Ok(value)) => Ok(value),
            Some(Err((code, message))) => {
                let code = ErrorCode::try_from_code(code);
                Err(ApiError::new(
                    code.unwrap_or(ErrorCode::UnknownServerError),
                    message,
                ))
            }
            None => {
                let message = format!("node {to} did not answer");
                Err(ApiError::new(ErrorCode::NetworkException, message))
            }
        }
    }

    fn answer(self: Rc<Self>, request: Request) -> LocalBoxFuture<'static, Vec<u8>> {
        self.serve(request).boxed_local()
    }

    async fn serve(self: Rc<Self>, request: Request) -> Vec<u8> {
        let (shard, first) = (&self.shard, ShardId(0));
        match request {
            Request::Watch { seen } => {
                let news = async move |liveness: Rc<Liveness>| liveness.news(seen).await;
                encode(Ok(shard.call(first, news).await.map(WireBulletin::from)))
            }
            Request::Register {
                node,
                record,
                is_forwarded,
            } => {
                let leader = self.leader_of(METADATA_LOG).filter(|_| !is_forwarded);
                if let Some((leader, _)) = leader {
                    let request = Request::Register {
                        node,
                        record,
                        is_forwarded: true,
                    };
                    return encode(self.ask::<Offset>(leader, 0, request).await);
                }
                let register =
                    async move |it: Rc<Controller>| it.register(node, record.into()).await;
                encode(shard.call(first, register).await)
            }
            Request::Submit { version, records } => {
                let records = records.into_iter();
                let records: Vec<_> = records
                    .map(|(k, v)| (k.into(), v.map(Bytes::from)))
                    .collect();
                let submit = async move |it: Rc<Controller>| it.submit(version, &records).await;
                encode(shard.call(first, submit).await)
            }
            Request::Sync(version) => {
                let sync = async move |it: Rc<Controller>| it.sync(version).await;
                encode(shard.call(first, sync).await)
            }
            Request::Transact(key, epoch, step) => {
                encode(step.take(&shard.service(), key, Some(epoch)).await)
            }
            Request::Elect(key, to) => {
                let mut members = self.member.iter();
                encode(Ok(members.any(|member| member.replication.elect(key, to))))
            }
            Request::Survivors(asked) => encode(Ok(self.survivors_here(&asked).await)),
            Request::Canvass(key) => {
                encode(self.candidacy(key).map(|it| it.map(WireCandidacy::from)))
            }
            Request::Seize(key, term) => {
                let partition = shard.service::<Partitions>().get(key);
                encode(partition.map(|partition| partition.seize_lead(term)))
            }
        }
    }
}

/// Takes what other nodes send to a shard.
pub(super) struct Inbox {
    pub cluster: Rc<Cluster>,
    pub partitions: Rc<Partitions>,
}

impl Receiver for Inbox {
    fn envelope(&self, from: NodeId, envelope: Envelope) {
        self.partitions.receive(from, envelope);
    }

    fn has_room(&self) -> bool {
        self.partitions.has_room_for_frames()
    }

    fn call(&self, request: Bytes) -> LocalBoxFuture<'static, Vec<u8>> {
        let Ok(request) = postcard::from_bytes(&request) else {
            let message = "another node runs an older whittle, which does not know this request";
            let error = ApiError::new(ErrorCode::UnsupportedVersion, message);
            return std::future::ready(encode::<()>(Err(error))).boxed_local();
        };
        self.cluster.clone().answer(request)
    }
}
