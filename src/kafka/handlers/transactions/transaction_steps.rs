//! What a transactional producer asks of its coordinator, in the protocol before KIP-890.

use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest, ProducerId,
};

use crate::coordinator::transactions::{Init, Transactions};
use crate::kafka::Context;
use crate::kafka::server::bulk::merge_mentions;
use crate::model::{ErrorCode, OFFSETS_TOPIC, PartitionKey, Producer, is_internal_topic};
use crate::security::{Operation, Resource};

fn producer(ProducerId(id): ProducerId, epoch: i16) -> Producer {
    Producer { id, epoch }
}

/// Versions before `since` have no `PRODUCER_FENCED`.
fn fenced_since(since: i16, context: &Context) -> impl Fn(ErrorCode) -> ErrorCode {
    move |code| match code {
        ErrorCode::ProducerFenced if context.version < since => ErrorCode::InvalidProducerEpoch,
        code => code,
    }
}

/// InitProducerId, when it names a transactional id.
pub async fn init(
    context: &Context,
    id: &str,
    request: &InitProducerIdRequest,
) -> Result<Producer, ErrorCode> {
    context.admit(Operation::Write, Resource::TransactionalId(id))?;
    let current = producer(request.producer_id, request.producer_epoch);
    let init = Init {
        timeout_ms: request.transaction_timeout_ms,
        current: (current.id != -1).then_some(current),
    };
    let ask = Transactions::ask(context.shard(), id, async move |at, id| {
        at.init(id, init).await
    });
    ask.await.map_err(fenced_since(4, context))
}

async fn add(
    context: &Context,
    id: &str,
    producer: Producer,
    partitions: Vec<PartitionKey>,
) -> Result<(), ErrorCode> {
    let (connection, seen_in) = (context.id, context.cluster().metadata().version);
    let ask = Transactions::ask(context.shard(), id, async move |at, id| {
        at.add(id, producer, (partitions, seen_in), connection)
            .await
    });
    ask.await.map_err(fenced_since(2, context))
}

pub async fn add_partitions_to_txn(
    context: &Context,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let id = &request.v3_and_below_transactional_id;
    let producer = producer(
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let admitted = context.admit(Operation::Write, Resource::TransactionalId(id));
    let metadata = context.cluster().metadata();
    let asked = request.v3_and_below_topics.into_iter();
    let asked = asked.map(|topic| (topic.name, topic.partitions.into_iter().map(|i| (i, ()))));
    let asked = merge_mentions(context, asked).await;
    let mut keys = Vec::new();
    for (name, indexes) in &asked {
        let allowed = match is_internal_topic(name) {
            true => admitted.and(Err(ErrorCode::TopicAuthorizationFailed)),
            false => admitted,
        };
        let asked = (name.as_str(), indexes.iter().map(|(index, ())| *index));
        let own = context.partition_keys(&metadata, Operation::Write, asked);
        keys.extend(context.collect(own.map(|key| allowed.and(key))).await);
    }
    let outcome = match admitted.and(keys.iter().copied().collect()) {
        Ok(keys) => add(context, id, producer, keys).await,
        Err(_) => Err(ErrorCode::OperationNotAttempted),
    };
    let mut outcomes = keys.into_iter().map(|key| key.and(outcome));
    let mut topics = Vec::new();
    for (name, indexes) in asked {
        let partitions = indexes.into_iter().zip(&mut outcomes);
        let partitions = partitions.map(|((index, ()), outcome)| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(context.code(&outcome))
        });
        let result = AddPartitionsToTxnTopicResult::default().with_name(name);
        topics.push(result.with_results_by_partition(context.collect(partitions).await));
    }
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics)
}

pub async fn add_offsets_to_txn(
    context: &Context,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let (id, group) = (&request.transactional_id, &request.group_id);
    let outcome = async {
        context.admit(Operation::Write, Resource::TransactionalId(id))?;
        context.admit(Operation::Read, Resource::Group(group))?;
        let topic = context.cluster().internal_topic(OFFSETS_TOPIC).await;
        let topic = topic.map_err(|_| ErrorCode::CoordinatorNotAvailable)?;
        let producer = producer(request.producer_id, request.producer_epoch);
        add(
            context,
            id,
            producer,
            vec![topic.key(topic.index_for(group))],
        )
        .await
    };
    AddOffsetsToTxnResponse::default().with_error_code(context.code(&outcome.await))
}

pub async fn end_txn(context: &Context, request: EndTxnRequest) -> EndTxnResponse {
    let producer = producer(request.producer_id, request.producer_epoch);
    let (id, commit, connection) = (&request.transactional_id, request.committed, context.id);
    let outcome = async {
        context.admit(Operation::Write, Resource::TransactionalId(id))?;
        let ask = Transactions::ask(context.shard(), id, async move |at, id| {
            at.end(id, producer, commit, connection).await
        });
        ask.await.map_err(fenced_since(2, context))
    };
    EndTxnResponse::default().with_error_code(context.code(&outcome.await))
}
