//! One round trip for each version of each API that the broker advertises.

use std::io::Write;

use bytes::Buf;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_configs_request::AlterConfigsResource;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;
use uuid::Uuid;

use crate::harness::{
    Broker, RawBatch, Wire, fetch_request, name, produce_request, text, values_in,
};
use crate::protocol::{delete_records_request, epoch_request, list_offsets_request};
use crate::topics::{alter_request, describe_request};

/// A topic to name in a request. If it exists, it has one partition with one record.
struct Subject {
    name: String,
    id: Uuid,
    exists: bool,
}

#[test]
fn every_advertised_version_is_served() {
    let broker = Broker::start_with(&["--auto-create-topics=false"]);
    let mut admin = broker.connect();
    for api in admin.call(0, &ApiVersionsRequest::default()).api_keys {
        let key = ApiKey::try_from(api.api_key).unwrap();
        for version in api.min_version..=api.max_version {
            eprintln!("{key:?} v{version}");
            let mut wire = broker.connect();
            if brokerwide(&mut wire, key, version) || decodes(&mut wire, key, version) {
                continue;
            }
            // A refusal has other fields than a success, and a version may lack either's.
            let (name, id) = (format!("{key:?}-{version}"), Uuid::from_u128(7));
            let mut topic = Subject {
                name,
                id,
                exists: false,
            };
            let refusal = ResponseError::try_from_code(on_topic(&mut wire, key, version, &topic));
            let unknown = [
                ResponseError::UnknownTopicOrPartition,
                ResponseError::UnknownTopicId,
            ];
            assert!(
                refusal.is_some_and(|error| unknown.contains(&error)),
                "{refusal:?}"
            );
            topic.id = admin.create_topic(&topic.name, 1, &[]).topic_id;
            topic.exists = true;
            admin.produce(&topic.name, RawBatch::of(&["v"]).seal());
            assert_eq!(on_topic(&mut wire, key, version, &topic), 0);
        }
    }
}

