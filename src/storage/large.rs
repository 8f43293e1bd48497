//! Buffers that are too large for the budget of reads: big frames, and big records being inflated.
//!
//! Each is counted for as long as anything holds it, on any shard, and the cache makes room for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;

use super::{File, Store};
use crate::runtime::AsyncMutex;

/// A read of batches of Kafka's default size stays below this.
const LEAST_LARGE_BYTES: usize = 3 << 20;
/// A reader may itself hold the buffer that it waits for, so it goes ahead after this long.
const PATIENCE: Duration = Duration::from_millis(250);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct LargeBuffers {
    /// Only this shard raises it. Whichever drops a buffer lowers it.
    held_bytes: Arc<AtomicUsize>,
    queue: AsyncMutex,
}

/// Counts its bytes until it is dropped.
pub struct LargeCharge {
    held_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

struct Charged {
    bytes: Bytes,
    _charge: LargeCharge,
}

impl LargeBuffers {
    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }
}

impl LargeCharge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The charge then lasts as long as any part of the buffer.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Charged {
            bytes,
            _charge: self,
        })
    }
}

impl Drop for LargeCharge {
    fn drop(&mut self) {
        self.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Store {
    /// A large read is not cached, and none is made ahead of its reader.
    pub fn is_large(&self, bytes: usize) -> bool {
        bytes > self.memory.reads.capacity().max(LEAST_LARGE_BYTES)
    }

    /// Takes room from the cache for a buffer that is about to be made, if it is large.
    pub fn charge_large(&self, bytes: usize) -> Option<LargeCharge> {
        self.is_large(bytes).then(|| {
            let held_bytes = self.memory.large.held_bytes.clone();
            held_bytes.fetch_add(bytes, Ordering::Relaxed);
            self.trim_memory();
            LargeCharge { held_bytes, bytes }
        })
    }

    /// A large read first waits for the shard's other large buffers to go.
    pub(super) async fn read(
        &self,
        file: &dyn File,
        position: u64,
        length: usize,
    ) -> std::io::Result<Bytes> {
        let charge = match self.is_large(length) {
            true => Box::pin(self.admit_large(length)).await,
            false => None,
        };
        let bytes = file.read(position, length).await?;
        Ok(match charge {
            Some(charge) => charge.attach(bytes),
            None => bytes,
        })
    }

    async fn admit_large(&self, bytes: usize) -> Option<LargeCharge> {
        let large = &self.memory.large;
        let _first = large.queue.lock().await;
        let deadline = self.scheduler.uptime() + PATIENCE;
        let room = self.memory.room_for_large().saturating_sub(bytes);
        while large.held_bytes() > room && self.scheduler.uptime() < deadline {
            self.scheduler.sleep(POLL_INTERVAL).await;
        }
        self.charge_large(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_util::future::join_all;

    use super::*;
    use crate::model::LogIndex;
    use crate::storage::Seek;
    use crate::testing::simulation::World;
    use crate::testing::simulation::one_log::{DIR, OneLog};

    const FRAME_BYTES: usize = LEAST_LARGE_BYTES + 1;

    #[test]
    fn readers_of_large_frames_take_turns_but_never_wait_for_themselves() {
        let world = World::new(1);
        let mut rig = OneLog::new(&world);
        let open = |rig: &OneLog| [0, 1, 2, 3].map(|n| rig.open_in(&format!("{DIR}{n}")).unwrap());
        (open(&rig).iter()).for_each(|log| rig.write(log, FRAME_BYTES));
        rig.cut_power();
        let (logs, store, most) = (open(&rig), &rig.store, Cell::new(0));
        let held_frames = || store.memory.large.held_bytes() / FRAME_BYTES;
        let read = async |n: usize| logs[n].read(Seek::Index(LogIndex(1)), 0).await.unwrap();
        world.block_on(join_all((0..4).map(async |n| {
            let _frames = read(n).await;
            store.scheduler.sleep(PATIENCE / 10).await;
            most.set(most.get().max(held_frames()));
        })));
        assert_eq!((most.get(), held_frames()), (1, 0));
        let both = world.block_on(async { [read(0).await, read(1).await] });
        assert_eq!(held_frames(), both.len());
    }
}
