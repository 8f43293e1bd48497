//! Answers questions from the key index. The asker has the turn to fold, so the index is that of
//! the settled records.

use std::ops::Range;

use super::{RECORDS_AT_ONCE, Settler};
use crate::lifetime::{Digest, Lifetimes, Need, Tick};
use crate::model::Offset;
use crate::partition::turns::FoldTurn;
use crate::runtime::Pacer;
use crate::storage::StorageError;

impl Settler {
    /// Loads lists that will be asked for, with their reads side by side.
    pub async fn preload(
        &self,
        _: &FoldTurn<'_>,
        digests: Vec<Digest>,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        for some in digests.chunks(RECORDS_AT_ONCE) {
            match self.load_lists(some.to_vec()).await {
                // The question that meets it has the index made again.
                Err(error) if error.is_damage() => break,
                loaded => loaded?,
            }
            if digests.len() > RECORDS_AT_ONCE {
                self.keep_keys_within_budget(true).await?;
                pacer.pace().await;
            }
        }
        Ok(())
    }

    /// As [`Self::preload`], for lists of which only the newest record will be asked for.
    pub async fn preload_newest(
        &self,
        turn: &FoldTurn<'_>,
        mut digests: Vec<Digest>,
        pacer: &mut Pacer,
    ) -> Result<(), StorageError> {
        {
            let lifetimes = &mut self.state.borrow_mut().lifetimes;
            let (table, liveness) = lifetimes.table();
            table.retain_unknown_newest(&mut digests, liveness);
        }
        self.preload(turn, digests, pacer).await
    }

    /// Asks until the question needs nothing more.
    pub async fn ask<T>(
        &self,
        _: &FoldTurn<'_>,
        pacer: &mut Pacer,
        mut question: impl FnMut(&mut Lifetimes) -> Result<T, Need>,
    ) -> Result<T, StorageError> {
        let mut may_repair = true;
        loop {
            let need = match question(&mut self.state.borrow_mut().lifetimes) {
                Ok(answer) => return Ok(answer),
                Err(need) => need,
            };
            match Box::pin(self.meet(need, pacer)).await {
                Err(error) if error.is_damage() && std::mem::take(&mut may_repair) => {
                    self.note_key_damage(error);
                    let rebuilt = Box::pin(self.rebuild_key_index()).await;
                    rebuilt.inspect_err(|error| self.core.log.fail(error.clone()))?;
                }
                met => met?,
            }
        }
    }

    /// Moves the table to disk if questions have made it too large.
    pub async fn finish_lookups(&self, _: &FoldTurn<'_>) -> Result<(), StorageError> {
        self.keep_keys_within_budget(true).await
    }

    /// Up to `most` of a list's live records among `rest`, oldest first. It leaves the others in `rest`.
    pub async fn gather(
        &self,
        turn: &FoldTurn<'_>,
        digest: Digest,
        (rest, most): (&mut Range<Offset>, usize),
        pacer: &mut Pacer,
    ) -> Result<Vec<Offset>, StorageError> {
        let mut found = Vec::new();
        let gather = |it: &mut Lifetimes| it.gather(digest, rest, &mut found, most);
        self.ask(turn, pacer, gather).await?;
        self.finish_lookups(turn).await?;
        Ok(found)
    }

    /// See [`Lifetimes::forget_tick`].
    pub fn forget_tick(&self, _: &FoldTurn<'_>, tick: Tick) -> bool {
        self.state.borrow_mut().lifetimes.forget_tick(tick)
    }

    /// The lists that hold a key's records: its committed ones, and any aborted ones.
    pub fn lists_of_key(&self, key: Digest) -> impl Iterator<Item = Digest> + use<> {
        let aborted = self.state.borrow().may_list_aborted();
        aborted
            .then(|| key.of_aborted_by_key())
            .into_iter()
            .chain([key])
    }
}
