//! Judges, at each tick, whether a shard's disk is fit for its replicas to lead.
//!
//! A wait is counted in ticks and not in time, so that a process that was paused does not blame its disk.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use crate::partition::replica::{CONVALESCENCE, HUNG_TICKS};
use crate::partition::shared::Shared;
use crate::replication::Fitness;
use crate::storage::{Access, Aligned, Context, StorageError, Store};

/// A disk to which the shard has written nothing for this many ticks is probed.
const IDLE_TICKS: u32 = 2;
/// It lies beside the partitions' folder, and all shards overwrite its one block.
const PROBE_FILE: &str = "probe";

/// One shard's. Only a node of a cluster looks at it.
#[derive(Default)]
pub struct DiskWatch {
    fitness: Cell<Fitness>,
    /// An uptime.
    ailing_until: Cell<Duration>,
    is_short_of_space: Cell<bool>,
    written_bytes: Cell<u64>,
    idle_ticks: Cell<u32>,
    /// Of the probe that is under way.
    probe_ticks: Cell<Option<u32>>,
    has_probe_failed: Cell<bool>,
}

impl DiskWatch {
    pub fn fitness(&self) -> Fitness {
        self.fitness.get()
    }

    /// `batch_bytes` is the largest batch that any of the shard's topics allows.
    pub fn tick(self: &Rc<Self>, shared: &Shared, batch_bytes: u64, now: Duration) -> Fitness {
        self.probe_if_idle(&shared.store);
        // A produce is refused once its batch would reach into the reserve. It takes more room than
        // that to be well again, so that the lead does not follow each freed segment.
        let margins = 1 + u64::from(self.is_short_of_space.get());
        let reserve = shared.min_free_bytes;
        let needed = reserve.saturating_add(batch_bytes.min(reserve).saturating_mul(margins));
        (self.is_short_of_space).set(shared.store.free_bytes() < needed);

        let (fitness, cause) = match () {
            () if self.probe_ticks.get() >= Some(HUNG_TICKS) => (Fitness::Hung, "does not answer"),
            () if self.has_probe_failed.get() => (Fitness::Ailing, "fails writes"),
            () if self.is_short_of_space.get() => (Fitness::Ailing, "is nearly full"),
            () if now < self.ailing_until.get() => {
                self.fitness.set(Fitness::Ailing);
                return Fitness::Ailing;
            }
            () => (Fitness::Fit, ""),
        };
        if fitness != Fitness::Fit {
            self.ailing_until.set(now + CONVALESCENCE);
        }
        match self.fitness.replace(fitness) {
            before if before < fitness => {
                tracing::warn!("the disk {cause}; this shard hands over what others can lead");
            }
            before if before != fitness && fitness == Fitness::Fit => {
                tracing::info!("the disk is well again");
            }
            _ => {}
        }
        fitness
    }

    fn probe_if_idle(self: &Rc<Self>, store: &Rc<Store>) {
        if let Some(ticks) = self.probe_ticks.get() {
            return self.probe_ticks.set(Some(ticks.saturating_add(1)));
        }
        let written_bytes = store.stats.written_bytes.get();
        let is_idle = self.written_bytes.replace(written_bytes) == written_bytes;
        let is_due = is_idle || self.has_probe_failed.get();
        (self.idle_ticks).update(|ticks| (ticks + 1) * u32::from(is_due));
        if self.idle_ticks.get() < IDLE_TICKS {
            return;
        }
        self.idle_ticks.set(0);
        self.probe_ticks.set(Some(0));
        let (watch, probed) = (self.clone(), store.clone());
        store.scheduler.spawn(Box::pin(async move {
            let outcome = probe(&probed, &probed.root.with_file_name(PROBE_FILE)).await;
            let failure = outcome.err();
            if !watch.has_probe_failed.replace(failure.is_some())
                && let Some(error) = failure
            {
                tracing::error!("{error}");
            }
            watch.probe_ticks.set(None);
        }));
    }
}

async fn probe(store: &Store, path: &Path) -> Result<(), StorageError> {
    let file = match store.open(path, Access::Write).await {
        Err(error) if error.is_not_found() => store.open(path, Access::Create).await?,
        file => file?,
    };
    let written = file.write(0, Aligned::of(&[])).await;
    written.map(drop).on("write", path)
}
