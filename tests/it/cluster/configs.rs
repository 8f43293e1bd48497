//! What is set while a cluster runs.

use super::{ALL, move_to, moves, reassign};
use crate::configs::{BROKER, DELETE, GROUP, SET, TOPIC, described, edit};
use crate::harness::{Cluster, Record, eventually};
use crate::quotas::{WIRE, produce, set_quota};

#[test]
fn configs_and_quotas_hold_on_every_node_and_outlast_the_one_that_took_them() {
    let mut cluster = Cluster::start();
    cluster.topic("t", 1, &[]);
    let first = cluster.in_sync("t", ALL)[0].leader_id.0;
    let wire = &mut cluster.node(first).connect();
    edit(wire, BROKER, "", &[(SET, "log.retention.ms", "7200000")]).unwrap();
    edit(
        wire,
        GROUP,
        "g",
        &[(SET, "share.delivery.count.limit", "3")],
    )
    .unwrap();
    set_quota(cluster.node(first), WIRE, "producer_byte_rate", Some(10.0)).unwrap();
    cluster.node(first).kill();
    let others = Vec::from_iter(ALL.iter().copied().filter(|id| *id != first));
    for id in &others {
        let wire = &mut cluster.node(*id).connect();
        assert_eq!(described(wire, TOPIC, "t")["retention.ms"], "7200000");
        assert_eq!(
            described(wire, GROUP, "g")["share.delivery.count.limit"],
            "3"
        );
    }
    let next = cluster.in_sync("t", &others)[0].leader_id.0;
    assert!(produce(&mut cluster.node(next).connect(), 10_000) > 900_000);
}

#[test]
fn a_throttle_holds_a_move_back_until_it_is_deleted() {
    const RATE: &str = "leader.replication.throttled.rate";
    let mut cluster = Cluster::start();
    let value = "v".repeat(500_000);
    for (name, holder) in [("held", 1), ("free", 3)] {
        let topic = cluster.topic(name, 1, &[]);
        move_to(cluster.any(), name, &[holder]);
        topic.send(&vec![Record::new("k", &value); 16]).unwrap();
    }
    let wire = &mut cluster.node(1).connect();
    edit(wire, BROKER, "1", &[(SET, RATE, "1")]).unwrap();
    assert_eq!(reassign(cluster.any(), "held", Some(&[1, 2])), 0);
    // Moves of the same size from another node, which start later, are over first.
    for nodes in [&[3, 2][..], &[3, 2, 1]] {
        assert_eq!(reassign(cluster.any(), "free", Some(nodes)), 0);
        eventually("one move is left", || moves(cluster.any()).len() <= 1);
    }
    assert_eq!(moves(cluster.any()), [[vec![2], vec![]]]);
    edit(wire, BROKER, "1", &[(DELETE, RATE, "")]).unwrap();
    eventually("the move is over", || moves(cluster.any()).is_empty());
}
