//! Consumer groups and committed offsets, request by request.

use bytes::Bytes;
use kafka_protocol::ResponseError as Error;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteTopicsRequest, DescribeGroupsRequest, GroupId, HeartbeatRequest,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, ListGroupsRequest, OffsetCommitRequest,
    OffsetDeleteRequest, OffsetFetchRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

use crate::harness::{Broker, Record, Wire, eventually, name, numbered, text};

pub const TOPIC: &str = "orders";
/// A consumer's metadata: version 0, one topic, and no user data.
const SUBSCRIPTION: &[u8] = b"\0\0\0\0\0\x01\0\x06orders\xff\xff\xff\xff";

pub fn group(id: &str) -> GroupId {
    GroupId(text(id))
}

pub fn outcome(code: i16) -> Result<(), Error> {
    Error::try_from_code(code).map_or(Ok(()), Err)
}

/// A member as it names itself.
#[derive(Clone)]
pub struct Member {
    pub group: GroupId,
    pub id: StrBytes,
    pub generation: i32,
}

impl Member {
    /// Someone who commits without joining.
    pub fn outsider(id: &str) -> Self {
        Self {
            group: group(id),
            id: text(""),
            generation: -1,
        }
    }

    /// Joins a group in which it is alone, and assigns itself `mine`.
    pub fn join(wire: &mut Wire, id: &str, version: i16) -> Self {
        let mut request = join_request(id);
        let mut joined = wire.call(version, &request);
        if version >= 4 {
            assert_eq!(outcome(joined.error_code), Err(Error::MemberIdRequired));
            request.member_id = joined.member_id;
            joined = wire.call(version, &request);
        }
        Self::sync(wire, id, joined, version.min(5))
    }

    fn sync(wire: &mut Wire, id: &str, joined: JoinGroupResponse, version: i16) -> Self {
        assert_eq!((joined.error_code, &joined.leader), (0, &joined.member_id));
        assert_eq!(joined.members[0].metadata, SUBSCRIPTION);
        let assignment = SyncGroupRequestAssignment::default()
            .with_member_id(joined.member_id.clone())
            .with_assignment("mine".into());
        let request = SyncGroupRequest::default()
            .with_group_id(group(id))
            .with_generation_id(joined.generation_id)
            .with_member_id(joined.member_id.clone())
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(joined.protocol_name)
            .with_assignments(vec![assignment]);
        assert_eq!(wire.call(version, &request).assignment, "mine");
        Self {
            group: group(id),
            id: joined.member_id,
            generation: joined.generation_id,
        }
    }

    fn heartbeat(&self, wire: &mut Wire, version: i16) -> Result<(), Error> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_generation_id(self.generation)
            .with_member_id(self.id.clone());
        outcome(wire.call(version, &request).error_code)
    }

    fn leave(&self, wire: &mut Wire, version: i16) -> Result<(), Error> {
        let request = LeaveGroupRequest::default().with_group_id(self.group.clone());
        if version < 3 {
            return outcome(
                wire.call(version, &request.with_member_id(self.id.clone()))
                    .error_code,
            );
        }
        let member = MemberIdentity::default().with_member_id(self.id.clone());
        outcome(
            wire.call(version, &request.with_members(vec![member]))
                .members[0]
                .error_code,
        )
    }

    /// Each row is a partition, an offset and its metadata.
    fn commit_request(&self, rows: &[(i32, i64, &str)]) -> OffsetCommitRequest {
        let partitions = rows.iter().map(|(index, offset, metadata)| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(*index)
                .with_committed_offset(*offset)
                .with_committed_metadata(Some(text(metadata)))
        });
        let topic = OffsetCommitRequestTopic::default()
            .with_name(name(TOPIC))
            .with_partitions(partitions.collect());
        OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_member_id(self.id.clone())
            .with_topics(vec![topic])
    }

    pub fn commit(&self, wire: &mut Wire, version: i16, offset: i64) -> Result<(), Error> {
        let response = wire.call(version, &self.commit_request(&[(0, offset, "")]));
        outcome(response.topics[0].partitions[0].error_code)
    }
}

pub fn join_request(id: &str) -> JoinGroupRequest {
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(text("range"))
        .with_metadata(Bytes::from_static(SUBSCRIPTION));
    JoinGroupRequest::default()
        .with_group_id(group(id))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(vec![protocol])
}

