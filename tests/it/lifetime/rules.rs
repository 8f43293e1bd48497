//! `whittle.keep` and `whittle.keep.by`.

use std::time::Duration;

use super::*;
use crate::harness::{RawBatch, eventually, numbered};

const KEEP: &str = "whittle.keep";
const BY: &str = "whittle.keep.by";
const LAG: &str = "min.compaction.lag.ms";

/// The value `aX1` under the key `a`, with the type `X`, for each word.
fn typed(values: &str) -> impl Iterator<Item = Record> {
    let typed = |value: &str| event(value).header("type", &value[1..2]);
    values.split_whitespace().map(typed)
}

#[test]
fn each_type_has_its_own_rule_and_the_rest_follow_the_star() {
    let (_broker, topic) = start(&[(KEEP, "F:first,N:2,A:all,*:1"), (BY, "key,header:type")]);
    for round in 1..=3 {
        let values = "aF# aN# aA# aX# bF#".replace('#', &round.to_string());
        send(&topic, typed(&values));
    }
    assert_eq!(seen(&topic), "aF1 aA1 bF1 aN2 aA2 aN3 aA3 aX3");
}

#[test]
fn without_a_header_the_type_is_the_key() {
    let (_broker, topic) = start(&[(KEEP, "a:1,b:first"), (BY, "key")]);
    send(&topic, events("a1 b1 c1 a2 b2 c2"));
    assert_eq!(seen(&topic), "b1 c1 a2 c2");
}

#[test]
fn a_header_alone_groups_across_keys_and_makes_no_tombstones() {
    let (_broker, topic) = start(&[(KEEP, "1"), (BY, "header:type")]);
    send(&topic, typed("aX1 bX2 aY3").chain([tombstone("a")]));
    assert_eq!(seen(&topic), "bX2 aY3 -a");
}

#[test]
fn a_key_and_a_type_do_not_run_together() {
    let (_broker, topic) = start(&[(KEEP, "first"), (BY, "key,header:type")]);
    let record = |key, kind| Record::new(key, "kept").header("type", kind);
    send(
        &topic,
        [record("ab", "c"), record("a", "bc"), record("abc", "")],
    );
    assert_eq!(topic.offsets(), [0, 1, 2]);
}

#[test]
fn groups_are_per_partition() {
    let broker = Broker::start();
    let topic = broker.topic("t", 2, &[(KEEP, "first")]);
    send(&topic, events("a1 a2"));
    send(&topic.partition(1), events("a3 a4"));
    assert_eq!([seen(&topic), seen(&topic.partition(1))], ["a1", "a3"]);
}

#[test]
fn a_count_spares_records_that_lack_a_part_of_their_group() {
    let (_broker, topic) = start(&[(KEEP, "1"), (BY, "key,header:type")]);
    let keyless = typed("aX1 aX2").map(|r| Record { key: None, ..r });
    send(
        &topic,
        keyless.chain(events("a3 a4")).chain(typed("aX5 aX6")),
    );
    assert_eq!(seen(&topic), "aX1 aX2 a3 a4 aX6");
}

#[test]
fn a_count_is_of_live_records() {
    let (_broker, topic) = start(&[(KEEP, "2")]);
    send(&topic, events("a0 a1"));
    send(&topic, [command(DELETE, "1"), event("a3")]);
    assert_eq!(seen(&topic), "a0 a3");
    send(&topic, events("a4"));
    assert_eq!(seen(&topic), "a3 a4");
}

#[test]
fn a_key_marker_and_a_count_by_type_know_what_the_other_has_ended() {
    let (_broker, topic) = start(&[(KEEP, "2"), (BY, "header:type")]);
    send(&topic, typed("bX0 aX1"));
    send(&topic, [event("a2").header(PURGE_KEY, "self")]);
    send(&topic, typed("cX3"));
    assert_eq!(seen(&topic), "bX0 a2 cX3");
    send(&topic, typed("aX4 dX5 eX6"));
    send(&topic, [event("a7").header(KEEP_OF_KEY, "2")]);
    assert_eq!(seen(&topic), "a2 dX5 eX6 a7");
}

#[test]
fn a_tombstone_takes_no_place_in_a_count_and_ends_an_earlier_tombstone() {
    let (_broker, topic) = start(&[(KEEP, "1")]);
    send(
        &topic,
        [event("a0"), tombstone("a"), event("a2"), event("a3")],
    );
    assert_eq!(topic.offsets(), [1, 3]);
    send(&topic, [tombstone("a")]);
    assert_eq!(topic.offsets(), [4]);
}

#[test]
fn a_tombstone_acts_under_all_but_not_without_a_rule() {
    let (broker, topic) = start(&[]);
    send(&topic, [event("a0"), event("b1"), tombstone("a")]);
    assert_eq!(seen(&topic), "a0 b1 -a");
    alter(&broker, "--config whittle.keep=all");
    assert_eq!(seen(&topic), "b1 -a");
}

#[test]
fn an_old_tombstone_gets_its_full_time_from_the_rule_that_makes_it_act() {
    let (broker, topic) = start(&[("delete.retention.ms", "3000")]);
    send(&topic, [event("a0"), tombstone("a")]);
    std::thread::sleep(Duration::from_secs(3));
    let before_the_rule = std::time::Instant::now();
    alter(&broker, "--config whittle.keep=1");
    eventually("the tombstone goes", || topic.offsets().is_empty());
    // A slow machine can only make this longer.
    assert!(before_the_rule.elapsed() >= Duration::from_millis(2900));
}