/// Gives the topic's error code, and checks the answer if the topic exists.
fn on_topic(wire: &mut Wire, key: ApiKey, version: i16, subject: &Subject) -> i16 {
    let topic = subject.name.as_str();
    let (code, is_right) = match key {
        ApiKey::Produce => {
            let mut request = produce_request(topic, 0, RawBatch::of(&["w"]).seal());
            request.topic_data[0].topic_id = subject.id;
            let answer = &wire.call(version, &request).responses[0].partition_responses[0];
            (answer.error_code, answer.base_offset == 1)
        }
        ApiKey::Fetch => {
            let mut request = fetch_request(topic, &[(0, 0)]);
            request.topics[0].topic_id = subject.id;
            let answer = &wire.call(version, &request).responses[0].partitions[0];
            (
                answer.error_code,
                values_in(&answer.records) == [(0, "v".into())],
            )
        }
        ApiKey::ListOffsets => {
            let answer =
                &wire.call(version, &list_offsets_request(topic, -1)).topics[0].partitions[0];
            (answer.error_code, answer.offset == 1)
        }
        ApiKey::Metadata => {
            let asked = match version {
                12.. => MetadataRequestTopic::default()
                    .with_topic_id(subject.id)
                    .with_name(None),
                _ => MetadataRequestTopic::default().with_name(Some(name(topic))),
            };
            let request = MetadataRequest::default()
                .with_topics(Some(vec![asked]))
                .with_include_topic_authorized_operations(version >= 8)
                .with_include_cluster_authorized_operations((8..=10).contains(&version));
            let answer = &wire.call(version, &request).topics[0];
            (
                answer.error_code,
                answer.name == Some(name(topic)) && answer.partitions.len() == 1,
            )
        }
        ApiKey::DeleteTopics => {
            let request = match version {
                6.. => DeleteTopicsRequest::default()
                    .with_topics(vec![DeleteTopicState::default().with_topic_id(subject.id)]),
                _ => DeleteTopicsRequest::default().with_topic_names(vec![name(topic)]),
            };
            let code = wire.call(version, &request).responses[0].error_code;
            (code, wire.describe(topic).partitions.is_empty())
        }
        ApiKey::DeleteRecords => {
            let answer =
                &wire.call(version, &delete_records_request(topic, 1)).topics[0].partitions[0];
            (answer.error_code, answer.low_watermark == 1)
        }
        ApiKey::OffsetForLeaderEpoch => {
            let epoch = wire
                .describe(topic)
                .partitions
                .first()
                .map_or(0, |p| p.leader_epoch);
            let answer = &wire.call(version, &epoch_request(topic, epoch)).topics[0].partitions[0];
            (answer.error_code, answer.end_offset == 1)
        }
        ApiKey::DescribeConfigs => {
            let request = describe_request(topic, "cleanup.policy")
                .with_include_synonyms(true)
                .with_include_documentation(version >= 3);
            let answer = &wire.call(version, &request).results[0];
            let synonyms = answer.configs.iter().flat_map(|config| &config.synonyms);
            let found = Vec::from_iter(synonyms.map(|s| (s.name.as_str(), s.value.as_deref())));
            (
                answer.error_code,
                found == [("log.cleanup.policy", Some("delete"))],
            )
        }
        ApiKey::AlterConfigs => {
            let config =
                alter_configs_request::AlterableConfig::default().with_name(text("flush.ms"));
            let resource = AlterConfigsResource::default()
                .with_resource_type(2)
                .with_resource_name(text(topic))
                .with_configs(vec![config.with_value(Some(text("5")))]);
            let request = AlterConfigsRequest::default().with_resources(vec![resource]);
            (
                wire.call(version, &request).responses[0].error_code,
                flushes_at_5(wire, topic),
            )
        }
        ApiKey::IncrementalAlterConfigs => {
            let request = alter_request(topic, &[(0, "flush.ms", "5")]);
            (
                wire.call(version, &request).responses[0].error_code,
                flushes_at_5(wire, topic),
            )
        }
        ApiKey::CreatePartitions => {
            let asked = CreatePartitionsTopic::default().with_name(name(topic));
            let asked = asked.with_count(2).with_assignments(None);
            let request = CreatePartitionsRequest::default().with_topics(vec![asked]);
            let code = wire.call(version, &request).results[0].error_code;
            (code, wire.describe(topic).partitions.len() == 2)
        }
        _ => panic!("{key:?} is advertised, and has no round trip here"),
    };
    assert!(is_right || !subject.exists);
    code
}

fn flushes_at_5(wire: &mut Wire, topic: &str) -> bool {
    let configs = &wire.call(4, &describe_request(topic, "flush.ms")).results[0].configs;
    configs.iter().any(|config| config.value == Some(text("5")))
}

/// Checks an API that needs no topic. Says whether `key` is one.
fn brokerwide(wire: &mut Wire, key: ApiKey, version: i16) -> bool {
    let port = i32::from(wire.stream.peer_addr().unwrap().port());
    match key {
        ApiKey::Produce if version < 3 => old_produce_is_refused(wire, version),
        ApiKey::ApiVersions => {
            let request = ApiVersionsRequest::default()
                .with_client_software_name(text("test"))
                .with_client_software_version(text("1.0"));
            assert!(wire.call(version, &request).api_keys.len() > 10);
        }
        ApiKey::FindCoordinator if version < 4 => {
            let request = FindCoordinatorRequest::default().with_key(text("g"));
            assert_eq!(wire.call(version, &request).port, port);
        }
        ApiKey::FindCoordinator => {
            let request = FindCoordinatorRequest::default().with_coordinator_keys(vec![text("t")]);
            let found = [1, 9].map(|kind| wire.call(version, &request.clone().with_key_type(kind)));
            assert_eq!(found.map(|found| found.coordinators[0].port), [port, -1]);
        }
        ApiKey::InitProducerId => {
            let request = InitProducerIdRequest::default().with_transactional_id(None);
            assert!(wire.call(version, &request).producer_id.0 >= 0);
        }
        ApiKey::CreateTopics => {
            let topic = CreatableTopic::default()
                .with_name(name(&format!("created-{version}")))
                .with_num_partitions(1)
                .with_replication_factor(1);
            let request = CreateTopicsRequest::default().with_topics(vec![topic]);
            let codes = [(); 2].map(|()| wire.call(version, &request).topics[0].error_code);
            assert_eq!(codes, [0, ResponseError::TopicAlreadyExists.code()]);
        }
        ApiKey::DescribeCluster => {
            let request = DescribeClusterRequest::default();
            assert_eq!(wire.call(version, &request).brokers[0].port, port);
        }
        ApiKey::DescribeQuorum => {
            let response = wire.call(version, &crate::admin::quorum_request());
            assert_eq!(response.topics[0].partitions[0].leader_id.0, 1);
        }
        ApiKey::DescribeLogDirs => {
            let request = DescribeLogDirsRequest::default().with_topics(None);
            let directory = &wire.call(version, &request).results[0];
            let topic = directory.topics.iter().find(|t| t.name == name("Fetch-4"));
            assert!(topic.unwrap().partitions[0].partition_size > 0);
            assert_eq!(directory.total_bytes > 0, version >= 4);
        }
        _ => return false,
    }
    true
}

