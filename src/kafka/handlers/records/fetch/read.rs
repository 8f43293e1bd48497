//! The part of a fetch that runs on the partitions' shard.

use std::rc::Rc;
use std::sync::Arc;

use futures_util::future::select_all;

use super::Outcome;
use crate::kafka::Server;
use crate::model::{Offset, PartitionKey};
use crate::partition::{FetchQuery, Fetched, Partitions, Watermarks};
use crate::runtime::Pacer;
use crate::service::check_leader_epoch;

/// An ordinary fetch has fewer, and is never interrupted.
const ASKS_PER_SLICE: usize = 256;

/// What is asked of one partition.
pub struct Ask {
    pub key: PartitionKey,
    pub offset: Offset,
    pub max_bytes: usize,
    pub leader_epoch: i32,
}

/// What is asked of one shard.
pub struct Order {
    pub asks: Arc<[Ask]>,
    /// The first partition with records may pass it by one batch.
    pub max_bytes: usize,
    /// A larger batch is withheld.
    pub max_batch_bytes: usize,
    /// The ask to start at, going round.
    pub first: usize,
    pub committed_only: bool,
}

pub fn nothing(marks: Watermarks) -> Fetched {
    Fetched {
        marks,
        ..Fetched::default()
    }
}

/// Gives an outcome for each ask, in their order.
pub async fn read(server: Rc<Server>, order: Order) -> Vec<Outcome> {
    let (partitions, mut pacer) = (
        server.shard.service::<Partitions>(),
        Pacer::new(server.scheduler()),
    );
    let (before, after) = order.asks.split_at(order.first % order.asks.len());
    let (mut outcomes, mut total) = (Vec::with_capacity(order.asks.len()), 0);
    for ask in after.iter().chain(before) {
        let query = FetchQuery {
            offset: ask.offset,
            max_bytes: ask.max_bytes.min(order.max_bytes.saturating_sub(total)),
            at_least_one: total == 0,
            max_batch_bytes: order.max_batch_bytes,
            committed_only: order.committed_only,
        };
        let outcome = read_one(&partitions, ask, query).await;
        total += outcome
            .as_ref()
            .map_or(0, |it| it.size_bytes + it.withheld_bytes);
        outcomes.push(outcome);
        if outcomes.len() % ASKS_PER_SLICE == 0 {
            pacer.pace().await;
        }
    }
    outcomes.rotate_right(before.len());
    outcomes
}

async fn read_one(partitions: &Partitions, ask: &Ask, query: FetchQuery) -> Outcome {
    let partition = partitions.get(ask.key)?;
    check_leader_epoch(&partition, ask.leader_epoch)?;
    Ok(partition.fetch(query).await?)
}

/// Waits until a partition fails, or its consumer could read past the `seen` end.
pub async fn await_change(partitions: &Partitions, order: &Order, seen: Vec<Offset>) {
    let waits = order.asks.iter().zip(seen).map(|(ask, seen)| {
        Box::pin(async move {
            let Ok(partition) = partitions.get(ask.key) else {
                return;
            };
            let is_changed = || {
                check_leader_epoch(&partition, ask.leader_epoch).is_err()
                    || partition.marks().limit(order.committed_only) != seen
            };
            let changed = partition.changed();
            changed.until(|| is_changed().then_some(())).await;
        })
    });
    select_all(waits).await;
}
