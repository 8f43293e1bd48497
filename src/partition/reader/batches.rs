//! Reads a stored batch a piece at a time, within the shard's memory for that.

use std::ops::Range;
use std::rc::Rc;

use super::Reader;
use crate::lifetime::{OffsetSet, Verdict};
use crate::model::{Codec, Offset};
use crate::partition::entry;
use crate::record::{Batch, BatchError, BatchHeader, Edit, Pieces, Record, Records, Rewriter};
use crate::storage::{LargeCharge, StorageError, Store, StoredFrame};

/// A piece, the one before it, and a codec's window.
const DECODER_BYTES: usize = 4 << 20;
/// Compressing more would hold the shard.
const REWRITTEN_AT_ONCE: usize = 2 << 20;

/// Has the cache make room for a large record, or a wide window, before it is inflated.
pub struct ChargedPieces {
    pieces: Pieces,
    store: Rc<Store>,
    charge: Option<LargeCharge>,
}

impl Iterator for ChargedPieces {
    type Item = Result<Records, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let needed_bytes = self.pieces.needed_bytes();
        if needed_bytes > self.charge.as_ref().map_or(0, LargeCharge::bytes) {
            self.charge = None;
            self.charge = self.store.charge_large(needed_bytes);
        }
        self.pieces.next()
    }
}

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
            let mut rest = self.nested_pieces(batch)?;
            let first = rest.next();
            let held_bytes = match &first {
                _ if batch.header.codec == Codec::None => 0,
                _ if !rest.pieces.is_finished() => DECODER_BYTES.max(rest.pieces.needed_bytes()),
                Some(Ok(only)) if own_bytes > 0 => 2 * only.size_bytes(),
                _ => 0,
            };
            let (budget, bytes) = (&self.core.shared.inflated, own_bytes + held_bytes);
            if bytes > 0 && memory.is_none() {
                memory = budget.try_reserve(bytes);
            }
            if bytes == 0 || memory.is_some() {
                let later = std::iter::from_fn(move || {
                    if let Some(memory) = &mut memory {
                        memory.resize(memory.bytes().max(own_bytes + rest.pieces.needed_bytes()));
                    }
                    rest.next()
                });
                return Ok(first.into_iter().chain(later));
            }
            drop((first, rest));
            memory = Some(budget.reserve(bytes).await);
        }
    }

    /// For a caller who must not wait for memory, since it may hold that of another batch.
    pub fn nested_pieces(&self, batch: &Batch) -> Result<ChargedPieces, StorageError> {
        Ok(ChargedPieces {
            pieces: batch.pieces().map_err(|it| self.core.unreadable(it))?,
            store: self.core.shared.store.clone(),
            charge: None,
        })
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
            if piece.count() == batch.header.record_count && piece.size_bytes() <= REWRITTEN_AT_ONCE
            {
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
        let store = &self.core.shared.store;
        let charge = store.charge_large(size_bytes.min(batch.bytes.len()));
        let pieces = self.nested_pieces(&batch)?;
        let rewrite = async {
            let mut rewriter = Rewriter::of(&batch.header, size_bytes)?;
            for piece in pieces {
                for record in piece?.iter() {
                    let record = record?;
                    if kept.contains(record.offset) {
                        for (n, part) in rewriter.push(&record).enumerate() {
                            part?;
                            if n > 0 {
                                pacer.pace().await;
                            }
                        }
                    }
                }
                pacer.pace().await;
            }
            rewriter.finish()
        };
        let mut rewritten = rewrite.await.map_err(unreadable)?;
        if let Some(charge) = charge {
            rewritten.bytes = charge.attach(rewritten.bytes);
        }
        Ok(Some(rewritten))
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
