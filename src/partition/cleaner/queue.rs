//! Lines up one shard's background work, and runs a little of it at a time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::{Job, JobError, REST, TICK};
use crate::partition::Partition;
use crate::partition::shared::Shared;

const RETRY: Duration = Duration::from_secs(2);
/// Damage does not heal, but retention may remove it.
const DAMAGE_RETRY: Duration = Duration::from_secs(60);
/// A step of the time of day may bring a deadline nearer, so no partition is left for longer.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct JobQueue {
    waiting: RefCell<VecDeque<Weak<Partition>>>,
    workers: Cell<usize>,
}

/// Lives on one shard.
#[derive(Default)]
pub struct Cleaner {
    queues: [JobQueue; 4],
    is_spilling: Cell<bool>,
}

impl Job {
    fn max_workers(self) -> usize {
        match self {
            Self::Tend => 4,
            Self::Sweep => 2,
            Self::Compact | Self::MergeKeys => 1,
        }
    }
}

impl Cleaner {
    /// Queues what is due on this partition.
    pub fn look_at(self: &Rc<Self>, partition: &Rc<Partition>, uptime: Duration) {
        let schedule = &partition.schedule;
        if schedule.rest_at.get().is_none() && partition.log.holds_files() {
            schedule.rest_at.set(Some(uptime + REST));
            schedule.look_again();
        }
        if uptime < schedule.next_look.get() || partition.check_open().is_err() {
            return;
        }
        partition.review_segments();
        let state_bytes = partition.state.borrow().size_bytes();
        partition.keys.account_state(state_bytes);
        let mut clock = partition.clock();
        for job in Job::ALL {
            let (n, queue) = (job as usize, &self.queues[job as usize]);
            if !schedule.is_queued[n].get()
                && clock.has_reached(schedule.retry_at[n].get())
                && partition.is_due(job, &mut clock)
            {
                schedule.is_queued[n].set(true);
                queue
                    .waiting
                    .borrow_mut()
                    .push_back(Rc::downgrade(partition));
                if queue.workers.get() < job.max_workers() {
                    queue.workers.update(|workers| workers + 1);
                    let work = Box::pin(self.clone().work(job));
                    partition.shared.scheduler().spawn(work);
                }
            }
        }
        schedule
            .next_look
            .set(clock.next_deadline().min(uptime + LONGEST_WAIT));
    }

    async fn work(self: Rc<Self>, job: Job) {
        let (n, queue) = (job as usize, &self.queues[job as usize]);
        let next = || queue.waiting.borrow_mut().pop_front();
        while let Some(partition) = next() {
            let Some(partition) = partition.upgrade() else {
                continue;
            };
            let busy = partition.busy();
            let wait = match partition.run(job).await {
                Ok(()) => Duration::ZERO,
                Err(JobError::Refused) => RETRY,
                Err(JobError::Storage(error)) => {
                    let is_damage = error.is_damage();
                    partition.complain(error);
                    if is_damage { DAMAGE_RETRY } else { RETRY }
                }
            };
            drop(busy);
            let uptime = partition.shared.scheduler().uptime();
            // Short jobs wait for the next tick, so that none can spin.
            let wait = wait.max(TICK / 2 * u32::from(job == Job::Tend));
            partition.schedule.retry_at[n].set(uptime + wait);
            partition.schedule.is_queued[n].set(false);
            partition.schedule.look_again();
            partition.shared.scheduler().pause().await;
            self.look_at(&partition, uptime);
        }
        queue.workers.update(|workers| workers - 1);
    }

    /// A busy partition keeps its own key table in bounds. This takes memory from the others too.
    pub fn trim_key_memory(self: &Rc<Self>, shared: &Shared, partitions: &[Rc<Partition>]) {
        while shared.key_memory.are_filters_too_large()
            && let Some(largest) = partitions
                .iter()
                .max_by_key(|p| p.keys.largest_filter_bytes())
            && largest.keys.largest_filter_bytes() > 0
        {
            largest.keys.halve_largest_filter();
        }
        if !shared.key_memory.are_tables_too_large() || self.is_spilling.replace(true) {
            return;
        }
        let mut by_size = partitions.to_vec();
        by_size.sort_by_key(|partition| std::cmp::Reverse(partition.keys.table_bytes()));
        let cleaner = self.clone();
        shared.scheduler().spawn(Box::pin(async move {
            for partition in by_size {
                let _busy = partition.busy();
                let _between_entries = partition.folding.lock().await;
                if partition.check_open().is_err() || !partition.keys.must_spill() {
                    break;
                }
                if let Err(error) = partition.spill_keys(true).await {
                    partition.complain(error);
                }
            }
            cleaner.is_spilling.set(false);
        }));
    }
}
