//! ShareFetch and ShareAcknowledge.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::share_acknowledge_response::{
    LeaderIdAndEpoch, PartitionData, ShareAcknowledgeTopicResponse,
};
use kafka_protocol::messages::{
    GroupId, ShareAcknowledgeRequest, ShareAcknowledgeResponse, ShareFetchRequest,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::share_reply::{Part, encode};
use crate::coordinator::groups::delivery::{Acknowledgement, Verdict, Worker};
use crate::kafka::Context;
use crate::kafka::handlers::records::fetch::Grant;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::reply::Reply;
use crate::model::{ApiError, Offset, PartitionKey, TopicId};
use crate::service::groups::{ShareFetch, ShareMemory, ShareOutcome, ShareRequest};
use crate::service::invalid;

/// The first and last offset, and a type for all of them or one for each.
type Batch<'a> = (i64, i64, &'a [i8]);

impl ShareMemory for Context {
    type Room = Grant;

    fn release_request(&self) {
        Context::release_request(self);
    }

    async fn grant(&self, wanted_bytes: usize, batch_bytes: usize) -> (Grant, usize) {
        let lanes = &self.server.memory.fetched;
        let batch_bytes = batch_bytes.min(self.server.config.limits.max_batch_bytes);
        let grant = lanes
            .grant_binding(&self.fetch.appetite, wanted_bytes, batch_bytes)
            .await;
        let max_bytes = grant.max_bytes;
        (grant, max_bytes)
    }
}

fn key(topic: Uuid, index: i32) -> PartitionKey {
    let topic = TopicId(topic);
    PartitionKey { topic, index }
}

/// Adds a batch to a partition's acknowledgements, joining neighbours that say the same.
fn add(all: &mut Vec<Acknowledgement>, (first, last, types): Batch) -> Result<(), ApiError> {
    let (start, end) = (Offset(first), Offset(last) + 1);
    if first < 0 || start >= end || all.last().is_some_and(|it| it.offsets.end > start) {
        return Err(invalid(
            "Acknowledgements must be in order, and must not overlap",
        ));
    }
    if types.len() != 1 && types.len() as i64 != end - start {
        return Err(invalid(
            "A batch needs one type of acknowledgement, or one for each offset",
        ));
    }
    let mut at = start;
    for run in types.chunk_by(|a, b| a == b) {
        let verdict = match run[0] {
            0 => Verdict::Gap,
            1 => Verdict::Accept,
            2 => Verdict::Release,
            3 => Verdict::Reject,
            _ => return Err(invalid("The type of an acknowledgement is unknown")),
        };
        let offsets = at..if types.len() == 1 {
            end
        } else {
            at + run.len() as i64
        };
        at = offsets.end;
        match all.last_mut() {
            Some(last) if (last.offsets.end, last.verdict) == (offsets.start, verdict) => {
                last.offsets.end = at
            }
            _ => all.push(Acknowledgement { offsets, verdict }),
        }
    }
    Ok(())
}

/// What both requests have.
async fn read<'a>(
    context: &Context,
    (group, member, session_epoch): (&Option<GroupId>, &Option<StrBytes>, i32),
    named: impl Iterator<Item = (PartitionKey, impl Iterator<Item = Batch<'a>>)>,
) -> Result<ShareRequest, ApiError> {
    let group = group
        .as_ref()
        .ok_or_else(|| invalid("The group id is missing"))?;
    let mut partitions = BTreeMap::new();
    for (key, batches) in named {
        let slot = partitions.entry(key).or_insert(Ok(Vec::new()));
        for batch in batches {
            if let Ok(all) = slot
                && let Err(error) = add(all, batch)
            {
                *slot = Err(error);
            }
            context.pace().await;
        }
        context.pace().await;
    }
    Ok(ShareRequest {
        worker: Worker {
            group: group.as_str().into(),
            member: member.as_deref().unwrap_or_default().into(),
        },
        session_epoch,
        partitions,
        forgotten: Vec::new(),
        fetch: None,
    })
}

/// The partitions of either request, for [`read`].
macro_rules! named {
    ($request:expr) => {
        $request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|partition| {
                let batches = partition.acknowledgement_batches.iter();
                let batches =
                    batches.map(|it| (it.first_offset, it.last_offset, &*it.acknowledge_types));
                (key(topic.topic_id, partition.partition_index), batches)
            })
        })
    };
}

