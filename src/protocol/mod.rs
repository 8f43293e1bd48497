//! The requests that whittle adds to Kafka's protocol, for its own commands.
//!
//! They have Kafka's framing, a request header of version 1 and a response header of version 0.
//! Their bodies are postcard, so any change of a field needs a new version.

mod keys;
mod moving;

use anyhow::{Result, ensure};
use kafka_protocol::protocol::buf::{ByteBuf, ByteBufMut};
use kafka_protocol::protocol::{
    Decodable, Encodable, HeaderVersion, Message, Request, VersionRange,
};
use serde::{Deserialize, Serialize};

pub use self::keys::*;
pub use self::moving::*;
use crate::model::ApiError;

/// ApiVersions lists these requests only to a client of this id. Others would not know their keys.
pub const OWN_CLIENT_ID: &str = "whittle";
pub const REQUEST_HEADER_VERSION: i16 = 1;
pub const RESPONSE_HEADER_VERSION: i16 = 0;

/// Far more than a topic's name takes. The limit keeps what is decoded too small to need a budget.
const MAX_REQUEST_BYTES: usize = 1 << 10;

pub const MAX_KEY_BYTES: usize = 64 << 10;

/// The response to a request that has one outcome. An error is Kafka's code, and the cause.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome<T>(pub Result<T, (i16, String)>);

impl<T> From<Result<T, ApiError>> for Outcome<T> {
    fn from(outcome: Result<T, ApiError>) -> Self {
        Self(outcome.map_err(|error| (error.code.code(), error.message.into())))
    }
}

/// Asks a node about those partitions of a topic that it leads.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DescribePartitionsRequest {
    pub topic: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct DescribePartitionsResponse {
    pub error_code: i16,
    pub error_message: Option<String>,
    pub partitions: Vec<PartitionReport>,
}

/// As JSON, it is also an element of the config `whittle.partitions`, so its fields keep their names.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionReport {
    pub partition: i32,
    pub shard: u64,
    pub log_start: i64,
    pub high_watermark: i64,
    pub log_end: i64,
    pub live_records: u64,
    pub ended_records: u64,
    pub size_bytes: u64,
    pub backlog_bytes: u64,
}

/// Asks a leader how many records a consumer has yet to be given.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct CountLiveRequest {
    pub topic: String,
    /// Partitions, each with the consumer's offset.
    pub from: Vec<(i32, i64)>,
}

/// So many partitions always fit a [`CountLiveRequest`].
pub const MAX_COUNTED: usize = 48;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct CountLiveResponse {
    pub error_code: i16,
    pub error_message: Option<String>,
    /// In the request's order. `None` for a partition that this node does not lead.
    pub counts: Vec<Option<u64>>,
}

macro_rules! message {
    ($message:ty, $header_version:expr, $max_bytes:expr) => {
        impl Message for $message {
            const VERSIONS: VersionRange = VersionRange { min: 0, max: 0 };
            const DEPRECATED_VERSIONS: Option<VersionRange> = None;
        }

        impl HeaderVersion for $message {
            fn header_version(_: i16) -> i16 {
                $header_version
            }
        }

        impl Encodable for $message {
            fn encode<B: ByteBufMut>(&self, out: &mut B, _: i16) -> Result<()> {
                out.put_slice(&postcard::to_stdvec(self)?);
                Ok(())
            }

            fn compute_size(&self, _: i16) -> Result<usize> {
                let size = postcard::ser_flavors::Size::default();
                Ok(postcard::serialize_with_flavor(self, size)?)
            }
        }

        impl Decodable for $message {
            fn decode<B: ByteBuf>(body: &mut B, _: i16) -> Result<Self> {
                let (size, limit) = (body.remaining(), $max_bytes);
                ensure!(size <= limit, "it has more than {limit} bytes");
                Ok(postcard::from_bytes(&body.try_get_bytes(size)?)?)
            }
        }
    };
}

/// Makes a request of a type, with its key and its response. Kafka counts its own keys up from 0.
macro_rules! request {
    ($key:literal, $request:ty, $max_bytes:expr, $response:ty) => {
        impl Request for $request {
            const KEY: i16 = $key;
            type Response = $response;
        }
        message!($request, REQUEST_HEADER_VERSION, $max_bytes);
        message!($response, RESPONSE_HEADER_VERSION, i32::MAX as usize);
    };
}

