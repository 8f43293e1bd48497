//! How an entry becomes committed: the one place where a single node and a cluster differ.

use std::rc::Rc;

use crate::model::{LeaderEpoch, LogIndex};
use crate::replication::Group;
use crate::storage::{Frame, Log};

/// The log's `progress` is notified whenever an answer here may have changed.
pub trait Commit {
    /// Only with a [`Self::writing_epoch`].
    fn propose(&self, frame: Frame);

    fn committed(&self) -> LogIndex;

    /// Whether the entry that was proposed with this index and epoch is committed, whoever leads now.
    fn stands(&self, index: LogIndex, epoch: LeaderEpoch) -> bool;

    /// The epoch in which this node may serve reads, once it has applied the entries up to `done`.
    fn reading_epoch(&self, done: LogIndex) -> Option<LeaderEpoch>;

    fn writing_epoch(&self, done: LogIndex) -> Option<LeaderEpoch>;

    fn leads_in(&self, epoch: LeaderEpoch) -> bool;

    /// Changes with the leader, and with the replicas that are in sync.
    fn version(&self) -> u64;

    /// Of the metadata that the partition's config came from.
    fn config_version(&self) -> u64;

    /// How many replicas are in sync, and how many vote.
    fn in_sync_count(&self) -> (usize, usize);

    fn has_copies(&self, index: LogIndex, count: usize) -> bool;

    /// The last entry that no follower is waited for with.
    fn replicated_through(&self) -> LogIndex;
}

/// An entry is committed once it is durable.
pub struct SingleNode(pub Rc<Log>);

impl Commit for SingleNode {
    fn propose(&self, frame: Frame) {
        self.0.append(frame);
    }

    fn committed(&self) -> LogIndex {
        self.0.durable().index
    }

    fn stands(&self, index: LogIndex, _: LeaderEpoch) -> bool {
        self.committed() >= index
    }

    fn reading_epoch(&self, _: LogIndex) -> Option<LeaderEpoch> {
        Some(LeaderEpoch(0))
    }

    fn writing_epoch(&self, _: LogIndex) -> Option<LeaderEpoch> {
        Some(LeaderEpoch(0))
    }

    fn leads_in(&self, _: LeaderEpoch) -> bool {
        true
    }

    fn version(&self) -> u64 {
        0
    }

    fn config_version(&self) -> u64 {
        0
    }

    fn in_sync_count(&self) -> (usize, usize) {
        (1, 1)
    }

    fn has_copies(&self, _: LogIndex, _: usize) -> bool {
        true
    }

    fn replicated_through(&self) -> LogIndex {
        self.committed()
    }
}

/// An entry is committed once it is durable on a majority of its Raft group.
pub struct Replicated {
    pub group: Rc<Group>,
    pub log: Rc<Log>,
}

impl Commit for Replicated {
    fn propose(&self, frame: Frame) {
        self.group.propose(&frame);
    }

    fn committed(&self) -> LogIndex {
        self.group.committed()
    }

    fn stands(&self, index: LogIndex, epoch: LeaderEpoch) -> bool {
        self.log.term_at(index) == Some(epoch) && self.committed() >= index
    }

    fn reading_epoch(&self, done: LogIndex) -> Option<LeaderEpoch> {
        self.group.reading_epoch(done)
    }

    fn writing_epoch(&self, done: LogIndex) -> Option<LeaderEpoch> {
        self.group.writing_epoch(done)
    }

    fn leads_in(&self, epoch: LeaderEpoch) -> bool {
        self.group.leads_in(epoch)
    }

    fn version(&self) -> u64 {
        self.group.version()
    }

    fn config_version(&self) -> u64 {
        self.group.assignment_version()
    }

    fn in_sync_count(&self) -> (usize, usize) {
        self.group.in_sync_count()
    }

    fn has_copies(&self, index: LogIndex, count: usize) -> bool {
        self.group.has_copies(index, count)
    }

    fn replicated_through(&self) -> LogIndex {
        self.group.replicated_through()
    }
}
