//! Walks the table of APIs that the broker advertises, and proves of each version what it needs.
//!
//! An API without a case here fails the test.

use std::io::Write as _;
use std::ops::RangeInclusive;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::Operation::{self, *};
use super::{CLUSTER, GROUP, Resource, Secured, TOPIC, TRANSACTION, acl};
use crate::harness::{RawBatch, Wire, eventually, fetch_request, name, produce_request, text};
use crate::quotas::{WIRE, quota_request, set_quota};
use crate::{consumer_groups, share_groups};

/// What a request creates, and what one deletes.
const NEW_TOPIC: Resource = (TOPIC.0, "new");
const OLD_TOPIC: Resource = (TOPIC.0, "old");
const CONSUMERS: Resource = (GROUP.0, "consumers");
const WORKERS: Resource = (GROUP.0, "workers");
const IDLE_WORKERS: Resource = (GROUP.0, "idle-workers");

/// As in Kafka, they tell of nothing but the brokers.
const OPEN: [ApiKey; 4] = [
    ApiKey::ApiVersions,
    ApiKey::SaslHandshake,
    ApiKey::SaslAuthenticate,
    ApiKey::DescribeCluster,
];

/// A message with these fields, and the defaults for the rest.
macro_rules! make {
    ($kind:ty $(, $field:ident: $value:expr)* $(,)?) => {{
        let mut made = <$kind>::default();
        $(made.$field = $value;)*
        made
    }};
}

struct Case {
    needs: Vec<(Operation, Resource)>,
    /// Gives the response as it prints.
    send: Box<dyn Fn(&mut Wire) -> String>,
    /// A listing refuses nothing, but leaves this name out.
    lists: Option<&'static str>,
}

impl Case {
    fn is_refused(&self, wire: &mut Wire) -> bool {
        let response = (self.send)(wire);
        let mut codes = response
            .split("error_code: ")
            .skip(1)
            .filter_map(|it| it.split([',', ' ']).next());
        match self.lists {
            Some(name) => !response.contains(name),
            None => codes.any(|code| ["29", "30", "31", "53"].contains(&code)),
        }
    }

    fn listing(self, resource: Resource) -> Self {
        let lists = Some(resource.1);
        Self { lists, ..self }
    }
}

fn case<R>(version: i16, needs: &[(Operation, Resource)], request: R) -> Case
where
    R: Request<Response: std::fmt::Debug> + 'static,
{
    Case {
        needs: needs.to_vec(),
        send: Box::new(move |wire| format!("{:?}", wire.call(version, &request))),
        lists: None,
    }
}

