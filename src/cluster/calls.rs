//! What one node asks of another.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::controller::Controller;
use super::liveness::Liveness;
use super::replicas::METADATA_LOG;
use super::wire::{Reply, Request, WireBulletin, WireCandidacy};
use super::{CallError, Cluster, TransactionRelay};
use crate::model::{ApiError, ErrorCode, NodeId, Offset, ShardId};
use crate::partition::Partitions;
use crate::peer::{MAX_CALL_BYTES, Receiver};
use crate::replication::Envelope;

pub(super) fn encode<T: Serialize>(outcome: Result<T, ApiError>) -> Vec<u8> {
    let reply: Reply<T> = outcome.map_err(|error| (error.code.code(), error.message.into()));
    postcard::to_stdvec(&reply).expect("plain data has an encoding")
}

impl Cluster {
    /// Asks the shard that has `slot` on node `to`, which may be this node.
    pub(super) async fn ask<T: DeserializeOwned>(
        self: &Rc<Self>,
        to: NodeId,
        slot: u64,
        request: Request,
    ) -> Result<T, CallError> {
        let reply = if to == self.config.node_id {
            let answer = move |cluster: Rc<Self>| cluster.answer(request);
            Some(self.shard.call(self.shard_of(slot), answer).await.into())
        } else {
            let request = postcard::to_stdvec(&request).expect("plain data has an encoding");
            if request.len() > MAX_CALL_BYTES {
                return Err(CallError::TooLarge);
            }
            self.mode.call(to, slot, &request).await
        };
        let reply = reply.and_then(|reply: Bytes| postcard::from_bytes::<Reply<T>>(&reply).ok());
        let reply = reply.ok_or(CallError::Unanswered(to))?;
        reply.map_err(|(code, message)| {
            let code = ErrorCode::try_from_code(code).unwrap_or(ErrorCode::UnknownServerError);
            CallError::Refused(ApiError::new(code, message))
        })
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
                    let registered = self.ask::<Offset>(leader, 0, request).await;
                    return encode(registered.map_err(ApiError::from));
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
                encode(step.take(&shard.service(), key, epoch).await)
            }
            Request::Elect(key, to) => encode(Ok(self.mode.hand_over(key, to))),
            Request::Survivors(asked) => encode(Ok(self.survivors_here(&asked).await)),
            Request::Group(request) => encode(self.relay_to_group(request).await),
            Request::Partition(key, call) => {
                let reply = Box::pin(self.serve_partition(key, call)).await;
                reply.unwrap_or_else(|error| encode::<()>(Err(error)))
            }
            Request::Join(asked) => {
                encode(shard.service::<TransactionRelay>().0(shard.clone(), asked).await)
            }
            Request::HasOriginals(topic) => encode(self.has_originals(topic).await),
            Request::Canvass(key) => {
                encode(self.candidacy(key).map(|it| it.map(WireCandidacy::from)))
            }
            Request::Seize(key, term) => {
                let partition = shard.service::<Partitions>().get(key);
                encode(partition.map(|it| it.seize_lead(term)).map_err(Into::into))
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
