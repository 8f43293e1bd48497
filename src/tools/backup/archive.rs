//! The files of a backup. This is a stored format, which `docs/format.md` describes.
//!
//! A file in `data/` is written once, and counts only if the manifest lists it. Replacing the
//! manifest is the one step that makes a new backup of the old.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cluster::{Change, TopicRecord};
use crate::model::{Offset, PartitionKey};
use crate::partition::{BACKUP_SALT, BackupCursor, SavedState};
use crate::storage::Frames;

const MANIFEST: &str = "manifest";
const DATA: &str = "data";
const MAGIC: &str = "whittle backup, format ";
const FORMAT: u32 = 1;
const EXTENSION: &str = "part";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub cluster_id: String,
    /// When it was finished, as in RFC 3339.
    pub at: String,
    pub metadata: Vec<(String, String)>,
    pub partitions: Vec<SavedPartition>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SavedPartition {
    pub key: PartitionKey,
    pub cursor: BackupCursor,
    pub live_records: u64,
    pub state: SavedFile,
    pub chunks: Vec<Chunk>,
}

/// Frames that follow each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Chunk {
    pub file: SavedFile,
    pub start: Offset,
    pub end: Offset,
    pub records: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedFile {
    pub number: u64,
    pub size: u64,
    pub crc32c: u32,
}

impl Manifest {
    pub fn changes(&self) -> Result<Vec<Change>> {
        let decode = |(key, value): &(String, String)| {
            Change::decode(key.as_bytes(), Some(value.as_bytes()))
        };
        self.metadata.iter().map(decode).collect()
    }

    pub fn topics(&self) -> Result<Vec<TopicRecord>> {
        let topics = self
            .changes()?
            .into_iter()
            .filter_map(|change| match change {
                Change::Topic(topic) => Some(topic),
                _ => None,
            });
        Ok(topics.collect())
    }

    pub fn files(&self) -> impl Iterator<Item = SavedFile> {
        let of = |it: &'_ SavedPartition| {
            Vec::from_iter(it.chunks.iter().map(|chunk| chunk.file).chain([it.state]))
        };
        self.partitions.iter().flat_map(of)
    }
}

/// A backup's directory, which is locked for as long as this lives.
pub struct Archive {
    dir: PathBuf,
    lock: File,
    last_number: AtomicU64,
}