request!(
    30_000,
    DescribePartitionsRequest,
    MAX_REQUEST_BYTES,
    DescribePartitionsResponse
);
request!(
    30_010,
    CountLiveRequest,
    MAX_REQUEST_BYTES,
    CountLiveResponse
);
request!(
    30_001,
    GetKeyRequest,
    MAX_KEY_BYTES + MAX_REQUEST_BYTES,
    Outcome<KeyPage>
);
request!(
    30_002,
    ForgetKeyRequest,
    MAX_KEY_BYTES + MAX_REQUEST_BYTES,
    Outcome<Receipt>
);
request!(30_003, DryRunRequest, 64 << 10, Outcome<DryRunReport>);
request!(30_004, ExplainRequest, MAX_REQUEST_BYTES, Outcome<String>);
request!(30_020, PlaceRequest, i32::MAX as usize, PlaceResponse);
request!(30_021, BackupMetadataRequest, 0, Outcome<BackupMetadata>);
request!(
    30_022,
    BackupPullRequest,
    MAX_REQUEST_BYTES,
    BackupPullResponse
);

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    fn assert_bytes<T: Encodable + Decodable + PartialEq + std::fmt::Debug>(
        message: T,
        golden: &'static [u8],
    ) {
        let mut encoded = Vec::new();
        message.encode(&mut encoded, 0).unwrap();
        assert_eq!(encoded, golden);
        assert_eq!(message.compute_size(0).unwrap(), golden.len());
        assert_eq!(T::decode(&mut Bytes::from(golden), 0).unwrap(), message);
    }

    #[test]
    fn version_0_of_count_live_keeps_its_bytes_and_the_largest_fits() {
        let request = |topic: &str, from| CountLiveRequest {
            topic: topic.into(),
            from,
        };
        assert_bytes(request("t", vec![(1, 2)]), b"\x01t\x01\x02\x04");
        let response = CountLiveResponse {
            error_code: 0,
            error_message: None,
            counts: vec![None, Some(5)],
        };
        assert_bytes(response, b"\0\0\x02\0\x01\x05");
        let largest = request(&"t".repeat(249), vec![(i32::MAX, i64::MAX); MAX_COUNTED]);
        assert!(largest.compute_size(0).unwrap() <= MAX_REQUEST_BYTES);
    }

    #[test]
    fn version_0_of_the_requests_about_a_key_keeps_its_bytes() {
        let (topic, key) = ("t".to_owned(), b"k".to_vec());
        let get = GetKeyRequest {
            topic: topic.clone(),
            key: key.clone(),
            partition: Some(1),
            from: Some(2),
            last: Some(3),
            limit: Some(4),
            cursor: Some("c".into()),
            timeout_ms: 5,
        };
        assert_bytes(
            get,
            b"\x01t\x01k\x01\x02\x01\x04\x01\x03\x01\x04\x01\x01c\x05",
        );
        let record = crate::record::OwnedRecord {
            offset: crate::model::Offset(2),
            timestamp: 3,
            key: Some(key.clone()),
            value: None,
            headers: vec![(b"h".into(), Some(b"v".into()))],
        };
        let page = KeyPage {
            holders: vec![(1, record.offset)],
            records: vec![(1, record)],
            next: None,
        };
        assert_bytes(
            Outcome(Ok(page)),
            b"\0\x01\x02\x04\x06\x01\x01k\0\x01\x01h\x01\x01v\0\x01\x02\x04",
        );
        let forget = ForgetKeyRequest {
            topic,
            key,
            erase: true,
            ..Default::default()
        };
        assert_bytes(forget, b"\x01t\x01k\0\x01\0\0");
        assert_bytes(Outcome::<Receipt>(Err((3, "m".into()))), b"\x01\x06\x01m");
    }

    #[test]
    fn version_0_of_describe_partitions_keeps_its_bytes() {
        assert_bytes(DescribePartitionsRequest { topic: "t".into() }, b"\x01t");
        let report = PartitionReport {
            partition: 1,
            shard: 3,
            log_start: 2,
            high_watermark: 3,
            log_end: 4,
            live_records: 5,
            ended_records: 7,
            size_bytes: 300,
            backlog_bytes: 9,
        };
        let response = DescribePartitionsResponse {
            error_code: 3,
            error_message: Some("m".into()),
            partitions: vec![report],
        };
        assert_bytes(
            response,
            b"\x06\x01\x01m\x01\x02\x03\x04\x06\x08\x05\x07\xac\x02\x09",
        );
    }
}
