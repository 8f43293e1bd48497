//! When a partition's records expire. The leader reads the clock, and logs an [`Expiry`].
//!
//! A record with the header `whittle.ttl` is listed in the key index under its *tick*: the quarter
//! of a second in which it expires. So the deadlines go to disk as keys do, and only the set of
//! ticks stays in memory. The config needs no list, since records of one period expire in the order
//! of the log: a cursor for each period is enough.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::headers::TTL;
use super::{Cause, Digest, Lifetimes, OffsetSet, Slot};
use crate::model::{Offset, Period, TtlRules};

const TICK_MS: i64 = 250;
/// Keeps a forged time from overflowing what is computed from it.
const LAST_MS: i64 = 1 << 60;

/// The header `whittle.ttl` of one record. This is a stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordTtl {
    /// Which record of its batch carried it, from 0.
    pub record: u32,
    pub period: Period,
}

impl fmt::Display for RecordTtl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{TTL}={}", self.period)
    }
}

/// All the deadlines that are later than the tick before, up to and with its own time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tick(i64);

impl Tick {
    fn of(append_ms: i64, period: Period) -> Self {
        Self((append_ms.clamp(0, LAST_MS) + period.as_ms() + TICK_MS - 1) / TICK_MS)
    }

    pub fn time_ms(self) -> i64 {
        self.0.saturating_mul(TICK_MS)
    }
}

/// How far the records of one period of the config have expired. This is a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TtlCursor {
    pub offset: Offset,
    /// No record from that offset on was appended before this.
    pub append_ms: i64,
}

/// Records whose time has come, as the leader found them. This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expiry {
    /// All below this, which moves the start of the log.
    pub below: Offset,
    pub ended: OffsetSet,
    pub cursor: Option<(Period, TtlCursor)>,
}

/// This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deadlines {
    rules: Option<TtlRules>,
    /// Of the metadata that the rules came from.
    rules_version: u64,
    cursors: BTreeMap<Period, TtlCursor>,
    /// Whether a record has ever had the header.
    pub(super) is_listing: bool,
    /// Those that may list a live record. Each replica takes out the ones that it has found empty.
    pub(super) ticks: OffsetSet,
}

impl Deadlines {
    pub fn rules(&self) -> Option<&TtlRules> {
        self.rules.as_ref()
    }

    pub fn rules_version(&self) -> u64 {
        self.rules_version
    }

    pub fn forget_version(&mut self) {
        self.rules_version = 0;
    }

    pub(super) fn is_sound_below(&self, end: Offset) -> bool {
        let is_within = |cursor: &TtlCursor| (Offset(0)..=end).contains(&cursor.offset);
        self.cursors.values().all(is_within)
            && self.ticks.is_sound_within(Offset(0)..Offset(LAST_MS))
    }

    /// The records that are there already follow them too.
    pub fn set_rules(&mut self, rules: Option<TtlRules>, version: u64) {
        let periods = rules.iter().flat_map(TtlRules::periods);
        self.cursors = periods.map(|it| (it, TtlCursor::default())).collect();
        (self.rules, self.rules_version) = (rules, version);
    }

    #[inline]
    pub fn note_batch(&mut self, base_offset: Offset, append_ms: i64) {
        let waiting = self.cursors.values_mut();
        for cursor in waiting.filter(|cursor| cursor.offset >= base_offset) {
            cursor.append_ms = append_ms;
        }
    }

    /// The ticks from the first on.
    pub fn ticks(&self) -> impl Iterator<Item = Tick> {
        let next = |tick: &Offset| self.ticks.next_present(*tick + 1);
        std::iter::successors(self.ticks.next_present(Offset(0)), next).map(|tick| Tick(tick.0))
    }

    /// Each cursor that has settled records ahead of it, and when the first of them may expire.
    pub fn cursors(&self, settled: Offset) -> impl Iterator<Item = (Period, TtlCursor, Tick)> {
        let ahead = self.cursors.iter();
        let ahead = ahead.filter(move |(_, cursor)| cursor.offset < settled);
        ahead.map(|(&period, &cursor)| (period, cursor, Tick::of(cursor.append_ms, period)))
    }

    /// No settled record expires in an earlier one.
    #[inline]
    pub fn next_tick(&self, settled: Offset) -> Option<Tick> {
        if !self.is_listing && self.cursors.is_empty() {
            return None;
        }
        let by_config = self.cursors(settled).map(|(_, _, tick)| tick);
        by_config.chain(self.ticks().next()).min()
    }
}

impl Lifetimes {
    pub fn digest_of_tick(&self, tick: Tick) -> Digest {
        self.seed.of_number(tick.0 as u64)
    }

    /// Lists the records of a batch that have the header and still live.
    pub fn enter_ttls(&mut self, base_offset: Offset, append_ms: i64, ttls: &[RecordTtl]) {
        self.deadlines.is_listing = true;
        let mut last = None;
        for ttl in ttls {
            let offset = base_offset + i64::from(ttl.record);
            if self.liveness.is_live(offset) {
                let tick = Tick::of(append_ms, ttl.period);
                if last.replace(tick) != Some(tick) {
                    self.deadlines.ticks.insert(Offset(tick.0));
                }
                (self.keys).push(self.digest_of_tick(tick), Slot::new(offset, false));
            }
        }
    }

    /// For a tick that lists no live record. Only the first can go, and it says whether this was it.
    pub fn forget_tick(&mut self, tick: Tick) -> bool {
        let is_first = self.deadlines.ticks().next() == Some(tick);
        if is_first {
            self.deadlines.ticks.remove_below(Offset(tick.0 + 1));
            self.keys.forget(self.digest_of_tick(tick));
        }
        is_first
    }

    pub fn expire(&mut self, expiry: &Expiry) {
        self.end_below(expiry.below, Cause::Ttl);
        self.end_scattered(&expiry.ended, Cause::Ttl);
        if let Some((period, reached)) = expiry.cursor
            && let Some(cursor) = self.deadlines.cursors.get_mut(&period)
        {
            *cursor = reached;
        }
    }
}
