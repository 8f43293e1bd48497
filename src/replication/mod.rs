//! Raft under a log. The log is the Raft log, so nothing is written twice.
//!
//! The `raft` crate decides elections, replication and commitment. This module gives it a disk, a
//! clock and a [`Transport`], and adds leases, in-sync replicas, and a replica that has lost its disk.
//! A single node has no group, and runs none of this.

mod backlog;
mod ballots;
mod fitness;
mod group;
mod handover;
mod host;
mod lead;
mod members;
mod receive;
mod send;
mod store;
mod stored;
mod timing;
mod unclean;
mod vote;
mod wire;

pub use backlog::{Backlogs, PullTurn};
pub use fitness::Fitness;
pub use group::Group;
pub use host::{Leadership, Replication, Transport};
pub use members::{Assignment, Members};
pub use stored::StoredMembers;
pub use unclean::Candidacy;
pub use wire::{CatchUp, Cursor, Envelope, MAX_ENVELOPE_BYTES, Note, Outbox};

use crate::model::{LeaderEpoch, NodeId};

// The crate reserves 0 to mean no node and no term, and Kafka counts both from 0.

fn raft_id(node: NodeId) -> u64 {
    u64::from(node.0 as u32) + 1
}

fn node_of(id: u64) -> NodeId {
    NodeId(id.wrapping_sub(1) as i32)
}

fn raft_term(epoch: LeaderEpoch) -> u64 {
    (i64::from(epoch.0) + 1).max(0) as u64
}

fn epoch_of(term: u64) -> LeaderEpoch {
    LeaderEpoch(term.wrapping_sub(1) as i32)
}
