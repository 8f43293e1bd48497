//! Produce: hands a request's batches to the service, and keeps each producer's answers in order.

mod old_versions;

use std::any::Any;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};

use uuid::Uuid;

use crate::kafka::server::memory::{MemoryPermit, OversizePermit};
use crate::kafka::server::response_writer::Answer;
use crate::kafka::server::transport::Close;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode, Excerpt, QuotaKind, TopicId};
use crate::partition::{Produced, Sent};
use crate::record::BatchHeader;
use crate::service::{ProduceOptions, RequestMemory};

/// Kafka answers a write that needs no other broker whatever the timeout, and so does any healthy disk in this time.
const LEAST_TIMEOUT: Duration = Duration::from_millis(500);

/// The topics of a request and their partitions, which the response repeats.
type Shape = Vec<(TopicName, Uuid, Vec<i32>)>;

/// Checks the request and sends its batches on their way, so that the next request may follow.
pub async fn start(context: Context, body: Bytes) -> Result<Answer, Close> {
    if context.version < 3 {
        let reply = old_versions::refuse(&context, body).await?;
        return Ok(Box::pin(async { Ok(Some(reply)) }));
    }
    let produced = (QuotaKind::ProducedBytes, body.len());
    let request: ProduceRequest = context.decode(body, context.version).await?;
    let options = ProduceOptions {
        transactional_id: request.transactional_id.as_ref().map(|id| id.as_str()),
        joins_transaction: context.version >= 12 && context.service().has_transactions_v2(),
        zstd_refusal: (context.version < 7).then_some("zstd needs Produce v7 or later"),
    };
    let mut produce = context
        .service()
        .produce(&context.caller, &context, options);
    let metadata = context.cluster().metadata();
    let (mut shape, mut sent) = (Shape::new(), Vec::new());
    for mut topic_data in request.topic_data {
        let id = TopicId(topic_data.topic_id);
        let topic = check_acks(request.acks).and_then(|()| match context.version {
            ..13 => produce.topic(&metadata, &topic_data.name),
            _ => produce.topic_by_id(&metadata, id),
        });
        if context.version >= 13 {
            let known = metadata.topic_by_id(id);
            topic_data.name.0 = known.map_or_else(|_| id.to_string().into(), |it| text(&it.name));
        }
        let indexes = topic_data.partition_data.iter().map(|data| data.index);
        // A copy, so that the request's buffer is freed as soon as its batches are in their logs.
        shape.push((TopicName(text(&topic_data.name)), id.0, indexes.collect()));
        for data in topic_data.partition_data {
            let batch = data.records.unwrap_or_default();
            let noted = note_sent(&context, (&topic_data.name, data.index), &batch);
            let is_follower = noted.as_ref().is_some_and(|it| it.is_follower);
            match &topic {
                Ok(topic) => produce.add(topic, data.index, batch, is_follower).await,
                Err(error) => produce.refuse(error.clone()),
            }
            sent.push(noted);
            context.pace().await;
        }
    }
    let timeout = u64::try_from(request.timeout_ms)
        .ok()
        .filter(|&ms| ms > 0 && request.acks != 0);
    let timeout = timeout.map(|ms| Duration::from_millis(ms).max(LEAST_TIMEOUT));
    context.affinity.note(produce.best_shards());
    let writes = produce.send(timeout).await;
    let (acks, wait_ms) = (request.acks, context.throttle(Some(produced)));
    Ok(Box::pin(async move {
        let outcomes = writes
            .finish(context.service(), &context.caller, &context)
            .await;
        let now = context.server.scheduler().uptime();
        let outcomes = outcomes
            .into_iter()
            .zip(sent)
            .map(|(outcome, sent)| match sent {
                Some(sent) => context.producers.borrow_mut().answered(sent, outcome, now),
                None => outcome,
            });
        let response = respond(&context, shape, outcomes).with_throttle_time_ms(wait_ms);
        context.note_answered();
        if acks != 0 {
            return context.reply(&response).map(Some);
        }
        // Closing is the only way to tell a producer that waits for no answer.
        let mut partitions = response
            .responses
            .iter()
            .flat_map(|t| &t.partition_responses);
        match partitions.any(|partition| partition.error_code != 0) {
            true => Err(Close::Refused("a Produce with acks=0 failed".into())),
            false => Ok(None),
        }
    }))
}

