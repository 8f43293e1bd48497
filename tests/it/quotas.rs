//! Quotas. The rates are so low that no test depends on how fast it runs.

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};

use crate::groups::outcome;
use crate::harness::{
    Broker, RawBatch, Record, Wire, eventually, fetch_request, produce_request, text, values_in,
};

/// Each part's type, and its name unless it is the default.
type Entity<'a> = &'a [(&'a str, Option<&'a str>)];

pub const WIRE: Entity = &[("client-id", Some("wire"))];
const PRODUCED: &str = "producer_byte_rate";

pub fn quota_request(entity: Entity, key: &str, value: Option<f64>) -> AlterClientQuotasRequest {
    let parts = entity.iter().map(|(kind, name)| {
        EntityData::default()
            .with_entity_type(text(kind))
            .with_entity_name(name.map(text))
    });
    let edit = OpData::default()
        .with_key(text(key))
        .with_value(value.unwrap_or_default())
        .with_remove(value.is_none());
    let entry = EntryData::default()
        .with_entity(parts.collect())
        .with_ops(vec![edit]);
    AlterClientQuotasRequest::default().with_entries(vec![entry])
}

pub fn set_quota(
    broker: &Broker,
    entity: Entity,
    key: &str,
    value: Option<f64>,
) -> Result<(), Error> {
    let response = broker.connect().call(1, &quota_request(entity, key, value));
    outcome(response.entries[0].error_code)
}

/// Sends about `bytes` to the topic `t`, and gives the wait that the answer asks for.
pub fn produce(wire: &mut Wire, bytes: usize) -> i32 {
    let batch = RawBatch::of(&[&"v".repeat(bytes)]).seal();
    let response = wire.call(9, &produce_request("t", 0, batch));
    assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    response.throttle_time_ms
}

#[test]
fn quotas_are_stored_and_found_by_their_parts() {
    let mut broker = Broker::start();
    let entities: [Entity; 4] = [
        &[("client-id", Some("app"))],
        &[("user", None)],
        &[("user", Some("ann"))],
        &[("client-id", None), ("user", Some("ann"))],
    ];
    for (rate, entity) in (1..).zip(entities) {
        set_quota(&broker, entity, PRODUCED, Some(rate.into())).unwrap();
    }
    broker.restart();
    let find = |parts: &[(&str, i8, Option<&str>)], strict| {
        let parts = parts.iter().map(|(kind, how, name)| {
            let part = ComponentData::default().with_entity_type(text(kind));
            part.with_match_type(*how).with_match(name.map(text))
        });
        let request = DescribeClientQuotasRequest::default().with_components(parts.collect());
        let response = broker.connect().call(1, &request.with_strict(strict));
        let rates = response
            .entries
            .iter()
            .flatten()
            .map(|it| it.values[0].value as u8);
        outcome(response.error_code).map(|()| Vec::from_iter(rates))
    };
    assert_eq!(find(&[], false), Ok(vec![1, 2, 3, 4]));
    assert_eq!(find(&[("user", 2, None)], true), Ok(vec![2, 3]));
    assert_eq!(find(&[("user", 0, Some("ann"))], false), Ok(vec![3, 4]));
    assert_eq!(find(&[("client-id", 1, None)], false), Ok(vec![4]));
    assert_eq!(find(&[("ip", 2, None)], false), Ok(vec![]));
    assert_eq!(
        find(&[("user", 0, None)], false),
        Err(Error::InvalidRequest)
    );
    assert_eq!(
        find(&[("host", 2, None)], false),
        Err(Error::UnsupportedVersion)
    );

    let bad: [(Entity, _, _); 7] = [
        (WIRE, PRODUCED, 0.0),
        (WIRE, PRODUCED, 1.5),
        (WIRE, "request_percentage", f64::NAN),
        (WIRE, "producer_rate", 1.0),
        (&[], PRODUCED, 1.0),
        (&[("user", Some(""))], PRODUCED, 1.0),
        (&[("ip", None)], PRODUCED, 1.0),
    ];
    for (entity, key, value) in bad {
        assert_eq!(
            set_quota(&broker, entity, key, Some(value)),
            Err(Error::InvalidRequest)
        );
    }
    set_quota(&broker, entities[2], PRODUCED, None).unwrap();
    assert_eq!(find(&[], false), Ok(vec![1, 2, 4]));
}

#[test]
fn a_producer_over_its_quota_waits_on_every_shard_until_the_quota_is_lifted() {
    let broker = Broker::start();
    let topic = broker.topic("t", 1, &[]);
    set_quota(&broker, WIRE, PRODUCED, Some(1000.0)).unwrap();
    let mut greedy = broker.connect();
    assert_eq!(produce(&mut greedy, 5_000), 0);
    assert!((300_000..500_000).contains(&produce(&mut greedy, 500_000)));
    let held = produce_request("t", 0, RawBatch::of(&["held"]).seal());
    greedy.send(9, &held);
    // Successive connections go to different shards.
    eventually("both shards know", || {
        let wires = [broker.connect(), broker.connect()];
        wires.into_iter().all(|mut it| produce(&mut it, 1) > 0)
    });
    topic
        .send(&[Record::new("k", "of another client")])
        .unwrap();
    assert_eq!(topic.values().last().unwrap(), "of another client");
    assert!(!topic.values().contains(&"held".into()));
    assert!(broker.metric("whittle_throttled_seconds_total", PRODUCED) > 300.0);

    set_quota(&broker, WIRE, PRODUCED, None).unwrap();
    let response = greedy.receive::<kafka_protocol::messages::ProduceRequest>(9);
    assert_eq!(response.throttle_time_ms, 0);
    assert_eq!(topic.values().last().unwrap(), "held");
}

#[test]
fn a_consumer_with_a_quota_gets_short_answers_and_is_told_to_wait() {
    let broker = Broker::start();
    broker.topic("t", 1, &[]);
    for _ in 0..3 {
        produce(&mut broker.connect(), 20_000);
    }
    set_quota(
        &broker,
        &[("user", None)],
        "consumer_byte_rate",
        Some(100.0),
    )
    .unwrap();
    for version in [4, 12] {
        let response = broker
            .connect()
            .call(version, &fetch_request("t", &[(0, 0)]));
        assert_eq!(
            values_in(&response.responses[0].partitions[0].records).len(),
            1
        );
        assert!(
            response.throttle_time_ms > 190_000,
            "{}",
            response.throttle_time_ms
        );
    }
    assert_eq!(produce(&mut broker.connect(), 20_000), 0);
}

#[test]
fn quotas_are_refused_once_their_room_is_used_up() {
    let broker = Broker::start();
    let names = Vec::from_iter((0..200).map(|n| format!("{n:030000}")));
    let entries = names
        .iter()
        .map(|name| quota_request(&[("user", Some(name))], PRODUCED, Some(1.0)));
    let request = AlterClientQuotasRequest::default()
        .with_entries(entries.flat_map(|it| it.entries).collect());
    let entries = broker.connect().call(1, &request).entries;
    let stored = entries.iter().take_while(|it| it.error_code == 0).count();
    assert_eq!(
        (stored, outcome(entries[stored].error_code)),
        (138, Err(Error::PolicyViolation))
    );
    set_quota(&broker, &[("user", Some(&names[0]))], PRODUCED, None).unwrap();
    set_quota(&broker, &[("user", Some(&names[199]))], PRODUCED, Some(1.0)).unwrap();
}
