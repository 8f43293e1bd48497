//! The smaller APIs that Kafka's tools call.

use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use kafka_protocol::messages::update_features_request::FeatureUpdateKey;
use kafka_protocol::messages::*;

use crate::configs::{GROUP, SET, edit};
use crate::groups::outcome;
use crate::harness::{Broker, Wire, name, text};

const UPGRADE: i8 = 1;
const DOWNGRADE: i8 = 2;

fn api_versions(wire: &mut Wire, version: i16) -> ApiVersionsResponse {
    let request = ApiVersionsRequest::default()
        .with_client_software_name(text("test"))
        .with_client_software_version(text("1"));
    wire.call(version, &request)
}

fn level(wire: &mut Wire, feature: &str) -> i16 {
    let mut levels = api_versions(wire, 4).finalized_features.into_iter();
    levels
        .find(|it| it.name.as_str() == feature)
        .map_or(0, |it| it.max_version_level)
}

pub fn update_feature(wire: &mut Wire, feature: &str, level: i16, kind: i8) -> Result<(), Error> {
    let update = FeatureUpdateKey::default()
        .with_feature(text(feature))
        .with_max_version_level(level)
        .with_upgrade_type(kind);
    let request = UpdateFeaturesRequest::default().with_feature_updates(vec![update]);
    outcome(wire.call(2, &request).error_code)
}

#[test]
fn a_feature_moves_only_within_its_range_and_in_the_direction_asked_for() {
    let mut broker = Broker::start();
    let (wire, refused) = (&mut broker.connect(), Err(Error::InvalidUpdateVersion));
    let old = api_versions(wire, 3).supported_features;
    assert_eq!(
        Vec::from_iter(old.iter().map(|it| it.name.as_str())),
        ["metadata.version"]
    );
    assert_eq!(
        update_feature(wire, "metadata.version", 27, UPGRADE),
        Ok(())
    );
    assert_eq!(
        update_feature(wire, "metadata.version", 26, DOWNGRADE),
        refused
    );
    assert_eq!(update_feature(wire, "kraft.version", 1, UPGRADE), refused);
    let before = api_versions(wire, 4);
    let movable = || {
        before
            .supported_features
            .iter()
            .filter(|it| it.min_version == 0)
    };
    for feature in movable() {
        let (name, max) = (feature.name.as_str(), feature.max_version);
        assert_eq!(level(wire, name), max);
        assert_eq!(update_feature(wire, name, max + 1, UPGRADE), refused);
        assert_eq!(update_feature(wire, name, 0, UPGRADE), refused);
        assert_eq!(update_feature(wire, name, 0, DOWNGRADE), Ok(()));
        assert!(api_versions(wire, 4).finalized_features_epoch > before.finalized_features_epoch);
    }
    broker.restart();
    let wire = &mut broker.connect();
    for feature in movable() {
        let (name, max) = (feature.name.as_str(), feature.max_version);
        assert_eq!(level(wire, name), 0);
        assert_eq!(update_feature(wire, name, max, DOWNGRADE), refused);
        assert_eq!(update_feature(wire, name, max, UPGRADE), Ok(()));
    }
    assert_eq!(
        api_versions(wire, 4).finalized_features,
        before.finalized_features
    );
}

/// Each page, as `a0 a1 b0`. A topic with an error has its code after a colon.
fn pages(wire: &mut Wire, topics: &[&str], limit: i32, mut cursor: Option<Cursor>) -> Vec<String> {
    let topics = topics
        .iter()
        .map(|it| TopicRequest::default().with_name(name(it)));
    let request = DescribeTopicPartitionsRequest::default()
        .with_topics(topics.collect())
        .with_response_partition_limit(limit);
    let mut pages = Vec::new();
    loop {
        let (response, mut page) = (
            wire.call(0, &request.clone().with_cursor(cursor)),
            Vec::new(),
        );
        for topic in response.topics {
            let name = topic.name.unwrap().0;
            page.extend((topic.error_code != 0).then(|| format!("{name}:{}", topic.error_code)));
            for it in topic.partitions {
                assert_eq!(
                    (it.leader_id, it.isr_nodes),
                    (BrokerId(1), it.replica_nodes)
                );
                page.push(format!("{name}{}", it.partition_index));
            }
        }
        pages.push(page.join(" "));
        let Some(next) = response.next_cursor else {
            return pages;
        };
        cursor = Some(at(&next.topic_name, next.partition_index));
    }
}

