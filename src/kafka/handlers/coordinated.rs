//! What the handlers of the group and transaction APIs share. Their errors carry no message.

use crate::cluster::Metadata;
use crate::kafka::Context;
use crate::model::{ApiError, ErrorCode, PartitionKey};
use crate::security::{Operation, Resource};

/// A longer name could be sent in a flexible version, and then not be listed in an older one.
pub const MAX_NAME_BYTES: usize = i16::MAX as usize;

impl Context {
    /// The error code of an outcome. An error is counted.
    pub(in crate::kafka) fn code<T>(&self, outcome: &Result<T, ErrorCode>) -> i16 {
        let refuse = |code: &ErrorCode| self.refuse(&ApiError::new(*code, ""));
        outcome.as_ref().err().map_or(0, refuse)
    }

    /// Authorizes the use of a group or a transactional id, and checks its name.
    pub(in crate::kafka) fn admit(
        &self,
        operation: Operation,
        resource: Resource,
    ) -> Result<(), ErrorCode> {
        self.authorize(operation, resource).map_err(|e| e.code)?;
        match resource {
            Resource::Group(id) if id.len() > MAX_NAME_BYTES => Err(ErrorCode::InvalidGroupId),
            Resource::TransactionalId(id) if !(1..=MAX_NAME_BYTES).contains(&id.len()) => {
                Err(ErrorCode::InvalidRequest)
            }
            _ => Ok(()),
        }
    }

    /// Authorizes `operation` on a topic, and finds each of these partitions of it.
    pub(in crate::kafka) fn partition_keys<'a, I: Iterator<Item = i32>>(
        &self,
        metadata: &'a Metadata,
        operation: Operation,
        (name, indexes): (&str, I),
    ) -> impl Iterator<Item = Result<PartitionKey, ErrorCode>> + use<'a, I> {
        let topic = self.topic(metadata, operation, name).map_err(|e| e.code);
        indexes.map(move |index| {
            topic?.placement(index).map_err(|e| e.code)?;
            Ok(topic?.key(index))
        })
    }
}