#[rustfmt::skip]
fn cases(api: ApiKey, v: i16, topic_id: Uuid) -> Vec<Case> {
    let (topic, group, transaction) = (|| name(TOPIC.1), || GroupId(text(GROUP.1)), || TransactionalId(text(TRANSACTION.1)));
    let (read_group, write_transaction) = ((Read, GROUP), (Write, TRANSACTION));
    match api {
        // These versions are refused whoever sends them.
        ApiKey::Produce if v < 3 => vec![],
        ApiKey::Produce => {
            let batch = RawBatch::of(&["v"]);
            let produce = |batch| {
                let mut request = produce_request(TOPIC.1, 0, batch);
                request.topic_data[0].topic_id = topic_id;
                request
            };
            let plain = produce(batch.seal());
            let transactional = RawBatch { attributes: 0x10, producer: (7, 0, 0), ..batch };
            let transactional = produce(transactional.seal()).with_transactional_id(Some(transaction()));
            vec![
                case(v, &[(Write, TOPIC)], plain),
                case(v, &[(Write, TOPIC), (Delete, TOPIC)], produce(super::audit::marked("whittle.delete", "0"))),
                case(v, &[(Write, TOPIC), write_transaction], transactional),
            ]
        }
        ApiKey::Fetch => {
            let mut request = fetch_request(TOPIC.1, &[(0, 0)]);
            request.topics[0].topic_id = topic_id;
            vec![case(v, &[(Read, TOPIC)], request)]
        }
        ApiKey::ListOffsets => {
            use list_offsets_request::*;
            let topics = vec![make!(ListOffsetsTopic, name: topic(), partitions: vec![Default::default()])];
            vec![case(v, &[(Describe, TOPIC)], make!(ListOffsetsRequest, topics: topics))]
        }
        ApiKey::Metadata => {
            let of = |asked| make!(MetadataRequest, topics: Some(vec![asked]));
            let named = |topic| make!(metadata_request::MetadataRequestTopic, name: Some(name(topic)));
            let mut cases = vec![
                case(v, &[(Describe, TOPIC)], of(named(TOPIC.1))),
                case(v, &[(Describe, TOPIC)], make!(MetadataRequest, topics: (v == 0).then(Vec::new))).listing(TOPIC),
                case(v, &[(Describe, NEW_TOPIC), (Create, NEW_TOPIC)], of(named(NEW_TOPIC.1))),
            ];
            let by_id = of(named("").with_name(None).with_topic_id(topic_id));
            cases.extend((v >= 12).then(|| case(v, &[(Describe, TOPIC)], by_id).listing(TOPIC)));
            cases
        }
        ApiKey::OffsetCommit => vec![case(v, &[read_group, (Read, TOPIC)], commit())],
        ApiKey::OffsetFetch => {
            use offset_fetch_request::*;
            let request = match v {
                ..8 => make!(OffsetFetchRequest, group_id: group(), topics: Some(vec![make!(OffsetFetchRequestTopic, name: topic(), partition_indexes: vec![0])])),
                _ => {
                    let topics = vec![make!(OffsetFetchRequestTopics, name: topic(), partition_indexes: vec![0])];
                    make!(OffsetFetchRequest, groups: vec![make!(OffsetFetchRequestGroup, group_id: group(), topics: Some(topics))])
                }
            };
            let mut all = request.clone();
            all.topics = all.topics.filter(|_| v >= 8);
            all.groups.iter_mut().for_each(|group| group.topics = None);
            let needs = [(Describe, GROUP), (Describe, TOPIC)];
            [case(v, &needs, request)].into_iter().chain((v >= 2).then(|| case(v, &needs, all).listing(TOPIC))).collect()
        }
        ApiKey::FindCoordinator => {
            let kinds = [(0, GROUP), (1, TRANSACTION)].into_iter().filter(|(kind, _)| v > 0 || *kind == 0);
            kinds.map(|(kind, it)| case(v, &[(Describe, it)], match v {
                ..4 => make!(FindCoordinatorRequest, key_type: kind, key: text(it.1)),
                _ => make!(FindCoordinatorRequest, key_type: kind, coordinator_keys: vec![text(it.1)]),
            })).collect()
        }
        ApiKey::JoinGroup => vec![case(v, &[read_group], make!(JoinGroupRequest, group_id: group()))],
        ApiKey::Heartbeat => vec![case(v, &[read_group], make!(HeartbeatRequest, group_id: group()))],
        ApiKey::LeaveGroup => vec![case(v, &[read_group], make!(LeaveGroupRequest, group_id: group()))],
        ApiKey::SyncGroup => vec![case(v, &[read_group], make!(SyncGroupRequest, group_id: group()))],
        ApiKey::ConsumerGroupHeartbeat => vec![case(v, &[(Read, CONSUMERS), (Describe, TOPIC)], consumer_groups::join_request(CONSUMERS.1, "m", TOPIC.1))],
        ApiKey::ConsumerGroupDescribe => vec![case(v, &[(Describe, CONSUMERS), (Describe, TOPIC)], make!(ConsumerGroupDescribeRequest, group_ids: vec![GroupId(text(CONSUMERS.1))]))],
        ApiKey::ShareGroupHeartbeat => vec![case(v, &[(Read, WORKERS), (Describe, TOPIC)], share_groups::heartbeat_request(WORKERS.1, "m", TOPIC.1))],
        ApiKey::ShareGroupDescribe => vec![case(v, &[(Describe, WORKERS), (Describe, TOPIC)], make!(ShareGroupDescribeRequest, group_ids: vec![GroupId(text(WORKERS.1))]))],
        ApiKey::ShareFetch => vec![case(v, &[(Read, WORKERS), (Read, TOPIC)], share_groups::fetch_request(WORKERS.1, "m", topic_id))],
        ApiKey::ShareAcknowledge => {
            use share_acknowledge_request::*;
            let open = share_groups::fetch_request(WORKERS.1, "m", topic_id).with_topics(Vec::new());
            let topics = vec![make!(AcknowledgeTopic, topic_id: topic_id, partitions: vec![Default::default()])];
            let request = make!(ShareAcknowledgeRequest, group_id: open.group_id.clone(), member_id: open.member_id.clone(), share_session_epoch: 1, topics: topics);
            let send = Box::new(move |wire: &mut Wire| { wire.call(1, &open); format!("{:?}", wire.call(v, &request)) });
            vec![Case { needs: vec![(Read, WORKERS), (Read, TOPIC)], send, lists: None }]
        }
        ApiKey::DescribeShareGroupOffsets => {
            let mut request = share_groups::describe_request(WORKERS.1);
            request.groups[0].topics = Some(vec![make!(describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestTopic, topic_name: topic(), partitions: vec![0])]);
            vec![case(v, &[(Describe, WORKERS), (Describe, TOPIC)], request)]
        }
        ApiKey::AlterShareGroupOffsets => vec![case(v, &[(Read, IDLE_WORKERS), (Read, TOPIC)], share_groups::alter_request(IDLE_WORKERS.1, TOPIC.1, 0))],
        ApiKey::DeleteShareGroupOffsets => vec![case(v, &[(Delete, IDLE_WORKERS), (Read, TOPIC)], share_groups::delete_request(IDLE_WORKERS.1, TOPIC.1))],
        ApiKey::DescribeGroups => vec![case(v, &[(Describe, GROUP)], make!(DescribeGroupsRequest, groups: vec![group()]))],
        ApiKey::ListGroups => vec![case(v, &[(Describe, GROUP)], ListGroupsRequest::default()).listing(GROUP)],
        ApiKey::DeleteGroups => vec![case(v, &[(Delete, GROUP)], make!(DeleteGroupsRequest, groups_names: vec![group()]))],
        ApiKey::OffsetDelete => {
            let topics = vec![make!(offset_delete_request::OffsetDeleteRequestTopic, name: topic(), partitions: vec![Default::default()])];
            vec![case(v, &[(Delete, GROUP), (Read, TOPIC)], make!(OffsetDeleteRequest, group_id: group(), topics: topics))]
        }
        ApiKey::CreateTopics => {
            let topic = make!(create_topics_request::CreatableTopic, name: name(NEW_TOPIC.1), num_partitions: 1, replication_factor: 1);
            vec![case(v, &[(Create, NEW_TOPIC)], make!(CreateTopicsRequest, topics: vec![topic]))]
        }
        ApiKey::DeleteTopics => vec![case(v, &[(Delete, OLD_TOPIC)], match v {
            ..6 => make!(DeleteTopicsRequest, topic_names: vec![name(OLD_TOPIC.1)]),
            _ => make!(DeleteTopicsRequest, topics: vec![make!(delete_topics_request::DeleteTopicState, name: Some(name(OLD_TOPIC.1)))]),
        })],
        ApiKey::DeleteRecords => vec![case(v, &[(Delete, TOPIC)], super::audit::delete_records(-1))],
        ApiKey::InitProducerId => vec![
            case(v, &[(Write, TOPIC)], make!(InitProducerIdRequest, transactional_id: None)),
            case(v, &[write_transaction], init_transactions()),
        ],
        ApiKey::OffsetForLeaderEpoch => {
            let topics = vec![make!(offset_for_leader_epoch_request::OffsetForLeaderTopic, topic: topic(), partitions: vec![Default::default()])];
            vec![case(v, &[(Describe, TOPIC)], make!(OffsetForLeaderEpochRequest, topics: topics))]
        }
        ApiKey::AddPartitionsToTxn => {
            let topics = vec![make!(add_partitions_to_txn_request::AddPartitionsToTxnTopic, name: topic(), partitions: vec![0])];
            let request = make!(AddPartitionsToTxnRequest, v3_and_below_transactional_id: transaction(), v3_and_below_topics: topics);
            vec![case(v, &[write_transaction, (Write, TOPIC)], request)]
        }
        ApiKey::AddOffsetsToTxn => vec![case(v, &[write_transaction, read_group], make!(AddOffsetsToTxnRequest, transactional_id: transaction(), group_id: group()))],
        ApiKey::EndTxn => vec![case(v, &[write_transaction], make!(EndTxnRequest, transactional_id: transaction()))],
        ApiKey::TxnOffsetCommit => {
            let topics = vec![make!(txn_offset_commit_request::TxnOffsetCommitRequestTopic, name: topic(), partitions: vec![Default::default()])];
            let request = make!(TxnOffsetCommitRequest, transactional_id: transaction(), group_id: group(), topics: topics);
            vec![case(v, &[write_transaction, read_group, (Read, TOPIC)], request)]
        }
        ApiKey::DescribeProducers => {
            let topics = vec![make!(describe_producers_request::TopicRequest, name: topic(), partition_indexes: vec![0])];
            vec![case(v, &[(Read, TOPIC)], make!(DescribeProducersRequest, topics: topics))]
        }
        ApiKey::DescribeTransactions => vec![case(v, &[(Describe, TRANSACTION)], make!(DescribeTransactionsRequest, transactional_ids: vec![transaction()]))],
        ApiKey::ListTransactions => vec![case(v, &[(Describe, TRANSACTION)], ListTransactionsRequest::default()).listing(TRANSACTION)],
        ApiKey::DescribeConfigs => CONFIGURED.map(|(kind, id, it)| case(v, &[(DescribeConfigs, it)], describe_configs(kind, id))).into(),
        ApiKey::AlterConfigs => CONFIGURED.map(|(kind, id, it)| {
            use alter_configs_request::*;
            let configs = vec![make!(AlterableConfig, name: text("whittle.keep"), value: Some(text("9")))];
            let resource = make!(AlterConfigsResource, resource_type: kind, resource_name: text(id), configs: configs);
            case(v, &[(AlterConfigs, it)], make!(AlterConfigsRequest, resources: vec![resource]))
        }).into(),
        ApiKey::IncrementalAlterConfigs => CONFIGURED.map(|(kind, id, it)| case(v, &[(AlterConfigs, it)], super::audit::set_keep(kind, id, "8"))).into(),
        ApiKey::CreatePartitions => {
            let topics = vec![make!(create_partitions_request::CreatePartitionsTopic, name: topic(), count: 2, assignments: None)];
            vec![case(v, &[(Alter, TOPIC)], make!(CreatePartitionsRequest, topics: topics))]
        }
        ApiKey::DescribeLogDirs => vec![case(v, &[(Describe, CLUSTER)], make!(DescribeLogDirsRequest, topics: None)).listing(TOPIC)],
        ApiKey::AlterReplicaLogDirs => vec![case(v, &[(Alter, CLUSTER)], crate::admin::move_to_dir(TOPIC.1, 0, "/"))],
        ApiKey::UpdateFeatures => vec![case(v, &[(Alter, CLUSTER)], UpdateFeaturesRequest::default())],
        ApiKey::AddRaftVoter => vec![case(v, &[(Alter, CLUSTER)], AddRaftVoterRequest::default())],
        ApiKey::RemoveRaftVoter => vec![case(v, &[(Alter, CLUSTER)], RemoveRaftVoterRequest::default())],
        ApiKey::ListConfigResources => vec![case(v, &[(DescribeConfigs, CLUSTER)], ListConfigResourcesRequest::default())],
        ApiKey::DescribeClientQuotas => vec![case(v, &[(DescribeConfigs, CLUSTER)], DescribeClientQuotasRequest::default())],
        ApiKey::AlterClientQuotas => vec![case(v, &[(AlterConfigs, CLUSTER)], quota_request(WIRE, "producer_byte_rate", None))],
        ApiKey::DescribeTopicPartitions => {
            let topics = vec![make!(describe_topic_partitions_request::TopicRequest, name: topic())];
            vec![
                case(v, &[(Describe, TOPIC)], make!(DescribeTopicPartitionsRequest, topics: topics)),
                case(v, &[(Describe, TOPIC)], DescribeTopicPartitionsRequest::default()).listing(TOPIC),
            ]
        }
        // They are refused whoever sends them.
        ApiKey::CreateDelegationToken | ApiKey::RenewDelegationToken | ApiKey::ExpireDelegationToken | ApiKey::DescribeDelegationToken => vec![],
        ApiKey::DescribeAcls => vec![case(v, &[(Describe, CLUSTER)], DescribeAclsRequest::default())],
        ApiKey::CreateAcls => vec![case(v, &[(Alter, CLUSTER)], make!(CreateAclsRequest, creations: vec![acl((All, CLUSTER)).with_permission_type(3)]))],
        ApiKey::DeleteAcls => vec![case(v, &[(Alter, CLUSTER)], make!(DeleteAclsRequest, filters: vec![Default::default()]))],
        ApiKey::DescribeUserScramCredentials => vec![case(v, &[(Describe, CLUSTER)], DescribeUserScramCredentialsRequest::default())],
        ApiKey::AlterUserScramCredentials => {
            let deletion = make!(alter_user_scram_credentials_request::ScramCredentialDeletion, name: text("eve"), mechanism: 1);
            vec![case(v, &[(Alter, CLUSTER)], make!(AlterUserScramCredentialsRequest, deletions: vec![deletion]))]
        }
        ApiKey::ElectLeaders => {
            let topics = vec![make!(elect_leaders_request::TopicPartitions, topic: topic(), partitions: vec![0])];
            vec![case(v, &[(Alter, CLUSTER)], make!(ElectLeadersRequest, topic_partitions: Some(topics)))]
        }
        ApiKey::AlterPartitionReassignments => vec![case(v, &[(Alter, CLUSTER)], AlterPartitionReassignmentsRequest::default())],
        ApiKey::ListPartitionReassignments => vec![case(v, &[(Describe, CLUSTER)], ListPartitionReassignmentsRequest::default())],
        ApiKey::UnregisterBroker => vec![case(v, &[(Alter, CLUSTER)], UnregisterBrokerRequest::default())],
        ApiKey::DescribeQuorum => vec![case(v, &[(Describe, CLUSTER)], crate::admin::quorum_request())],
        // Alter will do, and so will ClusterAction.
        ApiKey::WriteTxnMarkers => vec![case(v, &[(All, CLUSTER)], crate::transactions::abort_request(TOPIC.1, (ProducerId(7), 0)))],
        _ if OPEN.contains(&api) => vec![],
        _ => panic!("{api:?} is served, so say here what it needs"),
    }
}

