//! The data directories under `tests/stored`, which every release must open.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kafka_protocol::messages::{
    DescribeAclsRequest, DescribeUserScramCredentialsRequest, InitProducerIdRequest,
};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Offset, TopicPartitionList};

use crate::harness::{BINARY, Broker, Cluster, PATIENCE, Record, Topic, eventually};

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/stored")
        .join(name)
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn holding(name: &str, flags: &[&str]) -> Broker {
    let broker = Broker::new(flags);
    copy(&stored(name), &broker.data_dir());
    broker
}

#[test]
fn every_kind_of_entry_of_each_format_can_be_read() {
    let mut printed = String::new();
    for (name, topics) in [
        (
            "format-1/single",
            "codecs retained markers counted compacted repaired ledger",
        ),
        ("format-1/node-1", "moving"),
        ("format-2/single", "long aborted marked"),
        ("format-2/keys", "timed forgotten mirrored"),
    ] {
        let broker = holding(name, &[]);
        for topic in topics.split(' ') {
            let mut inspect = Command::new(BINARY);
            inspect.args(["inspect", topic, "--records", "--data-dir"]);
            let output = inspect.arg(broker.data_dir()).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            printed += &String::from_utf8(output.stdout).unwrap();
        }
    }
    for entry in [
        "DeleteRecords, below 1",
        "retention, below 1",
        "whittle.keep=A:1,*:2 by key,header:type",
        "min.compaction.lag.ms has passed, below 5",
        "tombstones expire, below 5",
        "compaction, of 2 record(s)",
        "producer 1000 epoch 1 begins a transaction",
        "producers expire",
        "1 offset(s) dropped by a repair",
        "whittle.purge.before=2",
        "whittle.purge.key.before=self",
        "whittle.purge.key.keep=2",
        "whittle.delete=4",
        "voters [",
        ": empty",
        "format level 2",
        "whittle.ttl=*:36500d",
        "on 1: whittle.ttl=200ms",
        "1 offset(s) without a record, from a mirror",
        "whittle.ttl, of 1 record(s)",
        "whittle forget, of 1 record(s)",
    ] {
        assert!(printed.contains(entry), "{entry} is not in:\n{printed}");
    }
}

#[test]
fn a_single_node_of_format_1_serves_all_that_it_held() {
    let mut broker = holding(
        "format-1/single",
        &[
            "--acls",
            "--super-users=ANONYMOUS",
            "--offset-retention=100y",
        ],
    );
    broker.restart();
    let topic = |name| Topic::on(broker.client_config(&[]), name);
    let codecs = ["none", "gzip", "snappy", "lz4", "zstd"];
    assert_eq!(
        topic("codecs").values(),
        codecs.map(|it| it.to_owned() + &".".repeat(200))
    );
    topic("first")
        .send(&[Record::new("a", "again"), Record::new("c", "again")])
        .unwrap();
    for (name, values) in [
        ("retained", "new"),
        ("markers", "c5 e6 b7 c8"),
        ("first", "a0 b1 c3"),
        ("counted", "A1 B3 B4"),
        ("compacted", "a2 c4"),
        ("repaired", "before after"),
    ] {
        assert_eq!(topic(name).values().join(" "), values, "{name}");
    }
    let ledger = topic("ledger");
    ledger.send(&[Record::new("k", "later")]).unwrap();
    eventually("the open transaction is aborted", || {
        ledger.values() == ["committed", "later"]
    });

    let consumer: BaseConsumer = broker
        .client_config(&[("group.id", "readers")])
        .create()
        .unwrap();
    let mut asked = TopicPartitionList::new();
    for name in ["first", "ledger"] {
        asked.add_partition(name, 0);
    }
    let committed = consumer.committed_offsets(asked, PATIENCE).unwrap();
    let offsets = committed.elements().into_iter().map(|it| it.offset());
    assert_eq!(Vec::from_iter(offsets), [Offset::Offset(1); 2]);

    let mut wire = broker.connect();
    eventually("a lag monitor can read the offsets", || {
        crate::consumer_groups::monitored_commits(&mut wire)
            .is_some_and(|it| it == ["v4 readers first-0 1", "v4 readers ledger-0 1"])
    });
    assert_ne!(wire.describe("gone").error_code, 0);
    let users = wire.call(
        0,
        &DescribeUserScramCredentialsRequest::default().with_users(None),
    );
    assert_eq!(users.results[0].user.as_str(), "ann");
    let any = DescribeAclsRequest::default()
        .with_resource_type_filter(1)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(1)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(1)
        .with_permission_type(1);
    assert_eq!(
        wire.call(3, &any).resources[0].acls[0].principal.as_str(),
        "User:ann"
    );
    let fresh = wire.call(
        4,
        &InitProducerIdRequest::default().with_transactional_id(None),
    );
    assert!(
        fresh.producer_id.0 >= 2000,
        "ids below that have been given out"
    );
}

