//! Makes a new log of a damaged one's intact segments and of frames that it is given.
//!
//! It changes no file of the old log until one rename puts the new checkpoint in force.

use std::rc::Rc;

use super::checkpoint::{self, Manifest};
use super::log::State;
use super::{Frame, Log, Rewrite, StorageError, Summary, Survey, TermStart, Tip};
use crate::model::LogIndex;

pub struct Repair<'a> {
    log: &'a Log,
    rewrite: Rewrite<'a>,
    manifest: Manifest,
}

impl Survey {
    /// A log in the same directory, which serves only to write segments aside.
    pub fn workbench(&self) -> Rc<Log> {
        let state = State {
            last_generation: self.last_generation.max(self.manifest.last_generation),
            has_dir: true,
            ..State::default()
        };
        Log::new(self.store.clone(), self.dir.clone(), state)
    }
}

impl<'a> Repair<'a> {
    /// With `survey`, entries keep their indexes.
    pub fn new(workbench: &'a Log, survey: Option<&Survey>) -> Self {
        let manifest = survey.map(|Survey { manifest, .. }| Manifest {
            terms: manifest.terms.clone(),
            swept_through: manifest.swept_through,
            ..Manifest::default()
        });
        Self {
            log: workbench,
            rewrite: Rewrite::new(workbench, &[]),
            manifest: manifest.unwrap_or_default(),
        }
    }

    pub fn tip(&self) -> Tip {
        self.manifest.tip
    }

    /// Moves on past entries that need no frame.
    pub fn skip_to(&mut self, tip: Tip) {
        if tip.index > self.manifest.tip.index {
            self.manifest.tip = tip;
        }
    }

    pub fn last_term(&self) -> Option<TermStart> {
        let begun = |start: &&TermStart| start.index <= self.tip().index.next();
        self.manifest.terms.iter().rfind(begun).copied()
    }

    pub async fn keep(&mut self, segment: Summary) -> Result<(), StorageError> {
        self.end_segment().await?;
        self.manifest.segments.push(segment);
        self.skip_to(Tip {
            index: segment.last_index,
            end_offset: segment.end_offset,
            append_time_ms: segment.last_append_ms,
        });
        Ok(())
    }

    pub async fn push(&mut self, frame: Frame) -> Result<(), StorageError> {
        if !self.rewrite.has_room_for(&frame, i64::MAX) {
            self.end_segment().await?;
        }
        let (header, terms) = (frame.header, &mut self.manifest.terms);
        if terms.last().is_none_or(|last| last.term < header.term) {
            terms.push(TermStart {
                term: header.term,
                index: header.index,
                offset: header.base_offset,
            });
        }
        self.manifest.tip = Tip::after(&header);
        self.rewrite.push(frame).await
    }

    pub async fn end_segment(&mut self) -> Result<(), StorageError> {
        let full = std::mem::replace(&mut self.rewrite, Rewrite::new(self.log, &[]));
        if let Some(segment) = full.finish().await? {
            segment.save_index(&self.log.store).await?;
            self.manifest.segments.push(segment.summary());
        }
        Ok(())
    }

    /// `state` covers the entries up to `applied`.
    pub async fn finish(mut self, applied: LogIndex, state: &[u8]) -> Result<(), StorageError> {
        self.end_segment().await?;
        self.manifest.applied = applied;
        self.manifest.last_generation = self.log.state.borrow().last_generation;
        let Log { store, dir, .. } = self.log;
        store.create_dir(dir).await?;
        checkpoint::write(self.log, &self.manifest, state).await?;
        if self.manifest.tip.index == LogIndex(0) {
            store.remove_witness(dir).await?;
        }
        Ok(())
    }
}
