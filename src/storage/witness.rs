//! Proof, kept outside a log's directory, that the log has had frames.
//!
//! A log has no directory until its first write, so without this one whose files are gone would
//! look new, and give out its offsets again. A witness is an empty file, which takes no block. It
//! is made after the first frames are durable, and is durably gone before the last of them goes.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Access, Context, Log, StorageError, Store};

/// The folder beside `root` that holds the witnesses, each with the name of its log's directory.
pub fn witnesses_beside(root: &Path) -> PathBuf {
    root.with_file_name("witnesses")
}

impl Store {
    fn witness_of(&self, dir: &Path) -> PathBuf {
        witnesses_beside(&self.root).join(dir.file_name().unwrap_or_default())
    }

    pub(super) async fn has_witness(&self, dir: &Path) -> Result<bool, StorageError> {
        match self.open(&self.witness_of(dir), Access::Read).await {
            Err(error) if error.is_not_found() => Ok(false),
            opened => opened.map(|_| true),
        }
    }

    pub(super) async fn add_witness(&self, dir: &Path) -> Result<(), StorageError> {
        let folder = witnesses_beside(&self.root);
        if !self.has_witness_folder.get() {
            self.disk.create_dir(&folder).await.on("create", &folder)?;
            self.sync_dir(folder.parent().unwrap_or(&folder)).await?;
            self.has_witness_folder.set(true);
        }
        let made = self.open(&self.witness_of(dir), Access::Create).await;
        made.inspect_err(|_| self.has_witness_folder.set(false))?;
        self.sync_dir(&folder).await
    }

    /// Lets the log in `dir` be new again. This must come before its files are deleted.
    pub async fn remove_witness(&self, dir: &Path) -> Result<(), StorageError> {
        self.remove(&self.witness_of(dir)).await?;
        match self.sync_dir(&witnesses_beside(&self.root)).await {
            Err(error) if error.is_not_found() => Ok(()),
            synced => synced,
        }
    }
}

impl Log {
    /// For a log whose frames are durable. A full disk must still take the entries that free it,
    /// so there the witness waits for a later write.
    pub(super) async fn be_witnessed(&self) -> Result<(), StorageError> {
        match self.store.add_witness(&self.dir).await {
            Ok(()) => self.state.borrow_mut().is_witnessed = true,
            Err(StorageError::Io { cause, .. })
                if [ErrorKind::StorageFull, ErrorKind::QuotaExceeded].contains(&cause.kind()) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::model::LogIndex;
    use crate::testing::simulation::World;
    use crate::testing::simulation::one_log::{DIR, OneLog};

    fn is_damaged(opened: Result<Rc<Log>, StorageError>) -> bool {
        matches!(opened, Err(StorageError::Damaged { .. }))
    }

    #[test]
    fn a_power_cut_at_any_call_is_no_damage_and_a_loss_after_an_acknowledgement_is() {
        for seed in 0..300 {
            let world = World::new(seed);
            let mut rig = OneLog::new(&world);
            let log = rig.open().unwrap();
            let last_call = rig.drive.calls() + seed % 15;
            rig.append(&log, 1);
            world.run_until(std::time::Duration::from_secs(1), || {
                rig.drive.calls() > last_call
            });
            let was_acknowledged = log.durable().index == LogIndex(1);
            assert!(was_acknowledged || seed % 15 < 14);
            rig.cut_power();
            if was_acknowledged {
                rig.remove(DIR);
                assert!(is_damaged(rig.open()), "seed {seed}");
            } else {
                rig.open().unwrap();
            }
        }
    }

    #[test]
    fn a_log_without_a_witness_gets_one_when_it_opens() {
        let world = World::new(1);
        let mut rig = OneLog::new(&world);
        rig.write(&rig.open().unwrap(), 1);
        rig.remove("/data/witnesses");
        rig.cut_power();
        rig.open().unwrap();
        rig.remove(&format!("{DIR}/00000000000000000001-0.seg"));
        assert!(is_damaged(rig.open()));
    }

    #[test]
    fn a_follower_whose_whole_log_is_cut_off_is_new_again() {
        let world = World::new(1);
        let rig = OneLog::new(&world);
        let log = rig.open().unwrap();
        rig.write(&log, 1);
        world.block_on(log.cut_after(LogIndex(0))).unwrap();
        assert_eq!(rig.open().unwrap().durable().index, LogIndex(0));
        rig.write(&log, 1);
        rig.remove(DIR);
        assert!(is_damaged(rig.open()));
    }
}
