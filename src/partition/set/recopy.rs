//! Has a replica that is damaged, or has diverged from its leader, copy the log again.
//!
//! Its files are not deleted at once, since the others may turn out to be damaged too. They move
//! into a folder of the partition's directory, and the replica opens blank. The folder goes when
//! the new copy is whole, or with the partition.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use super::Slot;
use crate::model::PartitionKey;
use crate::partition::{Partition, directory_name};
use crate::replication::{Fitness, Group};
use crate::storage::{Context, StorageError, Store};

const SET_ASIDE: &str = "set-aside";
/// The folder's name while files are being moved. A start that finds it moves the rest.
const SETTING_ASIDE: &str = "set-aside.new";

/// One replica's, whether or not it is open.
#[derive(Default)]
pub struct Recopy {
    /// Its files are to be set aside before it is next opened.
    is_due: Cell<bool>,
    /// The uptime since which old files are known to be set aside.
    since: Cell<Option<Duration>>,
    is_clearing: Cell<bool>,
}

impl Recopy {
    pub fn is_under_way(&self) -> bool {
        self.is_due.get() || self.since.get().is_some()
    }

    /// Says whether it has begun. Damage to a copy that is still being made is left to the operator.
    pub fn begin(&self) -> bool {
        !self.is_under_way() && !self.is_due.replace(true)
    }

    /// Comes before each opening of the replica, once nothing touches its files.
    pub async fn prepare(&self, store: &Store, key: PartitionKey) -> Result<(), StorageError> {
        let dir = store.root.join(directory_name(key));
        let names = store.list(&dir).await?;
        let has = |name| names.iter().any(|it| it == name);
        let is_due = self.is_due.get() || has(SETTING_ASIDE);
        if is_due {
            set_aside(store, &dir, &names).await?;
        }
        self.is_due.set(false);
        let since = || self.since.get().unwrap_or(store.scheduler.uptime());
        self.since.set((is_due || has(SET_ASIDE)).then(since));
        Ok(())
    }
}

async fn set_aside(store: &Store, dir: &Path, names: &[String]) -> Result<(), StorageError> {
    let rename = async |from: PathBuf, to: PathBuf| {
        let renamed = store.disk.rename(&from, &to).await;
        renamed.on("rename", &from)
    };
    let folder = dir.join(SETTING_ASIDE);
    store.create_dir(&folder).await?;
    store.sync_dir(dir).await?;
    store.remove_witness(dir).await?;
    for name in names.iter().filter(|name| !name.starts_with(SET_ASIDE)) {
        rename(dir.join(name), folder.join(name)).await?;
    }
    store.sync_dir(&folder).await?;
    store.sync_dir(dir).await?;
    // With older files there, these are only a part of a copy.
    match names.iter().any(|name| name == SET_ASIDE) {
        true => store.remove(&folder).await?,
        false => rename(folder, dir.join(SET_ASIDE)).await?,
    }
    store.sync_dir(dir).await
}

impl Slot {
    /// Comes before a replica that was open is opened again.
    pub(super) fn note_divergence(&self) {
        let diverged =
            |it: &Rc<Partition>| it.replica().is_some_and(|it| it.group().has_diverged());
        if let Some(partition) = self.partition().filter(diverged) {
            tracing::error!(
                partition = %partition.core().name,
                end_offset = %partition.marks().log_end,
                "this replica has records that an unclean election gave up; it drops them, and copies the leader's log"
            );
            self.recopy.is_due.set(true);
        }
    }

    /// At each tick of a replica that is open.
    pub(super) fn repair(
        self: &Rc<Self>,
        (partition, group): (&Rc<Partition>, &Group),
        fitness: Fitness,
        now: Duration,
    ) {
        let recopy = &self.recopy;
        if fitness == Fitness::Damaged && group.assurance().may_mend && recopy.begin() {
            tracing::warn!(partition = %partition.core().name, "copying this damaged replica again");
            return partition.core().log.fail(StorageError::Replaced);
        }
        let Some(since) = recopy.since.get() else {
            return;
        };
        let is_whole = !group.is_blank() && fitness <= Fitness::Ailing;
        // The old files may hold records that have ended, and take the room that the copy needs.
        let deadline_ms = partition.core().config().max_compaction_lag_ms.max(0) as u128;
        let is_urgent = now.saturating_sub(since).as_millis() >= deadline_ms
            || partition.core().shared.is_disk_full();
        let is_spare = is_whole || is_urgent && group.assurance().sound_copies >= 2;
        if is_spare && !recopy.is_clearing.replace(true) {
            partition
                .core()
                .spawn(self.clone().clear(partition.clone()));
        }
    }

    async fn clear(self: Rc<Self>, partition: Rc<Partition>) {
        let (store, dir) = (&partition.core().shared.store, partition.core().log.dir());
        let removed = async {
            store.remove(&dir.join(SET_ASIDE)).await?;
            store.sync_dir(dir).await
        };
        match removed.await {
            Ok(()) => {
                tracing::info!(partition = %partition.core().name, "deleted the files that were set aside");
                self.recopy.since.set(None);
            }
            Err(error) => drop(partition.core().complain(error)),
        }
        self.recopy.is_clearing.set(false);
    }
}
