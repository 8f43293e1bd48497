//! `cluster`, and changing a topic's replication factor.

use serde_json::Value;

use crate::harness::{Broker, Cluster, eventually};

/// One figure of each node.
fn figures(broker: &Broker, name: &str) -> Vec<u64> {
    let status = broker.json("cluster status");
    let figure = |node: &Value| node[name].as_u64().unwrap();
    status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .map(figure)
        .collect()
}

#[test]
fn a_node_is_drained_given_its_share_again_and_decommissioned() {
    let mut cluster = Cluster::start();
    let first = &cluster.nodes[&1];
    first.cli("topic create t -p 6 -r 1");
    first.feed("produce t -K:", "a:1\nb:2\nc:3\nd:4\n");
    let records = first
        .cli("consume t -o")
        .lines()
        .map(String::from)
        .collect::<std::collections::BTreeSet<_>>();
    first.refuses("cluster drain 3", "no other replica in sync");
    first.cli("cluster move t 0 --to 3,1");
    first.cli("cluster elect --topic t");
    assert_eq!(first.json("topic describe t")["partitions"][0]["leader"], 3);
    first.refuses("topic alter t -r 4", "3 are up");
    first.cli("topic alter t -r 3");
    cluster.in_sync("t", &[1, 2, 3]);

    first.cli("cluster drain 3 --dry-run");
    assert!(figures(first, "leaders")[2] > 0);
    first.cli("cluster drain 3");
    assert_eq!(figures(first, "leaders")[2], 0);
    first.cli("cluster rebalance");
    assert_eq!(figures(first, "leaders"), [2, 2, 2]);

    first.refuses("cluster decommission 3 --yes", "--replication-factor 2");
    first.refuses("topic alter t -r 2", "--yes");
    first.cli("topic alter t -r 2 --yes");
    assert_eq!(first.json("cluster decommission 3 --yes")["removed"], false);
    assert_eq!(figures(first, "replicas"), [6, 6, 0]);
    cluster.node(3).stop();
    let first = &cluster.nodes[&1];
    assert_eq!(first.json("cluster decommission 3 --yes")["removed"], true);
    eventually("node 3 is forgotten", || figures(first, "id") == [1, 2]);
    assert_eq!(
        records,
        first
            .cli("consume t -o")
            .lines()
            .map(String::from)
            .collect()
    );
}
