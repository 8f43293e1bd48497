//! The stall detector: it times each poll on a shard's thread, and names a task that does not yield.
//!
//! It counts CPU time, so a shard that the kernel has put aside blames no task. That clock takes a
//! system call, so it is read only before a poll if the last reading is stale, and after a long one.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::LogLimiter;

/// How old a reading of the CPU clock may be when a poll begins. A stall is overstated by less.
const PRECISION: Duration = Duration::from_millis(1);
const WARN_FROM: Duration = Duration::from_millis(50);

thread_local! {
    static DETECTOR: Detector = Detector::default();
}

/// What the log calls a task.
#[derive(Clone, Copy)]
pub(super) enum Culprit {
    SpawnedAt(&'static Location<'static>),
    Named(&'static str),
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SpawnedAt(place) => write!(f, "{}:{}", place.file(), place.line()),
            Self::Named(name) => f.write_str(name.trim_end_matches("::{{closure}}")),
        }
    }
}

#[derive(Default)]
struct Detector {
    /// A call within a shard is first polled inside its caller's poll.
    depth: Cell<u32>,
    read_at: Cell<Duration>,
    reading: Cell<Duration>,
    /// The innermost poll that is long enough takes the blame.
    has_blamed: Cell<bool>,
    longest: Cell<Duration>,
    warnings: LogLimiter,
}

impl Detector {
    fn enter(&self) -> Duration {
        let now = read(ClockId::Monotonic);
        if self.depth.replace(self.depth.get() + 1) == 0 {
            self.has_blamed.set(false);
            if now >= self.read_at.get() + PRECISION {
                self.read_at.set(now);
                self.reading.set(read(ClockId::ThreadCPUTime));
            }
        }
        now
    }

    fn leave(&self, culprit: Culprit, entered: Duration) {
        self.depth.set(self.depth.get() - 1);
        let now = read(ClockId::Monotonic);
        let elapsed = now.saturating_sub(entered);
        if elapsed < PRECISION {
            return;
        }
        let used = read(ClockId::ThreadCPUTime).saturating_sub(self.reading.get());
        let used = used.min(elapsed);
        self.longest.set(self.longest.get().max(used));
        if used >= WARN_FROM
            && !self.has_blamed.replace(true)
            && let Some(skipped) = self.warnings.admit(now)
        {
            let cpu_ms = used.as_millis() as u64;
            tracing::warn!(task = %culprit, cpu_ms, skipped, "a task held its shard without yielding");
        }
    }
}

pub(super) fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// The most CPU time that one poll on this thread has taken, if that was a millisecond or more.
pub(super) fn longest() -> Duration {
    DETECTOR.with(|detector| detector.longest.get())
}

/// Times `work`, during which nothing else runs on this thread.
pub(super) fn time<T>(culprit: Culprit, work: impl FnOnce() -> T) -> T {
    let entered = DETECTOR.with(Detector::enter);
    let value = work();
    DETECTOR.with(|detector| detector.leave(culprit, entered));
    value
}

pin_project_lite::pin_project! {
    /// Times each poll of a task.
    pub(super) struct Timed<F> {
        culprit: Culprit,
        #[pin]
        task: F,
    }
}

impl<F> Timed<F> {
    pub fn new(culprit: Culprit, task: F) -> Self {
        Self { culprit, task }
    }
}

impl<F: Future> Future for Timed<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        time(*this.culprit, || this.task.poll(cx))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek};
    use std::rc::Rc;

    use super::*;
    use crate::model::ShardId;
    use crate::runtime::{Shard, on_shards};

    fn spin(millis: u64) {
        let end = read(ClockId::ThreadCPUTime) + Duration::from_millis(millis);
        while read(ClockId::ThreadCPUTime) < end {}
    }

    #[test]
    fn each_kind_of_task_is_timed_on_its_own_shard() {
        on_shards(2, async |shard| {
            let gauge = async |of: usize| {
                let text = shard.gather_metrics().await.to_string();
                let name = format!("whittle_shard_longest_stall_seconds{{shard=\"{of}\"}} ");
                let value = text.lines().find_map(|line| line.strip_prefix(&name));
                value.unwrap().parse::<f64>().unwrap() * 1000.0
            };
            let later = async |shard: Rc<Shard>, millis| {
                shard.scheduler().pause().await;
                spin(millis);
            };
            shard.post(ShardId(1), |_: Rc<Shard>| spin(20));
            assert!(gauge(1).await >= 20.0);
            shard.call(ShardId(1), move |on| later(on, 30)).await;
            assert!(gauge(1).await >= 30.0);
            shard.call(ShardId(0), move |on| later(on, 20)).await;
            assert!(gauge(0).await >= 20.0);
            shard.spawn(async { spin(30) });
            shard.scheduler().pause().await;
            assert!(gauge(0).await >= 30.0);
        });
    }

    #[test]
    fn only_the_innermost_task_that_used_the_cpu_is_named() {
        let (mut file, mut log) = (tempfile::tempfile().unwrap(), String::new());
        let logger = tracing_subscriber::fmt().with_writer(file.try_clone().unwrap());
        tracing::subscriber::with_default(logger.finish(), || {
            time(Culprit::Named("sleeper"), || std::thread::sleep(WARN_FROM));
            time(Culprit::Named("caller"), || {
                time(Culprit::Named("spinner::{{closure}}"), || spin(50));
            });
        });
        file.rewind().unwrap();
        file.read_to_string(&mut log).unwrap();
        assert!(log.lines().count() == 1 && log.contains("spinner"), "{log}");
    }
}
