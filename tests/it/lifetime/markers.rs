//! The `whittle.*` produce headers.

use rdkafka::error::RDKafkaErrorCode;

use super::*;
use crate::harness::{RawBatch, eventually, numbered};

#[test]
fn every_marker_works_under_every_policy_in_every_codec_inside_a_batch() {
    let broker = Broker::start();
    // Long enough for librdkafka to find compression worthwhile.
    let padded = |record: Record| record.header("padding", &"x".repeat(500));
    for (n, policy) in ["delete", "compact", "compact,delete"].iter().enumerate() {
        for codec in ["none", "gzip", "snappy", "lz4", "zstd"] {
            let topic = broker.topic(&format!("{codec}{n}"), 1, &[("cleanup.policy", policy)]);
            let topic = topic.with("compression.type", codec);
            let mut batch = events("a0 b1 c2 d3 b4 c5 e6 b7 c8 f9 g10");
            batch[6] = event("e6").header(PURGE, "1");
            batch[7] = event("b7").header(PURGE_KEY, "4");
            batch[8] = event("c8").header(KEEP_OF_KEY, "1");
            batch[9] = event("f9").header(DELETE, "3");
            send(&topic, batch.into_iter().map(padded));

            let survivors = events("b4 e6 b7 c8 f9 g10").into_iter().map(padded);
            let at = |(record, offset)| Record { offset, ..record };
            let expected = survivors.zip([4, 6, 7, 8, 9, 10]).map(at);
            assert_eq!(topic.read(), Vec::from_iter(expected), "{policy} {codec}");
        }
    }
}

#[test]
fn a_range_includes_both_ends_and_may_name_what_is_gone() {
    let (_broker, topic) = start(&[]);
    send(&topic, numbered(8));
    send(&topic, [command(PURGE, "1"), command(DELETE, "2-4,6")]);
    assert_eq!(topic.offsets(), [1, 5, 7]);
    send(&topic, [command(DELETE, "0,2-4,3,8"), command(PURGE, "0")]);
    assert_eq!(topic.offsets(), [1, 5, 7]);
}

#[test]
fn a_key_count_includes_its_carrier_unless_that_is_a_command() {
    let (_broker, topic) = start(&[]);
    send(&topic, events("a1 b1 a2 b2 a3 b3"));
    let keep_two = |value| event(value).header(KEEP_OF_KEY, "2");
    send(
        &topic,
        [keep_two("a4"), keep_two("b4").header(DELETE, "self")],
    );
    assert_eq!(seen(&topic), "b2 a3 b3 a4");
}

#[test]
fn a_key_count_runs_before_the_other_markers_of_its_record() {
    let (_broker, topic) = start(&[]);
    send(&topic, events("a1 a2"));
    let carrier = event("a3").header(DELETE, "1").header(KEEP_OF_KEY, "2");
    send(&topic, [carrier]);
    assert_eq!(seen(&topic), "a3");
}

#[test]
fn key_markers_reach_records_from_before_and_after_the_first_one_across_restarts() {
    let (mut broker, topic) = start(&[]);
    send(&topic, events("a1 b1 c1"));
    assert!(broker.stop().success());
    broker.restart();
    send(&topic, [event("a2").header(PURGE_KEY, "self")]);
    send(&topic, events("b2 c2"));
    assert!(broker.stop().success());
    broker.restart();
    send(&topic, [event("b3").header(PURGE_KEY, "self"), event("c3")]);
    broker.restart();
    send(&topic, [event("c4").header(KEEP_OF_KEY, "2")]);
    assert_eq!(seen(&topic), "a2 b3 c3 c4");
}

#[test]
fn an_empty_key_is_a_key() {
    let (_broker, topic) = start(&[]);
    let keyless = Record {
        key: None,
        ..event("keyless")
    };
    let snapshot = Record::new("", "new").header(PURGE_KEY, "self");
    send(&topic, [keyless, Record::new("", "old"), snapshot]);
    assert_eq!(seen(&topic), "keyless new");
}

#[test]
fn a_guard_becomes_necessary_when_the_topic_gains_a_partition() {
    let (broker, topic) = start(&[]);
    send(&topic, events("a0 b1 c2 a3"));
    send(&topic, [command(DELETE, "0")]);
    alter(&broker, "--partitions 2");
    let refused = Err(RDKafkaErrorCode::InvalidRecord);
    assert_eq!(topic.send(&[command(DELETE, "1")]), refused);
    assert_eq!(topic.send(&[command(DELETE, "t-0@1,2")]), refused);
    assert_eq!(
        topic.send(&[event("a").header(PURGE_KEY, "t-1@4")]),
        refused
    );
    assert_eq!(seen(&topic), "b1 c2 a3");

    // A key marker needs none, since it can only end records of its own key.
    let snapshot = event("a6").header(PURGE_KEY, "4");
    send(&topic, [command(DELETE, "t-0@1"), snapshot]);
    assert_eq!(seen(&topic), "c2 a6");
    send(&topic, [event("d7").header(PURGE, "self")]);
    assert_eq!(seen(&topic), "d7");
}

