//! `get`, `forget`, a dry run, conditions in `bench`, and `inspect --why` of a running broker.

use serde_json::json;

use crate::harness::{Broker, Cluster, eventually};

#[test]
fn a_key_is_the_same_as_text_in_hex_in_base64_and_from_standard_input() {
    let broker = Broker::start();
    broker.feed("produce t -K:", "ann:1\nbob:2\nann:3\n");
    let page = broker.json("get t ann");
    assert_eq!(page["records"].as_array().unwrap().len(), 2);
    assert_eq!(broker.json("get t 616E6e --hex"), page);
    assert_eq!(broker.json("get t YW5u --base64"), page);
    for typed in ["ann", "ann\n", "ann\r\n"] {
        assert_eq!(broker.feed("get t -", typed), broker.cli("get t ann"));
    }
    broker.refuses("forget t ann", "--yes");
    assert_eq!(broker.json("forget t ann --yes")["ended_records"], 2);
    broker.refuses("get t ann", "no such record");
    assert_eq!(broker.cli("consume t"), "2\n");
}

#[test]
fn every_node_gives_the_dry_run_that_comes_true_and_says_why() {
    let cluster = Cluster::start();
    let first = cluster.any();
    first.cli("topic create t -p 3");
    first.feed("produce t -K: -p 1 -H type=Paid", "a:1\na:2\na:3\nb:4\n");
    first.feed("produce t -K: -p 2 -H type=Paid", "c:5\nc:6\n");
    let change = "topic alter t --config whittle.keep=Paid:1,Piad:1,*:all --config whittle.keep.by=key,header:type";
    let expected = json!({ "live_records": 6, "would_end": 3, "unmatched_types": ["Piad"] });
    for node in cluster.nodes.values() {
        assert_eq!(node.json(&format!("{change} --dry-run")), expected);
    }
    assert_eq!(first.cli("consume t").lines().count(), 6);
    first.cli(&format!("{change} --yes"));
    assert_eq!(first.cli("consume t").lines().count(), 3);
    for node in cluster.nodes.values() {
        let why = node.cli("inspect t -p 1 --why 0");
        assert!(why.contains("whittle.keep"), "{why}");
    }
}

#[test]
fn bench_sends_conditions_that_hold_and_times_that_end_its_records() {
    let broker = Broker::start();
    let bench = "bench -q --records 2000 --record-size 30 --partitions 3";
    let alone = "--producers 20 --keys 20 --in-flight 1 --request-size 1";
    for flags in ["--keys 50 --batch-size 1KiB -t t", alone] {
        let report = broker.json(&format!("{bench} --expect {flags}"));
        assert_eq!(report["check"]["received"], 2000);
    }
    let again = format!("{bench} --expect --keys 50 -t t");
    broker.refuses(&again, "expected none");
    broker.refuses(&format!("{again} --producers 2"), "--expect needs");
    broker.cli(&format!("{bench} -t brief --ttl 1..500ms"));
    eventually("they expire", || {
        broker.cli("consume brief --json").is_empty()
    });
}
