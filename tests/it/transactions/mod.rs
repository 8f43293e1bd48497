//! Transactions, request by request.

mod second_version;

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, DeleteTopicsRequest,
    DescribeProducersRequest, DescribeTransactionsRequest, EndTxnRequest, InitProducerIdRequest,
    ListTransactionsRequest, ProducerId, TransactionalId, TxnOffsetCommitRequest,
    WriteTxnMarkersRequest,
};

use crate::groups::{self, Member, TOPIC, broker_with_topic, committed, outcome};
use crate::harness::{
    Broker, RawBatch, Topic, Wire, eventually, fetch_request, name, produce_request, text,
};

const TRANSACTIONAL: i16 = 0x10;
const LONG_MS: i32 = 600_000;

/// A transactional producer. It sends each request in `version`, or the nearest one served.
#[derive(Clone)]
struct Writer {
    name: TransactionalId,
    id: ProducerId,
    epoch: i16,
    version: i16,
    sequences: [i32; 2],
}

impl Writer {
    fn start(wire: &mut Wire, name: &str) -> Self {
        Self::init(wire, name, 5, LONG_MS).unwrap()
    }

    fn init(wire: &mut Wire, name: &str, version: i16, timeout_ms: i32) -> Result<Self, Error> {
        let name = TransactionalId(text(name));
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(name.clone()))
            .with_transaction_timeout_ms(timeout_ms);
        let response = wire.call(version, &request);
        outcome(response.error_code).map(|()| Self {
            name,
            id: response.producer_id,
            epoch: response.producer_epoch,
            version,
            sequences: [0; 2],
        })
    }

    fn add(&self, wire: &mut Wire, topic: &str, partitions: &[i32]) -> Vec<Result<(), Error>> {
        let topic = AddPartitionsToTxnTopic::default().with_name(name(topic));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.name.clone())
            .with_v3_and_below_producer_id(self.id)
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(partitions.to_vec())]);
        let response = wire.call(self.version.min(3), &request);
        let results = &response.results_by_topic_v3_and_below[0].results_by_partition;
        Vec::from_iter(results.iter().map(|r| outcome(r.partition_error_code)))
    }

    fn write(&mut self, wire: &mut Wire, partition: i32, value: &str) -> Result<(), Error> {
        let sequence = &mut self.sequences[partition as usize];
        let batch = RawBatch {
            attributes: TRANSACTIONAL,
            producer: (self.id.0, self.epoch, *sequence),
            ..RawBatch::of(&[value])
        };
        let request = produce_request(TOPIC, partition, batch.seal());
        let response = wire.call(9, &request.with_transactional_id(Some(self.name.clone())));
        outcome(response.responses[0].partition_responses[0].error_code).map(|()| *sequence += 1)
    }

    /// Opens a transaction with this value in both partitions.
    fn begin(&mut self, wire: &mut Wire, value: &str) {
        assert_eq!(self.add(wire, TOPIC, &[0, 1]), [Ok(()); 2]);
        assert_eq!([0, 1].map(|at| self.write(wire, at, value)), [Ok(()); 2]);
    }

    fn add_offsets(&self, wire: &mut Wire, member: &Member) -> Result<(), Error> {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
            .with_group_id(member.group.clone());
        outcome(wire.call(self.version.min(4), &request).error_code)
    }

    fn commit_offset(&self, wire: &mut Wire, member: &Member, offset: i64) -> Result<(), Error> {
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(name(TOPIC));
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
            .with_group_id(member.group.clone())
            .with_member_id(member.id.clone())
            .with_generation_id(member.generation)
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        outcome(wire.call(self.version.min(4), &request).topics[0].partitions[0].error_code)
    }

    fn end_request(&self, commit: bool) -> EndTxnRequest {
        EndTxnRequest::default()
            .with_transactional_id(self.name.clone())
            .with_producer_id(self.id)
            .with_producer_epoch(self.epoch)
            .with_committed(commit)
    }

    fn end(&self, wire: &mut Wire, commit: bool) -> Result<(), Error> {
        outcome(
            wire.call(self.version.min(4), &self.end_request(commit))
                .error_code,
        )
    }

    fn state(&self, wire: &mut Wire) -> String {
        let request = DescribeTransactionsRequest::default();
        let response = wire.call(0, &request.with_transactional_ids(vec![self.name.clone()]));
        response.transaction_states[0].transaction_state.to_string()
    }
}