async fn exchange(
    context: &Context,
    request: Result<ShareRequest, ApiError>,
) -> Result<ShareOutcome<Grant>, ApiError> {
    (context.service())
        .share_exchange(&context.caller, &context.share, request?, context)
        .await
}

/// Takes the request, so that its buffer is free while the fetch waits.
async fn read_fetch(
    context: &Context,
    request: ShareFetchRequest,
) -> Result<ShareRequest, ApiError> {
    let session = (
        &request.group_id,
        &request.member_id,
        request.share_session_epoch,
    );
    let common = read(context, session, named!(request)).await?;
    let forgotten = request.forgotten_topics_data.iter();
    let forgotten =
        forgotten.flat_map(|it| it.partitions.iter().map(|index| key(it.topic_id, *index)));
    let count = |number: i32| number.max(0) as usize;
    Ok(ShareRequest {
        forgotten: context.collect(forgotten).await,
        fetch: Some(ShareFetch {
            max_wait: Duration::from_millis(count(request.max_wait_ms) as u64),
            max_bytes: count(request.max_bytes)
                .min(context.server.config.limits.max_fetch_bytes)
                .min(context.fetch_allowance()),
            max_records: count(request.max_records),
        }),
        ..common
    })
}

pub async fn share_fetch(context: &Context, body: Bytes) -> Result<Reply, Close> {
    let request = read_fetch(context, context.decode_bulk(body).await?).await;
    let outcome = exchange(context, request).await;
    let status = context.status(&outcome);
    let (lock_duration, partitions, room) = match outcome {
        Ok(it) => (it.lock_duration, it.partitions, it.room),
        Err(_) => Default::default(),
    };
    let parts = partitions.into_iter().map(|(key, outcome)| Part {
        key,
        status: context.status(&outcome.delivery),
        acknowledgement_status: context.status(&outcome.acknowledged),
        delivery: outcome.delivery.unwrap_or_default(),
    });
    let chunks = encode(&status, lock_duration, &context.collect(parts).await);
    let size = chunks.iter().map(Bytes::len).sum();
    let (lanes, appetite) = (&context.server.memory.fetched, &context.fetch.appetite);
    // The records are locked by now, so they go out even if the lane for large batches is full.
    let mut memory = match room {
        Some(grant) if size <= grant.tolerated_bytes => grant.memory,
        Some(grant) => lanes
            .for_risk(appetite)
            .try_reserve(size)
            .unwrap_or(grant.memory),
        None => lanes.nothing(),
    };
    memory.resize(size);
    appetite.note_ready(size, context.server.scheduler().uptime());
    let head = context.start_frame(size, 0)?.freeze();
    let chunks = std::iter::once(head).chain(chunks).collect();
    Ok(Reply { chunks, memory })
}

pub async fn share_acknowledge(
    context: &Context,
    request: ShareAcknowledgeRequest,
) -> ShareAcknowledgeResponse {
    let session = (
        &request.group_id,
        &request.member_id,
        request.share_session_epoch,
    );
    let outcome = exchange(context, read(context, session, named!(request)).await).await;
    let ((code, message), mut topics) = (
        context.status(&outcome),
        Vec::<ShareAcknowledgeTopicResponse>::new(),
    );
    let no_leader = LeaderIdAndEpoch::default()
        .with_leader_id(-1)
        .with_leader_epoch(-1);
    for (key, outcome) in outcome.into_iter().flat_map(|it| it.partitions) {
        let (code, message) = context.status(&outcome.acknowledged);
        let partition = PartitionData::default()
            .with_partition_index(key.index)
            .with_error_code(code)
            .with_error_message(message)
            .with_current_leader(no_leader.clone());
        match topics.last_mut() {
            Some(topic) if topic.topic_id == key.topic.0 => topic.partitions.push(partition),
            _ => {
                let topic = ShareAcknowledgeTopicResponse::default().with_topic_id(key.topic.0);
                topics.push(topic.with_partitions(vec![partition]));
            }
        }
        context.pace().await;
    }
    ShareAcknowledgeResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_responses(topics)
}
