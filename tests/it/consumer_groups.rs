//! Consumer groups of KIP-848, through librdkafka and request by request.

use std::time::Duration;

use bytes::Buf;
use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, DescribeGroupsRequest,
    ListGroupsRequest,
};
use kafka_protocol::records::RecordBatchDecoder;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::groups::{TOPIC, group, outcome};
use crate::harness::{Broker, PATIENCE, Wire, eventually, name, text};
use crate::share_groups::{ALL_BROKERS, configure};

pub fn join_request(id: &str, member: &str, topic: &str) -> ConsumerGroupHeartbeatRequest {
    ConsumerGroupHeartbeatRequest::default()
        .with_group_id(group(id))
        .with_member_id(text(member))
        .with_rebalance_timeout_ms(60_000)
        .with_subscribed_topic_names(Some(vec![name(topic)]))
        .with_topic_partitions(Some(Vec::new()))
}

fn hurry(wire: &mut Wire) {
    let names = [
        "group.consumer.min.heartbeat.interval.ms",
        "group.consumer.heartbeat.interval.ms",
    ];
    configure(wire, ALL_BROKERS, &names.map(|name| (name, "100")));
}

fn member(mut config: ClientConfig, subscription: &str, protocol: &str) -> BaseConsumer {
    config.set("group.id", "g").set("group.protocol", protocol);
    if protocol == "classic" {
        config.set("heartbeat.interval.ms", "100");
    }
    let consumer: BaseConsumer = config.create().unwrap();
    consumer.subscribe(&[subscription]).unwrap();
    consumer
}

/// Waits until the consumers hold so many partitions each. No two ever hold the same.
fn await_shares(consumers: &[&BaseConsumer], expected: &[usize]) {
    eventually(&format!("they hold {expected:?}"), || {
        consumers
            .iter()
            .for_each(|it| drop(it.poll(Duration::from_millis(10))));
        let held = Vec::from_iter(
            consumers
                .iter()
                .map(|it| it.assignment().unwrap().to_topic_map()),
        );
        let mut all = Vec::from_iter(held.iter().flat_map(|it| it.keys()));
        all.sort();
        assert!(all.is_sorted_by(|a, b| a < b), "{held:?}");
        held.iter().map(|it| it.len()).eq(expected.iter().copied())
    });
}

fn listed(wire: &mut Wire, group_type: &str) -> Vec<String> {
    let request = ListGroupsRequest::default().with_types_filter(vec![text(group_type)]);
    let groups = wire.call(5, &request).groups;
    groups
        .iter()
        .map(|it| format!("{} {}", it.group_id.0, it.group_state))
        .collect()
}

#[test]
fn a_running_group_changes_protocol_both_ways_and_keeps_its_offsets() {
    let broker = Broker::start();
    let (mut wire, config) = (broker.connect(), broker.client_config(&[]));
    hurry(&mut wire);
    wire.create_topic(TOPIC, 4, &[]);
    let old = member(config.clone(), TOPIC, "classic");
    await_shares(&[&old], &[4]);
    let mut offsets = TopicPartitionList::new();
    offsets
        .add_partition_offset(TOPIC, 0, Offset::Offset(0))
        .unwrap();
    old.commit(&offsets, CommitMode::Sync).unwrap();

    let new = member(config, TOPIC, "consumer");
    await_shares(&[&old, &new], &[2, 2]);
    assert_eq!(
        [listed(&mut wire, "consumer"), listed(&mut wire, "classic")],
        [vec!["g Stable"], vec![]]
    );
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group("g")]);
    let members = wire.call(1, &request).groups.remove(0).members;
    let mut types = Vec::from_iter(
        members
            .iter()
            .map(|it| (it.member_type, it.assignment == it.target_assignment)),
    );
    types.sort();
    assert_eq!(types, [(0, true), (1, true)]);
    let classic = wire.call(
        6,
        &DescribeGroupsRequest::default().with_groups(vec![group("g")]),
    );
    assert_eq!(
        outcome(classic.groups[0].error_code),
        Err(Error::GroupIdNotFound)
    );
    assert_eq!(
        new.committed_offsets(offsets.clone(), PATIENCE)
            .unwrap()
            .to_topic_map(),
        offsets.to_topic_map()
    );

    drop(new);
    await_shares(&[&old], &[4]);
    assert_eq!(listed(&mut wire, "classic"), ["g Stable"]);
}

