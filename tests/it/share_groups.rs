//! Share groups, request by request. `tests/clients` has librdkafka's share consumer.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::share_fetch_request::{
    AcknowledgementBatch, FetchPartition, FetchTopic,
};
use kafka_protocol::messages::share_fetch_response::PartitionData;
use kafka_protocol::messages::*;
use uuid::Uuid;

use crate::groups::{TOPIC, group, outcome};
use crate::harness::{Broker, Cluster, RawBatch, Record, Wire, eventually, name, text, values_in};

/// A config resource's type and name.
pub const ALL_BROKERS: (i8, &str) = (4, "");
const GROUP: (i8, &str) = (32, "g");
const ACCEPT: i8 = 1;
const RELEASE: i8 = 2;
const REJECT: i8 = 3;

pub fn configure(wire: &mut Wire, (kind, resource): (i8, &str), values: &[(&str, &str)]) {
    use incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
    let config = |(name, value): &(&str, &str)| {
        AlterableConfig::default()
            .with_name(text(name))
            .with_value(Some(text(value)))
    };
    let resource = AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(resource))
        .with_configs(values.iter().map(config).collect());
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
    assert_eq!(
        wire.call(1, &request).responses[0]
            .error_message
            .as_deref()
            .unwrap_or_default(),
        ""
    );
}

pub fn heartbeat_request(id: &str, member: &str, topic: &str) -> ShareGroupHeartbeatRequest {
    ShareGroupHeartbeatRequest::default()
        .with_group_id(group(id))
        .with_member_id(text(member))
        .with_subscribed_topic_names(Some(vec![name(topic)]))
}

/// Opens a session on partition 0, and does not wait.
pub fn fetch_request(id: &str, member: &str, topic: Uuid) -> ShareFetchRequest {
    let topic = FetchTopic::default().with_topic_id(topic);
    ShareFetchRequest::default()
        .with_group_id(Some(group(id)))
        .with_member_id(Some(text(member)))
        .with_max_records(500)
        .with_topics(vec![topic.with_partitions(vec![FetchPartition::default()])])
}

