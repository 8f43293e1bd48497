//! Divides the process's memory between its users.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::kafka::{NetworkMemory, Server};
use crate::model::Limits;
use crate::partition::Partitions;
use crate::replication::Backlogs;
use crate::runtime::{IoPool, Shard};
use crate::storage::{lendable_bytes, room_for_logs};

const MIB: usize = 1 << 20;
/// The program, its stacks and its metadata.
const PROCESS_BYTES: usize = 20 * MIB;
/// An executor's rings and channels, and the batch that it inflates.
const SHARD_BYTES: usize = 4 * MIB;
const FIRST_POOL_BYTES: usize = 64 * MIB;
const LEAST_SHARE_BYTES: usize = 16 * MIB;
/// What a partition remembers of a producer, in a table that is at least half full.
const PRODUCER_BYTES: usize = 320;
/// Of a shard's share. Its consumers and its cleaner may hold several of the largest batches at once.
const BATCH_PERCENT: usize = 16;
const CENSUS_INTERVAL: Duration = Duration::from_millis(250);

/// What one shard gets.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    pub key_bytes: usize,
    /// For open partitions, their segments and their buffers. The cache has what they leave.
    pub storage_bytes: usize,
    /// Connections beyond these borrow from the cache.
    pub connection_bytes: usize,
    pub group_bytes: usize,
    pub transaction_bytes: usize,
    pub network: NetworkMemory,
    /// For entries on their way to other nodes.
    pub peer_bytes: usize,
    /// For bringing replicas up to date.
    pub backlog_bytes: usize,
}

impl Shares {
    /// Sets aside one largest request, of a fifth at most, and lowers `limits` to what the shares hold.
    pub fn split(
        memory_bytes: u64,
        shards: usize,
        in_cluster: bool,
        limits: &mut Limits,
    ) -> Result<Self> {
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
        // In a cluster, storage gives 8% to the peers and 6% to the state of Raft groups.
        let (storage, peers) = if in_cluster { (19, 8) } else { (33, 0) };
        let backlog_bytes = (10 * percent).min(Backlogs::MAX_BYTES) * usize::from(in_cluster);
        let key_bytes = 35 * percent - backlog_bytes;
        // What partitions have taken of the cache, keys make up for, with up to half of theirs.
        let borrowed_bytes =
            lendable_bytes(storage * percent).min(key_bytes / 2 + storage * percent / 16);
        limits.max_batch_bytes = limits.max_batch_bytes.min(BATCH_PERCENT * percent);
        let shares = Self {
            key_bytes,
            backlog_bytes,
            storage_bytes: storage * percent,
            peer_bytes: peers * percent,
            connection_bytes: 4 * percent,
            group_bytes: 4 * percent,
            transaction_bytes: 3 * percent,
            network: NetworkMemory {
                bytes: 18 * percent,
                connection_bytes: 4 * percent + borrowed_bytes,
            },
        };
        for (limit, on_each_shard) in [
            (
                &mut limits.max_partitions,
                room_for_logs(shares.storage_bytes),
            ),
            (
                &mut limits.max_connections,
                shares.network.connection_bytes / NetworkMemory::PER_CONNECTION,
            ),
            (&mut limits.max_producers, 3 * percent / PRODUCER_BYTES),
        ] {
            *limit = (*limit).min(on_each_shard * shards);
        }
        Ok(shares)
    }
}

/// Faults in the shard's first buffers. The rest follow as the cache fills, once each, so that
/// an idle broker does not take a third of its memory from the machine.
pub async fn fill_pool(shard: Rc<Shard>) {
    while IoPool::local().is_some_and(|pool| pool.size_bytes() < FIRST_POOL_BYTES && pool.grow()) {
        shard.scheduler().pause().await;
    }
}

/// Runs on shard 0, and has each shard's cache make room for the connections that pass their share.
pub async fn lend_to_connections(shard: Rc<Shard>, shares: Shares) {
    let (server, mut lent) = (shard.service::<Server>(), 0);
    loop {
        shard.scheduler().sleep(CENSUS_INTERVAL).await;
        let used = server.connection_bytes().div_ceil(shard.count());
        let needed = used.saturating_sub(shares.connection_bytes);
        if std::mem::replace(&mut lent, needed) != needed {
            let lend = async move |partitions: Rc<Partitions>| partitions.lend_memory(needed);
            shard.call_all(lend).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(mebibytes: usize, shards: usize, in_cluster: bool) -> (Shares, Limits) {
        let mut limits = Limits::default();
        let shares = Shares::split((mebibytes * MIB) as u64, shards, in_cluster, &mut limits);
        (shares.unwrap(), limits)
    }

    #[test]
    fn the_shares_and_one_largest_request_fit_in_the_memory() {
        for (mebibytes, shards) in [(50, 1), (128, 2), (512, 2), (1024, 16), (65_536, 64)] {
            for in_cluster in [false, true] {
                let (shares, limits) = split(mebibytes, shards, in_cluster);
                let each = shares.key_bytes
                    + shares.backlog_bytes
                    + shares.storage_bytes
                    + shares.network.bytes;
                let each = each + shares.group_bytes + shares.transaction_bytes + shares.peer_bytes;
                let counted =
                    shards * shares.connection_bytes + limits.max_producers * PRODUCER_BYTES;
                let fixed = PROCESS_BYTES + shards * SHARD_BYTES + limits.max_request_bytes;
                assert!(shards * each + counted + fixed <= mebibytes * MIB);
            }
        }
    }

    #[test]
    fn limits_are_lowered_only_as_far_as_memory_needs() {
        for in_cluster in [false, true] {
            assert!((5_000..20_000).contains(&split(512, 2, in_cluster).1.max_partitions));
            assert!((2_000..10_000).contains(&split(200, 2, in_cluster).1.max_connections));
            let lowered = Limits {
                max_batch_bytes: 82_711_664,
                ..Limits::default()
            };
            assert_eq!(split(4096, 8, in_cluster).1, lowered);
            assert_eq!(split(8192, 8, in_cluster).1, Limits::default());
            assert_eq!(split(512, 2, in_cluster).1.max_batch_bytes / MIB, 30);
        }
    }

    #[test]
    fn too_little_memory_says_how_much_is_needed() {
        let error = Shares::split(64 << 20, 2, false, &mut Limits::default()).unwrap_err();
        assert!(
            error.to_string().contains("need at least 75 MiB"),
            "{error}"
        );
    }
}
