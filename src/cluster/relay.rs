//! Carries a request to the coordinator of a group or of a transaction, on whichever node that is.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use super::Cluster;
use super::wire::{Joining, Request};
use crate::model::{
    ApiError, ErrorCode, OFFSETS_TOPIC, PartitionKey, Producer, TRANSACTIONS_TOPIC,
};
use crate::runtime::Shard;

type Answer = LocalBoxFuture<'static, Result<Vec<u8>, ErrorCode>>;

/// A service of every shard. The coordinators provide it, and only they know what the bytes mean.
pub struct GroupRelay(pub fn(Rc<Shard>, Vec<u8>) -> Answer);

type Joined = LocalBoxFuture<'static, Result<(), ApiError>>;

/// A service of every shard, which the layer of the coordinators provides.
pub struct TransactionRelay(pub fn(Rc<Shard>, Joining) -> Joined);

impl Cluster {
    /// Adds partitions to a transaction, from any node. The cluster must be at format level 2.
    pub async fn add_to_transaction(
        self: &Rc<Self>,
        id: &str,
        producer: Producer,
        partitions: Vec<PartitionKey>,
    ) -> Result<(), ApiError> {
        let topic = self.internal_topic(TRANSACTIONS_TOPIC).await?;
        let index = topic.index_for(id);
        let ((leader, ..), slot) = (self.leader(&topic, index)?, topic.placement(index)?.slot);
        let joining = Joining {
            id: id.into(),
            producer,
            partitions,
            seen_in: self.metadata().version,
        };
        Ok(self.ask(leader, slot, Request::Join(joining)).await?)
    }

    /// The cluster must be at format level 2.
    pub async fn ask_group_coordinator(
        self: &Rc<Self>,
        group: &str,
        request: Vec<u8>,
    ) -> Result<Vec<u8>, ApiError> {
        let topic = self.internal_topic(OFFSETS_TOPIC).await?;
        let index = topic.index_for(group);
        let ((leader, ..), slot) = (self.leader(&topic, index)?, topic.placement(index)?.slot);
        Ok(self.ask(leader, slot, Request::Group(request)).await?)
    }

    pub(super) async fn relay_to_group(&self, request: Vec<u8>) -> Result<Vec<u8>, ApiError> {
        let answer = self.shard.service::<GroupRelay>().0(self.shard.clone(), request);
        answer
            .await
            .map_err(|code| ApiError::new(code, "The group's coordinator refused"))
    }
}
