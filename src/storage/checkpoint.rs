//! The one file that says which segments make up a log, and what its entries have added up to.
//!
//! Since the list and the state change together, a replay never needs a frame that a sweep removed.

use std::path::Path;
use std::rc::Rc;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::log::TermStart;
use super::memory::MANY_SEGMENTS;
use super::segment::{MAX_COUNT, Stretch};
use super::{Log, Segment, StorageError, Summary, Tip, blob};
use crate::model::{LogIndex, Offset};
use crate::runtime::Pacer;

pub const FILE_NAME: &str = "checkpoint";
pub const MAGIC: blob::Magic = b"whit-ckp";

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub segments: Vec<Summary>,
    /// The index of the last segment, if more frames may follow those that its summary covers.
    pub open_stretches: Option<Vec<Stretch>>,
    /// The last entry that the summaries cover. Recovery scans on from there.
    pub tip: Tip,
    /// The last entry that the state covers. Nothing up to here can be a torn tail.
    pub applied: LogIndex,
    pub terms: Vec<TermStart>,
    pub swept_through: LogIndex,
    pub last_generation: u64,
}

impl Manifest {
    /// Whether one that was read back describes a log.
    fn is_sound(&self) -> bool {
        let in_order = |a: &Summary, b: &Summary| {
            a.last_index < b.id.first_index && a.end_offset <= b.base_offset
        };
        let (last, tip) = (self.segments.last(), self.tip);
        let fits_open = |stretches| last.is_some_and(|last| last.is_indexed_by(stretches));
        self.segments.iter().all(Summary::is_sound)
            && self.segments.is_sorted_by(in_order)
            && last.is_none_or(|it| it.last_index <= tip.index && it.end_offset <= tip.end_offset)
            && self.open_stretches.as_deref().is_none_or(fits_open)
            && [tip.index.0, tip.end_offset.0 as u64, self.last_generation]
                .iter()
                .all(|&count| count < MAX_COUNT)
    }
}

/// The log's side of a checkpoint, taken at one moment.
pub struct Draft {
    pub manifest: Manifest,
    /// Listed, and never to change again.
    sealed: Vec<Rc<Segment>>,
    /// Not listed any more.
    retired: Vec<Rc<Segment>>,
    /// A retired segment that starts here or later may stay for a while, to be written over.
    pub reusable_from: Option<Offset>,
}

impl Log {
    /// Describes the log up to `applied`. Later entries are left to recovery's scan, since
    /// a new leader may yet replace them.
    pub fn draft(&self, applied: LogIndex) -> Draft {
        self.charge();
        let state = self.state.borrow();
        let mut manifest = Manifest {
            tip: state.durable,
            applied,
            swept_through: state.swept_through,
            last_generation: state.last_generation,
            ..Manifest::default()
        };
        let mut sealed = Vec::new();
        for segment in &state.segments {
            let summary = segment.summary();
            let is_open = state
                .open_segment()
                .is_some_and(|open| Rc::ptr_eq(open, segment));
            if summary.last_index <= applied && !is_open {
                manifest.segments.push(summary);
                sealed.push(segment.clone());
                continue;
            }
            let stretches = segment.stretches.borrow().clone().unwrap_or_default();
            let covered = match summary.last_index <= applied {
                true => stretches.len(),
                false => stretches.partition_point(|s| s.first_index <= applied.next()) - 1,
            };
            let (kept, rest) = stretches.split_at(covered);
            let summary = rest
                .first()
                .map_or(summary, |next| summary.before(kept, next));
            manifest.tip = Tip {
                index: summary.last_index,
                end_offset: summary.end_offset,
                append_time_ms: summary.last_append_ms,
            };
            if !kept.is_empty() {
                manifest.segments.push(summary);
                manifest.open_stretches = Some(kept.to_vec());
            }
            break;
        }
        let terms = state
            .terms
            .iter()
            .filter(|term| term.index <= manifest.tip.index);
        manifest.terms = terms.copied().collect();
        Draft {
            manifest,
            sealed,
            retired: state.retired.clone(),
            reusable_from: None,
        }
    }

    /// Makes the draft and `state` durable as one, and removes the files that they do not need.
    /// One runs at a time, in the order of their drafts.
    pub async fn checkpoint(&self, draft: Draft, state: &[u8]) -> Result<(), StorageError> {
        self.create_dir().await?;
        if draft.sealed.len() > MANY_SEGMENTS {
            self.store.scheduler.pause().await;
        }
        write(self, &draft.manifest, state).await?;
        drop(draft.manifest);
        if !draft.retired.is_empty() {
            self.store.journal.clear_retired(&self.dir).await?;
        }
        for some in draft.retired.chunks(MANY_SEGMENTS) {
            for segment in some {
                let may_stay = |from| segment.summary().base_offset >= from;
                if !(draft.reusable_from.is_some_and(may_stay)
                    && self.keep_as_spare(segment).await?)
                {
                    segment.remove_retired_files(&self.store).await?;
                }
            }
            // An erasure is reported once they are gone, so no power cut may bring them back.
            self.store.sync_dir(&self.dir).await?;
            let gone = FxHashSet::from_iter(some.iter().map(Rc::as_ptr));
            let retired = &mut self.state.borrow_mut().retired;
            retired.retain(|other| !gone.contains(&Rc::as_ptr(other)));
        }
        self.store.measure_free_space();
        let mut pacer = Pacer::new(&self.store.scheduler);
        for (n, segment) in (1..).zip(draft.sealed) {
            let saved = match self.has_many_segments() {
                true => segment.save_index_if_needed(&self.store).await,
                false => segment.save_index(&self.store).await,
            };
            if let Err(error) = saved {
                tracing::warn!(%error, "cannot save an index; it stays in memory");
            }
            if n % MANY_SEGMENTS == 0 {
                pacer.pace().await;
            }
        }
        Ok(())
    }
}

/// Bytes that are stored as a `Vec<u8>` is, but copied in one go.
struct Raw<'a>(&'a [u8]);

impl Serialize for Raw<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.0)
    }
}

pub async fn write(log: &Log, manifest: &Manifest, state: &[u8]) -> Result<(), StorageError> {
    let bytes = blob::encode(MAGIC, &(manifest, Raw(state)));
    blob::replace(&log.store, &log.dir.join(FILE_NAME), &bytes).await
}

/// The manifest and the state in a log's checkpoint.
pub async fn read(store: &super::Store, dir: &Path) -> Result<(Manifest, Vec<u8>), StorageError> {
    let path = dir.join(FILE_NAME);
    let (manifest, state): (Manifest, _) = blob::read(store, MAGIC, &path).await?;
    match manifest.is_sound() {
        true => Ok((manifest, state)),
        false => Err(StorageError::damaged(&path, 0, "it contradicts itself")),
    }
}
