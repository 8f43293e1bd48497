//! Makes a sound partition of what can be read of a damaged one. No offset changes.
//!
//! Entries that the fold has yet to settle must follow each other without a gap, so stand-ins are
//! written for those that are lost. Without a checkpoint that is all of them, and they are renumbered.

use std::ops::Range;

use anyhow::Result;

use super::Inspection;
use crate::lifetime::{Cleaning, DigestSeed};
use crate::model::{LeaderEpoch, LogIndex, Offset};
use crate::partition::checkpointer::{self, Runs};
use crate::partition::entry::{self, Command, Entry};
use crate::partition::shared::Shared;
use crate::partition::state::{Position, State};
use crate::partition::{Partition, Resources};
use crate::record::MAX_INFLATED_BYTES;
use crate::storage::{Frame, FrameHeader, Repair, StorageError, StoredFrame, Survey, Tip, blob};

impl Inspection {
    fn saved_state(&self) -> Option<(State, Runs)> {
        checkpointer::decode(self.survey.saved.as_ref()?, &self.survey.dir).ok()
    }

    /// The offsets that no frame is left for, in order.
    fn holes(&self) -> Vec<Range<Offset>> {
        let applied = self.saved_state().map(|(state, _)| state.applied.offset);
        let past_tip = self.survey.tip.end_offset..applied.unwrap_or_default();
        let holes = self.survey.holes.iter().cloned().chain([past_tip]);
        holes.filter(|hole| !hole.is_empty()).collect()
    }

    /// What a repair would give up, as sentences.
    pub fn losses(&self) -> Vec<String> {
        let state = self.saved_state().map(|(state, _)| state);
        let mut losses = Vec::new();
        if self.survey.tip.index == LogIndex(0) && self.holes().is_empty() {
            return vec!["all its records are lost, and its offsets start again at 0".into()];
        }
        for hole in self.holes() {
            let liveness = state.as_ref().map(|state| state.lifetimes.liveness());
            let live = liveness.map_or((hole.end - hole.start) as u64, |it| {
                it.count_live(hole.clone())
            });
            let (first, last) = (hole.start, hole.end - 1);
            losses.push(format!(
                "offsets {first} to {last} are dropped, with up to {live} live record(s)"
            ));
        }
        let has_unsettled_holes =
            |state: &State| self.holes().iter().any(|it| it.end > state.settled.offset);
        if state.as_ref().is_none_or(has_unsettled_holes) {
            losses.push("records that a lost marker or checkpoint had ended come back, unless they were swept".into());
            losses.push("a transaction that may have lost its end is aborted".into());
        }
        losses
    }

    /// The disk of `resources` is written to. The old files are unlinked, and never changed.
    pub async fn repair(&self, resources: Resources) -> Result<()> {
        let shared = Shared::new(resources);
        let survey = Survey::take(shared.store.clone(), self.survey.dir.clone()).await?;
        let (workbench, saved, holes) = (survey.workbench(), self.saved_state(), self.holes());
        let keeps_indexes = saved.is_some();
        let random = || shared.scheduler().random();
        let (mut state, runs) =
            saved.unwrap_or_else(|| (State::new(DigestSeed(random(), random())), Some(Vec::new())));
        let mut copy = Copy {
            to: Repair::new(&workbench, keeps_indexes.then_some(&survey)),
            settled: state.settled,
            keeps_indexes,
            last_read: LogIndex(0),
        };
        for part in &survey.parts {
            match part.intact.filter(|_| keeps_indexes) {
                Some(segment) => {
                    copy.fill_up_to(segment.id.first_index, segment.base_offset)
                        .await?;
                    copy.to.keep(segment).await?;
                }
                None => {
                    survey
                        .each_frame(part, async |frame| copy.take(frame).await)
                        .await?
                }
            }
        }
        let (tip, applied) = (survey.tip, state.applied);
        copy.fill_up_to(
            tip.index.max(applied.index).next(),
            tip.end_offset.max(applied.offset),
        )
        .await?;
        for hole in &holes {
            state
                .lifetimes
                .end_lost(hole.start..hole.end.min(applied.offset));
        }
        let state = blob::serialize(&(state.to_stored(), runs), Vec::new());
        copy.to.finish(applied.index, &state).await?;

        let partition = Partition::open(shared, &self.spec, None).await?;
        let tidied = async {
            tidy_transactions(&partition, &holes).await?;
            partition.core().agenda.request_checkpoint();
            anyhow::Ok(partition.save().await?)
        };
        let outcome = tidied.await;
        partition.close().await;
        outcome
    }
}

