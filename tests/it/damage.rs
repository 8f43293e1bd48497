//! Damaged files: what the broker does about them, and `whittle inspect`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use kafka_protocol::ResponseError;
use rdkafka::producer::{BaseProducer, Producer};

use crate::harness::{Broker, Cluster, PATIENCE, RawBatch, Record, Topic, eventually, numbered};

fn files_under(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = dir.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| match fs::read(&path) {
        Ok(content) => [(path, content)].into(),
        Err(_) if path.is_dir() => files_under(&path),
        Err(_) => BTreeMap::new(),
    };
    paths.flat_map(read).collect()
}

/// The file that holds this text, and where.
fn find(broker: &Broker, text: &str) -> Option<(PathBuf, usize)> {
    let mut files = files_under(&broker.data_dir().join("partitions")).into_iter();
    files.find_map(|(path, content)| Some((path, memchr::memmem::find(&content, text.as_bytes())?)))
}

fn flip(path: &Path, at: usize) {
    let mut content = fs::read(path).unwrap();
    content[at] ^= 1;
    fs::write(path, content).unwrap();
}

/// Gives the file.
fn damage(broker: &Broker, text: &str) -> PathBuf {
    let (path, at) = find(broker, text).unwrap();
    flip(&path, at);
    path
}

/// Whether it succeeded, and all that it printed.
fn inspect(broker: &Broker, arguments: &str) -> (bool, String) {
    let mut command = std::process::Command::new(crate::harness::BINARY);
    command
        .args(["inspect", "--data-dir"])
        .arg(broker.data_dir());
    command
        .args(arguments.split_whitespace())
        .stdin(Stdio::null());
    let mut printed = (false, String::new());
    // The kernel lets go of a dead process's lock a moment later.
    eventually("the directory is free", || {
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        printed = (output.status.success(), text);
        broker.is_running() || !printed.1.contains("is in use")
    });
    printed
}

#[track_caller]
fn expect(printed: (bool, String), succeeds: bool, phrases: &[&str]) {
    let (succeeded, text) = printed;
    let has_all = phrases.iter().all(|phrase| text.contains(phrase));
    assert!(
        succeeded == succeeds && has_all,
        "wanted {phrases:?} in:\n{text}"
    );
}

/// One batch for each value, which is also its key.
fn send_each(broker: &Broker, topic: &str, values: &str) {
    for value in values.split_whitespace() {
        let batch = RawBatch::of_records(&[Record::new(value, value)]);
        assert_eq!(broker.connect().produce(topic, batch.seal()).error_code, 0);
    }
}

#[test]
fn inspect_changes_nothing_and_says_why_an_offset_is_gone() {
    let mut broker = Broker::start();
    let topic = broker.topic(
        "t",
        1,
        &[
            ("whittle.keep", "first"),
            ("min.cleanable.dirty.ratio", "1"),
        ],
    );
    let marked = Record::new("d", "\u{1b}[2J").header("whittle.delete", "1");
    let tombstone = Record {
        key: Some("k2".into()),
        ..Record::default()
    };
    topic.send(&numbered(3)).unwrap();
    topic
        .send(&[Record::new("k0", "again"), marked, tombstone])
        .unwrap();
    expect(inspect(&broker, ""), false, &["stop its broker first"]);
    broker.kill();
    expect(
        inspect(&broker, ""),
        true,
        &["t-0: sound, start 0, end 6, 3 live, 3 ended"],
    );
    let before = files_under(&broker.data_dir());
    let records = [
        "marker on 4: whittle.delete=1",
        "3 ended time=",
        r#"value="\x1b[2J""#,
    ];
    expect(inspect(&broker, "t --records"), true, &records);
    for (offset, answer) in [
        (0, "is live"),
        (1, "the marker whittle.delete=1 on offset 4"),
        (2, "the tombstone at offset 5"),
        (3, "whittle.keep rule"),
        (6, "has not been written"),
    ] {
        expect(
            inspect(&broker, &format!("t -p 0 --why {offset}")),
            true,
            &[answer],
        );
    }
    expect(inspect(&broker, "u"), false, &["no files of that topic"]);
    assert!(files_under(&broker.data_dir()) == before);
}

