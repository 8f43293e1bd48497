//! Groups of every kind and their offsets, kept in `__consumer_offsets`.

mod classic;
mod coordinator;
pub mod delivery;
mod member;
mod membership;
mod metrics;
pub mod modern;
mod offsets;
mod records;
mod restored;
mod table;
#[cfg(test)]
mod tests;
mod wire;

use std::rc::Rc;

pub use classic::Description;
pub use coordinator::{Beat, GroupCoordinator, Listing, Position, Taken};
pub use member::{Identity, Join, Joined, MemberSummary, Profile, Protocol, Sync, Synced};
pub use offsets::Commit;
pub use restored::RestoredOffsets;
pub use table::CommitRequest;

use crate::coordinator::Host;
use crate::runtime::Shard;

pub type Groups = Host<GroupCoordinator>;

/// Starts this shard's coordinators and share groups' queues, which share `memory_bytes`.
pub fn start(shard: &Rc<Shard>, memory_bytes: usize) {
    let groups = Groups::start(shard, memory_bytes);
    delivery::Deliveries::start(shard, groups.quota().clone());
    let this = shard.clone();
    shard.report_with(move || metrics::report(this.clone()));
}
