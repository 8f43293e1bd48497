//! Groups and their offsets. Each operation runs on the shard of the group's coordinator.
//!
//! The classic protocol has no place for a message, so its operations give a bare code.

mod admin;
mod classic;
mod commit;
mod modern;
mod positions;
mod share_fetch;
mod share_offsets;

pub use self::classic::JoinRequest;
pub use self::commit::{CommitMemory, Committer, NewOffset};
pub use self::modern::{Described, HeartbeatRequest};
pub use self::positions::{Found, Positions};
pub use self::share_fetch::{ShareConnection, ShareFetch, ShareMemory, ShareOutcome, ShareRequest};
use super::{Caller, Service};
use crate::cluster::Metadata;
use crate::model::{ErrorCode, PartitionKey};
use crate::security::{Operation, Resource};

/// A longer name could be sent in a flexible version, and then not be listed in an older one.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

impl Service {
    /// Authorises the use of a group, and checks its name.
    fn admit_group(
        &self,
        caller: &Caller,
        operation: Operation,
        group: &str,
    ) -> Result<(), ErrorCode> {
        let allowed = self.authorize(caller, operation, Resource::Group(group));
        allowed.map_err(|error| error.code)?;
        let fits = group.len() <= MAX_NAME_BYTES;
        fits.then_some(()).ok_or(ErrorCode::InvalidGroupId)
    }

    /// For the operations that refuse the group without a name. Old clients keep offsets under it.
    fn admit_named_group(
        &self,
        caller: &Caller,
        operation: Operation,
        group: &str,
    ) -> Result<(), ErrorCode> {
        self.admit_group(caller, operation, group)?;
        match group {
            "" => Err(ErrorCode::InvalidGroupId),
            _ => Ok(()),
        }
    }

    /// Authorises `operation` on a topic, and gives a way to find its partitions.
    fn partition_finder<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
        operation: Operation,
        topic: &str,
    ) -> impl Fn(i32) -> Result<PartitionKey, ErrorCode> + use<'a> {
        let topic = self.topic(caller, metadata, operation, topic);
        let topic = topic.map_err(|error| error.code);
        move |index| {
            topic?.placement(index).map_err(|error| error.code)?;
            Ok(topic?.key(index))
        }
    }
}

/// The caller's address, as Kafka shows a member's.
fn client_host(caller: &Caller) -> String {
    format!("/{}", caller.address.to_canonical())
}
