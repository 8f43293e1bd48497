//! Behaviour that other implementations of Kafka's protocol have got wrong in front of their users.

use std::io::Write;

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, DeleteRecordsRequest, DeleteTopicsRequest,
    ListOffsetsRequest, MetadataRequest, OffsetForLeaderEpochRequest,
};
use kafka_protocol::protocol::Decodable;

use crate::harness::{
    Broker, RawBatch, Wire, eventually, fetch_request, name, produce_request, values_in,
};

pub fn list_offsets_request(topic: &str, timestamp: i64) -> ListOffsetsRequest {
    let partition = ListOffsetsPartition::default().with_timestamp(timestamp);
    let topic = ListOffsetsTopic::default().with_name(name(topic));
    ListOffsetsRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
}

pub fn epoch_request(topic: &str, epoch: i32) -> OffsetForLeaderEpochRequest {
    let partition = OffsetForLeaderPartition::default().with_leader_epoch(epoch);
    let topic = OffsetForLeaderTopic::default().with_topic(name(topic));
    OffsetForLeaderEpochRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
}

pub fn delete_records_request(topic: &str, offset: i64) -> DeleteRecordsRequest {
    let partition = DeleteRecordsPartition::default().with_offset(offset);
    let topic = DeleteRecordsTopic::default().with_name(name(topic));
    DeleteRecordsRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
}

fn list_offset(wire: &mut Wire, timestamp: i64) -> ListOffsetsPartitionResponse {
    let mut response = wire.call(9, &list_offsets_request("t", timestamp));
    response.topics.remove(0).partitions.remove(0)
}

fn broker_with_topic() -> (Broker, Wire) {
    let broker = Broker::start();
    broker.topic("t", 1, &[]);
    let wire = broker.connect();
    (broker, wire)
}

#[test]
fn what_old_librdkafka_probes_for_is_advertised_from_version_0() {
    let broker = Broker::start();
    let apis = broker
        .connect()
        .call(0, &ApiVersionsRequest::default())
        .api_keys;
    for key in [ApiKey::Produce, ApiKey::FindCoordinator] {
        let api = apis.iter().find(|api| api.api_key == key as i16);
        assert_eq!(api.map(|api| api.min_version), Some(0), "{key:?}");
    }
}

#[test]
fn a_too_new_api_versions_request_gets_version_0_on_a_connection_that_stays_open() {
    let (_broker, mut wire) = broker_with_topic();
    let frame = wire.raw_frame::<ApiVersionsRequest>(99, b"\xff\xff\xff");
    wire.stream.write_all(&frame).unwrap();
    let mut body = wire.receive_body::<ApiVersionsRequest>(0).unwrap();
    let refusal = ApiVersionsResponse::decode(&mut body, 0).unwrap();
    assert_eq!(refusal.error_code, ResponseError::UnsupportedVersion.code());
    let supported = wire.call(0, &ApiVersionsRequest::default());
    assert_eq!(refusal.api_keys, supported.api_keys);
}

#[test]
fn fetched_records_are_never_null() {
    let (_broker, mut wire) = broker_with_topic();
    for (topic, offset, error) in [
        ("t", 0, None),
        ("t", 1, Some(ResponseError::OffsetOutOfRange)),
        ("t", -1, Some(ResponseError::OffsetOutOfRange)),
        ("missing", 0, Some(ResponseError::UnknownTopicOrPartition)),
    ] {
        let fetched = wire.fetch(topic, offset);
        assert_eq!(ResponseError::try_from_code(fetched.error_code), error);
        assert_eq!(fetched.records, Some(Bytes::new()));
    }
}

#[test]
fn produce_gives_the_first_offset_and_each_refusal_its_own_code_and_minus_one() {
    let (_broker, mut wire) = broker_with_topic();
    let batch = RawBatch::of(&["a", "b", "c"]).seal();
    let offsets = [(); 2].map(|()| wire.produce("t", batch.clone()).base_offset);
    assert_eq!(offsets, [0, 3]);

    let mut damaged = batch.to_vec();
    damaged[70] ^= 1;
    let large = RawBatch::of(&[vec![0; 2 << 20]]).seal();
    let future = RawBatch {
        base_timestamp: i64::MAX / 2,
        ..RawBatch::of(&["v"])
    };
    for (topic, batch, error) in [
        ("missing", batch, ResponseError::UnknownTopicOrPartition),
        ("t", damaged.into(), ResponseError::CorruptMessage),
        ("t", large, ResponseError::MessageTooLarge),
        ("t", future.seal(), ResponseError::InvalidTimestamp),
    ] {
        let refused = wire.produce(topic, batch);
        assert_eq!(
            (refused.error_code, refused.base_offset),
            (error.code(), -1)
        );
        assert!(refused.error_message.is_some());
    }
    assert_eq!(list_offset(&mut wire, -1).offset, 6);
}

#[test]
fn a_fetch_gets_the_batch_that_holds_its_offset_and_none_before() {
    let (_broker, mut wire) = broker_with_topic();
    wire.produce("t", RawBatch::of(&["a", "b"]).seal());
    wire.produce("t", RawBatch::of(&["c", "d"]).seal());
    let expected = [(2, "c".to_owned()), (3, "d".to_owned())];
    for offset in [2, 3] {
        assert_eq!(values_in(&wire.fetch("t", offset).records), expected);
    }
}