fn at(topic: &str, index: i32) -> Cursor {
    Cursor::default()
        .with_topic_name(name(topic))
        .with_partition_index(index)
}

#[test]
fn topics_are_described_a_page_at_a_time() {
    let broker = Broker::start();
    for (topic, partitions) in [("c", 1), ("a", 3), ("b", 1)] {
        broker.topic(topic, partitions, &[]);
    }
    let wire = &mut broker.connect();
    assert_eq!(pages(wire, &[], 2, None), ["a0 a1", "a2 b0", "c0"]);
    assert_eq!(pages(wire, &[], 5, None), ["a0 a1 a2 b0 c0"]);
    assert_eq!(
        pages(wire, &["c", "x", "b", "c", "?"], 0, None),
        ["?:17 b0", "c0 x:3"]
    );
    assert_eq!(pages(wire, &[], 9, Some(at("aa", 7))), ["b0 c0"]);
    assert_eq!(pages(wire, &["b"], 9, Some(at("a", 0))), ["b:42"]);
    assert_eq!(pages(wire, &["b"], 9, Some(at("b", -1))), ["b:42"]);
}

#[test]
fn resources_with_configs_are_listed_by_type() {
    let broker = Broker::start();
    let (_, wire) = (broker.topic("t", 1, &[]), &mut broker.connect());
    edit(
        wire,
        GROUP,
        "g",
        &[(SET, "share.auto.offset.reset", "earliest")],
    )
    .unwrap();
    let mut list = |version, types: &[i8]| {
        let request = ListConfigResourcesRequest::default().with_resource_types(types.into());
        let response = wire.call(version, &request);
        let all = response.config_resources.iter();
        let all = all.map(|it| format!("{}:{}", it.resource_type, it.resource_name));
        outcome(response.error_code).map(|()| Vec::from_iter(all).join(" "))
    };
    assert_eq!(list(1, &[]).as_deref(), Ok("32:g 8:1 4:1 2:t"));
    assert_eq!(list(1, &[2, 16]).as_deref(), Ok("2:t"));
    assert_eq!(list(0, &[]).as_deref(), Ok(""));
    assert_eq!(list(1, &[2, 3]), Err(Error::UnsupportedVersion));
}

pub fn move_to_dir(topic: &str, partition: i32, path: &str) -> AlterReplicaLogDirsRequest {
    let topic = AlterReplicaLogDirTopic::default().with_name(name(topic));
    let dir = AlterReplicaLogDir::default()
        .with_path(text(path))
        .with_topics(vec![topic.with_partitions(vec![partition])]);
    AlterReplicaLogDirsRequest::default().with_dirs(vec![dir])
}

#[test]
fn a_replica_can_be_moved_only_to_the_directory_that_it_is_in() {
    let broker = Broker::start();
    let (_, wire) = (broker.topic("t", 1, &[]), &mut broker.connect());
    let described = wire.call(4, &DescribeLogDirsRequest::default()).results;
    let own = described[0].log_dir.as_str();
    for (partition, path, expected) in [
        (0, own, Ok(())),
        (0, &format!("{own}/"), Ok(())),
        (0, "elsewhere", Err(Error::LogDirNotFound)),
        (1, own, Err(Error::ReplicaNotAvailable)),
    ] {
        let results = wire.call(2, &move_to_dir("t", partition, path)).results;
        assert_eq!(outcome(results[0].partitions[0].error_code), expected);
    }
}

#[test]
fn an_api_that_is_turned_off_says_so() {
    let broker = Broker::start();
    let wire = &mut broker.connect();
    let tokens = [
        wire.call(3, &CreateDelegationTokenRequest::default())
            .error_code,
        wire.call(2, &RenewDelegationTokenRequest::default())
            .error_code,
        wire.call(2, &ExpireDelegationTokenRequest::default())
            .error_code,
        wire.call(3, &DescribeDelegationTokenRequest::default())
            .error_code,
    ];
    assert_eq!(tokens, [Error::DelegationTokenRequestNotAllowed.code(); 4]);
    let voters = [
        wire.call(0, &AddRaftVoterRequest::default()).error_code,
        wire.call(0, &RemoveRaftVoterRequest::default()).error_code,
    ];
    assert_eq!(voters, [Error::UnsupportedVersion.code(); 2]);
}

pub fn quorum_request() -> DescribeQuorumRequest {
    let topic = describe_quorum_request::TopicData::default()
        .with_topic_name(name("__cluster_metadata"))
        .with_partitions(vec![Default::default()]);
    DescribeQuorumRequest::default().with_topics(vec![topic])
}