impl Archive {
    pub fn to_write(dir: &Path) -> Result<Self> {
        let is_foreign =
            |entry: io::Result<fs::DirEntry>| entry.is_ok_and(|it| it.file_name() == "identity");
        ensure!(
            !dir.read_dir().is_ok_and(|mut all| all.any(is_foreign)),
            "{dir:?} is a broker's data directory; give --to another"
        );
        let made = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir.join(DATA));
        made.with_context(|| format!("cannot make {dir:?}"))?;
        let archive = Self::open(dir, File::try_lock)?;
        let highest = archive.stored_numbers()?.into_iter().max();
        archive
            .last_number
            .store(highest.unwrap_or(0), Ordering::Relaxed);
        Ok(archive)
    }

    pub fn to_read(dir: &Path) -> Result<Self> {
        Self::open(dir, File::try_lock_shared)
    }

    fn open(dir: &Path, try_lock: fn(&File) -> Result<(), fs::TryLockError>) -> Result<Self> {
        let lock = File::open(dir).with_context(|| format!("cannot open {dir:?}"))?;
        // Some network file systems have no locks.
        if let Err(fs::TryLockError::WouldBlock) = try_lock(&lock) {
            bail!("another backup or restore is using {dir:?}");
        }
        let (dir, last_number) = (dir.to_owned(), AtomicU64::new(0));
        Ok(Self {
            dir,
            lock,
            last_number,
        })
    }

    /// `None` if no backup has been finished here.
    pub fn manifest(&self) -> Result<Option<Manifest>> {
        let path = self.dir.join(MANIFEST);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {path:?}"))?,
        };
        let (text, damaged) = (String::from_utf8_lossy(&bytes), || {
            anyhow!("{path:?} is damaged")
        });
        let [first, crc, body] = Vec::from_iter(text.lines())[..] else {
            return Err(damaged());
        };
        let format: u32 = first
            .strip_prefix(MAGIC)
            .and_then(|it| it.parse().ok())
            .ok_or_else(damaged)?;
        ensure!(
            format == FORMAT,
            "{path:?} has format {format}, which this whittle cannot read"
        );
        ensure!(crc == checksum_line(body), damaged());
        serde_json::from_str(body).map(Some).map_err(|_| damaged())
    }

    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        let (path, body) = (self.dir.join(MANIFEST), serde_json::to_string(manifest)?);
        let replace = || {
            let draft = path.with_extension("new");
            let mut file = private().create(true).truncate(true).open(&draft)?;
            write!(file, "{MAGIC}{FORMAT}\n{}\n{body}\n", checksum_line(&body))?;
            file.sync_all()?;
            // One call for all the files, of which there may be thousands.
            rustix::fs::syncfs(&self.lock)?;
            fs::rename(draft, &path)?;
            self.lock.sync_all()
        };
        replace().with_context(|| format!("cannot write {path:?}"))
    }

    /// Removes the files that the manifest does not list.
    pub fn keep_only(&self, manifest: &Manifest) -> Result<()> {
        let listed = BTreeSet::from_iter(manifest.files().map(|file| file.number));
        // A file that has been lost must not lend its name to a new one.
        self.last_number
            .fetch_max(listed.last().copied().unwrap_or(0), Ordering::Relaxed);
        for number in self
            .stored_numbers()?
            .into_iter()
            .filter(|it| !listed.contains(it))
        {
            self.remove(number)?;
        }
        Ok(File::open(self.dir.join(DATA))?.sync_all()?)
    }

    fn remove(&self, number: u64) -> Result<()> {
        let path = self.path(number);
        fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))
    }

    pub fn write(&self, parts: &[impl AsRef<[u8]>]) -> Result<SavedFile> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let (path, mut saved) = (
            self.path(number),
            SavedFile {
                number,
                size: 0,
                crc32c: 0,
            },
        );
        let mut write = || {
            let mut file = private().create_new(true).open(&path)?;
            for part in parts.iter().map(AsRef::as_ref) {
                file.write_all(part)?;
                saved.size += part.len() as u64;
                saved.crc32c = crc32c::crc32c_append(saved.crc32c, part);
            }
            // This starts its write to the disk, which would otherwise wait for the final sync.
            _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
            io::Result::Ok(())
        };
        write().with_context(|| format!("cannot write {path:?}"))?;
        Ok(saved)
    }

    pub fn has(&self, file: SavedFile) -> bool {
        self.path(file.number)
            .metadata()
            .is_ok_and(|it| it.len() == file.size)
    }

    pub fn read(&self, file: SavedFile) -> Result<Bytes> {
        let path = self.path(file.number);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let is_whole = bytes.len() as u64 == file.size && crc32c::crc32c(&bytes) == file.crc32c;
        ensure!(is_whole, "{path:?} is damaged");
        Ok(bytes.into())
    }

    pub fn read_frames(&self, file: SavedFile) -> Result<Frames> {
        let mut bytes = self.read(file)?;
        let frames = Frames::take_checked(&mut bytes, BACKUP_SALT);
        ensure!(bytes.is_empty(), "{:?} is damaged", self.path(file.number));
        Ok(frames)
    }

    pub fn read_state(&self, file: SavedFile) -> Result<SavedState> {
        let unreadable = || {
            format!(
                "{:?} is damaged, or is a newer whittle's",
                self.path(file.number)
            )
        };
        SavedState::read(&self.read(file)?).with_context(unreadable)
    }

    fn path(&self, number: u64) -> PathBuf {
        self.dir
            .join(DATA)
            .join(format!("{number:010}.{EXTENSION}"))
    }

    fn stored_numbers(&self) -> Result<Vec<u64>> {
        let (data, mut numbers) = (self.dir.join(DATA), Vec::new());
        for entry in data
            .read_dir()
            .with_context(|| format!("cannot list {data:?}"))?
        {
            let path = entry?.path();
            let number = path.file_stem().and_then(|it| it.to_str()?.parse().ok());
            numbers.extend(number.filter(|&number| self.path(number) == path));
        }
        Ok(numbers)
    }
}

fn checksum_line(body: &str) -> String {
    format!("crc32c={:08x}", crc32c::crc32c(body.as_bytes()))
}

/// A backup holds every record, and the users' credentials.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}
