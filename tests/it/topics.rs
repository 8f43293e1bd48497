//! Creating, configuring, growing and deleting topics.

use futures_lite::future::block_on;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteTopicsRequest, DescribeConfigsRequest, FindCoordinatorRequest,
    IncrementalAlterConfigsRequest,
};
use rdkafka::admin::{
    AdminOptions, AlterConfig, ConfigSource, NewPartitions, NewTopic, ResourceSpecifier,
    TopicReplication,
};
use rdkafka::error::RDKafkaErrorCode;
use serde_json::Value;

use crate::harness::{Broker, RawBatch, Wire, name, numbered, text};

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;

pub fn alter_request(topic: &str, edits: &[(i8, &str, &str)]) -> IncrementalAlterConfigsRequest {
    let configs = edits.iter().map(|(operation, name, value)| {
        AlterableConfig::default()
            .with_config_operation(*operation)
            .with_name(text(name))
            .with_value(Some(text(value)))
    });
    let resource = AlterConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(text(topic))
        .with_configs(configs.collect());
    IncrementalAlterConfigsRequest::default().with_resources(vec![resource])
}

pub fn describe_request(topic: &str, key: &str) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(2)
        .with_resource_name(text(topic))
        .with_configuration_keys(Some(vec![text(key)]));
    DescribeConfigsRequest::default().with_resources(vec![resource])
}

fn config(broker: &Broker, resource: ResourceSpecifier, name: &str) -> (String, ConfigSource) {
    let admin = broker.admin();
    let described = block_on(admin.describe_configs(&[resource], &AdminOptions::new()));
    let entries = described.unwrap().remove(0).unwrap().entries;
    let entry = entries
        .into_iter()
        .find(|entry| entry.name == name)
        .unwrap();
    (entry.value.unwrap_or_default(), entry.source)
}

/// The rows of `whittle.partitions`, and the number of entries that they came in.
fn partitions(wire: &mut Wire, topic: &str) -> (Vec<Value>, usize) {
    let mut response = wire.call(1, &describe_request(topic, "whittle.partitions"));
    let entries = response.results.remove(0).configs;
    let parse = |json: &str| serde_json::from_str::<Vec<Value>>(json).unwrap();
    let rows = entries
        .iter()
        .flat_map(|e| parse(e.value.as_ref().unwrap()));
    (rows.collect(), entries.len())
}

#[test]
fn a_config_is_dynamic_exactly_when_it_was_set() {
    let mut broker = Broker::start_with(&["--topic-defaults", "retention.ms=5000"]);
    broker.topic("t", 1, &[("cleanup.policy", " compact"), ("flush.ms", "1")]);
    let edits = [(SET, "min.insync.replicas", "1"), (DELETE, "flush.ms", "")];
    broker.connect().call(1, &alter_request("t", &edits));
    broker.restart();
    for (name, value, source) in [
        ("cleanup.policy", "compact", ConfigSource::DynamicTopic),
        ("min.insync.replicas", "1", ConfigSource::DynamicTopic),
        ("retention.ms", "5000", ConfigSource::StaticBroker),
        ("flush.ms", "9223372036854775807", ConfigSource::Default),
    ] {
        let found = config(&broker, ResourceSpecifier::Topic("t"), name);
        assert_eq!(found, (value.into(), source), "{name}");
    }
    let found = config(&broker, ResourceSpecifier::Broker(1), "log.retention.ms");
    assert_eq!(found, ("5000".into(), ConfigSource::StaticBroker));
}

