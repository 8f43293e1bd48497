//! Kafka's keep-latest compaction. It finds the records that end, and leaves their bytes to the sweep.
//!
//! A pass maps the keys of the dirty range, or of as much of it as memory holds. That finds what
//! is superseded within the range. One look at the clean records before it finds the rest.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::{Cleaner, JobError, sweep};
use crate::lifetime::{Cleaning, Digest, DigestMap};
use crate::model::{LogConfig, Offset};
use crate::partition::clock::Clock;
use crate::partition::entry::{self, Command};
use crate::record::BatchHeader;
use crate::storage::{StorageError, StoredFrame};

/// A pass appends what it has found whenever it is this many records, which bounds an entry's size.
const ENDED_PER_COMMAND: u64 = 1 << 19;
const MAP_PARTS: usize = 64;
const RECORDS_PER_LOOK: usize = 1024;
/// Their misses of the processor's cache overlap.
const PROBES_AT_ONCE: usize = 64;
/// In a map that has just doubled, and is counted as if it were about to again.
const MAP_BYTES_PER_KEY: usize = 128;

/// The latest offset of each key. It is cut up, so that no part's growth stalls the shard.
struct KeyMap(Vec<DigestMap<Offset>>);

impl KeyMap {
    fn part(&mut self, digest: Digest) -> &mut DigestMap<Offset> {
        &mut self.0[digest.high as usize % MAP_PARTS]
    }

    fn prefetch(&mut self, probes: &[(Digest, Offset)]) {
        (probes.iter()).for_each(|&(key, _)| self.part(key).prefetch_place(key));
        (probes.iter()).for_each(|&(key, _)| self.part(key).prefetch_entry(key));
    }

    /// Whether one more doubling of a part that is nearly full could pass the limit.
    fn is_full(&self, limit_bytes: usize) -> bool {
        let grown =
            |part: &DigestMap<Offset>| part.size_bytes() << u8::from(part.is_about_to_grow());
        self.0.iter().map(grown).sum::<usize>() > limit_bytes
    }
}

struct Pass<'a> {
    cleaner: &'a Cleaner,
    latest: KeyMap,
    /// Records that the map has yet to be asked about.
    probes: Vec<(Digest, Offset)>,
    found: Cleaning,
    found_count: u64,
    generation: u64,
}

impl Cleaner {
    /// Whether Kafka's rule is in force, which `whittle.keep` replaces.
    pub(super) fn is_compacted(&self, config: &LogConfig) -> bool {
        let state = self.reader.state();
        let has_rules = state.latest_rules.is_some() || state.lifetimes.rules().is_some();
        config.compact && config.keep.is_none() && !has_rules
    }

    /// The dirty range, if a pass is due. As in Kafka it ends before the open segment.
    pub(super) fn plan_compaction(&self, clock: &mut Clock) -> Option<Range<Offset>> {
        let config = self.core.config();
        if !self.is_compacted(&config) || self.sequencer.writing_epoch().is_err() {
            return None;
        }
        let state = self.reader.state();
        let start = state.lifetimes.clean_below().max(state.marks().log_start);
        let mut loads = self.reader.segment_loads();
        loads.truncate(loads.len() - usize::from(self.core.log.open_segment().is_some()));
        let (mut clean_bytes, mut dirty_bytes, mut end) = (0, 0, start);
        let mut is_overdue = false;
        for load in &loads {
            let summary = load.summary;
            if summary.end_offset <= start {
                clean_bytes += load.live_bytes();
                continue;
            }
            if !clock.has_passed(summary.last_batch_ms, config.min_compaction_lag_ms) {
                break;
            }
            is_overdue |= clock.has_passed(summary.first_append_ms, config.max_compaction_lag_ms);
            dirty_bytes += load.live_bytes();
            end = summary.end_offset.min(state.settled.offset);
        }
        let enough = (clean_bytes + dirty_bytes) as f64 * config.min_cleanable_dirty_ratio;
        // A pass that memory cut short goes on, whatever the ratio has become.
        let is_cut_short = start < self.schedule.compaction_goal.get();
        (end > start && (is_overdue || is_cut_short || dirty_bytes as f64 >= enough))
            .then_some(start..end)
    }

    pub(super) async fn compact(&self, dirty: Range<Offset>) -> Result<(), JobError> {
        let keys = self.reader.count_live(dirty.clone()) as usize + RECORDS_PER_LOOK;
        let memory =
            (self.core.shared.key_memory).reserve_map(keys.saturating_mul(MAP_BYTES_PER_KEY));
        let mut pass = Pass {
            cleaner: self,
            latest: KeyMap(vec![DigestMap::default(); MAP_PARTS]),
            probes: Vec::new(),
            found: Cleaning::default(),
            found_count: 0,
            generation: self.sequencer.generation(),
        };
        if dirty.start >= self.schedule.compaction_goal.get() {
            self.schedule.compaction_goal.set(dirty.end);
        }
        let reached = pass.map_dirty(dirty.clone(), memory.size_bytes()).await?;
        pass.sift_clean(Offset(0)..dirty.start).await?;
        pass.found.clean_below = Some(reached);
        pass.append().await?;
        let (from, is_partial) = (dirty.start, reached < dirty.end);
        tracing::debug!(partition = %self.core.name, %from, to = %reached, is_partial, "compacted");
        Ok(())
    }
}

