//! Records go in and come out through librdkafka.

use std::io::Write;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use rdkafka::Offset;
use rdkafka::error::RDKafkaErrorCode;

use crate::harness::{Broker, RawBatch, Record, Topic, eventually, numbered, produce_request};

#[test]
fn records_come_back_as_sent_in_every_codec() {
    let broker = Broker::start();
    for (id, codec) in ["none", "gzip", "snappy", "lz4", "zstd"].iter().enumerate() {
        let topic = broker.topic(codec, 1, &[]).with("compression.type", codec);
        let first = Record::new("k", &"value".repeat(400));
        let second = Record {
            offset: 1,
            ..Record::default()
        };
        let sent = [first.header("h", "1").header("h", "2"), second];
        assert_eq!(topic.send(&sent), Ok(vec![0, 1]));
        assert_eq!(topic.read(), sent);
        let stored = broker.connect().fetch(codec, 0).records.unwrap();
        assert_eq!(usize::from(stored[22] & 7), id, "{codec}");
    }
}

#[test]
fn every_acks_setting_stores_the_records() {
    let broker = Broker::start();
    for acks in ["0", "1", "all"] {
        let topic = broker.topic(acks, 1, &[]).with("acks", acks);
        topic.send(&numbered(3)).unwrap();
        eventually("the records are there", || topic.offsets() == [0, 1, 2]);
    }
    let request = produce_request("1", 0, RawBatch::of(&["v"]).seal()).with_acks(2);
    let refused = &broker.connect().call(9, &request).responses[0].partition_responses[0];
    assert_eq!(
        refused.error_code,
        ResponseError::InvalidRequiredAcks.code()
    );
}

#[test]
fn a_failure_with_acks_0_closes_the_connection() {
    let broker = Broker::start();
    let mut wire = broker.connect();
    let request = produce_request("missing", 0, RawBatch::of(&["v"]).seal());
    wire.send(9, &request.with_acks(0));
    assert!(wire.is_closed());
}

#[test]
fn a_purge_marker_moves_the_start_and_outlives_a_crash() {
    let mut broker = Broker::start();
    let topic = broker.topic("t", 1, &[]).with("enable.idempotence", "true");
    topic.send(&numbered(5)).unwrap();
    let snapshot = Record::new("s", "snapshot").header("whittle.purge.before", "3");
    assert_eq!(topic.send(&[snapshot]), Ok(vec![5]));
    broker.restart();
    assert_eq!(topic.watermarks(), (3, 6));
    let lagging = topic.read_from(Offset::Offset(1));
    assert_eq!(Vec::from_iter(lagging.iter().map(|r| r.offset)), [3, 4, 5]);
    assert_eq!(lagging[2].headers, []);
}

#[test]
fn a_refused_batch_is_logged_with_its_cause_but_cannot_flood_the_log() {
    let broker = Broker::start();
    let topic = broker.topic("t", 1, &[]);
    let marker = Record::new("k", "v").header("whittle.delete", "seven\n");
    assert_eq!(topic.send(&[marker]), Err(RDKafkaErrorCode::InvalidRecord));
    assert!(broker.log().contains("whittle.delete"));

    let mut request = produce_request("t", 0, "not a batch".into());
    let partitions = &mut request.topic_data[0].partition_data;
    partitions.resize(1000, partitions[0].clone());
    broker.connect().call(9, &request);
    assert!(broker.log().lines().count() < 100);
    let errors = broker.metric("whittle_request_errors_total", "api=\"Produce\"");
    assert_eq!((errors, topic.watermarks()), (1001.0, (0, 0)));
}

#[test]
fn pipelined_produces_are_stored_and_answered_in_order_on_every_shard() {
    let broker = Broker::start();
    let (topic, mut wire) = (broker.topic("t", 2, &[]), broker.connect());
    let request = |n: i32| produce_request("t", n % 2, RawBatch::of(&[n.to_string()]).seal());
    let frames: Vec<_> = (0..600).flat_map(|n| wire.frame(9, &request(n))).collect();
    wire.stream.write_all(&frames).unwrap();
    wire.stream.shutdown(std::net::Shutdown::Write).unwrap();
    for n in 0..600 {
        let response = wire.receive::<ProduceRequest>(9);
        assert_eq!(
            response.responses[0].partition_responses[0].base_offset,
            n / 2
        );
    }
    let odd: Vec<_> = (1..600).step_by(2).map(|n| n.to_string()).collect();
    assert_eq!(topic.partition(1).values(), odd);
}

#[test]
fn a_request_after_a_produce_sees_its_records() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("t", 1, &[]), broker.connect());
    let produce = produce_request("t", 0, RawBatch::of(&["v"]).seal()).with_acks(0);
    wire.send(9, &produce);
    assert_eq!(wire.fetch("t", 0).high_watermark, 1);
}

#[test]
fn a_retry_is_stored_once_and_no_producer_id_is_given_twice() {
    let mut broker = Broker::start();
    let topic = broker.topic("t", 1, &[]);
    let init = InitProducerIdRequest::default().with_transactional_id(None);
    let new_id = |broker: &Broker| broker.connect().call(4, &init).producer_id.0;
    let mut ids = vec![new_id(&broker), new_id(&broker), new_id(&broker)];
    let batch = RawBatch {
        producer: (ids[0], 0, 0),
        ..RawBatch::of(&["a", "b"])
    };
    for _ in 0..2 {
        let produced = broker.connect().produce("t", batch.seal());
        assert_eq!((produced.error_code, produced.base_offset), (0, 0));
        broker.restart();
        ids.extend([new_id(&broker), new_id(&broker)]);
    }
    assert_eq!(topic.values(), ["a", "b"]);
    ids.sort();
    assert!(ids[0] >= 0 && ids.windows(2).all(|pair| pair[0] < pair[1]));
}

#[test]
fn a_first_produce_creates_the_topic_unless_that_is_switched_off() {
    let mut broker = Broker::start_with(&["--default-partitions", "3"]);
    let topic = Topic::on(broker.client_config(&[]), "new").partition(2);
    assert_eq!(topic.send(&numbered(1)), Ok(vec![0]));
    broker.flags = vec!["--auto-create-topics=false".into()];
    broker.restart();
    let impatient = broker.client_config(&[("topic.metadata.propagation.max.ms", "10")]);
    let refused = Topic::on(impatient, "other").send(&numbered(1));
    assert_eq!(refused, Err(RDKafkaErrorCode::UnknownTopicOrPartition));
}