#[test]
fn an_alteration_is_in_force_when_it_is_answered_and_a_refused_one_changes_nothing() {
    let broker = Broker::start();
    let (_, mut wire) = (broker.topic("t", 1, &[]), broker.connect());
    let small = (SET, "max.message.bytes", "10");
    let produce = || {
        broker
            .connect()
            .produce("t", RawBatch::of(&["v"]).seal())
            .error_code
    };
    let refused = wire.call(
        1,
        &alter_request("t", &[small, (APPEND, "cleanup.policy", "x")]),
    );
    assert_eq!(
        refused.responses[0].error_code,
        ResponseError::InvalidConfig.code()
    );
    wire.call(1, &alter_request("t", &[small]).with_validate_only(true));
    assert_eq!(produce(), 0);
    wire.call(1, &alter_request("t", &[small]));
    assert_eq!(
        [produce(), produce()],
        [ResponseError::MessageTooLarge.code(); 2]
    );

    let replacement = AlterConfig::new(ResourceSpecifier::Topic("t")).set("retention.ms", "-1");
    let admin = broker.admin();
    let replaced = block_on(admin.alter_configs(&[replacement], &AdminOptions::new()));
    assert!(replaced.unwrap()[0].is_ok());
    assert_eq!(produce(), 0);
}

#[test]
fn each_topic_of_a_request_is_created_or_refused_on_its_own() {
    let broker = Broker::start_with(&["--max-partitions", "10"]);
    broker.topic("taken", 1, &[]);
    let topic =
        |name, count, replicas| NewTopic::new(name, count, TopicReplication::Fixed(replicas));
    let assigned = |name, brokers| NewTopic::new(name, 1, TopicReplication::Variable(brokers));
    let (topics, expected): (Vec<_>, Vec<_>) = [
        (topic("fine", 6, 1), None),
        (assigned("assigned", &[&[1]]), None),
        (
            topic("taken", 1, 1),
            Some(RDKafkaErrorCode::TopicAlreadyExists),
        ),
        (topic("../up", 1, 1), Some(RDKafkaErrorCode::InvalidTopic)),
        (
            topic("three", 1, 3),
            Some(RDKafkaErrorCode::InvalidReplicationFactor),
        ),
        (topic("many", 6, 1), Some(RDKafkaErrorCode::PolicyViolation)),
        (
            assigned("far", &[&[2]]),
            Some(RDKafkaErrorCode::InvalidReplicaAssignment),
        ),
        (
            topic("typo", 1, 1).set("a", "b"),
            Some(RDKafkaErrorCode::InvalidConfig),
        ),
    ]
    .into_iter()
    .unzip();
    let admin = broker.admin();
    for validate_only in [true, false] {
        let options = AdminOptions::new().validate_only(validate_only);
        let results = block_on(admin.create_topics(&topics, &options)).unwrap();
        let errors = results.into_iter().map(|r| r.err().map(|(_, code)| code));
        assert_eq!(Vec::from_iter(errors), expected);
        let created = broker.connect().describe("fine").partitions.len();
        assert_eq!(created, if validate_only { 0 } else { 6 });
    }
}

#[test]
fn topics_created_at_once_from_every_shard_are_all_kept() {
    let mut broker = Broker::start_with(&["--shards", "3"]);
    let create = |client: usize| {
        let mut wire = broker.connect();
        for n in 0..5 {
            assert_eq!(
                wire.create_topic(&format!("t{client}-{n}"), 1, &[])
                    .error_code,
                0
            );
        }
        wire.create_topic("contested", 1, &[]).error_code == 0
    };
    let winners = std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..6).map(|client| scope.spawn(move || create(client))));
        Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
    });
    assert_eq!(winners.iter().filter(|won| **won).count(), 1);
    broker.restart();
    assert_eq!(broker.metric("whittle_topics", ""), 31.0);
}

#[test]
fn partitions_are_added_and_a_deleted_topic_leaves_no_files() {
    let mut broker = Broker::start();
    let (topic, admin) = (broker.topic("t", 1, &[]), broker.admin());
    let directories = |broker: &Broker| {
        broker
            .data_dir()
            .join("partitions")
            .read_dir()
            .unwrap()
            .count()
    };
    let (before, options) = (directories(&broker), AdminOptions::new());
    let grow =
        |count| block_on(admin.create_partitions(&[NewPartitions::new("t", count)], &options));
    assert!(grow(3).unwrap()[0].is_ok());
    assert_eq!(
        grow(3).unwrap(),
        [Err(("t".into(), RDKafkaErrorCode::InvalidPartitions))]
    );
    assert_eq!(topic.partition(2).send(&numbered(1)), Ok(vec![0]));
    assert!(directories(&broker) > before);

    assert!(block_on(admin.delete_topics(&["t"], &options)).unwrap()[0].is_ok());
    assert_eq!(directories(&broker), before);
    broker.restart();
    let unknown = ResponseError::UnknownTopicOrPartition.code();
    assert_eq!(broker.connect().describe("t").error_code, unknown);
}

