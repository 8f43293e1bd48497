//! What time ends: retention, the compaction lag, tombstones and idle producers.

use super::{Cleaner, JobError, TICK};
use crate::lifetime::Rules;
use crate::model::{LogConfig, Offset};
use crate::partition::WriteError;
use crate::partition::clock::Clock;
use crate::partition::entry::Command;

/// Records that arrive with old timestamps stay this long, as they may until Kafka's next check.
const BACKFILL_GRACE_MS: i64 = 300_000;
/// Kafka's `producer.id.expiration.ms`.
const PRODUCER_IDLE_MS: i64 = 86_400_000;
/// For a shard that is near its limit of producers. It is well past any client's retries.
const CROWDED_PRODUCER_IDLE_MS: i64 = 900_000;

/// A search of the log by append time, which is worth making only now and then.
#[derive(Clone, Copy)]
enum Search {
    Mature,
    Tombstones,
}

impl Cleaner {
    pub(super) fn is_expiry_due(&self, clock: &mut Clock) -> bool {
        let config = self.core.config();
        self.sequencer.writing_epoch().is_ok()
            && (self.sequencer.has_stale_rules()
                | self.plain_expiry(&config, clock).is_some()
                | self.is_search_due(Search::Mature, &config, clock)
                | self.is_search_due(Search::Tombstones, &config, clock))
    }

    pub(super) async fn expire(&self, clock: &mut Clock) -> Result<(), JobError> {
        let config = self.core.config().clone();
        if self.sequencer.writing_epoch().is_err() {
            return Ok(());
        }
        if self.sequencer.has_stale_rules() {
            self.sequencer.sequence_rules()?;
        }
        while let Some(command) = self.plain_expiry(&config, clock) {
            self.sequencer.command(command).await?;
        }
        if self.is_search_due(Search::Mature, &config, clock) {
            self.schedule.search_at[Search::Mature as usize].set(clock.uptime + TICK);
            self.mature().await?;
        }
        if self.is_search_due(Search::Tombstones, &config, clock) {
            self.schedule.search_at[Search::Tombstones as usize].set(clock.uptime + TICK);
            let horizon_ms = clock.now_ms.saturating_sub(config.delete_retention_ms);
            let below = self.core.log.offset_after_time(horizon_ms).await?;
            let first = self.reader.state().lifetimes.first_tombstone();
            if first.is_some_and(|first| first < below) {
                self.sequencer
                    .command(Command::ExpireTombstones { below })
                    .await?;
            }
        }
        Ok(())
    }

    /// Tells the fold which records are now older than `min.compaction.lag.ms`.
    pub async fn mature(&self) -> Result<(), WriteError> {
        let config = self.core.config().clone();
        if !Rules::is_lagged(&config) {
            return Ok(());
        }
        let horizon_ms = self
            .core
            .clock()
            .now_ms
            .saturating_sub(config.min_compaction_lag_ms);
        let below = self.core.log.offset_after_time(horizon_ms).await;
        let below = below.map_err(|error| self.core.complain(error))?;
        if below != self.reader.state().lifetimes.mature_below() {
            self.sequencer.command(Command::Mature { below }).await?;
        }
        Ok(())
    }

    fn is_search_due(&self, search: Search, config: &LogConfig, clock: &mut Clock) -> bool {
        let state = self.reader.state();
        let (oldest, wait_ms) = match search {
            Search::Mature if Rules::is_lagged(config) => {
                let oldest = self.reader.next_live(state.lifetimes.mature_below());
                (Some(oldest), config.min_compaction_lag_ms)
            }
            Search::Tombstones if state.lifetimes.rules().is_some() => {
                // A consumer that is half way through the log when a new rule makes an old
                // tombstone act has read what it ended, and needs the time to reach it.
                let oldest = state.lifetimes.first_tombstone().filter(|_| {
                    clock.has_passed(state.rules_changed_ms, config.delete_retention_ms)
                });
                (oldest, config.delete_retention_ms)
            }
            _ => return false,
        };
        let Some(oldest) = oldest.filter(|&oldest| oldest < state.applied.offset) else {
            return false;
        };
        let since_ms = self.core.log.appended_no_sooner_than(oldest);
        let search_at = self.schedule.search_at[search as usize].get();
        clock.has_passed(since_ms, wait_ms) && clock.has_reached(search_at)
    }

    /// A command that is due and needs no search. Applying it makes it due no more.
    fn plain_expiry(&self, config: &LogConfig, clock: &mut Clock) -> Option<Command> {
        let state = self.reader.state();
        let start = self.retained_from(config, clock).min(state.settled.offset);
        if start > state.marks().log_start {
            return Some(Command::RetainFrom { start });
        }

        if let Some(first) = state.lifetimes.first_tombstone()
            && self.is_compacted(config)
            && let Some(cleaned_ms) = state.lifetimes.cleaned_at(first)
            && clock.has_passed(cleaned_ms, config.delete_retention_ms)
        {
            let horizon_ms = clock.now_ms.saturating_sub(config.delete_retention_ms);
            let below = state.lifetimes.clean_below_at(horizon_ms);
            return Some(Command::ExpireTombstones { below });
        }

        let is_crowded = self.core.shared.producers.get() >= self.core.shared.max_producers / 4 * 3;
        let idle_ms = if is_crowded {
            CROWDED_PRODUCER_IDLE_MS
        } else {
            PRODUCER_IDLE_MS
        };
        let oldest_ms = state.producers.oldest_ms?;
        // Waiting a little longer lets one command take many producers.
        let is_due = clock.has_passed(oldest_ms, idle_ms + idle_ms / 8);
        if !is_due {
            clock.has_passed(clock.now_ms, CROWDED_PRODUCER_IDLE_MS);
        }
        let idle_since_ms = clock.now_ms - idle_ms;
        is_due.then_some(Command::ExpireProducers { idle_since_ms })
    }

    /// Where retention would have the log start. As in Kafka, it takes whole segments.
    pub(super) fn retained_from(&self, config: &LogConfig, clock: &mut Clock) -> Offset {
        let mut start = self.reader.marks().log_start;
        if !config.delete {
            return start;
        }
        let segments = self.core.log.segments();
        let gone = segments.partition_point(|segment| segment.summary().end_offset <= start);
        let kept = segments[gone..].iter().map(|segment| segment.summary());
        let mut size_bytes: u64 = kept.clone().map(|summary| summary.size_bytes).sum();
        for summary in kept {
            size_bytes -= summary.size_bytes;
            let (newest_ms, arrival_ms) = (summary.max_timestamp, summary.last_batch_ms);
            let is_too_much = config
                .retention_bytes
                .is_some_and(|limit| size_bytes >= limit);
            let mut is_too_old = |limit: i64| {
                // A timestamp from the far future counts as the time of its arrival.
                clock.has_surely_passed(arrival_ms, limit)
                    || newest_ms >= 0
                        && clock.has_passed_by_day(newest_ms, limit)
                        && clock.has_passed(arrival_ms, limit.min(BACKFILL_GRACE_MS))
            };
            if !(is_too_much || config.retention_ms.is_some_and(&mut is_too_old)) {
                break;
            }
            start = summary.end_offset;
        }
        start
    }
}