#[test]
fn delete_records_and_key_markers_free_a_group_the_same_after_a_restart() {
    let (mut broker, topic) = start(&[(KEEP, "first"), (BY, "header:type")]);
    send(&topic, typed("aW0 bX1 cY2 dZ3 eV4"));
    assert_eq!(delete_records(&broker, 2), Ok(2));
    let forget = |key| event(key).header(PURGE_KEY, "self").header(DELETE, "self");
    send(&topic, [forget("c"), forget("d")]);
    send(&topic, typed("aW7 cY8 eV9"));
    broker.restart();
    send(&topic, typed("aW10 bX11 cY12 dZ13 eV14"));
    assert_eq!(seen(&topic), "eV4 aW7 cY8 bX11 dZ13");
}

#[test]
fn a_retry_gets_its_first_offset_though_its_record_was_dropped() {
    let (broker, topic) = start(&[(KEEP, "first")]);
    send(&topic, events("a0"));
    let mut batch = RawBatch::of_records(&events("a1"));
    batch.producer = (7, 0, 0);
    assert_eq!(broker.connect().produce("t", batch.seal()).base_offset, 1);
    send(&topic, [tombstone("a")]);
    assert_eq!(broker.connect().produce("t", batch.seal()).base_offset, 1);
    assert_eq!(seen(&topic), "-a");
}

#[test]
fn the_lag_holds_back_a_count_but_no_tombstone_or_marker() {
    let (mut broker, topic) = start(&[(KEEP, "1"), (LAG, HOUR_MS)]);
    send(&topic, events("a0 b1 c2 a3 b4"));
    send(
        &topic,
        [tombstone("b"), event("c6").header(KEEP_OF_KEY, "1")],
    );
    broker.restart();
    assert_eq!(seen(&topic), "a0 a3 -b c6");
    alter(&broker, "--config min.compaction.lag.ms=1");
    eventually("a0 is old enough", || seen(&topic) == "a3 -b c6");
}

#[test]
fn a_longer_lag_protects_records_that_had_passed_the_shorter_one() {
    let (broker, topic) = start(&[(KEEP, "1"), (LAG, "1")]);
    send(&topic, events("a0 b1 b2"));
    eventually("the lag has passed", || seen(&topic) == "a0 b2");
    alter(&broker, "--config min.compaction.lag.ms=3600000");
    send(&topic, events("a3"));
    assert_eq!(seen(&topic), "a0 b2 a3");
    alter(&broker, "--delete-config min.compaction.lag.ms");
    assert_eq!(seen(&topic), "b2 a3");
}

#[test]
fn a_change_of_rule_has_acted_when_it_is_answered_and_outlives_a_crash() {
    let (mut broker, topic) = start(&[(KEEP, "3")]);
    send(&topic, typed("aX0 aY1 bX2 aX3 bY4"));
    alter(&broker, "--config whittle.keep=2");
    assert_eq!(seen(&topic), "aY1 bX2 aX3 bY4");
    alter(
        &broker,
        "--config whittle.keep=X:1 --config whittle.keep.by=header:type",
    );
    broker.restart();
    assert_eq!(seen(&topic), "aY1 aX3 bY4");
    alter(&broker, "--delete-config whittle.keep");
    broker.restart();
    send(&topic, typed("cX5"));
    assert_eq!(seen(&topic), "aY1 aX3 bY4 cX5");
}

#[test]
fn records_from_before_first_hold_their_group_until_the_last_is_gone() {
    let (broker, topic) = start(&[]);
    send(&topic, events("a0 a1"));
    alter(&broker, "--config whittle.keep=first");
    send(&topic, [command(DELETE, "0"), event("a3")]);
    assert_eq!(seen(&topic), "a1");
    send(&topic, [command(DELETE, "1"), event("a5"), event("a6")]);
    assert_eq!(seen(&topic), "a5");
}

#[test]
fn first_is_exact_over_keys_that_have_gone_to_disk() {
    let (mut broker, topic) = start(&[(KEEP, "first")]);
    let all = numbered(30_000);
    for count in [10_000, 20_000] {
        send(&topic, all[..count].to_vec());
        assert!(broker.stop().success());
        broker.restart();
    }
    send(&topic, all.clone());
    let values = all.into_iter().filter_map(|record| record.value);
    assert!(topic.values().into_iter().eq(values));
}

#[test]
fn a_bad_rule_is_refused_with_its_config_and_its_cause() {
    let broker = Broker::start();
    for (config, cause) in [
        (&[(KEEP, "last")][..], "is not a rule"),
        (&[(KEEP, "A:1,A:first"), (BY, "key")], "listed twice"),
        (&[(KEEP, "A:1")], "need whittle.keep.by"),
        (&[(BY, "header:")], "header:NAME"),
    ] {
        let answer = broker.connect().create_topic("t", 1, config);
        let (invalid_config, message) = (40, answer.error_message.unwrap());
        assert_eq!(answer.error_code, invalid_config);
        assert!(message.contains(config[0].0), "{message}");
        assert!(message.contains(cause), "{message}");
    }
}
