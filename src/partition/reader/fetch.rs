//! What a consumer is sent: the survivors, and none of an ended record's bytes.

use bytes::Bytes;

use super::Reader;
use crate::lifetime::Verdict;
use crate::model::{LeaderEpoch, Offset};
use crate::partition::{ReadError, Unavailable, Watermarks, entry};
use crate::record::{self, BatchHeader, Record};
use crate::storage::StorageError;

/// A fetch that has found something stops after sifting this much more than it may return.
const MAX_SIFTED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct FetchQuery {
    pub offset: Offset,
    pub max_bytes: usize,
    /// Whether a first batch is returned even if it is over the limit.
    pub at_least_one: bool,
    /// The fetch stops before a batch that is stored in more than this.
    pub max_batch_bytes: usize,
    pub committed_only: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Fetched {
    pub marks: Watermarks,
    pub batches: Vec<Bytes>,
    pub size_bytes: usize,
    /// The size of a first batch that was over the query's limit for one.
    pub withheld_bytes: usize,
    /// The producer id and first offset of each aborted transaction among the batches.
    pub aborted: Vec<(i64, Offset)>,
}

impl Fetched {
    /// Adds the batch if it fits, and says whether it did.
    fn push(&mut self, batch: Bytes, query: &FetchQuery) -> bool {
        let is_owed = self.batches.is_empty() && query.at_least_one;
        let fits = is_owed || self.size_bytes + batch.len() <= query.max_bytes;
        if fits {
            self.size_bytes += batch.len();
            self.batches.push(batch);
        }
        fits
    }
}

impl Reader {
    pub async fn fetch(&self, query: FetchQuery) -> Result<Fetched, ReadError> {
        let is_up_to_date = !self.is_expiry_overdue() || Box::pin(self.await_expiry()).await;
        loop {
            let epoch = self.leader_epoch()?;
            let marks = self.marks();
            if query.offset < self.state.borrow().lifetimes.floor() || query.offset > marks.log_end
            {
                return Err(ReadError::OutOfRange {
                    name: self.core.name.clone(),
                    offset: query.offset,
                    start: marks.log_start,
                    end: marks.log_end,
                });
            }
            let mut fetched = Fetched {
                marks,
                ..Fetched::default()
            };
            let has_room = query.max_bytes > 0 || query.at_least_one;
            if query.offset >= marks.limit(query.committed_only) || !has_room || !is_up_to_date {
                return Ok(fetched);
            }
            let forgotten = self.state.borrow().transactions.forgotten;
            let gathered = self.gather(&query, epoch, &mut fetched).await;
            // While the fetch waited for the disk, it may have come to skip records that the
            // consumer must be told it missed, or to hold aborted ones that it can no longer name.
            let state = self.state.borrow();
            let is_sound = query.offset >= state.lifetimes.floor()
                && (!query.committed_only || state.transactions.forgotten == forgotten);
            match gathered {
                _ if !is_sound => {}
                Err(error) if fetched.batches.is_empty() => {
                    return Err(self.core.complain(error).into());
                }
                // After a fault the consumer gets what lies before it now, and the error next time.
                _ => return Ok(fetched),
            }
        }
    }

    async fn gather(
        &self,
        query: &FetchQuery,
        epoch: LeaderEpoch,
        fetched: &mut Fetched,
    ) -> Result<(), StorageError> {
        let limit = fetched.marks.limit(query.committed_only);
        let mut walk = self
            .walk(query.offset..limit, query.max_bytes)
            .for_consumer();
        let (mut sent_end, mut sifted_bytes) = (query.offset, 0);
        let outcome = loop {
            let next = match sifted_bytes {
                0 => walk.next().await,
                _ => walk.next_paced().await,
            };
            let frame = match next {
                Ok(Some(frame)) => frame,
                Ok(None) if sent_end < limit => {
                    let now_ms = self.core.shared.now_ms();
                    fetched.push(record::gap_filler(limit - 1, epoch, now_ms), query);
                    break Ok(());
                }
                other => break other.map(drop),
            };
            let batch = match self.verdict(&frame) {
                Verdict::Skip => None,
                _ if frame.payload.len() > query.max_batch_bytes => {
                    if query.at_least_one && fetched.batches.is_empty() {
                        fetched.withheld_bytes = frame.payload.len();
                    }
                    break Ok(());
                }
                Verdict::AsStored => Some(entry::batch_bytes(&frame)),
                Verdict::Rewrite => {
                    sifted_bytes += frame.payload.len();
                    match Box::pin(self.survivors(&frame)).await {
                        Ok(batch) => batch.map(|batch| batch.bytes),
                        Err(error) => break Err(error),
                    }
                }
            };
            let Some(batch) = batch else { continue };
            let end = BatchHeader::end_offset_of(&batch);
            // The records that it was read for have ended while it was rewritten.
            if end <= sent_end {
                continue;
            }
            debug_assert!(
                self.count_live(frame.header.offsets()) > 0 || sifted_bytes > 0,
                "nothing ended is served"
            );
            if !fetched.push(batch, query) {
                break Ok(());
            }
            sent_end = end;
            let is_full = fetched.size_bytes + BatchHeader::SIZE >= query.max_bytes;
            if is_full || sifted_bytes > query.max_bytes.saturating_add(MAX_SIFTED_BYTES) {
                break Ok(());
            }
        };
        if query.committed_only && sent_end > query.offset {
            let transactions = &self.state.borrow().transactions;
            fetched.aborted = transactions.aborted_in(query.offset..sent_end).collect();
        }
        outcome
    }

    /// Shows `visit` each live record from `from` to the high watermark, control records too.
    /// Gives the offset to go on from. A follower may do this as well.
    pub async fn scan(
        &self,
        from: Offset,
        mut visit: impl FnMut(&BatchHeader, Record),
    ) -> Result<Offset, Unavailable> {
        let offsets = from..self.marks().high_watermark.max(from);
        let mut walk = self.walk(offsets.clone(), usize::MAX);
        let scan = async {
            self.core.check_open()?;
            while let Some(frame) = walk.next_paced().await? {
                self.visit_live(&frame, &offsets, &mut visit).await?;
            }
            Ok(offsets.end)
        };
        scan.await.map_err(|error| self.core.complain(error))
    }
}
