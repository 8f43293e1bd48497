//! Ends every record of a key, and erases them if asked. Nothing that it writes or says holds the key.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use super::{Reach, each_partition};
use crate::model::{ApiError, ErrorCode, MarkerPolicy, NodeId, Offset, partition_for_key};
use crate::protocol::{ForgetKeyRequest, PartitionReceipt, Receipt};
use crate::record::JsonRecord;
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// A replica that answers may take this many timeouts to sweep.
const SWEEP_TIMEOUTS: u32 = 20;

/// Writes the audit line however the request ends, since a part of it may have been done.
struct Trail<'a> {
    service: &'a Service,
    caller: &'a Caller,
    asked: &'a ForgetKeyRequest,
    ended_records: Cell<u64>,
    is_done: bool,
}

impl Drop for Trail<'_> {
    fn drop(&mut self) {
        let (count, asked) = (self.ended_records.get(), self.asked);
        let outcome = if self.is_done { "done" } else { "unfinished" };
        let detail = format!(
            "ended {count} record(s), erase={}, tombstone={}, {outcome}",
            asked.erase, asked.tombstone
        );
        self.service
            .audit_change(self.caller, "forget", &asked.topic, detail);
    }
}

impl Service {
    /// It is allowed where a key marker is.
    pub async fn forget_key(
        &self,
        caller: &Caller,
        asked: &ForgetKeyRequest,
    ) -> Result<Receipt, ApiError> {
        let timeout = Duration::from_millis(asked.timeout_ms).min(super::LONGEST_TIMEOUT);
        let reach = self.reach(caller, Operation::Write, &asked.topic, timeout)?;
        match reach.topic.log_config.markers {
            MarkerPolicy::All => {
                self.authorize(caller, Operation::Delete, Resource::Topic(&asked.topic))?
            }
            MarkerPolicy::Key => {}
            MarkerPolicy::None => {
                let message = format!("whittle.markers.enable is false in {}", asked.topic);
                return Err(ApiError::new(ErrorCode::InvalidRecord, message));
            }
        }
        let indexes = reach.indexes(asked.partition)?;
        let mut trail = Trail {
            service: self,
            caller,
            asked,
            ended_records: Cell::new(0),
            is_done: false,
        };
        let partitions = each_partition(indexes, async |index| {
            let forgotten = self
                .cluster
                .forget_key(reach.partition(index), &asked.key)
                .await?;
            (trail.ended_records).update(|count| count + forgotten.ended_records);
            Ok(PartitionReceipt {
                partition: index,
                ended_records: forgotten.ended_records,
                below_offset: forgotten.below.0,
            })
        })
        .await?;

        // Each step has the whole timeout.
        let renewed = || Reach {
            topic: reach.topic.clone(),
            deadline: self.shard.scheduler().uptime() + timeout,
        };
        if asked.tombstone {
            let had_key = partitions.iter().filter(|it| it.ended_records > 0);
            let mut indexes = Vec::from_iter(had_key.map(|it| it.partition));
            if indexes.is_empty() {
                let java = partition_for_key(&asked.key, reach.topic.partitions.len());
                indexes.push(asked.partition.unwrap_or(java as i32));
            }
            for index in indexes {
                let tombstone = [JsonRecord::default()];
                self.store_for_key(caller, &renewed(), (index, &asked.key), &tombstone, None)
                    .await?;
            }
        }
        let mut erased_on = BTreeSet::<NodeId>::new();
        if asked.erase {
            let nodes = each_partition(0..partitions.len() as i32, async |n| {
                let (receipt, reach) = (&partitions[n as usize], renewed());
                let (target, below) = (
                    reach.partition(receipt.partition),
                    Offset(receipt.below_offset),
                );
                self.cluster
                    .erase(target, below, timeout * SWEEP_TIMEOUTS)
                    .await
            });
            erased_on.extend(nodes.await?.into_iter().flatten());
            self.cluster.check_no_originals(&reach.topic).await?;
        }
        trail.is_done = true;
        let now = Duration::from_millis(self.shard.scheduler().now_ms().clamp(0, 1 << 47) as u64);
        Ok(Receipt {
            topic: asked.topic.clone(),
            ended_records: trail.ended_records.get(),
            partitions,
            erased_on: erased_on.into_iter().map(|node| node.0).collect(),
            at: humantime::format_rfc3339_millis(UNIX_EPOCH + now).to_string(),
        })
    }
}