#[test]
fn the_broker_computes_a_batchs_greatest_timestamp() {
    let (_broker, mut wire) = broker_with_topic();
    let batch = RawBatch {
        max_timestamp: -1,
        ..RawBatch::of(&["a", "b", "c"])
    };
    assert_eq!(wire.produce("t", batch.seal()).error_code, 0);
    let last = batch.base_timestamp + 2;
    for asked in [last, -3] {
        let found = list_offset(&mut wire, asked);
        assert_eq!((found.offset, found.timestamp), (2, last));
    }
    assert_eq!(list_offset(&mut wire, last + 1).offset, -1);
    let stored = wire.fetch("t", 0).records.unwrap();
    assert_eq!(stored[35..43], last.to_be_bytes());
}

#[test]
fn snappy_is_read_framed_and_raw() {
    let broker = Broker::start();
    let (topic, mut batch) = (broker.topic("t", 1, &[]), RawBatch::of(&["v"]));
    let raw = snap::raw::Encoder::new()
        .compress_vec(&batch.records)
        .unwrap();
    let mut framed = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec();
    framed.put_u32(raw.len() as u32);
    framed.put_slice(&raw);
    for records in [raw, framed] {
        (batch.attributes, batch.records) = (2, records);
        assert_eq!(broker.connect().produce("t", batch.seal()).error_code, 0);
    }
    assert_eq!(topic.values(), ["v", "v"]);
}

#[test]
fn every_api_has_the_same_leader_epoch_before_and_after_a_crash() {
    let (mut broker, mut wire) = broker_with_topic();
    wire.produce("t", RawBatch::of(&["a"]).seal());
    let epoch = wire.describe("t").partitions[0].leader_epoch;
    for _ in 0..2 {
        assert_eq!(wire.describe("t").partitions[0].leader_epoch, epoch);
        assert_eq!(
            wire.fetch("t", 0).records.unwrap()[12..16],
            epoch.to_be_bytes()
        );
        for timestamp in [-2, -1, 0] {
            assert_eq!(list_offset(&mut wire, timestamp).leader_epoch, epoch);
        }
        let end = &wire.call(4, &epoch_request("t", epoch)).topics[0].partitions[0];
        assert_eq!((end.leader_epoch, end.end_offset), (epoch, 1));
        let mut request = fetch_request("t", &[(0, 0)]);
        for (known, code) in [
            (epoch, 0),
            (epoch + 1, ResponseError::UnknownLeaderEpoch.code()),
        ] {
            request.topics[0].partitions[0].current_leader_epoch = known;
            assert_eq!(
                wire.call(12, &request).responses[0].partitions[0].error_code,
                code
            );
        }
        broker.restart();
        wire = broker.connect();
    }
}

#[test]
fn a_topic_id_outlives_a_crash_and_fences_a_topic_that_is_created_again() {
    let (mut broker, mut wire) = broker_with_topic();
    wire.produce("t", RawBatch::of(&["old"]).seal());
    let id = wire.describe("t").topic_id;
    broker.restart();
    let mut wire = broker.connect();
    assert!(!id.is_nil() && wire.describe("t").topic_id == id);

    let delete = DeleteTopicsRequest::default().with_topic_names(vec![name("t")]);
    wire.call(5, &delete);
    assert_ne!(wire.create_topic("t", 1, &[]).topic_id, id);
    assert_eq!(
        wire.produce("t", RawBatch::of(&["new"]).seal()).base_offset,
        0
    );
    let mut by_old_id = fetch_request("", &[(0, 0)]);
    by_old_id.topics[0].topic_id = id;
    let refused = &wire.call(13, &by_old_id).responses[0].partitions[0];
    assert_eq!(refused.error_code, ResponseError::UnknownTopicId.code());
}

#[test]
fn kafka_streams_can_create_and_trim_its_topics() {
    let broker = Broker::start();
    let config = [("cleanup.policy", "compact,delete"), ("retention.ms", "-1")];
    let mut wire = broker.connect();
    assert_eq!(wire.create_topic("t", 1, &config).replication_factor, 1);
    wire.produce("t", RawBatch::of(&["a", "b", "c"]).seal());
    for (offset, expected) in [
        (2, (0, 2)),
        (1, (0, 2)),
        (4, (1, -1)),
        (-2, (1, -1)),
        (-1, (0, 3)),
    ] {
        let result = &wire.call(2, &delete_records_request("t", offset)).topics[0].partitions[0];
        assert_eq!((result.error_code, result.low_watermark), expected);
    }
}

#[test]
fn a_malformed_frame_closes_its_own_connection_and_the_log_says_why() {
    let (broker, mut bystander) = broker_with_topic();
    let metadata =
        |version, body: &[u8]| broker.connect().raw_frame::<MetadataRequest>(version, body);
    let mut cut_short = bystander.frame(9, &produce_request("t", 0, "batch".into()));
    cut_short.truncate(cut_short.len() - 6);
    cut_short[3] -= 6;
    for (frame, cause) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "speaks HTTP"),
        (b"\x16\x03\x01\x02\x00\x01".to_vec(), "speaks TLS"),
        (b"\xff\xff\xff\xfb".to_vec(), "claims -5 bytes"),
        (b"\0\0\0\x01\0".to_vec(), "claims 1 bytes"),
        (
            b"\0\0\0\x0a\x03\xe7\0\0".to_vec(),
            "API 999 is not supported",
        ),
        (metadata(99, b""), "Metadata v99 is not supported"),
        (
            metadata(4, b"\x7f\xff\xff\xff"),
            "Metadata v4 request is malformed",
        ),
        (
            metadata(12, b"\xff\xff\xff\xff\x07"),
            "Metadata v12 request is malformed",
        ),
        (cut_short, "Produce v9 request is malformed"),
    ] {
        let mut wire = broker.connect();
        wire.stream.write_all(&frame).unwrap();
        assert!(wire.is_closed(), "{cause}");
        eventually(cause, || broker.log().contains(cause));
        assert_eq!(bystander.describe("t").error_code, 0);
    }
}