/// As `kafka-transactions.sh abort` sends it, for partitions 0 and 1.
pub fn abort_request(topic: &str, (id, epoch): (ProducerId, i16)) -> WriteTxnMarkersRequest {
    let topic = WritableTxnMarkerTopic::default().with_name(name(topic));
    let marker = WritableTxnMarker::default()
        .with_producer_id(id)
        .with_producer_epoch(epoch)
        .with_topics(vec![topic.with_partition_indexes(vec![0, 1])]);
    WriteTxnMarkersRequest::default().with_markers(vec![marker])
}

/// What a `read_committed` consumer gets, which must be the same in both partitions.
fn values(broker: &Broker) -> Vec<String> {
    let topic = Topic::on(broker.client_config(&[]), TOPIC);
    let values = topic.values();
    assert_eq!(topic.partition(1).values(), values);
    values
}

/// No transaction is open in either partition.
fn is_stable(wire: &mut Wire) -> bool {
    let response = wire.call(12, &fetch_request(TOPIC, &[(0, 0), (1, 0)]));
    let mut partitions = response.responses[0].partitions.iter();
    partitions.all(|p| p.error_code == 0 && p.last_stable_offset == p.high_watermark)
}

fn list(wire: &mut Wire, version: i16, request: ListTransactionsRequest) -> Vec<String> {
    let states = wire.call(version, &request).transaction_states;
    let mut ids = Vec::from_iter(states.iter().map(|s| s.transactional_id.to_string()));
    ids.sort();
    ids
}

#[test]
fn records_and_offsets_commit_or_abort_together_in_every_version() {
    let (broker, mut wire) = broker_with_topic(&[]);
    let (wire, reader) = (&mut wire, Member::outsider("readers"));
    for version in 0..=5 {
        let mut writer = Writer::init(wire, "writer", version, LONG_MS).unwrap();
        for (commit, offset) in [(true, version.into()), (false, 99)] {
            writer.begin(wire, &offset.to_string());
            writer.add_offsets(wire, &reader).unwrap();
            writer.commit_offset(wire, &reader, offset).unwrap();
            assert_eq!(
                committed(wire, "readers", 9),
                Err(Error::UnstableOffsetCommit)
            );
            assert_ne!(committed(wire, "readers", 6).unwrap(), offset);
            assert_eq!(list(wire, version.min(2), Default::default()), ["writer"]);
            assert_eq!([(); 2].map(|()| writer.end(wire, commit)), [Ok(()); 2]);
            assert_eq!(writer.end(wire, !commit), Err(Error::InvalidTxnState));
            assert_eq!(committed(wire, "readers", 9), Ok(version.into()));
            assert!(is_stable(wire));
        }
    }
    assert_eq!(values(&broker), ["0", "1", "2", "3", "4", "5"]);
}

#[test]
fn nothing_is_written_outside_the_open_transaction() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    let (wire, reader) = (&mut wire, Member::outsider("readers"));
    let mut writer = Writer::start(wire, "writer");
    let refusals = [Error::OperationNotAttempted, Error::UnknownTopicOrPartition];
    assert_eq!(writer.add(wire, TOPIC, &[0, 2]), refusals.map(Err));
    assert_eq!(writer.write(wire, 0, "early"), Err(Error::InvalidTxnState));
    assert_eq!(writer.add(wire, TOPIC, &[0]), [Ok(())]);
    assert_eq!(writer.write(wire, 1, "astray"), Err(Error::InvalidTxnState));
    assert_eq!(
        writer.commit_offset(wire, &reader, 1),
        Err(Error::InvalidTxnState)
    );
    let internal = writer.add(wire, "__consumer_offsets", &[0]);
    assert_eq!(internal, [Err(Error::TopicAuthorizationFailed)]);
    writer.end(wire, true).unwrap();
    assert_eq!(writer.write(wire, 0, "late"), Err(Error::InvalidTxnState));
    assert_eq!(committed(wire, "readers", 9), Ok(-1));
    assert!(is_stable(wire));
}

