//! One key of a topic, in whichever partitions have it: reading, appending and forgetting.
//!
//! Any node takes these, and asks the leaders.

mod append;
mod forget;
mod read;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

pub use self::append::{Expectation, KeyAppend};
use super::{Caller, Service};
use crate::cluster::{Target, Topic};
use crate::model::{ApiError, ErrorCode, Offset};
use crate::partition::KeyQuery;
use crate::security::Operation;

const PARTITIONS_AT_ONCE: usize = 32;
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// A topic that the caller may use, and until when its leaders are waited for.
pub(super) struct Reach {
    pub topic: Arc<Topic>,
    deadline: Duration,
}

impl Reach {
    pub fn partition(&self, index: i32) -> Target<'_> {
        Target {
            topic: &self.topic,
            index,
            deadline: self.deadline,
        }
    }

    /// The one that is named, or all.
    fn indexes(&self, named: Option<i32>) -> Result<std::ops::Range<i32>, ApiError> {
        match named {
            Some(index) => self.topic.placement(index).map(|_| index..index + 1),
            None => Ok(self.topic.indexes()),
        }
    }
}

/// Works on a few partitions at a time. Gives the answers in order, or the first error.
pub(super) async fn each_partition<T>(
    indexes: std::ops::Range<i32>,
    work: impl AsyncFn(i32) -> Result<T, ApiError>,
) -> Result<Vec<T>, ApiError> {
    let answers = stream::iter(indexes).map(|index| work(index));
    answers.buffered(PARTITIONS_AT_ONCE).try_collect().await
}

impl Service {
    pub(super) fn reach(
        &self,
        caller: &Caller,
        operation: Operation,
        name: &str,
        timeout: Duration,
    ) -> Result<Reach, ApiError> {
        let topic = self
            .topic(caller, &self.cluster.metadata(), operation, name)?
            .clone();
        if topic.is_internal() {
            let message = format!("{name} is an internal topic");
            return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
        }
        let deadline = self.shard.scheduler().uptime() + timeout.min(LONGEST_TIMEOUT);
        Ok(Reach { topic, deadline })
    }

    /// Those of these partitions that have the key, each with its newest record of it.
    async fn find_key(
        &self,
        reach: &Reach,
        indexes: std::ops::Range<i32>,
        key: &[u8],
    ) -> Result<Vec<(i32, Offset)>, ApiError> {
        let newest = each_partition(indexes, async |index| {
            let query = KeyQuery {
                key: key.to_vec(),
                from: Offset(0),
                last: Some(0),
                max_records: 0,
                max_bytes: 0,
            };
            let found = self.cluster.read_key(reach.partition(index), query).await?;
            Ok(found.newest.map(|offset| (index, offset)))
        });
        Ok(newest.await?.into_iter().flatten().collect())
    }
}