/// The config APIs' codes and names for a topic, a broker and a group, and whose ACLs guard them.
const CONFIGURED: [(i8, &str, Resource); 3] =
    [(2, TOPIC.1, TOPIC), (4, "1", CLUSTER), (32, GROUP.1, GROUP)];

fn describe_configs(kind: i8, name: &str) -> DescribeConfigsRequest {
    let resource = describe_configs_request::DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(None);
    make!(DescribeConfigsRequest, resources: vec![resource])
}

fn commit() -> OffsetCommitRequest {
    let topic = offset_commit_request::OffsetCommitRequestTopic::default()
        .with_name(name(TOPIC.1))
        .with_partitions(vec![Default::default()]);
    make!(OffsetCommitRequest, group_id: GroupId(text(GROUP.1)), topics: vec![topic])
}

fn init_transactions() -> InitProducerIdRequest {
    let id = Some(TransactionalId(text(TRANSACTION.1)));
    make!(InitProducerIdRequest, transactional_id: id, transaction_timeout_ms: 60_000)
}

fn advertised(wire: &mut Wire) -> Vec<(ApiKey, RangeInclusive<i16>)> {
    let rows = wire.call(0, &ApiVersionsRequest::default()).api_keys;
    let key = |code| ApiKey::try_from(code).unwrap();
    let rows = rows.iter();
    rows.map(|row| (key(row.api_key), row.min_version..=row.max_version))
        .collect()
}

