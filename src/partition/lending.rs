//! Lends the memory of a shard's cache to the rest of the broker.

use super::Partitions;

impl Partitions {
    /// Keeps the cache smaller by this much, until the next call.
    pub fn lend_memory(&self, bytes: usize) {
        self.shared.store.lend_memory(bytes);
    }
}
