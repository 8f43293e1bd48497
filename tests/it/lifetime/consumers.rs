//! What a consumer sees of gaps: fetches, watermarks and lookups.

use kafka_protocol::messages::OffsetForLeaderEpochRequest;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::records::RecordBatchDecoder;
use rdkafka::Offset;

use super::*;
use crate::harness::{RawBatch, fetch_request, numbered, values_in};

const FIRST: [(&str, &str); 1] = [("whittle.keep", "first")];

#[test]
fn a_rewritten_batch_keeps_offsets_and_timestamps_and_ends_at_its_last_survivor() {
    let (broker, topic) = start(&[]);
    let batch = RawBatch::of(&["ended-0", "kept-1", "ended-2", "kept-3", "ended-4"]);
    broker.connect().produce("t", batch.seal());
    send(&topic, [event("x").header(DELETE, "0,2,4")]);

    let mut bytes = broker.connect().fetch("t", 0).records.unwrap();
    assert!(!holds(&bytes, "ended"));
    let last_offset_delta = i32::from_be_bytes(bytes[23..27].try_into().unwrap());
    assert_eq!(last_offset_delta, 3);
    let records = RecordBatchDecoder::decode(&mut bytes).unwrap().records;
    let found = records.iter().map(|r| (r.offset, r.timestamp));
    let expected = [1, 3].map(|n| (n, batch.base_timestamp + n));
    assert_eq!(Vec::from_iter(found), expected);
}

#[test]
fn a_batch_whose_survivors_lie_below_the_fetch_offset_is_not_sent() {
    let (broker, topic) = start(&[]);
    send(&topic, events("a0 b1 c2"));
    send(&topic, [event("d3").header(DELETE, "1-2")]);
    let fetched = broker.connect().fetch("t", 1);
    assert_eq!(values_in(&fetched.records), [(3, "d3".into())]);
}

#[test]
fn the_smallest_fetch_crosses_a_gap_of_many_segments() {
    let (broker, topic) = start(&[("segment.bytes", "1048576")]);
    let large = Record::new("k", &"x".repeat(100_000));
    send(&topic, events("a0").into_iter().chain(vec![large; 50]));
    send(&topic, [event("b51").header(DELETE, "1-50")]);
    let request = fetch_request("t", &[(0, 1)]).with_max_bytes(1);
    let response = broker.connect().call(12, &request);
    let records = &response.responses[0].partitions[0].records;
    assert_eq!(values_in(records), [(51, "b51".into())]);
}

#[test]
fn a_gap_at_the_end_is_sent_as_one_control_record() {
    let (broker, topic) = start(&[]);
    send(&topic, numbered(5));
    send(&topic, [command(DELETE, "2-4")]);
    let epoch = broker.connect().describe("t").partitions[0].leader_epoch;
    let mut bytes = broker.connect().fetch("t", 2).records.unwrap();
    let attributes = i16::from_be_bytes(bytes[21..23].try_into().unwrap());
    assert_eq!(attributes, 0x20, "control, and nothing else");
    let records = RecordBatchDecoder::decode(&mut bytes).unwrap().records;
    let ([gap], []) = (&records[..], &bytes[..]) else {
        panic!("{records:?}, then {bytes:?}");
    };
    assert_eq!((gap.offset, gap.producer_id), (4, -1));
    assert_eq!(gap.partition_leader_epoch, epoch);
    assert_eq!(gap.key.as_deref(), Some(&[0, 0, 0x7f, 0xff][..]));
    assert_eq!(topic.offsets(), [0, 1]);
}

#[test]
fn a_consumer_below_a_purge_skips_forward_even_if_nothing_survives() {
    let (_broker, topic) = start(&[]);
    send(&topic, numbered(3));
    send(&topic, [command(PURGE, "self")]);
    assert_eq!(topic.watermarks(), (3, 3));
    assert_eq!(topic.read_from(Offset::Offset(1)), []);
    send(&topic, events("a4"));
    assert_eq!(topic.read_from(Offset::Offset(1))[0].offset, 4);
}

