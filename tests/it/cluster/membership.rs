//! Forming a cluster, growing it and shrinking it.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{BrokerId, UnregisterBrokerRequest};

use super::{ALL, cluster_id, move_to, moves, reassign};
use crate::harness::{Broker, Cluster, Record, Topic, eventually, free_port, numbered};

fn retire(broker: &Broker, node: i32) -> String {
    let request = UnregisterBrokerRequest::default().with_broker_id(BrokerId(node));
    let response = broker.connect().call(0, &request);
    response
        .error_message
        .map_or(String::new(), |it| it.to_string())
}

#[test]
fn a_single_node_becomes_a_clusters_first_and_can_then_be_lost() {
    let mut single = Broker::start_with(&["--node-id", "2"]);
    let topic = single.topic("t", 1, &[("whittle.keep", "first")]);
    topic.send(&numbered(3)).unwrap();
    let id = cluster_id(&single);
    single.kill();
    single.flags.clear();
    let mut cluster = Cluster::of([Broker::new(&[]), single, Broker::new(&[])]);
    cluster.restart();
    assert_eq!(cluster_id(cluster.any()), id);
    move_to(cluster.any(), "t", &[2, 1, 3]);
    cluster.in_sync("t", ALL);
    cluster.node(2).kill();
    let topic = Topic::on(cluster.client_config(), "t");
    topic
        .send(&[Record::new("k1", "again"), Record::new("k3", "v3")])
        .unwrap();
    assert_eq!(topic.values(), ["v0", "v1", "v2", "v3"]);

    let alone = cluster.node(2);
    alone.flags.truncate(4);
    let refusal = alone.command().output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("start with --peers"));
}

#[test]
fn a_node_is_added_and_another_is_retired_by_moving_replicas() {
    let mut cluster = Cluster::start();
    let topic = cluster.topic("t", 1, &[]);
    topic.send(&numbered(100)).unwrap();
    let member = cluster.peers.split(',').nth(2).unwrap();
    let (peers, id) = (
        format!("{member},4@127.0.0.1:{}", free_port()),
        cluster_id(cluster.any()),
    );
    let fourth = Broker::start_with(&["--node-id", "4", "--peers", &peers, "--join", &id]);
    cluster.nodes.insert(4, fourth);
    eventually("all know of it", || {
        cluster
            .nodes
            .values()
            .all(|it| it.metric("whittle_nodes", "") == 4.0)
    });
    let invalid = ResponseError::InvalidReplicaAssignment.code();
    for nodes in [&[1, 2, 9][..], &[1, 1, 2], &[]] {
        assert_eq!(reassign(cluster.any(), "t", Some(nodes)), invalid);
    }

    // A move to a node that is down waits, and can be cancelled.
    cluster.node(4).kill();
    assert_eq!(reassign(cluster.any(), "t", Some(&[2, 3, 4])), 0);
    assert_eq!(moves(cluster.any()), [[[4], [1]]]);
    assert_eq!(reassign(cluster.any(), "t", None), 0);
    eventually("the move is undone", || moves(cluster.any()).is_empty());
    assert_eq!(
        reassign(cluster.any(), "t", None),
        ResponseError::NoReassignmentInProgress.code()
    );
    cluster.node(4).restart();

    assert!(retire(cluster.any(), 1).contains("reassign them first"));
    move_to(cluster.any(), "t", &[4, 2, 3]);
    let partitions = cluster.node(1).data_dir().join("partitions");
    eventually("only the metadata is left", || {
        partitions.read_dir().unwrap().count() == 1
    });
    assert!(retire(cluster.any(), 1).contains("stop it first"));
    cluster.node(1).kill();
    eventually("it is retired", || retire(cluster.any(), 1).is_empty());
    assert!(retire(cluster.any(), 1).contains("has no node 1"));

    // Two of the four would be no majority.
    eventually("it has no vote", || {
        cluster.any().metric("whittle_metadata_voters", "") == 3.0
    });
    cluster.in_sync("t", &[2, 3, 4]);
    cluster.node(2).kill();
    cluster.in_sync("t", &[3, 4]);
    let mut wire = cluster.any().connect();
    eventually("a topic is made", || {
        wire.create_topic("u", 1, &[]);
        wire.describe("u").error_code == 0
    });
    assert_eq!(Topic::on(cluster.client_config(), "t").read().len(), 100);
}