#[test]
fn a_damaged_record_costs_its_own_batch_whether_or_not_a_checkpoint_covers_it() {
    for is_clean_stop in [true, false] {
        let mut broker = Broker::start();
        let (topic, other) = (
            broker.topic("t", 1, &[("whittle.keep", "first")]),
            broker.topic("u", 1, &[]),
        );
        send_each(&broker, "t", "alpha beta gamma");
        topic
            .send(&[Record::new("d", "delta").header("whittle.delete", "0")])
            .unwrap();
        send_each(&broker, "u", "safe");
        if is_clean_stop {
            broker.stop();
        }
        broker.kill();
        let path = damage(&broker, "beta");
        let damaged = fs::read(&path).unwrap();

        broker.restart();
        assert_eq!(
            broker.connect().fetch("t", 1).error_code,
            ResponseError::KafkaStorageError.code()
        );
        assert_eq!(broker.metric("whittle_partitions_damaged", ""), 1.0);
        assert!(broker.log().contains(path.to_str().unwrap()));
        assert_eq!(other.values(), ["safe"]);
        broker.kill();

        expect(
            inspect(&broker, ""),
            false,
            &["t-0: DAMAGED", "u-0: sound", "1 of 3"],
        );
        expect(
            inspect(&broker, "--repair"),
            false,
            &["offsets 1 to 1 are dropped", "nothing was changed"],
        );
        assert!(fs::read(&path).unwrap() == damaged);
        expect(inspect(&broker, "--repair --yes"), true, &["Repaired t-0"]);
        expect(inspect(&broker, ""), true, &["t-0: sound"]);
        broker.restart();
        send_each(&broker, "t", "gamma beta");
        assert_eq!(topic.offsets(), [2, 3, 5]);
        assert!(
            files_under(&broker.data_dir().join("originals"))
                .values()
                .any(|it| *it == damaged)
        );
    }
}

#[test]
fn a_swept_partition_outlives_the_loss_of_its_checkpoint() {
    let mut broker = Broker::start();
    let topic = broker.topic(
        "t",
        1,
        &[("whittle.keep", "1"), ("max.compaction.lag.ms", "100")],
    );
    send_each(&broker, "t", "purged");
    let records =
        [("a", "superseded"), ("b", "kept"), ("a", "newest")].map(|(k, v)| Record::new(k, v));
    broker
        .connect()
        .produce("t", RawBatch::of_records(&records).seal());
    topic
        .send(&[Record::new("c", "carrier").header("whittle.purge.before", "1")])
        .unwrap();
    eventually("it is swept", || {
        find(&broker, "superseded")
            .or(find(&broker, "purged"))
            .is_none()
    });
    broker.stop();
    flip(
        &find(&broker, "kept")
            .unwrap()
            .0
            .with_file_name("checkpoint"),
        30,
    );
    expect(
        inspect(&broker, "--repair --yes"),
        true,
        &["come back, unless they were swept"],
    );
    broker.restart();
    topic.send(&[Record::new("b", "later")]).unwrap();
    assert_eq!(topic.offsets(), [3, 4, 5]);
}

#[test]
fn a_transaction_whose_end_is_lost_neither_hangs_nor_hides_later_ones() {
    for is_clean_stop in [true, false] {
        let mut broker = Broker::start();
        let topic = broker.topic("t", 1, &[]);
        let producer: BaseProducer = broker
            .client_config(&[("transactional.id", "x")])
            .create()
            .unwrap();
        producer.init_transactions(PATIENCE).unwrap();
        producer.begin_transaction().unwrap();
        topic.send_through(&producer, &[Record::new("k", "aborted")]);
        producer.abort_transaction(PATIENCE).unwrap();
        send_each(&broker, "t", "plain");
        if is_clean_stop {
            producer.begin_transaction().unwrap();
            topic.send_through(&producer, &[Record::new("k", "committed")]);
            producer.commit_transaction(PATIENCE).unwrap();
            broker.stop();
        }
        broker.kill();
        // The abort record's frame comes next.
        let (path, at) = find(&broker, "aborted").unwrap();
        flip(&path, at + 100);
        expect(
            inspect(&broker, "--repair --yes"),
            true,
            &["offsets 1 to 1"],
        );
        broker.restart();
        assert_eq!(
            topic.values(),
            ["plain", "committed"][..1 + usize::from(is_clean_stop)]
        );
    }
}