#[test]
fn a_fenced_producer_gets_the_error_that_its_version_knows() {
    let (broker, mut wire) = broker_with_topic(&[]);
    let (wire, reader) = (&mut wire, Member::outsider("readers"));
    let mut zombie = Writer::start(wire, "writer");
    zombie.begin(wire, "zombie");
    zombie.add_offsets(wire, &reader).unwrap();
    let mut successor = Writer::start(wire, "writer");
    assert_eq!(
        zombie.write(wire, 0, "more"),
        Err(Error::InvalidProducerEpoch)
    );
    assert_eq!(
        zombie.commit_offset(wire, &reader, 1),
        Err(Error::InvalidProducerEpoch)
    );
    for (version, fenced) in [(1, Error::InvalidProducerEpoch), (2, Error::ProducerFenced)] {
        zombie.version = version;
        assert_eq!(zombie.add(wire, TOPIC, &[0]), [Err(fenced)]);
        assert_eq!(zombie.add_offsets(wire, &reader), Err(fenced));
        assert_eq!(zombie.end(wire, true), Err(fenced));
    }
    successor.begin(wire, "successor");
    successor.end(wire, true).unwrap();
    assert_eq!(values(&broker), ["successor"]);
}

#[test]
fn a_member_of_an_old_generation_commits_no_offsets() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    let wire = &mut wire;
    let (mut member, writer) = (
        Member::join(wire, "readers", 9),
        Writer::start(wire, "writer"),
    );
    writer.add_offsets(wire, &member).unwrap();
    assert_eq!(writer.commit_offset(wire, &member, 1), Ok(()));
    member.generation -= 1;
    assert_eq!(
        writer.commit_offset(wire, &member, 2),
        Err(Error::IllegalGeneration)
    );
    writer.end(wire, true).unwrap();
    assert_eq!(committed(wire, "readers", 9), Ok(1));
}

#[test]
fn a_delayed_end_does_not_end_the_next_transaction() {
    let (broker, mut abandoned) = broker_with_topic(&[]);
    let mut writer = Writer::start(&mut abandoned, "writer");
    writer.begin(&mut abandoned, "first");
    let wire = &mut broker.connect();
    writer.end(wire, true).unwrap();
    writer.begin(wire, "second");
    assert_eq!(writer.end(&mut abandoned, true), Err(Error::NotCoordinator));
    writer.end(&mut broker.connect(), false).unwrap();
    assert_eq!(values(&broker), ["first"]);
}

#[test]
fn an_open_transaction_goes_on_after_a_crash() {
    let (mut broker, mut wire) = broker_with_topic(&[]);
    let (reader, mut writer) = (
        Member::outsider("readers"),
        Writer::start(&mut wire, "writer"),
    );
    writer.begin(&mut wire, "before");
    writer.add_offsets(&mut wire, &reader).unwrap();
    writer.commit_offset(&mut wire, &reader, 4).unwrap();
    broker.restart();
    let wire = &mut broker.connect();
    eventually("the offsets are loaded", || {
        committed(wire, "readers", 9) == Err(Error::UnstableOffsetCommit)
    });
    assert_eq!(
        [0, 1].map(|at| writer.write(wire, at, "after")),
        [Ok(()); 2]
    );
    eventually("it commits", || writer.end(wire, true).is_ok());
    assert_eq!(committed(wire, "readers", 9), Ok(4));
    assert_eq!(values(&broker), ["before", "after"]);
}

