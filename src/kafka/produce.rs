//! Produce: batches are checked on the connection's shard, and stored on their partitions'.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};

use super::memory::{OversizeTurn, Room};
use super::outlet::Answer;
use super::reply::Reply;
use super::transport::Close;
use super::{Context, text};
use crate::cluster::{Route, Scatter, Topic};
use crate::lifetime::Marker;
use crate::model::{ApiError, Codec, ErrorCode, Excerpt, PartitionName};
use crate::partition::{Intake, MAX_NAMED_RECORDS, Partition, Prepared, Produced, Sent, prepare};
use crate::record::BatchHeader;
use crate::runtime::off_shard;
use crate::security::{Operation, Resource};

/// A larger request of a version that is refused gets no answer.
const MAX_OLD_REQUEST_BYTES: usize = 2 << 20;
/// How much of an oversize request is being written at a time.
const WAVE_BYTES: usize = 8 << 20;
/// A batch that inflates to more than this would hold the shard for too long.
const ON_SHARD_BYTES: usize = 2 << 20;
/// Kafka answers a write that needs no other broker whatever the timeout, and so does any healthy disk in this time.
const LEAST_TIMEOUT: Duration = Duration::from_millis(500);

/// A batch and where it goes, or why it is refused.
type Job = Result<(Route, Prepared), ApiError>;

/// The topics of a request and their partitions, which the response repeats.
type Shape = Vec<(TopicName, Vec<i32>)>;

