//! Keeps the progress of share groups, for the partitions' leaders and for administrators.

use super::GroupCoordinator;
use crate::coordinator::Now;
use crate::coordinator::groups::records::Progress;
use crate::coordinator::groups::table::Table;
use crate::model::{ApiError, ErrorCode, Offset, PartitionKey, TopicId};

/// [`Table`] describes each. The caller has seen the cluster at format level 2.
impl GroupCoordinator {
    pub async fn claim_share(
        &self,
        id: &str,
        key: PartitionKey,
        claim_and_version: (u64, i64),
    ) -> Result<Option<Progress>, ErrorCode> {
        let claimed = self.durably(|table, now| table.claim_share(id, key, claim_and_version, now));
        claimed.await.map_err(|error| error.code)
    }

    pub async fn store_share(
        &self,
        id: &str,
        key: PartitionKey,
        claim_and_sequence: (u64, u64),
        progress: Progress,
    ) -> Result<(), ErrorCode> {
        self.durably(|table, _| table.store_share(id, key, claim_and_sequence, progress))
            .await
    }

    pub async fn share_starts(&self, id: &str) -> Vec<(PartitionKey, Offset)> {
        self.durably(|table, _| table.share_starts(id)).await
    }

    pub async fn set_share_starts(
        &self,
        id: &str,
        starts: &[(PartitionKey, Offset)],
        version: i64,
    ) -> Result<(), ApiError> {
        self.durably(|table, now| table.set_share_starts(id, starts, version, now))
            .await
    }

    pub async fn delete_shares(&self, id: &str, topics: &[TopicId]) -> Result<Vec<bool>, ApiError> {
        self.durably(|table, _| table.delete_shares(id, topics))
            .await
    }

    async fn durably<T>(&self, change: impl FnOnce(&mut Table, Now) -> T) -> T {
        self.table.borrow_mut().use_kafka_format();
        self.term.has_room().await;
        let result = self.change(change);
        self.term.settled().await;
        result
    }
}