#[test]
fn a_transaction_times_out_after_a_restart_without_any_request() {
    let (mut broker, mut wire) = broker_with_topic(&[]);
    let mut writer = Writer::init(&mut wire, "writer", 5, 5_000).unwrap();
    writer.begin(&mut wire, "abandoned");
    broker.restart();
    let wire = &mut broker.connect();
    eventually("the transaction is aborted", || is_stable(wire));
    assert_eq!(writer.end(wire, true), Err(Error::ProducerFenced));
    assert!(values(&broker).is_empty());
}

#[test]
fn a_crash_at_any_moment_of_a_commit_leaves_it_open_or_finishes_it() {
    let (mut broker, mut wire) = broker_with_topic(&[]);
    let (mut rng, mut expected) = (fastrand::Rng::with_seed(1), Vec::new());
    let mut writer = Writer::start(&mut wire, "writer");
    for round in 0..25 {
        writer.begin(&mut wire, &round.to_string());
        wire.send(4, &writer.end_request(true));
        std::thread::sleep(std::time::Duration::from_micros(rng.u64(..2_000)));
        broker.restart();
        wire = broker.connect();
        let mut state = String::new();
        eventually("the transaction is open or complete", || {
            state = writer.state(&mut wire);
            state == "Ongoing" || state == "CompleteCommit"
        });
        match &*state {
            "Ongoing" => writer.end(&mut wire, false).unwrap(),
            _ => expected.push(round.to_string()),
        }
        assert!(is_stable(&mut wire), "round {round}");
    }
    assert_eq!(values(&broker), expected);
}

#[test]
fn a_deleted_topic_does_not_hold_up_a_commit() {
    let (broker, mut wire) = broker_with_topic(&[]);
    broker.topic("doomed", 1, &[]);
    let mut writer = Writer::start(&mut wire, "writer");
    writer.begin(&mut wire, "kept");
    assert_eq!(writer.add(&mut wire, "doomed", &[0]), [Ok(())]);
    let request = DeleteTopicsRequest::default().with_topic_names(vec![name("doomed")]);
    assert_eq!(wire.call(5, &request).responses[0].error_code, 0);
    assert_eq!(writer.end(&mut wire, true), Ok(()));
    assert_eq!(values(&broker), ["kept"]);
}

#[test]
fn an_administrator_can_find_an_open_transaction() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    let wire = &mut wire;
    let (idle, mut busy) = (Writer::start(wire, "idle"), Writer::start(wire, "busy"));
    busy.begin(wire, "value");
    let all = ListTransactionsRequest::default;
    let like = |pattern| all().with_transactional_id_pattern(Some(text(pattern)));
    assert_eq!(
        list(wire, 2, all().with_state_filters(vec![text("Ongoing")])),
        ["busy"]
    );
    assert_eq!(
        list(wire, 2, all().with_producer_id_filters(vec![idle.id])),
        ["idle"]
    );
    assert_eq!(list(wire, 2, like("b.*|id")), ["busy"]);
    let refusal = outcome(wire.call(2, &like("a)(b")).error_code);
    assert_eq!(refusal, Err(Error::InvalidRegularExpression));

    let topic = TopicRequest::default().with_name(name(TOPIC));
    let topics = vec![topic.with_partition_indexes(vec![0, 9])];
    let response = wire.call(0, &DescribeProducersRequest::default().with_topics(topics));
    let [known, unknown] = &response.topics[0].partitions[..] else {
        panic!("two partitions were asked for");
    };
    let producer = &known.active_producers[0];
    assert_eq!(
        (producer.producer_id, producer.current_txn_start_offset),
        (busy.id, 0)
    );
    assert_eq!(
        outcome(unknown.error_code),
        Err(Error::UnknownTopicOrPartition)
    );
}

