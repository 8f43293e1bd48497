//! Finds the records whose time to live is over, and logs that they end.

use std::ops::Range;

use super::{Cleaner, JobError};
use crate::lifetime::{Digest, Expiry, OffsetSet, Tick, TtlCursor, type_of};
use crate::model::{Offset, Period};
use crate::partition::clock::Clock;
use crate::partition::entry::Command;

/// Bounds an entry's size, and what is held for it. Tests stop far more often.
const ENDED_PER_COMMAND: usize = if cfg!(test) { 7 } else { 1 << 16 };
const TICKS_AT_ONCE: usize = 256;
/// A long way through the log is logged in steps, so that a new leader need not start over.
const BYTES_PER_COMMAND: usize = 32 << 20;
const KEYS_AT_ONCE: usize = 1024;

impl Cleaner {
    pub(super) fn is_ttl_due(&self, clock: &mut Clock) -> bool {
        let state = self.reader.state();
        let due_ms = match state.next_expiry_ms() {
            Some(_) if self.sequencer.writing_epoch().is_err() => {
                state.lifetimes.deadlines.ticks().next().map(Tick::time_ms)
            }
            due_ms => due_ms,
        };
        due_ms.is_some_and(|due_ms| clock.has_passed(due_ms, 0))
    }

    /// Does a bounded part of what is due.
    pub(super) async fn expire_by_ttl(&self) -> Result<(), JobError> {
        let now_ms = self.core.clock().now_ms;
        if self.sequencer.writing_epoch().is_err() {
            self.forget_empty_ticks(self.due_ticks(now_ms)).await?;
            return match self.due_ticks(now_ms).len() {
                TICKS_AT_ONCE.. => Ok(()),
                _ => Err(JobError::Refused),
            };
        }
        self.sequencer.apply_ttl_rules().await?;
        let generation = self.sequencer.generation();
        let due = {
            let state = self.reader.state();
            let cursors = state.lifetimes.deadlines.cursors(state.settled.offset);
            Vec::from_iter(cursors.filter(|(_, _, tick)| tick.time_ms() <= now_ms))
        };
        for (period, cursor, _) in due.into_iter().rev() {
            let expiry = self.expired_by_config(period, cursor, now_ms).await?;
            self.log_expiry(generation, expiry).await?;
        }
        self.expire_by_header(generation, now_ms).await
    }

    /// Each with the offsets that are yet to be looked through.
    fn due_ticks(&self, now_ms: i64) -> Vec<(Tick, Range<Offset>)> {
        let state = self.reader.state();
        let ticks = state.lifetimes.deadlines.ticks();
        let due = ticks.take_while(|tick| tick.time_ms() <= now_ms);
        Vec::from_iter(
            due.take(TICKS_AT_ONCE)
                .map(|it| (it, Offset(0)..Offset(i64::MAX >> 1))),
        )
    }

    fn digest_of(&self, tick: Tick) -> Digest {
        self.reader.state().lifetimes.digest_of_tick(tick)
    }

    async fn expire_by_header(&self, generation: u64, now_ms: i64) -> Result<(), JobError> {
        let (mut ticks, mut pacer) = (self.due_ticks(now_ms), self.core.pacer());
        let (mut expiry, mut count) = (Expiry::default(), 0);
        let mut turn = self.core.turns.fold().await;
        let digests = ticks.iter().map(|(tick, _)| self.digest_of(*tick));
        self.settler
            .preload(&turn, digests.collect(), &mut pacer)
            .await?;
        for (tick, unseen) in &mut ticks {
            loop {
                let (digest, mut rest) = (self.digest_of(*tick), unseen.clone());
                let wanted = (&mut rest, ENDED_PER_COMMAND - count);
                let found = self
                    .settler
                    .gather(&turn, digest, wanted, &mut pacer)
                    .await?;
                unseen.start = found.last().map_or(unseen.start, |&last| last + 1);
                count += found.len();
                found.into_iter().for_each(|it| _ = expiry.ended.insert(it));
                if rest.is_empty() {
                    break;
                }
                drop(turn);
                self.log_expiry(generation, std::mem::take(&mut expiry))
                    .await?;
                (turn, count) = (self.core.turns.fold().await, 0);
            }
            pacer.pace().await;
        }
        drop(turn);
        self.log_expiry(generation, expiry).await?;
        self.forget_empty_ticks(ticks).await
    }

    /// A record that settles late may have joined a tick since that was looked through.
    async fn forget_empty_ticks(&self, ticks: Vec<(Tick, Range<Offset>)>) -> Result<(), JobError> {
        let (turn, mut pacer) = (self.core.turns.fold().await, self.core.pacer());
        self.core.check_open()?;
        for (tick, mut rest) in ticks {
            let digest = self.digest_of(tick);
            self.settler
                .gather(&turn, digest, (&mut rest, 0), &mut pacer)
                .await?;
            if !rest.is_empty() || !self.settler.forget_tick(&turn, tick) {
                break;
            }
            pacer.pace().await;
        }
        self.core.changed.notify();
        Ok(())
    }

