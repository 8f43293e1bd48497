//! One thread, one virtual clock and one seed, shared by every simulated process and device.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

/// Whatever takes this much virtual time is taken to hang.
const PATIENCE: Duration = Duration::from_secs(600);
/// So is whatever takes this many steps.
const MAX_STEPS: u64 = 20_000_000;

/// Owns the executor. Tasks hold on to it too, so they are dropped with this.
pub struct World(Rc<Executor>);

impl World {
    pub fn new(seed: u64) -> Self {
        let (wakes, woken) = mpsc::channel();
        Self(Rc::new(Executor {
            rng: RefCell::new(fastrand::Rng::with_seed(seed)),
            now: Cell::default(),
            skews_ms: Cell::default(),
            last_id: Cell::default(),
            tasks: RefCell::default(),
            ready: RefCell::default(),
            timers: RefCell::default(),
            wakes,
            woken,
        }))
    }
}

impl Deref for World {
    type Target = Rc<Executor>;

    fn deref(&self) -> &Rc<Executor> {
        &self.0
    }
}

impl Drop for World {
    fn drop(&mut self) {
        while !(self.tasks.borrow().is_empty() && self.timers.borrow().is_empty()) {
            drop((self.tasks.take(), self.timers.take()));
        }
    }
}

/// Names a call that [`Executor::after`] has planned.
pub type Timer = (Duration, u64);

pub struct Executor {
    rng: RefCell<fastrand::Rng>,
    now: Cell<Duration>,
    /// The least and the most by which any machine's clock has been ahead.
    skews_ms: Cell<(i64, i64)>,
    last_id: Cell<u64>,
    tasks: RefCell<BTreeMap<u64, Task>>,
    ready: RefCell<VecDeque<u64>>,
    timers: RefCell<BTreeMap<Timer, Box<dyn FnOnce()>>>,
    /// A waker must be `Send`, so it reaches the queue through a channel.
    wakes: mpsc::Sender<u64>,
    woken: mpsc::Receiver<u64>,
}

struct Task {
    is_alive: Rc<Cell<bool>>,
    future: LocalBoxFuture<'static, ()>,
    bell: Arc<Bell>,
}

struct Bell {
    task: u64,
    has_rung: AtomicBool,
    wakes: mpsc::Sender<u64>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        if !self.has_rung.swap(true, Ordering::Relaxed) {
            self.wakes.send(self.task).ok();
        }
    }
}

impl Executor {
    /// A source of chance that follows from the seed.
    pub fn fork_rng(&self) -> fastrand::Rng {
        self.rng.borrow_mut().fork()
    }

    /// Since the world began.
    pub fn now(&self) -> Duration {
        self.now.get()
    }

    /// How much longer than it was some span of time may have seemed to the machines.
    pub fn clock_spread_ms(&self) -> i64 {
        let (least, most) = self.skews_ms.get();
        most - least
    }

    pub(super) fn note_skew(&self, skew_ms: i64) {
        (self.skews_ms).update(|(least, most)| (least.min(skew_ms), most.max(skew_ms)));
    }

    /// Moves the clock on without running anything, as computing or a suspended machine does.
    pub fn spend(&self, time: Duration) {
        self.now.update(|now| now + time);
    }

    pub fn after(&self, delay: Duration, call: impl FnOnce() + 'static) -> Timer {
        let timer = (self.now().saturating_add(delay), self.next_id());
        self.timers.borrow_mut().insert(timer, Box::new(call));
        timer
    }

    pub fn cancel(&self, timer: Timer) {
        let call = self.timers.borrow_mut().remove(&timer);
        drop(call);
    }

    /// The task runs for as long as `is_alive` holds.
    pub(super) fn spawn(&self, is_alive: Rc<Cell<bool>>, future: LocalBoxFuture<'static, ()>) {
        if is_alive.get() {
            let bell = self.bell();
            bell.wake_by_ref();
            let task = Task {
                is_alive,
                future,
                bell,
            };
            self.tasks.borrow_mut().insert(task.bell.task, task);
        }
    }

    pub(super) fn drop_dead_tasks(&self) {
        let tasks = self.tasks.take().into_iter();
        let (alive, dead): (BTreeMap<_, _>, _) = tasks.partition(|(_, task)| task.is_alive.get());
        self.tasks.replace(alive);
        drop(dead);
    }

    /// Runs one due timer or polls one task, or else moves the clock to the next timer, but not
    /// past `limit`. Says whether there was anything to do.
    pub fn step(&self, limit: Duration) -> bool {
        self.ready.borrow_mut().extend(self.woken.try_iter());
        let horizon = match self.ready.borrow().is_empty() {
            true => limit.max(self.now()),
            false => self.now(),
        };
        let due = {
            let mut timers = self.timers.borrow_mut();
            let first = timers
                .first_entry()
                .filter(|first| first.key().0 <= horizon);
            first.map(|first| first.remove_entry())
        };
        if let Some(((at, _), call)) = due {
            self.now.update(|now| now.max(at));
            call();
            return true;
        }
        self.pick_ready().map(|id| self.poll(id)).is_some()
    }

    /// Runs until `is_done` holds, which is asked between any two steps, or for `at_most`.
    /// Says whether it came to hold.
    pub fn run_until(&self, at_most: Duration, mut is_done: impl FnMut() -> bool) -> bool {
        let limit = self.now() + at_most;
        for _ in 0..MAX_STEPS {
            if is_done() {
                return true;
            }
            if self.now() > limit || !self.step(limit) {
                self.now.update(|now| now.max(limit));
                return false;
            }
        }
        panic!("the simulation spins at {:?}", self.now());
    }

    pub fn run_for(&self, time: Duration) {
        self.run_until(time, || false);
    }

    /// Runs the world until the future is ready. It belongs to no process.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.block_on_unless(future, || false).expect("it ended")
    }

    /// As [`Self::block_on`], but drops the future once `gives_up` holds.
    pub fn block_on_unless<T>(
        &self,
        future: impl Future<Output = T>,
        mut gives_up: impl FnMut() -> bool,
    ) -> Option<T> {
        let (mut future, bell) = (std::pin::pin!(future), self.bell());
        let (waker, mut output) = (Waker::from(bell.clone()), None);
        waker.wake_by_ref();
        let ended = self.run_until(PATIENCE, || {
            if bell.has_rung.swap(false, Ordering::Relaxed)
                && let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                output = Some(value);
            }
            output.is_some() || gives_up()
        });
        assert!(ended, "a call hangs");
        output
    }

    /// Mostly the one that has waited longest, but no order is promised.
    fn pick_ready(&self) -> Option<u64> {
        let (mut ready, mut rng) = (self.ready.borrow_mut(), self.rng.borrow_mut());
        let jumps_the_queue = ready.len() > 1 && rng.u8(..4) == 0;
        let place = usize::from(jumps_the_queue) * rng.usize(..ready.len().max(1));
        ready.remove(place)
    }

    fn poll(&self, id: u64) {
        let Some(mut task) = self.tasks.borrow_mut().remove(&id) else {
            return;
        };
        task.bell.has_rung.store(false, Ordering::Relaxed);
        let waker = Waker::from(task.bell.clone());
        let polled = task.future.as_mut().poll(&mut Context::from_waker(&waker));
        if polled.is_pending() && task.is_alive.get() {
            self.tasks.borrow_mut().insert(id, task);
        }
    }

    fn bell(&self) -> Arc<Bell> {
        Arc::new(Bell {
            task: self.next_id(),
            has_rung: AtomicBool::new(false),
            wakes: self.wakes.clone(),
        })
    }

    fn next_id(&self) -> u64 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }
}
