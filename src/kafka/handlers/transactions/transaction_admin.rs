//! ListTransactions, DescribeTransactions and DescribeProducers.

use std::collections::HashSet;

use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::describe_transactions_response::{
    TopicData, TransactionState as Described,
};
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse, TopicName,
    TransactionalId,
};
use regex_lite::{Regex, RegexBuilder};

use crate::coordinator::transactions::{Phase, Transaction, Transactions};
use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{ErrorCode, PartitionKey};
use crate::partition::ProducerSummary;
use crate::security::{Operation, Resource};

/// Matching takes time in proportion to this, for each byte of each id.
const MAX_PATTERN_BYTES: usize = 16 << 10;

pub async fn list_transactions(
    context: &Context,
    request: ListTransactionsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let states = request.state_filters.iter();
    let unknown = states.filter(|state| !Phase::NAMES.contains(&state.as_str()));
    let outcome = list(context, &request).await;
    let response = ListTransactionsResponse::default()
        .with_error_code(context.code(&outcome))
        .with_unknown_state_filters(unknown.cloned().collect());
    let response = |rows| response.clone().with_transaction_states(rows);
    draft
        .list(response, outcome.unwrap_or_default().into_iter())
        .await
}

async fn list(
    context: &Context,
    request: &ListTransactionsRequest,
) -> Result<Vec<Listed>, ErrorCode> {
    let pattern = request.transactional_id_pattern.as_deref();
    let pattern = pattern.filter(|pattern| !pattern.is_empty());
    let pattern = pattern.map(whole_id_pattern).transpose()?;
    let is_asked = |name: &&str| request.state_filters.iter().any(|state| state == *name);
    let states: Vec<_> = Phase::NAMES.into_iter().filter(is_asked).collect();
    context.pace().await;
    let producers: HashSet<i64> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let all = Transactions::ask_all(context.shard(), |at| {
        let mut found = Vec::new();
        at.for_each(|id, t| found.push((id.to_owned(), t.producer.id, t.phase, t.started_ms)));
        found
    });
    let now_ms = context.shard().scheduler().now_ms();
    let mut listed = Vec::new();
    for (id, producer, phase, started_ms) in all.await? {
        let age_ms = now_ms.saturating_sub(started_ms.unwrap_or(-1));
        if (request.state_filters.is_empty() || states.contains(&phase.name()))
            && (producers.is_empty() || producers.contains(&producer))
            && (request.duration_filter < 0 || age_ms > request.duration_filter)
            && context.may(Operation::Describe, Resource::TransactionalId(&id))
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(&id))
        {
            let row = Listed::default()
                .with_transactional_id(TransactionalId(id.into()))
                .with_producer_id(producer.into())
                .with_transaction_state(phase.name().into());
            listed.push(row);
        }
        context.pace().await;
    }
    Ok(listed)
}

fn whole_id_pattern(pattern: &str) -> Result<Regex, ErrorCode> {
    let build = |pattern: &str| {
        let built = RegexBuilder::new(pattern)
            .size_limit(MAX_PATTERN_BYTES)
            .build();
        built.map_err(|_| ErrorCode::InvalidRegularExpression)
    };
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(ErrorCode::InvalidRegularExpression);
    }
    // It must be valid by itself, or the brackets around it could pair with its own.
    build(pattern)?;
    build(&format!("^(?:{pattern})$"))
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
        let outcome = async {
            context.admit(Operation::Describe, Resource::TransactionalId(id))?;
            Transactions::ask(context.shard(), id, async |at, id| at.describe(id)).await
        };
        let described = match outcome.await {
            Ok(transaction) => describe(context, transaction),
            refusal => Described::default().with_error_code(context.code(&refusal)),
        };
        draft
            .push(&described.with_transactional_id(id.clone()))
            .await?;
    }
    draft.close(rest).await
}

fn describe(context: &Context, transaction: Transaction) -> Described {
    let metadata = context.cluster().metadata();
    let partitions: Vec<PartitionKey> = transaction.partitions.into_iter().collect();
    let runs = partitions.chunk_by(|a, b| a.topic == b.topic);
    let topics = runs.filter_map(|run| {
        let name = &metadata.topic_by_id(run[0].topic).ok()?.name;
        let topic = TopicData::default()
            .with_topic(TopicName(text(name)))
            .with_partitions(run.iter().map(|key| key.index).collect());
        let is_visible = context.may(Operation::Describe, Resource::Topic(name));
        is_visible.then_some(topic)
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
    let (cluster, metadata) = (context.cluster(), context.cluster().metadata());
    let response = |topics| DescribeProducersResponse::default().with_topics(topics);
    let after_topics = draft.open(request.topics.len(), response).await?;
    for asked in request.topics {
        let topic = context.topic(&metadata, Operation::Read, &asked.name);
        let response = TopicResponse::default().with_name(asked.name);
        let response = |partitions| response.clone().with_partitions(partitions);
        let after_partitions = draft.open(asked.partition_indexes.len(), response).await?;
        // One at a time, since any one may have most of the broker's producers.
        for index in asked.partition_indexes {
            let job = topic
                .clone()
                .and_then(|it| Ok((cluster.route(it, index)?, ())));
            let scatter = cluster.scatter([job], |partition, ()| async move {
                partition.leader_epoch().map(|_| partition.producers())
            });
            let outcome = scatter.gather().await.remove(0);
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
