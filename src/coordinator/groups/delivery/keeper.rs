//! What a partition's leader asks of a share group's coordinator, which may be on another node.

use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::coordinator::groups::Groups;
use crate::coordinator::groups::records::Progress;
use crate::coordinator::{decode, encode};
use crate::model::{ErrorCode, PartitionKey};
use crate::runtime::{Shard, within};

const TIMEOUT: Duration = Duration::from_secs(3);

/// This is sent between nodes, as postcard: add variants, and change none.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Errand {
    /// Gives the progress so far.
    Claim { topic_seen_in: i64 },
    /// Gives `None`.
    Store { sequence: u64, progress: Progress },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Request<'a> {
    pub group: &'a str,
    pub partition: PartitionKey,
    pub claim: u64,
    pub errand: Errand,
}

pub async fn ask(shard: &Shard, request: Request<'_>) -> Result<Option<Progress>, ErrorCode> {
    let cluster = shard.service::<Cluster>();
    let reply = cluster.ask_group_coordinator(request.group, encode(&request).into());
    let reply = within(shard.scheduler(), TIMEOUT, reply).await;
    let reply = reply
        .ok_or(ErrorCode::RequestTimedOut)?
        .map_err(|error| error.code)?;
    decode(&reply).map_err(|_| ErrorCode::CorruptMessage)
}

pub async fn serve(shard: Rc<Shard>, request: Vec<u8>) -> Result<Vec<u8>, ErrorCode> {
    let request = decode(&request).map_err(|_| ErrorCode::UnsupportedVersion)?;
    let Request {
        group,
        partition,
        claim,
        errand,
    } = request;
    let reply = Groups::ask(&shard, group, async move |at, id| match errand {
        Errand::Claim { topic_seen_in } => {
            at.claim_share(id, partition, (claim, topic_seen_in)).await
        }
        Errand::Store { sequence, progress } => {
            let stored = at.store_share(id, partition, (claim, sequence), progress);
            stored.await.map(|()| None)
        }
    });
    Ok(encode(&reply.await?).into())
}
