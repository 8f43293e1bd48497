//! Connections move to the shard that they talk to, and their clients cannot tell.

use kafka_protocol::messages::{FetchRequest, ProduceRequest};

use crate::harness::{Broker, RawBatch, fetch_request, produce_request, values_in};

const MOVES: &str = "whittle_connections_moved_total";

/// One of its two partitions is on each shard.
fn with_topic() -> Broker {
    let broker = Broker::start();
    assert_eq!(broker.connect().create_topic("t", 2, &[]).error_code, 0);
    broker
}

#[test]
fn a_producer_that_moves_with_requests_in_its_pipeline_loses_none_and_keeps_their_order() {
    let broker = with_topic();
    let mut wire = broker.connect();
    for partition in [0, 1] {
        for n in 0..100 {
            let batch = RawBatch::of(&[n.to_string().repeat(n * 10 + 1)]).seal();
            wire.send(9, &produce_request("t", partition, batch));
        }
        for n in 0..100 {
            let answer = &wire.receive::<ProduceRequest>(9).responses[0].partition_responses[0];
            assert_eq!((answer.error_code, answer.base_offset), (0, n));
        }
    }
    assert!((1.0..=2.0).contains(&broker.metric(MOVES, "")));
}

#[test]
fn a_consumer_takes_its_fetch_session_along() {
    let broker = with_topic();
    let mut producer = broker.connect();
    for partition in [0, 1] {
        producer.call(
            9,
            &produce_request("t", partition, RawBatch::of(&["v"]).seal()),
        );
    }
    // Both are dealt to the same shard, so one of them must move.
    let mut wires = [(); 3].map(|()| broker.connect());
    for (partition, wire) in (0..).zip(wires.iter_mut().step_by(2)) {
        let first = fetch_request("t", &[(partition, 0)]).with_session_epoch(0);
        let session = wire.call(12, &first).session_id;
        for epoch in 1..40 {
            let next = FetchRequest::default().with_session_id(session);
            let answer = wire.call(12, &next.with_session_epoch(epoch));
            assert_eq!(answer.error_code, 0);
            let records = &answer.responses[0].partitions[0].records;
            assert_eq!(values_in(records), [(0, "v".into())]);
        }
    }
    assert_eq!(broker.metric(MOVES, ""), 1.0);
}
