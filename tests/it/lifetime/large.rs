//! Groups, batches and lists of markers that are far larger than the broker may hold at once.

use std::io::Write;

use bytes::Bytes;
use kafka_protocol::messages::produce_request::PartitionProduceData;
use kafka_protocol::messages::{FetchRequest, FetchResponse, ProduceRequest};
use kafka_protocol::protocol::Decodable;

use super::*;
use crate::harness::{RawBatch, eventually, fetch_request, produce_request};

const MESSAGE_TOO_LARGE: i16 = 10;

fn zstd_batch(records: &[Record]) -> Bytes {
    let mut batch = RawBatch::of_records(records);
    batch.records = zstd::bulk::compress(&batch.records, 1).unwrap();
    batch.attributes = 4;
    batch.seal()
}

/// With the widest window that consumers take, and no size ahead of the records.
fn wide_zstd_batch(records: &[Record]) -> Bytes {
    let mut batch = RawBatch::of_records(records);
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(27).unwrap();
    encoder.write_all(&batch.records).unwrap();
    (batch.records, batch.attributes) = (encoder.finish().unwrap(), 4);
    batch.seal()
}

fn plain_batch(records: &[Record]) -> Bytes {
    RawBatch::of_records(records).seal()
}

/// Sends one request with a copy of the batch for each of the partitions of `t`. Gives the error codes.
fn produce_to(broker: &Broker, partitions: impl Iterator<Item = i32>, batch: &Bytes) -> Vec<i16> {
    let mut request: ProduceRequest = produce_request("t", 0, Bytes::new());
    let data = PartitionProduceData::default().with_records(Some(batch.clone()));
    request.topic_data[0].partition_data = partitions.map(|n| data.clone().with_index(n)).collect();
    let answers = broker.connect().call(9, &request).responses.remove(0);
    Vec::from_iter(answers.partition_responses.iter().map(|it| it.error_code))
}

fn ended(broker: &Broker, cause: &str) -> usize {
    broker.metric("whittle_records_ended_total", &format!("cause=\"{cause}\"")) as usize
}

#[track_caller]
fn assert_within_memory(broker: &Broker) {
    let (peak, limit) = (
        broker.peak_memory(),
        broker.metric("whittle_memory_limit_bytes", ""),
    );
    assert!(peak < limit as usize, "{} MiB", peak >> 20);
}

#[test]
fn a_count_on_large_groups_makes_up_for_each_deletion_across_a_restart() {
    let (mut broker, topic) = start(&[("whittle.keep", "1500")]);
    let round = || events("a b c d");
    let fill = RawBatch::of_records(&Vec::from_iter((0..400).flat_map(|_| round()))).seal();
    for _ in 0..4 {
        assert_eq!(broker.connect().produce("t", fill.clone()).error_code, 0);
    }
    broker.stop();
    broker.restart();
    // These are two records of `a` and one of `b`, so the next round pushes out only a `c` and a `d`.
    send(&topic, [command(DELETE, "1000,5000,3001")]);
    send(&topic, round());
    broker.kill();
    broker.restart();
    send(&topic, round());
    let gone = [401, 402, 403, 406, 407, 1000, 3001, 5000, 6400];
    let expected = (400..6409).filter(|offset| !gone.contains(offset));
    assert_eq!(topic.offsets(), Vec::from_iter(expected));
}

#[test]
fn a_key_marker_on_a_large_key_reads_only_what_it_ends() {
    let (mut broker, topic) = start(&[]);
    send(&topic, [event("a").header(KEEP_OF_KEY, "1")]);
    let fill = zstd_batch(&vec![event("a"); 50_000]);
    assert_eq!(produce_to(&broker, [0; 4].into_iter(), &fill), [0; 4]);
    send(&topic, [event("a").header(PURGE_KEY, "10")]);
    broker.stop();
    broker.restart();
    send(&topic, [event("a").header(KEEP_OF_KEY, "199990")]);
    assert_eq!(ended(&broker, "key_marker"), 3);
    // One for the oldest chunk in each run, where counting the key again would take hundreds.
    assert!(broker.metric("whittle_key_index_disk_lookups_total", "") < 10.0);
    send(&topic, [event("a-last").header(PURGE_KEY, "self")]);
    assert_eq!(seen(&topic), "a-last");
}

#[test]
fn a_request_of_very_many_keys_stays_within_memory() {
    let broker = Broker::start_with(&["--memory", "128MiB"]);
    broker.topic("t", 4, &[("whittle.keep", "first")]);
    let record = |n: u32| Record::new(&format!("{:x}", n % 200_000), "");
    let batch = zstd_batch(&Vec::from_iter((0..200_100).map(record)));
    assert_eq!(produce_to(&broker, 0..4, &batch), [0; 4]);
    assert_eq!(ended(&broker, "duplicate"), 400);
    assert_within_memory(&broker);
}

