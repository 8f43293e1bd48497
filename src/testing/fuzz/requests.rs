//! Takes bytes through all that reads a request before its handler does.

use std::fmt::Debug;

use bytes::Bytes;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Request};

use crate::kafka::api;
use crate::kafka::wire::decode::{self, Head, Probe};
use crate::model::Limits;
use crate::protocol::*;

/// Reads the request at the front of `input`, and says whether it was accepted.
///
/// Panics if the guard has accepted it and read it otherwise than the plain decoder does.
pub fn request(input: &[u8]) -> bool {
    read(input).is_some()
}

fn read(input: &[u8]) -> Option<()> {
    let limits = Limits::default();
    let head = Head::parse(input, limits.max_request_bytes).ok()??;
    let key = api::find(&head, &limits).ok()?.key;
    let frame = Bytes::copy_from_slice(input[Head::SIZE_BYTES..].get(..head.size)?);
    let (_, body) = decode::header(key, head.version, frame).ok()?;
    macro_rules! among {
        ($($request:ident)*) => {
            match head.api {
                $($request::KEY => compare::<$request>(body, head.version),)*
                _ => panic!("{key:?} is served, but missing from this list"),
            }
        };
    }
    among! {
        GetKeyRequest ForgetKeyRequest DryRunRequest ExplainRequest
        PlaceRequest BackupMetadataRequest BackupPullRequest
        CountLiveRequest WriteTxnMarkersRequest DescribeQuorumRequest
        ProduceRequest FetchRequest ListOffsetsRequest MetadataRequest OffsetCommitRequest
        OffsetFetchRequest FindCoordinatorRequest JoinGroupRequest HeartbeatRequest
        LeaveGroupRequest SyncGroupRequest DescribeGroupsRequest ListGroupsRequest
        SaslHandshakeRequest ApiVersionsRequest CreateTopicsRequest DeleteTopicsRequest
        DeleteRecordsRequest InitProducerIdRequest OffsetForLeaderEpochRequest
        AddPartitionsToTxnRequest AddOffsetsToTxnRequest EndTxnRequest TxnOffsetCommitRequest
        AlterReplicaLogDirsRequest UpdateFeaturesRequest ListConfigResourcesRequest
        DescribeTopicPartitionsRequest CreateDelegationTokenRequest RenewDelegationTokenRequest
        ExpireDelegationTokenRequest DescribeDelegationTokenRequest AddRaftVoterRequest
        RemoveRaftVoterRequest DescribeClientQuotasRequest AlterClientQuotasRequest
        DescribeAclsRequest CreateAclsRequest DeleteAclsRequest DescribeConfigsRequest
        AlterConfigsRequest DescribeLogDirsRequest SaslAuthenticateRequest CreatePartitionsRequest
        DeleteGroupsRequest IncrementalAlterConfigsRequest OffsetDeleteRequest
        ConsumerGroupDescribeRequest ShareGroupHeartbeatRequest ShareGroupDescribeRequest
        ShareFetchRequest ShareAcknowledgeRequest DescribeShareGroupOffsetsRequest
        AlterShareGroupOffsetsRequest DeleteShareGroupOffsetsRequest
        DescribeUserScramCredentialsRequest AlterUserScramCredentialsRequest DescribeClusterRequest
        DescribeProducersRequest DescribeTransactionsRequest ListTransactionsRequest
        ElectLeadersRequest AlterPartitionReassignmentsRequest ListPartitionReassignmentsRequest
        UnregisterBrokerRequest ConsumerGroupHeartbeatRequest DescribePartitionsRequest
    }
}

fn compare<T: Decodable + Debug + PartialEq>(mut body: Bytes, version: i16) -> Option<()> {
    let guarded = Probe::<T>::run(body.clone(), version).ok()?.finish().ok()?;
    let plain = T::decode(&mut body, version).ok();
    // A quota may be NaN, which is equal to nothing.
    if plain.as_ref() != Some(&guarded) {
        assert_eq!(format!("{:?}", Some(guarded)), format!("{plain:?}"));
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;
    use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
    use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
    use kafka_protocol::protocol::Encodable;

    use super::*;

    /// Lengths as they really are, and lengths that would take all memory.
    const PIECES: &[&[u8]] = &[
        b"\0",
        b"\x01",
        b"\x02",
        b"\0\0",
        b"\0\0\0\0",
        b"\0\0\0\x01",
        b"\x01\x01\x01",
        b"\xff\xff\xff\xff",
        b"\x7f\xff\xff\xff",
        b"\0\x04\0\x01",
        b"\xff\xff\xff\xff\x07",
        b"\x81\x80\x10",
        b"\x10 a topic's uuid ",
    ];

    fn frame(key: api::ApiId, version: i16, body: &[u8]) -> Vec<u8> {
        let header = RequestHeader::default()
            .with_request_api_key(key.code())
            .with_request_api_version(version);
        let mut frame = vec![0; Head::SIZE_BYTES];
        header
            .encode(&mut frame, key.request_header_version(version))
            .unwrap();
        frame.put_slice(body);
        let size = frame.len() - Head::SIZE_BYTES;
        (&mut frame[..]).put_u32(size as u32);
        frame
    }

    fn is_accepted<R: Request>(version: i16, message: &R) -> bool {
        let mut body = Vec::new();
        message.encode(&mut body, version).unwrap();
        let key = api::ApiId::Kafka(R::KEY.try_into().unwrap());
        request(&frame(key, version, &body))
    }

    #[test]
    fn random_requests_are_refused_or_read_as_the_plain_decoder_reads_them() {
        let mut rng = fastrand::Rng::with_seed(6);
        for api in api::APIS {
            let mut accepted = 0;
            for version in api.versions.clone().cycle().take(3000) {
                let mut body = Vec::new();
                let usual = PIECES[rng.usize(..2)];
                for _ in 0..rng.usize(..80) {
                    body.put_slice(match rng.u8(..5) {
                        0 => PIECES[rng.usize(..PIECES.len())],
                        _ => usual,
                    });
                }
                let mut frame = frame(api.key, version, &body);
                accepted += usize::from(request(&frame));
                let at = rng.usize(..frame.len());
                frame[at] = rng.u8(..);
                request(&frame);
            }
            assert!(accepted > 0, "no {:?} request got through", api.key);
        }
    }

    #[test]
    fn long_byte_strings_and_large_numbers_are_read_truthfully() {
        let data = PartitionProduceData::default().with_records(Some(vec![7; 3 << 20].into()));
        let topic = TopicProduceData::default().with_partition_data(vec![data; 2]);
        let produce = ProduceRequest::default().with_topic_data(vec![topic]);
        for (version, timeout_ms) in [(3, 0), (3, i32::MAX), (9, 0), (9, i32::MAX)] {
            assert!(is_accepted(
                version,
                &produce.clone().with_timeout_ms(timeout_ms)
            ));
        }
    }

    #[test]
    fn a_well_formed_request_with_too_many_fields_is_refused() {
        let topic = MetadataRequestTopic::default().with_name(Some(TopicName::default()));
        let metadata =
            |count| MetadataRequest::default().with_topics(Some(vec![topic.clone(); count]));
        for version in [4, 9] {
            assert!(is_accepted(version, &metadata(100_000)));
            assert!(!is_accepted(version, &metadata(300_000)));
        }
    }
}
