//! Keeps clients from flooding the log.

use std::cell::Cell;
use std::time::Duration;

const LINES_PER_WINDOW: u32 = 20;

/// Allows one kind of log line a few times in each window, on one shard.
pub struct LogLimiter {
    window: Duration,
    lines_per_window: u32,
    window_end: Cell<Duration>,
    lines: Cell<u32>,
    skipped: Cell<u64>,
}

impl Default for LogLimiter {
    fn default() -> Self {
        Self::new(LINES_PER_WINDOW)
    }
}

impl LogLimiter {
    pub const WINDOW: Duration = Duration::from_secs(5);

    pub fn new(lines_per_window: u32) -> Self {
        Self {
            window: Self::WINDOW,
            lines_per_window,
            window_end: Cell::default(),
            lines: Cell::default(),
            skipped: Cell::default(),
        }
    }

    /// For a fault that lasts, whose lines would all say the same.
    pub fn once_in(window: Duration) -> Self {
        Self {
            window,
            ..Self::new(1)
        }
    }

    /// If a line may be written, how many were skipped since the last one.
    pub fn admit(&self, uptime: Duration) -> Option<u64> {
        if uptime >= self.window_end.get() {
            self.window_end.set(uptime + self.window);
            self.lines.set(0);
        }
        if self.lines.get() == self.lines_per_window {
            self.skipped.set(self.skipped.get() + 1);
            return None;
        }
        self.lines.set(self.lines.get() + 1);
        Some(self.skipped.take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_window_says_how_many_lines_were_skipped() {
        let throttle = LogLimiter::default();
        let admitted = (0..50).filter_map(|_| throttle.admit(Duration::ZERO));
        assert_eq!(admitted.count(), 20);
        assert_eq!(throttle.admit(LogLimiter::WINDOW), Some(30));
        assert_eq!(throttle.admit(LogLimiter::WINDOW), Some(0));
    }
}
