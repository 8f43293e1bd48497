//! Retention by time and size, alone and beside rules.

use super::*;
use crate::harness::{RawBatch, eventually, numbered};

#[test]
fn a_quiet_topic_expires_and_tells_a_consumer_that_missed_a_record() {
    let (mut broker, topic) = start(&[("retention.ms", "100")]);
    send(&topic, numbered(3));
    eventually("all three expire", || topic.watermarks() == (3, 3));
    alter(&broker, "--config retention.ms=-1");
    broker.restart();
    assert_eq!(fetch_errors(&broker, [2, 3]), [OFFSET_OUT_OF_RANGE, 0]);
    assert_eq!(send(&topic, events("a3")), [3]);
    assert_eq!(seen(&topic), "a3");
}

#[test]
fn a_consumer_that_missed_only_ended_records_is_not_out_of_range() {
    let (broker, topic) = start(&[]);
    send(&topic, numbered(4));
    send(&topic, [command(DELETE, "2-3")]);
    alter(&broker, "--config retention.ms=1");
    eventually("the rest expires", || topic.watermarks().0 >= 2);
    let errors = fetch_errors(&broker, [1, 2, 3]);
    assert_eq!(errors, [OFFSET_OUT_OF_RANGE, 0, 0]);
}

#[test]
fn a_timestamp_from_the_far_future_does_not_hold_up_retention() {
    let unlimited = ("message.timestamp.after.max.ms", "9223372036854775807");
    let (broker, topic) = start(&[("retention.ms", "100"), unlimited]);
    let mut batch = RawBatch::of(&["from the future"]);
    batch.base_timestamp *= 2;
    assert_eq!(broker.connect().produce("t", batch.seal()).error_code, 0);
    eventually("it expires", || topic.watermarks() == (1, 1));
}

#[test]
fn retention_by_size_leaves_the_newest_segments() {
    let mebibyte = "1048576";
    let (_broker, topic) = start(&[("segment.bytes", mebibyte), ("retention.bytes", mebibyte)]);
    send(&topic, vec![Record::new("k", &"x".repeat(100_000)); 60]);
    // The limit, and less than one segment more.
    eventually("the oldest go", || topic.watermarks().0 >= 39);
    let offsets = topic.offsets();
    assert!(offsets.len() > 10, "{offsets:?}");
    assert_eq!(offsets, Vec::from_iter(offsets[0]..60));
}

#[test]
fn a_rule_does_not_protect_its_survivors_from_retention() {
    let broker = Broker::start();
    let topic = |name, more| {
        let config = [("whittle.keep", "first"), more];
        broker.topic(name, 1, &config)
    };
    let lasting = topic("lasting", ("retention.ms", "-1"));
    let expiring = topic("t", ("retention.ms", "100"));
    for topic in [&lasting, &expiring] {
        send(topic, events("a0"));
    }
    eventually("a0 expires", || expiring.watermarks() == (1, 1));
    alter(&broker, "--config retention.ms=-1");
    for topic in [&lasting, &expiring] {
        send(topic, events("a1"));
    }
    assert_eq!([seen(&lasting), seen(&expiring)], ["a0", "a1"]);
}

#[test]
fn delete_records_works_under_an_empty_cleanup_policy() {
    let (broker, topic) = start(&[("cleanup.policy", "")]);
    send(&topic, events("a0 b1 c2"));
    assert_eq!(delete_records(&broker, 2), Ok(2));
    assert_eq!(seen(&topic), "c2");
}