#[test]
fn a_cluster_of_format_1_serves_all_that_it_held_and_finishes_its_move() {
    let mut cluster = Cluster::of((1..=3).map(|id| holding(&format!("format-1/node-{id}"), &[])));
    cluster.restart();
    cluster.in_sync("replicated", &[1, 2, 3]);
    cluster.in_sync("moving", &[3]);
    let topic = |name| Topic::on(cluster.client_config(), name);
    topic("replicated")
        .send(&[Record::new("a", "again"), Record::new("b", "b5")])
        .unwrap();
    assert_eq!(topic("replicated").values(), ["a0", "c3", "b5"]);
    assert_eq!(topic("moving").values(), ["v"]);
}

#[test]
fn a_single_node_of_format_2_serves_all_that_it_held_and_goes_on_counting() {
    let mut broker = holding("format-2/single", &[]);
    broker.restart();
    let config = broker.client_config(&[("isolation.level", "read_uncommitted")]);
    let topic = |name| Topic::on(config.clone(), name);
    assert_eq!(topic("marked").values(), ["b2", "a4"]);

    assert_eq!(topic("aborted").values(), ["a0", "a1", "b2"]);
    let tombstone = Record {
        value: None,
        ..Record::new("a", "")
    };
    topic("aborted").send(&[tombstone]).unwrap();
    assert_eq!(topic("aborted").values(), ["b2", ""]);

    // It keeps 600, and offset 300 was deleted by a command at 700.
    topic("long").send(&vec![Record::new("k", "v"); 2]).unwrap();
    let expected = (101..703).filter(|offset| ![300, 700].contains(offset));
    assert_eq!(topic("long").offsets(), Vec::from_iter(expected));
}

#[test]
fn deadlines_erasures_and_mirrors_of_format_2_hold_in_a_directory_and_in_a_backup() {
    let flags = ["--offset-retention=100y"];
    let restored = Broker::new(&flags);
    let mut restore = Command::new(BINARY);
    restore
        .args(["restore", "--from"])
        .arg(stored("format-2/backup"));
    let output = restore.arg("--data-dir").arg(restored.data_dir()).output();
    assert!(output.unwrap().status.success());
    for mut broker in [holding("format-2/keys", &flags), restored] {
        broker.restart();
        broker.cli("produce timed -k window -v duplicate");
        broker.cli("produce timed -k last -v new --expect-key-last none");
        assert_eq!(broker.cli("consume timed"), "century\nfirst\nnew\n");
        assert_eq!(broker.cli("consume forgotten -g readers"), "b3\n");
        broker.cli("produce forgotten -k b -v b4 --expect-key-last 3");
        let mirrored = Topic::on(broker.client_config(&[]), "mirrored");
        assert_eq!(mirrored.offsets(), [0, 2, 4]);
        assert!(broker.cli("quota list").contains("ann"));
    }
}

#[test]
fn a_cluster_of_format_2_serves_all_that_it_held() {
    let mut cluster = Cluster::of((1..=3).map(|id| holding(&format!("format-2/node-{id}"), &[])));
    cluster.restart();
    cluster.in_sync("replicated", &[1, 2, 3]);
    let topic = Topic::on(cluster.client_config(), "replicated");
    topic.send(&[Record::new("b", "b3")]).unwrap();
    assert_eq!(topic.values(), ["a2", "b3"]);
}
