//! One run of one broker: a [`Scheduler`] whose tasks can all be dropped at once.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_util::future::LocalBoxFuture;

use super::Executor;
use super::journal::note;
use super::script::pick;
use super::world::Timer;
use crate::runtime::Scheduler;

/// What the wall clock shows when the world begins.
const EPOCH_MS: i64 = 1_800_000_000_000;
const HOUR_MS: i64 = 3_600_000;
const MAX_SKEW_MS: i64 = 3 * HOUR_MS;

pub struct Process {
    executor: Rc<Executor>,
    is_alive: Rc<Cell<bool>>,
    rng: RefCell<fastrand::Rng>,
    /// Each look at the uptime costs up to this, so that sliced work does come to pause.
    slowness_us: u64,
    /// How far its time of day is ahead.
    pub skew_ms: Cell<i64>,
    /// A lapse, which is as if every deadline went by the time of day.
    pub has_skewed_uptime: Cell<bool>,
}

impl Process {
    pub fn start(executor: &Rc<Executor>) -> Rc<Self> {
        let mut rng = executor.fork_rng();
        Rc::new(Self {
            executor: executor.clone(),
            is_alive: Rc::new(Cell::new(true)),
            slowness_us: [1, 50, 400][rng.usize(..3)],
            rng: RefCell::new(rng),
            skew_ms: Cell::new(0),
            has_skewed_uptime: Cell::new(false),
        })
    }

    /// What a correct clock would show.
    pub fn true_ms(&self) -> i64 {
        EPOCH_MS + self.executor.now().as_millis() as i64
    }

    /// Sets its time of day forward, back, or right.
    pub fn jump_clock(&self, rng: &mut fastrand::Rng) {
        let size_ms = pick(rng, [0, 0, 1_000, HOUR_MS, HOUR_MS, MAX_SKEW_MS]);
        let skew_ms = size_ms * pick(rng, [1, -1]);
        note(format!(
            "{} a clock jumps to {skew_ms:+} ms",
            self.true_ms()
        ));
        self.skew_ms.set(skew_ms);
        self.executor.note_skew(skew_ms);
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
        self.true_ms() + self.skew_ms.get()
    }

    fn uptime(&self) -> Duration {
        let cost_us = self.rng.borrow_mut().u64(..=self.slowness_us);
        self.executor.spend(Duration::from_micros(cost_us));
        let skew_ms = match self.has_skewed_uptime.get() {
            true => MAX_SKEW_MS + self.skew_ms.get(),
            false => 0,
        };
        self.executor.now() + Duration::from_millis(skew_ms as u64)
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
