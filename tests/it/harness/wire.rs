//! One blocking connection, for requests that a stock client would not send or would hide.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use bytes::{Buf, Bytes};
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    CreateTopicsRequest, FetchRequest, MetadataRequest, ProduceRequest, RequestHeader,
    ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};

use super::PATIENCE;

/// Its helpers that take a topic mean partition 0.
pub struct Wire {
    pub stream: TcpStream,
    sent: i32,
    received: i32,
}

pub fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

pub fn name(topic: &str) -> TopicName {
    TopicName(text(topic))
}

pub fn produce_request(topic: &str, partition: i32, batch: Bytes) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(partition);
    let topic = TopicProduceData::default()
        .with_name(name(topic))
        .with_partition_data(vec![data.with_records(Some(batch))]);
    let request = ProduceRequest::default().with_acks(-1);
    request.with_topic_data(vec![topic])
}

/// Does not wait. `positions` are partitions and their offsets.
pub fn fetch_request(topic: &str, positions: &[(i32, i64)]) -> FetchRequest {
    let partitions = positions.iter().map(|(partition, offset)| {
        FetchPartition::default()
            .with_partition(*partition)
            .with_fetch_offset(*offset)
            .with_partition_max_bytes(1 << 20)
    });
    let topic = FetchTopic::default().with_topic(name(topic));
    let topics = (!positions.is_empty()).then(|| topic.with_partitions(partitions.collect()));
    FetchRequest::default().with_topics(Vec::from_iter(topics))
}

impl Wire {
    pub fn connect(port: u16) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self {
            stream,
            sent: 0,
            received: 0,
        }
    }

    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>(version)
    }

    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        let frame = self.frame(version, request);
        self.stream.write_all(&frame).unwrap();
    }

    /// The next request as it would be sent.
    pub fn frame<R: Request>(&mut self, version: i16, request: &R) -> Vec<u8> {
        let mut body = Vec::new();
        request.encode(&mut body, version).unwrap();
        self.raw_frame::<R>(version, &body)
    }

    pub fn raw_frame<R: Request>(&mut self, version: i16, body: &[u8]) -> Vec<u8> {
        self.sent += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.sent)
            .with_client_id(Some(text("wire")));
        let mut frame = vec![0; 4];
        header
            .encode(&mut frame, R::header_version(version))
            .unwrap();
        frame.extend_from_slice(body);
        let size = frame.len() as i32 - 4;
        frame[..4].copy_from_slice(&size.to_be_bytes());
        frame
    }

    /// Checks that answers come in order, and that nothing follows the body.
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let mut body = self.receive_body::<R>(version).unwrap();
        let response = R::Response::decode(&mut body, version).unwrap();
        assert!(!body.has_remaining());
        response
    }

    pub fn receive_body<R: Request>(&mut self, version: i16) -> io::Result<Bytes> {
        let mut size = [0; 4];
        self.stream.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.stream.read_exact(&mut frame)?;
        let mut frame = Bytes::from(frame);
        let header = ResponseHeader::decode(&mut frame, R::Response::header_version(version));
        let id = header.unwrap().correlation_id;
        assert!(std::mem::replace(&mut self.received, id) < id && id <= self.sent);
        Ok(frame)
    }

    /// Waits for the broker to close the connection or to send something, and says which.
    pub fn is_closed(&mut self) -> bool {
        match self.stream.read(&mut [0]) {
            Ok(count) => count == 0,
            Err(error) => error.kind() == io::ErrorKind::ConnectionReset,
        }
    }

    pub fn create_topic(
        &mut self,
        topic: &str,
        partitions: i32,
        config: &[(&str, &str)],
    ) -> CreatableTopicResult {
        let configs = config.iter().map(|(name, value)| {
            let config = CreatableTopicConfig::default().with_name(text(name));
            config.with_value(Some(text(value)))
        });
        let topic = CreatableTopic::default()
            .with_name(name(topic))
            .with_num_partitions(partitions)
            .with_replication_factor(-1)
            .with_configs(configs.collect());
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        self.call(7, &request).topics.remove(0)
    }

    /// Creates nothing.
    pub fn describe(&mut self, topic: &str) -> MetadataResponseTopic {
        let topic = MetadataRequestTopic::default().with_name(Some(name(topic)));
        let request = MetadataRequest::default()
            .with_topics(Some(vec![topic]))
            .with_allow_auto_topic_creation(false);
        self.call(12, &request).topics.remove(0)
    }

    pub fn produce(&mut self, topic: &str, batch: Bytes) -> PartitionProduceResponse {
        let mut response = self.call(9, &produce_request(topic, 0, batch));
        response.responses.remove(0).partition_responses.remove(0)
    }

    pub fn fetch(&mut self, topic: &str, offset: i64) -> PartitionData {
        let mut response = self.call(12, &fetch_request(topic, &[(0, offset)]));
        response.responses.remove(0).partitions.remove(0)
    }
}