struct Copy<'a> {
    to: Repair<'a>,
    settled: Position,
    keeps_indexes: bool,
    last_read: LogIndex,
}

impl Copy<'_> {
    async fn take(&mut self, frame: StoredFrame) -> Result<(), StorageError> {
        let header = frame.header;
        // A crash can leave a segment beside its rewrite.
        let is_repeated =
            header.index <= self.last_read || header.base_offset < self.to.tip().end_offset;
        let (Ok(entry), false) = (Entry::decode(&frame), is_repeated) else {
            return Ok(());
        };
        self.last_read = header.index;
        self.fill_up_to(header.index, header.base_offset).await?;
        let mut frame = Frame::from(frame);
        if self.keeps_indexes {
            return self.to.push(frame).await;
        }
        frame.header.index = self.to.tip().index.next();
        self.to.push(frame).await?;
        // Only the checkpoint knew that the records which a sweep took from this batch had ended.
        if let Entry::Batch(batch, _) = entry
            && header.record_count < header.offset_count
            && let Ok(records) = batch.records(MAX_INFLATED_BYTES)
        {
            let (mut cleaning, mut from) = (Cleaning::default(), header.base_offset);
            let stored = records.iter().flatten().map(|record| record.offset);
            for offset in stored.chain([header.end_offset()]) {
                cleaning.ended.insert_range(from..offset);
                from = offset + 1;
            }
            self.to
                .push(entry::command_frame(
                    self.next(0),
                    &Command::Clean(cleaning),
                ))
                .await?;
        }
        Ok(())
    }

    /// Writes stand-ins for whatever must lie before the entry at this index and offset.
    async fn fill_up_to(&mut self, index: LogIndex, offset: Offset) -> Result<(), StorageError> {
        if index <= self.settled.index {
            return Ok(());
        }
        self.to.skip_to(Tip {
            index: self.settled.index,
            end_offset: self.settled.offset,
            ..self.to.tip()
        });
        while self.to.tip().end_offset < offset
            || self.keeps_indexes && self.to.tip().index.next() < index
        {
            let count = (offset - self.to.tip().end_offset).clamp(0, u32::MAX.into());
            self.to
                .push(entry::lost_frame(self.next(count as u32)))
                .await?;
        }
        Ok(())
    }

    fn next(&self, offset_count: u32) -> FrameHeader {
        let tip = self.to.tip();
        FrameHeader {
            index: tip.index.next(),
            term: self
                .to
                .last_term()
                .map_or(LeaderEpoch(0), |start| start.term),
            base_offset: tip.end_offset,
            offset_count,
            append_time_ms: tip.append_time_ms,
            max_timestamp: -1,
            ..FrameHeader::default()
        }
    }
}

/// Makes up for commit and abort records that lay in the holes.
async fn tidy_transactions(partition: &Partition, holes: &[Range<Offset>]) -> Result<()> {
    for it in partition.producers() {
        let precedes_hole = |start| holes.iter().any(|hole| start < hole.end);
        if it.transaction_start.is_some_and(precedes_hole) {
            partition
                .end_transaction(it.producer, false, it.coordinator_epoch)
                .await?;
        }
    }
    // A consumer that meets no abort record takes the producer's later batches for aborted too.
    let mut cleaning = Cleaning::default();
    let aborted = partition.reader().state().transactions.all_aborted();
    for (id, offsets) in aborted {
        if holes.iter().any(|hole| hole.contains(&offsets.end)) {
            cleaning.ended.insert(offsets.end);
            let mut walk = partition.reader().walk(offsets, usize::MAX);
            while let Some(frame) = walk.next().await? {
                if entry::batch_of(&frame)?.header.producer_id == id {
                    cleaning.ended.insert_range(frame.header.offsets());
                }
            }
        }
    }
    if !cleaning.ended.is_empty() {
        partition
            .sequencer()
            .command(Command::Clean(cleaning))
            .await?;
    }
    Ok(())
}
