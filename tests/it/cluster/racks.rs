//! What a node tells of the others: their racks, and their copies of the metadata.

use std::collections::BTreeSet;

use kafka_protocol::messages::MetadataRequest;

use super::ALL;
use crate::admin::quorum_request;
use crate::harness::{Broker, Cluster, eventually};

#[test]
fn every_node_knows_the_racks_and_spreads_replicas_over_them() {
    const RACKS: [&str; 3] = ["east", "east", "west"];
    let mut cluster = Cluster::of(RACKS.map(|rack| Broker::new(&["--rack", rack])));
    cluster.restart();
    for node in cluster.nodes.values() {
        eventually("it knows them", || {
            let brokers = node.connect().call(12, &MetadataRequest::default()).brokers;
            brokers
                .iter()
                .map(|it| it.rack.as_deref())
                .eq(RACKS.map(Some))
        });
    }
    cluster.any().cli("topic create t -p 6 -r 2");
    for partition in cluster.any().connect().describe("t").partitions {
        let racks = partition
            .replica_nodes
            .iter()
            .map(|id| RACKS[id.0 as usize - 1]);
        assert_eq!(BTreeSet::from_iter(racks).len(), 2);
    }
}

#[test]
fn every_node_describes_the_quorum_and_who_is_missing_from_it() {
    let mut cluster = Cluster::start();
    let describe = |node: &Broker| {
        let mut response = node.connect().call(2, &quorum_request());
        response.topics.remove(0).partitions.remove(0)
    };
    let first = describe(cluster.any());
    assert!(
        first
            .current_voters
            .iter()
            .map(|it| &it.replica_id.0)
            .eq(ALL)
    );
    cluster.node(first.leader_id.0).kill();
    for node in cluster.nodes.values().filter(|node| node.is_running()) {
        eventually("another leads", || {
            let next = describe(node);
            let silent = next
                .current_voters
                .iter()
                .filter(|it| it.log_end_offset < 0);
            next.leader_epoch > first.leader_epoch
                && silent.map(|it| it.replica_id).eq([first.leader_id])
        });
    }
}
