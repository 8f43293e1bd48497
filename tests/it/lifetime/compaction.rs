//! Kafka's keep-latest compaction, alone and beside markers and rules.

use super::*;
use crate::harness::{RawBatch, eventually, numbered};

/// Compaction that comes soon, with no further write.
fn eager(more: &[(&'static str, &'static str)]) -> Vec<(&'static str, &'static str)> {
    let config = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "100"),
    ];
    [&config, more].concat()
}

#[track_caller]
fn await_seen(topic: &Topic, expected: &str) {
    eventually(&format!("{expected:?} is left"), || seen(topic) == expected);
}

#[test]
fn each_pass_supersedes_what_earlier_ones_kept_across_a_crash() {
    let (mut broker, topic) = start(&eager(&[]));
    send(&topic, events("a0 b1 a2 c3"));
    await_seen(&topic, "b1 a2 c3");
    broker.restart();
    assert_eq!(seen(&topic), "b1 a2 c3");
    send(&topic, [event("b4"), tombstone("c")]);
    await_seen(&topic, "a2 b4 -c");
    assert_eq!(
        (topic.offsets(), topic.watermarks()),
        (vec![2, 4, 5], (0, 6))
    );
}

#[test]
fn a_tombstone_waits_for_its_horizon_over_a_restart_and_then_goes_on_a_quiet_topic() {
    let (mut broker, topic) = start(&eager(&[]));
    send(&topic, [event("a0"), event("b1"), tombstone("b")]);
    await_seen(&topic, "a0 -b");
    assert!(broker.stop().success());
    broker.restart();
    assert_eq!(seen(&topic), "a0 -b");
    alter(&broker, "--config delete.retention.ms=100");
    await_seen(&topic, "a0");
    assert_eq!(topic.watermarks(), (0, 3));
}

#[test]
fn a_command_supersedes_nothing_and_is_no_tombstone() {
    let (_broker, topic) = start(&eager(&[]));
    let commands = [event("a4"), tombstone("b")].map(|r| r.header(DELETE, "self"));
    send(&topic, events("a0 b1 c2 c3").into_iter().chain(commands));
    await_seen(&topic, "a0 b1 c3");
}

#[test]
fn deleting_the_newest_record_uncovers_an_older_one_and_a_key_marker_does_not() {
    let (broker, topic) = start(&eager(&[]));
    let forget_b = event("b").header(PURGE_KEY, "self").header(DELETE, "self");
    let mut batch = events("a0 a1 b2 b3 c4 c5");
    batch.extend([command(DELETE, "1"), forget_b]);
    let answer = broker
        .connect()
        .produce("t", RawBatch::of_records(&batch).seal());
    assert_eq!(answer.error_code, 0);
    await_seen(&topic, "a0 c5");
}

#[test]
fn a_rule_takes_the_place_of_compaction_until_it_is_deleted() {
    let (broker, topic) = start(&eager(&[("whittle.keep", "2")]));
    let witness = broker.topic("witness", 1, &eager(&[]));
    for topic in [&topic, &witness] {
        send(topic, events("a0 a1 a2"));
    }
    await_seen(&witness, "a2");
    assert_eq!(seen(&topic), "a1 a2");
    alter(&broker, "--delete-config whittle.keep");
    await_seen(&topic, "a2");
}

#[test]
fn young_records_are_left_until_the_lag_is_lowered() {
    let config = |lag_ms| {
        let lag = ("min.compaction.lag.ms", lag_ms);
        [("cleanup.policy", "compact"), ("segment.ms", "100"), lag]
    };
    let (broker, topic) = start(&config(HOUR_MS));
    let witness = broker.topic("witness", 1, &config("0"));
    for topic in [&topic, &witness] {
        send(topic, events("a0 a1"));
    }
    await_seen(&witness, "a1");
    assert_eq!(seen(&topic), "a0 a1");
    alter(&broker, "--config min.compaction.lag.ms=0");
    await_seen(&topic, "a1");
}

#[test]
fn a_pass_waits_until_enough_of_the_log_is_dirty() {
    let config = [("cleanup.policy", "compact"), ("segment.ms", "100")];
    let (broker, topic) = start(&config);
    let witness = broker.topic("witness", 1, &config);
    send(&topic, numbered(1000).into_iter().chain(events("a1 a2")));
    eventually("the first pass is done", || topic.offsets().len() == 1001);
    send(&topic, events("a3"));
    send(&witness, events("a0 a1"));
    await_seen(&witness, "a1");
    assert!(seen(&topic).ends_with("v999 a2 a3"));
    alter(&broker, "--config min.cleanable.dirty.ratio=0");
    eventually("a2 goes", || seen(&topic).ends_with("v999 a3"));
}

#[test]
fn a_converted_topic_loses_superseded_and_keyless_records() {
    let (broker, topic) = start(&[("segment.ms", "100")]);
    let keyless = Record {
        key: None,
        ..event("keyless")
    };
    send(&topic, [event("a0"), keyless, event("a2")]);
    alter(&broker, "--config cleanup.policy=compact");
    await_seen(&topic, "a2");
}

#[test]
fn delete_records_needs_the_delete_policy_and_a_purge_does_not() {
    let (broker, topic) = start(&[("cleanup.policy", "compact")]);
    send(&topic, events("a0 b1"));
    let policy_violation = 44;
    assert_eq!(delete_records(&broker, 1), Err(policy_violation));
    send(&topic, [command(PURGE, "1")]);
    assert_eq!(topic.watermarks(), (1, 2));
}

#[test]
fn more_keys_than_memory_holds_take_more_passes() {
    let log_level = "info,whittle::partition=debug";
    let flags = [
        "--shards",
        "1",
        "--memory",
        "64MiB",
        "--log-level",
        log_level,
    ];
    let broker = Broker::start_with(&flags);
    let (topic, mut wire) = (broker.topic("t", 1, &[]), broker.connect());
    let (keys, at_once) = (500_000, 25_000);
    for first in (0..keys).step_by(at_once).chain([0]) {
        let records = (first..first + at_once).map(|key| Record::new(&key.to_string(), ""));
        let batch = RawBatch::of_records(&Vec::from_iter(records));
        assert_eq!(wire.produce("t", batch.seal()).error_code, 0);
    }
    alter(
        &broker,
        "--config cleanup.policy=compact --config segment.ms=1",
    );
    let ended = || broker.metric("whittle_records_ended_total", "compaction");
    eventually("the last pass is done", || {
        broker.log().contains(&format!("to={}", keys + at_once))
    });
    assert!(broker.log().matches("compacted").count() > 1);
    assert_eq!(ended(), at_once as f64);
    assert_eq!(look_up(&broker, 0).0, at_once as i64);
    assert_eq!(topic.watermarks(), (0, (keys + at_once) as i64));
}