#[test]
fn a_pattern_follows_new_topics_and_its_members_outlive_a_crash() {
    let mut broker = Broker::start();
    let (mut wire, config) = (broker.connect(), broker.client_config(&[]));
    hurry(&mut wire);
    wire.create_topic("eu.orders", 2, &[]);
    wire.create_topic("old.eu.orders", 1, &[]);
    let [first, second] = [(); 2].map(|()| member(config.clone(), r"^eu\..*", "consumer"));
    await_shares(&[&first, &second], &[1, 1]);
    broker.restart();
    let mut wire = broker.connect();
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group("g")]);
    eventually("the group is loaded", || {
        wire.call(1, &request).groups[0].members.len() == 2
    });
    wire.create_topic("eu.users", 4, &[]);
    await_shares(&[&first, &second], &[3, 3]);
}

#[test]
fn a_heartbeat_that_makes_no_sense_is_told_why() {
    let broker = Broker::start();
    let (mut wire, join) = (broker.connect(), join_request("g", "m", TOPIC));
    let join = || join.clone();
    for (request, error, cause) in [
        (
            join().with_group_id(group("")),
            Error::InvalidRequest,
            "group id",
        ),
        (
            join().with_member_id(text("")),
            Error::InvalidRequest,
            "can't be empty",
        ),
        (
            join().with_member_id(text(&"m".repeat(40_000))),
            Error::InvalidRequest,
            "too long",
        ),
        (
            join().with_rebalance_timeout_ms(-1),
            Error::InvalidRequest,
            "rebalance timeout",
        ),
        (
            join().with_subscribed_topic_names(None),
            Error::InvalidRequest,
            "topics or a pattern",
        ),
        (
            join().with_topic_partitions(None),
            Error::InvalidRequest,
            "empty list",
        ),
        (
            (join().with_topic_partitions(None)).with_rebalance_timeout_ms(-1),
            Error::FencedMemberEpoch,
            "all its fields",
        ),
        (
            join().with_member_epoch(-2),
            Error::InvalidRequest,
            "static",
        ),
        (join().with_member_epoch(-3), Error::InvalidRequest, "epoch"),
        (
            join().with_member_epoch(1),
            Error::GroupIdNotFound,
            "not found",
        ),
        (
            join().with_server_assignor(Some(text("sticky"))),
            Error::UnsupportedAssignor,
            "uniform or range",
        ),
        (
            join().with_subscribed_topic_regex(Some(text("a)(b"))),
            Error::InvalidRegularExpression,
            "a)(b",
        ),
    ] {
        let refusal = wire.call(1, &request);
        assert_eq!(outcome(refusal.error_code), Err(error), "{cause}");
        assert!(refusal.error_message.unwrap().contains(cause), "{cause}");
    }
    assert_eq!(listed(&mut wire, "consumer"), [""; 0]);
    let joined = wire.call(0, &join().with_member_id(text("")));
    assert!(joined.member_epoch == 1 && !joined.member_id.unwrap().is_empty());
}

/// What a lag monitor reads in `__consumer_offsets`: each commit's group, topic, partition and offset.
/// It fails on any key that does not start as Kafka's do.
pub fn monitored_commits(wire: &mut Wire) -> Option<Vec<String>> {
    let (topic, mut commits) = ("__consumer_offsets", Vec::new());
    let string = |key: &mut bytes::Bytes| {
        let length = usize::try_from(key.try_get_i16().ok()?)
            .ok()
            .filter(|it| *it <= key.len())?;
        String::from_utf8(key.split_to(length).to_vec()).ok()
    };
    for index in 0..wire.describe(topic).partitions.len() as i32 {
        let mut earliest = crate::protocol::list_offsets_request(topic, -2);
        earliest.topics[0].partitions[0].partition_index = index;
        let start = wire.call(7, &earliest).topics[0].partitions[0].offset;
        let mut fetched = wire.call(12, &crate::harness::fetch_request(topic, &[(index, start)]));
        let batches =
            RecordBatchDecoder::decode_all(&mut fetched.responses[0].partitions[0].records.take()?);
        for record in batches
            .unwrap()
            .into_iter()
            .flat_map(|it| it.records)
            .filter(|it| !it.control)
        {
            let mut key = record.key?;
            let (kind, group) = (key.try_get_i16().ok()?, string(&mut key)?);
            if let (1, Some(mut value)) = (kind, record.value) {
                let (topic, index, version) = (string(&mut key)?, key.get_i32(), value.get_i16());
                commits.push(format!(
                    "v{version} {group} {topic}-{index} {}",
                    value.get_i64()
                ));
            }
        }
    }
    commits.sort();
    Some(commits)
}
