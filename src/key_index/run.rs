//! One file of the key index: pages of sorted entries, then each page's first digest and a filter.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use bytes::{Buf, BufMut};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::KeyMemory;
use super::filter::{Bits, Filter};
use crate::lifetime::{Digest, KeyEntry, Slot};
use crate::storage::{Access, Aligned, BLOCK, Context, File, Log, StorageError, blob};

const MAGIC: blob::Magic = b"whit-key";
const ENTRY_BYTES: usize = 24;
/// A page is one block: its entries, zeros, and a CRC in the last four bytes.
const PAGE_ENTRIES: u64 = ((BLOCK - 4) / ENTRY_BYTES) as u64;
/// The most that is read or written in one go.
pub const PAGES_AT_ONCE: u64 = 64;
const BYTES_AT_ONCE: usize = PAGES_AT_ONCE as usize * BLOCK;
const MAX_FIRST_ENTRIES: usize = 200;
const MAX_GAPS: usize = 28;
/// A filter with more would pass every stranger.
const MAX_KEYS_PER_BLOCK: u64 = 512;

/// What a checkpoint remembers of a run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunInfo {
    pub number: u64,
    pub entries: u64,
    filter_blocks: u64,
    trailer_crc: u32,
}

impl RunInfo {
    /// Whether sums of the numbers that were read back stay far from overflow.
    pub fn is_sound(&self) -> bool {
        self.number.max(self.entries).max(self.filter_blocks) < 1 << 48
    }

    pub fn pages(&self) -> u64 {
        self.entries.div_ceil(PAGE_ENTRIES)
    }

    fn trailer(&self) -> Range<u64> {
        let start = position_of(self.pages());
        start..start + (self.pages() + self.filter_blocks * 8) * 8
    }

    pub fn size_bytes(&self) -> u64 {
        self.trailer().end
    }
}

/// The file's first block holds its magic.
fn position_of(page: u64) -> u64 {
    (page + 1) * BLOCK as u64
}

/// Covers the page's number too, so that a page in the wrong place is caught.
fn page_crc(page: u64, content: &[u8]) -> [u8; 4] {
    crc32c::crc32c_append(!page as u32, content).to_le_bytes()
}

/// An upper bound on the digests in a run. A page that starts with the same as the next adds one.
fn count_keys(entries: u64, fences: &[u64]) -> u64 {
    let repeats = fences.windows(2).filter(|pair| pair[0] == pair[1]).count();
    entries - repeats as u64 * (PAGE_ENTRIES - 1)
}

pub fn path(log: &Log, number: u64) -> PathBuf {
    log.dir().join(format!("{number}.keys"))
}

pub fn parse_file_name(name: &str) -> Option<u64> {
    name.strip_suffix(".keys")?.parse().ok()
}

pub struct Run {
    pub info: RunInfo,
    pub filter: RefCell<Filter>,
    path: PathBuf,
    /// The top half of each page's first digest.
    fences: Vec<u64>,
    /// Of the pages that searches within one digest have met, which the next search meets again.
    first_entries: RefCell<FxHashMap<u64, KeyEntry>>,
    /// For some digests, a range in which a scan has found that this run has none of their records.
    gaps: RefCell<FxHashMap<Digest, Range<Slot>>>,
    file: RefCell<Option<Rc<dyn File>>>,
    was_used: Cell<bool>,
}

impl Run {
    pub async fn open(
        log: &Log,
        memory: &Rc<KeyMemory>,
        info: RunInfo,
    ) -> Result<Self, StorageError> {
        let (path, blocks) = (path(log, info.number), info.filter_blocks as usize);
        let file = log.store().open(&path, Access::Read).await;
        let file = file.map_err(StorageError::missing_is_damage)?;
        let damaged = |cause| StorageError::damaged(&path, info.trailer().start, cause);
        if blocks == 0 || file.size().await.on("measure", &path)? < info.size_bytes() {
            return Err(damaged("it is cut short"));
        }
        let keys = info.entries.min(info.filter_blocks * MAX_KEYS_PER_BLOCK);
        let mut filter = Filter::for_stored(memory, blocks, keys);
        let mut fences = Vec::with_capacity(info.pages() as usize);
        let (mut crc, mut filter_words) = (0, 0);
        for position in info.trailer().step_by(BYTES_AT_ONCE) {
            let length = BYTES_AT_ONCE.min((info.trailer().end - position) as usize);
            let mut bytes = file.read(position, length).await.on("read", &path)?;
            crc = crc32c::crc32c_append(crc, &bytes);
            while let Ok(word) = bytes.try_get_u64_le() {
                if (fences.len() as u64) < info.pages() {
                    fences.push(word);
                } else {
                    filter.load_word(filter_words, word, blocks);
                    filter_words += 1;
                }
            }
        }
        if crc != info.trailer_crc {
            return Err(damaged("its filter does not match its CRC"));
        }
        filter.finish_loading();
        Ok(Self::new(info, path, fences, filter))
    }

