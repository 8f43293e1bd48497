//! One file of a log, and the sparse index of its frames.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::cache::Chunks;
use super::journal::Backlog;
use super::scan::Scanner;
use super::{Access, BLOCK, File, Frames, StorageError, Store, blob};
use crate::model::{LogIndex, Offset};
use crate::runtime::AsyncMutex;

pub const MAGIC: blob::Magic = b"whit-seg";
const INDEX_MAGIC: blob::Magic = b"whit-idx";
/// The file starts with a blob that holds its salt, padded to this size.
pub const FIRST_FRAME: u64 = 32;
/// A new stretch starts with the first frame that is this far into the last.
const STRETCH_BYTES: u64 = 128 << 10;
/// No log comes near this many entries or offsets.
pub const MAX_COUNT: u64 = 1 << 60;
/// No segment comes near this size, nor this many records.
const MAX_SIZE: u64 = 1 << 40;

/// The first block of a segment's file, and a byte of the next if there is one.
pub(super) struct Header(Bytes);

impl Header {
    pub async fn read(file: &dyn File) -> std::io::Result<Self> {
        file.read(0, BLOCK + 1).await.map(Self)
    }

    pub fn was_never_written(&self) -> bool {
        self.0.len() <= BLOCK && self.0.iter().all(|&byte| byte == 0)
    }

    pub fn salt(&self, path: &Path) -> Result<u32, StorageError> {
        blob::decode(MAGIC, &self.0, path).map(u32::from_le_bytes)
    }
}

/// Names a segment within its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SegmentId {
    pub first_index: LogIndex,
    /// 0 for a segment that was appended to. Each rewrite takes a new number.
    pub generation: u64,
}

impl SegmentId {
    pub fn file_name(self) -> String {
        format!("{:020}-{}.seg", self.first_index.0, self.generation)
    }

    /// Reads the name of a segment or of its index.
    pub fn parse(name: &str) -> Option<Self> {
        let stem = name.strip_suffix(".seg").or(name.strip_suffix(".idx"))?;
        let (first_index, generation) = stem.split_once('-')?;
        Some(Self {
            first_index: LogIndex(first_index.parse().ok()?),
            generation: generation.parse().ok()?,
        })
    }
}

/// What a checkpoint remembers of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub id: SegmentId,
    pub salt: u32,
    /// Where the last frame ends.
    pub size_bytes: u64,
    pub last_index: LogIndex,
    pub base_offset: Offset,
    pub end_offset: Offset,
    pub record_count: u64,
    pub max_timestamp: i64,
    pub first_append_ms: i64,
    pub last_append_ms: i64,
    /// Of the last frame with records, so that a command does not make them younger.
    pub last_batch_ms: i64,
    /// Since when it has held a record that has ended. The layer above keeps this.
    pub dirty_since_ms: Option<i64>,
}

/// An entry of the sparse index: some frames in a row, which are read together.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub position: u64,
    pub first_index: LogIndex,
    pub base_offset: Offset,
    pub first_append_ms: i64,
    pub max_timestamp: i64,
    pub record_count: u64,
}