    async fn expired_by_config(
        &self,
        period: Period,
        from: TtlCursor,
        now_ms: i64,
    ) -> Result<Expiry, JobError> {
        let (young, young_ms) = self
            .core
            .log
            .first_after_time(now_ms - period.as_ms())
            .await?;
        let (rules, settled) = {
            let state = self.reader.state();
            (
                state.lifetimes.deadlines.rules().cloned(),
                state.settled.offset,
            )
        };
        let rules = rules.ok_or(JobError::Refused)?;
        let mut reached = TtlCursor {
            offset: young.min(settled).max(from.offset),
            append_ms: young_ms
                .filter(|_| young <= settled)
                .unwrap_or(from.append_ms),
        };
        let mut expiry = Expiry::default();
        if rules.is_longest(period) {
            expiry.below = reached.offset;
        } else {
            let offsets = from.offset..reached.offset;
            let (mut walk, mut read_bytes) = (self.reader.walk(offsets.clone(), usize::MAX), 0);
            let mut count = 0;
            while let Some(frame) = walk.next_paced().await? {
                if read_bytes >= BYTES_PER_COMMAND || count >= ENDED_PER_COMMAND {
                    (reached.offset, reached.append_ms) =
                        (frame.header.base_offset, frame.header.append_time_ms);
                    break;
                }
                read_bytes += frame.payload.len();
                self.reader
                    .visit_live(&frame, &offsets, |batch, record| {
                        let kind = type_of(&record, rules.header.as_deref());
                        if !batch.control && rules.for_type(kind) == Some(period) {
                            count += usize::from(expiry.ended.insert(record.offset));
                        }
                    })
                    .await?;
            }
        }
        expiry.cursor = Some((period, reached));
        Ok(expiry)
    }

    async fn log_expiry(&self, generation: u64, mut expiry: Expiry) -> Result<(), JobError> {
        if !expiry.ended.is_empty() && self.is_compacted(&self.core.config()) {
            Box::pin(self.take_earlier_records(generation, &mut expiry.ended)).await?;
        }
        if expiry != Expiry::default() {
            expiry.ended.shrink();
            self.sequencer
                .command_in(generation, Command::Expire(expiry))
                .await?;
        }
        Ok(())
    }

    /// Under Kafka's compaction, an older value of a key must not outlive the one that replaced it.
    async fn take_earlier_records(
        &self,
        generation: u64,
        ended: &mut OffsetSet,
    ) -> Result<(), JobError> {
        self.sequencer.index_keys("whittle.ttl").await?;
        let (mut earlier, mut count) = (OffsetSet::default(), 0);
        let (mut from, mut pacer) = (Offset(0), self.core.pacer());
        loop {
            let next = |last: &Offset| ended.next_present(*last + 1);
            let offsets = std::iter::successors(ended.next_present(from), next);
            let offsets = Vec::from_iter(offsets.take(KEYS_AT_ONCE));
            let Some(&last) = offsets.last() else { break };
            from = last + 1;
            let mut keys = Vec::new();
            self.reader
                .visit_each(&offsets, |batch, record| {
                    let state = self.reader.state();
                    let key = record.key.filter(|_| state.is_committed_data(batch));
                    keys.extend(key.map(|key| (state.lifetimes.seed().of_key(key), record.offset)));
                    true
                })
                .await?;
            keys.sort_unstable_by(|a, b| b.cmp(a));
            keys.dedup_by_key(|(key, _)| *key);

            let mut turn = self.core.turns.fold().await;
            let digests = keys.iter().map(|(key, _)| *key).collect();
            self.settler.preload(&turn, digests, &mut pacer).await?;
            for (key, newest) in keys {
                for list in self.settler.lists_of_key(key) {
                    let mut rest = Offset(0)..newest;
                    while !rest.is_empty() {
                        let wanted = (&mut rest, ENDED_PER_COMMAND);
                        let found = self.settler.gather(&turn, list, wanted, &mut pacer).await?;
                        count += found.into_iter().filter(|&it| earlier.insert(it)).count();
                        if count >= ENDED_PER_COMMAND {
                            drop(turn);
                            let ended = std::mem::take(&mut earlier);
                            let expiry = Expiry {
                                ended,
                                ..Expiry::default()
                            };
                            self.sequencer
                                .command_in(generation, Command::Expire(expiry))
                                .await?;
                            (turn, count) = (self.core.turns.fold().await, 0);
                        }
                    }
                }
                pacer.pace().await;
            }
        }
        ended.insert_all(&earlier, Offset(0));
        Ok(())
    }
}
