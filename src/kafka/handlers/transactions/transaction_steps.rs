//! What a producer asks of its coordinator: its id, and the steps of a transaction.

use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
    InitProducerIdResponse, ProducerId,
};

use crate::kafka::Context;
use crate::kafka::server::bulk::merge_mentions;
use crate::model::{ApiError, ErrorCode, Producer};
use crate::service::Transactor;

const NO_PRODUCER: Producer = Producer { id: -1, epoch: -1 };

fn transactor<'a>(
    context: &Context,
    id: &'a str,
    (producer, epoch): (ProducerId, i16),
) -> Transactor<'a> {
    Transactor {
        id,
        producer: Producer {
            id: producer.0,
            epoch,
        },
        connection: context.id,
    }
}

/// Versions before `fenced_since` have no `PRODUCER_FENCED`.
fn code(context: &Context, fenced_since: i16, refusal: Option<ErrorCode>) -> i16 {
    let known = |code| match code {
        ErrorCode::ProducerFenced if context.version < fenced_since => {
            ErrorCode::InvalidProducerEpoch
        }
        code => code,
    };
    refusal.map_or(0, |code| context.refuse(&ApiError::new(known(code), "")))
}

fn refusal<T>(outcome: &Result<T, ApiError>) -> Option<ErrorCode> {
    outcome.as_ref().err().map(|error| error.code)
}

pub async fn init_producer_id(
    context: &Context,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let id = request.transactional_id.as_ref().map(|id| id.as_str());
    let current = Producer {
        id: request.producer_id.0,
        epoch: request.producer_epoch,
    };
    let (service, timeout_ms) = (context.service(), request.transaction_timeout_ms);
    let outcome = service
        .init_producer(&context.caller, id, current, timeout_ms)
        .await;
    let response =
        InitProducerIdResponse::default().with_error_code(code(context, 4, refusal(&outcome)));
    let producer = outcome.unwrap_or(NO_PRODUCER);
    response
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch)
}

pub async fn add_partitions_to_txn(
    context: &Context,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let producer = (
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let who = transactor(context, &request.v3_and_below_transactional_id, producer);
    let asked = request.v3_and_below_topics.into_iter();
    let asked = asked.map(|topic| (topic.name, topic.partitions.into_iter().map(|i| (i, ()))));
    let asked = merge_mentions(context, asked).await;
    let named = asked.iter();
    let named = named.map(|(name, indexes)| (name.as_str(), indexes.iter().map(|it| it.0)));
    let service = context.service();
    let mut outcomes = service.add_partitions(&context.caller, who, named).await;
    let mut topics = Vec::new();
    for (name, indexes) in &asked {
        let partitions = indexes.iter().zip(&mut outcomes);
        let partitions = partitions.map(|((index, ()), outcome)| {
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(*index)
                .with_partition_error_code(code(context, 2, outcome.err()))
        });
        let result = AddPartitionsToTxnTopicResult::default().with_name(name.clone());
        topics.push(result.with_results_by_partition(context.collect(partitions).await));
    }
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics)
}

pub async fn add_offsets_to_txn(
    context: &Context,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let producer = (request.producer_id, request.producer_epoch);
    let who = transactor(context, &request.transactional_id, producer);
    let (service, group) = (context.service(), &request.group_id);
    let outcome = service.add_offsets(&context.caller, who, group).await;
    AddOffsetsToTxnResponse::default().with_error_code(code(context, 2, refusal(&outcome)))
}

pub async fn end_txn(context: &Context, request: EndTxnRequest) -> EndTxnResponse {
    let producer = (request.producer_id, request.producer_epoch);
    let who = transactor(context, &request.transactional_id, producer);
    let (service, commit) = (context.service(), request.committed);
    let outcome = match context.version {
        ..5 => (service.end_transaction(&context.caller, who, commit).await).map(|()| NO_PRODUCER),
        _ => service.end_epoch(&context.caller, who, commit).await,
    };
    let response = EndTxnResponse::default().with_error_code(code(context, 2, refusal(&outcome)));
    let next = outcome.unwrap_or(NO_PRODUCER);
    response
        .with_producer_id(next.id.into())
        .with_producer_epoch(next.epoch)
}