#[test]
fn a_number_may_be_quoted_padded_or_binary_in_every_marker() {
    let broker = Broker::start();
    for (n, two) in [" 2\t", "\"2\"", "\0\0\0\0\0\0\0\x02"].iter().enumerate() {
        for (m, (marker, expected)) in [
            ("WHITTLE.PURGE.BEFORE", "a2 a3 a4"),
            ("Whittle.Purge.Key.Before", "a2 a3 a4"),
            ("whittle.purge.key.KEEP", "a3 a4"),
            ("whittle.Delete", "a0 a1 a3 a4"),
        ]
        .into_iter()
        .enumerate()
        {
            let topic = broker.topic(&format!("t{n}{m}"), 1, &[]);
            let carrier = event("a4").header(marker, two);
            send(&topic, events("a0 a1 a2 a3").into_iter().chain([carrier]));
            assert_eq!(seen(&topic), expected, "{marker}={two:?}");
        }
    }
}

#[test]
fn a_refusal_names_the_header_the_cause_and_the_record_and_changes_nothing() {
    let (broker, topic) = start(&[]);
    send(&topic, events("a0"));
    let keyed = |marker, value| event("k").header(marker, value);
    for (bad, cause) in [
        (keyed(PURGE, "soon"), "is not an offset"),
        (keyed(PURGE, "3"), "beyond this record's own offset 2"),
        (keyed(PURGE_KEY, "3"), "beyond this record's own offset 2"),
        (keyed(DELETE, "0-3"), "beyond this record's own offset 2"),
        (keyed(DELETE, "1-0"), "runs backwards"),
        (keyed(DELETE, "other-0@0"), "is for \"other-0\""),
        (keyed(KEEP_OF_KEY, "self"), "is not a count"),
        (keyed("whittle.keep", "1"), "no such marker"),
        (Record::default().header(KEEP_OF_KEY, "1"), "has no key"),
    ] {
        let header = bad.headers[0].0.clone();
        let batch = RawBatch::of_records(&[keyed(DELETE, "0"), bad]);
        let answer = broker.connect().produce("t", batch.seal());
        assert_eq!(
            (answer.error_code, answer.base_offset),
            (INVALID_RECORD, -1)
        );
        let message = answer.error_message.unwrap();
        assert!(message.contains(&header), "{message}");
        assert!(message.contains(cause), "{message}");
        assert_eq!(answer.record_errors[0].batch_index, 1, "{message}");
    }
    assert_eq!(send(&topic, events("b1")), [1]);
    assert_eq!(seen(&topic), "a0 b1");
    eventually("a refusal is logged", || broker.log().contains(PURGE));
}

#[test]
fn a_refusal_names_every_record_at_fault_up_to_a_limit() {
    let (broker, _) = start(&[("cleanup.policy", "compact")]);
    let named = |records: &[Record]| {
        let batch = RawBatch::of_records(records).seal();
        let errors = broker.connect().produce("t", batch).record_errors;
        Vec::from_iter(errors.iter().map(|error| error.batch_index))
    };
    let (keyless, bad_marker) = (Record::default, event("k").header(PURGE, "soon"));
    assert_eq!(
        named(&[keyless(), event("k"), bad_marker, keyless()]),
        [0, 2, 3]
    );
    assert_eq!(
        named(&Vec::from_iter((0..5000).map(|_| keyless()))).len(),
        1000
    );
}

#[test]
fn markers_can_be_switched_off_and_on() {
    let (broker, topic) = start(&[]);
    send(&topic, events("a0 b1"));
    alter(&broker, "--config whittle.markers.enable=false");
    let refused = topic.send(&[command(DELETE, "0")]);
    assert_eq!(refused, Err(RDKafkaErrorCode::InvalidRecord));
    alter(&broker, "--delete-config whittle.markers.enable");
    send(&topic, [command(DELETE, "1")]);
    assert_eq!(seen(&topic), "a0");
}

#[test]
fn only_a_command_may_lack_a_key_on_a_compacted_topic() {
    let (_broker, topic) = start(&[("cleanup.policy", "compact")]);
    send(&topic, events("a0 b1"));
    let refused = topic.send(&[Record::default().header(DELETE, "0")]);
    assert_eq!(refused, Err(RDKafkaErrorCode::InvalidRecord));
    send(&topic, [Record::default().header(DELETE, "1-2")]);
    assert_eq!(seen(&topic), "a0");
}

#[test]
fn an_idempotent_retry_does_not_purge_what_came_after_the_first_try() {
    let (mut broker, topic) = start(&[]);
    send(&topic, events("a0"));
    let mut snapshot = RawBatch::of_records(&[event("s1").header(PURGE, "self")]);
    snapshot.producer = (7, 0, 0);
    assert_eq!(
        broker.connect().produce("t", snapshot.seal()).base_offset,
        1
    );
    send(&topic, events("a2"));
    broker.restart();
    assert_eq!(
        broker.connect().produce("t", snapshot.seal()).base_offset,
        1
    );
    assert_eq!(seen(&topic), "s1 a2");
}

#[test]
fn a_producer_is_remembered_after_its_records_are_purged() {
    let (mut broker, topic) = start(&[]);
    let produce = |broker: &Broker, sequence| {
        let mut batch = RawBatch::of(&["v"]);
        batch.producer = (7, 0, sequence);
        let answer = broker.connect().produce("t", batch.seal());
        (answer.error_code, answer.base_offset)
    };
    assert_eq!(produce(&broker, 0), (0, 0));
    send(&topic, [command(PURGE, "self")]);
    assert!(broker.stop().success());
    broker.restart();
    let out_of_order = 45;
    assert_eq!(produce(&broker, 0), (0, 0));
    assert_eq!(produce(&broker, 5), (out_of_order, -1));
    assert_eq!(produce(&broker, 1), (0, 2));
    assert_eq!(topic.offsets(), [2]);
}
