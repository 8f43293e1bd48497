//! A majority that is gone, and a cluster of two that loses a disk.

use std::fs;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::ElectLeadersRequest;
use kafka_protocol::messages::elect_leaders_request::TopicPartitions;

use super::ALL;
use crate::harness::{Broker, Cluster, Record, eventually, name};

/// For partition 0 of `t`. Gives the error code.
fn elect_unclean(broker: &Broker) -> i16 {
    let asked = TopicPartitions::default().with_topic(name("t"));
    let request = ElectLeadersRequest::default()
        .with_election_type(1)
        .with_topic_partitions(Some(vec![asked.with_partitions(vec![0])]));
    let mut results = broker.connect().call(2, &request).replica_election_results;
    results.remove(0).partition_result[0].error_code
}

fn await_second_format(cluster: &Cluster) {
    eventually("the format has risen", || {
        let mut nodes = cluster.nodes.values();
        nodes.all(|node| node.metric("whittle_format_level", "") >= 2.0)
    });
}

fn wipe(cluster: &mut Cluster, id: i32) {
    let node = cluster.node(id);
    node.kill();
    fs::remove_dir_all(node.data_dir()).unwrap();
    node.spawn(node.command());
}

#[test]
fn either_of_two_nodes_may_lose_its_disk() {
    let mut cluster = Cluster::of((1..=2).map(|_| Broker::new(&[])));
    cluster.restart();
    let topic = cluster.topic("t", 1, &[]);
    for id in [2, 1] {
        topic.send(&[Record::new("k", &id.to_string())]).unwrap();
        wipe(&mut cluster, id);
        cluster.node(id).await_ready();
        cluster.in_sync("t", &[1, 2]);
    }
    assert_eq!(topic.values(), ["2", "1"]);
}

#[test]
fn an_unclean_election_brings_a_cluster_back_from_its_last_disk() {
    let mut cluster = Cluster::start();
    let topic = cluster.topic("t", 1, &[("min.insync.replicas", "3")]);
    cluster.in_sync("t", ALL);
    topic.send(&[Record::new("k", "kept")]).unwrap();
    await_second_format(&cluster);
    let not_needed = ResponseError::ElectionNotNeeded.code();
    assert_eq!(elect_unclean(cluster.node(3)), not_needed);

    [1, 2].into_iter().for_each(|id| cluster.node(id).kill());
    [1, 2].into_iter().for_each(|id| wipe(&mut cluster, id));
    eventually("it is not ready", || {
        cluster.nodes[&3].http("/ready").0 == 503
    });
    assert_eq!(elect_unclean(cluster.node(3)), 0);
    let log = cluster.node(3).log();
    let audited = log.lines().filter(|it| it.contains("unclean_election"));
    let audited: Vec<_> = audited.collect();
    assert!(audited[0].contains("__cluster_metadata-0"), "{audited:?}");
    assert!(audited[1].contains("end_offset=1"), "{audited:?}");

    cluster.nodes.values_mut().for_each(Broker::await_ready);
    cluster.in_sync("t", ALL);
    topic.send(&[Record::new("k", "new")]).unwrap();
    assert_eq!(topic.values(), ["kept", "new"]);
}

#[test]
fn nodes_that_return_after_an_unclean_election_give_up_what_it_lost() {
    let mut cluster = Cluster::start();
    let topic = cluster.topic("t", 1, &[("min.insync.replicas", "1")]);
    topic.send(&[Record::new("k", "kept")]).unwrap();
    await_second_format(&cluster);
    cluster.in_sync("t", ALL);
    let signal = |cluster: &Cluster, signal| {
        // SAFETY: it takes no pointer. The child has not been waited for, so the id is still its own.
        let outcome = unsafe { libc::kill(cluster.nodes[&3].pid() as i32, signal) };
        assert_eq!(outcome, 0);
    };
    eventually("it has the record", || {
        cluster.nodes[&3].metric("whittle_producers", "") > 0.0
    });
    signal(&cluster, libc::SIGSTOP);
    eventually("it is down", || {
        (1..=2).all(|id| cluster.nodes[&id].metric("whittle_nodes_down", "") == 1.0)
    });
    // The others close a connection after 3 s of silence. Then nothing more reaches its sockets.
    std::thread::sleep(std::time::Duration::from_secs(4));
    cluster.in_sync("t", &[1, 2]);
    // A client that asked the paused node for metadata or a producer id would wait for a minute.
    let direct = topic.with("bootstrap.servers", &cluster.nodes[&1].address());
    let direct = direct.with("enable.idempotence", "false");
    direct.send(&[Record::new("k", "lost")]).unwrap();
    cluster.topic("lost", 1, &[]);
    [1, 2]
        .into_iter()
        .for_each(|id| assert!(cluster.node(id).stop().success()));
    signal(&cluster, libc::SIGCONT);

    eventually("the election is held", || {
        elect_unclean(&cluster.nodes[&3]) == 0
    });
    topic.send(&[Record::new("k", "new")]).unwrap();
    [1, 2].into_iter().for_each(|id| cluster.node(id).restart());
    cluster.in_sync("t", ALL);
    cluster.node(3).stop();
    assert_eq!(topic.values(), ["kept", "new"]);
    let unknown = ResponseError::UnknownTopicOrPartition.code();
    assert_eq!(
        cluster.node(1).connect().describe("lost").error_code,
        unknown
    );
}
