//! Reads a stored batch a piece at a time, within the shard's memory for that.

use std::ops::Range;

use super::Reader;
use crate::lifetime::{OffsetSet, Verdict};
use crate::model::{Codec, Offset};
use crate::partition::entry;
use crate::record::{Batch, BatchError, BatchHeader, Edit, Record, Records, Rewriter};
use crate::storage::{StorageError, StoredFrame};

/// A piece, the one before it, and a codec's window.
const DECODER_BYTES: usize = 4 << 20;

impl Reader {
    /// A batch's pieces, which hold memory for themselves. The caller needs `own_bytes` more to work on them. With
    /// none it is done with each piece before it waits for anything, and a batch of one piece is free.
    pub async fn pieces(
        &self,
        batch: &Batch,
        own_bytes: usize,
    ) -> Result<impl Iterator<Item = Result<Records, BatchError>> + use<>, StorageError> {
        let mut memory = None;
        loop {
            let mut rest = batch
                .pieces()
                .map_err(|error| self.core.unreadable(error))?;
            let first = rest.next();
            let held_bytes = match &first {
                _ if batch.header.codec == Codec::None => 0,
                _ if !rest.is_finished() => DECODER_BYTES,
                Some(Ok(only)) if own_bytes > 0 => 2 * only.size_bytes(),
                _ => 0,
            };
            let (budget, bytes) = (&self.core.shared.inflated, own_bytes + held_bytes);
            if bytes > 0 && memory.is_none() {
                memory = budget.try_reserve(bytes);
            }
            if bytes == 0 || memory.is_some() {
                let later = std::iter::from_fn(move || {
                    let piece = rest.next();
                    if let Some(memory) = &mut memory {
                        memory.resize(memory.bytes().max(bytes + rest.large_record_bytes()));
                    }
                    piece
                });
                return Ok(first.into_iter().chain(later));
            }
            drop((first, rest));
            memory = Some(budget.reserve(bytes).await);
        }
    }

    /// The frame's batch without its ended records.
    pub async fn survivors(&self, frame: &StoredFrame) -> Result<Option<Batch>, StorageError> {
        let unreadable = |error| self.core.unreadable(error);
        let batch = entry::batch_of(frame).map_err(unreadable)?;
        let mut pieces = self.pieces(&batch, 0).await?;
        let mut pacer = self.core.pacer();
        let (mut kept, mut size_bytes) = (OffsetSet::default(), 0);
        for piece in &mut pieces {
            let piece = piece.map_err(unreadable)?;
            if piece.count() == batch.header.record_count {
                let edit = |record: &Record| match self.is_live(record.offset) {
                    true => Edit::Keep,
                    false => Edit::Drop,
                };
                return piece.rewrite(batch.header.codec, edit).map_err(unreadable);
            }
            for record in piece.iter() {
                let record = record.map_err(unreadable)?;
                if self.is_live(record.offset) && kept.insert(record.offset) {
                    size_bytes += record.size_bytes();
                }
            }
            pacer.pace().await;
        }
        if kept.is_empty() {
            return Ok(None);
        }
        // The size had to be known first, so a large batch is read twice.
        let rewrite = async {
            let mut rewriter = Rewriter::of(&batch.header, size_bytes)?;
            for piece in batch.pieces()? {
                for record in piece?.iter() {
                    let record = record?;
                    if kept.contains(record.offset) {
                        rewriter.push(&record)?;
                    }
                }
                pacer.pace().await;
            }
            rewriter.finish()
        };
        rewrite.await.map(Some).map_err(unreadable)
    }

    /// Shows each live record of the frame, within `offsets`, to `visit`.
    pub async fn visit_live(
        &self,
        frame: &StoredFrame,
        offsets: &Range<Offset>,
        mut visit: impl FnMut(&BatchHeader, Record),
    ) -> Result<(), StorageError> {
        let unreadable = |error| self.core.unreadable(error);
        let batch = entry::batch_of(frame).map_err(unreadable)?;
        let mut pieces = self.pieces(&batch, 0).await?;
        let mut pacer = None;
        while let Some(piece) = pieces.next().transpose().map_err(unreadable)? {
            let all_live = self.verdict(frame) == Verdict::AsStored;
            for record in piece.iter() {
                let record = record.map_err(unreadable)?;
                if offsets.contains(&record.offset) && (all_live || self.is_live(record.offset)) {
                    visit(&batch.header, record);
                }
            }
            if piece.count() < batch.header.record_count {
                pacer.get_or_insert_with(|| self.core.pacer()).pace().await;
            }
        }
        Ok(())
    }
}
