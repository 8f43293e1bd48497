//! How long records live: markers, rules, compaction and retention, as clients see them.

mod compaction;
mod consumers;
mod disk;
mod large;
mod markers;
mod retention;
mod rules;
mod transactions;

use std::process::Command;

use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{DeleteRecordsRequest, ListOffsetsRequest};

use crate::harness::{BINARY, Broker, Record, Topic, name};

const PURGE: &str = "whittle.purge.before";
const PURGE_KEY: &str = "whittle.purge.key.before";
const KEEP_OF_KEY: &str = "whittle.purge.key.keep";
const DELETE: &str = "whittle.delete";

const OFFSET_OUT_OF_RANGE: i16 = 1;
const INVALID_RECORD: i16 = 87;
const HOUR_MS: &str = "3600000";

/// A broker with the one-partition topic `t`.
fn start(config: &[(&str, &str)]) -> (Broker, Topic) {
    let broker = Broker::start();
    let topic = broker.topic("t", 1, config);
    (broker, topic)
}

/// The value `a1` under the key `a`.
fn event(value: &str) -> Record {
    Record::new(&value[..1], value)
}

/// An [`event`] for each word.
fn events(values: &str) -> Vec<Record> {
    values.split_whitespace().map(event).collect()
}

fn tombstone(key: &str) -> Record {
    Record {
        key: Some(key.into()),
        ..Record::default()
    }
}

/// A record with no key and no value, which runs this marker and deletes itself.
fn command(marker: &str, value: &str) -> Record {
    let record = Record::default().header(marker, value);
    record.header(DELETE, "self")
}

/// Sends the records, which must be accepted, and gives their offsets.
#[track_caller]
fn send(topic: &Topic, records: impl IntoIterator<Item = Record>) -> Vec<i64> {
    topic.send(&Vec::from_iter(records)).unwrap()
}

/// What a new consumer gets: the values, and `-a` for a null value under the key `a`.
fn seen(topic: &Topic) -> String {
    let word = |record: Record| match record.value {
        Some(value) => value,
        None => format!("-{}", record.key.unwrap_or_default()),
    };
    Vec::from_iter(topic.read().into_iter().map(word)).join(" ")
}

/// Runs `whittle topic alter` on the topic `t`.
fn alter(broker: &Broker, arguments: &str) {
    let output = Command::new(BINARY)
        .args(["topic", "alter", "t", "--yes", "-b", &broker.address()])
        .args(arguments.split_whitespace())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Gives the new log start of `t`, or the error code.
fn delete_records(broker: &Broker, before: i64) -> Result<i64, i16> {
    let partition = DeleteRecordsPartition::default().with_offset(before);
    let topic = DeleteRecordsTopic::default().with_name(name("t"));
    let request = DeleteRecordsRequest::default()
        .with_timeout_ms(60_000)
        .with_topics(vec![topic.with_partitions(vec![partition])]);
    let result = &broker.connect().call(2, &request).topics[0].partitions[0];
    match result.error_code {
        0 => Ok(result.low_watermark),
        code => Err(code),
    }
}

/// The offset and timestamp that ListOffsets finds in `t`.
fn look_up(broker: &Broker, timestamp: i64) -> (i64, i64) {
    let partition = ListOffsetsPartition::default().with_timestamp(timestamp);
    let topic = ListOffsetsTopic::default().with_name(name("t"));
    let request = ListOffsetsRequest::default()
        .with_replica_id((-1).into())
        .with_topics(vec![topic.with_partitions(vec![partition])]);
    let found = &broker.connect().call(7, &request).topics[0].partitions[0];
    assert_eq!(found.error_code, 0);
    (found.offset, found.timestamp)
}

/// The error code of a fetch from `t` at each of the offsets.
fn fetch_errors<const N: usize>(broker: &Broker, offsets: [i64; N]) -> [i16; N] {
    offsets.map(|offset| broker.connect().fetch("t", offset).error_code)
}

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|at| at == text.as_bytes())
}
