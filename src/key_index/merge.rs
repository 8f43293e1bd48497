//! Merges runs, so that a lookup meets few of them and the entries of ended records go.

use std::rc::Rc;

use super::KeyIndex;
use super::run::{PAGES_AT_ONCE, Run, RunWriter};
use crate::lifetime::KeyEntry;
use crate::runtime::Pacer;
use crate::storage::{Log, StorageError};

/// A merge makes its largest run about this many times larger, which bounds how often an entry is rewritten.
const GROWTH: u64 = 4;
const MAX_INPUTS: usize = 16;
const ENTRIES_PER_SLICE: usize = 2048;

impl KeyIndex {
    /// The runs worth merging, if live records account for `live_entries` at most.
    fn due_runs(&self, live_entries: u64) -> Vec<Rc<Run>> {
        let mut runs = self.runs.borrow().clone();
        runs.sort_by_key(|run| run.info.entries);
        let total: u64 = runs.iter().map(|run| run.info.entries).sum();
        if total > live_entries * 2 {
            return runs.split_off(runs.len().saturating_sub(MAX_INPUTS));
        }
        let (mut smaller, mut count) = (0, 0);
        for (n, run) in runs.iter().take(MAX_INPUTS).enumerate() {
            // Runs of one size differ a little, so the smaller ones may fall half a run short.
            if smaller * 4 >= run.info.entries * (4 * GROWTH - 6) {
                count = n + 1;
            }
            smaller += run.info.entries;
        }
        runs.truncate(count);
        runs
    }

    pub fn wants_merge(&self, live_entries: u64) -> bool {
        self.damage.borrow().is_none() && !self.due_runs(live_entries).is_empty()
    }

    /// `keep_live` drops the entries of ended records from a list.
    pub async fn merge(
        &self,
        live_entries: u64,
        keep_live: impl Fn(&mut Vec<KeyEntry>),
    ) -> Result<(), StorageError> {
        let inputs = self.due_runs(live_entries);
        let count = inputs.iter().map(|run| run.keys()).sum::<u64>();
        let fill = async |writer: &mut RunWriter| self.fill(writer, &inputs, keep_live).await;
        let output = self.write_run(count.min(live_entries), fill).await;

        let mut runs = self.runs.borrow_mut();
        let is_input = |run: &Rc<Run>| inputs.iter().any(|input| Rc::ptr_eq(input, run));
        let mut retired = self.retired.borrow_mut();
        match output {
            // The index was emptied meanwhile.
            output if !runs.iter().any(is_input) => {
                retired.extend(output.ok().flatten().map(|run| run.info.number));
            }
            Ok(output) => {
                runs.retain(|run| !is_input(run));
                runs.extend(output);
                retired.extend(inputs.iter().map(|run| run.info.number));
            }
            Err(error) if error.is_damage() => _ = self.damage.replace(Some(error)),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn fill(
        &self,
        writer: &mut RunWriter,
        inputs: &[Rc<Run>],
        keep_live: impl Fn(&mut Vec<KeyEntry>),
    ) -> Result<(), StorageError> {
        let mut cursors: Vec<_> = inputs.iter().map(|run| Cursor::new(run)).collect();
        let mut pacer = Pacer::new(&self.log.store().scheduler);
        let mut slice = Vec::with_capacity(ENTRIES_PER_SLICE);
        loop {
            self.log.failure().map_or(Ok(()), Err)?;
            for cursor in &mut cursors {
                cursor.refill(&self.log).await?;
            }
            cursors.retain(|cursor| !cursor.rest().is_empty());
            // Every entry up to the lowest of these is at hand, so they can be sorted together.
            let per_run = (ENTRIES_PER_SLICE / cursors.len().max(1)).max(1);
            let bounds = cursors
                .iter()
                .map(|c| c.rest()[per_run.min(c.rest().len()) - 1]);
            let Some(bound) = bounds.min() else {
                return Ok(());
            };
            slice.clear();
            for cursor in &mut cursors {
                let count = cursor.rest().partition_point(|&entry| entry <= bound);
                slice.extend_from_slice(&cursor.rest()[..count]);
                cursor.taken += count;
            }
            keep_live(&mut slice);
            slice.sort();
            writer.extend(&slice).await?;
            pacer.pace().await;
        }
    }
}

struct Cursor<'a> {
    run: &'a Run,
    next_page: u64,
    entries: Vec<KeyEntry>,
    taken: usize,
}

impl<'a> Cursor<'a> {
    fn new(run: &'a Run) -> Self {
        Self {
            run,
            next_page: 0,
            entries: Vec::new(),
            taken: 0,
        }
    }

    fn rest(&self) -> &[KeyEntry] {
        &self.entries[self.taken..]
    }

    async fn refill(&mut self, log: &Log) -> Result<(), StorageError> {
        let pages = self.next_page..self.run.info.pages().min(self.next_page + PAGES_AT_ONCE);
        if self.rest().is_empty() && !pages.is_empty() {
            (self.next_page, self.taken) = (pages.end, 0);
            self.entries.clear();
            self.run
                .read_pages(log, pages, |entry| self.entries.push(entry))
                .await?;
        }
        Ok(())
    }
}
