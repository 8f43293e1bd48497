//! Under KIP-890 a producer does not add partitions to its transaction: the broker that it writes to does.

use std::collections::BTreeMap;
use std::future::ready;

use crate::cluster::{Route, TransactionRelay};
use crate::coordinator::transactions::Transactions;
use crate::model::{ApiError, ErrorCode, PartitionKey, Producer};
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// Every shard provides it.
pub(in crate::service) const RELAY: TransactionRelay = TransactionRelay(|shard, asked| {
    Box::pin(async move {
        let (producer, partitions) = (asked.producer, (asked.partitions, asked.seen_in));
        // The epoch, and no connection, tells one such transaction from the next.
        let added = Transactions::ask(&shard, &asked.id, async move |at, id| {
            at.add(id, producer, partitions, 0).await
        });
        Ok(added.await?)
    })
});

impl Service {
    /// Adds those of these partitions that are not in their producer's transaction yet. Gives each
    /// one's outcome as a producer is to be told it. The caller has been authorised.
    pub(in crate::service) async fn join_transaction(
        &self,
        caller: &Caller,
        id: &str,
        writes: &[(Route, Producer)],
    ) -> Vec<Result<(), ApiError>> {
        let has_joined = self.scatter(
            caller,
            writes.iter().copied().map(Ok),
            |partition, producer| {
                ready(
                    partition
                        .is_in_transaction(producer)
                        .map_err(ApiError::from),
                )
            },
        );
        let has_joined = has_joined.await;
        let mut missing = BTreeMap::<Producer, Vec<PartitionKey>>::new();
        for (((_, key), producer), _) in writes
            .iter()
            .zip(&has_joined)
            .filter(|it| *it.1 == Ok(false))
        {
            missing.entry(*producer).or_default().push(*key);
        }
        let mut added = BTreeMap::new();
        for (producer, keys) in missing {
            let outcome = self.cluster.add_to_transaction(id, producer, keys).await;
            added.insert(producer, outcome.map_err(for_producer));
        }
        let outcome =
            |((_, producer), has_joined): (&(Route, Producer), Result<bool, ApiError>)| {
                match has_joined? {
                    true => Ok(()),
                    false => added[producer].clone(),
                }
            };
        writes.iter().zip(has_joined).map(outcome).collect()
    }

    /// As [`Self::add_offsets`], on the group's coordinator. A commit that will be refused for all
    /// of its topics begins nothing.
    pub async fn join_with_offsets<'a>(
        &self,
        caller: &Caller,
        (id, producer): (&str, Producer),
        (group, mut topics): (&str, impl Iterator<Item = &'a str>),
    ) -> Result<(), ErrorCode> {
        loop {
            match topics.next() {
                None => return Ok(()),
                Some(name) if self.may(caller, Operation::Read, Resource::Topic(name)) => break,
                Some(_) => caller.pace().await,
            }
        }
        let key = self.offsets_partition(caller, id, group).await;
        let added = self
            .cluster
            .add_to_transaction(id, producer, vec![key.map_err(|it| it.code)?]);
        added.await.map_err(|error| match error.code {
            code if code.is_retriable() => ErrorCode::CoordinatorNotAvailable,
            code => code,
        })
    }
}

/// A producer knows nothing of a coordinator's errors in the answer to a batch.
fn for_producer(error: ApiError) -> ApiError {
    let code = match error.code {
        ErrorCode::ProducerFenced => ErrorCode::InvalidProducerEpoch,
        ErrorCode::ConcurrentTransactions => ErrorCode::NotEnoughReplicas,
        code if code.is_retriable() => ErrorCode::NotEnoughReplicas,
        code => code,
    };
    ApiError::new(
        code,
        format!("cannot add the partition to the transaction: {error}"),
    )
}
