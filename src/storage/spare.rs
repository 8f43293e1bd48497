//! A busy log writes its next segment over a file that it has freed.
//!
//! That spares the file system freeing the blocks, allocating them again, and noting their first
//! write. The old bytes are never taken for frames, since the new segment has another salt. They are
//! only ever in the spare file, which recovery removes, or after the end of the open segment, which it cuts off.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use super::segment::SegmentId;
use super::writer::Writer;
use super::{Access, Context, File, Log, Segment, StorageError};
use crate::model::Offset;

/// A log is busy for this long after it has filled a segment.
const BUSY: Duration = Duration::from_secs(20);
/// A smaller file is cheap to free. Tests reuse any.
const LEAST_BYTES: u64 = if cfg!(test) { 100 } else { 16 << 20 };

/// What is left of a freed segment.
#[derive(Clone, Copy)]
pub struct OldBytes {
    /// They hold no record below this.
    pub from: Offset,
    /// An uptime.
    pub since: Duration,
}

/// It has its old name, and already the header of its next segment.
struct Spare {
    path: PathBuf,
    file: Rc<dyn File>,
    size_bytes: u64,
    salt: u32,
}

#[derive(Default)]
pub(super) struct Reuse {
    /// An uptime.
    busy_until: Duration,
    spare: Option<Spare>,
    /// These stay until the bytes are durably gone.
    in_spare: Option<OldBytes>,
    in_open: Option<OldBytes>,
}

impl Log {
    pub fn old_bytes(&self) -> impl Iterator<Item = OldBytes> + use<> {
        let reuse = &self.state.borrow().reuse;
        [reuse.in_spare, reuse.in_open].into_iter().flatten()
    }

    pub(super) fn note_full_segment(&self) {
        self.state.borrow_mut().reuse.busy_until = self.store.scheduler.uptime() + BUSY;
    }

    /// Makes a retired segment's file the spare, if that is worth it. Otherwise the caller removes it.
    pub(super) async fn keep_as_spare(&self, segment: &Segment) -> Result<bool, StorageError> {
        let (store, path, summary) = (&self.store, &segment.path, segment.summary());
        let is_wanted = || {
            let state = self.state.borrow();
            let is_busy = store.scheduler.uptime() < state.reuse.busy_until;
            is_busy && state.reuse.in_spare.is_none() && state.failure.is_none()
        };
        if !is_wanted()
            || summary.id.generation > 0
            || summary.size_bytes < LEAST_BYTES
            || summary.size_bytes < self.segment_bytes() / 2
        {
            return Ok(false);
        }
        // It may have been removed by a checkpoint that then failed.
        let Ok(file) = store.open(path, Access::Write).await else {
            return Ok(false);
        };
        if file.has_other_names() {
            return Ok(false);
        }
        // The space after its last frame may still be being given back.
        drop(self.quiet().await);
        segment.remove_index(store).await?;
        let size_bytes = file.size().await.on("measure", path)?;
        let salt = summary.salt ^ (store.scheduler.random() as u32).max(1);
        if Writer::write_header(&*file, salt).await.is_err() || !is_wanted() {
            return Ok(false);
        }
        let reuse = &mut self.state.borrow_mut().reuse;
        reuse.spare = Some(Spare {
            path: path.clone(),
            file,
            size_bytes,
            salt,
        });
        reuse.in_spare = Some(OldBytes {
            from: summary.base_offset,
            since: store.scheduler.uptime(),
        });
        Ok(true)
    }

    /// The caller has the turn to write.
    pub(super) async fn start_segment(&self, id: SegmentId) -> Result<Writer, StorageError> {
        let (store, dir) = (&self.store, &self.dir);
        let is_usable = |spare: &mut Spare| !spare.file.has_other_names();
        let Some(spare) = self.state.borrow_mut().reuse.spare.take_if(is_usable) else {
            return Writer::create(store, dir, id).await;
        };
        let renamed = store
            .disk
            .rename(&spare.path, &dir.join(id.file_name()))
            .await;
        renamed.on("rename", &spare.path)?;
        store.sync_dir(dir).await?;
        store.stats.reused_segments.add(1);
        tracing::debug!(path = ?spare.path, "reused a file");
        let reuse = &mut self.state.borrow_mut().reuse;
        reuse.in_open = reuse.in_spare.take();
        let file = (spare.file, spare.size_bytes);
        Ok(Writer::of_empty(dir, id, spare.salt, file))
    }

