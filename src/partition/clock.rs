//! The time by which a partition stamps its entries and judges its deadlines.
//!
//! Append times never fall within a log, so one that was stamped by a clock which ran ahead stays
//! ahead of the time of day. The log's clock then runs on from that stamp, and no deadline waits
//! for the time of day to get there.

use std::cell::Cell;
use std::time::Duration;

use crate::runtime::Scheduler;

/// The time of day, or the log's highest stamp and the time that has passed since, if that is later.
#[derive(Default)]
pub struct LogClock {
    /// What the highest stamp would have been at an uptime of zero, and that stamp.
    anchor: Cell<Option<(i64, i64)>>,
}

impl LogClock {
    pub fn read(&self, scheduler: &dyn Scheduler, last_stamp_ms: i64) -> Clock {
        let (wall_ms, uptime) = (scheduler.now_ms(), scheduler.uptime());
        let uptime_ms = uptime.as_millis() as i64;
        let seen_ms = last_stamp_ms.saturating_sub(uptime_ms);
        let origin_ms = match self.anchor.get() {
            // A lower stamp means that the entries with the higher one were cut off.
            Some((origin_ms, stamp_ms)) if stamp_ms <= last_stamp_ms => origin_ms.max(seen_ms),
            _ => seen_ms,
        };
        self.anchor.set(Some((origin_ms, last_stamp_ms)));
        Clock {
            now_ms: wall_ms.max(origin_ms.saturating_add(uptime_ms)),
            wall_ms,
            uptime,
            wait: Duration::MAX,
        }
    }
}

/// One reading. It tells whether deadlines have passed, and remembers the first that has not.
pub struct Clock {
    /// By the log's clock.
    pub now_ms: i64,
    /// The time of day.
    wall_ms: i64,
    pub uptime: Duration,
    wait: Duration,
}

impl Clock {
    /// Whether `wait_ms` have passed since a time on the log's clock.
    pub fn has_passed(&mut self, since_ms: i64, wait_ms: i64) -> bool {
        self.is_due_in(since_ms.saturating_add(wait_ms).saturating_sub(self.now_ms))
    }

    /// Whether `wait_ms` have passed since a time of day, such as a record's timestamp.
    pub fn has_passed_by_day(&mut self, since_ms: i64, wait_ms: i64) -> bool {
        self.is_due_in(
            since_ms
                .saturating_add(wait_ms)
                .saturating_sub(self.wall_ms),
        )
    }

    /// As [`Self::has_passed`], for a deadline that costs records. A stamp that can be a time of
    /// day is taken for one, so that a later stamp which ran ahead makes nothing older.
    pub fn has_surely_passed(&mut self, since_ms: i64, wait_ms: i64) -> bool {
        match since_ms <= self.wall_ms {
            true => self.has_passed_by_day(since_ms, wait_ms),
            false => self.has_passed(since_ms, wait_ms),
        }
    }

    /// Whether this uptime has come.
    pub fn has_reached(&mut self, uptime: Duration) -> bool {
        if uptime > self.uptime {
            self.wait = self.wait.min(uptime - self.uptime);
        }
        uptime <= self.uptime
    }

    /// The uptime of the first deadline that had not passed.
    pub fn next_deadline(&self) -> Duration {
        self.uptime.saturating_add(self.wait)
    }

    fn is_due_in(&mut self, left_ms: i64) -> bool {
        let left = Duration::from_millis(left_ms.max(0) as u64);
        self.has_reached(self.uptime.saturating_add(left))
    }
}
