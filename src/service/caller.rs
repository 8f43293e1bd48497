//! Who asks for an operation, and how long its task may keep the shard.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use crate::runtime::Scheduler;
use crate::security::Principal;

/// How long a client's task keeps its shard before the reactor gets a turn.
const SLICE: Duration = Duration::from_millis(1);

/// The client behind one request. The front end has authenticated it.
pub struct Caller {
    pub principal: Principal,
    pub address: IpAddr,
    /// What the client calls itself.
    pub client_id: String,
    /// What the front end calls the request. The audit line of a denial has it.
    pub request: &'static str,
    pub time_slice: Rc<TimeSlice>,
}

impl Caller {
    /// Lets the shard do other work, if the caller's task has kept it for a while.
    pub fn pace(&self) -> impl Future<Output = ()> {
        self.time_slice.pace()
    }
}

/// Since when a client's task has been running. All requests of the task share it.
pub struct TimeSlice {
    scheduler: Rc<dyn Scheduler>,
    started: Cell<Duration>,
    /// How long the task has run since that was last taken, up to `counted_until`.
    used: Cell<Duration>,
    counted_until: Cell<Option<Duration>>,
}

impl TimeSlice {
    pub fn new(scheduler: &Rc<dyn Scheduler>) -> Rc<Self> {
        Rc::new(Self {
            scheduler: scheduler.clone(),
            started: Cell::default(),
            used: Cell::default(),
            counted_until: Cell::default(),
        })
    }

    /// The front end calls this each time that the task is polled.
    pub fn restart(&self) {
        self.started.set(self.scheduler.uptime());
        self.counted_until.set(Some(self.started.get()));
    }

    /// The front end calls this at the end of each poll, if its clients have quotas of time.
    pub fn suspend(&self) {
        self.used.set(self.take_used());
        self.counted_until.set(None);
    }

    /// How long the task has run since this was last called.
    pub(super) fn take_used(&self) -> Duration {
        let running = self.counted_until.get().map(|since| {
            let now = self.scheduler.uptime();
            self.counted_until.set(Some(now));
            now - since
        });
        self.used.take() + running.unwrap_or_default()
    }

    /// Pauses if the slice is used up.
    pub async fn pace(&self) {
        if self.scheduler.uptime() > self.started.get() + SLICE {
            self.scheduler.pause().await;
        }
    }
}
