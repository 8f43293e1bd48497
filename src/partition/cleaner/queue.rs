//! Lines up one shard's background work, and runs a little of it at a time.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::{Chore, REST, Setback, TICK};
use crate::partition::Partition;
use crate::partition::shared::Shared;

const RETRY: Duration = Duration::from_secs(2);
/// Damage does not heal, but retention may remove it.
const DAMAGE_RETRY: Duration = Duration::from_secs(60);
/// A step of the time of day may bring a deadline nearer, so no partition is left for longer.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Lane {
    waiting: RefCell<VecDeque<Weak<Partition>>>,
    workers: Cell<usize>,
}

/// Lives on one shard.
#[derive(Default)]
pub struct Cleaner {
    lanes: [Lane; 4],
    is_spilling: Cell<bool>,
}

impl Chore {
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
        let upkeep = &partition.upkeep;
        if upkeep.rest_at.get().is_none() && partition.log.holds_files() {
            upkeep.rest_at.set(Some(uptime + REST));
            upkeep.look_again();
        }
        if uptime < upkeep.next_look.get() || partition.check_open().is_err() {
            return;
        }
        partition.review_segments();
        let state_bytes = partition.state.borrow().size_bytes();
        partition.keys.account_state(state_bytes);
        let mut clock = partition.clock();
        for chore in Chore::ALL {
            let (n, lane) = (chore as usize, &self.lanes[chore as usize]);
            if !upkeep.is_queued[n].get()
                && clock.has_reached(upkeep.retry_at[n].get())
                && partition.is_due(chore, &mut clock)
            {
                upkeep.is_queued[n].set(true);
                lane.waiting
                    .borrow_mut()
                    .push_back(Rc::downgrade(partition));
                if lane.workers.get() < chore.max_workers() {
                    lane.workers.update(|workers| workers + 1);
                    let work = Box::pin(self.clone().work(chore));
                    partition.shared.scheduler().spawn(work);
                }
            }
        }
        upkeep
            .next_look
            .set(clock.next_deadline().min(uptime + LONGEST_WAIT));
    }

    async fn work(self: Rc<Self>, chore: Chore) {
        let (n, lane) = (chore as usize, &self.lanes[chore as usize]);
        let next = || lane.waiting.borrow_mut().pop_front();
        while let Some(partition) = next() {
            let Some(partition) = partition.upgrade() else {
                continue;
            };
            let busy = partition.busy();
            let wait = match partition.run(chore).await {
                Ok(()) => Duration::ZERO,
                Err(Setback::Refused) => RETRY,
                Err(Setback::Storage(error)) => {
                    let is_damage = error.is_damage();
                    partition.complain(error);
                    if is_damage { DAMAGE_RETRY } else { RETRY }
                }
            };
            drop(busy);
            let uptime = partition.shared.scheduler().uptime();
            // Short jobs wait for the next tick, so that none can spin.
            let wait = wait.max(TICK / 2 * u32::from(chore == Chore::Tend));
            partition.upkeep.retry_at[n].set(uptime + wait);
            partition.upkeep.is_queued[n].set(false);
            partition.upkeep.look_again();
            partition.shared.scheduler().pause().await;
            self.look_at(&partition, uptime);
        }
        lane.workers.update(|workers| workers - 1);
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
                let _between_entries = partition.folding.take().await;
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
