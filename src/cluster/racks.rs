//! Which rack each node is in, and replicas that are spread over the racks.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::{Change, Cluster, Metadata};
use crate::model::{FormatLevel, NodeId};

const RETRY: Duration = Duration::from_secs(2);

impl Cluster {
    pub fn rack_of(&self, node: NodeId) -> Option<String> {
        match node == self.config.node_id {
            true => self.config.rack.clone(),
            false => self.metadata().racks.get(&node).cloned(),
        }
    }

    /// Tells the other nodes of this one's rack, as soon as the format level allows. Runs on shard 0.
    pub(super) async fn announce_rack(self: Rc<Self>) {
        if !self.store_rack().await {
            self.shard.clone().spawn(async move {
                while !self.store_rack().await {
                    self.shard.scheduler().sleep(RETRY).await;
                }
            });
        }
    }

    /// Says whether the metadata has it.
    async fn store_rack(self: &Rc<Self>) -> bool {
        let (node, rack) = (self.config.node_id, &self.config.rack);
        let is_known = |metadata: &Metadata| metadata.racks.get(&node) == rack.as_ref();
        let plan = |_: &Metadata| Ok((vec![Change::Rack(node, rack.clone())], ()));
        is_known(&self.metadata())
            || self.metadata().format_level >= FormatLevel::SECOND && self.store(plan).await.is_ok()
    }
}

/// Orders nodes so that neighbours are in different racks, as far as they can be. A node without a
/// rack is in one of its own.
pub(super) fn alternate(nodes: &mut [NodeId], racks: &BTreeMap<NodeId, String>) {
    let mut seen = BTreeMap::<_, usize>::new();
    let mut rank = |node| {
        let count = seen.entry(racks.get(&node)?).or_default();
        *count += 1;
        Some(*count - 1)
    };
    let ranks = BTreeMap::from_iter(nodes.iter().map(|&node| (node, rank(node).unwrap_or(0))));
    nodes.sort_by_key(|node| ranks[node]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rack_has_its_turn_before_any_has_a_second() {
        let racks = [(1, "a"), (2, "a"), (3, "b"), (4, "b"), (5, "c")];
        let racks = BTreeMap::from(racks.map(|(node, rack)| (NodeId(node), rack.to_owned())));
        let mut nodes = [2, 1, 3, 4, 6, 5].map(NodeId);
        alternate(&mut nodes, &racks);
        assert_eq!(nodes, [2, 3, 6, 5, 1, 4].map(NodeId));
    }
}
