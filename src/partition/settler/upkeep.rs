//! Builds the key index from the log, and moves its table to disk.

use super::{Settler, Task};
use crate::key_index::{NOT_YET_MADE, RunInfo};
use crate::lifetime::{KeyEntry, KeyTable, Liveness};
use crate::model::Offset;
use crate::partition::entry::{self, Entry};
use crate::partition::turns::{FoldTurn, SaveKeysTurn};
use crate::runtime::Pacer;
use crate::storage::{StorageError, StoredFrame};

/// An index that is being built lets others be built after this much of its log.
const BUILD_TURN_BYTES: usize = 32 << 20;

/// Index entries on their way to disk, and the records that were live when they were taken.
///
/// A later ended set must not thin them out. A crash would replay from before those records
/// ended, find no entry to end them by, and so bring them back.
pub struct UnsavedKeys(Vec<Vec<KeyEntry>>, Liveness);

impl Settler {
    /// The index holds nothing that the log does not, so damage to it costs only a scan.
    pub async fn repair_key_index(&self) -> Result<(), StorageError> {
        let _turn = self.core.turns.fold().await;
        let Some(damage) = self.keys.damage() else {
            return Ok(());
        };
        self.note_key_damage(damage);
        let rebuilt = self.rebuild_key_index().await;
        rebuilt.inspect_err(|error| self.core.log.fail(error.clone()))
    }

    pub(super) fn note_key_damage(&self, error: StorageError) {
        if !matches!(
            error,
            StorageError::Damaged {
                cause: NOT_YET_MADE,
                ..
            }
        ) {
            tracing::warn!(partition = %self.core.name, "{error}; rebuilding the key index");
        }
    }

    /// Indexes the live records that are settled, and lets counts and tombstones act on them.
    pub(super) async fn rebuild_key_index(&self) -> Result<(), StorageError> {
        let end = self.state.borrow().settled.offset;
        self.rebuild_key_index_below(end).await
    }

    pub(super) async fn rebuild_key_index_below(&self, end: Offset) -> Result<(), StorageError> {
        let no_new_run = self.core.turns.save_keys().await;
        self.keys.clear();
        drop(no_new_run);
        self.state.borrow_mut().lifetimes.keys = self.keys.new_table();
        self.keys.account_table(0);
        self.core.agenda.request_checkpoint();
        let mut rest = Offset(0)..end;
        while self.state.borrow().lifetimes.is_indexed() && self.reader.next_live(rest.start) < end
        {
            let _turn = self.core.shared.index_builds.reserve(1).await;
            let (mut walk, mut read_bytes) = (self.reader.walk(rest, usize::MAX), 0);
            let mut pacer = self.core.pacer();
            while read_bytes < BUILD_TURN_BYTES
                && let Some(frame) = walk.next_paced().await?
            {
                read_bytes += frame.payload.len();
                Box::pin(self.index_again(&frame, end, &mut pacer)).await?;
            }
            rest = walk.rest;
        }
        Ok(())
    }

    async fn index_again(
        &self,
        frame: &StoredFrame,
        end: Offset,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        let unreadable = |error| self.core.unreadable(error);
        // A batch that is being settled lists its times afterwards.
        if entry::has_ttls(frame)
            && frame.header.index <= self.state.borrow().settled.index
            && let Entry::Batch(_, head) = Entry::decode(frame).map_err(unreadable)?
        {
            self.enter_ttls(&frame.header, &head.ttls, pacer).await?;
        }
        let batch = entry::batch_of(frame).map_err(unreadable)?;
        let task = match &mut *self.state.borrow_mut() {
            state if !state.lifetimes.lists_records() => return Ok(()),
            state if state.is_committed_data(&batch.header) => Task::Rebuild(end),
            state => match state.settle_other(&frame.header, &batch.header) {
                true => Task::ListAborted,
                false => return Ok(()),
            },
        };
        let pieces = self.reader.nested_pieces(&batch)?;
        self.fold_pieces(&frame.header, pieces, task, pacer).await?;
        Ok(())
    }

    /// Lists every record under its key from now on.
    pub async fn index_keys(&self, _: &FoldTurn<'_>) -> Result<(), StorageError> {
        if self.state.borrow_mut().lifetimes.enable_key_markers() {
            self.rebuild_key_index().await?;
        }
        Ok(())
    }

    pub(super) async fn keep_keys_within_budget(
        &self,
        between_records: bool,
    ) -> Result<(), StorageError> {
        let is_lopsided = {
            let table = &self.state.borrow().lifetimes.keys;
            self.keys.account_table(table.size_bytes());
            table.is_lopsided()
        };
        if is_lopsided || self.keys.must_spill() {
            Box::pin(self.spill(between_records)).await?;
        }
        Ok(())
    }

    /// Moves the key table to disk.
    pub async fn spill_keys(&self, _: &FoldTurn<'_>) -> Result<(), StorageError> {
        self.spill(true).await
    }

    /// Within a record the counts of long lists stay, or it might never end.
    async fn spill(&self, between_records: bool) -> Result<(), StorageError> {
        let turn = self.core.turns.save_keys().await;
        self.save_keys(&turn, self.take_unsaved_keys(&turn)).await?;
        let table = &mut self.state.borrow_mut().lifetimes.keys;
        table.forget_overgrown();
        // Busy keys are worth keeping, if saving them freed enough.
        let is_too_large = |table: &KeyTable| {
            self.keys.must_spill() && table.size_bytes() > self.keys.table_bytes() / 8 * 5
        };
        if is_too_large(table) {
            table.forget_all_but_newest();
        }
        if is_too_large(table) {
            table.forget_slots();
            if between_records && self.keys.are_counts_too_large(table.size_bytes()) {
                *table = self.keys.new_table();
            }
        }
        self.keys.account_table(table.size_bytes());
        tracing::debug!(partition = %self.core.name, "spilled keys");
        Ok(())
    }

    pub fn take_unsaved_keys(&self, _: &SaveKeysTurn<'_>) -> Option<UnsavedKeys> {
        let lifetimes = &mut self.state.borrow_mut().lifetimes;
        let lists = lifetimes.keys.take_unsaved();
        let has_any = lists.iter().any(|list| !list.is_empty());
        has_any.then(|| UnsavedKeys(lists, lifetimes.liveness().clone()))
    }

    /// Writes them as a run.
    pub async fn save_keys(
        &self,
        _: &SaveKeysTurn<'_>,
        unsaved: Option<UnsavedKeys>,
    ) -> Result<Option<RunInfo>, StorageError> {
        let Some(UnsavedKeys(mut lists, liveness)) = unsaved else {
            return Ok(None);
        };
        let saved = self.keys.add_run(&mut lists, &liveness).await;
        saved.inspect_err(|_| {
            let table = &mut self.state.borrow_mut().lifetimes.keys;
            table.restore_unsaved(lists.into_iter().flatten());
        })
    }
}
