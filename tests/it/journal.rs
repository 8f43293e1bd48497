//! Small writes to many partitions, which share a write to the journal.

use std::process::Command;

use crate::harness::{BINARY, Broker, RawBatch, eventually, produce_request};

const PARTITIONS: i32 = 64;

fn write_to_all(broker: &Broker, value: &str) {
    let mut request = produce_request("t", 0, RawBatch::of(&[value]).seal());
    let data = &mut request.topic_data[0].partition_data;
    *data = Vec::from_iter((0..PARTITIONS).map(|index| data[0].clone().with_index(index)));
    let answers = broker.connect().call(9, &request).responses.remove(0);
    let mut answers = answers.partition_responses.iter();
    assert!(answers.all(|it| it.error_code == 0));
}

/// Gives how many records each partition has.
fn write_until_journaled(broker: &Broker) -> usize {
    broker.connect().create_topic("t", PARTITIONS, &[]);
    let mut count = 0;
    eventually("the journal is in use", || {
        write_to_all(broker, "early");
        count += 1;
        broker.metric("whittle_journaled_writes_total", "") > f64::from(4 * PARTITIONS)
    });
    count
}

fn journals(broker: &Broker) -> usize {
    let folder = broker.data_dir().join("journals");
    folder.read_dir().unwrap().count()
}

#[test]
fn journaled_records_outlast_a_kill_for_an_inspection_and_for_other_shards() {
    let mut broker = Broker::start();
    let count = write_until_journaled(&broker) + 1;
    write_to_all(&broker, "last");
    broker.kill();

    let mut printed = String::new();
    eventually("the directory is free", || {
        let mut inspect = Command::new(BINARY);
        inspect.args(["inspect", "t", "--data-dir"]);
        let output = inspect.arg(broker.data_dir()).output().unwrap();
        printed = String::from_utf8(output.stdout).unwrap();
        output.status.success()
    });
    let whole = format!("sound, start 0, end {count},");
    assert_eq!(
        printed.matches(&whole).count(),
        PARTITIONS as usize,
        "{printed}"
    );
    assert!(journals(&broker) > 0);

    broker.flags = vec!["--shards".into(), "1".into()];
    broker.restart();
    assert_eq!(journals(&broker), 0);
    let all = broker.cli("consume t");
    assert_eq!(all.lines().count(), count * PARTITIONS as usize);
    assert_eq!(all.matches("last").count(), PARTITIONS as usize);
}

#[test]
fn a_stop_leaves_no_journal_and_a_deleted_topic_nothing_in_one() {
    let mut broker = Broker::start();
    write_until_journaled(&broker);
    broker.cli("topic delete t --yes");
    eventually("they are gone", || broker.files_holding("early") == 0);
    assert!(journals(&broker) > 0);
    assert!(broker.stop().success());
    assert_eq!(journals(&broker), 0);
}
