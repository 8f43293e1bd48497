//! Deletes the files of partitions that this node no longer has.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use super::Partitions;
use crate::model::PartitionKey;
use crate::partition::{directory_name, parse_directory_name};
use crate::runtime::{AsyncMutex, Pacer};
use crate::storage::{Context, StorageError, witnesses_beside};

/// Ends the name of a directory that is being deleted.
const CONDEMNED: &str = ".deleted";
const RETRY: Duration = Duration::from_secs(2);

/// The deletions that have failed. Their records have ended, so they cannot wait for a restart.
#[derive(Default)]
pub struct PendingRemovals {
    keys: RefCell<Vec<PartitionKey>>,
    /// An uptime.
    retry_at: Cell<Duration>,
    /// No partition is opened meanwhile, since it may be one of these, moved back.
    pub retrying: AsyncMutex,
}

impl Partitions {
    /// Deletes the directories and witnesses that a crash left behind when their topics were deleted.
    pub async fn remove_strays(&self, is_known: impl Fn(PartitionKey) -> bool) {
        let store = &self.shared.store;
        let mut names = Vec::new();
        for folder in [store.root.clone(), witnesses_beside(&store.root)] {
            let listed = store.list(&folder).await;
            let listed = listed.inspect_err(|error| tracing::warn!("{error}"));
            names.extend(listed.unwrap_or_default());
        }
        names.sort();
        names.dedup();
        let mut pacer = Pacer::new(&store.scheduler);
        for name in names {
            pacer.pace().await;
            let condemned = name.strip_suffix(CONDEMNED).and_then(parse_directory_name);
            match (parse_directory_name(&name), condemned) {
                (Some(key), _) if !is_known(key) => self.delete_files(key).await,
                (_, Some(key)) => {
                    self.note_deletion(key, store.remove(&store.root.join(name)).await)
                }
                _ => {}
            }
        }
    }

    pub(super) async fn delete_files(&self, key: PartitionKey) {
        self.note_deletion(key, self.remove_directory(key).await);
    }

    /// A replica can be moved back here, and must not find half of its old files then.
    async fn remove_directory(&self, key: PartitionKey) -> Result<(), StorageError> {
        let (store, name) = (&self.shared.store, directory_name(key));
        let (dir, condemned) = (store.root.join(&name), store.root.join(name + CONDEMNED));
        store.remove(&condemned).await?;
        if self.slots.borrow().contains_key(&key) {
            return Ok(());
        }
        store.remove_witness(&dir).await?;
        match store.disk.rename(&dir, &condemned).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            // On a disk with no block left, freeing some comes first.
            Err(_) if store.free_bytes() == 0 => return store.remove(&dir).await,
            renamed => renamed.on("rename", &dir)?,
        }
        store.sync_dir(&store.root).await?;
        store.remove(&condemned).await
    }

    fn note_deletion(&self, key: PartitionKey, outcome: Result<(), StorageError>) {
        if let Err(error) = outcome {
            tracing::warn!("{error}; trying again");
            self.pending_removals.keys.borrow_mut().push(key);
            let now = self.shared.scheduler().uptime();
            self.pending_removals.retry_at.set(now + RETRY);
        }
        self.shared.store.measure_free_space();
    }

    pub(super) fn retry_deletions(self: &Rc<Self>) {
        let pending_removals = &self.pending_removals;
        if pending_removals.keys.borrow().is_empty()
            || self.shared.scheduler().uptime() < pending_removals.retry_at.get()
        {
            return;
        }
        let (partitions, keys) = (self.clone(), pending_removals.keys.take());
        self.shared.scheduler().spawn(Box::pin(async move {
            for key in keys {
                let _turn = partitions.pending_removals.retrying.lock().await;
                partitions.delete_files(key).await;
            }
        }));
    }
}
