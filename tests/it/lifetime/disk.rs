//! When the bytes of ended records leave the disk.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::harness::{RawBatch, eventually, numbered, scratch_dir};

const DEADLINE: (&str, &str) = ("max.compaction.lag.ms", "100");
const SECRET: &str = "7c1f-secret-93ab";

/// A file may go while the broker is being watched.
fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let files = entries
        .map(|entry| entry.path())
        .map(|path| match path.is_dir() {
            true => files_under(&path),
            false => vec![path],
        });
    files.flatten().collect()
}

fn is_on_disk(broker: &Broker, text: &str) -> bool {
    let files = files_under(&broker.data_dir());
    let mut contents = files.iter().filter_map(|file| fs::read(file).ok());
    contents.any(|bytes| holds(&bytes, text))
}

fn count_files(broker: &Broker, extension: &str) -> usize {
    let files = files_under(&broker.data_dir());
    let is_wanted = |file: &&PathBuf| file.extension().is_some_and(|e| e == extension);
    files.iter().filter(is_wanted).count()
}

fn secret_record() -> Record {
    Record::new(SECRET, SECRET).header(SECRET, SECRET)
}

#[test]
fn the_deadline_covers_every_way_to_end_a_record_under_every_policy() {
    let broker = Broker::start();
    let (count, compact) = (("whittle.keep", "1"), ("cleanup.policy", "compact"));
    let forget = secret_record().header(PURGE_KEY, "self");
    let cases = [
        (vec![compact], command(PURGE, "1")),
        (vec![compact], command(DELETE, "0")),
        (vec![], forget.header(DELETE, "self")),
        (vec![count, ("delete.retention.ms", "0")], tombstone(SECRET)),
        (
            vec![compact, ("delete.retention.ms", "0")],
            tombstone(SECRET),
        ),
        (
            vec![count, ("whittle.keep.by", "header:type")],
            event("x").header("type", "X"),
        ),
    ];
    let mut topics = Vec::new();
    for (n, (mut config, ending)) in cases.into_iter().enumerate() {
        config.push(DEADLINE);
        let topic = broker.topic(&format!("t{n}"), 1, &config);
        let secret = secret_record().header("type", "X");
        send(&topic, [secret].into_iter().chain(numbered(100)));
        topics.push((topic, ending));
    }
    assert!(is_on_disk(&broker, SECRET));
    for (topic, ending) in &topics {
        send(topic, [ending.clone()]);
    }
    eventually("no file holds it", || !is_on_disk(&broker, SECRET));
    for (topic, _) in &topics {
        assert_eq!(topic.offsets()[..100], Vec::from_iter(1..=100));
    }
}

#[test]
fn a_deadline_that_is_set_after_a_crash_covers_what_ended_before() {
    let (mut broker, topic) = start(&[]);
    send(&topic, [secret_record()].into_iter().chain(numbered(100)));
    assert_eq!(delete_records(&broker, 1), Ok(1));
    broker.restart();
    assert!(is_on_disk(&broker, SECRET));
    alter(&broker, "--config max.compaction.lag.ms=100");
    eventually("no file holds it", || !is_on_disk(&broker, SECRET));
}

#[test]
fn without_a_deadline_space_comes_back_by_the_dirty_ratio() {
    let (broker, mostly_ended) = start(&[]);
    let mostly_live = broker.topic("mostly-live", 1, &[]);
    let fill = |topic, text: &str| send(topic, vec![Record::new("k", text); 10]);
    fill(&mostly_live, "left alone");
    fill(&mostly_ended, SECRET);
    send(&mostly_live, numbered(90));
    send(&mostly_ended, numbered(2));
    for topic in [&mostly_live, &mostly_ended] {
        send(topic, [command(DELETE, "0-9")]);
    }
    eventually("the dirty one is swept", || !is_on_disk(&broker, SECRET));
    assert!(is_on_disk(&broker, "left alone"));
    assert!(broker.metric("whittle_cleaner_backlog_bytes", "") > 0.0);
    eventually("the space is counted", || {
        broker.metric("whittle_cleaner_reclaimed_bytes_total", "") > 0.0
    });
}

