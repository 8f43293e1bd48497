//! Carries a request to a group's coordinator, on whichever node that is.

use std::rc::Rc;

use futures_util::future::LocalBoxFuture;

use super::Cluster;
use super::wire::Request;
use crate::model::{ApiError, ErrorCode, OFFSETS_TOPIC};
use crate::runtime::Shard;

type Answer = LocalBoxFuture<'static, Result<Vec<u8>, ErrorCode>>;

/// A service of every shard. The coordinators provide it, and only they know what the bytes mean.
pub struct GroupRelay(pub fn(Rc<Shard>, Vec<u8>) -> Answer);

impl Cluster {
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