#[test]
fn lists_of_markers_are_refused_once_they_outgrow_their_request() {
    let broker = Broker::start_with(&["--memory", "128MiB"]);
    let topic = broker.topic("t", 1, &[]);
    send(&topic, events("a0 b1 c2"));
    let list = ["0,1"; 50_000].join(",");
    let codes = produce_to(
        &broker,
        [0; 60].into_iter(),
        &zstd_batch(&[command(DELETE, &list)]),
    );
    assert_eq!((codes[0], codes[59]), (0, MESSAGE_TOO_LARGE));
    assert_eq!(seen(&topic), "c2");
    assert_within_memory(&broker);
}

#[test]
fn a_rule_that_is_set_on_many_partitions_stays_within_memory() {
    let broker = Broker::start_with(&["--memory", "128MiB"]);
    broker.topic("t", 100, &[]);
    let record = |n: u32| Record::new(&(n % 2990).to_string(), &"v".repeat(300));
    let batch = RawBatch::of_records(&Vec::from_iter((0..3000).map(record))).seal();
    for partition in 0..100 {
        assert_eq!(produce_to(&broker, [partition].into_iter(), &batch), [0]);
    }
    alter(&broker, "--config whittle.keep=1");
    assert_eq!(ended(&broker, "count"), 1000);
    assert_within_memory(&broker);
}

#[test]
fn the_survivors_of_a_batch_that_is_read_in_pieces_are_served_whole() {
    let (broker, topic) = start(&[]);
    let record = |n: usize| Record::new("k", &format!("{n:01000}"));
    let batch = zstd_batch(&Vec::from_iter((0..3000).map(record)));
    assert_eq!(produce_to(&broker, 0..1, &batch), [0]);
    send(&topic, [command(DELETE, "0,1500-1600")]);
    let expected = (1..1500).chain(1601..3000).map(|n| format!("{n:01000}"));
    assert!(topic.values() == Vec::from_iter(expected));
}

/// A shard of this one can hold a batch of 5.9 MiB.
fn broker_for_large_batches(partitions: i32) -> Broker {
    let broker = Broker::start_with(&["--memory", "128MiB"]);
    let config = [("whittle.keep", "1"), ("max.message.bytes", "20000000")];
    broker.topic("t", partitions, &config);
    broker
}

fn of_size(key: &str, kibibytes: usize) -> Record {
    Record::new(key, &"v".repeat(kibibytes << 10))
}

#[test]
fn what_a_shard_could_not_hold_whole_is_refused() {
    let broker = broker_for_large_batches(1);
    let (one, many) = ([of_size("k", 6200)], vec![of_size("k", 100); 62]);
    for (batch, cause) in [
        (plain_batch(&many), "the batch is over"),
        (zstd_batch(&one), "a record is over"),
        (wide_zstd_batch(&many), "the codec's window is over"),
    ] {
        let answer = broker.connect().produce("t", batch);
        let message = answer.error_message.unwrap();
        assert_eq!(answer.error_code, MESSAGE_TOO_LARGE);
        assert!(
            message.starts_with(cause) && message.ends_with("--memory"),
            "{message}"
        );
    }
    for batch in [zstd_batch(&many), wide_zstd_batch(&many[..50])] {
        assert_eq!(produce_to(&broker, 0..1, &batch), [0]);
    }
}

#[test]
fn the_largest_batches_are_written_read_and_swept_on_many_partitions_within_memory() {
    const PARTITIONS: i32 = 24;
    let records = [event("a"), of_size("k", 5800)];
    let on_each = |client: &(dyn Fn(i32) + Sync)| {
        std::thread::scope(|all| (0..PARTITIONS).for_each(|n| drop(all.spawn(move || client(n)))));
    };
    let read_each = |broker: &Broker| {
        on_each(&|n| {
            // On a busy machine a thread can pause long enough to be evicted, or wait too long for its turn.
            eventually("the large record is served", || {
                let mut wire = broker.connect();
                wire.send(12, &fetch_request("t", &[(n, 0)]));
                let Ok(mut body) = wire.receive_body::<FetchRequest>(12) else {
                    return false;
                };
                let response = FetchResponse::decode(&mut body, 12).unwrap();
                let found = response.responses[0].partitions[0].records.clone();
                let batch = found.filter(|it| !it.is_empty());
                batch.is_some_and(|it| it[57..61] == 1_i32.to_be_bytes())
            });
        });
        assert_within_memory(broker);
    };
    for batch in [plain_batch(&records), wide_zstd_batch(&records)] {
        let mut broker = broker_for_large_batches(PARTITIONS);
        for n in 0..PARTITIONS {
            assert_eq!(produce_to(&broker, n..n + 1, &batch), [0]);
        }
        // This ends the first record of each, so that its batch is rewritten for consumers.
        let codes = produce_to(&broker, 0..PARTITIONS, &plain_batch(&events("a")));
        assert_eq!(codes, [0; PARTITIONS as usize]);
        read_each(&broker);
        broker.kill();
        broker.restart();
        alter(&broker, "--config max.compaction.lag.ms=1000");
        read_each(&broker);
        eventually("the sweeps", || {
            broker.metric("whittle_cleaner_reclaimed_bytes_total", "") > 0.0
                && broker.metric("whittle_cleaner_backlog_bytes", "") == 0.0
        });
        assert_within_memory(&broker);
    }
}