impl Pass<'_> {
    /// Gives the offset that it reached.
    async fn map_dirty(
        &mut self,
        dirty: Range<Offset>,
        limit_bytes: usize,
    ) -> Result<Offset, JobError> {
        let cleaner = self.cleaner;
        let seed = cleaner.reader.state().lifetimes.seed();
        let mut walk = cleaner.reader.walk(dirty.clone(), usize::MAX);
        while let Some(frame) = walk.next_in_background().await? {
            let header = self.header_of(&frame)?;
            if cleaner.reader.state().is_committed_data(&header) {
                let (mut visited, mut full_at) = (0, None);
                cleaner
                    .reader
                    .visit_live(&frame, &dirty, |_, record| {
                        // One batch can hold more keys than the map.
                        visited += 1;
                        if visited % RECORDS_PER_LOOK == 0 && self.latest.is_full(limit_bytes) {
                            full_at.get_or_insert(record.offset);
                        }
                        if full_at.is_some() {
                            return;
                        }
                        // As in Kafka, a record without a key does not outlive a conversion.
                        let Some(key) = record.key.map(|key| seed.of_key(key)) else {
                            return self.end(record.offset);
                        };
                        self.queue_probe(key, record.offset, Self::note_latest);
                        if record.value.is_none() {
                            self.found.tombstones.insert(record.offset);
                        }
                    })
                    .await?;
                self.probe(Self::note_latest);
                if let Some(offset) = full_at {
                    return Ok(offset);
                }
            } else if !header.control {
                self.found_count += self.found.ended.insert_range(frame.header.offsets());
            }
            self.append_if_large().await?;
            if self.latest.is_full(limit_bytes) {
                break;
            }
        }
        Ok(walk.rest.start)
    }

    /// Ends the clean records that the map supersedes, and old control records that have no data left.
    async fn sift_clean(&mut self, clean: Range<Offset>) -> Result<(), JobError> {
        let cleaner = self.cleaner;
        let horizon_ms = cleaner
            .core
            .clock()
            .now_ms
            .saturating_sub(cleaner.core.config().clone().delete_retention_ms);
        let (seed, old_below) = {
            let lifetimes = &cleaner.reader.state().lifetimes;
            (lifetimes.seed(), lifetimes.clean_below_at(horizon_ms))
        };
        let mut has_data = FxHashSet::default();
        let mut walk = cleaner.reader.walk(clean.clone(), usize::MAX);
        while let Some(frame) = walk.next_in_background().await? {
            let header = self.header_of(&frame)?;
            if header.control {
                if !has_data.remove(&header.producer_id) && header.base_offset < old_below {
                    self.end(header.base_offset);
                }
                continue;
            }
            if header.transactional {
                has_data.insert(header.producer_id);
            }
            cleaner
                .reader
                .visit_live(&frame, &clean, |_, record| {
                    if let Some(key) = record.key {
                        self.queue_probe(seed.of_key(key), record.offset, Self::end_if_mapped);
                    }
                })
                .await?;
            self.probe(Self::end_if_mapped);
            self.append_if_large().await?;
        }
        Ok(())
    }

    fn queue_probe(
        &mut self,
        key: Digest,
        offset: Offset,
        act: impl Fn(&mut Self, Digest, Offset),
    ) {
        self.probes.push((key, offset));
        if self.probes.len() >= PROBES_AT_ONCE {
            self.probe(act);
        }
    }

    fn probe(&mut self, act: impl Fn(&mut Self, Digest, Offset)) {
        let mut probes = std::mem::take(&mut self.probes);
        self.latest.prefetch(&probes);
        (probes.drain(..)).for_each(|(key, offset)| act(self, key, offset));
        self.probes = probes;
    }

    fn note_latest(&mut self, key: Digest, offset: Offset) {
        let latest = self.latest.part(key).get_or_insert_with(key, || offset);
        let older = std::mem::replace(latest, offset);
        if older != offset {
            self.end(older);
        }
    }

    fn end_if_mapped(&mut self, key: Digest, offset: Offset) {
        if self.latest.part(key).get(key).is_some() {
            self.end(offset);
        }
    }

    fn header_of(&self, frame: &StoredFrame) -> Result<BatchHeader, StorageError> {
        let batch = entry::batch_of(frame).map_err(|error| self.cleaner.core.unreadable(error))?;
        Ok(batch.header)
    }

    fn end(&mut self, offset: Offset) {
        self.found_count += u64::from(self.found.ended.insert(offset));
    }

    async fn append_if_large(&mut self) -> Result<(), JobError> {
        if self.found_count >= ENDED_PER_COMMAND {
            self.append().await?;
        }
        Ok(())
    }

    async fn append(&mut self) -> Result<(), JobError> {
        let (cleaner, config) = (self.cleaner, self.cleaner.core.config().clone());
        if !cleaner.is_compacted(&config) {
            return Err(JobError::Refused);
        }
        let mut found = std::mem::take(&mut self.found);
        found.ended.shrink();
        found.tombstones.shrink();
        let is_last = found.clean_below.is_some();
        self.found_count = 0;
        cleaner
            .sequencer
            .command_in(self.generation, Command::Clean(found))
            .await?;
        if is_last {
            // These records have had their wait, so the sweep adds none of its own.
            let waited_ms = match config.max_compaction_lag_ms {
                i64::MAX => sweep::PATIENCE_MS,
                lag_ms => lag_ms.max(sweep::PATIENCE_MS),
            };
            cleaner
                .core
                .agenda
                .note_ending(cleaner.core.clock().now_ms.saturating_sub(waited_ms));
        }
        Ok(())
    }
}
