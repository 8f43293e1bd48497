//! Once the cluster is at format level 2, takes the records of the first format out of the log.
//!
//! Readers of Kafka's format would stumble over them. What they still say is written again, and then
//! the log's start moves past the last one. A crash at any point leaves a log that loads the same.

use std::time::Duration;

use super::GroupCoordinator;
use crate::model::ErrorCode;
use crate::runtime::Pacer;

/// The wait for the transactions and rebalances that hold the last few back.
const RETRY: Duration = Duration::from_secs(1);

impl GroupCoordinator {
    pub(super) async fn leave_first_format(&self) -> Result<(), ErrorCode> {
        let has_risen = || self.is_at_kafka_format().then_some(());
        self.cluster.changed().until(has_risen).await;
        self.table.borrow_mut().use_kafka_format();
        self.catch_up().await?;
        let Some(end) = self.table.borrow().first_format_end() else {
            return Ok(());
        };
        while !self.rewrite_groups().await? {
            self.term.scheduler().sleep(RETRY).await;
        }
        self.catch_up().await?;
        self.term.delete_before(end).await?;
        self.table.borrow_mut().forget_first_format();
        Ok(())
    }

    /// Says whether all are done.
    async fn rewrite_groups(&self) -> Result<bool, ErrorCode> {
        let (mut pacer, mut last, mut is_done) = (Pacer::new(self.term.scheduler()), None, true);
        while let Some(id) = self.id_after(last) {
            if self.table.borrow().needs_first_format(&id) {
                // A copy must not pass a commit or a tombstone that is on its way, and undo it.
                let _turn = self.writing_offsets.lock().await;
                self.catch_up().await?;
                let topics = self.cluster.metadata();
                self.change(|table, _| table.rewrite(&id, &*topics));
                self.catch_up().await?;
                is_done &= !self.table.borrow().needs_first_format(&id);
            }
            last = Some(id);
            pacer.pace().await;
        }
        Ok(is_done)
    }
}
