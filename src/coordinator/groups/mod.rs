//! Consumer groups and their committed offsets, kept in `__consumer_offsets`.

mod coordinator;
mod group;
mod member;
mod metrics;
mod offsets;
mod records;
mod table;
#[cfg(test)]
mod tests;

use std::rc::Rc;

pub use coordinator::{Listing, Position, Taken};
pub use group::Description;
pub use member::{Identity, Join, Joined, MemberSummary, Profile, Protocol, Sync, Synced};
pub use offsets::Commit;
pub use table::CommitRequest;

use crate::coordinator::Host;
use crate::runtime::Shard;

pub type Groups = Host<coordinator::GroupCoordinator>;

/// Starts this shard's coordinators, which share `memory_bytes`.
pub fn start(shard: &Rc<Shard>, memory_bytes: usize) {
    Groups::start(shard, memory_bytes);
    let this = shard.clone();
    shard.report_with(move || metrics::report(this.clone()));
}
