//! Commits and deletes a group's offsets.

use std::collections::{BTreeMap, BTreeSet};

use super::MAX_NAME_BYTES;
use crate::coordinator::groups::{Commit, CommitRequest, Groups, Identity};
use crate::model::{ErrorCode, Offset, Producer};
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// In UTF-16 code units, which is how Java counts characters.
const MAX_METADATA_LENGTH: usize = 4096;
/// Each offset's record repeats the group's id. The room of the request covers an id of this size.
const ORDINARY_ID_BYTES: usize = 256;

/// What a commit says besides its offsets.
pub struct Committer<'a> {
    pub group: &'a str,
    pub identity: Identity,
    pub generation: i32,
    pub retention_ms: Option<i64>,
    /// The transactional id and its producer, if the commit is part of a transaction.
    pub transaction: Option<(&'a str, Producer)>,
}

pub struct NewOffset<'a> {
    pub index: i32,
    pub offset: Offset,
    pub leader_epoch: i32,
    pub metadata: &'a str,
}

/// What a commit needs of its front end, if its records are larger than its request.
pub trait CommitMemory {
    /// The most by which they may be larger.
    fn overdraft_bytes(&self) -> usize;

    /// Waits for the right to use that. Dropping the result gives the right back.
    async fn overdraw(&self) -> impl Sized;
}

impl Service {
    /// Commits the offsets that are valid, all or none. Gives the outcome of each, in order.
    pub async fn commit_offsets<'a>(
        &self,
        caller: &Caller,
        committer: Committer<'_>,
        topics: impl Iterator<Item = (&'a str, impl Iterator<Item = NewOffset<'a>>)>,
        memory: &impl CommitMemory,
    ) -> Vec<Result<(), ErrorCode>> {
        let admitted = self.admit_committer(caller, &committer);
        let (metadata, now_ms) = (self.cluster.metadata(), self.shard.scheduler().now_ms());
        let (mut outcomes, mut offsets) = (Vec::new(), BTreeMap::new());
        for (name, rows) in topics {
            let find = self.partition_finder(caller, &metadata, Operation::Read, name);
            let shared_name = metadata.topic(name).ok().map(|topic| topic.name.clone());
            for row in rows {
                let key = admitted.and(find(row.index)).and_then(|key| {
                    match row.metadata.encode_utf16().nth(MAX_METADATA_LENGTH) {
                        None => Ok(key),
                        Some(_) => Err(ErrorCode::OffsetMetadataTooLarge),
                    }
                });
                let commit = || Commit {
                    topic: shared_name.clone(),
                    offset: row.offset,
                    leader_epoch: row.leader_epoch,
                    metadata: row.metadata.to_owned(),
                    committed_ms: now_ms,
                    expires_ms: committer.retention_ms.map(|ms| now_ms.saturating_add(ms)),
                    topic_seen_in: metadata.version.0,
                };
                outcomes.push(key.map(|key| _ = offsets.insert(key, commit())));
                caller.pace().await;
            }
            caller.pace().await;
        }
        let request = CommitRequest {
            identity: committer.identity,
            generation: committer.generation,
            offsets: offsets.into_iter().collect(),
        };
        let producer = committer.transaction.map(|(_, producer)| producer);
        let stored = self.store_commit(committer.group, request, producer, memory);
        let stored = stored.await;
        outcomes.iter_mut().for_each(|it| *it = it.and(stored));
        outcomes
    }

    fn admit_committer(&self, caller: &Caller, committer: &Committer) -> Result<(), ErrorCode> {
        let Some((id, _)) = committer.transaction else {
            return self.admit_group(caller, Operation::Read, committer.group);
        };
        let allowed = self.authorize(caller, Operation::Write, Resource::TransactionalId(id));
        allowed.map_err(|error| error.code)?;
        if !(1..=MAX_NAME_BYTES).contains(&id.len()) {
            return Err(ErrorCode::InvalidRequest);
        }
        self.admit_named_group(caller, Operation::Read, committer.group)
    }

    async fn store_commit(
        &self,
        group: &str,
        request: CommitRequest,
        transaction: Option<Producer>,
        memory: &impl CommitMemory,
    ) -> Result<(), ErrorCode> {
        let extra_bytes = group.len().saturating_sub(ORDINARY_ID_BYTES) * request.offsets.len();
        if extra_bytes > memory.overdraft_bytes() {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        if request.offsets.is_empty() {
            return Ok(());
        }
        let _overdraft = match extra_bytes > group.len() {
            true => Some(memory.overdraw().await),
            false => None,
        };
        let ask = Groups::ask(&self.shard, group, async move |at, id| {
            at.commit(id, request, transaction).await
        });
        ask.await
    }

    /// Deletes offsets of topics that the group does not use. Gives the outcome of each, in order.
    pub async fn delete_offsets<'a>(
        &self,
        caller: &Caller,
        group: &str,
        topics: impl Iterator<Item = (&'a str, impl Iterator<Item = i32>)>,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        self.admit_named_group(caller, Operation::Delete, group)?;
        let metadata = self.cluster.metadata();
        let (mut keys, mut found) = (Vec::new(), BTreeSet::new());
        for (name, indexes) in topics {
            let find = self.partition_finder(caller, &metadata, Operation::Read, name);
            let own = indexes.map(find).inspect(|key| found.extend(key.ok()));
            keys.extend(caller.collect(own).await);
        }
        let found = Vec::from_iter(found);
        let ask = Groups::ask(&self.shard, group, async move |at, id| {
            let results = at.delete_offsets(id, &found).await?;
            Ok(BTreeMap::from_iter(found.into_iter().zip(results)))
        });
        let results = ask.await?;
        let outcomes = keys.into_iter().map(|key| results[&key?]);
        Ok(caller.collect(outcomes).await)
    }
}
