//! ListTransactions, DescribeTransactions and DescribeProducers.

use std::collections::HashSet;
use std::sync::Arc;

use crate::model::Producer;
use crate::service::invalid;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{
    TopicData, TransactionState as Described,
};
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse, TopicName,
    TransactionalId, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
};

use crate::coordinator::transactions::{Listing, Phase, Transaction};
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::partition::ProducerSummary;
use crate::service::TransactionFilter;

pub async fn list_transactions(
    context: &Context,
    request: ListTransactionsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let (mut phases, mut unknown) = (Vec::new(), Vec::new());
    for state in &request.state_filters {
        match Phase::NAMES.into_iter().find(|name| state == *name) {
            Some(name) if phases.contains(&name) => {}
            Some(name) => phases.push(name),
            None => unknown.push(state.clone()),
        }
        context.pace().await;
    }
    let mut producer_ids = HashSet::with_capacity(request.producer_id_filters.len());
    for id in &request.producer_id_filters {
        producer_ids.insert(id.0);
        context.pace().await;
    }
    let pattern = request.transactional_id_pattern.as_deref();
    let filter = TransactionFilter {
        phases: Some(phases).filter(|_| !request.state_filters.is_empty()),
        producer_ids: Some(producer_ids).filter(|ids| !ids.is_empty()),
        older_than_ms: Some(request.duration_filter).filter(|ms| *ms >= 0),
        pattern: pattern.filter(|pattern| !pattern.is_empty()),
    };
    let service = context.service();
    let outcome = service.list_transactions(&context.caller, filter).await;
    let response = ListTransactionsResponse::default()
        .with_error_code(context.status(&outcome).0)
        .with_unknown_state_filters(unknown);
    let response = |rows| response.clone().with_transaction_states(rows);
    let row = |listing: Listing| {
        Listed::default()
            .with_transactional_id(TransactionalId(listing.id.into()))
            .with_producer_id(listing.producer_id.into())
            .with_transaction_state(listing.phase.name().into())
    };
    let rows = outcome.unwrap_or_default().into_iter().map(row);
    draft.list(response, rows).await
}

pub async fn describe_transactions(
    context: &Context,
    request: DescribeTransactionsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let response = |states| DescribeTransactionsResponse::default().with_transaction_states(states);
    let rest = draft
        .open(request.transactional_ids.len(), response)
        .await?;
    for id in &request.transactional_ids {
        let outcome = context.service().describe_transaction(&context.caller, id);
        let described = match outcome.await {
            Ok((transaction, topics)) => describe(&transaction, topics),
            Err(error) => Described::default().with_error_code(context.refuse(&error)),
        };
        draft
            .push(&described.with_transactional_id(id.clone()))
            .await?;
    }
    draft.close(rest).await
}

fn describe(transaction: &Transaction, topics: Vec<(Arc<str>, Vec<i32>)>) -> Described {
    let topics = topics.into_iter().map(|(name, indexes)| {
        TopicData::default()
            .with_topic(TopicName(text(&name)))
            .with_partitions(indexes)
    });
    Described::default()
        .with_transaction_state(transaction.phase.name().into())
        .with_transaction_timeout_ms(transaction.timeout_ms)
        .with_transaction_start_time_ms(transaction.started_ms.unwrap_or(-1))
        .with_producer_id(transaction.producer.id.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(topics.collect())
}

pub async fn describe_producers(
    context: &Context,
    request: DescribeProducersRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let (service, metadata) = (context.service(), context.cluster().metadata());
    let response = |topics| DescribeProducersResponse::default().with_topics(topics);
    let after_topics = draft.open(request.topics.len(), response).await?;
    for asked in request.topics {
        let topic = service.topic_of_producers(&context.caller, &metadata, &asked.name);
        let response = TopicResponse::default().with_name(asked.name);
        let response = |partitions| response.clone().with_partitions(partitions);
        let after_partitions = draft.open(asked.partition_indexes.len(), response).await?;
        for index in asked.partition_indexes {
            let outcome = match &topic {
                Ok(topic) => service.describe_producers(topic, index).await,
                Err(error) => Err(error.clone()),
            };
            let (code, message) = context.status(&outcome);
            let response = PartitionResponse::default()
                .with_partition_index(index)
                .with_error_code(code)
                .with_error_message(message);
            let response = |states| response.clone().with_active_producers(states);
            let producers = outcome.unwrap_or_default();
            draft
                .list(response, producers.iter().map(producer_state))
                .await?;
        }
        draft.close(after_partitions).await?;
    }
    draft.close(after_topics).await
}

fn producer_state(summary: &ProducerSummary) -> ProducerState {
    ProducerState::default()
        .with_producer_id(summary.producer.id.into())
        .with_producer_epoch(summary.producer.epoch.into())
        .with_last_sequence(summary.last_sequence)
        .with_last_timestamp(summary.last_timestamp)
        .with_coordinator_epoch(summary.coordinator_epoch)
        .with_current_txn_start_offset(summary.transaction_start.map_or(-1, |offset| offset.0))
}

/// `kafka-transactions.sh abort` sends it. Only a coordinator may commit, and those have their own way.
pub async fn write_txn_markers(
    context: &Context,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let mut results = Vec::new();
    for marker in &request.markers {
        let producer = Producer {
            id: marker.producer_id.0,
            epoch: marker.producer_epoch,
        };
        let aborted = marker.topics.iter().filter(|_| !marker.transaction_result);
        let partitions = aborted.flat_map(|it| {
            it.partition_indexes
                .iter()
                .map(|&index| (it.name.as_str(), index))
        });
        let service = context.service();
        let outcomes = service
            .force_abort(
                &context.caller,
                (producer, marker.coordinator_epoch),
                partitions,
            )
            .await;
        let refused = std::iter::repeat(Err(invalid(
            "Only a transaction's coordinator can commit it",
        )));
        let (mut outcomes, mut topics) = (outcomes.into_iter().chain(refused), Vec::new());
        for topic in &marker.topics {
            let partitions =
                topic
                    .partition_indexes
                    .iter()
                    .zip(&mut outcomes)
                    .map(|(&index, outcome)| {
                        WritableTxnMarkerPartitionResult::default()
                            .with_partition_index(index)
                            .with_error_code(context.status(&outcome).0)
                    });
            let result = WritableTxnMarkerTopicResult::default().with_name(topic.name.clone());
            topics.push(result.with_partitions(context.collect(partitions).await));
        }
        results.push(
            WritableTxnMarkerResult::default()
                .with_producer_id(marker.producer_id)
                .with_topics(topics),
        );
    }
    WriteTxnMarkersResponse::default().with_markers(results)
}
