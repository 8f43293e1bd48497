//! Markers, rules and compaction inside transactions, and behind open ones.

use kafka_protocol::messages::FindCoordinatorRequest;
use rdkafka::producer::{BaseProducer, Producer};

use super::*;
use crate::harness::{PATIENCE, RawBatch, eventually, text};

struct Transaction(BaseProducer);

impl Transaction {
    /// Leaves it open, with these records in the log.
    fn begin(broker: &Broker, topic: &Topic, records: &[Record]) -> Self {
        Self::begin_as("writer", broker, topic, records)
    }

    fn begin_as(id: &str, broker: &Broker, topic: &Topic, records: &[Record]) -> Self {
        let settings = [
            ("transactional.id", id),
            ("transaction.timeout.ms", "600000"),
        ];
        let producer: BaseProducer = broker.client_config(&settings).create().unwrap();
        producer.init_transactions(PATIENCE).unwrap();
        producer.begin_transaction().unwrap();
        topic.send_through(&producer, records);
        Self(producer)
    }

    fn commit(self) {
        self.0.commit_transaction(PATIENCE).unwrap();
    }

    fn abort(self) {
        self.0.abort_transaction(PATIENCE).unwrap();
    }
}

fn uncommitted(topic: &Topic) -> Topic {
    topic.with("isolation.level", "read_uncommitted")
}

#[test]
fn a_marker_in_a_transaction_runs_at_its_commit_and_never_after_an_abort() {
    let (broker, topic) = start(&[]);
    send(&topic, events("a0 b1"));
    let snapshot = |value| [event(value).header(PURGE, "self")];
    Transaction::begin(&broker, &topic, &snapshot("s2")).abort();
    assert_eq!(seen(&topic), "a0 b1");
    let open = Transaction::begin(&broker, &topic, &snapshot("s4"));
    assert_eq!(seen(&uncommitted(&topic)), "a0 b1 s2 s4");
    open.commit();
    assert_eq!(seen(&uncommitted(&topic)), "s4");
}

#[test]
fn a_marker_behind_an_open_transaction_is_acknowledged_and_waits_through_a_crash() {
    let (mut broker, topic) = start(&[("max.compaction.lag.ms", "1")]);
    send(&topic, events("a0 b1"));
    let open = Transaction::begin(&broker, &topic, &events("c2"));
    send(&topic, [command(DELETE, "0"), event("d4")]);
    broker.restart();
    assert_eq!(seen(&uncommitted(&topic)), "a0 b1 c2 d4");
    open.commit();
    assert_eq!(seen(&topic), "b1 c2 d4");
}

#[test]
fn aborted_records_are_not_counted_and_are_no_tombstones() {
    let (broker, topic) = start(&[("whittle.keep", "2")]);
    send(&topic, events("a0 b1"));
    let open = Transaction::begin(&broker, &topic, &[event("a2"), tombstone("b")]);
    send(&topic, events("a4"));
    open.abort();
    assert_eq!(seen(&topic), "a0 b1 a4");
}

#[test]
fn under_first_no_consumer_sees_a_copy_until_the_transaction_before_it_ends() {
    let (broker, topic) = start(&[("whittle.keep", "first")]);
    let eager = uncommitted(&topic);
    let open = Transaction::begin(&broker, &topic, &events("a0"));
    send(&topic, events("a1"));
    assert_eq!((seen(&eager), eager.watermarks()), (String::new(), (0, 0)));
    open.abort();
    assert_eq!(seen(&eager), "a1");

    let open = Transaction::begin(&broker, &topic, &events("b3"));
    send(&topic, events("b4"));
    open.commit();
    assert_eq!([seen(&topic), seen(&eager)], ["a1 b3"; 2]);
}

#[test]
fn a_range_spares_an_abort_record_so_that_the_next_transaction_is_read() {
    let (broker, topic) = start(&[]);
    let writer = Transaction::begin(&broker, &topic, &events("a0 a1"));
    writer.0.abort_transaction(PATIENCE).unwrap();
    writer.0.begin_transaction().unwrap();
    topic.send_through(&writer.0, &events("b3"));
    writer.commit();
    send(&topic, [command(DELETE, "1-2")]);
    assert_eq!(seen(&uncommitted(&topic)), "a0 b3");
    assert_eq!(seen(&topic), "b3");
}