/// Partition 0's offset. From version 7 it must be stable.
pub fn committed(wire: &mut Wire, id: &str, version: i16) -> Result<i64, Error> {
    let request = OffsetFetchRequest::default().with_require_stable(version >= 7);
    if version < 8 {
        let topic = OffsetFetchRequestTopic::default().with_name(name(TOPIC));
        let topics = Some(vec![topic.with_partition_indexes(vec![0])]);
        let response = wire.call(
            version,
            &request.with_group_id(group(id)).with_topics(topics),
        );
        outcome(response.error_code)?;
        let partition = &response.topics[0].partitions[0];
        return outcome(partition.error_code).map(|()| partition.committed_offset);
    }
    let topic = OffsetFetchRequestTopics::default().with_name(name(TOPIC));
    let asked = OffsetFetchRequestGroup::default()
        .with_group_id(group(id))
        .with_topics(Some(vec![topic.with_partition_indexes(vec![0])]));
    let response = wire.call(version, &request.with_groups(vec![asked]));
    outcome(response.groups[0].error_code)?;
    let partition = &response.groups[0].topics[0].partitions[0];
    assert_eq!(partition.metadata, Some(text("")));
    assert_eq!(partition.committed_leader_epoch, -1);
    outcome(partition.error_code).map(|()| partition.committed_offset)
}

fn delete(wire: &mut Wire, id: &str, version: i16) -> Result<(), Error> {
    let request = DeleteGroupsRequest::default().with_groups_names(vec![group(id)]);
    outcome(wire.call(version, &request).results[0].error_code)
}

fn delete_offset(wire: &mut Wire, id: &str) -> Result<(), Error> {
    let topic = OffsetDeleteRequestTopic::default()
        .with_name(name(TOPIC))
        .with_partitions(vec![OffsetDeleteRequestPartition::default()]);
    let request = OffsetDeleteRequest::default().with_group_id(group(id));
    let response = wire.call(0, &request.with_topics(vec![topic]));
    outcome(response.error_code)?;
    outcome(response.topics[0].partitions[0].error_code)
}

fn state(wire: &mut Wire, id: &str, version: i16) -> (String, Result<(), Error>) {
    let request = DescribeGroupsRequest::default()
        .with_groups(vec![group(id)])
        .with_include_authorized_operations(version >= 3);
    let described = wire.call(version, &request).groups.remove(0);
    (
        described.group_state.to_string(),
        outcome(described.error_code),
    )
}

pub fn broker_with_topic(flags: &[&str]) -> (Broker, Wire) {
    let broker = Broker::start_with(flags);
    broker.topic(TOPIC, 2, &[]);
    let wire = broker.connect();
    (broker, wire)
}

#[test]
fn a_group_lives_its_whole_life_in_every_version() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    let wire = &mut wire;
    for version in 0..=9 {
        let id = &format!("group-{version}");
        let member = Member::join(wire, id, version);
        assert_eq!(member.heartbeat(wire, version.min(4)), Ok(()));
        assert_eq!(committed(wire, id, version.max(1)), Ok(-1));
        assert_eq!(member.commit(wire, version.max(2), 7), Ok(()));
        assert_eq!(committed(wire, id, version.max(1)), Ok(7));
        assert_eq!(state(wire, id, version.min(6)), ("Stable".into(), Ok(())));
        let listed = wire.call(version.min(5), &ListGroupsRequest::default());
        let listed: Vec<_> = listed.groups.iter().map(|g| g.group_id.as_str()).collect();
        assert_eq!(listed, [id]);
        assert_eq!(delete(wire, id, version.min(2)), Err(Error::NonEmptyGroup));
        assert_eq!(delete_offset(wire, id), Err(Error::GroupSubscribedToTopic));

        assert_eq!(member.leave(wire, version.min(5)), Ok(()));
        let again = member.leave(wire, version.min(5));
        assert_eq!(again, Err(Error::UnknownMemberId));
        assert_eq!(delete_offset(wire, id), Ok(()));
        assert_eq!(committed(wire, id, version.max(1)), Ok(-1));
        assert_eq!(delete(wire, id, version.min(2)), Ok(()));

        let missing = (version < 6).then_some(()).ok_or(Error::GroupIdNotFound);
        assert_eq!(state(wire, id, version.min(6)), ("Dead".into(), missing));
        let missing = match version {
            9 => Error::GroupIdNotFound,
            _ => Error::IllegalGeneration,
        };
        assert_eq!(member.commit(wire, version.max(2), 8), Err(missing));
    }
}