impl Summary {
    pub(super) fn empty(id: SegmentId, salt: u32) -> Self {
        Self {
            id,
            salt,
            size_bytes: FIRST_FRAME,
            last_index: id.first_index.previous(),
            base_offset: Offset(0),
            end_offset: Offset(0),
            record_count: 0,
            max_timestamp: -1,
            first_append_ms: 0,
            last_append_ms: 0,
            last_batch_ms: 0,
            dirty_since_ms: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.size_bytes == FIRST_FRAME
    }

    pub(super) fn is_sound(&self) -> bool {
        (FIRST_FRAME..MAX_SIZE).contains(&self.size_bytes)
            && self.record_count < MAX_SIZE
            && (LogIndex(1)..=self.last_index).contains(&self.id.first_index)
            && (Offset(0)..=self.end_offset).contains(&self.base_offset)
    }

    /// Whether stretches that were read back can be its index.
    pub(super) fn is_indexed_by(&self, stretches: &[Stretch]) -> bool {
        let is_first =
            |it: &Stretch| (it.position, it.first_index) == (FIRST_FRAME, self.id.first_index);
        let fits = |it: &Stretch| it.position < self.size_bytes && it.record_count < MAX_SIZE;
        stretches.first().is_some_and(is_first)
            && stretches.iter().all(fits)
            && stretches.is_sorted_by(|a, b| a.position < b.position)
    }

    /// The index of a segment so small that it has one stretch.
    fn only_stretch(&self) -> Option<Stretch> {
        (self.size_bytes <= FIRST_FRAME + STRETCH_BYTES).then_some(Stretch {
            position: FIRST_FRAME,
            first_index: self.id.first_index,
            base_offset: self.base_offset,
            first_append_ms: self.first_append_ms,
            max_timestamp: self.max_timestamp,
            record_count: self.record_count,
        })
    }

    /// Accounts for frames that follow the last.
    fn extend(&mut self, stretches: &mut Vec<Stretch>, frames: &Frames) {
        for frame in frames.headers() {
            if self.is_empty() {
                self.base_offset = frame.base_offset;
                self.first_append_ms = frame.append_time_ms;
            }
            let record_count = u64::from(frame.record_count);
            match stretches.last_mut() {
                Some(last) if self.size_bytes < last.position.saturating_add(STRETCH_BYTES) => {
                    last.max_timestamp = last.max_timestamp.max(frame.max_timestamp);
                    last.record_count += record_count;
                }
                _ => stretches.push(Stretch {
                    position: self.size_bytes,
                    first_index: frame.index,
                    base_offset: frame.base_offset,
                    first_append_ms: frame.append_time_ms,
                    max_timestamp: frame.max_timestamp,
                    record_count,
                }),
            }
            self.size_bytes += frame.size_bytes() as u64;
            self.last_index = frame.index;
            self.end_offset = frame.end_offset();
            self.record_count += record_count;
            self.max_timestamp = self.max_timestamp.max(frame.max_timestamp);
            self.last_append_ms = frame.append_time_ms;
            if record_count > 0 {
                self.last_batch_ms = frame.append_time_ms;
            }
        }
    }

    /// The summary of the segment as it was before `next`, with `kept` as its index.
    pub(super) fn before(self, kept: &[Stretch], next: &Stretch) -> Self {
        Self {
            size_bytes: next.position,
            last_index: next.first_index.previous(),
            end_offset: next.base_offset,
            record_count: kept.iter().map(|stretch| stretch.record_count).sum(),
            max_timestamp: kept.iter().map(|s| s.max_timestamp).max().unwrap_or(-1),
            last_append_ms: next.first_append_ms,
            last_batch_ms: self.last_batch_ms.min(next.first_append_ms),
            ..self
        }
    }
}

/// Lives on its log's shard. Reads may go on while it is appended to, and after it is retired.
pub struct Segment {
    pub(super) path: PathBuf,
    pub(super) summary: Cell<Summary>,
    /// In memory until they are saved, and then only while in use.
    pub(super) stretches: RefCell<Option<Rc<Vec<Stretch>>>>,
    pub(super) index_saved: Cell<bool>,
    pub(super) file: RefCell<Option<Rc<dyn File>>>,
    pub(super) backlog: Backlog,
    pub(super) chunks: RefCell<Chunks>,
    /// Readers take turns at the disk, so that none reads what another is just bringing in.
    pub(super) loading: AsyncMutex,
    pub(super) is_reading_ahead: Cell<bool>,
    /// Set once it has left its log. Its file may then go at any time.
    pub(super) retired: Cell<bool>,
}

impl Segment {
    /// A segment whose index is given, or else is in its file.
    pub(super) fn new(dir: &Path, summary: Summary, stretches: Option<Vec<Stretch>>) -> Rc<Self> {
        Rc::new(Self {
            path: dir.join(summary.id.file_name()),
            summary: Cell::new(summary),
            index_saved: Cell::new(stretches.is_none()),
            stretches: RefCell::new(stretches.map(Rc::new)),
            file: RefCell::default(),
            backlog: Backlog::default(),
            chunks: RefCell::default(),
            loading: AsyncMutex::default(),
            is_reading_ahead: Cell::new(false),
            retired: Cell::new(false),
        })
    }

    pub fn summary(&self) -> Summary {
        self.summary.get()
    }

    pub fn set_dirty_since(&self, dirty_since_ms: Option<i64>) {
        self.summary.update(|summary| Summary {
            dirty_since_ms,
            ..summary
        });
    }

    /// Accounts for frames that are now durable at its end.
    pub(super) fn extend(&self, frames: &Frames) {
        let mut summary = self.summary.get();
        let mut stretches = self.stretches.borrow_mut();
        summary.extend(Rc::make_mut(stretches.get_or_insert_default()), frames);
        self.summary.set(summary);
    }

