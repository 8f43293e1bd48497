//! OffsetCommit, TxnOffsetCommit and OffsetDelete: the requests that change a group's offsets.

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
use crate::kafka::Context;
use crate::model::{ErrorCode, Offset, Producer};
use crate::service::groups::{CommitMemory, Committer, NewOffset};

impl CommitMemory for Context {
    fn overdraft_bytes(&self) -> usize {
        self.server.memory.inflated_bytes()
    }

    async fn overdraw(&self) -> impl Sized {
        match self.holds_oversize_permit() {
            true => None,
            false => Some(self.server.memory.overdraft.reserve(1).await),
        }
    }
}

fn new_offset(
    index: i32,
    offset: i64,
    leader_epoch: i32,
    note: &Option<StrBytes>,
) -> NewOffset<'_> {
    NewOffset {
        index,
        offset: Offset(offset),
        leader_epoch,
        metadata: note.as_deref().unwrap_or_default(),
    }
}

/// Gives the outcome of each offset, in order.
async fn commit<'a>(
    context: &Context,
    committer: Committer<'_>,
    topics: impl Iterator<Item = (&'a str, impl Iterator<Item = NewOffset<'a>>)>,
) -> impl Iterator<Item = Result<(), ErrorCode>> {
    let outcomes = context
        .service()
        .commit_offsets(&context.caller, committer, topics, context);
    outcomes.await.into_iter().map(|outcome| match outcome {
        Err(ErrorCode::GroupIdNotFound) if context.version < 9 => Err(ErrorCode::IllegalGeneration),
        outcome => outcome,
    })
}

pub async fn offset_commit(
    context: &Context,
    request: OffsetCommitRequest,
) -> OffsetCommitResponse {
    let committer = Committer {
        group: &request.group_id,
        identity: identity(&request.member_id, &request.group_instance_id),
        generation: request.generation_id_or_member_epoch,
        retention_ms: Some(request.retention_time_ms).filter(|ms| *ms != -1),
        transaction: None,
    };
    let topics = request.topics.iter().map(|topic| {
        let rows = topic.partitions.iter().map(|p| {
            let (epoch, note) = (p.committed_leader_epoch, &p.committed_metadata);
            new_offset(p.partition_index, p.committed_offset, epoch, note)
        });
        (topic.name.as_str(), rows)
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
    let producer = Producer {
        id: request.producer_id.0,
        epoch: request.producer_epoch,
    };
    let committer = Committer {
        group: &request.group_id,
        identity: identity(&request.member_id, &request.group_instance_id),
        generation: request.generation_id,
        retention_ms: None,
        transaction: Some((&request.transactional_id, producer)),
    };
    let topics = request.topics.iter().map(|topic| {
        let rows = topic.partitions.iter().map(|p| {
            let (epoch, note) = (p.committed_leader_epoch, &p.committed_metadata);
            new_offset(p.partition_index, p.committed_offset, epoch, note)
        });
        (topic.name.as_str(), rows)
    });
    let service = context.service();
    let mut joined = Ok(());
    if context.version >= 5 && service.has_transactions_v2() {
        let transaction = (&**request.transactional_id, producer);
        let names = request.topics.iter().map(|topic| topic.name.as_str());
        joined = service
            .join_with_offsets(&context.caller, transaction, (&request.group_id, names))
            .await;
    }
    let committed = commit(context, committer, topics.filter(|_| joined.is_ok())).await;
    let mut outcomes = committed.chain(std::iter::repeat(joined));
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
        let asked = request.topics.iter().map(|topic| {
            let indexes = topic.partitions.iter().map(|p| p.partition_index);
            (topic.name.as_str(), indexes)
        });
        let deleted = context
            .service()
            .delete_offsets(&context.caller, &request.group_id, asked);
        let (mut outcomes, mut topics) = (deleted.await?.into_iter(), Vec::new());
        for topic in &request.topics {
            let partitions = topic.partitions.iter().zip(&mut outcomes);
            let partitions = partitions.map(|(partition, outcome)| {
                OffsetDeleteResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(context.code(&outcome))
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
