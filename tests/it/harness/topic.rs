//! A topic, written and read through librdkafka.

use std::sync::mpsc;
use std::time::Instant;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{Header, Headers, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, DeliveryResult, Producer, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::{Broker, PATIENCE};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub key: Option<String>,
    pub value: Option<String>,
    pub headers: Vec<(String, String)>,
    /// Ignored when it is sent.
    pub offset: i64,
}

impl Record {
    pub fn new(key: &str, value: &str) -> Self {
        Self {
            key: Some(key.into()),
            value: Some(value.into()),
            ..Self::default()
        }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }
}

/// `k0=v0`, `k1=v1` and so on.
pub fn numbered(count: usize) -> Vec<Record> {
    let record = |n| Record::new(&format!("k{n}"), &format!("v{n}"));
    (0..count).map(record).collect()
}

/// It outlives restarts of its broker.
#[derive(Clone)]
pub struct Topic {
    pub name: String,
    /// What `send` and `read` act on.
    pub partition: i32,
    client: ClientConfig,
}

impl Broker {
    pub fn topic(&self, name: &str, partitions: i32, config: &[(&str, &str)]) -> Topic {
        let created = self.connect().create_topic(name, partitions, config);
        assert_eq!(created.error_code, 0, "{:?}", created.error_message);
        Topic::on(self.client_config(&[]), name)
    }
}

struct Reports(mpsc::Sender<Result<i64, RDKafkaErrorCode>>);

impl ClientContext for Reports {}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let report = match result {
            Ok(message) => Ok(message.offset()),
            Err((error, _)) => Err(error.rdkafka_error_code().unwrap()),
        };
        self.0.send(report).unwrap();
    }
}

impl Topic {
    /// Creates nothing.
    pub fn on(client: ClientConfig, name: &str) -> Self {
        Self {
            name: name.into(),
            partition: 0,
            client,
        }
    }

    pub fn partition(&self, partition: i32) -> Self {
        Self {
            partition,
            ..self.clone()
        }
    }

    /// The same topic, through clients with one more setting.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut topic = self.clone();
        topic.client.set(name, value);
        topic
    }

    /// Gives the records' offsets, or the first refusal.
    pub fn send(&self, records: &[Record]) -> Result<Vec<i64>, RDKafkaErrorCode> {
        let (sender, reports) = mpsc::channel();
        let producer: BaseProducer<_> = self.client.create_with_context(Reports(sender)).unwrap();
        self.send_through(&producer, records);
        reports.try_iter().collect()
    }

    /// Returns once the broker has answered for each record.
    pub fn send_through(
        &self,
        producer: &BaseProducer<impl ProducerContext<DeliveryOpaque = ()>>,
        records: &[Record],
    ) {
        for record in records {
            let add = |headers: OwnedHeaders, (key, value): &(String, String)| {
                let value = Some(value);
                headers.insert(Header { key, value })
            };
            let mut message = BaseRecord::<str, str>::to(&self.name).partition(self.partition);
            (message.key, message.payload) = (record.key.as_deref(), record.value.as_deref());
            let message = message.headers(record.headers.iter().fold(OwnedHeaders::new(), add));
            producer.send(message).map_err(|(error, _)| error).unwrap();
        }
        producer.flush(PATIENCE).unwrap();
    }

    /// What a new consumer receives before it reaches the end.
    pub fn read(&self) -> Vec<Record> {
        self.read_from(Offset::Beginning)
    }

    pub fn read_from(&self, start: Offset) -> Vec<Record> {
        let (consumer, mut assignment) = (self.consumer(), TopicPartitionList::new());
        let added = assignment.add_partition_offset(&self.name, self.partition, start);
        added.and_then(|()| consumer.assign(&assignment)).unwrap();
        let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
        let (mut records, deadline) = (Vec::new(), Instant::now() + PATIENCE);
        loop {
            let message = match consumer.poll(PATIENCE).expect("the end is never reached") {
                Err(KafkaError::PartitionEOF(_)) => return records,
                // Some node of a cluster is down.
                Err(KafkaError::MessageConsumption(
                    RDKafkaErrorCode::BrokerTransportFailure | RDKafkaErrorCode::AllBrokersDown,
                )) if Instant::now() < deadline => continue,
                message => message.unwrap(),
            };
            let headers = message.headers().into_iter().flat_map(Headers::iter);
            let headers = headers.map(|h| (h.key.to_owned(), text(h.value.unwrap_or_default())));
            records.push(Record {
                key: message.key().map(text),
                value: message.payload().map(text),
                headers: headers.collect(),
                offset: message.offset(),
            });
        }
    }

    pub fn offsets(&self) -> Vec<i64> {
        self.read().iter().map(|record| record.offset).collect()
    }

    /// A null value reads as empty.
    pub fn values(&self) -> Vec<String> {
        let records = self.read().into_iter();
        records.map(|r| r.value.unwrap_or_default()).collect()
    }

    pub fn watermarks(&self) -> (i64, i64) {
        let consumer = self.consumer();
        let marks = consumer.fetch_watermarks(&self.name, self.partition, PATIENCE);
        marks.unwrap()
    }

    fn consumer(&self) -> BaseConsumer {
        let mut config = self.client.clone();
        config
            .set("group.id", "unused")
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "error")
            .set("check.crcs", "true")
            .set("fetch.wait.max.ms", "10");
        config.create().unwrap()
    }
}
