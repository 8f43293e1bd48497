//! Commits, deletes and expires offsets.

use super::{Entry, Table, Topics};
use crate::coordinator::groups::classic::Subscriptions;
use crate::coordinator::groups::member::Identity;
use crate::coordinator::groups::membership::Membership;
use crate::coordinator::groups::offsets::Commit;
use crate::coordinator::{Now, Write};
use crate::model::{ErrorCode, PartitionKey};
use crate::runtime::Reservation;

/// How long an empty group without offsets can still be listed and described.
const EMPTY_GROUP_RETENTION_MS: i64 = 10 * 60 * 1000;

pub struct CommitRequest {
    pub identity: Identity,
    pub generation: i32,
    pub offsets: Vec<(PartitionKey, Commit)>,
}

impl Table {
    /// How many commits were accepted so far.
    pub fn commits(&self) -> u64 {
        self.commits
    }

    /// The records of a commit, which the caller must write at once, as one batch, and the room that
    /// it must hold for them until then.
    pub fn commit(
        &mut self,
        id: &str,
        request: CommitRequest,
        transactional: bool,
        now: Now,
    ) -> Result<(Vec<Write>, Reservation), ErrorCode> {
        let (identity, generation) = (&request.identity, request.generation);
        let (mut growth, mut entry_bytes) = (0, 0);
        match self.entries.get_mut(id).map(|entry| &mut entry.membership) {
            Some(Membership::Classic(group)) => {
                group.admit_commit(identity, generation, transactional, now)?
            }
            Some(Membership::Modern(group)) => {
                let keys = request.offsets.iter().map(|(key, _)| *key);
                group.admit_commit((identity, generation), keys, transactional)?;
            }
            None if generation < 0 => entry_bytes = Entry::bytes(id),
            None => return Err(ErrorCode::GroupIdNotFound),
        }
        let offsets = self.get(id).map(|(_, offsets)| offsets);
        let bytes = |commit: &Commit| commit.size_bytes() + id.len();
        for (key, commit) in &request.offsets {
            // One transaction may move a known offset when the quota is full, but not any number.
            let offsets = offsets.filter(|it| !(transactional && it.is_pending(*key)));
            let old = offsets.and_then(|offsets| offsets.get(*key));
            growth += bytes(commit).saturating_sub(old.map_or(0, bytes));
        }
        if !self.quota.admits(id, entry_bytes + growth, now.uptime) {
            return Err(ErrorCode::InvalidCommitOffsetSize);
        }
        self.commits += 1;
        self.entry(id).last_commit = self.commits;
        let record = |(key, commit)| self.outbox.offset(id, key, &commit);
        let records = request.offsets.into_iter().map(record).collect();
        Ok((records, self.quota.charge(growth)))
    }

    pub fn delete_offsets(
        &mut self,
        id: &str,
        partitions: &[PartitionKey],
        topics: &impl Topics,
    ) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let entry = self.entries.get(id).filter(|it| !it.membership.is_share());
        let entry = entry.ok_or(ErrorCode::GroupIdNotFound)?;
        let subscriptions = entry.membership.subscriptions();
        if matches!(subscriptions, Subscriptions::Foreign) {
            return Err(ErrorCode::NonEmptyGroup);
        }
        let delete = |&key: &PartitionKey| {
            if is_in_use(&subscriptions, topics.name(key.topic)) {
                return Err(ErrorCode::GroupSubscribedToTopic);
            }
            // One that has its topic's name, if any has.
            if let Some(commit) = entry.offsets.of(key).max_by_key(|it| it.topic.is_some()) {
                self.outbox.delete_offset(id, key, commit);
            }
            Ok(())
        };
        Ok(partitions.iter().map(delete).collect())
    }

    /// Deletes the group's offsets that are too old or whose topic is gone, or the group if it has
    /// nothing left. `replayed_commits` is what [`Table::commits`] gave before the log was last read
    /// to its end.
    pub fn expire_offsets(
        &mut self,
        id: &str,
        replayed_commits: u64,
        topics: &impl Topics,
        now: Now,
    ) {
        self.expire_shares(id, topics);
        // A tombstone would follow a commit that is on its way, and delete it.
        let entry = self.entries.get(id);
        let Some(entry) = entry.filter(|entry| entry.last_commit <= replayed_commits) else {
            return;
        };
        for (key, commit) in entry.expired_offsets(topics, self.offset_retention_ms, now.wall_ms) {
            self.outbox.delete_offset(id, key, commit);
        }
        let emptied_ms = entry.membership.emptied_ms();
        if entry.membership.is_idle()
            && entry.offsets.is_empty()
            && entry.shares.is_empty()
            && emptied_ms.is_none_or(|at| now.wall_ms - at >= EMPTY_GROUP_RETENTION_MS)
        {
            self.remove(id);
        }
    }
}

impl Entry {
    fn expired_offsets(
        &self,
        topics: &impl Topics,
        retention_ms: i64,
        now_ms: i64,
    ) -> Vec<(PartitionKey, &Commit)> {
        let subscriptions = self.membership.subscriptions();
        let emptied_ms = self.membership.emptied_ms();
        let expired = |(key, commit): &(PartitionKey, &Commit)| {
            let Some(name) = topics.name(key.topic) else {
                // Its tombstone would also delete what a transaction has for a new topic of that name.
                return topics.version() > commit.topic_seen_in
                    && !(self.offsets.namesakes(*key, commit))
                        .any(|it| self.offsets.is_pending(it));
            };
            let unused_since_ms = commit.committed_ms.max(emptied_ms.unwrap_or(i64::MIN));
            let default_ms = unused_since_ms.saturating_add(retention_ms);
            commit.expires_ms.unwrap_or(default_ms) <= now_ms
                && !is_in_use(&subscriptions, Some(name))
                && !self.offsets.is_pending(*key)
        };
        self.offsets.committed().filter(expired).collect()
    }
}

fn is_in_use(subscriptions: &Subscriptions, topic: Option<&str>) -> bool {
    match subscriptions {
        Subscriptions::Known(topics) => topic.is_some_and(|topic| topics.contains(topic)),
        Subscriptions::Unknown | Subscriptions::Foreign => true,
    }
}
