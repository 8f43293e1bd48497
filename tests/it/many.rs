//! More partitions and segments than `--memory` would hold.

use std::fs;
use std::path::{Path, PathBuf};

use kafka_protocol::ResponseError;

use crate::harness::{Broker, RawBatch, eventually, produce_request, values_in};

const MIB: usize = 1 << 20;

/// Writes one record to each partition in one request, and gives the offsets.
fn write_to_all(broker: &Broker, topic: &str, partitions: i32) -> Vec<i64> {
    let mut request = produce_request(topic, 0, RawBatch::of(&["v"]).seal());
    let data = &mut request.topic_data[0].partition_data;
    *data = Vec::from_iter((0..partitions).map(|index| data[0].clone().with_index(index)));
    let response = broker.connect().call(9, &request).responses.remove(0);
    Vec::from_iter(response.partition_responses.iter().map(|it| it.base_offset))
}

#[test]
fn partitions_are_refused_before_they_pass_the_memory_and_those_stored_still_open() {
    let mut broker = Broker::start_with(&["--memory", "100MiB"]);
    let mut topics = Vec::new();
    let refusal = loop {
        let topic = format!("t{}", topics.len());
        match broker.connect().create_topic(&topic, 250, &[]).error_code {
            0 => assert_eq!(write_to_all(&broker, &topic, 250), [0; 250]),
            error => break error,
        }
        topics.push(topic);
        assert!(broker.peak_memory() < 100 * MIB);
    };
    assert_eq!(refusal, ResponseError::PolicyViolation.code());
    assert_eq!(topics.len(), 5);
    assert!(broker.log().contains("lowered to what --memory holds"));

    broker.flags = vec!["--memory".into(), "75MiB".into()];
    broker.restart();
    for topic in &topics {
        assert_eq!(write_to_all(&broker, topic, 250), [1; 250]);
    }
    assert_eq!(
        broker.connect().create_topic("u", 1, &[]).error_code,
        refusal
    );
}

/// Makes a log of one batch into one of `count` segments, which were appended a second apart.
fn repeat_segment(first: &Path, count: u64) {
    let stored = fs::read(first).unwrap();
    let word = |at: usize| u32::from_le_bytes(stored[at..at + 4].try_into().unwrap());
    let (salt, head_size, body_size) = (word(24), word(88) as usize, word(92) as usize);
    let append_ms = u64::from_le_bytes(stored[72..80].try_into().unwrap());
    for n in 0..count {
        let mut file = stored[..104 + head_size + body_size].to_vec();
        let (header, head) = file[32..104 + head_size].split_at_mut(72);
        head[head_size - 21..][..8].copy_from_slice(&n.to_be_bytes());
        for (at, value) in [
            (8, n + 1),
            (16, n),
            (24, n),
            (40, append_ms - (count - n) * 1000),
        ] {
            header[at..at + 8].copy_from_slice(&value.to_le_bytes());
        }
        header[64..68].copy_from_slice(&crc32c::crc32c(head).to_le_bytes());
        let crc = crc32c::crc32c_append(salt, &header[4..]);
        header[..4].copy_from_slice(&crc.to_le_bytes());
        fs::write(first.with_file_name(format!("{:020}-0.seg", n + 1)), file).unwrap();
    }
}

fn segments_in(dir: &Path) -> Vec<PathBuf> {
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "seg")))
}

#[test]
fn tiny_segments_are_merged_whatever_segment_ms_says_and_lose_nothing() {
    let mut broker = Broker::start();
    broker
        .connect()
        .create_topic("t", 1, &[("segment.ms", "1")]);
    let batch = RawBatch::of(&["repeated"]).seal();
    assert_eq!(broker.connect().produce("t", batch).error_code, 0);
    broker.kill();
    let dirs = broker.data_dir().join("partitions").read_dir().unwrap();
    let mut segments = dirs.flat_map(|dir| segments_in(&dir.unwrap().path()));
    let is_ours = |path: &PathBuf| memchr::memmem::find(&fs::read(path).unwrap(), b"repeated");
    let first = segments.find(|path| is_ours(path).is_some()).unwrap();
    repeat_segment(&first, 1500);

    broker.restart();
    eventually("they are merged", || {
        segments_in(first.parent().unwrap()).len() <= 1024
    });
    broker.restart();
    let (mut wire, mut next) = (broker.connect(), 0);
    while next < 1500 {
        let records = values_in(&wire.fetch("t", next).records);
        assert!(!records.is_empty());
        for record in records {
            assert_eq!(record, (next, "repeated".into()));
            next += 1;
        }
    }
    assert!(!broker.log().contains("rebuilt"));
}