pub fn alter_request(id: &str, topic: &str, start: i64) -> AlterShareGroupOffsetsRequest {
    use alter_share_group_offsets_request::*;
    let partition = AlterShareGroupOffsetsRequestPartition::default().with_start_offset(start);
    let topic = AlterShareGroupOffsetsRequestTopic::default().with_topic_name(name(topic));
    (AlterShareGroupOffsetsRequest::default().with_group_id(group(id)))
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

pub fn delete_request(id: &str, topic: &str) -> DeleteShareGroupOffsetsRequest {
    let topic = delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic::default()
        .with_topic_name(name(topic));
    DeleteShareGroupOffsetsRequest::default()
        .with_group_id(group(id))
        .with_topics(vec![topic])
}

/// For all of the group's partitions.
pub fn describe_request(id: &str) -> DescribeShareGroupOffsetsRequest {
    let asked =
        describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup::default();
    DescribeShareGroupOffsetsRequest::default()
        .with_groups(vec![asked.with_group_id(group(id)).with_topics(None)])
}

fn starts(wire: &mut Wire) -> Vec<i64> {
    let topics = wire.call(0, &describe_request("g")).groups.remove(0).topics;
    topics
        .iter()
        .flat_map(|it| &it.partitions)
        .map(|it| it.start_offset)
        .collect()
}

/// A member of the group `g`, with a connection and a session of its own.
struct Worker {
    wire: Wire,
    request: ShareFetchRequest,
}

impl Worker {
    fn join(broker: &Broker, member: &str) -> Self {
        let joined = broker
            .connect()
            .call(1, &heartbeat_request("g", member, TOPIC));
        assert_eq!(
            joined.assignment.unwrap().topic_partitions[0].partitions,
            [0]
        );
        Self::on(broker, member)
    }

    fn on(broker: &Broker, member: &str) -> Self {
        let mut wire = broker.connect();
        let request = fetch_request("g", member, wire.describe(TOPIC).topic_id);
        Self { wire, request }
    }

    fn send(&mut self, request: ShareFetchRequest) -> PartitionData {
        self.request.share_session_epoch += 1;
        let mut response = self.wire.call(1, &request);
        assert_eq!(outcome(response.error_code), Ok(()));
        response.responses.remove(0).partitions.remove(0)
    }

    /// Each value that it has acquired, and how often that has been delivered.
    fn fetch_within(&mut self, max_wait_ms: i32) -> Vec<String> {
        let data = self.send(self.request.clone().with_max_wait_ms(max_wait_ms));
        let values = values_in(&data.records);
        let acquired = data.acquired_records.iter().flat_map(|run| {
            let value = |offset| &values.iter().find(|it| it.0 == offset).expect("a record").1;
            (run.first_offset..=run.last_offset)
                .map(move |it| format!("{}#{}", value(it), run.delivery_count))
        });
        acquired.collect()
    }

    fn fetch(&mut self) -> Vec<String> {
        let mut values = Vec::new();
        eventually("records arrive", || {
            values = self.fetch_within(500);
            !values.is_empty()
        });
        values
    }

    fn acknowledge(&mut self, offsets: RangeInclusive<i64>, types: &[i8]) -> Result<(), Error> {
        let batch = AcknowledgementBatch::default()
            .with_first_offset(*offsets.start())
            .with_last_offset(*offsets.end())
            .with_acknowledge_types(types.into());
        let mut request = self.request.clone().with_max_records(0);
        request.topics[0].partitions[0].acknowledgement_batches = vec![batch];
        outcome(self.send(request).acknowledge_error_code)
    }
}

/// A topic with one batch of these values, and a group that starts at the first.
fn queue_of(values: &[&str], config: &[(&str, &str)]) -> (Broker, Wire) {
    let broker = Broker::start();
    let mut wire = broker.connect();
    wire.create_topic(TOPIC, 1, &[]);
    wire.produce(TOPIC, RawBatch::of(values).seal());
    configure(
        &mut wire,
        ALL_BROKERS,
        &[("group.share.min.record.lock.duration.ms", "1000")],
    );
    configure(
        &mut wire,
        GROUP,
        &[config, &[("share.auto.offset.reset", "earliest")]].concat(),
    );
    (broker, wire)
}

#[test]
fn a_record_has_one_worker_at_a_time_until_it_is_done_or_given_up() {
    let (mut broker, mut wire) = queue_of(&["a", "b", "c"], &[("share.delivery.count.limit", "3")]);
    let [mut ann, mut bob] = ["ann", "bob"].map(|member| Worker::join(&broker, member));
    assert_eq!(ann.fetch(), ["a#1", "b#1", "c#1"]);
    wire.produce(TOPIC, RawBatch::of(&["d"]).seal());
    assert_eq!(bob.fetch(), ["d#1"]);
    assert_eq!(
        bob.acknowledge(2..=3, &[ACCEPT]),
        Err(Error::InvalidRecordState)
    );
    assert_eq!(
        ann.acknowledge(0..=2, &[ACCEPT, RELEASE]),
        Err(Error::InvalidRequest)
    );
    assert_eq!(
        ann.acknowledge(0..=i64::MAX, &[ACCEPT]),
        Err(Error::InvalidRecordState)
    );
    assert_eq!(ann.acknowledge(0..=2, &[ACCEPT, RELEASE, REJECT]), Ok(()));
    assert_eq!(bob.fetch(), ["b#2"]);
    drop(bob);
    assert_eq!(ann.fetch(), ["b#3", "d#2"]);
    assert_eq!(ann.acknowledge(1..=1, &[RELEASE]), Ok(()));
    assert_eq!(starts(&mut wire), [3]);

    broker.restart();
    assert_eq!(Worker::on(&broker, "ann").fetch(), ["d#2"]);
}

#[test]
fn a_lock_times_out_and_a_record_that_has_ended_does_not_come_back() {
    let (broker, mut wire) = queue_of(
        &["a", "b", "c"],
        &[("share.record.lock.duration.ms", "1000")],
    );
    let cancel = |offset| {
        RawBatch::of_records(&[Record::new("k", "").header("whittle.delete", offset)]).seal()
    };
    wire.produce(TOPIC, cancel("0,self"));
    let [mut ann, mut bob] = ["ann", "bob"].map(|member| Worker::join(&broker, member));
    assert_eq!(ann.fetch(), ["b#1", "c#1"]);
    wire.produce(TOPIC, cancel("1,self"));
    assert_eq!(bob.fetch(), ["c#2"]);
    assert_eq!(
        ann.acknowledge(2..=2, &[ACCEPT]),
        Err(Error::InvalidRecordState)
    );
}

#[test]
fn no_more_records_are_in_flight_than_the_group_allows() {
    let (broker, _wire) = queue_of(&["v"; 150], &[("share.partition.max.record.locks", "100")]);
    let [mut ann, mut bob] = ["ann", "bob"].map(|member| Worker::join(&broker, member));
    assert_eq!(ann.fetch().len(), 100);
    assert_eq!(bob.fetch_within(100), [""; 0]);
    ann.acknowledge(10..=29, &[ACCEPT]).unwrap();
    assert_eq!(bob.fetch().len(), 20);
}

#[test]
fn an_administrator_moves_and_deletes_the_offsets_of_an_idle_group() {
    let (broker, mut wire) = queue_of(&["a", "b", "c"], &[]);
    let leave = heartbeat_request("g", "ann", TOPIC).with_member_epoch(-1);
    let mut ann = Worker::join(&broker, "ann");
    ann.fetch();
    ann.acknowledge(0..=2, &[ACCEPT]).unwrap();
    assert_eq!(
        outcome(wire.call(0, &alter_request("g", TOPIC, 1)).error_code),
        Err(Error::NonEmptyGroup)
    );
    assert_eq!(
        outcome(wire.call(0, &delete_request("g", TOPIC)).error_code),
        Err(Error::NonEmptyGroup)
    );
    wire.call(1, &leave);
    assert_eq!(
        wire.call(0, &alter_request("g", TOPIC, 1)).responses[0].partitions[0].error_code,
        0
    );
    assert_eq!(starts(&mut wire), [1]);
    assert_eq!(Worker::join(&broker, "ann").fetch(), ["b#1", "c#1"]);
    let described = wire.call(
        1,
        &ShareGroupDescribeRequest::default().with_group_ids(vec![group("g")]),
    );
    assert_eq!(
        described.groups[0].members[0].assignment.topic_partitions[0].topic_name,
        name(TOPIC)
    );

    wire.call(1, &leave);
    let deleted = [(); 2]
        .map(|()| outcome(wire.call(0, &delete_request("g", TOPIC)).responses[0].error_code));
    assert_eq!(
        (deleted, starts(&mut wire)),
        ([Ok(()), Err(Error::UnknownTopicOrPartition)], vec![])
    );
    configure(&mut wire, GROUP, &[("share.auto.offset.reset", "latest")]);
    let mut ann = Worker::join(&broker, "ann");
    eventually("the group starts anew", || {
        ann.fetch_within(50).is_empty() && starts(&mut wire) == [3]
    });
    wire.call(1, &leave);
    let deleted = wire.call(
        2,
        &DeleteGroupsRequest::default().with_groups_names(vec![group("g")]),
    );
    assert_eq!(
        (deleted.results[0].error_code, starts(&mut wire)),
        (0, vec![])
    );
}

#[test]
fn accepted_work_stays_done_when_the_leader_and_then_the_coordinator_die() {
    let mut cluster = Cluster::start();
    cluster.topic(TOPIC, 1, &[]);
    configure(
        &mut cluster.any().connect(),
        GROUP,
        &[("share.auto.offset.reset", "earliest")],
    );
    let find = FindCoordinatorRequest::default().with_key(text("g"));
    let (mut places, mut next) = ([0, 0], 0);
    for victim in [None, Some(0), Some(1)] {
        let victim = victim.map(|role: usize| places[role]);
        victim.iter().for_each(|id| cluster.node(*id).kill());
        let value = next.to_string();
        eventually("there are a leader and a coordinator", || {
            let mut wire = cluster.any().connect();
            places = [
                wire.describe(TOPIC).partitions[0].leader_id.0,
                wire.call(3, &find).node_id.0,
            ];
            places.iter().all(|id| *id > 0 && Some(*id) != victim)
                && cluster
                    .node(places[1])
                    .connect()
                    .call(1, &heartbeat_request("g", "ann", TOPIC))
                    .error_code
                    == 0
                && cluster
                    .node(places[0])
                    .connect()
                    .produce(TOPIC, RawBatch::of(&[&value]).seal())
                    .error_code
                    == 0
        });
        let mut ann = Worker::on(cluster.node(places[0]), "ann");
        assert_eq!(ann.fetch(), [format!("{value}#1")]);
        assert_eq!(ann.acknowledge(next..=next, &[ACCEPT]), Ok(()));
        next += 1;
        if let Some(id) = victim {
            cluster.node(id).restart();
        }
        cluster.in_sync(TOPIC, &[1, 2, 3]);
    }
}
