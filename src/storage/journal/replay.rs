//! What a journal holds, and how a start puts that into the segments.
//!
//! An entry repeats bytes that belong at a place in a file, so it does no harm to replay one twice,
//! in any order. One that is torn or damaged is left out, and its log's recovery judges the gap.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Append, MAX_LAP_BYTES, folder};
use crate::runtime::Pacer;
use crate::storage::segment::{self, FIRST_FRAME, SegmentId};
use crate::storage::{Access, Aligned, BLOCK, Context, File, StorageError, Store, blob};

pub const MAGIC: blob::Magic = b"whit-jnl";
const FILES_AT_ONCE: usize = 16;
/// No segment is appended to beyond this, whatever the size of its last frame.
const MAX_POSITION: u64 = 1 << 32;

/// A write to a journal is a blob with a list of these.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    /// The name of the log's directory.
    pub log: String,
    pub segment: SegmentId,
    /// It tells the segment from another of the same name.
    pub salt: u32,
    pub position: u64,
    pub frames: Bytes,
}

pub type Entries = BTreeMap<PathBuf, Vec<Entry>>;

impl Entry {
    pub fn of(append: &Append) -> Self {
        let (summary, dir) = (append.segment.summary(), append.segment.path.parent());
        let log = dir.and_then(Path::file_name).unwrap_or_default();
        Self {
            log: log.to_string_lossy().into_owned(),
            segment: summary.id,
            salt: summary.salt,
            position: append.position,
            frames: append.frames.clone(),
        }
    }

    pub fn end(&self) -> u64 {
        self.position + self.frames.len() as u64
    }

    fn is_sound(&self) -> bool {
        let names = Vec::from_iter(Path::new(&self.log).components());
        matches!(names[..], [Component::Normal(_)])
            && (FIRST_FRAME..MAX_POSITION).contains(&self.position)
    }

    /// Copies what it has of `bytes`, which lie at `start` in its file.
    pub fn patch(&self, start: u64, bytes: &mut [u8]) {
        let from = self.position.max(start);
        let to = self.end().min(start + bytes.len() as u64);
        if from < to {
            let after = |base: u64| (from - base) as usize..(to - base) as usize;
            bytes[after(start)].copy_from_slice(&self.frames[after(self.position)]);
        }
    }
}

pub async fn journals(store: &Store) -> Result<Vec<PathBuf>, StorageError> {
    let folder = folder(store);
    let names = store.list(&folder).await?.into_iter();
    let names = names.filter(|name| name.parse::<usize>().is_ok());
    Ok(names.map(|name| folder.join(name)).collect())
}

/// The entries of one journal, by the path of their segment.
pub async fn read(store: &Store, path: &Path) -> Result<Entries, StorageError> {
    let file = store.open(path, Access::Read).await?;
    let bytes = file.read(0, 2 * MAX_LAP_BYTES).await.on("read", path)?;
    let (mut entries, mut pacer) = (Entries::new(), Pacer::new(&store.scheduler));
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let size = match blob::decode::<Vec<Entry>>(MAGIC, rest, path) {
            Ok(some) => {
                for entry in some.into_iter().filter(Entry::is_sound) {
                    let path = store.root.join(&entry.log).join(entry.segment.file_name());
                    entries.entry(path).or_default().push(entry);
                }
                blob::size_of_decoded(rest).next_multiple_of(BLOCK)
            }
            Err(error @ StorageError::TooNew { .. }) => return Err(error),
            Err(_) => BLOCK,
        };
        rest = rest.get(size..).unwrap_or_default();
        pacer.pace().await;
    }
    Ok(entries)
}

/// Those of the entries that are for the segment in this file, in order.
pub async fn meant_for<'a>(
    file: &dyn File,
    entries: &'a [Entry],
) -> std::io::Result<Vec<&'a Entry>> {
    let header = segment::Header::read(file).await?;
    // A damaged header must not cost the frames too: the checkpoint may know the salt.
    let salt = header.salt(Path::new("")).ok();
    let was_used = !header.was_never_written();
    let is_meant = |it: &&Entry| salt.map_or(was_used, |salt| salt == it.salt);
    let mut meant = Vec::from_iter(entries.iter().filter(is_meant));
    meant.sort_by_key(|entry| entry.position);
    Ok(meant)
}

/// Writes every journal's frames to their segments, and removes it. No log may be open.
pub async fn replay_journals(store: &Store) -> Result<(), StorageError> {
    for path in journals(store).await? {
        let outcomes = stream::iter(read(store, &path).await?)
            .map(async |(path, entries)| replay(store, &path, &entries).await)
            .buffer_unordered(FILES_AT_ONCE);
        let outcomes: Vec<_> = outcomes.collect().await;
        outcomes.into_iter().collect::<Result<(), _>>()?;
        store.remove(&path).await?;
    }
    // The last process may have removed one, and been killed before that was durable.
    match store.sync_dir(&folder(store)).await {
        Err(error) if error.is_not_found() => Ok(()),
        synced => synced,
    }
}

async fn replay(store: &Store, path: &Path, entries: &[Entry]) -> Result<(), StorageError> {
    let file = match store.open(path, Access::Write).await {
        Err(error) if error.is_not_found() => return Ok(()),
        opened => opened?,
    };
    let entries = meant_for(&*file, entries).await.on("read", path)?;
    for run in entries.chunk_by(|one, next| one.end() == next.position) {
        let start = run[0].position / BLOCK as u64 * BLOCK as u64;
        let size = ((run[run.len() - 1].end() - start) as usize).next_multiple_of(BLOCK);
        let mut blocks = Vec::from(file.read(start, size).await.on("read", path)?);
        blocks.resize(size, 0);
        run.iter().for_each(|it| it.patch(start, &mut blocks));
        let written = file.write(start, Aligned::of(&blocks)).await;
        written.on("write", path)?;
    }
    Ok(())
}