#[test]
fn clients_cannot_damage_an_internal_topic() {
    let broker = Broker::start_with(&["--topic-defaults", "whittle.keep=first"]);
    let (mut wire, internal) = (broker.connect(), "__consumer_offsets");
    wire.call(
        0,
        &FindCoordinatorRequest::default().with_key(text("group")),
    );
    assert!(wire.describe(internal).is_internal);
    let keep = wire.call(4, &describe_request(internal, "whittle.keep"));
    assert_eq!(keep.results[0].configs[0].value, Some(text("")));

    let delete = DeleteTopicsRequest::default().with_topic_names(vec![name(internal)]);
    let expire = alter_request(internal, &[(SET, "cleanup.policy", "delete")]);
    let codes = [
        wire.produce(internal, RawBatch::of(&["v"]).seal())
            .error_code,
        wire.call(5, &delete).responses[0].error_code,
        wire.call(1, &expire).responses[0].error_code,
    ];
    let expected = [
        ResponseError::InvalidTopicException,
        ResponseError::InvalidRequest,
        ResponseError::InvalidConfig,
    ];
    assert_eq!(codes, expected.map(|error| error.code()));
}

#[test]
fn partitions_stay_spread_and_readable_with_more_or_fewer_shards() {
    let mut broker = Broker::start();
    let topic = broker.topic("t", 600, &[]);
    for partition in 0..3 {
        topic.partition(partition).send(&numbered(2)).unwrap();
    }
    for shards in [3, 1] {
        broker.flags = vec!["--shards".into(), shards.to_string()];
        broker.restart();
        let (rows, entries) = partitions(&mut broker.connect(), "t");
        assert!(entries > 1);
        for shard in 0..shards {
            assert_eq!(
                rows.iter().filter(|row| row["shard"] == shard).count(),
                600 / shards
            );
        }
        for partition in 0..3 {
            assert_eq!(rows[partition as usize]["live_records"], 2);
            assert_eq!(topic.partition(partition).values(), ["v0", "v1"]);
        }
    }
}

#[test]
fn a_topic_that_is_named_by_name_and_by_id_is_not_deleted() {
    let broker = Broker::start();
    let mut wire = broker.connect();
    let id = wire.create_topic("t", 1, &[]).topic_id;
    let by_name = DeleteTopicState::default().with_name(Some(name("t")));
    let by_id = DeleteTopicState::default()
        .with_name(None)
        .with_topic_id(id);
    let request = DeleteTopicsRequest::default().with_topics(vec![by_name, by_id]);
    let responses = wire.call(6, &request).responses;
    let codes = Vec::from_iter(responses.iter().map(|it| it.error_code));
    assert_eq!(codes, [ResponseError::InvalidRequest.code(); 2]);
    assert_eq!(wire.describe("t").error_code, 0);
}

#[test]
fn of_two_offsets_for_one_partition_only_the_last_deletes_records() {
    let broker = Broker::start();
    let topic = broker.topic("t", 1, &[]);
    topic.send(&numbered(4)).unwrap();
    let before = |offset| {
        let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
        DeleteRecordsTopic::default()
            .with_name(name("t"))
            .with_partitions(partitions)
    };
    let request = DeleteRecordsRequest::default().with_topics(vec![before(3), before(1)]);
    let topics = broker.connect().call(2, &request).topics;
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    assert_eq!(Vec::from_iter(partitions.map(|it| it.low_watermark)), [1]);
    assert_eq!(topic.offsets(), [1, 2, 3]);
}
