//! Finds offsets by time and by leader epoch. A lookup by time answers only with a survivor.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::Reader;
use crate::model::{LeaderEpoch, Offset};
use crate::partition::Unavailable;
use crate::storage::{StorageError, Summary};

#[derive(Clone, Copy, Debug)]
pub enum TimeQuery {
    /// The first record with this timestamp or a later one.
    AtOrAfter(i64),
    /// The first record with the highest timestamp.
    Latest,
}

type Found = Option<(Offset, i64)>;

impl Reader {
    /// The record's offset and timestamp.
    pub async fn offset_at_time(
        &self,
        query: TimeQuery,
        committed_only: bool,
    ) -> Result<Found, Unavailable> {
        self.require_expiry().await?;
        let marks = self.marks();
        let readable = marks.log_start..marks.limit(committed_only);
        let search = async {
            let time = match query {
                TimeQuery::AtOrAfter(time) => Some(time),
                TimeQuery::Latest => self.highest_timestamp(&readable).await?,
            };
            match time {
                Some(time) => self.first_at_or_after(time, &readable).await,
                None => Ok(None),
            }
        };
        search.await.map_err(|error| self.core.complain(error))
    }

    async fn first_at_or_after(
        &self,
        time: i64,
        readable: &Range<Offset>,
    ) -> Result<Found, StorageError> {
        let (mut from, mut pacer) = (readable.start, self.core.pacer());
        let may_hold = |summary: Summary| summary.max_timestamp >= time;
        // The list is searched anew each time, since a copy of it could be large.
        let next = |from: Offset| {
            let all = self.core.log.segments();
            let rest = &all[all.partition_point(|it| it.summary().end_offset <= from)..];
            rest.iter().find(|it| may_hold(it.summary())).cloned()
        };
        while from < readable.end
            && let Some(segment) = next(from)
        {
            from = segment.summary().end_offset;
            pacer.pace().await;
            let stretches = self.core.log.time_index(&segment).await?;
            for (offsets, _) in stretches.iter().filter(|&&(_, highest)| highest >= time) {
                let mut first = None;
                let note = |offset, timestamp| _ = first.get_or_insert((offset, timestamp));
                self.each_timestamp(overlap(offsets, readable), time, note)
                    .await?;
                if first.is_some() {
                    return Ok(first);
                }
            }
        }
        Ok(None)
    }

    /// The index knows only of stored records, so it gives bounds, and the highest are tried first.
    async fn highest_timestamp(
        &self,
        readable: &Range<Offset>,
    ) -> Result<Option<i64>, StorageError> {
        // One search at a time has a copy of the list, and it sorts no more of it than it tries.
        let _turn = self.core.log.searching.lock().await;
        let segments = self.core.log.segments().to_vec();
        let bounds = segments.iter().map(|it| it.summary().max_timestamp);
        let mut untried = BinaryHeap::from_iter(bounds.zip(0..));
        let (mut best, mut pacer) = (None, self.core.pacer());
        while let Some((_, n)) = untried.pop().filter(|(bound, _)| best < Some(*bound)) {
            pacer.pace().await;
            let mut stretches = self.core.log.time_index(&segments[n]).await?;
            stretches.sort_by_key(|&(_, highest)| std::cmp::Reverse(highest));
            for (offsets, highest) in stretches {
                if best >= Some(highest) {
                    break;
                }
                let at_least = best.unwrap_or(0);
                let note = |_, timestamp| best = best.max(Some(timestamp));
                self.each_timestamp(overlap(&offsets, readable), at_least, note)
                    .await?;
            }
        }
        Ok(best)
    }

    async fn each_timestamp(
        &self,
        offsets: Range<Offset>,
        at_least: i64,
        mut note: impl FnMut(Offset, i64),
    ) -> Result<(), StorageError> {
        let mut walk = self.walk(offsets.clone(), 0);
        while let Some(frame) = walk.next_paced().await? {
            if frame.header.max_timestamp >= at_least {
                self.visit_live(&frame, &offsets, |_, record| {
                    if record.timestamp >= at_least {
                        note(record.offset, record.timestamp);
                    }
                })
                .await?;
            }
        }
        Ok(())
    }

    /// The epoch in which this offset was written, or will be.
    pub fn epoch_at(&self, offset: Offset) -> LeaderEpoch {
        let terms = self.core.log.terms();
        let begun = &terms[..terms.partition_point(|start| start.offset <= offset)];
        begun.last().map_or(LeaderEpoch(0), |start| start.term)
    }

    /// The latest epoch up to the one given, and the offset at which it ended or the log ends.
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        if epoch < LeaderEpoch(0) || epoch > self.leader_epoch().ok()? {
            return None;
        }
        let terms = self.core.log.terms();
        let (earlier, later) = terms.split_at(terms.partition_point(|start| start.term <= epoch));
        let end = later
            .first()
            .map_or(self.marks().log_end, |next| next.offset);
        Some((earlier.last().map_or(epoch, |start| start.term), end))
    }
}

fn overlap(a: &Range<Offset>, b: &Range<Offset>) -> Range<Offset> {
    a.start.max(b.start)..a.end.min(b.end)
}
