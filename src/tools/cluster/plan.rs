//! Decides where replicas and leaders should go, without I/O. A partition's first replica leads it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::model::{NodeId, PartitionName};

#[derive(Clone)]
pub struct Placed {
    pub replicas: Vec<NodeId>,
    pub in_sync: Vec<NodeId>,
}

#[derive(Clone)]
pub struct Layout {
    /// The nodes that are up, each with its rack.
    pub nodes: BTreeMap<NodeId, Option<String>>,
    pub partitions: BTreeMap<PartitionName, Placed>,
}

/// How many replicas, or leaders, each node has: of each topic, and in all.
#[derive(Default)]
struct Load {
    of_topic: HashMap<(Arc<str>, NodeId), i64>,
    in_all: HashMap<NodeId, i64>,
}

impl Load {
    /// Counts the first `count` replicas of each partition.
    fn of(layout: &Layout, count: usize) -> Self {
        let mut load = Self::default();
        for (name, placed) in &layout.partitions {
            for node in placed.replicas.iter().take(count) {
                load.add(name, *node, 1);
            }
        }
        load
    }

    fn add(&mut self, name: &PartitionName, node: NodeId, count: i64) {
        *self.of_topic.entry((name.topic.clone(), node)).or_default() += count;
        *self.in_all.entry(node).or_default() += count;
    }

    fn shift(&mut self, name: &PartitionName, from: NodeId, to: NodeId) {
        self.add(name, from, -1);
        self.add(name, to, 1);
    }

    /// The topic's count comes first, since one topic may carry all of the traffic.
    fn on(&self, name: &PartitionName, node: NodeId) -> (i64, i64) {
        let of_topic = self.of_topic.get(&(name.topic.clone(), node));
        (
            of_topic.copied().unwrap_or(0),
            self.in_all.get(&node).copied().unwrap_or(0),
        )
    }

    /// Each such shift lowers the sum of the squared counts, so there is an end to them.
    fn is_evened_by(&self, name: &PartitionName, from: NodeId, to: NodeId) -> bool {
        let (from, to) = (self.on(name, from), self.on(name, to));
        (from.0 - 1, from.1 - 1) > to
    }
}

/// How many of `replicas` share the node's rack.
fn rack_mates(
    nodes: &BTreeMap<NodeId, Option<String>>,
    replicas: &[NodeId],
    node: NodeId,
) -> usize {
    let rack = |node| nodes.get(node).and_then(Option::as_ref);
    let others = replicas.iter().filter(|it| **it != node);
    others
        .filter(|it| rack(&node).is_some() && rack(it) == rack(&node))
        .count()
}

/// The node that should take one more replica: in a rack that has few of them, and with little to do.
fn best_node(
    nodes: &BTreeMap<NodeId, Option<String>>,
    load: &Load,
    name: &PartitionName,
    replicas: &[NodeId],
) -> Option<NodeId> {
    let free = nodes
        .keys()
        .copied()
        .filter(|node| !replicas.contains(node));
    free.min_by_key(|node| (rack_mates(nodes, replicas, *node), load.on(name, *node)))
}

impl Layout {
    /// Evens out the replicas, and then the leaders, within each topic and over all.
    pub fn rebalance(&mut self) {
        let (mut load, mut is_settled) = (Load::of(self, usize::MAX), false);
        while !std::mem::replace(&mut is_settled, true) {
            for (name, Placed { replicas, .. }) in &mut self.partitions {
                for at in (0..replicas.len()).rev() {
                    let from = replicas.remove(at);
                    let mates = |node| rack_mates(&self.nodes, replicas, node);
                    let better = best_node(&self.nodes, &load, name, replicas).filter(|&to| {
                        mates(to) < mates(from)
                            || (mates(to) == mates(from) && load.is_evened_by(name, from, to))
                    });
                    load.shift(name, from, better.unwrap_or(from));
                    replicas.insert(at, better.unwrap_or(from));
                    is_settled &= better.is_none();
                }
            }
        }
        let (mut load, mut is_settled) = (Load::of(self, 1), false);
        while !std::mem::replace(&mut is_settled, true) {
            for (name, Placed { replicas, .. }) in &mut self.partitions {
                let best = (1..replicas.len()).min_by_key(|at| load.on(name, replicas[*at]));
                if let Some(at) =
                    best.filter(|at| load.is_evened_by(name, replicas[0], replicas[*at]))
                {
                    load.shift(name, replicas[0], replicas[at]);
                    replicas.swap(0, at);
                    is_settled = false;
                }
            }
        }
    }

    /// Puts the node last among the replicas, and one that is in sync first. Gives the partitions
    /// that have no such other replica.
    pub fn drain(&mut self, node: NodeId) -> Vec<PartitionName> {
        let (mut load, mut stuck) = (Load::of(self, 1), Vec::new());
        for (name, Placed { replicas, in_sync }) in &mut self.partitions {
            if !replicas.contains(&node) {
                continue;
            }
            let first = replicas[0];
            let fit = replicas.iter().copied();
            let fit =
                fit.filter(|it| *it != node && in_sync.contains(it) && self.nodes.contains_key(it));
            match fit.min_by_key(|it| (*it != first, load.on(name, *it))) {
                Some(leader) => {
                    load.shift(name, first, leader);
                    replicas.sort_by_key(|it| (*it != leader, *it == node));
                }
                None => stuck.push(name.clone()),
            }
        }
        stuck
    }

