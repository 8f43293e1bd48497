//! Divides the process's memory between its users.

use anyhow::{Result, ensure};

use crate::kafka::NetworkMemory;
use crate::model::Limits;

const MIB: usize = 1 << 20;
/// The program, its stacks and its metadata.
const PROCESS_BYTES: usize = 20 * MIB;
/// An executor's rings and channels, and the batch that it inflates.
const SHARD_BYTES: usize = 4 * MIB;
const LEAST_SHARE_BYTES: usize = 16 * MIB;

/// What one shard gets.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    pub key_bytes: usize,
    pub cache_bytes: usize,
    pub group_bytes: usize,
    pub transaction_bytes: usize,
    pub network: NetworkMemory,
    /// For entries on their way to other nodes.
    pub peer_bytes: usize,
}

impl Shares {
    /// Sets aside one largest request, and lowers `limits` if that would take over a fifth.
    pub fn split(memory_bytes: u64, shards: usize, limits: &mut Limits) -> Result<Self> {
        let memory = usize::try_from(memory_bytes).unwrap_or(usize::MAX);
        let fixed = PROCESS_BYTES + shards * SHARD_BYTES;
        let least = (fixed + shards * LEAST_SHARE_BYTES) * 5 / 4;
        ensure!(
            memory >= least,
            "{shards} shard(s) need at least {} MiB; raise --memory or lower --shards",
            least.div_ceil(MIB)
        );
        limits.max_request_bytes = limits.max_request_bytes.min(memory / 5);
        limits.max_inflated_bytes = limits.max_inflated_bytes.min(memory / 5);
        let oversize = limits.max_request_bytes.max(limits.max_inflated_bytes);
        let percent = (memory - fixed - oversize) / shards / 100;
        // The last 6% is for connections and the allocator's slack.
        Ok(Self {
            key_bytes: 50 * percent,
            peer_bytes: 0,
            cache_bytes: 19 * percent,
            group_bytes: 4 * percent,
            transaction_bytes: 3 * percent,
            network: NetworkMemory {
                bytes: 18 * percent,
            },
        })
    }

    pub fn in_cluster(self) -> Self {
        let peer_bytes = self.key_bytes / 5;
        Self {
            key_bytes: self.key_bytes - peer_bytes,
            peer_bytes,
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_and_one_largest_request_fit_in_the_memory() {
        for (mebibytes, shards) in [(50, 1), (128, 2), (512, 2), (1024, 16), (65_536, 64)] {
            let (memory, mut limits) = (mebibytes * MIB, Limits::default());
            let shares = Shares::split(memory as u64, shards, &mut limits).unwrap();
            let each = shares.key_bytes + shares.cache_bytes + shares.network.bytes + SHARD_BYTES;
            let each = each + shares.group_bytes + shares.transaction_bytes;
            assert!(shards * each + limits.max_request_bytes + PROCESS_BYTES < memory);
            assert_eq!(limits == Limits::default(), mebibytes >= 500);
        }
    }

    #[test]
    fn too_little_memory_says_how_much_is_needed() {
        let error = Shares::split(64 << 20, 2, &mut Limits::default()).unwrap_err();
        assert!(
            error.to_string().contains("need at least 75 MiB"),
            "{error}"
        );
    }
}
