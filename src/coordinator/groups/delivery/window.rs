//! The records of one partition that a share group has begun and not finished. There is no I/O, and
//! time is an argument.
//!
//! An offset below `next` is *locked* by a worker, *available* for another delivery, or done. Only
//! the first two take room, so the window follows the work in flight however far apart it lies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::coordinator::groups::records::{Progress, Unfinished};
use crate::model::{ApiError, ErrorCode, Offset};

#[derive(Clone, Debug, PartialEq)]
pub struct Lock {
    pub holder: Arc<str>,
    pub until: Duration,
}

/// Neighbouring offsets in one state.
#[derive(Clone)]
struct Span {
    end: Offset,
    /// Counts the delivery that is under way.
    deliveries: u16,
    lock: Option<Lock>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Acquired {
    pub offsets: Range<Offset>,
    pub deliveries: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// The worker found no record there.
    Gap,
    Accept,
    Release,
    Reject,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Acknowledgement {
    pub offsets: Range<Offset>,
    pub verdict: Verdict,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub deliveries: u16,
    /// How many offsets may be locked or available.
    pub unfinished: usize,
}

pub struct Window {
    /// The first offset that has never been looked at.
    next: Offset,
    /// By their first offsets.
    spans: BTreeMap<Offset, Span>,
    unfinished: usize,
    /// Rises with each change that must be stored. Taking a lock is none.
    version: u64,
    pub limits: Limits,
}

pub fn count(offsets: &Range<Offset>) -> usize {
    (offsets.end - offsets.start).max(0) as usize
}

impl Window {
    pub fn restore(progress: Progress, limits: Limits) -> Self {
        let unfinished = progress
            .unfinished
            .iter()
            .map(|it| count(&it.offsets))
            .sum();
        let span = |Unfinished {
                        offsets,
                        deliveries,
                    }| {
            let (end, lock) = (offsets.end, None);
            (
                offsets.start,
                Span {
                    end,
                    deliveries,
                    lock,
                },
            )
        };
        Self {
            next: progress.next,
            spans: progress.unfinished.into_iter().map(span).collect(),
            unfinished,
            version: 0,
            limits,
        }
    }

    /// A delivery that is under way does not count, since the worker is not at fault if it is lost.
    pub fn progress(&self) -> Progress {
        let mut unfinished = Vec::<Unfinished>::new();
        for (&start, span) in &self.spans {
            let deliveries = span.deliveries - u16::from(span.lock.is_some());
            match unfinished.last_mut() {
                Some(last) if (last.offsets.end, last.deliveries) == (start, deliveries) => {
                    last.offsets.end = span.end;
                }
                _ => unfinished.push(Unfinished {
                    offsets: start..span.end,
                    deliveries,
                }),
            }
        }
        Progress {
            next: self.next,
            unfinished,
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Has it stored again, and gives the version that will show that it was.
    pub fn touch(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    pub fn size_bytes(&self) -> usize {
        // A B-tree's nodes may be half empty.
        2 * size_of::<(Offset, Span)>() * self.spans.len()
    }

    /// The first offset from `from` on that could be acquired, if the log has a record there.
    /// Without `may_grow` only an empty window takes new records.
    pub fn wanted(&self, from: Offset, may_grow: bool) -> Option<Offset> {
        let mut available = self
            .overlapping(from..self.next)
            .filter(|it| it.1.lock.is_none());
        let has_room =
            self.unfinished < self.limits.unfinished && (may_grow || self.spans.is_empty());
        let again = available.next().map(|(start, _)| start.max(from));
        again.or((has_room && from <= self.next).then_some(self.next))
    }

    /// Whether the limit has kept it from getting to `offset`.
    pub fn is_full_before(&self, offset: Offset) -> bool {
        self.next < offset
    }

    /// These offsets have nothing to deliver. Those that are locked stay so.
    pub fn pass(&mut self, offsets: Range<Offset>) {
        for start in self.isolate(offsets.clone(), |span| span.lock.is_none()) {
            self.finish(start);
        }
        if offsets.contains(&self.next) {
            self.next = offsets.end;
            self.version += 1;
        }
    }

    /// Locks what it can of a run of records, and adds that to `acquired`. Gives how many they are.
    pub fn acquire(
        &mut self,
        run: Range<Offset>,
        lock: &Lock,
        acquired: &mut Vec<Acquired>,
    ) -> usize {
        let mut starts = self.isolate(run.clone(), |span| span.lock.is_none());
        let room = self.limits.unfinished.saturating_sub(self.unfinished);
        if run.contains(&self.next) && room > 0 {
            let end = run.end.min(self.next + room as i64);
            let start = std::mem::replace(&mut self.next, end);
            let (deliveries, lock) = (0, None);
            self.spans.insert(
                start,
                Span {
                    end,
                    deliveries,
                    lock,
                },
            );
            self.unfinished += count(&(start..end));
            starts.push(start);
        }
        let mut total = 0;
        for start in starts {
            let span = self.spans.get_mut(&start).expect("it was just found");
            (span.deliveries, span.lock) = (span.deliveries.saturating_add(1), Some(lock.clone()));
            let (offsets, deliveries) = (start..span.end, span.deliveries);
            total += count(&offsets);
            self.join_with_previous(start);
            match acquired.last_mut() {
                Some(last) if (last.offsets.end, last.deliveries) == (start, deliveries) => {
                    last.offsets.end = offsets.end;
                }
                _ => acquired.push(Acquired {
                    offsets,
                    deliveries,
                }),
            }
        }
        total
    }

    /// All or none. They must be in order. Those before the first unfinished offset are let pass.
    pub fn acknowledge(&mut self, holder: &str, all: &[Acknowledgement]) -> Result<(), ApiError> {
        let first = self.spans.keys().next().copied().unwrap_or(self.next);
        let all = &all[all.partition_point(|it| it.offsets.end <= first)..];
        for Acknowledgement { offsets, verdict } in all {
            let offsets = offsets.start.max(first)..offsets.end;
            let (mut held, mut is_all_own) = (0, offsets.end <= self.next);
            for (start, span) in self.overlapping(offsets.clone()) {
                is_all_own &= span.is_held_by(holder);
                held += count(&(start.max(offsets.start)..span.end.min(offsets.end)));
            }
            if !is_all_own || (held < count(&offsets) && *verdict != Verdict::Gap) {
                let message = format!(
                    "The member does not hold all of offsets {} to {}; their lock may have timed out",
                    offsets.start,
                    offsets.end - 1
                );
                return Err(ApiError::new(ErrorCode::InvalidRecordState, message));
            }
        }
        for Acknowledgement { offsets, verdict } in all {
            for start in self.isolate(offsets.clone(), |_| true) {
                match verdict {
                    Verdict::Release => self.unlock(start),
                    Verdict::Gap | Verdict::Accept | Verdict::Reject => self.finish(start),
                }
            }
        }
        Ok(())
    }

    /// Releases all that a worker holds.
    pub fn release(&mut self, holder: &str) {
        self.unlock_if(|lock| *lock.holder == *holder);
    }

    pub fn expire(&mut self, now: Duration) {
        self.unlock_if(|lock| lock.until <= now);
    }

    /// When the first lock times out.
    pub fn deadline(&self) -> Option<Duration> {
        let locks = self.spans.values().filter_map(|span| span.lock.as_ref());
        locks.map(|lock| lock.until).min()
    }

    fn unlock_if(&mut self, ends: impl Fn(&Lock) -> bool) {
        let ended = self
            .spans
            .iter()
            .filter(|it| it.1.lock.as_ref().is_some_and(&ends));
        for start in Vec::from_iter(ended.map(|(start, _)| *start)) {
            self.unlock(start);
        }
    }

    /// A record that has had its last delivery is given up.
    fn unlock(&mut self, start: Offset) {
        match self.spans.get_mut(&start) {
            Some(span) if span.deliveries < self.limits.deliveries => {
                span.lock = None;
                self.version += 1;
            }
            _ => self.finish(start),
        }
    }

    fn finish(&mut self, start: Offset) {
        let span = self.spans.remove(&start).expect("a span starts there");
        self.unfinished -= count(&(start..span.end));
        self.version += 1;
    }

    fn overlapping(&self, offsets: Range<Offset>) -> impl Iterator<Item = (Offset, &Span)> {
        let before = self.spans.range(..=offsets.start).next_back();
        let from = before
            .filter(|it| it.1.end > offsets.start)
            .map_or(offsets.start, |it| *it.0);
        let to = if offsets.is_empty() {
            from
        } else {
            offsets.end
        };
        self.spans
            .range(from..to)
            .map(|(start, span)| (*start, span))
    }

    /// Cuts the spans that `is_meant` picks at both ends of `offsets`, and gives those between.
    fn isolate(&mut self, offsets: Range<Offset>, is_meant: impl Fn(&Span) -> bool) -> Vec<Offset> {
        for at in [offsets.start, offsets.end] {
            if let Some((_, span)) = self.spans.range_mut(..at).next_back()
                && span.end > at
                && !offsets.is_empty()
                && is_meant(span)
            {
                let rest = span.clone();
                span.end = at;
                self.spans.insert(at, rest);
            }
        }
        let meant = self.overlapping(offsets).filter(|it| is_meant(it.1));
        meant.map(|(start, _)| start).collect()
    }

    /// One fetch of many small batches then takes one span.
    fn join_with_previous(&mut self, start: Offset) {
        let mut spans = self.spans.range_mut(..=start).rev().map(|it| it.1);
        if let (Some(span), Some(previous)) = (spans.next(), spans.next())
            && (previous.end, previous.deliveries, &previous.lock)
                == (start, span.deliveries, &span.lock)
        {
            previous.end = span.end;
            self.spans.remove(&start);
        }
    }
}

impl Span {
    fn is_held_by(&self, holder: &str) -> bool {
        self.lock
            .as_ref()
            .is_some_and(|lock| *lock.holder == *holder)
    }
}
