//! What the rest of the broker may know of its clients.

use super::Front;

impl Front {
    /// Of the whole process. Only shard 0 knows it.
    pub fn connection_count(&self) -> usize {
        self.open_connections.get()
    }
}
