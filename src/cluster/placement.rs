//! Where a partition lives, and where it is going.

use crate::model::{NodeId, Offset};

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// Its shard is this modulo the number of shards, which may differ at each start.
    pub slot: u64,
    /// Where it should be. The first is the preferred leader.
    pub replicas: Vec<NodeId>,
    /// The replicas that it was created with, and the version of its topic then.
    pub founders: Vec<NodeId>,
    pub founded_at: Offset,
    pub moving: Option<Move>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Move {
    /// Where a cancellation takes it back to.
    pub from: Vec<NodeId>,
    /// Every node that its group may count on meanwhile, the wanted ones first.
    pub holders: Vec<NodeId>,
    /// Of its topic, when the replicas were last changed.
    pub version: Offset,
}

impl Placement {
    pub fn new(slot: u64, replicas: Vec<NodeId>, version: Offset) -> Self {
        Self {
            slot,
            founders: replicas.clone(),
            founded_at: version,
            replicas,
            moving: None,
        }
    }

    /// The nodes that keep a replica.
    pub fn holders(&self) -> &[NodeId] {
        self.moving
            .as_ref()
            .map_or(&self.replicas, |it| &it.holders)
    }

    pub(super) fn move_to(&mut self, replicas: Vec<NodeId>, version: Offset) {
        let leaving = self
            .holders()
            .iter()
            .filter(|node| !replicas.contains(node));
        let holders: Vec<_> = replicas.iter().chain(leaving).copied().collect();
        let is_kept = |node| holders.contains(node);
        assert!(
            self.holders().iter().all(is_kept),
            "a move lets a replica go before its end"
        );
        let is_reordering = holders.len() == replicas.len() && holders.len() == self.replicas.len();
        let from = std::mem::replace(&mut self.replicas, replicas);
        if self.moving.is_some() || !is_reordering {
            self.moving = Some(Move {
                from: self.moving.take().map_or(from, |earlier| earlier.from),
                holders,
                version,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_that_changes_course_lets_no_holder_go() {
        let nodes = |ids: &[i32]| Vec::from_iter(ids.iter().copied().map(NodeId));
        let mut placement = Placement::new(0, nodes(&[1, 2]), Offset(1));
        placement.move_to(nodes(&[2, 1]), Offset(2));
        assert_eq!(placement.moving, None, "a new order moves nothing");
        placement.move_to(nodes(&[3, 1]), Offset(3));
        placement.move_to(nodes(&[4]), Offset(4));
        let expected = Move {
            from: nodes(&[2, 1]),
            holders: nodes(&[4, 3, 1, 2]),
            version: Offset(4),
        };
        assert_eq!(placement.moving, Some(expected));
    }
}
