//! Lines up one shard's background work, and runs a little of it at a time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::{Cleaner, Job, JobError, REST, TICK};
use crate::partition::shared::Shared;

const RETRY: Duration = Duration::from_secs(2);
/// Damage does not heal, but retention may remove it.
const DAMAGE_RETRY: Duration = Duration::from_secs(60);
/// A step of the time of day may bring a deadline nearer, so no partition is left for longer.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct JobQueue {
    waiting: RefCell<VecDeque<Weak<Cleaner>>>,
    workers: Cell<usize>,
}

/// Lives on one shard.
#[derive(Default)]
pub struct JobQueues {
    queues: [JobQueue; Job::ALL.len()],
    is_spilling: Cell<bool>,
}

impl Job {
    fn max_workers(self) -> usize {
        match self {
            Self::Tend | Self::Ttl => 4,
            Self::Sweep => 2,
            Self::Compact | Self::MergeKeys => 1,
        }
    }
}

impl JobQueues {
    /// Queues what is due on this partition.
    pub fn look_at(self: &Rc<Self>, cleaner: &Rc<Cleaner>, uptime: Duration) {
        let schedule = &cleaner.schedule;
        if schedule.rest_at.get().is_none() && cleaner.core.log.holds_files() {
            schedule.rest_at.set(Some(uptime + REST));
            cleaner.core.agenda.look_again();
        }
        if uptime < cleaner.core.agenda.next_look() || cleaner.core.check_open().is_err() {
            return;
        }
        cleaner.reader.review_segments();
        cleaner.sequencer.forget_applied();
        let state_bytes = cleaner.reader.state().size_bytes();
        cleaner.keys.account_state(state_bytes);
        let mut clock = cleaner.core.clock();
        for job in Job::ALL {
            let (n, queue) = (job as usize, &self.queues[job as usize]);
            if !schedule.is_queued[n].get()
                && clock.has_reached(schedule.retry_at[n].get())
                && cleaner.is_due(job, &mut clock)
            {
                schedule.is_queued[n].set(true);
                queue.waiting.borrow_mut().push_back(Rc::downgrade(cleaner));
                if queue.workers.get() < job.max_workers() {
                    queue.workers.update(|workers| workers + 1);
                    let work = Box::pin(self.clone().work(job));
                    cleaner.core.scheduler().spawn(work);
                }
            }
        }
        cleaner
            .core
            .agenda
            .look_at(clock.next_deadline().min(uptime + LONGEST_WAIT));
    }

    async fn work(self: Rc<Self>, job: Job) {
        let (n, queue) = (job as usize, &self.queues[job as usize]);
        let next = || queue.waiting.borrow_mut().pop_front();
        while let Some(cleaner) = next() {
            let Some(cleaner) = cleaner.upgrade() else {
                continue;
            };
            let busy = cleaner.core.busy();
            let wait = match cleaner.run(job).await {
                Ok(()) => Duration::ZERO,
                Err(JobError::Refused) => RETRY,
                Err(JobError::Storage(error)) => {
                    let is_damage = error.is_damage();
                    cleaner.core.complain(error);
                    if is_damage { DAMAGE_RETRY } else { RETRY }
                }
            };
            drop(busy);
            let uptime = cleaner.core.uptime();
            // Short jobs wait for the next tick, so that none can spin.
            let wait = wait.max(TICK / 2 * u32::from(job == Job::Tend));
            cleaner.schedule.retry_at[n].set(uptime + wait);
            cleaner.schedule.is_queued[n].set(false);
            cleaner.core.agenda.look_again();
            cleaner.core.scheduler().pause().await;
            self.look_at(&cleaner, uptime);
        }
        queue.workers.update(|workers| workers - 1);
    }

    /// A busy partition keeps its own key table in bounds. This takes memory from the others too.
    pub fn trim_key_memory(self: &Rc<Self>, shared: &Shared, cleaners: &[Rc<Cleaner>]) {
        while shared.key_memory.are_filters_too_large()
            && let Some(loosest) = cleaners.iter().max_by_key(|p| p.keys.filter_slack())
            && loosest.keys.filter_slack() > 0
        {
            loosest.keys.shrink_a_filter();
        }
        if !shared.key_memory.are_tables_too_large() || self.is_spilling.replace(true) {
            return;
        }
        let mut by_size = cleaners.to_vec();
        by_size.sort_by_key(|cleaner| std::cmp::Reverse(cleaner.keys.table_bytes()));
        let queues = self.clone();
        shared.scheduler().spawn(Box::pin(async move {
            for cleaner in by_size {
                let _busy = cleaner.core.busy();
                let turn = cleaner.core.turns.fold().await;
                if cleaner.core.check_open().is_err() || !cleaner.keys.must_spill() {
                    break;
                }
                if let Err(error) = cleaner.settler.spill_keys(&turn).await {
                    cleaner.core.complain(error);
                }
            }
            queues.is_spilling.set(false);
        }));
    }
}
