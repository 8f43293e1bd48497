//! What the threads of one run have in common.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::Histogram;

use super::Workload;
use crate::model::Offset;
use crate::tools::client::TopicLayout;

/// The longest that a thread sleeps before it looks at the flags below.
pub const TICK: Duration = Duration::from_millis(20);

pub struct Shared<'a> {
    pub workload: &'a Workload,
    pub topics: Vec<TopicLayout>,
    /// Tells this run's records from others in the same topic.
    pub run: u32,
    pub timeout: Duration,
    /// Set once all clients have connected.
    pub start: OnceLock<(Instant, i64)>,
    /// Producers stop when this time comes. It is unknown while a backlog drains.
    pub end_ns: AtomicU64,
    pub paused: AtomicBool,
    /// A thread has failed, so the others need not finish their work.
    pub aborted: AtomicBool,
    /// By topic and partition, how far consumers must read. Set when the producers have finished.
    pub goals: OnceLock<Vec<Vec<Offset>>>,
    pub acknowledged: AtomicU64,
    pub consumed: AtomicU64,
    pub retries: AtomicU64,
}

impl Shared<'_> {
    pub fn begin(&self) {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = || (Instant::now(), since_epoch.as_millis() as i64);
        self.start.get_or_init(now);
    }

    pub fn now_ns(&self) -> u64 {
        let start = self.start.get();
        start.map_or(0, |(start, _)| nanos(start.elapsed()))
    }

    /// Kafka's timestamp for a time of the run.
    pub fn timestamp(&self, time_ns: u64) -> i64 {
        self.start.get().map_or(0, |(_, ms)| *ms) + (time_ns / 1_000_000) as i64
    }

    pub fn end_ns(&self) -> u64 {
        self.end_ns.load(Relaxed)
    }
}

/// The records that arrived after the warm-up, and how long after they were due.
pub struct Measure {
    /// In microseconds. It includes records that arrived after the end.
    pub latency: Histogram<u64>,
    /// Those that arrived before the end.
    pub records: u64,
    pub bytes: u64,
    pub last_ns: u64,
}

impl Default for Measure {
    fn default() -> Self {
        Self {
            latency: Histogram::new(3).expect("3 digits are within the histogram's range"),
            records: 0,
            bytes: 0,
            last_ns: 0,
        }
    }
}

impl Measure {
    /// Counts an arrival towards throughput. Says whether the warm-up is over.
    pub fn arrive(&mut self, shared: &Shared, now_ns: u64, records: u64, bytes: u64) -> bool {
        let measuring = now_ns >= nanos(shared.workload.warm_up);
        if measuring && now_ns <= shared.end_ns() {
            self.records += records;
            self.bytes += bytes;
        }
        self.last_ns = now_ns;
        measuring
    }

    #[inline]
    pub fn time(&mut self, due_ns: u64, now_ns: u64, records: u64) {
        let micros = now_ns.saturating_sub(due_ns) / 1000;
        // The histogram grows to fit, so it refuses only values beyond any clock.
        let _ = self.latency.record_n(micros, records);
    }

    pub fn merge(&mut self, other: &Self) {
        self.latency += &other.latency;
        self.records += other.records;
        self.bytes += other.bytes;
        self.last_ns = self.last_ns.max(other.last_ns);
    }
}

pub fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}
