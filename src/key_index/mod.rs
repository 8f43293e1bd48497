//! The part of a partition's key index that is on disk: sorted runs, each behind a filter.
//!
//! A checkpoint names the runs that go with its state. A run that is replaced stays on disk
//! until a later checkpoint has left it out.

mod filter;
mod memory;
mod merge;
mod run;
mod scan;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};

pub use memory::KeyMemory;
pub use run::RunInfo;
use run::{Run, RunWriter};

use crate::lifetime::{Digest, KeyEntry, KeyTable, Liveness, Slot};
use crate::runtime::Pacer;
use crate::storage::{Log, StorageError};

/// The index of a replica that has just caught up counts as damaged, for this cause.
pub const NOT_YET_MADE: &str = "its checkpoint lists no key index";
const READS_AT_ONCE: usize = 32;
/// Their blocks in two filters fit in a core's first cache.
const PROBES_AT_ONCE: usize = 64;
/// Of one digest, in a lookup.
const MAX_FULL_PAGES: u64 = 4;

/// Whether the damage is to a key index, and so loses nothing.
pub fn is_own_damage(error: &StorageError) -> bool {
    let StorageError::Damaged { path, cause, .. } = error else {
        return false;
    };
    let name = path.file_name().and_then(|name| name.to_str());
    *cause == NOT_YET_MADE || name.and_then(run::parse_file_name).is_some()
}

/// Lives on the partition's shard. Lookups, one new run and one merge may be under way at once.
pub struct KeyIndex {
    log: Rc<Log>,
    memory: Rc<KeyMemory>,
    runs: RefCell<Vec<Rc<Run>>>,
    /// The numbers of files that wait for a checkpoint to remove them.
    retired: RefCell<Vec<u64>>,
    last_number: Cell<u64>,
    /// The partition's part of the shard's memory for tables.
    table_bytes: Cell<usize>,
    /// Its part of the memory for ended sets and aborted transactions.
    state_bytes: Cell<usize>,
    /// Found at start-up or by a merge. No lookup is answered until the index is made again.
    damage: RefCell<Option<StorageError>>,
}

