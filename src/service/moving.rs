//! What `whittle mirror` and `whittle backup` ask for: placing records at offsets, and copies of all that is stored.

use std::rc::Rc;

use super::{Caller, RequestMemory, Service};
use crate::cluster::{Change, METADATA_LOG, read_changes};
use crate::model::{
    ApiError, ConfigScope, ErrorCode, FormatLevel, Offset, ShardId, TRANSACTIONS_TOPIC,
    is_internal_topic,
};
use crate::partition::{BackupPart, Partitions, Placing};
use crate::protocol::{BackupMetadata, BackupPullRequest, Placed, Placement};
use crate::record::{BatchError, BatchLimits};
use crate::runtime::off_shard;
use crate::security::{Operation, Resource};

impl Service {
    /// Gives the outcomes in order.
    pub async fn place(
        &self,
        caller: &Caller,
        placements: Vec<Placement>,
        memory: &impl RequestMemory,
    ) -> Vec<Result<Placed, ApiError>> {
        let metadata = self.cluster.metadata();
        let route = |it: &Placement| {
            let topic = self.topic(caller, &metadata, Operation::Alter, &it.topic)?;
            if topic.is_internal() {
                let message = format!("Cannot append to internal topic {}", topic.name);
                return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
            }
            self.cluster.route(topic, it.partition)
        };
        let routes = caller.collect(placements.iter().map(route)).await;
        let allowed = placements
            .iter()
            .zip(&routes)
            .filter(|(_, route)| route.is_ok());
        let allowed = Vec::from_iter(allowed.map(|(placement, _)| placement.clone()));
        let mut checked = self.check_placements(allowed, memory).await.into_iter();
        let jobs = routes.into_iter().map(|route| {
            let (route, placing) = (route?, checked.next().expect("its outcome")?);
            memory.charge(placing.size_bytes());
            Ok((route, placing))
        });
        let outcomes = self
            .scatter(caller, jobs, |partition, placing| async move {
                let dropped_headers = placing.dropped_headers;
                let log_end = partition.place(placing).await?;
                Ok(Placed {
                    log_end,
                    dropped_headers,
                })
            })
            .await;
        for (it, _) in placements
            .iter()
            .zip(&outcomes)
            .filter(|(it, outcome)| outcome.is_ok() && it.end > it.from)
        {
            let partition = format!("{}-{}", it.topic, it.partition);
            self.audit_stream(caller, "mirror", partition, Some(it.from..=it.end - 1));
        }
        outcomes
    }

    /// On a thread of its own, since every batch is inflated.
    async fn check_placements(
        &self,
        placements: Vec<Placement>,
        memory: &impl RequestMemory,
    ) -> Vec<Result<Placing, ApiError>> {
        let check_within = async |inflated_bytes| {
            let whole_bytes = self.config.limits.max_batch_bytes;
            let (placements, count) = (placements.clone(), placements.len());
            let check = move |it: Placement| {
                Placing::check(
                    it.source,
                    (it.from..it.end, it.log_start),
                    it.batches,
                    BatchLimits {
                        inflated_bytes,
                        whole_bytes,
                    },
                )
            };
            let checked = off_shard(move || Ok(Vec::from_iter(placements.into_iter().map(check))));
            checked.await.map_err(|error| (count, error))
        };
        let most = self.config.limits.max_inflated_bytes;
        let turn = self.checking.lock().await;
        let mut checked = check_within(memory.inflated_bytes().min(most)).await;
        drop(turn);
        let is_too_large = |it: &Result<_, _>| matches!(it, Err(BatchError::TooLarge(_)));
        if checked
            .as_ref()
            .is_ok_and(|all| all.iter().any(is_too_large))
        {
            let _oversize = memory.borrow_oversize().await;
            checked = check_within(most).await;
        }
        match checked {
            Ok(all) => all.into_iter().map(|it| Ok(it?)).collect(),
            Err((count, error)) => {
                let message = format!("The broker cannot start a thread to check batches: {error}");
                (0..count)
                    .map(|_| Err(ApiError::new(ErrorCode::KafkaStorageError, message.clone())))
                    .collect()
            }
        }
    }

    /// The topics, users, ACLs and configs. Nothing in it is about a node.
    pub async fn back_up_metadata(&self, caller: &Caller) -> Result<BackupMetadata, ApiError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        self.cluster
            .require_format_level(FormatLevel::SECOND, "A backup")?;
        let read = async |partitions: Rc<Partitions>| {
            let log = partitions.get(METADATA_LOG)?;
            let unreadable =
                |error| ApiError::new(ErrorCode::KafkaStorageError, format!("{error:#}"));
            read_changes(&log, Offset(0)).await.map_err(unreadable)
        };
        let (_, changes) = self.shard.call(ShardId(0), read).await?;
        let metadata = self.cluster.metadata();
        let in_force = metadata.configs.topic_defaults(&self.config.topic_defaults);
        let mut records = Vec::new();
        for mut change in changes {
            match &mut change {
                Change::Topic(topic) if topic.name == TRANSACTIONS_TOPIC => continue,
                Change::Topic(topic) if is_internal_topic(&topic.name) => {}
                // The restored broker may be started without these flags.
                Change::Topic(topic) => topic.config.adopt(&self.config.topic_defaults, &in_force),
                Change::Config(ConfigScope::Broker(_), _) => continue,
                Change::User(..)
                | Change::Acl(_)
                | Change::Config(..)
                | Change::NextProducerId(_) => {}
                _ => continue,
            }
            if let (key, Some(value)) = change.encode() {
                let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
                records.push((text(&key), text(&value)));
            }
            caller.pace().await;
        }
        self.audit_change(
            caller,
            "backup",
            "kafka-cluster",
            "read the topics, users and ACLs".into(),
        );
        Ok(BackupMetadata {
            cluster_id: self.cluster.id(),
            records,
        })
    }

    pub async fn pull_backup(
        &self,
        caller: &Caller,
        asked: BackupPullRequest,
        part_bytes: usize,
    ) -> Result<BackupPart, ApiError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let metadata = self.cluster.metadata();
        let topic = metadata.topic_by_id(asked.partition.topic)?;
        let job = Ok((
            self.cluster.route(topic, asked.partition.index)?,
            (asked, part_bytes),
        ));
        let part = self
            .cluster
            .scatter([job], |partition, (asked, part_bytes)| async move {
                Ok(partition
                    .pull_backup(asked.cursor, part_bytes, asked.is_at_tail)
                    .await?)
            });
        let part = part.gather().await.remove(0)?;
        self.audit_stream(caller, "backup_read", &topic.name, None);
        Ok(part)
    }
}