/// All that a refused request could have changed.
fn state(admin: &mut Wire) -> String {
    let offsets = make!(OffsetFetchRequest, group_id: GroupId(text(GROUP.1)), topics: None);
    let ids = vec![TransactionalId(text(TRANSACTION.1))];
    format!(
        "{:#?}",
        (
            admin.call(12, &make!(MetadataRequest, topics: None)),
            admin.fetch(TOPIC.1, 0),
            admin.call(4, &describe_configs(2, TOPIC.1)),
            admin.call(0, &DescribeUserScramCredentialsRequest::default()),
            admin.call(7, &offsets),
            admin.call(
                0,
                &make!(DescribeTransactionsRequest, transactional_ids: ids)
            ),
        )
    )
}

#[test]
fn every_api_needs_each_of_its_acls_and_no_other() {
    let mut secured = Secured::start(&[]);
    let admin = &mut secured.admin;
    admin.create_topic(OLD_TOPIC.1, 1, &[]);
    admin.produce(TOPIC.1, RawBatch::of(&["first"]).seal());
    eventually("the group and the transactional id exist", || {
        admin.call(8, &commit()).topics[0].partitions[0].error_code == 0
            && admin.call(4, &init_transactions()).error_code == 0
    });
    let sessions = [
        "group.consumer.max.session.timeout.ms",
        "group.consumer.session.timeout.ms",
        "group.share.max.session.timeout.ms",
        "group.share.session.timeout.ms",
    ];
    share_groups::configure(
        admin,
        share_groups::ALL_BROKERS,
        &sessions.map(|it| (it, "3600000")),
    );
    eventually("groups of the other kinds have members", || {
        let consumer = consumer_groups::join_request(CONSUMERS.1, "m", TOPIC.1);
        let worker = share_groups::heartbeat_request(WORKERS.1, "m", TOPIC.1);
        let idle = share_groups::alter_request(IDLE_WORKERS.1, TOPIC.1, 0);
        [
            admin.call(1, &consumer).error_code,
            admin.call(1, &worker).error_code,
            admin.call(0, &idle).error_code,
        ] == [0; 3]
    });
    let (topic_id, before) = (admin.describe(TOPIC.1).topic_id, state(admin));
    let mut all = Vec::new();
    for (api, versions) in advertised(admin) {
        for version in versions {
            let own = cases(api, version, topic_id).into_iter();
            all.extend(own.map(|case| (format!("{api:?} v{version}"), case)));
        }
    }
    let (eve, mut faults) = (&mut secured.eve(), Vec::new());

    for (label, case) in &all {
        if !case.is_refused(eve) {
            faults.push(format!("{label} is served without any ACL"));
        }
    }
    for (label, case) in &all {
        let everything: Vec<_> = case.needs.iter().map(|(_, on)| (All, *on)).collect();
        for need in &case.needs {
            secured.set_acls(&everything, &[*need]);
            if !case.is_refused(eve) {
                faults.push(format!("{label} is served without {need:?}"));
            }
        }
    }
    assert_eq!(faults, [""; 0]);
    assert_eq!(state(&mut secured.admin), before);

    for (label, case) in &all {
        secured.set_acls(&case.needs, &[]);
        if case.is_refused(eve) {
            faults.push(format!("{label} is refused with {:?}", case.needs));
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn every_answer_that_has_a_field_for_it_tells_a_throttled_client_to_wait() {
    let mut secured = Secured::start(&[]);
    let (apis, topic_id) = (advertised(&mut secured.admin), Uuid::nil());
    set_quota(&secured.broker, WIRE, "request_percentage", Some(1e-12)).unwrap();
    for (api, versions) in apis {
        for version in versions.clone() {
            // Only a connection's next request is held back.
            if let Some(case) = cases(api, version, topic_id).first() {
                let response = (case.send)(&mut secured.broker.connect());
                let wait = response
                    .split("throttle_time_ms: ")
                    .nth(1)
                    .unwrap_or("1000,");
                let is_old = version < 3 && version < *versions.end();
                assert!(
                    wait.starts_with("1000,") || is_old,
                    "{api:?} v{version}: {response}"
                );
                assert!(
                    !response.contains("error_code: 1000"),
                    "{api:?} v{version}: {response}"
                );
            }
        }
    }
}

#[test]
fn a_quota_follows_the_user() {
    let secured = Secured::start(&[]);
    let eve = [("user", Some("eve"))];
    set_quota(&secured.broker, &eve, "request_percentage", Some(1e-12)).unwrap();
    let wires = [secured.eve(), secured.broker.connect()];
    let waits = wires.map(|mut it| it.call(12, &MetadataRequest::default()).throttle_time_ms);
    assert_eq!(waits, [1000, 0]);
}

#[test]
fn an_acl_on_the_cluster_allows_deleting_any_topic() {
    let mut secured = Secured::start(&[]);
    let id = secured.admin.create_topic(OLD_TOPIC.1, 1, &[]).topic_id;
    let by_id = make!(delete_topics_request::DeleteTopicState, name: None, topic_id: id);
    let by_id = make!(DeleteTopicsRequest, topics: vec![by_id]);
    let eve = &mut secured.eve();
    for (acls, shown) in [
        (&[][..], None),
        (&[(Describe, OLD_TOPIC)], Some(name(OLD_TOPIC.1))),
    ] {
        secured.set_acls(acls, &[]);
        let refusal = eve.call(6, &by_id).responses.remove(0);
        assert_eq!((refusal.error_code, refusal.name), (29, shown));
    }
    secured.set_acls(&[(Delete, CLUSTER)], &[]);
    assert_eq!(eve.call(6, &by_id).responses[0].error_code, 0);
    let by_name = make!(DeleteTopicsRequest, topic_names: vec![name(TOPIC.1), name("absent")]);
    let responses = eve.call(5, &by_name).responses;
    assert_eq!([0, 1].map(|at| responses[at].error_code), [0, 3]);
}

#[test]
fn cluster_action_allows_asking_for_the_end_of_an_epoch() {
    let mut secured = Secured::start(&[]);
    let grant = acl((All, CLUSTER))
        .with_operation(9)
        .with_permission_type(3);
    secured
        .admin
        .call(3, &make!(CreateAclsRequest, creations: vec![grant]));
    let case = cases(ApiKey::OffsetForLeaderEpoch, 4, Uuid::nil()).remove(0);
    assert!(!case.is_refused(&mut secured.eve()));
}

#[test]
fn of_very_many_acls_the_denials_come_first_and_go_last() {
    let mut secured = Secured::start(&[]);
    let allowed = Vec::from_iter((0..2100).map(|n| (Read, (TOPIC.0, &*n.to_string().leak()))));
    secured.set_acls(&allowed, &[(Read, TOPIC)]);
    secured.set_acls(&[], &[]);
    let lines = || {
        let log = secured.broker.log();
        let lines = log.lines().filter(|line| line.contains("_acl\""));
        Vec::from_iter(lines.map(|line| line.contains("Deny")))
    };
    eventually("each change is in the audit trail", || {
        lines().len() == 4202
    });
    let denials = (0..).zip(lines()).filter(|(_, is_denial)| *is_denial);
    assert_eq!(Vec::from_iter(denials.map(|(at, _)| at)), [0, 4201]);
}

#[test]
fn a_users_name_is_limited_in_characters() {
    let mut secured = Secured::start(&[]);
    let upsertions = [255, 256].map(|length| {
        make!(alter_user_scram_credentials_request::ScramCredentialUpsertion,
            name: text(&"é".repeat(length)), mechanism: 1, iterations: 4096,
            salt: "salt".into(), salted_password: vec![0; 32].into())
    });
    let request = make!(AlterUserScramCredentialsRequest, upsertions: upsertions.into());
    let results = secured.admin.call(0, &request).results;
    assert_eq!([0, 1].map(|at| results[at].error_code), [0, 93]);
}

#[test]
fn no_api_is_served_before_a_login() {
    let mut secured = Secured::start(&[]);
    let before_login = |api: &ApiKey| OPEN[..3].contains(api);
    let mut refused = 0.0;
    for (api, versions) in advertised(&mut secured.admin) {
        if !before_login(&api) {
            let mut frame = [0, 0, 0, 64].to_vec();
            frame.extend([api as i16, *versions.end()].map(i16::to_be_bytes).concat());
            // The body never comes, so only a refusal that does not wait for it is counted.
            let mut stranger = secured.stranger();
            stranger.stream.write_all(&frame).unwrap();
            assert!(stranger.is_closed(), "{api:?}");
            refused += 1.0;
        }
    }
    let closed = "whittle_connections_closed_total";
    eventually("each was closed as refused", || {
        secured.broker.metric(closed, "\"refused\"") == refused
    });
}