#[test]
fn a_position_below_delete_records_stays_out_of_range_after_a_purge_and_a_crash() {
    let (mut broker, topic) = start(&[]);
    send(&topic, numbered(6));
    assert_eq!(delete_records(&broker, 2), Ok(2));
    assert_eq!(delete_records(&broker, 1), Ok(2));
    send(&topic, [command(PURGE, "5")]);
    broker.restart();
    let errors = fetch_errors(&broker, [1, 2, 4]);
    assert_eq!(errors, [OFFSET_OUT_OF_RANGE, 0, 0]);
}

#[test]
fn the_high_watermark_waits_for_the_next_survivor() {
    let (mut broker, topic) = start(&FIRST);
    send(&topic, events("a0 a1"));
    send(&topic, [event("a2"), command(PURGE, "0")]);
    broker.restart();
    let fetched = broker.connect().fetch("t", 1);
    assert_eq!((fetched.last_stable_offset, fetched.high_watermark), (1, 1));
    assert_eq!(values_in(&fetched.records), []);
    send(&topic, events("b4 b5"));
    assert_eq!(topic.watermarks(), (0, 5));
}

#[test]
fn trailing_duplicates_do_not_become_lag_when_the_rule_is_taken_away() {
    let (broker, topic) = start(&FIRST);
    send(&topic, events("a0 a1"));
    send(&topic, events("a2"));
    alter(&broker, "--delete-config whittle.keep");
    assert_eq!(topic.watermarks(), (0, 1));
    send(&topic, events("a3"));
    assert_eq!(topic.watermarks(), (0, 4));
}

#[test]
fn offsets_are_accepted_up_to_the_true_end_of_the_log() {
    let (broker, topic) = start(&FIRST);
    send(&topic, events("a0 a1 a2 a3"));
    assert_eq!(fetch_errors(&broker, [4, 5]), [0, OFFSET_OUT_OF_RANGE]);

    let epoch = broker.connect().describe("t").partitions[0].leader_epoch;
    let partition = OffsetForLeaderPartition::default().with_leader_epoch(epoch);
    let asked = OffsetForLeaderTopic::default().with_topic(name("t"));
    let request = OffsetForLeaderEpochRequest::default()
        .with_topics(vec![asked.with_partitions(vec![partition])]);
    let response = broker.connect().call(4, &request);
    assert_eq!(response.topics[0].partitions[0].end_offset, 4);

    let high_watermark = -1;
    assert_eq!(delete_records(&broker, high_watermark), Ok(1));
    assert_eq!(delete_records(&broker, 5), Err(OFFSET_OUT_OF_RANGE));
    assert_eq!(delete_records(&broker, 4), Ok(4));
    assert_eq!(topic.watermarks(), (4, 4));
}

#[test]
fn lookups_by_time_answer_with_survivors() {
    let (broker, topic) = start(&[]);
    let batch = RawBatch::of(&["0", "1", "2", "3", "4"]);
    let time = batch.base_timestamp;
    broker.connect().produce("t", batch.seal());
    send(&topic, [command(DELETE, "0,2,4")]);
    let highest_timestamp = -3;
    assert_eq!(look_up(&broker, time), (1, time + 1));
    assert_eq!(look_up(&broker, time + 2), (3, time + 3));
    assert_eq!(look_up(&broker, time + 4), (-1, -1));
    assert_eq!(look_up(&broker, highest_timestamp), (3, time + 3));
}

#[test]
fn ended_records_are_counted_by_cause() {
    let (broker, topic) = start(&[("whittle.keep", "a:first,b:1"), ("whittle.keep.by", "key")]);
    send(&topic, events("z0 y1 a2 a3 b4 b5 c6 d7 e8"));
    assert_eq!(delete_records(&broker, 1), Ok(1));
    let markers = event("d9").header(PURGE, "2").header(DELETE, "8");
    send(&topic, [markers.header(PURGE_KEY, "self"), tombstone("c")]);
    let causes = "delete_records purge duplicate count tombstone key_marker delete";
    for cause in causes.split(' ') {
        let label = format!("cause=\"{cause}\"");
        let ended = broker.metric("whittle_records_ended_total", &label);
        assert_eq!(ended, 1.0, "{cause}");
    }
}
