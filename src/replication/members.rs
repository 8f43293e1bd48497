//! Who is in a group, who should be, and the next step from the one to the other.

use bytes::Bytes;
use raft::eraftpb::{ConfChangeSingle, ConfChangeType, ConfChangeV2, ConfState};
use serde::{Deserialize, Serialize};

use super::{StoredMembers, raft_id};
use crate::model::NodeId;
use crate::storage::blob;

/// The first byte of an entry that holds [`Members`]. The layer above uses the lower ones.
const KIND: u8 = 2;

/// What the cluster's metadata says of a partition.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    /// Decides its shard on each node.
    pub slot: u64,
    /// Where it should be. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// The voters of an empty log. They never change.
    pub founders: Vec<NodeId>,
    /// Rises with each change to the topic, so that a leader with old metadata undoes nothing.
    pub version: u64,
    /// Whether this node is a founder that is sure never to have held the partition's Raft state.
    pub may_found: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredMembers", into = "StoredMembers")]
pub struct Members {
    pub voters: Vec<NodeId>,
    /// They are sent the log, and count for nothing yet.
    pub learners: Vec<NodeId>,
    /// Of the [`Assignment`] that this is a step towards.
    pub version: u64,
    /// These are the members asked for, and were so before this entry. Only then may the others'
    /// replicas go: after a restart, a change is known to be committed only by the one after it.
    pub is_final: bool,
}

impl Members {
    /// Reads an entry's head, if it is of this kind.
    pub fn decode(head: &[u8]) -> Option<Self> {
        postcard::from_bytes(head.strip_prefix(&[KIND])?).ok()
    }

    pub(super) fn encode(&self) -> Bytes {
        blob::serialize(self, vec![KIND]).into()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = NodeId> {
        self.voters.iter().chain(&self.learners).copied()
    }

    /// How many voters join or leave.
    pub(super) fn voters_changed_in(&self, next: &Self) -> usize {
        let differs = |node: &&NodeId| self.voters.contains(node) != next.voters.contains(node);
        self.voters
            .iter()
            .chain(&next.voters)
            .filter(differs)
            .count()
    }

    pub(super) fn conf_state(&self) -> ConfState {
        let ids = |nodes: &[NodeId]| nodes.iter().map(|&node| raft_id(node)).collect();
        ConfState {
            voters: ids(&self.voters),
            learners: ids(&self.learners),
            ..ConfState::default()
        }
    }

    /// One change for each node whose role differs, since the crate takes several at once for the
    /// start of a joint consensus. The voters come first, so that there is always one.
    pub(super) fn changes_to(&self, next: &Self) -> Vec<ConfChangeV2> {
        let role = |members: &Self, node| match () {
            () if members.voters.contains(&node) => ConfChangeType::AddNode,
            () if members.learners.contains(&node) => ConfChangeType::AddLearnerNode,
            () => ConfChangeType::RemoveNode,
        };
        let gone = self.all().filter(|node| !next.all().any(|it| it == *node));
        let changed = next
            .all()
            .chain(gone)
            .filter(|&node| role(self, node) != role(next, node));
        let change = |node| ConfChangeV2 {
            changes: vec![ConfChangeSingle {
                change_type: role(next, node),
                node_id: raft_id(node),
                ..ConfChangeSingle::default()
            }]
            .into(),
            ..ConfChangeV2::default()
        };
        changed.map(change).collect()
    }

    /// The members after one more step, which changes one voter at most. No voter leaves before
    /// every wanted one is in sync, and the leader never removes itself.
    pub(super) fn step_towards(
        &self,
        goal: &Assignment,
        leader: NodeId,
        is_in_sync: impl Fn(NodeId) -> bool,
    ) -> Option<Self> {
        if goal.version < self.version {
            return None;
        }
        let is_wanted = |node: &NodeId| goal.replicas.contains(node);
        let missing = goal
            .replicas
            .iter()
            .filter(|node| !self.voters.contains(node));
        let mut next = Self {
            voters: self.voters.clone(),
            learners: missing.copied().collect(),
            version: goal.version,
            is_final: false,
        };
        let is_ready = |node: &NodeId| self.learners.contains(node) && is_in_sync(*node);
        if let Some(ready) = next.learners.iter().position(is_ready) {
            next.voters.push(next.learners.remove(ready));
        } else if next.learners.is_empty()
            && let Some(extra) = next
                .voters
                .iter()
                .position(|n| !is_wanted(n) && *n != leader)
            && goal.replicas.iter().all(|&node| is_in_sync(node))
        {
            next.voters.remove(extra);
        }
        let is_unchanged = (&next.voters, &next.learners) == (&self.voters, &self.learners);
        next.is_final =
            is_unchanged && next.learners.is_empty() && next.voters.iter().all(is_wanted);
        (next != *self).then_some(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nodes(ids: &[i32]) -> Vec<NodeId> {
        ids.iter().copied().map(NodeId).collect()
    }

    #[test]
    fn a_move_adds_a_learner_waits_for_it_and_only_then_removes_a_voter() {
        let goal = Assignment {
            slot: 0,
            replicas: nodes(&[1, 2, 4]),
            founders: nodes(&[1, 2, 3]),
            version: 9,
            may_found: false,
        };
        let members = |voters: &[i32], learners: &[i32], version| Members {
            voters: nodes(voters),
            learners: nodes(learners),
            version,
            is_final: false,
        };
        let step =
            |from: &Members, lagging| from.step_towards(&goal, NodeId(1), |n| n.0 != lagging);
        let learning = step(&members(&[1, 2, 3], &[], 0), 4).unwrap();
        assert_eq!(learning, members(&[1, 2, 3], &[4], 9));
        assert_eq!(step(&learning, 4), None);
        let grown = step(&learning, 0).unwrap();
        assert_eq!(grown, members(&[1, 2, 3, 4], &[], 9));
        assert_eq!(step(&grown, 2), None);
        let moved = step(&grown, 3).unwrap();
        assert_eq!(moved, members(&[1, 2, 4], &[], 9));
        let last = step(&moved, 0).unwrap();
        assert!(last.is_final && last.voters == moved.voters);
        assert_eq!(step(&last, 0), None);
        assert_eq!(
            step(&members(&[1], &[], 10), 0),
            None,
            "the goal is out of date"
        );
    }
}
