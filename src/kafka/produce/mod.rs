//! Produce: batches are checked on the connection's shard, and stored on their partitions'.

mod check;
mod old_versions;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use kafka_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};
use smallvec::SmallVec;

use self::check::Checker;
use super::bulk::WAVE;
use super::outlet::Answer;
use super::transport::Close;
use super::{Context, text};
use crate::cluster::{Route, Scatter};
use crate::lifetime::Marker;
use crate::model::{ApiError, ErrorCode, Excerpt, PartitionName};
use crate::partition::{Partition, Prepared, Produced, Sent};
use crate::record::BatchHeader;
use crate::security::Operation;

/// How much of an oversize request is being written at a time.
const WAVE_BYTES: usize = 8 << 20;
/// Kafka answers a write that needs no other broker whatever the timeout, and so does any healthy disk in this time.
const LEAST_TIMEOUT: Duration = Duration::from_millis(500);

/// A batch and where it goes, or why it is refused.
type Job = Result<(Route, Prepared), ApiError>;

/// The topics of a request and their partitions, which the response repeats.
type Shape = Vec<(TopicName, Vec<i32>)>;

/// Checks the request and sends its batches on their way, so that the next request may follow.
pub async fn start(context: Context, body: Bytes) -> Result<Answer, Close> {
    if context.version < 3 {
        let reply = old_versions::refuse(&context, body).await?;
        return Ok(Box::pin(async { Ok(Some(reply)) }));
    }
    let request: ProduceRequest = context.decode(body, context.version).await?;
    let transactional_id = request.transactional_id.as_ref().map(|id| id.as_str());
    let mut checker = Checker::new(&context, transactional_id);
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
    let (mut jobs, mut writes) = (jobs.into_iter(), SmallVec::<[_; 1]>::new());
    while jobs.len() > 0 {
        writes.push(store(&context, jobs.by_ref().take(WAVE), timeout));
        if jobs.len() > 0 {
            context.pace().await;
        }
    }
    let acks = request.acks;
    Ok(Box::pin(async move {
        for wave in writes {
            outcomes.extend(wave.gather().await);
        }
        for (place, partition, markers) in marked {
            if let Some(Ok(produced)) = outcomes.get(place) {
                context.service().audit_markers(
                    &context.caller,
                    &partition,
                    &markers,
                    produced.base_offset,
                );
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