#[test]
fn members_and_offsets_survive_a_crash_and_a_change_in_the_number_of_shards() {
    let (mut broker, mut wire) = broker_with_topic(&[]);
    let member = Member::join(&mut wire, "readers", 9);
    member.commit(&mut wire, 9, 7).unwrap();
    broker.flags = vec!["--shards".into(), "3".into()];
    broker.restart();
    let wire = &mut broker.connect();
    eventually("the group is loaded", || {
        committed(wire, "readers", 9) == Ok(7)
    });
    assert_eq!(member.commit(wire, 9, 8), Ok(()));
    let stale = Member {
        generation: member.generation - 1,
        ..member
    };
    assert_eq!(stale.heartbeat(wire, 4), Err(Error::IllegalGeneration));
}

#[test]
fn a_session_ends_after_a_restart_without_any_request() {
    let (mut broker, mut wire) = broker_with_topic(&[]);
    let joined = wire.call(3, &join_request("readers").with_session_timeout_ms(6_000));
    Member::sync(&mut wire, "readers", joined, 3);
    broker.restart();
    eventually("the group is empty", || {
        broker.metric("whittle_groups", "Empty") == 1.0
    });
}

#[test]
fn each_partition_of_a_commit_gets_its_own_verdict() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    let rows = [(2, 1, ""), (1, 1, &*"x".repeat(4097)), (0, 5, "")];
    let response = wire.call(9, &Member::outsider("readers").commit_request(&rows));
    let partitions = response.topics[0].partitions.iter();
    let expected = [
        Err(Error::UnknownTopicOrPartition),
        Err(Error::OffsetMetadataTooLarge),
        Ok(()),
    ];
    assert_eq!(
        Vec::from_iter(partitions.map(|p| outcome(p.error_code))),
        expected
    );
    assert_eq!(committed(&mut wire, "readers", 9), Ok(5));
}

#[test]
fn names_that_an_older_version_could_not_carry_are_refused() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    let long = "x".repeat(32_768);
    for (request, expected) in [
        (join_request(""), Error::InvalidGroupId),
        (join_request(&long), Error::InvalidGroupId),
        (
            join_request("g").with_protocol_type(text(&long)),
            Error::InvalidRequest,
        ),
    ] {
        assert_eq!(outcome(wire.call(9, &request).error_code), Err(expected));
    }
    assert!(
        wire.call(0, &ListGroupsRequest::default())
            .groups
            .is_empty()
    );
}

#[test]
fn a_topic_that_is_created_again_starts_without_offsets() {
    let (broker, mut wire) = broker_with_topic(&[]);
    Member::outsider("readers").commit(&mut wire, 9, 7).unwrap();
    let request = DeleteTopicsRequest::default().with_topic_names(vec![name(TOPIC)]);
    assert_eq!(wire.call(5, &request).responses[0].error_code, 0);
    broker.topic(TOPIC, 1, &[]);
    assert_eq!(committed(&mut wire, "readers", 9), Ok(-1));
    let all = OffsetFetchRequest::default().with_group_id(group("readers"));
    assert!(wire.call(7, &all.with_topics(None)).topics.is_empty());
}

#[test]
fn lag_counts_survivors_and_not_offsets() {
    let broker = Broker::start();
    let topic = broker.topic(TOPIC, 1, &[]);
    topic.send(&numbered(10)).unwrap();
    let reader = Member::outsider("quoted \"name\"\n");
    reader.commit(&mut broker.connect(), 9, 3).unwrap();
    let labels = r#"group="quoted \"name\"\n",topic="orders",partition="0""#;
    assert_eq!(broker.metric("whittle_consumer_lag_records", labels), 7.0);
    let command = Record::new("k", "v").header("whittle.delete", "1,5-8,self");
    topic.send(&[command]).unwrap();
    assert_eq!(broker.metric("whittle_consumer_lag_records", labels), 3.0);
}

#[test]
fn groups_beyond_the_memory_are_refused_until_some_are_deleted() {
    let (broker, mut wire) = broker_with_topic(&["--shards", "1", "--memory", "64MiB"]);
    let wire = &mut wire;
    let mut commit = |n: usize| Member::outsider(&n.to_string()).commit(wire, 9, 1);
    let refused = (0..5_000).find(|n| commit(*n).is_err()).unwrap();
    assert_eq!(commit(refused), Err(Error::InvalidCommitOffsetSize));
    assert_eq!(commit(0), Ok(()));
    let refusal = wire.call(9, &join_request("one more")).error_code;
    assert_eq!(outcome(refusal), Err(Error::GroupMaxSizeReached));
    assert!(broker.log().contains("for groups are used up"));
    for id in ["0", "1"] {
        delete(wire, id, 2).unwrap();
    }
    assert_eq!(Member::outsider("one more").commit(wire, 9, 1), Ok(()));
}