    fn new(info: RunInfo, path: PathBuf, fences: Vec<u64>, filter: Filter) -> Self {
        Self {
            info,
            filter: RefCell::new(filter),
            path,
            fences,
            first_entries: RefCell::default(),
            gaps: RefCell::default(),
            file: RefCell::default(),
            was_used: Cell::new(false),
        }
    }

    pub async fn open_file(&self, log: &Log) -> Result<Rc<dyn File>, StorageError> {
        self.was_used.set(true);
        if let Some(file) = &*self.file.borrow() {
            return Ok(file.clone());
        }
        let file = log.store().open(&self.path, Access::Read).await;
        let file = file.map_err(StorageError::missing_is_damage)?;
        self.file.replace(Some(file.clone()));
        Ok(file)
    }

    /// Closes its file unless it was used since the last call, and says whether it stays open.
    pub fn rest(&self) -> bool {
        if !self.was_used.take() {
            self.file.take();
        }
        self.file.borrow().is_some()
    }

    /// About how many digests it has, or more.
    pub fn keys(&self) -> u64 {
        count_keys(self.info.entries, &self.fences)
    }

    pub fn may_hold(&self, digest: Digest, slots: &Range<Slot>) -> bool {
        let is_within = |gap: &Range<Slot>| gap.start <= slots.start && slots.end <= gap.end;
        self.filter.borrow().may_hold(digest, &Bits::of(digest))
            && !self.gaps.borrow().get(&digest).is_some_and(is_within)
    }

    pub fn note_gap(&self, digest: Digest, gap: Range<Slot>) {
        let mut gaps = self.gaps.borrow_mut();
        if gaps.len() >= MAX_GAPS {
            gaps.clear();
        }
        gaps.insert(digest, gap);
    }

    /// The pages that may hold the digest.
    pub fn pages_of(&self, digest: Digest) -> Range<u64> {
        let first = self.fences.partition_point(|&fence| fence < digest.high);
        let end = self.fences.partition_point(|&fence| fence <= digest.high);
        first.saturating_sub(1) as u64..end as u64
    }

    /// For a digest that has few pages.
    pub async fn find(&self, log: &Log, wanted: Digest) -> Result<Vec<Slot>, StorageError> {
        let mut slots = Vec::new();
        let note = |(digest, slot)| slots.extend((digest == wanted).then_some(slot));
        self.read_pages(log, self.pages_of(wanted), note).await?;
        Ok(slots)
    }

    /// The page from which to read for the entries from `start` on.
    pub async fn seek(&self, log: &Log, start: KeyEntry) -> Result<u64, StorageError> {
        let mut pages = self.pages_of(start.0);
        // The slots at which the pages at the two bounds begin.
        let (mut low, mut high, mut step) = (None, None, 0);
        while pages.end - pages.start > 2 {
            step += 1;
            let guess = match (low, high) {
                (None, _) if step == 1 => pages.start + 1,
                (_, None) if step == 2 => pages.end - 1,
                // A digest's records tend to be spread evenly. Halving now and then covers those that are not.
                (Some(low), Some(high)) if step % 3 != 2 => {
                    let part = (start.1.0 - low) as f64 / (high - low) as f64;
                    pages.start + (part * (pages.end - pages.start) as f64) as u64
                }
                _ => pages.start.midpoint(pages.end),
            };
            let page = guess.clamp(pages.start + 1, pages.end - 1);
            let first = self.first_entry(log, page).await?;
            let slot = first.filter(|it| it.0 == start.0).map(|it| it.1.0);
            match first <= Some(start) {
                true => (pages.start, low) = (page, slot),
                false => (pages.end, high) = (page, slot),
            }
        }
        Ok(pages.start)
    }

    async fn first_entry(&self, log: &Log, page: u64) -> Result<Option<KeyEntry>, StorageError> {
        let mut first = self.first_entries.borrow().get(&page).copied();
        if first.is_none() {
            self.read_pages(log, page..page + 1, |entry| _ = first.get_or_insert(entry))
                .await?;
            let mut known = self.first_entries.borrow_mut();
            if known.len() >= MAX_FIRST_ENTRIES {
                known.clear();
            }
            known.extend(first.map(|entry| (page, entry)));
        }
        Ok(first)
    }