/// Checks the request and sends its batches on their way, so that the next request may follow.
pub async fn start(context: Context, body: Bytes) -> Result<Answer, Close> {
    if context.version < 3 {
        let reply = refuse_old_version(&context, body).await?;
        return Ok(Box::pin(async { Ok(Some(reply)) }));
    }
    let request: ProduceRequest = context.decode(body, context.version).await?;
    let mut checker = Checker {
        context: &context,
        transactional_id: request.transactional_id.as_ref().map(|id| id.as_str()),
        grown_bytes: 0,
        is_overgrown: false,
        named_records: 0,
    };
    let metadata = context.cluster().metadata();
    let (mut shape, mut jobs, mut sent) = (Shape::new(), Vec::new(), Vec::new());
    for topic_data in request.topic_data {
        let topic = check_acks(request.acks)
            .and_then(|()| context.topic(&metadata, Operation::Write, &topic_data.name));
        let indexes = topic_data.partition_data.iter().map(|data| data.index);
        // A copy, so that the request's buffer is freed as soon as its batches are in their logs.
        shape.push((TopicName(text(&topic_data.name)), indexes.collect()));
        for data in topic_data.partition_data {
            let batch = data.records.unwrap_or_default();
            let noted = note_sent(&context, (&topic_data.name, data.index), &batch);
            let mut job = match &topic {
                Ok(topic) => checker.check(topic, data.index, batch).await,
                Err(error) => Err(error.clone()),
            };
            if let (Ok((_, prepared)), Some(noted)) = (&mut job, &noted) {
                prepared.is_follower = noted.is_follower;
            }
            jobs.push(job);
            sent.push(noted);
            context.pace().await;
        }
    }
    let marked = marked_batches(&shape, &jobs);
    let routes = Vec::from_iter(jobs.iter().map(|job| job.as_ref().ok().map(|job| job.0)));
    let timeout = u64::try_from(request.timeout_ms)
        .ok()
        .filter(|&ms| ms > 0 && request.acks != 0);
    let timeout = timeout.map(|ms| Duration::from_millis(ms).max(LEAST_TIMEOUT));
    let mut outcomes = Vec::new();
    // Each batch is copied for its write, so an oversize request goes to the disk a part at a time.
    while context.holds_oversize_turn()
        && let Some(count) = first_wave(&jobs)
    {
        outcomes.extend(store(&context, jobs.drain(..count), timeout).gather().await);
    }
    let writes = store(&context, jobs, timeout);
    let acks = request.acks;
    Ok(Box::pin(async move {
        outcomes.extend(writes.gather().await);
        for (place, partition, markers) in marked {
            if let Some(Ok(produced)) = outcomes.get(place) {
                context.audit_markers(&partition, &markers, produced.base_offset);
            }
        }
        hold_for_late_writes(&context, routes, &outcomes);
        let now = context.front.scheduler().uptime();
        let outcomes = outcomes
            .into_iter()
            .zip(sent)
            .map(|(outcome, sent)| match sent {
                Some(sent) => context.producers.borrow_mut().answered(sent, outcome, now),
                None => outcome,
            });
        let response = respond(&context, shape, outcomes);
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

fn note_sent(context: &Context, partition: (&str, i32), batch: &[u8]) -> Option<Sent> {
    let header = BatchHeader::peek(batch).filter(|header| header.producer().is_some())?;
    let now = context.front.scheduler().uptime();
    context.producers.borrow_mut().sent(partition, &header, now)
}

fn store(
    context: &Context,
    jobs: impl IntoIterator<Item = Job>,
    timeout: Option<Duration>,
) -> Scatter<Produced> {
    let timed = |job: Job| job.map(|(route, prepared)| (route, (prepared, timeout)));
    let produce =
        |partition: Rc<Partition>, (prepared, timeout)| partition.produce_within(prepared, timeout);
    context
        .cluster()
        .scatter(jobs.into_iter().map(timed), produce)
}

/// A write that timed out is still in memory, so its request's room is kept until the disk has it.
fn hold_for_late_writes(
    context: &Context,
    routes: Vec<Option<Route>>,
    outcomes: &[Result<Produced, ApiError>],
) {
    let is_late = |outcome: &Result<_, ApiError>| {
        (outcome.as_ref()).is_err_and(|error| error.code == ErrorCode::RequestTimedOut)
    };
    if !outcomes.iter().any(is_late) {
        return;
    }
    let late = routes
        .into_iter()
        .zip(outcomes)
        .filter(|(_, outcome)| is_late(outcome));
    let jobs = late.filter_map(|(route, _)| Some(Ok((route?, ()))));
    let drained = context
        .cluster()
        .scatter(jobs, |partition, ()| partition.drained().map(Ok));
    let rooms = context.take_rooms();
    context.shard().spawn(async move {
        drained.gather().await;
        drop(rooms);
    });
}

/// How many of the jobs fill a wave, if they come to more than one.
fn first_wave(jobs: &[Job]) -> Option<usize> {
    let mut bytes = 0;
    let is_over = |job: &Job| {
        bytes += job.as_ref().map_or(0, |(_, batch)| batch.size_bytes());
        bytes > WAVE_BYTES
    };
    jobs.iter().position(is_over).map(|count| count.max(1))
}

/// The batches that have markers, each with its place in the request.
fn marked_batches(shape: &Shape, jobs: &[Job]) -> Vec<(usize, PartitionName, Arc<[Marker]>)> {
    let partitions = shape
        .iter()
        .flat_map(|(topic, indexes)| indexes.iter().map(move |&index| (topic, index)));
    let marked = partitions
        .zip(jobs)
        .enumerate()
        .filter_map(|(place, ((topic, index), job))| {
            let markers = job.as_ref().ok()?.1.shared_markers()?;
            let topic = topic.as_str().into();
            Some((place, PartitionName { topic, index }, markers))
        });
    marked.collect()
}

fn check_acks(acks: i16) -> Result<(), ApiError> {
    let invalid = || ApiError::new(ErrorCode::InvalidRequiredAcks, "acks must be -1, 0 or 1");
    (-1..=1).contains(&acks).then_some(()).ok_or_else(invalid)
}

struct Checker<'a> {
    context: &'a Context,
    transactional_id: Option<&'a str>,
    /// The new buffers that the request's batches have been rewritten into.
    grown_bytes: usize,
    /// Whether a batch was refused for that. Checking the rest would only cost time.
    is_overgrown: bool,
    named_records: usize,
}

impl Checker<'_> {
    async fn check(&mut self, topic: &Arc<Topic>, index: i32, batch: Bytes) -> Job {
        let context = self.context;
        let route = context.cluster().route(topic, index)?;
        if self.is_overgrown {
            return Err(self.overgrown());
        }
        let prepared = self.prepare(topic, index, batch).await?;
        if topic.is_internal() {
            let message = format!("Cannot append to internal topic {}", topic.name);
            return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
        }
        if prepared.header().is_transactional() {
            let id = self.transactional_id.ok_or_else(|| {
                let message = "A transactional batch came without a transactional id";
                ApiError::new(ErrorCode::TransactionalIdAuthorizationFailed, message)
            })?;
            context.authorize(Operation::Write, Resource::TransactionalId(id))?;
        }
        Ok((route, prepared))
    }

    async fn prepare(
        &mut self,
        topic: &Arc<Topic>,
        index: i32,
        batch: Bytes,
    ) -> Result<Prepared, ApiError> {
        let context = self.context;
        let (front, limits) = (&context.front, &context.front.config.limits);
        let codec = crate::record::Batch::parse(batch.clone()).map(|batch| batch.header.codec);
        if codec == Ok(Codec::Zstd) && context.version < 7 {
            let message = "zstd needs Produce v7 or later";
            return Err(ApiError::new(
                ErrorCode::UnsupportedCompressionType,
                message,
            ));
        }
        let may_delete = context.may(Operation::Delete, Resource::Topic(&topic.name));
        let now_ms = front.scheduler().now_ms();
        let check_within = |max_inflated_bytes| {
            let (topic, batch) = (topic.clone(), batch.clone());
            move || {
                let intake = Intake {
                    name: &topic.partition_name(index),
                    partition_count: topic.partitions.len(),
                    config: &topic.log_config,
                    internal: topic.is_internal(),
                    may_delete,
                    now_ms,
                    max_inflated_bytes,
                };
                prepare(batch, &intake)
            }
        };
        // Each further try has more memory, and runs on a thread that the kernel can interrupt.
        let most = limits.max_inflated_bytes;
        let of_shard = front.memory.inflated_bytes().min(most);
        let may_inflate = codec.is_ok_and(|codec| codec != Codec::None)
            && batch.len() <= topic.log_config.max_message_bytes;
        let needs_more = |outcome: &Result<_, _>, tried| {
            may_inflate && tried < most && outcome.as_ref().is_err_and(is_too_large)
        };
        let first_limit = ON_SHARD_BYTES.min(of_shard);
        let on_shard = (batch.len() <= ON_SHARD_BYTES).then(|| check_within(first_limit)());
        let mut outcome = match on_shard {
            Some(outcome) if !needs_more(&outcome, first_limit) => outcome,
            _ => {
                let _turn = front.checking.take().await;
                check_off_shard(check_within(of_shard)).await
            }
        };
        if needs_more(&outcome, of_shard) {
            let _turn = self.turn().await;
            outcome = check_off_shard(check_within(most)).await;
        }
        let prepared = outcome.map_err(|mut error| {
            if error.code == ErrorCode::TopicAuthorizationFailed {
                context.audit_denial(Operation::Delete, Resource::Topic(&topic.name));
            }
            let room = MAX_NAMED_RECORDS.saturating_sub(self.named_records);
            error.records = error.records.iter().copied().take(room.max(1)).collect();
            self.named_records += error.records.len();
            error
        })?;
        self.count_growth(prepared.held_bytes().saturating_sub(batch.len()))
            .await?;
        Ok(prepared)
    }

    /// Markers take more room read than written, and so do batches that a topic stores in a weaker codec.
    async fn count_growth(&mut self, bytes: usize) -> Result<(), ApiError> {
        if bytes == 0 {
            return Ok(());
        }
        let (context, front) = (self.context, &self.context.front);
        if self.grown_bytes + bytes > front.config.limits.max_inflated_bytes {
            self.is_overgrown = true;
            return Err(self.overgrown());
        }
        self.grown_bytes += bytes;
        context.hold(Room::Reserved(front.memory.large_requests.charge(bytes)));
        if self.grown_bytes > front.memory.inflated_bytes()
            && let Some(turn) = self.turn().await
        {
            context.hold(Room::Oversize(turn));
        }
        Ok(())
    }

    fn overgrown(&self) -> ApiError {
        let limit = self.context.front.config.limits.max_inflated_bytes;
        let message =
            format!("The request's batches and markers grow by more than {limit} bytes in all");
        ApiError::new(ErrorCode::MessageTooLarge, message)
    }

    /// The process's turn, unless the request has it already.
    async fn turn(&self) -> Option<OversizeTurn> {
        match self.context.holds_oversize_turn() {
            true => None,
            false => Some(OversizeTurn::take(&self.context.front).await),
        }
    }
}

async fn check_off_shard(
    check: impl FnOnce() -> Result<Prepared, ApiError> + Send + 'static,
) -> Result<Prepared, ApiError> {
    off_shard(|| Ok(check())).await.unwrap_or_else(|error| {
        let message = format!("The broker cannot start a thread to check a large batch: {error}");
        Err(ApiError::new(ErrorCode::KafkaStorageError, message))
    })
}

fn is_too_large(error: &ApiError) -> bool {
    error.code == ErrorCode::MessageTooLarge
}

fn respond(
    context: &Context,
    shape: Shape,
    mut outcomes: impl Iterator<Item = Result<Produced, ApiError>>,
) -> ProduceResponse {
    let topics = shape.into_iter().map(|(name, indexes)| {
        let partitions = indexes.into_iter().zip(&mut outcomes);
        let partitions = partitions.map(|(index, outcome)| match outcome {
            Ok(produced) => PartitionProduceResponse::default()
                .with_index(index)
                .with_base_offset(produced.base_offset.0)
                .with_log_append_time_ms(produced.log_append_time.unwrap_or(-1))
                .with_log_start_offset(produced.log_start.0),
            Err(error) => refusal(context, &name, index, error),
        });
        TopicProduceResponse::default()
            .with_partition_responses(partitions.collect())
            .with_name(name)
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
    let front = &context.front;
    if error.code != ErrorCode::NotLeaderOrFollower
        && let Some(skipped) = front.refusal_log.admit(front.scheduler().uptime())
    {
        let (topic, client) = (Excerpt(topic), Excerpt(&context.client_id));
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

/// Versions 0 to 2 carry the formats that Kafka 4 removed, and `kafka-protocol` has no schema for
/// them. A request is that of version 3 without its transactional id.
async fn refuse_old_version(context: &Context, body: Bytes) -> Result<Reply, Close> {
    let message = "Produce v0 to v2 use record formats that are not supported; upgrade the client";
    if body.len() > MAX_OLD_REQUEST_BYTES {
        return Err(Close::Refused(message.into()));
    }
    let body = [&(-1i16).to_be_bytes(), &body[..]].concat();
    let request: ProduceRequest = context.decode(body.into(), 3).await?;
    if request.acks == 0 {
        return Err(Close::Refused(message.into()));
    }
    let mut out = Vec::new();
    out.put_i32(request.topic_data.len() as i32);
    for topic in &request.topic_data {
        out.put_i16(topic.name.len() as i16);
        out.put_slice(topic.name.as_bytes());
        out.put_i32(topic.partition_data.len() as i32);
        for partition in &topic.partition_data {
            let error = ApiError::new(ErrorCode::UnsupportedVersion, message);
            let response = refusal(context, &topic.name, partition.index, error);
            out.put_i32(response.index);
            out.put_i16(response.error_code);
            out.put_i64(response.base_offset);
            if context.version == 2 {
                out.put_i64(response.log_append_time_ms);
            }
        }
    }
    if context.version >= 1 {
        let throttle_time_ms = 0;
        out.put_i32(throttle_time_ms);
    }
    let mut frame = context.start_frame(out.len(), out.len())?;
    frame.put_slice(&out);
    Ok(context.reply_with(frame))
}
