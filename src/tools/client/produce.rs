//! An idempotent producer for one topic, with one batch in flight.

use std::collections::HashMap;

use bytes::Bytes;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use super::admin::silent;
use super::cluster::{no_leader, topic};
use super::{Client, ClientError, Result, TopicLayout, check};
use crate::model::{Codec, ErrorCode, Offset, Producer};
use crate::record::BatchBuilder;

pub struct Outgoing {
    pub timestamp: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

pub struct Writer {
    client: Client,
    layout: TopicLayout,
    codec: Codec,
    producer: Producer,
    sequences: HashMap<i32, i32>,
}

/// Why a batch was not stored, and which of its records the broker blames.
pub struct Refusal {
    pub error: ClientError,
    pub record: Option<usize>,
}

impl Writer {
    pub fn new(mut client: Client, topic: &str, codec: Codec) -> Result<Self> {
        Ok(Self {
            layout: client.topic_to_write(topic)?,
            producer: client.new_producer()?,
            client,
            codec,
            sequences: HashMap::new(),
        })
    }

    pub fn partition_count(&self) -> usize {
        self.layout.partitions.len()
    }

    /// Stores all of the records or none, and gives the first one's offset.
    pub fn write(
        &mut self,
        index: i32,
        records: &[&Outgoing],
    ) -> std::result::Result<Offset, Refusal> {
        let mut record = None;
        let written = self
            .encode(index, records)
            .and_then(|batch| self.send(index, batch, &mut record));
        let offset = written.map_err(|error| Refusal { error, record })?;
        let sequence = self.sequences.entry(index).or_default();
        *sequence = sequence.wrapping_add(records.len() as i32) & i32::MAX;
        Ok(offset)
    }

    fn encode(&self, index: i32, records: &[&Outgoing]) -> Result<Bytes> {
        let mut batch = BatchBuilder::new(self.codec);
        batch.producer(
            self.producer,
            self.sequences.get(&index).copied().unwrap_or(0),
        );
        for it in records {
            let headers = it
                .headers
                .iter()
                .map(|(name, value)| (&name[..], value.as_deref()));
            batch.push(
                it.timestamp,
                it.key.as_deref(),
                it.value.as_deref(),
                &Vec::from_iter(headers),
            );
        }
        batch
            .finish()
            .map_err(|cause| ClientError::Failed(cause.to_string()))
    }

    fn send(&mut self, index: i32, batch: Bytes, blamed: &mut Option<usize>) -> Result<Offset> {
        let name = self.layout.name.clone();
        let partition = PartitionProduceData::default()
            .with_index(index)
            .with_records(Some(batch));
        let data = TopicProduceData::default()
            .with_name(topic(&name))
            .with_partition_data(vec![partition]);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(self.client.timeout_ms())
            .with_topic_data(vec![data]);
        let (layout, mut is_stale) = (&mut self.layout, false);
        // The outer result is tried again. A batch that the broker cannot read would stay so.
        self.client.retry(|client| {
            if std::mem::replace(&mut is_stale, true) {
                *layout = client.topic(&name)?;
            }
            let leader = layout
                .partitions
                .get(index as usize)
                .and_then(|it| it.leader);
            let answer = client.call_node(leader.ok_or_else(|| no_leader(&name))?, &request)?;
            let mut answers = answer
                .responses
                .iter()
                .flat_map(|it| &it.partition_responses);
            let answer = answers.next().ok_or_else(|| silent(&name))?;
            let fault = answer.record_errors.first();
            *blamed = fault.map(|it| it.batch_index as usize);
            let message = fault.and_then(|it| it.batch_index_error_message.as_deref());
            let message = message.or(answer.error_message.as_deref());
            let outcome = check(answer.error_code, message, || {
                format!("{name}-{index} refused it")
            });
            match outcome.map(|()| Offset(answer.base_offset)) {
                Err(error) if error.code() == Some(ErrorCode::CorruptMessage) => Ok(Err(error)),
                outcome => outcome.map(Ok),
            }
        })?
    }
}
