//! OffsetCommit, TxnOffsetCommit and OffsetDelete: the requests that change a group's offsets.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    TxnOffsetCommitRequest, TxnOffsetCommitResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::group_membership::identity;
use crate::coordinator::groups::{Commit, CommitRequest, Groups, Identity};
use crate::kafka::Context;
use crate::model::{ErrorCode, Offset, Producer};
use crate::security::{Operation, Resource};

/// In UTF-16 code units, which is how Java counts characters.
const MAX_METADATA_LENGTH: usize = 4096;
/// Each offset's record repeats the group's id. The room of the request covers an id of this size.
const ORDINARY_ID_BYTES: usize = 256;

/// What both kinds of commit say besides their offsets.
struct Committer<'a> {
    group: &'a str,
    /// Whether the client may use the group.
    admitted: Result<(), ErrorCode>,
    identity: Identity,
    generation: i32,
    retention_ms: Option<i64>,
    transaction: Option<Producer>,
}

/// A partition's index, offset, leader epoch and metadata.
type Row<'a> = (i32, i64, i32, &'a Option<StrBytes>);

/// Commits the rows that are valid, all or none. Gives the outcome of each row, in order.
async fn commit<'a>(
    context: &Context,
    committer: Committer<'_>,
    topics: impl Iterator<Item = (&'a str, Vec<Row<'a>>)>,
) -> impl Iterator<Item = Result<(), ErrorCode>> {
    let metadata = context.cluster().metadata();
    let now_ms = context.shard().scheduler().now_ms();
    let (mut checks, mut offsets) = (Vec::new(), BTreeMap::new());
    for (name, rows) in topics {
        let indexes = rows.iter().map(|row| row.0);
        let keys = context.partition_keys(&metadata, Operation::Read, (name, indexes));
        for (key, &(_, offset, leader_epoch, note)) in keys.zip(&rows) {
            let note = note.as_deref().unwrap_or_default();
            let key = committer.admitted.and(key).and_then(|key| {
                let fits = note.encode_utf16().nth(MAX_METADATA_LENGTH).is_none();
                fits.then_some(key).ok_or(ErrorCode::OffsetMetadataTooLarge)
            });
            let commit = || Commit {
                offset: Offset(offset),
                leader_epoch,
                metadata: note.to_owned(),
                committed_ms: now_ms,
                expires_ms: committer.retention_ms.map(|ms| now_ms.saturating_add(ms)),
                topic_seen_in: metadata.version.0,
            };
            checks.push(key.map(|key| _ = offsets.insert(key, commit())));
            context.pace().await;
        }
        context.pace().await;
    }
    let transaction = committer.transaction;
    let request = CommitRequest {
        identity: committer.identity,
        generation: committer.generation,
        offsets: offsets.into_iter().collect(),
    };
    let memory = &context.server.memory;
    let extra_bytes =
        committer.group.len().saturating_sub(ORDINARY_ID_BYTES) * request.offsets.len();
    let mut outcome = Ok(());
    if extra_bytes > memory.inflated_bytes() {
        outcome = Err(ErrorCode::InvalidCommitOffsetSize);
    } else if !request.offsets.is_empty() {
        let _overdraft =
            match extra_bytes > committer.group.len() && !context.holds_oversize_permit() {
                true => Some(memory.overdraft.reserve(1).await),
                false => None,
            };
        let ask = Groups::ask(context.shard(), committer.group, async move |at, id| {
            at.commit(id, request, transaction).await
        });
        outcome = ask.await;
    }
    if outcome == Err(ErrorCode::GroupIdNotFound) && context.version < 9 {
        outcome = Err(ErrorCode::IllegalGeneration);
    }
    checks.into_iter().map(move |check| check.and(outcome))
}

