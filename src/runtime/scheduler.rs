//! Tasks and time, behind a trait so that a simulation can run the same code on virtual time.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

/// Belongs to one shard.
pub trait Scheduler {
    /// Runs a task to its end, starting no sooner than the caller's next `.await`.
    /// The stall detector names it by the place of this call.
    #[track_caller]
    fn spawn(&self, task: LocalBoxFuture<'static, ()>);

    /// Milliseconds since the Unix epoch. It may step back.
    fn now_ms(&self) -> i64;

    /// Time since some fixed moment. It never steps back, and goes on while the machine is suspended.
    fn uptime(&self) -> Duration;

    /// Waits at least this long. Dropping the future frees its deadline.
    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;

    /// Lets the shard submit and complete I/O and run its other tasks.
    fn pause(&self) -> LocalBoxFuture<'static, ()>;

    /// A number that nobody outside can guess.
    fn random(&self) -> u64 {
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
    }
}

/// Cuts long work into slices, since a task that only yields starves the shard's I/O.
pub struct Pacer {
    scheduler: Rc<dyn Scheduler>,
    slice_start: Duration,
}

impl Pacer {
    const SLICE: Duration = Duration::from_micros(200);

    pub fn new(scheduler: &Rc<dyn Scheduler>) -> Self {
        Self {
            scheduler: scheduler.clone(),
            slice_start: scheduler.uptime(),
        }
    }

    /// Pauses if the current slice is used up.
    pub async fn pace(&mut self) {
        if self.scheduler.uptime() >= self.slice_start + Self::SLICE {
            self.scheduler.pause().await;
            self.slice_start = self.scheduler.uptime();
        }
    }
}
