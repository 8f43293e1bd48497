//! The offsets of one group, as a fold over the coordinator's log.
//!
//! They are kept by topic id, so a topic that is created again starts with none. The log keys them
//! by name, as Kafka's does, so a record also replaces those of earlier topics of its name.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::{Offset, PartitionKey, TopicId};

/// A name, which is held once for its topic, with its slot.
const NAME_BYTES: usize = 384;

/// One committed offset.
#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
    /// `None` only if it was read from a record of the first format.
    pub topic: Option<Arc<str>>,
    pub offset: Offset,
    /// As the client gave it, or -1.
    pub leader_epoch: i32,
    pub metadata: String,
    pub committed_ms: i64,
    /// Old clients may name a retention time of their own.
    pub expires_ms: Option<i64>,
    /// A version of the cluster's metadata that has the topic. Only a later one can show it deleted.
    pub topic_seen_in: i64,
}

impl Commit {
    pub fn size_bytes(&self) -> usize {
        // A B-tree's nodes may be half empty.
        2 * size_of::<(PartitionKey, Logged)>() + self.metadata.len()
    }
}

struct Logged {
    /// Where the record is in the coordinator's log. The later record wins, as in compaction.
    at: Offset,
    commit: Commit,
}

#[derive(Default)]
pub struct Offsets {
    committed: BTreeMap<PartitionKey, Logged>,
    /// Written in transactions that are still open, by partition and producer id.
    pending: BTreeMap<(PartitionKey, i64), Logged>,
    /// The topics that have had each name.
    ids: BTreeMap<Arc<str>, Vec<TopicId>>,
    size_bytes: usize,
}

impl Offsets {
    pub fn put(
        &mut self,
        key: PartitionKey,
        mut commit: Commit,
        at: Offset,
        producer: Option<i64>,
    ) {
        commit.topic = commit.topic.map(|name| self.register(name, key.topic));
        let Some(producer) = producer else {
            return self.settle(key, Logged { at, commit });
        };
        self.size_bytes += commit.size_bytes();
        let replaced = self.pending.insert((key, producer), Logged { at, commit });
        self.release(key.topic, replaced);
    }

    pub fn remove(&mut self, key: PartitionKey) {
        let writers = self.pending.range((key, i64::MIN)..=(key, i64::MAX));
        for writer in Vec::from_iter(writers.map(|(writer, _)| *writer)) {
            let old = self.pending.remove(&writer);
            self.release(key.topic, old);
        }
        let old = self.committed.remove(&key);
        self.release(key.topic, old);
    }

    pub fn remove_named(&mut self, name: &str, index: i32) {
        for topic in self.ids.get(name).cloned().unwrap_or_default() {
            self.remove(PartitionKey { topic, index });
        }
    }

    pub fn end_transaction(&mut self, producer: i64, commit: bool) {
        let writers = self.pending.keys().filter(|key| key.1 == producer);
        for writer @ (key, _) in Vec::from_iter(writers.copied()) {
            match self.pending.remove(&writer) {
                Some(logged) if commit => {
                    self.size_bytes -= logged.commit.size_bytes();
                    self.settle(key, logged);
                }
                aborted => self.release(key.topic, aborted),
            }
        }
    }

    pub fn get(&self, key: PartitionKey) -> Option<&Commit> {
        self.committed.get(&key).map(|logged| &logged.commit)
    }

    /// Whether an open transaction may yet change this partition's offset.
    pub fn is_pending(&self, key: PartitionKey) -> bool {
        self.pending_of(key).next().is_some()
    }

    /// Every record of the partition, committed or not.
    pub fn of(&self, key: PartitionKey) -> impl Iterator<Item = &Commit> {
        self.get(key).into_iter().chain(self.pending_of(key))
    }

    /// The same partition of the other topics that have had this commit's name.
    pub fn namesakes(
        &self,
        key: PartitionKey,
        commit: &Commit,
    ) -> impl Iterator<Item = PartitionKey> {
        let ids = commit.topic.as_ref().and_then(|name| self.ids.get(name));
        let others = ids
            .into_iter()
            .flatten()
            .filter(move |id| **id != key.topic);
        others.map(move |&topic| PartitionKey { topic, ..key })
    }

    pub fn committed(&self) -> impl Iterator<Item = (PartitionKey, &Commit)> {
        self.committed.iter().map(|(key, old)| (*key, &old.commit))
    }

    /// Every record, committed or not.
    pub fn all(&self) -> impl Iterator<Item = (PartitionKey, &Commit)> {
        let pending = self.pending.iter().map(|((key, _), it)| (*key, &it.commit));
        self.committed().chain(pending)
    }

    pub fn count(&self) -> usize {
        self.committed.len() + self.pending.len()
    }

    pub fn is_empty(&self) -> bool {
        self.committed.is_empty() && self.pending.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes + self.ids.len() * NAME_BYTES
    }

    fn pending_of(&self, key: PartitionKey) -> impl Iterator<Item = &Commit> {
        let writers = self.pending.range((key, i64::MIN)..=(key, i64::MAX));
        writers.map(|(_, logged)| &logged.commit)
    }

    /// Makes it the committed offset, unless a later record with its key is.
    fn settle(&mut self, key: PartitionKey, logged: Logged) {
        self.size_bytes += logged.commit.size_bytes();
        let namesakes = Vec::from_iter(self.namesakes(key, &logged.commit));
        let is_later = |key| self.committed.get(key).is_some_and(|it| it.at > logged.at);
        if is_later(&key) || namesakes.iter().any(is_later) {
            return self.release(key.topic, Some(logged));
        }
        let replaced = self.committed.insert(key, logged);
        self.release(key.topic, replaced);
        for key in namesakes {
            let replaced = self.committed.remove(&key);
            self.release(key.topic, replaced);
        }
    }

    /// Gives the copy of the name that the topic's commits share.
    fn register(&mut self, name: Arc<str>, topic: TopicId) -> Arc<str> {
        let entry = self.ids.entry(name);
        let shared = entry.key().clone();
        let ids = entry.or_default();
        if !ids.contains(&topic) {
            ids.push(topic);
        }
        shared
    }

    /// Accounts for a record that is no longer held.
    fn release(&mut self, topic: TopicId, old: Option<Logged>) {
        let Some(Logged { commit, .. }) = old else {
            return;
        };
        self.size_bytes -= commit.size_bytes();
        let [first, last] = [i32::MIN, i32::MAX].map(|index| PartitionKey { topic, index });
        if self.committed.range(first..=last).next().is_none()
            && self
                .pending
                .range((first, i64::MIN)..=(last, i64::MAX))
                .next()
                .is_none()
            && let Some(name) = commit.topic
            && let Some(ids) = self.ids.get_mut(&name)
        {
            ids.retain(|id| *id != topic);
            if ids.is_empty() {
                self.ids.remove(&name);
            }
        }
    }
}