#[test]
fn an_empty_log_keeps_its_offsets_once_its_files_are_gone() {
    let (mut broker, topic) = start(&[DEADLINE]);
    send(&topic, [secret_record(), command(DELETE, "0")]);
    eventually("no file holds it", || !is_on_disk(&broker, SECRET));
    broker.restart();
    assert_eq!((topic.offsets(), topic.watermarks()), (vec![], (0, 1)));
    assert_eq!(send(&topic, events("a2")), [2]);
}

#[test]
fn only_rules_and_key_markers_cost_a_key_index_and_it_goes_with_its_records() {
    let (mut broker, topic) = start(&[]);
    send(&topic, numbered(100));
    send(&topic, [command(DELETE, "0"), command(PURGE, "2")]);
    assert!(broker.stop().success());
    assert_eq!(count_files(&broker, "keys"), 0);

    broker.restart();
    alter(&broker, "--config whittle.keep=first");
    eventually("the index is saved", || count_files(&broker, "keys") > 0);
    send(&topic, [command(PURGE, "self")]);
    eventually("the index is gone", || count_files(&broker, "keys") == 0);
}

#[test]
fn small_segments_are_merged() {
    let (mut broker, topic) = start(&[("retention.ms", "-1"), ("segment.bytes", "1048576")]);
    // Each pair fills a segment, and leaves a few bytes of it alive.
    let large = Record::new("k", &"x".repeat(600_000)).header(DELETE, "self");
    for small in numbered(20) {
        send(&topic, [small, large.clone()]);
    }
    // The metadata has a segment too, and the last to be swept may stay apart.
    eventually("few files are left", || count_files(&broker, "seg") < 10);
    broker.restart();
    assert_eq!(topic.offsets(), Vec::from_iter((0..40).step_by(2)));
}

/// Fills a segment that ends in the secret, and has a purge free it while the partition is busy.
fn free_a_large_segment(broker: &Broker, topic: &str, before_freeing: impl FnOnce()) {
    let mut wire = broker.connect();
    wire.create_topic(topic, 1, &[("segment.bytes", "20000000")]);
    let filler = RawBatch::of(&["-".repeat(990_000)]).seal();
    for n in 0..21 {
        if n == 20 {
            broker.cli(&format!("produce {topic} -k ann -v {SECRET}"));
        }
        assert_eq!(wire.produce(topic, filler.clone()).error_code, 0);
    }
    before_freeing();
    let reclaimed = || broker.metric("whittle_cleaner_reclaimed_bytes_total", "");
    let before = reclaimed();
    broker.cli(&format!("produce {topic} -v end --purge-before 21"));
    eventually("the segment is freed", || reclaimed() > before);
    (0..21).for_each(|_| drop(wire.produce(topic, filler.clone())));
}

#[test]
fn an_erasure_and_a_new_deadline_reach_a_file_that_is_being_reused() {
    let broker = Broker::start();
    free_a_large_segment(&broker, "erased", || ());
    assert_eq!(broker.metric("whittle_segments_reused_total", ""), 1.0);
    assert!(is_on_disk(&broker, SECRET));
    broker.cli("forget erased ann --erase --yes");
    assert!(!is_on_disk(&broker, SECRET));

    free_a_large_segment(&broker, "timed", || ());
    assert!(is_on_disk(&broker, SECRET));
    broker.cli("topic alter timed --config max.compaction.lag.ms=100 --yes");
    eventually("the old bytes are gone", || !is_on_disk(&broker, SECRET));
}

#[test]
fn a_file_with_a_second_name_is_not_reused() {
    let (broker, elsewhere) = (Broker::start(), scratch_dir());
    let (copy, mut content) = (elsewhere.path().join("copy"), Vec::new());
    free_a_large_segment(&broker, "t", || {
        let is_it = |file: &PathBuf| fs::read(file).is_ok_and(|bytes| holds(&bytes, SECRET));
        let segment = files_under(&broker.data_dir()).into_iter().find(is_it);
        fs::hard_link(segment.unwrap(), &copy).unwrap();
        content = fs::read(&copy).unwrap()[..19_800_000].to_vec();
    });
    assert_eq!(broker.metric("whittle_segments_reused_total", ""), 0.0);
    assert!(fs::read(&copy).unwrap().starts_with(&content));
}
