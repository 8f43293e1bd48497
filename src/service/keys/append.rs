//! Appends records of one key as one batch, if a condition holds.

use std::time::Duration;

use super::Reach;
use crate::lifetime::EXPECT_KEY_LAST;
use crate::model::{ApiError, Codec, ErrorCode, Offset, PartitionName, partition_for_key};
use crate::record::{BatchBuilder, JsonRecord};
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service, invalid};

/// What the key's newest record must be.
#[derive(Clone, Debug, PartialEq)]
pub enum Expectation {
    Anything,
    None,
    Some,
    At(PartitionName, Offset),
}

pub struct KeyAppend<'a> {
    pub topic: &'a str,
    pub key: &'a [u8],
    pub partition: Option<i32>,
    pub expected: Expectation,
    /// Their values, headers and timestamps count.
    pub records: &'a [JsonRecord<'a>],
    pub timeout: Duration,
}

fn conflict(message: String) -> ApiError {
    ApiError {
        is_conflict: true,
        ..ApiError::new(ErrorCode::InvalidRecord, message)
    }
}

impl Service {
    /// Gives the partition and the first offset. If several partitions have the key and none is
    /// named, it fails with `DuplicateResource`.
    pub async fn append_to_key(
        &self,
        caller: &Caller,
        asked: KeyAppend<'_>,
    ) -> Result<(i32, Offset), ApiError> {
        let reach = self.reach(caller, Operation::Write, asked.topic, asked.timeout)?;
        if asked.records.is_empty() {
            return Err(invalid("records is empty"));
        }
        let (index, expected) = self.place_key(&reach, &asked).await?;
        let offset = self
            .store_for_key(caller, &reach, (index, asked.key), asked.records, expected)
            .await?;
        Ok((index, offset))
    }

    /// The partition, and the value of the condition.
    async fn place_key(
        &self,
        reach: &Reach,
        asked: &KeyAppend<'_>,
    ) -> Result<(i32, Option<String>), ApiError> {
        let indexes = reach.indexes(asked.partition)?;
        if let Expectation::At(name, offset) = &asked.expected {
            return match *name.topic == *asked.topic && indexes.contains(&name.index) {
                true => Ok((name.index, Some(offset.to_string()))),
                false => Err(conflict(format!(
                    "{EXPECT_KEY_LAST}: the offset is of another partition"
                ))),
            };
        }
        let holders = match indexes.len() > 1 || asked.expected == Expectation::Some {
            true => self.find_key(reach, indexes, asked.key).await?,
            false => Vec::new(),
        };
        let java = partition_for_key(asked.key, reach.topic.partitions.len()) as i32;
        let index = match holders[..] {
            [] => asked.partition.unwrap_or(java),
            [(index, _)] => index,
            [(first, _), (second, _), ..] => {
                let message = format!(
                    "partitions {first} and {second} both have the key; name one with ?partition="
                );
                return Err(ApiError::new(ErrorCode::DuplicateResource, message));
            }
        };
        let expected = match (&asked.expected, holders.first()) {
            (Expectation::None, _) => Some("none".to_owned()),
            (Expectation::Some, Some((_, newest))) => Some(newest.to_string()),
            (Expectation::Some, None) => {
                return Err(conflict(format!(
                    "{EXPECT_KEY_LAST}: expected a record, found none"
                )));
            }
            _ => None,
        };
        Ok((index, expected))
    }

    pub(super) async fn store_for_key(
        &self,
        caller: &Caller,
        reach: &Reach,
        (index, key): (i32, &[u8]),
        records: &[JsonRecord<'_>],
        expected: Option<String>,
    ) -> Result<Offset, ApiError> {
        let (topic, now_ms) = (&reach.topic, self.shard.scheduler().now_ms());
        // The key is repeated in each record.
        if key.len().saturating_mul(records.len()) > topic.log_config.max_message_bytes {
            let message = format!("the batch is over max.message.bytes of {}", topic.name);
            return Err(ApiError::new(ErrorCode::MessageTooLarge, message));
        }
        let mut condition = expected
            .as_ref()
            .map(|it| (EXPECT_KEY_LAST.as_bytes(), Some(it.as_bytes())));
        let mut batch = BatchBuilder::new(Codec::None);
        for record in records {
            let headers = record.headers.iter();
            let headers = headers.map(|(name, value)| (&*name.0, value.as_ref().map(|it| &*it.0)));
            let headers = Vec::from_iter(headers.chain(condition.take()));
            let value = record.value.as_ref().map(|it| &*it.0);
            batch.push(
                record.timestamp.unwrap_or(now_ms),
                Some(key),
                value,
                &headers,
            );
            caller.pace().await;
        }
        let (batch, resource) = (batch.finish()?, Resource::Topic(&topic.name));
        let may_delete = self.may(caller, Operation::Delete, resource);
        let prepared = self
            .cluster
            .prepare(topic, index, batch.clone(), may_delete);
        let prepared = prepared.inspect_err(|error| {
            if error.code == ErrorCode::TopicAuthorizationFailed {
                self.audit_denial(caller, Operation::Delete, resource);
            }
        })?;
        let offset = self.cluster.append(reach.partition(index), &batch).await?;
        if !prepared.markers().is_empty() {
            self.audit_markers(
                caller,
                &topic.partition_name(index),
                prepared.markers(),
                offset,
            );
        }
        Ok(offset)
    }
}
