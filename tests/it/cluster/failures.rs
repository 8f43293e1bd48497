//! Nodes that are stopped, killed or wiped.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ElectLeadersRequest, elect_leaders_request};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, Producer};
use rdkafka::{Offset, TopicPartitionList};

use super::{ALL, reassign};
use crate::harness::{Cluster, PATIENCE, RawBatch, Record, eventually, name, numbered};

#[test]
fn every_node_takes_admin_requests_and_all_show_the_result_at_once() {
    let cluster = Cluster::start();
    for (id, node) in &cluster.nodes {
        let topic = format!("made-on-{id}");
        node.topic(&topic, 3, &[]);
        for other in cluster.nodes.values() {
            let partitions = other.connect().describe(&topic).partitions;
            let first = partitions.iter().map(|it| it.replica_nodes[0].0);
            assert_eq!(BTreeSet::from_iter(first).len(), 3);
        }
    }
    let leader = cluster.in_sync("made-on-1", ALL)[0].leader_id.0;
    let (_, follower) = cluster.nodes.iter().find(|(id, _)| **id != leader).unwrap();
    let refusals = [
        follower
            .connect()
            .produce("made-on-1", RawBatch::of(&["v"]).seal())
            .error_code,
        follower.connect().fetch("made-on-1", 0).error_code,
    ];
    assert_eq!(refusals, [ResponseError::NotLeaderOrFollower.code(); 2]);

    // The new first replica would be given the lead anyway, some seconds later.
    let next = leader % 3 + 1;
    assert_eq!(
        reassign(follower, "made-on-1", Some(&[next, leader, next % 3 + 1])),
        0
    );
    let asked = elect_leaders_request::TopicPartitions::default().with_topic(name("made-on-1"));
    let request = ElectLeadersRequest::default()
        .with_topic_partitions(Some(vec![asked.with_partitions(vec![0])]));
    let elect = || {
        follower
            .connect()
            .call(2, &request)
            .replica_election_results[0]
            .partition_result[0]
            .error_code
    };
    let not_needed = ResponseError::ElectionNotNeeded.code();
    eventually("the election is held", || {
        [0, not_needed].contains(&elect())
    });
    assert_eq!(
        follower.connect().describe("made-on-1").partitions[0]
            .leader_id
            .0,
        next
    );
    assert_eq!(elect(), not_needed);
}

#[test]
fn a_rolling_restart_fails_no_record_and_leaves_no_partition_without_a_leader() {
    let mut cluster = Cluster::start();
    let topic = cluster.topic("t", 3, &[("min.insync.replicas", "2")]);
    let is_over = AtomicBool::new(false);
    let sent = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let rounds = (0..2_000).take_while(|_| !is_over.load(Ordering::Relaxed));
            rounds
                .map(|_| topic.send(&numbered(5)).unwrap().len())
                .sum::<usize>()
        });
        for &id in ALL {
            cluster.in_sync("t", ALL);
            assert!(cluster.node(id).stop().success());
            let partitions = cluster.any().connect().describe("t").partitions;
            assert!(
                partitions
                    .iter()
                    .all(|it| it.leader_id.0 > 0 && it.leader_id.0 != id)
            );
            cluster.node(id).restart();
        }
        is_over.store(true, Ordering::Relaxed);
        writer.join().unwrap()
    });
    assert_eq!(topic.offsets(), Vec::from_iter(0..sent as i64));
}

#[test]
fn min_insync_replicas_holds_on_top_of_the_majority_and_the_metrics_say_why() {
    let mut cluster = Cluster::start();
    cluster.topic("strict", 1, &[("min.insync.replicas", "3")]);
    let leader = cluster.in_sync("strict", ALL)[0].leader_id.0;
    let others: Vec<_> = ALL.iter().copied().filter(|id| *id != leader).collect();
    cluster.node(others[0]).kill();
    let broker = &cluster.nodes[&leader];
    eventually("the metrics show it", || {
        let names = ["whittle_partitions_under_replicated", "whittle_nodes_down"];
        names.map(|name| broker.metric(name, "")) == [1.0; 2]
    });
    let refusal = broker
        .connect()
        .produce("strict", RawBatch::of(&["v"]).seal());
    assert_eq!(refusal.error_code, ResponseError::NotEnoughReplicas.code());

    cluster.node(others[1]).kill();
    let broker = &cluster.nodes[&leader];
    eventually("it has no leader", || {
        broker.metric("whittle_partitions_leaderless", "") == 1.0
    });
    let refusal = broker.connect().fetch("strict", 0);
    assert_eq!(
        refusal.error_code,
        ResponseError::NotLeaderOrFollower.code()
    );
}

