//! `mirror`. `tests/clients/test_kafka_home.py` has it copy from Apache Kafka.

use super::{Running, command};
use crate::harness::{Broker, Cluster, eventually};

#[test]
fn a_mirror_that_is_killed_and_loses_its_targets_leader_copies_each_record_once() {
    let (source, mut cluster) = (Broker::start(), Cluster::start());
    source.cli("topic create t -p 2");
    let lines = String::from_iter((0..2000).map(|n| format!("k{n}:{n}\n")));
    source.feed("produce t -K: -q -z lz4", &lines);
    source.cli("produce t -p 0 -v x --delete t-0@3-9,self");
    let line = format!("mirror --from {}", source.address());
    let everything =
        |broker: &Broker| [0, 1].map(|it| broker.cli(&format!("consume t -p {it} --json")));

    let follow = cluster.any().line(&format!("{line} --follow"));
    let following = Running(command(&follow).spawn().unwrap());
    eventually("the topic is there", || {
        cluster.any().connect().describe("t").error_code == 0
    });
    let leader = cluster.in_sync("t", &[1, 2, 3])[0].leader_id.0;
    source.feed("produce t -K: -q", &lines);
    cluster.node(leader).kill();
    source.feed("produce t -K: -q", &lines);
    eventually("it has followed", || {
        everything(cluster.any()) == everything(&source)
    });
    source.feed("produce t -K: -q", &lines);
    drop(following);

    cluster.any().cli(&line);
    assert_eq!(everything(cluster.any()), everything(&source));
    assert_eq!(cluster.any().json(&line)["records"], 0);
}

#[test]
fn a_mirror_leaves_alone_what_others_have_written_and_committed() {
    let (source, target) = (Broker::start(), Broker::start());
    source.feed("produce t", "a\nb\nc\n");
    source.cli("consume t -g readers -n 1");
    let line = format!("mirror --from {} -t t", source.address());
    target.cli(&line);
    assert_eq!(target.cli("consume t -g readers -n 1"), "b\n");
    target.cli(&line);
    assert_eq!(target.cli("consume t -g readers -n 1"), "c\n");

    target.cli("produce t -v own");
    source.feed("produce t", "d\ne\n");
    target.refuses(&line, "t-0");
    assert_eq!(target.cli("consume t"), "a\nb\nc\nown\n");
    source.refuses(&line, "the same cluster");
}