    /// Gives each of the node's replicas to another node.
    pub fn evacuate(&mut self, node: NodeId) -> Result<()> {
        self.nodes.remove(&node);
        let mut load = Load::of(self, usize::MAX);
        for (name, Placed { replicas, .. }) in &mut self.partitions {
            let Some(at) = replicas.iter().position(|it| *it == node) else {
                continue;
            };
            let (topic, left) = (&name.topic, self.nodes.len());
            replicas[at] = best_node(&self.nodes, &load, name, replicas).with_context(|| {
                format!(
                    "{topic:?} has {} replicas, and only {left} other node(s) are up; add a node, \
                     or first run `whittle topic alter {topic} --replication-factor {left}`",
                    replicas.len()
                )
            })?;
            load.add(name, replicas[at], 1);
        }
        Ok(())
    }

    /// The replicas that go first are those that are down or behind, and the leader's goes last.
    pub fn resize(&mut self, topic: &str, count: usize) -> Result<()> {
        let mut load = Load::of(self, usize::MAX);
        for (name, Placed { replicas, in_sync }) in self
            .partitions
            .iter_mut()
            .filter(|it| *it.0.topic == *topic)
        {
            while replicas.len() < count {
                let best = best_node(&self.nodes, &load, name, replicas);
                replicas.extend(best);
                ensure!(
                    best.is_some(),
                    "{count} replicas need as many nodes, and {} are up",
                    self.nodes.len()
                );
                load.add(name, replicas[replicas.len() - 1], 1);
            }
            while replicas.len() > count {
                let dispensable = |at: &usize| {
                    let node = replicas[*at];
                    let is_unwell = !in_sync.contains(&node) || !self.nodes.contains_key(&node);
                    (
                        is_unwell,
                        *at > 0,
                        rack_mates(&self.nodes, replicas, node),
                        load.on(name, node),
                    )
                };
                let at = (0..replicas.len()).max_by_key(dispensable).unwrap_or(0);
                load.add(name, replicas.remove(at), -1);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::client::partition_name;

    /// One character for each node's rack, and the replicas of each partition of the topic `t`.
    fn layout(racks: &str, partitions: &[&[i32]]) -> Layout {
        let nodes = (1..).map(NodeId).zip(racks.chars());
        let partitions = (0..).zip(partitions).map(|(index, ids)| {
            let replicas = Vec::from_iter(ids.iter().copied().map(NodeId));
            let in_sync = replicas.clone();
            (partition_name("t", index), Placed { replicas, in_sync })
        });
        Layout {
            nodes: nodes
                .map(|(id, rack)| (id, (rack != '-').then(|| rack.into())))
                .collect(),
            partitions: partitions.collect(),
        }
    }

    fn replicas(layout: &Layout) -> Vec<Vec<i32>> {
        let all = layout.partitions.values();
        all.map(|it| it.replicas.iter().map(|id| id.0).collect())
            .collect()
    }

    #[test]
    fn a_new_node_gets_its_share_and_a_second_rebalance_moves_nothing() {
        let mut layout = layout("----", &[&[1, 2, 3][..]; 12]);
        layout.rebalance();
        let after = replicas(&layout);
        for node in 1..=4 {
            let held = after.iter().filter(|it| it.contains(&node));
            assert_eq!(
                (
                    held.clone().count(),
                    held.filter(|it| it[0] == node).count()
                ),
                (9, 3)
            );
        }
        layout.rebalance();
        assert_eq!(replicas(&layout), after);
    }

    #[test]
    fn replicas_go_to_racks_that_have_none() {
        let mut layout = layout("aabb", &[&[1], &[3], &[3]]);
        layout.resize("t", 2).unwrap();
        assert_eq!(replicas(&layout), [[1, 4], [3, 2], [3, 1]]);
        layout.evacuate(NodeId(4)).unwrap();
        assert_eq!(replicas(&layout)[0], [1, 3]);
        assert!(layout.resize("t", 4).is_err());
    }

    #[test]
    fn a_replica_that_is_behind_is_not_made_to_lead_and_is_the_first_to_go() {
        let mut layout = layout("---", &[&[1, 2, 3], &[2, 1], &[1]]);
        layout.partitions.values_mut().next().unwrap().in_sync = vec![NodeId(1), NodeId(3)];
        assert_eq!(layout.drain(NodeId(1)), [partition_name("t", 2)]);
        assert_eq!(replicas(&layout), [&[3, 2, 1][..], &[2, 1], &[1]]);
        layout.resize("t", 2).unwrap();
        assert_eq!(replicas(&layout)[0], [3, 1]);
    }
}
