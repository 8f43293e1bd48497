//! `produce`, `consume` and `group`.

use std::io::{BufRead, BufReader};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;

use super::{Running, command, fail};
use crate::harness::{Broker, PATIENCE, Record, eventually};

#[test]
fn json_carries_every_byte_and_a_position_says_where_to_begin() {
    let broker = Broker::start();
    let records = [
        r#"{"topic":"t","partition":0,"offset":0,"timestamp":1000,"key":"k","value":{"base64":"/wA="},"headers":[["h",null]]}"#,
        r#"{"topic":"t","partition":0,"offset":1,"timestamp":5000,"key":null,"value":"a\nb\u009b","headers":[]}"#,
    ];
    let lines = records.join("\n") + "\n";
    broker.feed("produce t --json -z zstd", &lines);
    assert_eq!(broker.cli("consume t --json"), lines);
    assert_eq!(broker.feed("produce t -K: -H h=1", "x:y:z\r\n"), "t-0@2\n");
    for position in ["1", "-2", "1970-01-01T00:00:02Z"] {
        let first = broker.cli(&format!("consume t --json -n1 --from {position}"));
        assert_eq!(first.trim_end(), records[1]);
    }
    assert_eq!(
        broker.cli("consume t --from 1h -o --headers -K|"),
        "t-0@2 [h=1] x|y:z\n"
    );
    assert_eq!(broker.cli("consume t --from end"), "");
    broker.refuses("consume missing", "there is no topic");
    broker.refuses("consume t -p 1", "no partition 1");
}

#[test]
fn a_refusal_names_its_line_and_the_lines_before_it_are_stored() {
    let broker = Broker::start();
    broker.cli("topic create t -c max.message.bytes=1KiB -c retention.ms=30d");
    assert_eq!(
        broker.json("topic describe t")["configs"]["retention.ms"],
        "2592000000"
    );
    let (fits, too_large) = ("a".repeat(600), "b".repeat(2000));
    let marked = r#"{"headers":[["whittle.purge.before","99"]]}"#;
    for (flag, input, cause) in [
        (
            "-q",
            format!("{fits}\n{fits}\n{too_large}\nc\n"),
            "line 3: ",
        ),
        (
            "--json",
            format!("{{\"value\":\"d\"}}\n{marked}\n"),
            "line 2: whittle.purge.before",
        ),
        ("-K:", "k:e\nf\n".into(), "line 2: there is no \":\""),
        (
            "--json",
            "{\"valeu\":\"g\"}".into(),
            "unknown field `valeu`",
        ),
        ("--delete=0", String::new(), "nothing was sent"),
    ] {
        fail(&broker.line(&format!("produce t {flag}")), &input, cause);
    }
    assert_eq!(broker.cli("consume t"), format!("{fits}\n{fits}\nd\ne\n"));
    broker.cli("produce t -v last --purge-before 3");
    assert_eq!(broker.cli("consume t"), "e\nlast\n");
}

#[test]
fn keys_go_where_javas_partitioner_puts_them_and_aborted_records_are_left_out() {
    let broker = Broker::start();
    let topic = broker.topic("t", 5, &[]);
    let settings = [("partitioner", "murmur2"), ("transactional.id", "id")];
    let producer: BaseProducer = broker.client_config(&settings).create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    let keys =
        Vec::from_iter((1..=20).map(|length| "é".repeat(length / 2) + &"k".repeat(length % 2)));
    producer.begin_transaction().unwrap();
    for key in &keys {
        producer
            .send(BaseRecord::to("t").key(key).payload("theirs"))
            .unwrap();
    }
    producer.commit_transaction(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    topic.send_through(&producer, &[Record::new("k", "aborted")]);
    producer.abort_transaction(PATIENCE).unwrap();
    broker.feed("produce t --tombstone", &keys.join("\n"));
    for partition in 0..5 {
        let lines = broker.cli(&format!("consume t -K: -p {partition}"));
        let (theirs, ours): (Vec<_>, Vec<_>) = lines.lines().partition(|it| it.ends_with("theirs"));
        assert_eq!(theirs.concat().replace("theirs", ""), ours.concat());
    }
    assert_eq!(broker.cli("consume t").lines().count(), 40);
    assert!(broker.cli("consume t --uncommitted").contains("aborted"));
}

#[test]
fn a_group_goes_on_where_it_stopped_and_its_lag_is_also_counted_in_live_records() {
    let broker = Broker::start();
    broker.feed("produce t", "a\nb\nc\nd\n");
    assert_eq!(broker.cli("consume t -g g -n 1"), "a\n");
    broker.cli("produce t -v e --delete 1-2");
    let lags = || {
        let group = broker.json("group describe g");
        json!([group["lag"], group["live_lag"]])
    };
    assert_eq!(lags(), json!([4, 2]));
    assert_eq!(
        broker.json("group reset g --to end --dry-run")["partitions"][0]["to"],
        5
    );
    broker.refuses("group reset g --to end", "--yes");
    assert_eq!(broker.cli("consume t -g g"), "d\ne\n");
    broker.cli("group reset g --to -1 --yes");
    assert_eq!(lags(), json!([1, 1]));
    assert_eq!(broker.json("group list")[0]["name"], "g");
    broker.feed("group delete g", "y\n");
    broker.refuses("group describe g", "there is no consumer group");
}

#[test]
fn a_following_consumer_shares_a_group_with_librdkafka() {
    let broker = Broker::start();
    broker.topic("t", 2, &[]);
    let mut ours = Running(
        command(&broker.line("consume t -g g -f -o"))
            .spawn()
            .unwrap(),
    );
    let mut printed = BufReader::new(ours.0.stdout.take().unwrap()).lines();
    broker.cli("produce t -p 1 -v first");
    assert_eq!(printed.next().unwrap().unwrap(), "t-1@0 first");
    broker.refuses("group delete g --yes", "has 1 member(s)");

    let theirs: BaseConsumer = broker.client_config(&[("group.id", "g")]).create().unwrap();
    theirs.subscribe(&["t"]).unwrap();
    eventually("librdkafka has a partition", || {
        theirs.poll(std::time::Duration::ZERO);
        theirs.assignment().unwrap().count() == 1
    });
    let left = 1 - theirs.assignment().unwrap().elements()[0].partition();
    broker.cli(&format!("produce t -p {} -v theirs", 1 - left));
    let place = broker.cli(&format!("produce t -p {left} -v ours"));
    assert_eq!(
        printed.next().unwrap().unwrap(),
        place.replace('\n', " ours")
    );
    let group = broker.json("group describe g");
    assert_ne!(
        group["partitions"][0]["member"],
        group["partitions"][1]["member"]
    );
}