/// `kafka-protocol` has no schema for these versions.
fn old_produce_is_refused(wire: &mut Wire, version: i16) {
    let mut body = Vec::new();
    produce_request("t", 0, "old".into())
        .encode(&mut body, 3)
        .unwrap();
    let without_transactional_id = &body[2..];
    let frame = wire.raw_frame::<ProduceRequest>(version, without_transactional_id);
    wire.stream.write_all(&frame).unwrap();
    let mut body = wire.receive_body::<ProduceRequest>(version).unwrap();
    assert_eq!(
        body.split_to(15),
        &b"\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\0"[..]
    );
    assert_eq!(body.get_i16(), ResponseError::UnsupportedVersion.code());
    assert_eq!(
        (body.get_i64(), body.len()),
        (-1, [0, 4, 12][version as usize])
    );
}

/// Sends an empty request of an API whose own module tests what it answers, and decodes the whole
/// response. Says whether `key` is one.
fn decodes(wire: &mut Wire, key: ApiKey, version: i16) -> bool {
    use kafka_protocol::protocol::Request;
    macro_rules! among {
        ($($request:ident)*) => {
            match key as i16 {
                $($request::KEY => drop(wire.call(version, &$request::default())),)*
                _ => return false,
            }
        };
    }
    among! {
        JoinGroupRequest SyncGroupRequest HeartbeatRequest LeaveGroupRequest
        OffsetCommitRequest OffsetFetchRequest OffsetDeleteRequest
        ListGroupsRequest DescribeGroupsRequest DeleteGroupsRequest ConsumerGroupHeartbeatRequest
        ConsumerGroupDescribeRequest ShareGroupHeartbeatRequest ShareGroupDescribeRequest
        ShareFetchRequest ShareAcknowledgeRequest DescribeShareGroupOffsetsRequest
        AlterShareGroupOffsetsRequest DeleteShareGroupOffsetsRequest
        AddPartitionsToTxnRequest AddOffsetsToTxnRequest TxnOffsetCommitRequest EndTxnRequest
        ListTransactionsRequest DescribeTransactionsRequest DescribeProducersRequest
        SaslHandshakeRequest SaslAuthenticateRequest
        CreateAclsRequest DescribeAclsRequest DeleteAclsRequest
        AlterUserScramCredentialsRequest DescribeUserScramCredentialsRequest
        AlterReplicaLogDirsRequest UpdateFeaturesRequest ListConfigResourcesRequest
        DescribeTopicPartitionsRequest DescribeClientQuotasRequest AlterClientQuotasRequest
        CreateDelegationTokenRequest RenewDelegationTokenRequest ExpireDelegationTokenRequest
        DescribeDelegationTokenRequest AddRaftVoterRequest RemoveRaftVoterRequest
        ElectLeadersRequest AlterPartitionReassignmentsRequest ListPartitionReassignmentsRequest
        UnregisterBrokerRequest WriteTxnMarkersRequest
    }
    true
}