    pub async fn read_pages(
        &self,
        log: &Log,
        pages: Range<u64>,
        mut visit: impl FnMut(KeyEntry),
    ) -> Result<(), StorageError> {
        if pages.is_empty() {
            return Ok(());
        }
        let length = (pages.end - pages.start) as usize * BLOCK;
        let file = self.open_file(log).await?;
        let bytes = file.read(position_of(pages.start), length).await;
        let bytes = bytes.on("read", &self.path)?;
        let mut blocks = bytes.chunks_exact(BLOCK);
        for page in pages {
            let block = blocks.next().and_then(<[u8]>::split_last_chunk);
            let Some((content, _)) =
                block.filter(|(content, crc)| page_crc(page, content) == **crc)
            else {
                let cause = "a page does not match its CRC";
                return Err(StorageError::damaged(&self.path, position_of(page), cause));
            };
            let count = PAGE_ENTRIES.min(self.info.entries - page * PAGE_ENTRIES);
            for mut entry in content.chunks_exact(ENTRY_BYTES).take(count as usize) {
                let (high, low) = (entry.get_u64_le(), entry.get_u64_le());
                visit((Digest { high, low }, Slot(entry.get_u64_le())));
            }
        }
        Ok(())
    }
}

pub struct RunWriter {
    number: u64,
    path: PathBuf,
    file: Rc<dyn File>,
    entries: u64,
    fences: Vec<u64>,
    filter: Filter,
    /// Not written yet. It starts on a block, at `position`.
    pending: Vec<u8>,
    position: u64,
}

impl RunWriter {
    pub async fn create(
        log: &Log,
        memory: &Rc<KeyMemory>,
        number: u64,
        max_keys: u64,
    ) -> Result<Self, StorageError> {
        let path = path(log, number);
        let file = log.store().open(&path, Access::Create).await?;
        let mut pending = blob::encode(MAGIC, &());
        pending.resize(BLOCK, 0);
        Ok(Self {
            number,
            path,
            file,
            entries: 0,
            fences: Vec::new(),
            filter: Filter::for_keys(memory, max_keys),
            pending,
            position: 0,
        })
    }

    /// Adds entries that follow the last in order.
    pub async fn extend(&mut self, entries: &[KeyEntry]) -> Result<(), StorageError> {
        for &(digest, slot) in entries {
            if self.entries.is_multiple_of(PAGE_ENTRIES) {
                self.fences.push(digest.high);
            }
            self.filter.insert(digest);
            for word in [digest.high, digest.low, slot.0] {
                self.pending.put_u64_le(word);
            }
            self.entries += 1;
            if self.entries.is_multiple_of(PAGE_ENTRIES) {
                self.close_page();
                if self.pending.len() >= 2 * BYTES_AT_ONCE {
                    self.write_pending().await?;
                }
            }
        }
        Ok(())
    }

    fn close_page(&mut self) {
        let end = self.pending.len().next_multiple_of(BLOCK);
        self.pending.resize(end - 4, 0);
        let crc = page_crc(self.fences.len() as u64 - 1, &self.pending[end - BLOCK..]);
        self.pending.put_slice(&crc);
    }

    async fn write_pending(&mut self) -> Result<(), StorageError> {
        let written = self.file.write(self.position, Aligned::of(&self.pending));
        written.await.on("write", &self.path)?;
        self.position += self.pending.len() as u64;
        self.pending.clear();
        Ok(())
    }

    /// Gives `None` if it got no entry.
    pub async fn finish(mut self, log: &Log) -> Result<Option<Run>, StorageError> {
        if self.entries == 0 {
            return Ok(None);
        }
        if !self.entries.is_multiple_of(PAGE_ENTRIES) {
            self.close_page();
        }
        // A merge sizes the filter before it knows how many entries still count.
        self.filter.fit_to(count_keys(self.entries, &self.fences));
        let (mut pending, mut position) = (self.pending, self.position);
        let mut words = self
            .fences
            .iter()
            .copied()
            .chain(self.filter.words())
            .peekable();
        let mut trailer_crc = 0;
        while words.peek().is_some() {
            let start = pending.len();
            for word in words.by_ref().take(BYTES_AT_ONCE / 8) {
                pending.put_u64_le(word);
            }
            trailer_crc = crc32c::crc32c_append(trailer_crc, &pending[start..]);
            let written = self.file.write(position, Aligned::of(&pending));
            written.await.on("write", &self.path)?;
            position += pending.len() as u64;
            pending.clear();
        }
        drop(words);
        log.store().sync_dir(log.dir()).await?;
        let info = RunInfo {
            number: self.number,
            entries: self.entries,
            filter_blocks: self.filter.block_count() as u64,
            trailer_crc,
        };
        Ok(Some(Run::new(info, self.path, self.fences, self.filter)))
    }
}