    /// Must come before the open segment is closed. It fails the log if it cannot be done.
    /// The caller has the turn to write.
    pub(super) async fn cut_off_old_bytes(&self) {
        let has_any = self.state.borrow().reuse.in_open.is_some();
        let Some(mut writer) = self.state.borrow_mut().writer.take_if(|_| has_any) else {
            return;
        };
        match writer.cut_off_rest(&self.store).await {
            Ok(()) => self.state.borrow_mut().reuse.in_open = None,
            Err(error) => self.fail(error),
        }
        self.state.borrow_mut().writer = Some(writer);
    }

    /// The caller has the turn to write.
    pub(super) async fn remove_spare(&self) -> Result<(), StorageError> {
        let path = (self.state.borrow().reuse.spare.as_ref()).map(|spare| spare.path.clone());
        if let Some(path) = path {
            let removed = async {
                self.store.remove(&path).await?;
                self.store.sync_dir(&self.dir).await
            };
            // Its file may be gone, so it must not be used.
            removed.await.inspect_err(|it| self.fail(it.clone()))?;
            let reuse = &mut self.state.borrow_mut().reuse;
            (reuse.spare, reuse.in_spare) = (None, None);
        }
        Ok(())
    }

    /// Leaves no [`OldBytes`] in any file.
    pub async fn erase_old_bytes(&self) -> Result<(), StorageError> {
        let _turn = self.writing.lock().await;
        self.cut_off_old_bytes().await;
        self.remove_spare().await?;
        self.failure().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::LogIndex;
    use crate::storage::{Rewrite, Seek};
    use crate::testing::simulation::World;
    use crate::testing::simulation::one_log::{DIR, OneLog};

    const OLD_BODY_BYTES: usize = 9000;

    /// Fills a segment with four frames, starts another, and frees the first.
    fn with_spare(world: &World) -> (OneLog, Rc<Log>) {
        let rig = OneLog::new(world);
        let log = rig.open().unwrap();
        log.set_segment_bytes(40_000);
        (0..4).for_each(|_| rig.write(&log, OLD_BODY_BYTES));
        rig.write(&log, 39_800);
        let first = [log.segments()[0].clone()];
        world.block_on(async {
            Rewrite::new(&log, &first).finish().await.unwrap();
            let mut draft = log.draft(log.durable().index);
            draft.reusable_from = Some(Offset(0));
            log.checkpoint(draft, b"state").await.unwrap();
        });
        assert_eq!(log.old_bytes().count(), 1);
        (rig, log)
    }

    /// The size of each segment's file, in order.
    fn sizes(world: &World, rig: &OneLog) -> Vec<u64> {
        world.block_on(async {
            let mut sizes = Vec::new();
            for name in rig.store.list(DIR.as_ref()).await.unwrap() {
                let path = PathBuf::from(DIR).join(&name);
                let file = rig.store.open(&path, Access::Read).await.unwrap();
                sizes.extend(file.size().await.ok().filter(|_| name.ends_with(".seg")));
            }
            sizes
        })
    }

    #[test]
    fn old_frames_are_neither_recovered_nor_kept_wherever_the_power_is_cut() {
        for seed in 0..200 {
            let world = World::new(seed);
            let (mut rig, log) = with_spare(&world);
            rig.append(&log, 500);
            world.run_until(Duration::from_micros(seed * 100), || false);
            let durable = log.durable().index;
            rig.cut_power();
            let log = rig.open().unwrap();
            let last = log.durable().index;
            assert!((durable..=LogIndex(6)).contains(&last), "seed {seed}");
            let mut frames = world.block_on(log.read(Seek::Index(last), 0)).unwrap();
            assert_ne!(frames.next().unwrap().payload.len(), OLD_BODY_BYTES);
            let sizes = sizes(&world, &rig);
            assert_eq!(sizes.len() as u64, last.0 - 4, "seed {seed}");
            assert!(sizes.get(1).is_none_or(|&size| size <= 4096), "seed {seed}");
        }
    }

    #[test]
    fn a_reused_file_loses_its_old_bytes_for_good_before_it_is_closed() {
        for seed in 0..30 {
            let world = World::new(seed);
            let (mut rig, log) = with_spare(&world);
            rig.write(&log, 500);
            assert_eq!(rig.store.stats.reused_segments.get(), 1);
            assert!(sizes(&world, &rig)[1] > 4 * OLD_BODY_BYTES as u64);
            match seed % 3 {
                0 => world.block_on(log.seal()),
                1 => world.block_on(log.erase_old_bytes()).unwrap(),
                _ => rig.write(&log, 39_800),
            }
            assert_eq!(log.old_bytes().count(), 0);
            rig.cut_power();
            assert_eq!(sizes(&world, &rig)[1], 4096, "seed {seed}");
        }
    }
}
