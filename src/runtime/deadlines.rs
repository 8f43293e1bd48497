//! The [`Scheduler`] of a running shard.
//!
//! Each turn of glommio's reactor costs time in proportion to its pending timers, so all of a
//! shard's deadlines wait in one ordered map, behind one glommio timer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use glommio::TaskQueueHandle;
use glommio::timer::Timer;
use rustix::time::ClockId;

use super::stall::{self, Culprit, Timed};
use super::{Histogram, Scheduler};

/// The longest a shard sleeps. It bounds the stall if glommio parks with runnable tasks.
const TICK: Duration = Duration::from_millis(250);
/// Long enough that the reactor takes a turn, which a mere yield does not bring about.
const PAUSE: Duration = Duration::from_micros(20);

type Deadline = (Duration, u64);

#[derive(Clone)]
pub(super) struct Deadlines(Rc<State>);

struct State {
    started: Duration,
    waiting: RefCell<BTreeMap<Deadline, Waker>>,
    last_id: Cell<u64>,
    /// When the glommio timer fires. Only an earlier deadline needs to wake the driver.
    armed_for: Cell<Duration>,
    driver: Cell<Option<Waker>>,
    lateness: Histogram,
}

impl Deadlines {
    /// Must be called on a running executor.
    pub fn start() -> Self {
        let deadlines = Self(Rc::new(State {
            started: stall::read(ClockId::Boottime),
            waiting: RefCell::default(),
            last_id: Cell::new(0),
            armed_for: Cell::new(Duration::MAX),
            driver: Cell::new(None),
            lateness: Histogram::default(),
        }));
        let state = deadlines.0.clone();
        let mut timer = None;
        glommio::spawn_local(poll_fn(move |cx| state.drive(cx, &mut timer))).detach();
        deadlines
    }

    /// How late the timer fired, which is how long other work held the shard.
    pub fn lateness(&self) -> &Histogram {
        &self.0.lateness
    }
}

impl State {
    /// glommio's timer stands still while the machine is suspended, so a deadline that passed
    /// meanwhile is met within a tick.
    fn uptime(&self) -> Duration {
        stall::read(ClockId::Boottime).saturating_sub(self.started)
    }

    fn drive(&self, cx: &mut Context<'_>, timer: &mut Option<Timer>) -> Poll<()> {
        loop {
            let now = self.uptime();
            if let Some(late) = now.checked_sub(self.armed_for.get()) {
                self.lateness.record(late);
            }
            let mut next = now + TICK;
            let mut waiting = self.waiting.borrow_mut();
            while let Some(first) = waiting.first_entry() {
                if first.key().0 > now {
                    next = next.min(first.key().0);
                    break;
                }
                first.remove().wake();
            }
            self.armed_for.set(next);
            // A glommio timer that is polled twice leaks its first registration, so make a new one.
            let timer = timer.insert(Timer::new(next - now));
            if timer.poll_unpin(cx).is_pending() {
                self.driver.set(Some(cx.waker().clone()));
                return Poll::Pending;
            }
        }
    }
}

impl Scheduler for Deadlines {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        let task = Timed::new(Culprit::SpawnedAt(Location::caller()), task);
        // `spawn_local` would poll the task at once, inside whatever the caller has borrowed.
        glommio::spawn_local_into(task, TaskQueueHandle::default())
            .expect("the default task queue is never removed")
            .detach();
    }

    fn now_ms(&self) -> i64 {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        since_epoch.as_millis() as i64
    }

    fn uptime(&self) -> Duration {
        self.0.uptime()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let id = self.0.last_id.get() + 1;
        self.0.last_id.set(id);
        Box::pin(Sleep {
            state: self.0.clone(),
            deadline: (self.uptime().saturating_add(duration), id),
            registered: false,
        })
    }

    fn pause(&self) -> LocalBoxFuture<'static, ()> {
        // Not through the map: two tasks that pause in turn would each find the other's deadline
        // already due, and the reactor would never run.
        Box::pin(glommio::timer::sleep(PAUSE))
    }
}

struct Sleep {
    state: Rc<State>,
    deadline: Deadline,
    registered: bool,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.registered {
            let mut waiting = self.state.waiting.borrow_mut();
            let Some(waker) = waiting.get_mut(&self.deadline) else {
                return Poll::Ready(());
            };
            waker.clone_from(cx.waker());
            return Poll::Pending;
        }
        self.registered = true;
        let state = &self.state;
        let waker = cx.waker().clone();
        state.waiting.borrow_mut().insert(self.deadline, waker);
        if self.deadline.0 < state.armed_for.get()
            && let Some(driver) = state.driver.take()
        {
            driver.wake();
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.registered {
            self.state.waiting.borrow_mut().remove(&self.deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;
    use futures_util::future::join;
    use futures_util::stream::FuturesUnordered;

    use super::*;
    use crate::runtime::{Pacer, on_shards};

    #[test]
    fn sleepers_wake_in_order_and_never_early() {
        on_shards(1, async |shard| {
            let (scheduler, woken) = (shard.scheduler(), RefCell::new(Vec::new()));
            let sleeps = [30, 10, 20].map(Duration::from_millis).map(async |wait| {
                let start = scheduler.uptime();
                scheduler.sleep(wait).await;
                assert!(scheduler.uptime() - start >= wait);
                woken.borrow_mut().push(start + wait);
            });
            // This polls them in the order of their waking, even if the timer is late for all.
            FuturesUnordered::from_iter(sleeps).count().await;
            assert!(woken.borrow().is_sorted());
        });
    }

    #[test]
    fn a_sleep_that_is_polled_again_and_dropped_leaves_nothing() {
        on_shards(1, async |_| {
            let deadlines = Deadlines::start();
            let mut sleep = deadlines.sleep(Duration::MAX);
            for _ in 0..3 {
                assert!(futures_lite::future::poll_once(&mut sleep).await.is_none());
            }
            assert_eq!(deadlines.0.waiting.borrow().len(), 1);
            drop(sleep);
            assert!(deadlines.0.waiting.borrow().is_empty());
        });
    }

    #[test]
    fn a_spawned_task_does_not_run_inside_its_caller() {
        on_shards(1, async |shard| {
            let ran = Rc::new(Cell::new(false));
            let flag = ran.clone();
            shard.spawn(async move { flag.set(true) });
            assert!(!ran.get());
            shard.scheduler().pause().await;
            assert!(ran.get());
        });
    }

    #[test]
    fn two_paced_tasks_leave_the_reactor_its_turns() {
        on_shards(1, async |shard| {
            let (scheduler, pauses) = (shard.scheduler().clone(), Rc::new(Cell::new(0)));
            for _ in 0..2 {
                let (mut pacer, pauses) = (Pacer::new(&scheduler), pauses.clone());
                shard.spawn(async move {
                    loop {
                        std::thread::sleep(Duration::from_micros(200));
                        pauses.set(pauses.get() + 1);
                        pacer.pace().await;
                    }
                });
            }
            // Only a turn of the reactor fires a glommio timer. Starved, it waits for hundreds.
            let turn = || glommio::timer::sleep(Duration::from_micros(100));
            join(turn(), turn()).await;
            assert!(pauses.get() < 20, "{} slices ran first", pauses.get());
        });
    }
}
