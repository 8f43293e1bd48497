//! The protocol of KIP-890, and an operator's abort.

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::FindCoordinatorRequest;

use super::{TRANSACTIONAL, Writer, abort_request, is_stable, values};
use crate::groups::{TOPIC, broker_with_topic, outcome};
use crate::harness::{Cluster, RawBatch, Topic, Wire, eventually, produce_request, text};

impl Writer {
    /// Without adding the partition first.
    fn send(&mut self, wire: &mut Wire, partition: i32, value: &str) -> Result<(), Error> {
        let sequence = &mut self.sequences[partition as usize];
        let batch = RawBatch {
            attributes: TRANSACTIONAL,
            producer: (self.id.0, self.epoch, *sequence),
            ..RawBatch::of(&[value])
        };
        let request = produce_request(TOPIC, partition, batch.seal());
        let response = wire.call(12, &request.with_transactional_id(Some(self.name.clone())));
        outcome(response.responses[0].partition_responses[0].error_code).map(|()| *sequence += 1)
    }

    fn send_to_both(&mut self, wire: &mut Wire, value: &str) {
        assert_eq!([0, 1].map(|at| self.send(wire, at, value)), [Ok(()); 2]);
    }

    /// Goes on in the epoch that the answer gives.
    fn finish(&mut self, wire: &mut Wire, commit: bool) -> Result<(), Error> {
        let response = wire.call(5, &self.end_request(commit));
        outcome(response.error_code)?;
        (self.id, self.epoch) = (response.producer_id, response.producer_epoch);
        self.sequences = [0; 2];
        Ok(())
    }
}

#[test]
fn each_transaction_has_an_epoch_of_its_own_so_a_late_batch_joins_none() {
    let (broker, _) = broker_with_topic(&[]);
    let wire = &mut broker.connect();
    let mut writer = Writer::start(wire, "w");
    writer.send_to_both(wire, "aborted");
    let mut late = writer.clone();
    assert_eq!(writer.finish(wire, false), Ok(()));
    assert_eq!(writer.epoch, late.epoch + 1);
    let mut again = late.clone();
    assert_eq!(
        (again.finish(wire, false), again.epoch),
        (Ok(()), writer.epoch)
    );

    writer.send_to_both(wire, "committed");
    assert_eq!(late.send(wire, 0, "late"), Err(Error::InvalidProducerEpoch));
    assert_eq!(writer.finish(wire, true), Ok(()));
    assert_eq!(values(&broker), ["committed"]);
}

#[test]
fn a_producer_whose_transaction_timed_out_aborts_and_goes_on() {
    let (broker, _) = broker_with_topic(&[]);
    let wire = &mut broker.connect();
    let mut writer = Writer::init(wire, "w", 5, 3000).unwrap();
    writer.send_to_both(wire, "slow");
    eventually("it times out", || writer.state(wire) == "CompleteAbort");
    assert_eq!(writer.finish(wire, true), Err(Error::TransactionAbortable));
    assert_eq!(writer.finish(wire, false), Ok(()));
    writer.send_to_both(wire, "next");
    assert_eq!(writer.finish(wire, true), Ok(()));
    assert_eq!(values(&broker), ["next"]);
}

#[test]
fn an_operator_aborts_a_transaction_and_cannot_commit_one() {
    let (broker, _) = broker_with_topic(&[]);
    let wire = &mut broker.connect();
    let mut writer = Writer::start(wire, "w");
    writer.send_to_both(wire, "hanging");
    let mut ask = |commit| {
        let mut request = abort_request(TOPIC, (writer.id, writer.epoch));
        request.markers[0].transaction_result = commit;
        let response = wire.call(1, &request);
        let partitions = &response.markers[0].topics[0].partitions;
        let outcomes = partitions.iter().map(|it| outcome(it.error_code).is_ok());
        (Vec::from_iter(outcomes), is_stable(wire))
    };
    assert_eq!(ask(true), (vec![false; 2], false));
    assert_eq!(ask(false), (vec![true; 2], true));
    assert_eq!(values(&broker), [""; 0]);
}

#[test]
fn a_leader_adds_its_partition_on_another_node_and_a_failover_loses_nothing() {
    let mut cluster = Cluster::start();
    cluster.topic(TOPIC, 2, &[]);
    let leader = cluster.in_sync(TOPIC, &[1, 2, 3])[0].leader_id.0;
    let on_some_node = |cluster: &Cluster, step: &mut dyn FnMut(&mut Wire) -> bool| {
        eventually("a node takes it", || {
            let mut running = cluster.nodes.values().filter(|node| node.is_running());
            running.any(|node| step(&mut node.connect()))
        })
    };
    let mut started = None;
    on_some_node(&cluster, &mut |wire| {
        let find = FindCoordinatorRequest::default().with_key_type(1);
        wire.call(3, &find.with_key(text("w")));
        started = Writer::init(wire, "w", 5, super::LONG_MS).ok();
        started.is_some()
    });
    let mut writer = started.unwrap();
    for (value, fails_over) in [("first", false), ("second", true)] {
        on_some_node(&cluster, &mut |wire| writer.send(wire, 0, value).is_ok());
        if fails_over {
            cluster.node(leader).kill();
        }
        on_some_node(&cluster, &mut |wire| writer.send(wire, 1, value).is_ok());
        on_some_node(&cluster, &mut |wire| writer.finish(wire, true).is_ok());
    }
    let topic = Topic::on(cluster.client_config(), TOPIC);
    for partition in 0..2 {
        assert_eq!(topic.partition(partition).values(), ["first", "second"]);
    }
}
