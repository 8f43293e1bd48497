//! Opens a log: takes the checkpoint's word for what it covers, and checks every frame after that.
//!
//! Only the last write can be torn, and it was never acknowledged, so it is cut off. Anything
//! unreadable that is known to have been durable is damage, and then no file is changed.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::checkpoint::{self, Manifest};
use super::log::State;
use super::memory::MANY_SEGMENTS;
use super::scan::Scanner;
use super::segment::{self, FIRST_FRAME, SegmentId};
use super::{Access, BLOCK, Context, File, Log, Segment, StorageError, Store, Summary};
use crate::model::LogIndex;
use crate::runtime::Pacer;

impl Log {
    /// Gives the log, and the state in its checkpoint if it has one.
    pub async fn open(
        store: Rc<Store>,
        dir: PathBuf,
    ) -> Result<(Rc<Self>, Option<Vec<u8>>), StorageError> {
        Box::pin(store.replay_journals_once()).await?;
        store.journal.clear_log(&dir).await?;
        let names = store.list(&dir).await?;
        let (manifest, saved) = match names.iter().any(|name| name == checkpoint::FILE_NAME) {
            true => checkpoint::read(&store, &dir)
                .await
                .map(|(m, state)| (m, Some(state)))?,
            false => (Manifest::default(), None),
        };
        let has_dir = !names.is_empty();
        let (mut files, mut pacer) = (Vec::new(), Pacer::new(&store.scheduler));
        for (n, name) in (1..).zip(names) {
            files.extend(SegmentId::parse(&name).map(|id| (id, name)));
            if n % MANY_SEGMENTS == 0 {
                pacer.pace().await;
            }
        }
        if saved.is_none() && files.iter().any(|(id, _)| id.generation > 0) {
            // The first sweep follows a checkpoint, so these are not the leavings of a crash.
            let path = dir.join(checkpoint::FILE_NAME);
            return Err(StorageError::damaged(&path, 0, "the file is missing"));
        }
        let segments = files.iter().filter(|(_, name)| name.ends_with(".seg"));
        if let (Some(first), None) = (manifest.segments.first(), segments.clone().next()) {
            let path = dir.join(first.id.file_name());
            return Err(StorageError::damaged(&path, 0, "the file is missing"));
        }
        let is_newer = |id: &SegmentId| id.generation == 0 && id.first_index > manifest.tip.index;
        let newer: Vec<_> = segments.map(|(id, _)| *id).filter(is_newer).collect();

        let applied = manifest.applied;
        let mut recovery = Recovery::new(&store, &dir, manifest, &mut pacer).await;
        let mut tail = match recovery.state.open_segment().cloned() {
            Some(open) => Some(recovery.scan_listed(open).await?),
            None => None,
        };
        for (n, &id) in newer.iter().enumerate() {
            let is_last = n + 1 == newer.len();
            tail = recovery.scan_newer(id, is_last, &tail).await?.or(tail);
        }
        if recovery.state.accepted.index < applied {
            return Err(recovery.lost_frames(&tail));
        }
        let has_frames = recovery.state.accepted.index > LogIndex(0);
        let is_witnessed = store.has_witness(&dir).await?;
        if is_witnessed && !has_frames {
            let cause = "the log has had entries, and none is left";
            return Err(StorageError::damaged(&dir, 0, cause));
        }
        if let Some(tail) = tail {
            tail.cut_off_torn_write(&store).await?;
        }

        let mut state = recovery.state;
        let mut kept: Vec<_> = state.segments.iter().map(|s| s.summary().id).collect();
        kept.sort();
        if has_dir {
            // After `kill -9` we may be seeing a rename or a new file that a power cut would undo.
            store.sync_dir(&dir).await?;
        }
        let mut had_strays = false;
        for (n, (id, name)) in (1..).zip(files) {
            if kept.binary_search(&id).is_err() {
                store.remove(&dir.join(name)).await?;
                had_strays = true;
            }
            if n % MANY_SEGMENTS == 0 {
                pacer.pace().await;
            }
        }
        if had_strays {
            store.sync_dir(&dir).await?;
        }
        // If the disk is full or read-only the log still opens, and its next write tries again.
        state.is_witnessed = is_witnessed || has_frames && store.add_witness(&dir).await.is_ok();
        state.has_dir = has_dir;
        state.durable = state.accepted;
        Ok((Self::new(store, dir, state), saved))
    }
}

struct Recovery<'a> {
    store: &'a Store,
    dir: &'a Path,
    state: State,
}

/// The last segment scanned so far.
struct Tail {
    segment: Rc<Segment>,
    file: Rc<dyn File>,
    file_size: u64,
    /// Whether the scan found frames that the checkpoint does not cover.
    has_grown: bool,
}

impl<'a> Recovery<'a> {
    async fn new(
        store: &'a Store,
        dir: &'a Path,
        mut manifest: Manifest,
        pacer: &mut Pacer,
    ) -> Self {
        let last_is_open = manifest.open_stretches.is_some();
        let last = manifest.segments.pop();
        let last = last.map(|summary| Segment::new(dir, summary, manifest.open_stretches));
        let mut segments = Vec::new();
        for some in manifest.segments.chunks(MANY_SEGMENTS) {
            segments.extend(some.iter().map(|&summary| Segment::new(dir, summary, None)));
            pacer.pace().await;
        }
        segments.extend(last);
        let state = State {
            segments,
            last_is_open,
            terms: manifest.terms,
            swept_through: manifest.swept_through,
            last_generation: manifest.last_generation,
            accepted: manifest.tip,
            ..State::default()
        };
        Self { store, dir, state }
    }