/// Leaves each group with a member and an offset.
pub fn fill(broker: &Broker, groups: std::ops::Range<usize>) {
    let mut waiting: Vec<_> = groups.map(|n| (n.to_string(), broker.connect())).collect();
    for (id, wire) in &mut waiting {
        wire.send(3, &join_request(id));
    }
    for (id, wire) in &mut waiting {
        let joined = wire.receive::<JoinGroupRequest>(3);
        Member::sync(wire, id, joined, 3)
            .commit(wire, 9, 1)
            .unwrap();
    }
}

#[test]
fn an_offsets_metadata_is_limited_in_javas_characters() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    for (character, most) in [("é", 4096), ("€", 4096), ("🦀", 2048)] {
        let [fits, too_long] = [most, most + 1].map(|count| character.repeat(count));
        let request = Member::outsider("g").commit_request(&[(0, 1, &fits), (1, 1, &too_long)]);
        let partitions = wire.call(9, &request).topics.remove(0).partitions;
        let codes = [0, 1].map(|at| outcome(partitions[at].error_code));
        assert_eq!(codes, [Ok(()), Err(Error::OffsetMetadataTooLarge)]);
    }
}

fn offsets_of(id: &str, indexes: Vec<i32>) -> OffsetFetchRequestGroup {
    let topic = OffsetFetchRequestTopics::default().with_name(name(TOPIC));
    OffsetFetchRequestGroup::default()
        .with_group_id(group(id))
        .with_topics(Some(vec![topic.with_partition_indexes(indexes)]))
}

#[test]
fn a_group_or_a_partition_that_is_named_twice_is_answered_twice() {
    let (_broker, mut wire) = broker_with_topic(&[]);
    Member::outsider("g").commit(&mut wire, 9, 7).unwrap();
    let asked = vec![offsets_of("g", vec![1]), offsets_of("g", vec![0, 0])];
    let groups = wire
        .call(8, &OffsetFetchRequest::default().with_groups(asked))
        .groups;
    let partitions = groups.iter().flat_map(|group| &group.topics[0].partitions);
    assert_eq!(
        Vec::from_iter(partitions.map(|it| it.committed_offset)),
        [-1, 7, 7]
    );
    let request = DescribeGroupsRequest::default().with_groups(vec![group("g"); 2]);
    assert_eq!(wire.call(5, &request).groups.len(), 2);
}

#[test]
fn an_answer_may_fill_the_largest_buffer_and_no_more() {
    let (broker, mut wire) = broker_with_topic(&["--memory", "128MiB"]);
    let commit = Member::outsider("g").commit_request(&[(0, 1, &"x".repeat(4000))]);
    wire.call(9, &commit);
    let asking =
        |times| OffsetFetchRequest::default().with_groups(vec![offsets_of("g", vec![0; times])]);
    std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                let groups = broker.connect().call(8, &asking(4000)).groups;
                assert_eq!(groups[0].topics[0].partitions.len(), 4000);
            });
        }
    });
    wire.send(8, &asking(100_000));
    assert!(wire.is_closed());
    eventually("the log says why", || {
        broker.log().contains("ask for less at once")
    });
    assert_eq!(broker.connect().call(8, &asking(1)).groups[0].error_code, 0);
    assert!(broker.peak_memory() < 128 << 20);
}

#[test]
fn a_long_group_id_cannot_make_a_small_commit_into_a_vast_batch() {
    let broker = Broker::start_with(&["--memory", "128MiB", "--shards", "1"]);
    broker.topic(TOPIC, 100, &[]);
    let (member, mut wire) = (Member::outsider(&"x".repeat(32_000)), broker.connect());
    let used = || broker.metric("whittle_coordinator_memory_bytes", "groups");
    wire.call(9, &member.commit_request(&[(0, 1, ""), (1, 1, "")]));
    eventually("each record's copy of the id is charged", || {
        used() > 96_000.0
    });
    let rows = Vec::from_iter((0..100).map(|index| (index, 1, "")));
    let response = broker.connect().call(9, &member.commit_request(&rows));
    let code = response.topics[0].partitions[0].error_code;
    assert_eq!(outcome(code), Err(Error::InvalidCommitOffsetSize));
}