#[test]
fn a_purge_into_an_aborted_transaction_leaves_the_rest_of_it_hidden() {
    let (broker, topic) = start(&[]);
    Transaction::begin(&broker, &topic, &events("a0 a1")).abort();
    send(&topic, [event("b3").header(PURGE, "1")]);
    assert_eq!(seen(&uncommitted(&topic)), "a1 b3");
    assert_eq!(seen(&topic), "b3");
}

#[test]
fn a_change_of_rule_keeps_its_place_behind_an_open_transaction() {
    let (broker, topic) = start(&[]);
    let open = Transaction::begin(&broker, &topic, &events("a0 a1"));
    alter(&broker, "--config whittle.keep=first");
    send(&topic, events("a2 b3"));
    assert_eq!(seen(&uncommitted(&topic)), "a0 a1");
    open.commit();
    assert_eq!(seen(&topic), "a0 a1 b3");
}

#[test]
fn what_settles_under_no_rule_is_shown_while_a_first_rule_waits() {
    let (broker, topic) = start(&[("whittle.keep", "first")]);
    let earlier = Transaction::begin(&broker, &topic, &events("a0"));
    alter(&broker, "--delete-config whittle.keep");
    send(&topic, events("a1"));
    let _later = Transaction::begin_as("other", &broker, &topic, &events("b2"));
    alter(&broker, "--config whittle.keep=first");
    earlier.commit();
    assert_eq!(seen(&topic), "a0 a1");
}

#[test]
fn only_committed_records_supersede_others_in_compaction() {
    let config = [
        ("cleanup.policy", "compact"),
        ("max.compaction.lag.ms", "100"),
    ];
    let (broker, topic) = start(&config);
    send(&topic, events("a0 b1"));
    Transaction::begin(&broker, &topic, &events("a2")).abort();
    send(&topic, events("c4 c5"));
    let open = Transaction::begin(&broker, &topic, &events("b6"));
    let eager = uncommitted(&topic);
    eventually("a pass has run", || seen(&eager) == "a0 b1 c5 b6");
    open.commit();
    eventually("b1 goes", || seen(&topic) == "a0 c5 b6");
}

#[test]
fn the_brokers_own_topics_take_no_markers() {
    let broker = Broker::start();
    let find = FindCoordinatorRequest::default().with_key(text("group"));
    assert_eq!(broker.connect().call(3, &find).error_code, 0);
    let batch = RawBatch::of_records(&[command(PURGE, "self")]).seal();
    let answer = broker.connect().produce("__consumer_offsets", batch);
    assert_eq!(answer.error_code, INVALID_RECORD);
    assert!(answer.error_message.unwrap().contains("internal topic"));
}

#[test]
fn whatever_ends_a_keys_earlier_records_ends_its_aborted_ones() {
    let forget = Record::new("a", "").header(PURGE_KEY, "self");
    for (config, ending, left) in [
        (None, vec![forget.header(DELETE, "self")], "b2"),
        (None, vec![event("a4").header(KEEP_OF_KEY, "1")], "b2 a4"),
        (
            None,
            vec![event("a4").header(KEEP_OF_KEY, "2")],
            "a0 a1 b2 a4",
        ),
        (Some("5"), vec![tombstone("a")], "b2 -a"),
        (Some("2"), events("a4"), "a0 a1 b2 a4"),
        (Some("2"), events("a4 a5"), "b2 a4 a5"),
    ] {
        let (mut broker, topic) = start(config.map(|keep| ("whittle.keep", keep)).as_slice());
        send(&topic, events("a0"));
        Transaction::begin(&broker, &topic, &events("a1 b2")).abort();
        broker.stop();
        broker.restart();
        send(&topic, ending);
        assert_eq!(seen(&uncommitted(&topic)), left);
    }
}
