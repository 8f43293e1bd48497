//! Asks a partition's leader, or one of its replicas, on whichever node that is.
//!
//! The node that is asked trusts the asker to have authorised the client.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::calls::encode;
use super::wire::{PartitionCall, Request};
use super::{CallError, Cluster, Topic};
use crate::model::{
    ApiError, ErrorCode, FormatLevel, LogIndex, NodeId, Offset, PartitionKey, TopicConfig, TopicId,
};
use crate::partition::{
    BatchValidator, DryRun, Forgotten, KeyQuery, KeyRecords, Partitions, Prepared, WriteError,
    parse_directory_name, prepare,
};
use crate::peer::MAX_CALL_BYTES;
use crate::record::BatchLimits;
use crate::runtime::off_shard;

/// Where a repair keeps the files that it replaces, in the data directory.
pub const ORIGINALS: &str = "originals";
const FEATURE: &str = "A request about one key, a dry run or inspect --why";
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// One partition, and until which uptime to wait for it to have a leader.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub topic: &'a Topic,
    pub index: i32,
    pub deadline: Duration,
}

impl Cluster {
    pub async fn read_key(
        self: &Rc<Self>,
        target: Target<'_>,
        query: KeyQuery,
    ) -> Result<KeyRecords, ApiError> {
        self.ask_leader(target, PartitionCall::ReadKey(query)).await
    }

    pub async fn forget_key(
        self: &Rc<Self>,
        target: Target<'_>,
        key: &[u8],
    ) -> Result<Forgotten, ApiError> {
        let timeout_ms = self.time_left(target).as_millis() as u64;
        let key = key.to_vec();
        self.ask_leader(target, PartitionCall::ForgetKey { key, timeout_ms })
            .await
    }

    pub async fn dry_run(
        self: &Rc<Self>,
        target: Target<'_>,
        config: &TopicConfig,
    ) -> Result<DryRun, ApiError> {
        self.ask_leader(target, PartitionCall::DryRun(config.clone()))
            .await
    }

    pub async fn explain(
        self: &Rc<Self>,
        target: Target<'_>,
        offset: Offset,
    ) -> Result<String, ApiError> {
        self.ask_leader(target, PartitionCall::Explain(offset))
            .await
    }

    /// Gives the first offset. It is sent once, since a second try could store it twice.
    pub async fn append(
        self: &Rc<Self>,
        target: Target<'_>,
        batch: &Bytes,
    ) -> Result<Offset, ApiError> {
        // That a read is answered shows that the partition has a leader which is ready.
        self.ask_leader::<()>(target, PartitionCall::Ping).await?;
        let timeout_ms = self.time_left(target).as_millis() as u64;
        let (batch, deadline) = (batch.to_vec(), Duration::ZERO);
        let call = PartitionCall::Append { batch, timeout_ms };
        let stored: Result<Offset, String> =
            self.ask_leader(Target { deadline, ..target }, call).await?;
        stored.map_err(|conflict| ApiError {
            is_conflict: true,
            ..ApiError::new(ErrorCode::InvalidRecord, conflict)
        })
    }

    /// Has every replica sweep what has ended below an offset, and waits for them. Gives their nodes.
    pub async fn erase(
        self: &Rc<Self>,
        target: Target<'_>,
        below: Offset,
        patience: Duration,
    ) -> Result<Vec<NodeId>, ApiError> {
        let index: LogIndex = self
            .ask_leader(target, PartitionCall::Erase { below })
            .await?;
        let (scheduler, name) = (
            self.shard.scheduler(),
            target.topic.partition_name(target.index),
        );
        let (key, give_up_at) = (
            target.topic.key(target.index),
            scheduler.uptime() + patience,
        );
        let mut erased_on = Vec::new();
        loop {
            // A move may add a replica meanwhile.
            let metadata = self.metadata();
            let placement = metadata.topic_by_id(key.topic)?.placement(key.index)?;
            let Some(&node) = placement
                .holders()
                .iter()
                .find(|it| !erased_on.contains(*it))
            else {
                return Ok(erased_on);
            };
            let request = Request::Partition(key, PartitionCall::HasErased(index));
            let cause = match self.ask(node, placement.slot, request).await {
                Ok(true) => {
                    erased_on.push(node);
                    continue;
                }
                Err(CallError::Unanswered(_)) if !self.is_live(node) => "is away".to_owned(),
                Ok(false) if scheduler.uptime() >= give_up_at => "is still sweeping".to_owned(),
                Err(error) if scheduler.uptime() >= give_up_at => format!("fails: {error}"),
                _ => {
                    scheduler.sleep(RETRY_PAUSE).await;
                    continue;
                }
            };
            let message = format!(
                "the records are hidden, but the replica of {name} on node {node} {cause}; ask again later"
            );
            return Err(ApiError::new(ErrorCode::RequestTimedOut, message));
        }
    }

    /// Fails if a repair has left files of the topic on a node that is up.
    pub async fn check_no_originals(self: &Rc<Self>, topic: &Topic) -> Result<(), ApiError> {
        for node in self.nodes().into_iter().filter(|&node| self.is_live(node)) {
            if self.ask(node, 0, Request::HasOriginals(topic.id)).await? {
                let message = format!(
                    "the records are hidden, but a repair has left old files of {} in {ORIGINALS}/ in the \
                     data directory of node {node}; delete them, and ask again",
                    topic.name
                );
                return Err(ApiError::new(ErrorCode::PolicyViolation, message));
            }
        }
        Ok(())
    }

