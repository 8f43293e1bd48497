//! No batch overtakes an earlier one of its producer that was refused.

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, CorruptMessage, InvalidRecord, KafkaStorageError, NotLeaderOrFollower,
    OutOfOrderSequenceNumber,
};
use kafka_protocol::messages::ProduceRequest;

use crate::harness::{Broker, RawBatch, Record, Wire, produce_request};

fn batch(sequence: i32, record: Record) -> Bytes {
    let mut batch = RawBatch::of_records(&[record]);
    batch.producer = (7, 0, sequence);
    batch.seal()
}

fn plain(sequence: i32) -> Bytes {
    batch(sequence, Record::new("k", &sequence.to_string()))
}

/// Sends both before it reads an answer.
fn pipeline(wire: &mut Wire, batches: [Bytes; 2]) -> [Option<ResponseError>; 2] {
    for batch in batches {
        wire.send(9, &produce_request("t", 0, batch));
    }
    [(); 2].map(|()| {
        let response = wire.receive::<ProduceRequest>(9);
        ResponseError::try_from_code(response.responses[0].partition_responses[0].error_code)
    })
}

#[test]
fn a_marker_does_not_pass_into_the_reserve_ahead_of_a_refused_first_batch() {
    let scratch = crate::harness::scratch_dir();
    let disk = rustix::fs::statvfs(scratch.path()).unwrap();
    // A batch with a marker needs half of the reserve.
    let reserve = format!("{}MiB", ((disk.f_bavail * disk.f_frsize) >> 20) * 3 / 2);
    let broker = Broker::start_with(&["--min-free-space", &reserve]);
    let topic = broker.topic("t", 1, &[]);
    let marked = |sequence| {
        batch(
            sequence,
            Record::new("k", "m").header("whittle.purge.before", "0"),
        )
    };
    let answers = pipeline(&mut broker.connect(), [plain(0), marked(1)]);
    assert_eq!(answers, [Some(KafkaStorageError); 2]);
    assert_eq!(topic.values(), [""; 0]);
    assert_eq!(broker.connect().produce("t", marked(0)).error_code, 0);
}

#[test]
fn the_batch_after_a_refused_one_is_retried_only_if_that_one_will_be() {
    let broker = Broker::start();
    let topic = broker.topic("t", 1, &[]);
    let mut wire = broker.connect();
    let invalid = batch(0, Record::new("k", "v").header("whittle.delete", "nine"));
    let answers = pipeline(&mut wire, [invalid, plain(1)]);
    assert_eq!(
        answers,
        [Some(InvalidRecord), Some(OutOfOrderSequenceNumber)]
    );
    // First for a producer that the partition does not know, and then for one that it does.
    for first in [0, 2] {
        let mut corrupt = plain(first).to_vec();
        corrupt[20] ^= 1;
        let answers = pipeline(&mut wire, [corrupt.into(), plain(first + 1)]);
        assert_eq!(answers, [Some(CorruptMessage), Some(NotLeaderOrFollower)]);
        assert_eq!(
            pipeline(&mut wire, [plain(first), plain(first + 1)]),
            [None; 2]
        );
    }
    assert_eq!(topic.values(), ["0", "1", "2", "3"]);
}
