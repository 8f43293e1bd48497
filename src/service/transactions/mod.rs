//! What an idempotent or a transactional producer asks for.

mod describe;
mod implicit;
mod list;

pub(super) use self::implicit::RELAY;
pub use self::list::TransactionFilter;
use super::{Caller, Service, invalid};
use crate::coordinator::CoordinatorError;
use crate::coordinator::transactions::{Init, TransactionError, Transactions};
use crate::model::{ApiError, ErrorCode, OFFSETS_TOPIC, PartitionKey, Producer, is_internal_topic};
use crate::security::{Operation, Resource, ResourceType};

/// A longer name could be sent in a flexible version of Kafka's protocol, and then not be listed in
/// an older one.
const MAX_NAME_BYTES: usize = i16::MAX as usize;

/// Who takes a step of a transaction.
#[derive(Clone, Copy)]
pub struct Transactor<'a> {
    pub id: &'a str,
    pub producer: Producer,
    /// Higher for each later connection to this node. It shows a request that was overtaken.
    pub connection: u64,
}

impl Service {
    /// Gives a producer its id and epoch. `current` is what it says that it has, with -1 for nothing.
    pub async fn init_producer(
        &self,
        caller: &Caller,
        id: Option<&str>,
        current: Producer,
        timeout_ms: i32,
    ) -> Result<Producer, ApiError> {
        match id {
            Some(id) => self.admit_transactional_id(caller, Operation::Write, id)?,
            None if self.may_any(caller, Operation::Write, ResourceType::Topic) => {}
            None => self.authorize(caller, Operation::IdempotentWrite, Resource::Cluster)?,
        }
        if (current.id == -1) != (current.epoch == -1) {
            return Err(invalid("Give both a producer id and an epoch, or neither"));
        }
        let Some(id) = id else {
            let id = self.cluster.new_producer_id().await.map_err(|error| {
                // Clients retry this code, and give up on a storage error.
                ApiError::new(ErrorCode::CoordinatorLoadInProgress, error.to_string())
            })?;
            return Ok(Producer { id, epoch: 0 });
        };
        let init = Init {
            timeout_ms,
            current: (current.id != -1).then_some(current),
        };
        let asked = Transactions::ask(&self.shard, id, async move |at, id| at.init(id, init).await);
        Ok(asked.await?)
    }

