//! The offsets of one group, as a fold over the coordinator's log.
//!
//! They are kept by topic id, so a topic that is created again starts with none.

use std::collections::BTreeMap;

use crate::model::{Offset, PartitionKey};

/// One committed offset.
#[derive(Clone, Debug, PartialEq)]
pub struct Commit {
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
    size_bytes: usize,
}

impl Offsets {
    pub fn put(&mut self, key: PartitionKey, commit: Commit, at: Offset, producer: Option<i64>) {
        self.size_bytes += commit.size_bytes();
        let logged = Logged { at, commit };
        let replaced = match producer {
            Some(producer) => self.pending.insert((key, producer), logged),
            None => self.committed.insert(key, logged),
        };
        self.size_bytes -= replaced.map_or(0, |old| old.commit.size_bytes());
    }

    pub fn remove(&mut self, key: PartitionKey) {
        let writers = self.pending.range((key, i64::MIN)..=(key, i64::MAX));
        for writer in Vec::from_iter(writers.map(|(writer, _)| *writer)) {
            let old = self.pending.remove(&writer);
            self.size_bytes -= old.map_or(0, |old| old.commit.size_bytes());
        }
        if let Some(old) = self.committed.remove(&key) {
            self.size_bytes -= old.commit.size_bytes();
        }
    }

    pub fn end_transaction(&mut self, producer: i64, commit: bool) {
        for (key, logged) in self.take_pending(producer) {
            self.size_bytes -= logged.commit.size_bytes();
            if commit
                && self
                    .committed
                    .get(&key)
                    .is_none_or(|old| old.at < logged.at)
            {
                self.put(key, logged.commit, logged.at, None);
            }
        }
    }

    pub fn get(&self, key: PartitionKey) -> Option<&Commit> {
        self.committed.get(&key).map(|logged| &logged.commit)
    }

    /// Whether an open transaction may yet change this partition's offset.
    pub fn is_pending(&self, key: PartitionKey) -> bool {
        let mut writers = self.pending.range((key, i64::MIN)..=(key, i64::MAX));
        writers.next().is_some()
    }

    pub fn committed(&self) -> impl Iterator<Item = (PartitionKey, &Commit)> {
        self.committed.iter().map(|(key, old)| (*key, &old.commit))
    }

    /// Every partition with a record, committed or not. One may come more than once.
    pub fn keys(&self) -> impl Iterator<Item = PartitionKey> {
        let pending = self.pending.keys().map(|(key, _)| key);
        self.committed.keys().chain(pending).copied()
    }

    pub fn count(&self) -> usize {
        self.committed.len() + self.pending.len()
    }

    pub fn is_empty(&self) -> bool {
        self.committed.is_empty() && self.pending.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    fn take_pending(&mut self, producer: i64) -> Vec<(PartitionKey, Logged)> {
        let keys = self.pending.keys().copied();
        let keys: Vec<_> = keys.filter(|key| key.1 == producer).collect();
        let take = |key: (PartitionKey, i64)| Some((key.0, self.pending.remove(&key)?));
        keys.into_iter().filter_map(take).collect()
    }
}