    /// Checks a batch that did not come through a Kafka connection. It is not compressed.
    pub fn prepare(
        &self,
        topic: &Topic,
        index: i32,
        batch: Bytes,
        may_delete: bool,
    ) -> Result<Prepared, ApiError> {
        let validator = BatchValidator {
            name: &topic.partition_name(index),
            partition_count: topic.partitions.len(),
            config: &topic.log_config,
            internal: topic.is_internal(),
            may_delete,
            now_ms: self.shard.scheduler().now_ms(),
            limits: BatchLimits::inflated(batch.len()),
        };
        prepare(batch, &validator)
    }

    fn time_left(&self, target: Target) -> Duration {
        (target
            .deadline
            .saturating_sub(self.shard.scheduler().uptime()))
        .max(RETRY_PAUSE * 5)
    }

    async fn ask_leader<T: DeserializeOwned>(
        self: &Rc<Self>,
        target: Target<'_>,
        call: PartitionCall,
    ) -> Result<T, ApiError> {
        self.require_format_level(FormatLevel::SECOND, FEATURE)
            .map_err(|error| ApiError::new(ErrorCode::PolicyViolation, error.message))?;
        let (Target { topic, index, .. }, scheduler) = (target, self.shard.scheduler());
        let (key, slot) = (topic.key(index), topic.placement(index)?.slot);
        loop {
            let ask = async {
                let (leader, ..) = self.leader(topic, index)?;
                Ok::<_, ApiError>(
                    self.ask(leader, slot, Request::Partition(key, call.clone()))
                        .await?,
                )
            };
            match ask.await {
                Err(error)
                    if error.code.is_retriable() && error.code != ErrorCode::RequestTimedOut =>
                {
                    self.metadata().topic_by_id(topic.id)?;
                    if scheduler.uptime() >= target.deadline {
                        let message = format!("{}: {error}", topic.partition_name(index));
                        return Err(ApiError::new(error.code, message));
                    }
                    scheduler.sleep(RETRY_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
    }

    /// Runs on the partition's shard.
    pub(super) async fn serve_partition(
        &self,
        key: PartitionKey,
        call: PartitionCall,
    ) -> Result<Vec<u8>, ApiError> {
        let (partition, metadata) = (
            self.shard.service::<Partitions>().get(key)?,
            self.metadata(),
        );
        let millis = Duration::from_millis;
        let reply = match call {
            PartitionCall::LogEnd => encode(Ok(partition.marks().log_end)),
            PartitionCall::Ping => encode(Ok(partition.leader_epoch().map(drop)?)),
            PartitionCall::ReadKey(query) => encode(Ok(partition.read_key(query).await?)),
            PartitionCall::ForgetKey { key, timeout_ms } => {
                encode(Ok(partition.forget_key(key, millis(timeout_ms)).await?))
            }
            PartitionCall::Erase { below } => encode(Ok(partition.erase(below).await?)),
            PartitionCall::HasErased(index) => encode(Ok(partition.has_erased_through(index)?)),
            PartitionCall::Explain(offset) => encode(Ok(partition.explain(offset).await?)),
            PartitionCall::DryRun(config) => {
                let defaults = metadata.configs.topic_defaults(&self.config.topic_defaults);
                encode(Ok(partition.dry_run(&config.resolve(&defaults)?).await?))
            }
            PartitionCall::Append { batch, timeout_ms } => {
                let prepared = self.prepare(
                    metadata.topic_by_id(key.topic)?,
                    key.index,
                    batch.into(),
                    true,
                )?;
                encode(Ok(
                    match partition.produce(prepared, Some(millis(timeout_ms))).await {
                        Err(WriteError::Conflict(conflict)) => Err(conflict.to_string()),
                        outcome => Ok(outcome?.base_offset),
                    },
                ))
            }
        };
        if reply.len() > MAX_CALL_BYTES {
            let message = format!(
                "a record is over the {} MiB that an answer may hold",
                MAX_CALL_BYTES >> 20
            );
            return Err(ApiError::new(ErrorCode::MessageTooLarge, message));
        }
        Ok(reply)
    }

    pub(super) async fn has_originals(&self, topic: TopicId) -> Result<bool, ApiError> {
        let folder = self.config.data_dir.join(ORIGINALS);
        let search = off_shard(move || {
            if !folder.try_exists()? {
                return Ok(false);
            }
            for entry in folder.read_dir()? {
                let name = entry?.file_name();
                let partition = name.to_str().and_then(|it| it.split('.').next());
                if partition
                    .and_then(parse_directory_name)
                    .is_some_and(|it| it.topic == topic)
                {
                    return Ok(true);
                }
            }
            Ok(false)
        });
        let unreadable = |error| format!("cannot list {ORIGINALS}/ in the data directory: {error}");
        (search.await)
            .map_err(|error| ApiError::new(ErrorCode::KafkaStorageError, unreadable(error)))
    }
}