impl RequestMemory for Context {
    fn inflated_bytes(&self) -> usize {
        self.server.memory.inflated_bytes()
    }

    fn charge(&self, bytes: usize) {
        self.hold(MemoryPermit::Reserved(
            self.server.memory.large_requests.charge(bytes),
        ));
    }

    fn holds_oversize(&self) -> bool {
        self.holds_oversize_permit()
    }

    async fn borrow_oversize(&self) -> impl Sized {
        match self.holds_oversize_permit() {
            true => None,
            false => Some(OversizePermit::take(&self.server).await),
        }
    }

    async fn keep_oversize(&self) {
        if !self.holds_oversize_permit() {
            self.hold(MemoryPermit::Oversize(
                OversizePermit::take(&self.server).await,
            ));
        }
    }

    fn detach(&self) -> Box<dyn Any> {
        Box::new(self.take_rooms())
    }
}

fn note_sent(context: &Context, partition: (&str, i32), batch: &[u8]) -> Option<Sent> {
    let header = BatchHeader::peek(batch).filter(|header| header.producer().is_some())?;
    let now = context.server.scheduler().uptime();
    context.producers.borrow_mut().sent(partition, &header, now)
}

fn check_acks(acks: i16) -> Result<(), ApiError> {
    let invalid = || ApiError::new(ErrorCode::InvalidRequiredAcks, "acks must be -1, 0 or 1");
    (-1..=1).contains(&acks).then_some(()).ok_or_else(invalid)
}

fn respond(
    context: &Context,
    shape: Shape,
    mut outcomes: impl Iterator<Item = Result<Produced, ApiError>>,
) -> ProduceResponse {
    let topics = shape.into_iter().map(|(name, id, indexes)| {
        let partitions = indexes.into_iter().zip(&mut outcomes);
        let partitions = partitions.map(|(index, outcome)| match outcome {
            Ok(produced) => PartitionProduceResponse::default()
                .with_index(index)
                .with_base_offset(produced.base_offset.0)
                .with_log_append_time_ms(produced.log_append_time.unwrap_or(-1))
                .with_log_start_offset(produced.log_start.0),
            Err(error) => refusal(context, &name, index, error),
        });
        let topic = TopicProduceResponse::default().with_partition_responses(partitions.collect());
        match context.version {
            ..13 => topic.with_name(name),
            _ => topic.with_topic_id(id),
        }
    });
    ProduceResponse::default().with_responses(topics.collect())
}

fn refusal(
    context: &Context,
    topic: &str,
    index: i32,
    mut error: ApiError,
) -> PartitionProduceResponse {
    // Most clients hide the message.
    let server = &context.server;
    if error.code != ErrorCode::NotLeaderOrFollower
        && !error.is_conflict
        && let Some(skipped) = server.refusal_log.admit(server.scheduler().uptime())
    {
        let (topic, client) = (Excerpt(topic), Excerpt(&context.caller.client_id));
        let (code, record, peer) = (error.code, error.records.first(), context.peer);
        tracing::warn!(
            %topic, partition = index, record, ?code, %client, %peer, skipped,
            "refused a batch: {error}"
        );
    }
    if error.code == ErrorCode::KafkaStorageError && context.version <= 3 {
        error.code = ErrorCode::NotLeaderOrFollower;
    }
    let mut response = PartitionProduceResponse::default()
        .with_index(index)
        .with_error_code(context.refuse(&error))
        .with_base_offset(-1);
    if context.version >= 8 {
        response.error_message = Some(text(&error.message));
        let mut message = response.error_message.clone();
        response.record_errors = Vec::from_iter(error.records.iter().map(|&record| {
            BatchIndexAndErrorMessage::default()
                .with_batch_index(record)
                .with_batch_index_error_message(message.take())
        }));
    }
    response
}
