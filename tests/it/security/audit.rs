//! The lines that removals and changes of rule leave in the log.

use bytes::Bytes;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DeleteRecordsRequest, IncrementalAlterConfigsRequest};
use serde_json::{Value, json};

use super::Operation::{All, Write};
use super::{Secured, TOPIC};
use crate::harness::{Broker, RawBatch, eventually, name, produce_request, text};

/// A batch of one record that has no key, no value and this short header.
pub fn marked(header: &str, value: &str) -> Bytes {
    let sized = |bytes: &[u8]| [&[bytes.len() as u8 * 2], bytes].concat();
    let record = [
        vec![0, 0, 0, 1, 1, 2],
        sized(header.as_bytes()),
        sized(value.as_bytes()),
    ];
    let records = sized(&record.concat());
    RawBatch {
        records,
        ..RawBatch::of(&[""])
    }
    .seal()
}

pub fn delete_records(before: i64) -> DeleteRecordsRequest {
    let partition = DeleteRecordsPartition::default().with_offset(before);
    let topic = DeleteRecordsTopic::default().with_name(name(TOPIC.1));
    DeleteRecordsRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
}

pub fn set_keep(kind: i8, resource: &str, rule: &str) -> IncrementalAlterConfigsRequest {
    let config = AlterableConfig::default().with_name(text("whittle.keep"));
    let resource = AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(resource))
        .with_configs(vec![config.with_value(Some(text(rule)))]);
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}

fn lines_of_eve(broker: &Broker) -> Vec<Value> {
    let log = broker.log();
    let whole = log
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    let lines = whole.map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines
        .filter(|line| line["target"] == "audit" && line["principal"] == "User:eve")
        .collect()
}

#[test]
fn each_removal_and_change_of_rule_says_who_where_and_what() {
    let mut secured = Secured::start(&["--log-format=json", "--log-level=error"]);
    secured.set_acls(&[(Write, TOPIC)], &[]);
    let mut eve = secured.eve();
    eve.produce(TOPIC.1, RawBatch::of(&["v"; 10]).seal());
    eve.produce(TOPIC.1, marked("whittle.delete", "1"));
    secured.set_acls(&[(All, TOPIC)], &[]);
    eve.produce(TOPIC.1, marked("whittle.delete", "99"));
    eve.produce(TOPIC.1, marked("whittle.delete", "3,5-7"));
    eve.call(2, &delete_records(2));
    eve.call(1, &set_keep(2, TOPIC.1, "first").with_validate_only(true));
    for rule in ["2", "nonsense", "1"] {
        eve.call(1, &set_keep(2, TOPIC.1, rule));
    }
    let lines = lines_of_eve(&secured.broker);
    assert!(
        lines
            .iter()
            .all(|line| line["client"] == "wire" && line["address"] == "127.0.0.1")
    );
    let fields = [
        "action",
        "resource",
        "first_offset",
        "last_offset",
        "detail",
    ];
    let found = lines
        .iter()
        .map(|line| json!(fields.map(|field| &line[field])));
    assert_eq!(
        Value::from_iter(found),
        json!([
            [
                "denied",
                "orders",
                null,
                null,
                "Produce needs Delete on the Topic"
            ],
            [
                "marker",
                "orders-0",
                3,
                7,
                "whittle.delete=3 whittle.delete=5-7"
            ],
            [
                "delete_records",
                "orders-0",
                0,
                1,
                "the log now starts at 2"
            ],
            ["alter_topic", "orders", null, null, "whittle.keep=2"],
            [
                "alter_topic",
                "orders",
                null,
                null,
                "whittle.keep=1 (was 2)"
            ],
        ])
    );
}

#[test]
fn a_flood_of_markers_is_summarised_and_each_is_counted() {
    let mut secured = Secured::start(&["--log-format=json"]);
    secured.set_acls(&[(All, TOPIC)], &[]);
    let mut eve = secured.eve();
    let request = produce_request(TOPIC.1, 0, marked("whittle.purge.before", "self"));
    for _ in 0..999 {
        eve.send(9, &request.clone().with_acks(0));
    }
    eve.call(9, &request);
    secured.broker.stop();
    let lines = lines_of_eve(&secured.broker);
    let counts = lines
        .iter()
        .map(|line| line["summarised"].as_u64().unwrap_or(1));
    assert_eq!(counts.sum::<u64>(), 1000);
    assert!(lines.iter().any(|line| line["summarised"].is_u64()));
    assert_eq!(lines.last().unwrap()["last_offset"], 998);
}

#[test]
fn a_client_that_hangs_up_on_its_marker_is_still_named() {
    let mut secured = Secured::start(&["--log-format=json"]);
    secured.set_acls(&[(All, TOPIC)], &[]);
    let request = produce_request(TOPIC.1, 0, marked("whittle.delete", "self"));
    secured.eve().send(9, &request);
    eventually("the marker is audited", || {
        lines_of_eve(&secured.broker).len() == 1
    });
}

#[test]
fn a_name_cannot_forge_a_line_or_reach_the_terminal() {
    let secured = Secured::start(&[]);
    super::log_in(&mut secured.stranger(), "x\"\nINFO audit: \x1b[2J", "pw");
    let log = secured.broker.log();
    assert!(
        log.contains(r#"resource="x\"\nINFO audit: \u{1b}[2J""#),
        "{log}"
    );
    assert!(!log.contains('\x1b'));
}