#[test]
fn a_topic_that_the_metadata_has_lost_keeps_its_files() {
    let mut broker = Broker::start();
    broker.topic("forgotten", 1, &[]);
    let kept = broker.topic("kept", 1, &[]);
    send_each(&broker, "forgotten", "precious");
    send_each(&broker, "kept", "safe");
    broker.stop();
    damage(&broker, "topic/forgotten");
    expect(
        inspect(&broker, "--repair --yes"),
        true,
        &["No topic has the files"],
    );
    broker.restart();
    assert_eq!(kept.values(), ["safe"]);
    let originals = files_under(&broker.data_dir().join("originals"));
    assert!(
        originals
            .values()
            .any(|it| memchr::memmem::find(it, b"precious").is_some())
    );
}

#[test]
fn a_damaged_replica_is_copied_again_from_the_others() {
    let mut cluster = Cluster::start();
    let topic: Topic = cluster.topic("t", 1, &[]);
    topic.send(&[Record::new("k", "replicated")]).unwrap();
    eventually("it has the record", || {
        find(&cluster.nodes[&2], "replicated").is_some()
    });
    cluster.node(2).stop();
    damage(cluster.node(2), "replicated");
    expect(
        inspect(cluster.node(2), "--repair --yes"),
        true,
        &["copies it from the others"],
    );
    cluster.node(2).restart();
    eventually("it has the record again", || {
        find(&cluster.nodes[&2], "replicated").is_some()
    });
    cluster.in_sync("t", &[1, 2, 3]);
}

#[test]
fn a_partition_whose_files_are_gone_is_damaged_until_a_repair_accepts_the_loss() {
    let mut broker = Broker::start();
    for topic in ["gone", "emptied", "cut", "spared", "unused"] {
        broker.connect().create_topic(topic, 1, &[]);
    }
    let lost = ["gone", "emptied", "cut"];
    for topic in lost.into_iter().chain(["spared"]) {
        send_each(&broker, topic, &format!("in-{topic}"));
    }
    broker.kill();
    let [gone, emptied, cut] = lost.map(|topic| find(&broker, &format!("in-{topic}")).unwrap().0);
    fs::remove_dir_all(gone.parent().unwrap()).unwrap();
    fs::remove_dir_all(emptied.parent().unwrap()).unwrap();
    fs::create_dir(emptied.parent().unwrap()).unwrap();
    fs::rename(&cut, cut.with_extension("other")).unwrap();

    let produce = |broker: &Broker, topic| {
        let answer = broker.connect().produce(topic, RawBatch::of(&["v"]).seal());
        (answer.error_code, answer.base_offset)
    };
    broker.restart();
    let refused = (ResponseError::KafkaStorageError.code(), -1);
    assert_eq!(lost.map(|topic| produce(&broker, topic)), [refused; 3]);
    assert_eq!(produce(&broker, "spared"), (0, 1));
    assert_eq!(produce(&broker, "unused"), (0, 0));
    assert_eq!(broker.metric("whittle_partitions_damaged", ""), 3.0);
    broker.stop();

    let report = [
        "gone-0: DAMAGED",
        "none is left",
        "spared-0: sound",
        "3 of 6",
    ];
    expect(inspect(&broker, ""), false, &report);
    let loss = ["offsets start again at 0", "Repaired gone-0"];
    expect(inspect(&broker, "--repair --yes"), true, &loss);
    expect(inspect(&broker, ""), true, &["6 partition(s) are sound"]);
    broker.restart();
    assert_eq!(lost.map(|topic| produce(&broker, topic)), [(0, 0); 3]);
}

#[test]
fn a_missing_metadata_log_stops_the_start_with_or_without_its_witness() {
    for has_witnesses in [true, false] {
        let mut broker = Broker::start();
        broker.connect().create_topic("t", 1, &[]);
        send_each(&broker, "t", "precious");
        broker.stop();
        fs::remove_dir_all(find(&broker, "topic/t").unwrap().0.parent().unwrap()).unwrap();
        if !has_witnesses {
            fs::remove_dir_all(broker.data_dir().join("witnesses")).unwrap();
        }
        eventually("the start fails on the metadata log", || {
            let output = broker.command().output().unwrap();
            let text = [output.stdout, output.stderr].concat();
            !output.status.success() && String::from_utf8_lossy(&text).contains("none is left")
        });
        expect(inspect(&broker, ""), false, &["metadata-0: DAMAGED"]);
        let moved = ["No topic has the files"];
        expect(inspect(&broker, "--repair --yes"), true, &moved);
        broker.restart();
        assert_eq!(broker.connect().create_topic("t", 1, &[]).error_code, 0);
        assert_eq!(find(&broker, "precious"), None);
    }
}