    /// Adds all of these topics' partitions to the transaction, or none. Gives each one's outcome,
    /// as a bare code since there may be a great many.
    pub async fn add_partitions(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        topics: impl Iterator<Item = (&str, impl Iterator<Item = i32>)>,
    ) -> impl Iterator<Item = Result<(), ErrorCode>> + 'static {
        let admitted = self.admit_transactional_id(caller, Operation::Write, who.id);
        let admitted = admitted.map_err(|error| error.code);
        let (metadata, mut keys) = (self.cluster.metadata(), Vec::new());
        for (name, indexes) in topics {
            let topic = self.topic(caller, &metadata, Operation::Write, name);
            let topic = admitted.and(match is_internal_topic(name) {
                true => Err(ErrorCode::TopicAuthorizationFailed),
                false => topic.map_err(|error| error.code),
            });
            let key = |index| {
                topic?.placement(index).map_err(|error| error.code)?;
                Ok(topic?.key(index))
            };
            keys.extend(caller.collect(indexes.map(key)).await);
        }
        let outcome = match admitted.and(keys.iter().copied().collect()) {
            Ok(keys) => self.add(who, keys).await.map_err(|error| error.code),
            Err(_) => Err(ErrorCode::OperationNotAttempted),
        };
        keys.into_iter().map(move |key| key.and(outcome))
    }

    /// Lets the transaction commit offsets of this group.
    pub async fn add_offsets(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        group: &str,
    ) -> Result<(), ApiError> {
        let key = self.offsets_partition(caller, who.id, group).await?;
        self.add(who, vec![key]).await
    }

    pub async fn end_transaction(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        commit: bool,
    ) -> Result<(), ApiError> {
        self.admit_transactional_id(caller, Operation::Write, who.id)?;
        let (producer, connection) = (who.producer, who.connection);
        let asked = Transactions::ask(&self.shard, who.id, async move |at, id| {
            at.end(id, producer, commit, connection).await
        });
        Ok(asked.await?)
    }

    /// As [`Self::end_transaction`], but the producer's epoch ends with it, as KIP-890 has it. Gives the next.
    pub async fn end_epoch(
        &self,
        caller: &Caller,
        who: Transactor<'_>,
        commit: bool,
    ) -> Result<Producer, ApiError> {
        self.admit_transactional_id(caller, Operation::Write, who.id)?;
        let producer = who.producer;
        let asked = Transactions::ask(&self.shard, who.id, async move |at, id| {
            at.end_epoch(id, producer, commit).await
        });
        Ok(asked.await?)
    }

    /// Aborts a producer's transaction in some partitions that this node leads, behind its coordinator's back.
    pub async fn force_abort<'a>(
        &self,
        caller: &Caller,
        (producer, coordinator_epoch): (Producer, i32),
        partitions: impl Iterator<Item = (&'a str, i32)>,
    ) -> Vec<Result<(), ApiError>> {
        let allowed = match self.may(caller, Operation::ClusterAction, Resource::Cluster) {
            true => Ok(()),
            false => self.authorize(caller, Operation::Alter, Resource::Cluster),
        };
        let (metadata, partitions) = (self.cluster.metadata(), caller.collect(partitions).await);
        let jobs = partitions.iter().map(|&(name, index)| {
            allowed.clone()?;
            Ok((
                self.cluster.route(metadata.topic(name)?, index)?,
                (producer, coordinator_epoch),
            ))
        });
        let outcomes = self
            .scatter(caller, jobs, |partition, (producer, epoch)| async move {
                // An abort for a producer that is unknown here would only make it known.
                if partition.knows_producer(producer.id)? {
                    partition.end_transaction(producer, false, epoch).await?;
                }
                Ok(())
            })
            .await;
        for ((name, index), _) in partitions.iter().zip(&outcomes).filter(|it| it.1.is_ok()) {
            let detail = format!("producer {} epoch {}", producer.id, producer.epoch);
            self.audit_change(
                caller,
                "abort_transaction",
                format!("{name}-{index}"),
                detail,
            );
            caller.pace().await;
        }
        outcomes
    }

    async fn add(&self, who: Transactor<'_>, keys: Vec<PartitionKey>) -> Result<(), ApiError> {
        let (producer, connection) = (who.producer, who.connection);
        let partitions = (keys, self.cluster.metadata().version);
        let asked = Transactions::ask(&self.shard, who.id, async move |at, id| {
            at.add(id, producer, partitions, connection).await
        });
        Ok(asked.await?)
    }

    /// The partition that has the group's offsets, if the caller may commit them under this id.
    async fn offsets_partition(
        &self,
        caller: &Caller,
        id: &str,
        group: &str,
    ) -> Result<PartitionKey, ApiError> {
        self.admit_transactional_id(caller, Operation::Write, id)?;
        self.authorize(caller, Operation::Read, Resource::Group(group))?;
        if group.len() > MAX_NAME_BYTES {
            let message = "The group's id is too long";
            return Err(ApiError::new(ErrorCode::InvalidGroupId, message));
        }
        let topic = self.cluster.internal_topic(OFFSETS_TOPIC).await;
        let topic = topic.map_err(|_| TransactionError::from(CoordinatorError::Unavailable))?;
        Ok(topic.key(topic.index_for(group)))
    }

    fn admit_transactional_id(
        &self,
        caller: &Caller,
        operation: Operation,
        id: &str,
    ) -> Result<(), ApiError> {
        self.authorize(caller, operation, Resource::TransactionalId(id))?;
        match id.len() {
            1..=MAX_NAME_BYTES => Ok(()),
            _ => Err(invalid("The transactional id is empty or too long")),
        }
    }
}
