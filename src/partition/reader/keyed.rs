//! Reads single records by their offsets.

use futures_util::{StreamExt, stream};

use super::Reader;
use crate::lifetime::Keyed;
use crate::model::Offset;
use crate::partition::entry;
use crate::record::{BatchError, BatchHeader, Record, Records};
use crate::runtime::Pacer;
use crate::storage::{Seek, StorageError, StoredFrame};

const RECORDS_AT_ONCE: usize = 1024;
const READS_AT_ONCE: usize = 16;

impl Reader {
    /// Shows `visit` what the fold would make of each record, if it indexed keys.
    pub async fn classify(
        &self,
        pieces: &mut impl Iterator<Item = Result<Records, BatchError>>,
        pacer: &mut Pacer,
        mut visit: impl FnMut(Keyed),
    ) -> Result<(), StorageError> {
        let unreadable = |error| self.core.unreadable(error);
        for piece in pieces {
            let piece = piece.map_err(unreadable)?;
            let mut records = piece.iter().peekable();
            while records.peek().is_some() {
                {
                    let state = self.state();
                    for record in records.by_ref().take(RECORDS_AT_ONCE) {
                        visit(
                            state
                                .lifetimes
                                .classify_with_key(&record.map_err(unreadable)?),
                        );
                    }
                }
                pacer.pace().await;
            }
        }
        Ok(())
    }

    /// Of a live record. The caller has the turn to fold, and may hold memory for another batch.
    pub async fn classify_at(&self, offset: Offset) -> Result<Keyed, StorageError> {
        let unreadable = |error| self.core.unreadable(error);
        let frame = self.frame_at(offset).await?;
        let batch = frame.as_ref().map(entry::batch_of).transpose();
        let (mut found, mut pacer) = (None, self.core.pacer());
        if let Some(batch) = batch.map_err(unreadable)? {
            let mut pieces = self.nested_pieces(&batch)?;
            let note = |it: Keyed| found = found.or(Some(it).filter(|it| it.offset == offset));
            self.classify(&mut pieces, &mut pacer, note).await?;
        }
        found.ok_or_else(|| self.core.damaged("a live record is in no segment"))
    }

    /// The newest live record below a settled offset that is neither a control record nor aborted.
    pub async fn newest_committed_below(
        &self,
        mut below: Offset,
    ) -> Result<Option<Offset>, StorageError> {
        let mut pacer = self.core.pacer();
        loop {
            let end = match self.is_live(below - 1) {
                true => Some(below),
                false => self.state().lifetimes.liveness().end_of_live_below(below),
            };
            let Some(end) = end else { return Ok(None) };
            below = end - 1;
            if !self.state().lifetimes.is_control(below) {
                let frame = match self.state().transactions.has_aborted() {
                    true => Some(self.frame_at(below)),
                    false => None,
                };
                let Some(frame) = frame else {
                    return Ok(Some(below));
                };
                if let Some(frame) = frame.await? {
                    let batch = entry::batch_of(&frame).map_err(|it| self.core.unreadable(it))?;
                    if self.state().is_committed_data(&batch.header) {
                        return Ok(Some(below));
                    }
                    below = frame.header.base_offset;
                }
            }
            pacer.pace().await;
        }
    }

    /// Shows `visit` those of these records that still live, in order, until it says to stop.
    pub async fn visit_each(
        &self,
        offsets: &[Offset],
        mut visit: impl FnMut(&BatchHeader, Record) -> bool,
    ) -> Result<(), StorageError> {
        let (mut rest, mut pacer, mut goes_on) = (offsets, self.core.pacer(), true);
        while goes_on && !rest.is_empty() {
            // Their frames are held together, which large ones must not be.
            let largest_bytes = self.core.config().max_message_bytes;
            let at_once = match self.core.shared.store.is_large(largest_bytes) {
                true => 1,
                false => READS_AT_ONCE,
            };
            let wave = &rest[..at_once.min(rest.len())];
            let frames = stream::iter(wave).map(async |&it| (it, self.frame_at(it).await));
            let mut frames = frames.buffered(READS_AT_ONCE);
            let mut found = Vec::new();
            while let Some((offset, frame)) = frames.next().await {
                found.push((offset, frame?));
            }
            for (offset, frame) in found {
                if !goes_on || rest.first() != Some(&offset) {
                    continue;
                }
                let end = frame
                    .as_ref()
                    .map_or(offset + 1, |it| it.header.end_offset());
                let own = rest.split_off(..rest.partition_point(|&it| it < end));
                let (Some(frame), Some(own)) = (frame, own) else {
                    continue;
                };
                self.visit_live(&frame, &(offset..end), |header, record| {
                    if goes_on && own.binary_search(&record.offset).is_ok() {
                        goes_on = visit(header, record);
                    }
                })
                .await?;
                pacer.pace().await;
            }
        }
        Ok(())
    }

    /// `None` if the record has ended.
    async fn frame_at(&self, offset: Offset) -> Result<Option<StoredFrame>, StorageError> {
        self.core.check_open()?;
        let mut frames = self.core.log.read(Seek::Offset(offset), 0).await?;
        let frame = frames.find(|frame| frame.header.end_offset() > offset);
        match frame.filter(|frame| frame.header.offsets().contains(&offset)) {
            _ if !self.is_live(offset) => Ok(None),
            None => Err(self.core.damaged("a live record is in no segment")),
            frame => Ok(frame),
        }
    }
}