    /// Its file, for reading up to `end`.
    pub(super) async fn file(&self, store: &Store, end: u64) -> Result<Rc<dyn File>, StorageError> {
        if self.backlog.starts_before(end) {
            Box::pin(self.write_back(store)).await?;
        }
        if let Some(file) = &*self.file.borrow() {
            return Ok(file.clone());
        }
        let opened = store.open(&self.path, Access::Read).await;
        let file = opened.map_err(StorageError::missing_is_damage)?;
        self.file.replace(Some(file.clone()));
        Ok(file)
    }

    /// Lets go of the file and of a saved index, until they are next needed.
    pub(super) fn release(&self) {
        self.file.take();
        if self.index_saved.get() {
            self.stretches.take();
        }
    }

    /// Its index. One that is missing or damaged is made again from the frames.
    pub(super) async fn stretches(&self, store: &Store) -> Result<Rc<Vec<Stretch>>, StorageError> {
        if let Some(stretches) = &*self.stretches.borrow() {
            return Ok(stretches.clone());
        }
        let summary = self.summary();
        let saved = blob::read::<(u32, Vec<Stretch>)>(store, INDEX_MAGIC, &self.index_path()).await;
        let stretches = match saved {
            Ok((salt, stretches)) if salt == summary.salt && summary.is_indexed_by(&stretches) => {
                stretches
            }
            Err(error) if error.is_not_found() && summary.only_stretch().is_some() => {
                Vec::from_iter(summary.only_stretch())
            }
            _ => {
                let stretches = self.rebuild_index(store).await?;
                tracing::warn!(path = ?self.index_path(), "rebuilt a missing or damaged index");
                self.index_saved.set(false);
                stretches
            }
        };
        let stretches = Rc::new(stretches);
        self.stretches.replace(Some(stretches.clone()));
        Ok(stretches)
    }

    /// Damage ends the scan. What follows it then counts to the last stretch, where reads find it.
    async fn rebuild_index(&self, store: &Store) -> Result<Vec<Stretch>, StorageError> {
        let Summary { id, salt, .. } = self.summary();
        let range = FIRST_FRAME..self.summary().size_bytes;
        let file = self.file(store, range.end).await?;
        let mut scanner = Scanner::new(store, file, &self.path, salt, range);
        let (mut summary, mut stretches) = (Summary::empty(id, salt), Vec::new());
        while let Some(frames) = scanner.next().await? {
            summary.extend(&mut stretches, &frames);
        }
        if summary.size_bytes < self.summary().size_bytes {
            let Some(last) = stretches.last_mut() else {
                let cause = "its first frame is unreadable";
                return Err(StorageError::damaged(&self.path, FIRST_FRAME, cause));
            };
            last.max_timestamp = self.summary().max_timestamp;
        }
        Ok(stretches)
    }

    /// For a segment that will not change again.
    pub(super) async fn save_index(&self, store: &Store) -> Result<(), StorageError> {
        let stretches = self.stretches.borrow().clone();
        if let Some(stretches) = stretches.filter(|_| !self.index_saved.get()) {
            let bytes = blob::encode(INDEX_MAGIC, &(self.summary().salt, &*stretches));
            blob::write(store, &self.index_path(), &bytes).await?;
            self.index_saved.set(true);
            self.release();
        }
        Ok(())
    }

    /// As [`Self::save_index`], but writes no file if the summary says all that it would.
    pub(super) async fn save_index_if_needed(&self, store: &Store) -> Result<(), StorageError> {
        if self.summary().only_stretch().is_some() && !self.index_saved.replace(true) {
            self.release();
        }
        self.save_index(store).await
    }

    /// For a segment that is cut off the end of its log. Without the first, the log is new again.
    pub(super) async fn remove_files(&self, store: &Store) -> Result<(), StorageError> {
        let id = self.summary().id;
        if (id.first_index, id.generation) == (LogIndex(1), 0)
            && let Some(dir) = self.path.parent()
        {
            store.remove_witness(dir).await?;
        }
        self.remove_retired_files(store).await
    }

    /// For a segment whose entries a checkpoint accounts for without it.
    pub(super) async fn remove_retired_files(&self, store: &Store) -> Result<(), StorageError> {
        self.remove_index(store).await?;
        store.remove(&self.path).await
    }

    pub(super) async fn remove_index(&self, store: &Store) -> Result<(), StorageError> {
        self.file.take();
        store.remove(&self.index_path()).await
    }

    fn index_path(&self) -> PathBuf {
        self.path.with_extension("idx")
    }
}
