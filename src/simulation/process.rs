//! One run of one broker: a [`Scheduler`] whose tasks can all be dropped at once.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::LocalBoxFuture;

use super::Executor;
use super::world::Timer;
use crate::runtime::Scheduler;

/// What the wall clock shows when the world begins.
const EPOCH_MS: i64 = 1_800_000_000_000;

pub struct Process {
    executor: Rc<Executor>,
    is_alive: Rc<Cell<bool>>,
    rng: RefCell<fastrand::Rng>,
    /// Each look at the uptime costs up to this, so that sliced work does come to pause.
    slowness_us: u64,
}

impl Process {
    pub fn start(executor: &Rc<Executor>) -> Rc<Self> {
        let mut rng = executor.fork_rng();
        Rc::new(Self {
            executor: executor.clone(),
            is_alive: Rc::new(Cell::new(true)),
            slowness_us: [1, 50, 400][rng.usize(..3)],
            rng: RefCell::new(rng),
        })
    }

    /// Drops its tasks where they stand. Crash its [`super::Drive`] too.
    pub fn kill(&self) {
        self.is_alive.set(false);
        self.executor.drop_dead_tasks();
    }
}

impl Scheduler for Process {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        self.executor.spawn(self.is_alive.clone(), task);
    }

    fn now_ms(&self) -> i64 {
        EPOCH_MS + self.executor.now().as_millis() as i64
    }

    fn uptime(&self) -> Duration {
        let cost_us = self.rng.borrow_mut().u64(..=self.slowness_us);
        self.executor.spend(Duration::from_micros(cost_us));
        self.executor.now()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let (ring, rung) = oneshot::channel();
        let timer = self.executor.after(duration, || _ = ring.send(()));
        let alarm = Alarm(self.executor.clone(), timer);
        Box::pin(async move {
            rung.await.ok();
            drop(alarm);
        })
    }

    fn pause(&self) -> LocalBoxFuture<'static, ()> {
        let pause_us = self.rng.borrow_mut().u64(20..=2_000);
        self.sleep(Duration::from_micros(pause_us))
    }

    fn random(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }
}

/// Frees its timer when dropped.
struct Alarm(Rc<Executor>, Timer);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.cancel(self.1);
    }
}
