//! How long a slow client may hold memory that others wait for. Times are uptimes.

use std::cell::Cell;
use std::time::Duration;

const LONGEST: Duration = Duration::from_millis(500);
/// Round trips are added, so that distance alone never evicts a client.
const SHORTEST: Duration = Duration::from_millis(25);
const HALF_LIFE: Duration = Duration::from_secs(1);
const MIN_BYTES_PER_SECOND: f64 = 64.0 * 1024.0;

/// One shard's. It shortens while evictions keep coming, since behind each of thousands of stalled
/// clients the healthy ones would otherwise wait the whole of it.
#[derive(Default)]
pub struct SlowClientPolicy {
    /// How many evictions were recent at the time of the last one, and that time.
    evictions: Cell<(f64, Duration)>,
}

impl SlowClientPolicy {
    pub fn at(&self, now: Duration, round_trip: Duration) -> Duration {
        let shortened = LONGEST.div_f64(1.0 + self.recent_evictions(now) / 2.0);
        shortened.max(SHORTEST + 4 * round_trip).min(LONGEST)
    }

    pub fn note_eviction(&self, now: Duration) {
        self.evictions.set((self.recent_evictions(now) + 1.0, now));
    }

    fn recent_evictions(&self, now: Duration) -> f64 {
        match self.evictions.get() {
            (0.0, _) => 0.0,
            (count, then) => count * (-(now - then).div_duration_f64(HALF_LIFE)).exp2(),
        }
    }
}

/// How a request or a response is getting on.
pub struct Progress {
    /// When it began, which may be before it was given memory.
    began: Duration,
    /// When it was given memory.
    granted: Duration,
    moved: Duration,
    bytes: usize,
}

impl Progress {
    pub fn new(began: Duration, now: Duration) -> Self {
        Self {
            began,
            granted: now,
            moved: now,
            bytes: 0,
        }
    }

    pub fn advance(&mut self, bytes: usize, now: Duration) {
        self.bytes += bytes;
        self.moved = now;
    }

    pub fn silence(&self, now: Duration) -> Duration {
        now - self.moved
    }

    /// Whether it should give up its memory if others wait for that.
    pub fn lags(&self, now: Duration, patience: Duration) -> bool {
        let held = (now - self.granted).saturating_sub(patience);
        let trickles = (self.bytes as f64) < held.as_secs_f64() * MIN_BYTES_PER_SECOND;
        now - self.began >= 4 * patience && (self.silence(now) >= patience || trickles)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    #[test]
    fn a_transfer_lags_once_its_grace_is_over_if_it_is_silent_or_trickles() {
        let mut progress = Progress::new(ms(0), ms(0));
        assert!(!progress.lags(ms(1900), LONGEST));
        progress.advance(1, ms(2900));
        assert!(progress.lags(ms(3000), LONGEST));
        progress.advance(1 << 20, ms(3000));
        assert!(!progress.lags(ms(3400), LONGEST));
        assert!(progress.lags(ms(3500), LONGEST));
    }

    #[test]
    fn a_storm_of_evictions_shortens_patience_to_a_few_round_trips_and_then_passes() {
        let patience = SlowClientPolicy::default();
        assert_eq!(patience.at(ms(0), ms(0)), LONGEST);
        (0..100).for_each(|n| patience.note_eviction(ms(n)));
        assert_eq!(patience.at(ms(100), ms(0)), SHORTEST);
        assert_eq!(patience.at(ms(100), ms(50)), ms(225));
        assert!(patience.at(ms(15_000), ms(0)) > ms(495));
    }
}
