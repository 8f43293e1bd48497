//! Moves the starts of partitions' logs.

use futures_util::TryFutureExt;

use super::{Caller, Service};
use crate::cluster::{Metadata, Route};
use crate::model::{ApiError, ErrorCode, Offset};
use crate::security::Operation;

#[derive(Clone, Copy)]
pub struct RecordDeletion<'a> {
    pub topic: &'a str,
    pub index: i32,
    /// The first offset to keep, or -1 for the high watermark.
    pub before: i64,
}

impl Service {
    /// Gives where each log now starts, in order.
    pub async fn delete_records<'a>(
        &self,
        caller: &Caller,
        asked: impl Iterator<Item = RecordDeletion<'a>> + Clone,
    ) -> Vec<Result<Offset, ApiError>> {
        let metadata = self.cluster.metadata();
        let jobs = asked
            .clone()
            .map(|it| self.route_deletion(caller, &metadata, it));
        let outcomes = self
            .scatter(caller, jobs, |partition, before| {
                partition.delete_records(before).err_into()
            })
            .await;
        for (asked, outcome) in asked.zip(&outcomes) {
            if let Ok(log_start) = outcome {
                self.audit_deletion(caller, asked.topic, asked.index, asked.before, *log_start);
            }
            caller.pace().await;
        }
        outcomes
    }

    fn route_deletion(
        &self,
        caller: &Caller,
        metadata: &Metadata,
        asked: RecordDeletion,
    ) -> Result<(Route, Option<Offset>), ApiError> {
        let topic = self.topic(caller, metadata, Operation::Delete, asked.topic)?;
        let route = self.cluster.route(topic, asked.index)?;
        let (code, message) = match asked.before {
            _ if topic.is_internal() => (
                ErrorCode::InvalidTopicException,
                "Records of an internal topic cannot be deleted",
            ),
            0.. => return Ok((route, Some(Offset(asked.before)))),
            -1 => return Ok((route, None)),
            _ => (ErrorCode::OffsetOutOfRange, "The offset is negative"),
        };
        Err(ApiError::new(code, message))
    }
}