#[test]
fn a_leader_without_its_lease_refuses_no_write_for_good() {
    let mut cluster = Cluster::start();
    cluster.topic("t", 1, &[("min.insync.replicas", "1")]);
    let leader = cluster.in_sync("t", ALL)[0].leader_id.0;
    let mut wire = cluster.node(leader).connect();
    // A successor could have given this offset out.
    let marked = RawBatch::of_records(&[Record::new("k", "v").header("whittle.delete", "9")]);
    let refusal = wire.produce("t", marked.seal());
    assert_eq!(refusal.error_code, ResponseError::InvalidRecord.code());

    for &id in ALL.iter().filter(|id| **id != leader) {
        cluster.node(id).kill();
    }
    let try_elsewhere = ResponseError::NotLeaderOrFollower.code();
    eventually("the lease is over", || {
        wire.fetch("t", 0).error_code == try_elsewhere
    });
    assert_eq!(wire.produce("t", marked.seal()).error_code, try_elsewhere);
}

#[test]
fn each_node_in_turn_may_lose_its_disk() {
    let mut cluster = Cluster::start();
    let topic = cluster.topic(
        "t",
        1,
        &[("whittle.keep", "first"), ("max.compaction.lag.ms", "500")],
    );
    let ended = Record::new("b", "ended").header("whittle.delete", "self");
    topic.send(&[Record::new("a", "first"), ended]).unwrap();
    for &id in ALL {
        cluster.in_sync("t", ALL);
        cluster.node(id).kill();
        let others: Vec<_> = ALL.iter().copied().filter(|it| *it != id).collect();
        cluster.in_sync("t", &others);
        fs::remove_dir_all(cluster.node(id).data_dir()).unwrap();
        cluster.node(id).restart();
    }
    cluster.in_sync("t", ALL);
    topic
        .send(&[Record::new("a", "again"), Record::new("c", "new")])
        .unwrap();
    assert_eq!(topic.values(), ["first", "new"]);
}

#[test]
fn transactions_and_their_offsets_outlive_the_death_of_any_node() {
    let mut cluster = Cluster::start();
    let topic = cluster.topic("t", 3, &[]);
    let mut config = cluster.client_config();
    let consumer: BaseConsumer = config.clone().set("group.id", "g").create().unwrap();
    let config = config
        .set("transactional.id", "x")
        .set("transaction.timeout.ms", "300000");
    let producer: BaseProducer = config.create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    let mut offsets = TopicPartitionList::new();
    offsets
        .add_partition_offset("t", 0, Offset::Offset(1))
        .unwrap();
    for &id in ALL {
        producer.begin_transaction().unwrap();
        for partition in 0..3 {
            topic
                .partition(partition)
                .send_through(&producer, &[Record::new("k", &id.to_string())]);
        }
        let group = consumer.group_metadata().unwrap();
        producer
            .send_offsets_to_transaction(&offsets, &group, PATIENCE)
            .unwrap();
        for name in ["t", "__consumer_offsets", "__transaction_state"] {
            cluster.in_sync(name, ALL);
        }
        cluster.node(id).kill();
        match id {
            2 => producer.abort_transaction(PATIENCE).unwrap(),
            _ => producer.commit_transaction(PATIENCE).unwrap(),
        }
        cluster.node(id).restart();
    }
    for partition in 0..3 {
        assert_eq!(topic.partition(partition).values(), ["1", "3"]);
    }
    eventually("the lag is reported, once", || {
        let lags = cluster
            .nodes
            .values()
            .map(|it| it.metric("whittle_consumer_lag_records", ""));
        // An aborted record is in the partition until something removes it.
        lags.sum::<f64>() == 2.0
    });
}
