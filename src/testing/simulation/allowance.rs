//! What the cleaner may end, and what it must have ended by now.
//!
//! The contract leaves the moment to the engine. So the model takes over an ending that it sees,
//! but only with a reason, and from then on that record must never come back.

use std::collections::BTreeSet;

use super::model::{Model, Standing};
use super::observe::View;
use super::script::Settings;

/// For ticks, retries, the sweep's patience, and the work itself.
pub const SLACK_MS: i64 = 8_000;

/// The settings under which the cleaner may have decided something since the last look.
pub struct Allowance<'a> {
    pub settings: &'a [Settings],
    pub last_look_ms: i64,
    pub now_ms: i64,
    /// How late it may have seemed. A clock that jumps forward does make records older.
    pub latest_ms: i64,
}

impl Allowance<'_> {
    /// Ends each record that `view` lacks, if compaction or its age can account for that.
    pub fn adopt_cleaning(&self, model: &mut Model, view: &View) {
        for offset in view.floor..model.settled.min(view.high_watermark) {
            let excuses = |settings| self.excuses(settings, model, view, offset);
            if model.records[offset].is_live()
                && !view.has(offset)
                && self.settings.iter().any(excuses)
            {
                model.end(offset);
            }
        }
    }

    /// Moves the log start, if retention can account for that.
    pub fn adopt_retention(&self, model: &mut Model, start: usize) {
        let allows = |settings: &Settings| {
            let is_old = |limit: i64| {
                let mut lost = model.records[..start].iter().filter(|r| r.is_live());
                lost.all(|record| {
                    record.sent.timestamp.min(record.appended_ms) + limit <= self.latest_ms
                })
            };
            settings.retention_bytes.is_some() || settings.retention_ms.is_some_and(is_old)
        };
        if start > model.log_start && start <= model.settled && self.settings.iter().any(allows) {
            model.retain_from(start);
        }
    }

    fn excuses(&self, settings: &Settings, model: &Model, view: &View, offset: usize) -> bool {
        let (record, earlier) = (&model.records[offset], &model.records[..offset]);
        let (sent, age_ms) = (&record.sent, self.latest_ms - record.appended_ms);
        let has_served = age_ms >= settings.delete_retention_ms;
        let is_mature = age_ms >= settings.lag_ms;
        if record.may_age_out && (has_served || is_mature && settings.lag_ms > 0) {
            return true;
        }
        if !settings.is_compacted() || !is_mature {
            return false;
        }
        match record.standing {
            Standing::Undecided => false,
            Standing::Aborted => true,
            Standing::Control(_) => {
                let own = earlier.iter().enumerate().rev();
                let own = own.filter(|(_, other)| other.transaction == record.transaction);
                let mut data = own.take_while(|(_, other)| !other.is_control());
                has_served && data.all(|(other, _)| !view.has(other))
            }
            Standing::Committed => {
                let is_superseded = (offset + 1..model.settled).any(|later| {
                    let other = &model.records[later];
                    // A pass may have seen it just before a marker ended it.
                    let was_live = |ended_ms| ended_ms + SLACK_MS >= self.last_look_ms;
                    (other.standing, other.sent.key) == (Standing::Committed, sent.key)
                        && !other.is_command(later)
                        && other.ended_ms.is_none_or(was_live)
                });
                let uncovers_nothing = || {
                    let older = model.live_below(offset, |other| other.key == sent.key);
                    older.iter().all(|&other| !view.has(other))
                };
                sent.key.is_none()
                    || is_superseded
                    || sent.padding.is_none() && has_served && uncovers_nothing()
            }
        }
    }
}

/// Fails if the cleaner is late. Nothing has hindered it since `calm_since_ms`.
pub fn check_deadlines(model: &Model, settings: &Settings, calm_since_ms: i64) {
    let (records, now_ms) = (&model.records, model.now_ms);
    let has_passed = |since_ms: i64, wait_ms: i64| {
        since_ms.max(calm_since_ms).saturating_add(wait_ms) < now_ms - SLACK_MS
    };
    // Retention and compaction go by whole segments, so by the newest record.
    let last_ms = records.last().map_or(0, |record| record.appended_ms);
    if model.is_changing_rule() {
        return;
    }
    for (offset, record) in records[..model.settled].iter().enumerate() {
        let Some(settled_ms) = record.settled_ms.filter(|_| record.is_live()) else {
            continue;
        };
        let is_tombstone = record.standing == Standing::Committed
            && model
                .rule
                .is_some_and(|rule| rule.is_tombstone(&record.sent));
        let is_superseded = || {
            let same_key = model.live_below(model.settled, |other| other.key == record.sent.key);
            record.standing == Standing::Committed && same_key.last() != Some(&offset)
        };
        let late = match settings.max_lag_ms {
            _ if settings
                .retention_ms
                .is_some_and(|ms| has_passed(last_ms, ms)) =>
            {
                "retention"
            }
            _ if record.is_pushed_out && has_passed(last_ms, settings.lag_ms) => "a count",
            _ if is_tombstone && has_passed(settled_ms, settings.delete_retention_ms) => "expiry",
            Some(ms)
                if settings.is_compacted()
                    && has_passed(last_ms, ms.max(settings.lag_ms))
                    && is_superseded() =>
            {
                "compaction"
            }
            _ => continue,
        };
        panic!("{late} should have ended offset {offset} by now");
    }
}

/// The ids of the records whose bytes must be in no file by now.
pub fn erased(model: &Model, settings: &Settings, calm_since_ms: i64) -> BTreeSet<u64> {
    let is_overdue = |record: &&super::model::Stored| {
        let since_ms = record.ended_ms?.max(record.settled_ms?).max(calm_since_ms);
        // One tick to notice, and the time of a rewrite.
        Some(since_ms + settings.max_lag_ms? + 2_000 < model.now_ms)
    };
    let overdue = model.records.iter().filter(|r| is_overdue(r) == Some(true));
    overdue.map(|record| record.sent.id).collect()
}