#[test]
fn a_bad_id_or_timeout_and_ids_beyond_the_memory_are_refused() {
    let (broker, mut wire) = broker_with_topic(&["--shards", "1", "--memory", "64MiB"]);
    let mut refusal = |id: &str, timeout_ms| Writer::init(&mut wire, id, 5, timeout_ms).err();
    assert_eq!(refusal("", 1), Some(Error::InvalidRequest));
    assert_eq!(
        refusal("slow", 900_001),
        Some(Error::InvalidTransactionTimeout)
    );
    let first = (0..5_000).find_map(|n| refusal(&n.to_string(), 1));
    assert_eq!(first, Some(Error::PolicyViolation));
    assert!(broker.log().contains("for transactions are used up"));
    let mut known = Writer::start(&mut wire, "0");
    known.begin(&mut wire, "value");
    assert_eq!(known.end(&mut wire, true), Ok(()));
}

#[test]
fn the_limit_on_timeouts_is_a_setting() {
    let (_broker, mut wire) = broker_with_topic(&["--max-transaction-timeout", "1h"]);
    let mut refusal = |timeout_ms| Writer::init(&mut wire, "slow", 5, timeout_ms).err();
    assert_eq!(refusal(3_600_000), None);
    assert_eq!(refusal(3_600_001), Some(Error::InvalidTransactionTimeout));
}

#[test]
fn a_thousand_groups_and_ten_thousand_transactional_ids_fit_in_the_default_memory() {
    let (mut broker, _) = broker_with_topic(&["--memory", "1GiB"]);
    std::thread::scope(|scope| {
        for part in 0..20 {
            let broker = &broker;
            scope.spawn(move || {
                groups::fill(broker, part * 50..part * 50 + 25);
                groups::fill(broker, part * 50 + 25..part * 50 + 50);
                let wire = &mut broker.connect();
                for n in 0..500 {
                    Writer::start(wire, &format!("writer-{part}-{n}"));
                }
            });
        }
    });
    // The pool is resident from the start, whatever the broker holds.
    let pool = broker.metric("whittle_io_pool_bytes", "") as usize;
    assert!(broker.peak_memory() < pool + (256 << 20));
    broker.restart();
    eventually("all are loaded", || {
        broker.metric("whittle_groups", "Stable") == 1_000.0
            && broker.metric("whittle_transactional_ids", "") == 10_000.0
    });
    assert!(broker.peak_memory() < pool + (256 << 20));
}

#[test]
fn a_producer_whose_transaction_timed_out_goes_on_under_a_new_epoch() {
    let (broker, mut wire) = broker_with_topic(&[]);
    let wire = &mut wire;
    let mut writer = Writer::init(wire, "slow", 4, 1).unwrap();
    writer.add(wire, TOPIC, &[0, 1]);
    eventually("it times out", || writer.state(wire) == "CompleteAbort");
    let request = InitProducerIdRequest::default()
        .with_transactional_id(Some(writer.name.clone()))
        .with_transaction_timeout_ms(LONG_MS)
        .with_producer_id(writer.id)
        .with_producer_epoch(writer.epoch);
    let renewed = wire.call(4, &request);
    assert_eq!(
        (renewed.error_code, renewed.producer_epoch),
        (0, writer.epoch + 1)
    );
    writer.epoch = renewed.producer_epoch;
    writer.begin(wire, "again");
    writer.end(wire, true).unwrap();
    assert_eq!(values(&broker), ["again"]);
}

#[test]
fn a_transaction_over_more_partitions_than_are_told_at_once_reaches_them_all() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("wide", 300, &[]), broker.connect());
    let writer = Writer::start(&mut wire, "wide");
    let twice = Vec::from_iter((0..300).chain(0..300));
    assert_eq!(writer.add(&mut wire, "wide", &twice), [Ok(()); 300]);
    writer.end(&mut wire, true).unwrap();
    let positions = Vec::from_iter((0..300).map(|index| (index, 0)));
    let mut response = wire.call(12, &fetch_request("wide", &positions));
    let partitions = response.responses.remove(0).partitions;
    assert_eq!(
        Vec::from_iter(partitions.iter().map(|it| it.last_stable_offset)),
        [1; 300]
    );

    let request = DescribeTransactionsRequest::default();
    let request = request.with_transactional_ids(vec![writer.name; 2]);
    assert_eq!(wire.call(0, &request).transaction_states.len(), 2);
}