impl KeyIndex {
    pub async fn open(
        log: &Rc<Log>,
        memory: Rc<KeyMemory>,
        listed: Option<&[RunInfo]>,
    ) -> Result<Self, StorageError> {
        let lacking = || StorageError::damaged(log.dir(), 0, NOT_YET_MADE);
        let damage = RefCell::new(listed.is_none().then(lacking));
        let listed = listed.unwrap_or_default();
        let names = log.store().list(log.dir()).await?;
        let found = names.iter().filter_map(|name| run::parse_file_name(name));
        let known = found.clone().chain(listed.iter().map(|info| info.number));
        let index = Self {
            log: log.clone(),
            memory,
            runs: RefCell::default(),
            retired: RefCell::default(),
            last_number: Cell::new(known.max().unwrap_or(0)),
            table_bytes: Cell::new(0),
            state_bytes: Cell::new(0),
            damage,
        };
        let is_stray = |number: &u64| listed.iter().all(|info| info.number != *number);
        index.remove(found.filter(is_stray).collect()).await?;
        for &info in listed {
            match Run::open(log, &index.memory, info).await {
                Ok(run) => index.runs.borrow_mut().push(Rc::new(run)),
                Err(error) if error.is_damage() => {
                    index.retired.borrow_mut().push(info.number);
                    index.damage.replace(Some(error));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(index)
    }

    pub fn damage(&self) -> Option<StorageError> {
        self.damage.borrow().clone()
    }

    /// Reads every page.
    pub async fn verify(&self) -> Result<(), StorageError> {
        self.damage().map_or(Ok(()), Err)?;
        let runs = self.runs.borrow().clone();
        for run in runs {
            let pages = run.info.pages();
            for first in (0..pages).step_by(run::PAGES_AT_ONCE as usize) {
                run.read_pages(
                    &self.log,
                    first..pages.min(first + run::PAGES_AT_ONCE),
                    drop,
                )
                .await?;
            }
        }
        Ok(())
    }

    /// What the runs hold for those of the digests that they know. It takes out of `digests` those
    /// that it leaves for [`Self::scan`], since they have many records or it has read enough.
    pub async fn look_up(
        &self,
        digests: &mut Vec<Digest>,
    ) -> Result<Vec<(Digest, Vec<Slot>)>, StorageError> {
        self.damage().map_or(Ok(()), Err)?;
        let runs = self.runs.borrow().clone();
        let mut likely = Vec::new();
        let mut wanted = Vec::with_capacity(PROBES_AT_ONCE.min(digests.len()));
        for some in digests.chunks(PROBES_AT_ONCE).filter(|_| !runs.is_empty()) {
            wanted.clear();
            wanted.extend(some.iter().copied().map(filter::Bits::of));
            some.iter()
                .for_each(|&it| runs[0].filter.borrow().prefetch(it));
            for (n, run) in runs.iter().enumerate() {
                // Each filter is probed while the next one's blocks are on their way.
                let next = runs.get(n + 1).unwrap_or(run).filter.borrow();
                let filter = run.filter.borrow();
                for (&digest, wanted) in some.iter().zip(&wanted) {
                    next.prefetch(digest);
                    if filter.may_hold(digest, wanted) {
                        likely.push((digest, n));
                    }
                }
            }
        }
        likely.sort_unstable();
        likely.dedup();
        // A page that is one digest's alone holds many records. The pages at its edges may hold few.
        let (mut left_out, mut full_pages) = (Vec::new(), 0);
        for hits in likely.chunk_by(|a, b| a.0 == b.0) {
            let spans = hits.iter().map(|&(digest, n)| runs[n].pages_of(digest));
            let pages: u64 = spans.map(|it| (it.end - it.start).saturating_sub(2)).sum();
            match pages <= MAX_FULL_PAGES && full_pages + pages <= MAX_FULL_PAGES * 64 {
                true => full_pages += pages,
                false => left_out.push(hits[0].0),
            }
        }
        if !left_out.is_empty() {
            likely.retain(|(digest, _)| left_out.binary_search(digest).is_err());
            digests.retain(|digest| left_out.binary_search(digest).is_err());
        }
        self.memory.disk_lookups.add(likely.len() as u64);
        for &(_, n) in &likely {
            runs[n].open_file(&self.log).await?;
        }
        let reads = likely
            .iter()
            .map(|&(digest, n)| runs[n].find(&self.log, digest));
        let found: Vec<_> = stream::iter(reads)
            .buffered(READS_AT_ONCE)
            .try_collect()
            .await?;
        let mut stored: Vec<(Digest, Vec<Slot>)> = Vec::new();
        for (&(digest, _), slots) in likely.iter().zip(found) {
            match stored.last_mut() {
                Some((last, all)) if *last == digest => all.extend(slots),
                _ => stored.push((digest, slots)),
            }
        }
        Ok(stored)
    }

    /// Writes those of the entries that are live as a new run, if any is.
    pub async fn add_run(
        &self,
        lists: &mut [Vec<KeyEntry>],
        liveness: &Liveness,
    ) -> Result<Option<RunInfo>, StorageError> {
        let (mut pacer, mut count) = (Pacer::new(&self.log.store().scheduler), 0);
        for list in lists.iter_mut() {
            list.retain(|(_, slot)| liveness.is_live(slot.offset()));
            list.sort_unstable_by_key(|&(digest, slot)| (digest.high, digest.low, slot));
            count += list.chunk_by(|a, b| a.0 == b.0).count() as u64;
            pacer.pace().await;
        }
        let run = self.write_run(count, async |writer| {
            for list in lists.iter() {
                writer.extend(list).await?;
                pacer.pace().await;
            }
            Ok(())
        });
        let run = run.await?;
        self.runs.borrow_mut().extend(run.clone());
        Ok(run.map(|run| run.info))
    }

    /// Makes a run of up to `count` digests, whose entries `fill` gives in order.
    async fn write_run(
        &self,
        count: u64,
        fill: impl AsyncFnOnce(&mut RunWriter) -> Result<(), StorageError>,
    ) -> Result<Option<Rc<Run>>, StorageError> {
        if count == 0 {
            return Ok(None);
        }
        let number = self.last_number.get() + 1;
        self.last_number.set(number);
        let write = async {
            let mut writer = RunWriter::create(&self.log, &self.memory, number, count).await?;
            fill(&mut writer).await?;
            writer.finish(&self.log).await
        };
        let run = write.await;
        if !matches!(run, Ok(Some(_))) && self.remove(vec![number]).await.is_err() {
            self.retired.borrow_mut().push(number);
        }
        run.map(|run| run.map(Rc::new))
    }

    /// Forgets every entry. No new run may be under way.
    pub fn clear(&self) {
        let numbers = self.runs.take().into_iter().map(|run| run.info.number);
        self.retired.borrow_mut().extend(numbers);
        self.damage.take();
    }

    /// For a checkpoint: the runs that it lists, unless they are incomplete, and the files that it frees.
    pub fn snapshot(&self) -> (Option<Vec<RunInfo>>, Vec<u64>) {
        let runs = self.runs.borrow().iter().map(|run| run.info).collect();
        (
            self.damage().is_none().then_some(runs),
            self.retired.borrow().clone(),
        )
    }

    pub async fn remove(&self, numbers: Vec<u64>) -> Result<(), StorageError> {
        for number in numbers {
            self.log
                .store()
                .remove(&run::path(&self.log, number))
                .await?;
            self.retired.borrow_mut().retain(|&other| other != number);
        }
        Ok(())
    }

    pub fn size_on_disk(&self) -> u64 {
        self.runs
            .borrow()
            .iter()
            .map(|run| run.info.size_bytes())
            .sum()
    }

    pub fn table_bytes(&self) -> usize {
        self.table_bytes.get()
    }

    pub fn account_table(&self, size_bytes: usize) {
        self.memory
            .resize_table(self.table_bytes.replace(size_bytes), size_bytes);
    }

    pub fn new_table(&self) -> KeyTable {
        KeyTable::new(self.memory.chunk_len())
    }

    /// Whether the counts of long lists alone take more than their part.
    pub fn are_counts_too_large(&self, size_bytes: usize) -> bool {
        self.memory.are_counts_too_large(size_bytes)
    }

    pub fn account_state(&self, size_bytes: usize) {
        self.memory
            .resize_state(self.state_bytes.replace(size_bytes), size_bytes);
    }

    /// Whether the shard's ended sets and aborted transactions have used up their memory, and this
    /// partition's are among the larger.
    pub fn is_state_too_large(&self) -> bool {
        self.memory.is_state_too_large(self.state_bytes.get())
    }

    /// Whether the shard's tables are too large, and this one is among the larger.
    pub fn must_spill(&self) -> bool {
        self.memory.must_spill(self.table_bytes.get())
    }

    /// How little it would cost to save memory on one of its filters, or 0 if none can shrink.
    pub fn filter_slack(&self) -> u64 {
        let runs = self.runs.borrow();
        let slacks = runs.iter().map(|run| run.filter.borrow().slack());
        slacks.max().unwrap_or(0)
    }

    /// Trades memory for more reads of the disk.
    pub fn shrink_a_filter(&self) {
        let runs = self.runs.borrow();
        if let Some(run) = runs.iter().max_by_key(|run| run.filter.borrow().slack()) {
            run.filter.borrow_mut().shrink();
        }
    }

    /// Closes the files that no lookup has used since the last call, and says whether any stay open.
    pub fn rest(&self) -> bool {
        self.runs.borrow().iter().filter(|run| run.rest()).count() > 0
    }
}

impl Drop for KeyIndex {
    fn drop(&mut self) {
        self.account_table(0);
        self.account_state(0);
    }
}
