//! Waits, byte limits and sessions.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::{DeleteTopicsRequest, FetchRequest, FetchResponse};

use crate::harness::{
    Broker, RawBatch, Wire, eventually, fetch_request, name, produce_request, values_in,
};

fn append(wire: &mut Wire, partition: i32, value: &str) {
    let request = produce_request("t", partition, RawBatch::of(&[value]).seal());
    let response = wire.call(9, &request);
    assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
}

/// Each partition in the response, and how many records it has.
fn counts(response: &FetchResponse) -> Vec<(i32, usize)> {
    let partitions = response.responses.iter().flat_map(|t| &t.partitions);
    let counts = partitions.map(|p| (p.partition_index, values_in(&p.records).len()));
    counts.collect()
}

/// Starts a fetch that would wait for ever, and returns once the broker has it.
fn wait_for(broker: &Broker, request: FetchRequest, min_bytes: i32) -> Wire {
    let mut wire = broker.connect();
    let waiting = || broker.metric("whittle_network_memory_bytes", "budget=\"sessions\"");
    let before = waiting();
    wire.send(
        12,
        &request.with_max_wait_ms(i32::MAX).with_min_bytes(min_bytes),
    );
    eventually("the fetch waits", || waiting() > before);
    wire
}

#[test]
fn a_waiting_fetch_is_woken_by_an_append_on_either_shard() {
    let broker = Broker::start();
    let (_, mut producer) = (broker.topic("t", 2, &[]), broker.connect());
    for (partition, positions, expected) in [
        (0, [(0, 0), (1, 0)], [(0, 1), (1, 0)]),
        (1, [(0, 1), (1, 0)], [(0, 0), (1, 1)]),
    ] {
        let mut consumer = wait_for(&broker, fetch_request("t", &positions), 1);
        append(&mut producer, partition, "wake");
        assert_eq!(counts(&consumer.receive::<FetchRequest>(12)), expected);
    }
}

#[test]
fn min_bytes_are_counted_over_all_shards() {
    let broker = Broker::start();
    let (_, mut producer) = (broker.topic("t", 2, &[]), broker.connect());
    let mut consumer = wait_for(&broker, fetch_request("t", &[(0, 0), (1, 0)]), 2500);
    for partition in [0, 1, 0] {
        append(&mut producer, partition, &"x".repeat(1000));
    }
    let response = consumer.receive::<FetchRequest>(12);
    assert_eq!(counts(&response), [(0, 2), (1, 1)]);
}

#[test]
fn at_its_deadline_a_fetch_gets_what_there_is() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("t", 2, &[]), broker.connect());
    let request = fetch_request("t", &[(0, 0), (1, 0)]).with_max_wait_ms(30);
    let request = request.with_min_bytes(1 << 20);
    assert_eq!(counts(&wire.call(12, &request)), [(0, 0), (1, 0)]);
    append(&mut wire, 1, "little");
    assert_eq!(counts(&wire.call(12, &request)), [(0, 0), (1, 1)]);
}

#[test]
fn a_wait_ends_when_the_topic_is_deleted_or_the_consumer_hangs_up() {
    let broker = Broker::start();
    broker.topic("t", 2, &[]);
    let request = fetch_request("t", &[(0, 0), (1, 0)]);
    drop(wait_for(&broker, request.clone(), 1));
    eventually("the fetch holds nothing", || {
        broker.metric("whittle_network_memory_bytes", "") == 0.0
    });

    let mut consumer = wait_for(&broker, request, 1);
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![name("t")]);
    broker.connect().call(5, &delete);
    let response = consumer.receive::<FetchRequest>(12);
    let partitions = &response.responses[0].partitions;
    assert!(partitions.iter().any(|p| p.error_code != 0));
}

#[test]
fn only_the_first_partition_with_records_may_pass_the_limits() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("t", 3, &[]), broker.connect());
    for partition in [1, 1, 2, 2] {
        append(&mut wire, partition, &"x".repeat(1000));
    }
    let mut request = fetch_request("t", &[(0, 0), (2, 0), (1, 0)]);
    let response = wire.call(12, &request.clone().with_max_bytes(1));
    assert_eq!(counts(&response), [(0, 0), (2, 1), (1, 0)]);
    for (limit, expected) in [(1, 0), (1500, 1)] {
        let partitions = request.topics[0].partitions.iter_mut();
        partitions.for_each(|partition| partition.partition_max_bytes = limit);
        let response = wire.call(12, &request);
        assert_eq!(counts(&response), [(0, 0), (2, 1), (1, expected)]);
    }
}

#[test]
fn a_session_reports_only_what_has_changed() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("t", 3, &[]), broker.connect());
    let full = fetch_request("t", &[(0, 0), (1, 0), (2, 0)]).with_session_epoch(0);
    let response = wire.call(12, &full);
    assert_eq!(counts(&response), [(0, 0), (1, 0), (2, 0)]);
    let next = |epoch, positions: &[_]| {
        let request = fetch_request("t", positions).with_session_epoch(epoch);
        request.with_session_id(response.session_id)
    };
    assert_eq!(counts(&wire.call(12, &next(1, &[]))), []);
    append(&mut wire, 1, "v");
    assert_eq!(counts(&wire.call(12, &next(2, &[]))), [(1, 1)]);
    assert_eq!(counts(&wire.call(12, &next(3, &[(1, 1)]))), []);

    append(&mut wire, 2, "v");
    let forget = ForgottenTopic::default().with_topic(name("t"));
    let forget = next(4, &[]).with_forgotten_topics_data(vec![forget.with_partitions(vec![2])]);
    assert_eq!(counts(&wire.call(12, &forget)), []);

    let elsewhere = broker.connect().call(12, &next(5, &[])).error_code;
    assert_eq!(elsewhere, ResponseError::FetchSessionIdNotFound.code());
    let skipped = wire.call(12, &next(6, &[])).error_code;
    assert_eq!(skipped, ResponseError::InvalidFetchSessionEpoch.code());
}

#[test]
fn a_session_serves_its_partitions_in_turn() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("t", 3, &[]), broker.connect());
    (0..3).for_each(|partition| append(&mut wire, partition, "v"));
    let mut request = fetch_request("t", &[(0, 0), (1, 0), (2, 0)]).with_max_bytes(1);
    let mut served = Vec::new();
    for epoch in 0..4 {
        let response = wire.call(12, &request.clone().with_session_epoch(epoch));
        served.extend(counts(&response).iter().filter(|p| p.1 > 0).map(|p| p.0));
        request = request
            .with_session_id(response.session_id)
            .with_topics(vec![]);
    }
    assert_eq!(served, [0, 1, 2, 0]);
}