pub async fn offset_commit(
    context: &Context,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let committer = Committer {
        group: &request.group_id,
        admitted: context.admit(Operation::Read, Resource::Group(&request.group_id)),
        identity: identity(&request.member_id, &request.group_instance_id),
        generation: request.generation_id_or_member_epoch,
        retention_ms: Some(request.retention_time_ms).filter(|ms| *ms != -1),
        transaction: None,
    };
    let topics = request.topics.iter().map(|topic| {
        let rows = topic.partitions.iter().map(|p| {
            let (epoch, note) = (p.committed_leader_epoch, &p.committed_metadata);
            (p.partition_index, p.committed_offset, epoch, note)
        });
        (topic.name.as_str(), rows.collect())
    });
    let mut outcomes = commit(context, committer, topics).await;
    let mut topics = Vec::new();
    for topic in &request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes);
        let partitions = partitions.map(|(partition, outcome)| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(context.code(&outcome))
        });
        let response = OffsetCommitResponseTopic::default().with_name(topic.name.clone());
        topics.push(response.with_partitions(context.collect(partitions).await));
    }
    OffsetCommitResponse::default().with_topics(topics)
}

pub async fn txn_offset_commit(
    context: &Context,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let transactional_id = Resource::TransactionalId(&request.transactional_id);
    let committer = Committer {
        group: &request.group_id,
        admitted: context
            .admit(Operation::Write, transactional_id)
            .and_then(|()| context.admit_named(Operation::Read, &request.group_id)),
        identity: identity(&request.member_id, &request.group_instance_id),
        generation: request.generation_id,
        retention_ms: None,
        transaction: Some(Producer {
            id: request.producer_id.0,
            epoch: request.producer_epoch,
        }),
    };
    let topics = request.topics.iter().map(|topic| {
        let rows = topic.partitions.iter().map(|p| {
            let (epoch, note) = (p.committed_leader_epoch, &p.committed_metadata);
            (p.partition_index, p.committed_offset, epoch, note)
        });
        (topic.name.as_str(), rows.collect())
    });
    let mut outcomes = commit(context, committer, topics).await;
    let mut topics = Vec::new();
    for topic in &request.topics {
        let partitions = topic.partitions.iter().zip(&mut outcomes);
        let partitions = partitions.map(|(partition, outcome)| {
            let outcome = outcome.map_err(|code| match code {
                // The clients of these versions take this error for a fatal one.
                ErrorCode::CoordinatorLoadInProgress if context.version < 2 => {
                    ErrorCode::CoordinatorNotAvailable
                }
                ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch,
                code => code,
            });
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(context.code(&outcome))
        });
        let response = TxnOffsetCommitResponseTopic::default().with_name(topic.name.clone());
        topics.push(response.with_partitions(context.collect(partitions).await));
    }
    TxnOffsetCommitResponse::default().with_topics(topics)
}

pub async fn offset_delete(
    context: &Context,
    request: OffsetDeleteRequest,
) -> OffsetDeleteResponse {
    let outcome = async {
        context.admit_named(Operation::Delete, &request.group_id)?;
        let metadata = context.cluster().metadata();
        let (mut keys, mut found) = (Vec::new(), BTreeSet::new());
        for topic in &request.topics {
            let indexes = topic.partitions.iter().map(|p| p.partition_index);
            let own = context.partition_keys(&metadata, Operation::Read, (&topic.name, indexes));
            keys.push(
                context
                    .collect(own.inspect(|key| found.extend(key.ok())))
                    .await,
            );
        }
        let found = Vec::from_iter(found);
        let ask = Groups::ask(context.shard(), &request.group_id, async move |at, id| {
            let results = at.delete_offsets(id, &found).await?;
            Ok(BTreeMap::from_iter(found.into_iter().zip(results)))
        });
        let (results, mut topics) = (ask.await?, Vec::new());
        for (topic, keys) in request.topics.iter().zip(keys) {
            let partitions = topic.partitions.iter().zip(keys).map(|(partition, key)| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(context.code(&key.and_then(|key| results[&key])))
            });
            let response = OffsetDeleteResponseTopic::default().with_name(topic.name.clone());
            topics.push(response.with_partitions(context.collect(partitions).await));
        }
        Ok(topics)
    };
    let outcome = outcome.await;
    OffsetDeleteResponse::default()
        .with_error_code(context.code(&outcome))
        .with_topics(outcome.unwrap_or_default())
}