    async fn scan_listed(&mut self, segment: Rc<Segment>) -> Result<Tail, StorageError> {
        let file = self.store.open(&segment.path, Access::Write).await;
        self.scan(segment, file.map_err(StorageError::missing_is_damage)?)
            .await
    }

    /// Scans a segment that was started after the checkpoint. Gives `None` if it was never used.
    async fn scan_newer(
        &mut self,
        id: SegmentId,
        is_last: bool,
        before: &Option<Tail>,
    ) -> Result<Option<Tail>, StorageError> {
        // A segment is started only once all before it is durable.
        if id.first_index != self.state.accepted.index.next() {
            return Err(self.lost_frames(before));
        }
        let path = self.dir.join(id.file_name());
        let file = self.store.open(&path, Access::Write).await?;
        let header = segment::Header::read(&*file).await.on("read", &path)?;
        if is_last && header.was_never_written() {
            return Ok(None);
        }
        let salt = header.salt(&path)?;
        let segment = Segment::new(self.dir, Summary::empty(id, salt), Some(Vec::new()));
        let tail = self.scan(segment.clone(), file).await?;
        if segment.summary().size_bytes == FIRST_FRAME {
            tail.rule_out_damage(self.store).await?;
            return Ok(None);
        }
        self.state.segments.push(segment);
        self.state.last_is_open = true;
        Ok(Some(tail))
    }

    async fn scan(
        &mut self,
        segment: Rc<Segment>,
        file: Rc<dyn File>,
    ) -> Result<Tail, StorageError> {
        let Summary {
            salt, size_bytes, ..
        } = segment.summary();
        let file_size = file.size().await.on("measure", &segment.path)?;
        if file_size < size_bytes {
            return Err(StorageError::damaged(
                &segment.path,
                file_size,
                "it is cut short",
            ));
        }
        let mut scanner = Scanner::new(
            self.store,
            file.clone(),
            &segment.path,
            salt,
            size_bytes..file_size,
        );
        scanner.max_read_bytes = self.store.memory.read_bytes();
        while let Some(frames) = scanner.next().await? {
            let position = segment.summary().size_bytes;
            for frame in frames.headers() {
                let tip = self.state.accepted;
                if (frame.index, frame.base_offset) != (tip.index.next(), tip.end_offset) {
                    let cause = "its frames are out of order";
                    return Err(StorageError::damaged(&segment.path, position, cause));
                }
                self.state.accept(&frame);
            }
            segment.extend(&frames);
            // The replay that follows wants these.
            let held_bytes = scanner.last_read_bytes;
            if !self.store.is_large(held_bytes) {
                (self.store.cache).insert(&segment, position, frames, held_bytes);
            }
        }
        let has_grown = segment.summary().size_bytes > size_bytes;
        Ok(Tail {
            segment,
            file,
            file_size,
            has_grown,
        })
    }

    fn lost_frames(&self, tail: &Option<Tail>) -> StorageError {
        let cause = "frames that were durable are unreadable or missing";
        match tail.as_ref().map(|tail| &tail.segment) {
            Some(last) => StorageError::damaged(&last.path, last.summary().size_bytes, cause),
            None => StorageError::damaged(self.dir, 0, cause),
        }
    }
}

impl Tail {
    /// Fails if any later frame was written when the first unreadable one was durable already.
    async fn rule_out_damage(&self, store: &Store) -> Result<(), StorageError> {
        let (summary, path) = (self.segment.summary(), &self.segment.path);
        let rest = summary.size_bytes..self.file_size;
        let mut scanner = Scanner::new(store, self.file.clone(), path, summary.salt, rest);
        scanner.max_read_bytes = store.memory.read_bytes();
        let indexes = scanner.indexes_after(summary.last_index);
        while let Some(later) = scanner.skip_to_next_header(&indexes).await? {
            if later.durable_index > summary.last_index {
                let cause = "a frame that was durable does not match its CRC";
                return Err(StorageError::damaged(path, summary.size_bytes, cause));
            }
        }
        Ok(())
    }

    async fn cut_off_torn_write(self, store: &Store) -> Result<(), StorageError> {
        let (size, path) = (self.segment.summary().size_bytes, &self.segment.path);
        let spare = (self.file_size - size) as usize;
        let is_tidy = spare < BLOCK && {
            let padding = self.file.read(size, spare).await.on("read", path)?;
            padding.iter().all(|&byte| byte == 0)
        };
        if !is_tidy {
            self.rule_out_damage(store).await?;
            self.file.truncate(size).await.on("truncate", path)?;
        }
        // After `kill -9`, frames that can be read may still be on their way to the medium.
        if self.has_grown || !is_tidy {
            self.file.sync().await.on("sync", path)?;
        }
        Ok(())
    }
}
