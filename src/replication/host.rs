//! What the groups of one shard share: a clock, a way to the peers, and the means for catching up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use super::timing::{HANDOVER, TICK, TICKS_PER_HEARTBEAT};
use super::{Backlogs, Envelope, Fitness, Group, Members};
use crate::model::{LeaderEpoch, NodeId, PartitionKey};
use crate::runtime::{Pacer, Scheduler, Signal};

pub trait Transport {
    /// Queues the envelope for the shard of node `to` that has `slot`, and says whether it did.
    /// It never calls back. Raft recovers from any loss, duplication or reordering.
    fn send(&self, to: NodeId, slot: u64, envelope: Envelope) -> bool;
}

/// A partition as its leader sees it.
#[derive(Clone, Debug, PartialEq)]
pub struct Leadership {
    pub epoch: LeaderEpoch,
    pub in_sync: Vec<NodeId>,
    pub members: Members,
}

/// Lives on one shard. All its groups tick together, so that their heartbeats share writes.
pub struct Replication {
    pub(super) node: NodeId,
    pub(super) scheduler: Rc<dyn Scheduler>,
    pub(super) transport: Rc<dyn Transport>,
    pub(super) is_leaving: Cell<bool>,
    pub(super) disk_fitness: Cell<Fitness>,
    pub backlogs: Backlogs,
    groups: RefCell<BTreeMap<PartitionKey, Weak<Group>>>,
    version: Cell<u64>,
    changed: Signal,
}

impl Replication {
    pub fn start(
        node: NodeId,
        scheduler: Rc<dyn Scheduler>,
        transport: Rc<dyn Transport>,
        catch_up_bytes_per_second: u64,
    ) -> Rc<Self> {
        let host = Rc::new(Self {
            node,
            backlogs: Backlogs::new(scheduler.clone(), catch_up_bytes_per_second),
            scheduler,
            transport,
            is_leaving: Cell::new(false),
            groups: RefCell::default(),
            disk_fitness: Cell::default(),
            version: Cell::new(0),
            changed: Signal::default(),
        });
        host.scheduler
            .spawn(Box::pin(Self::keep_ticking(Rc::downgrade(&host))));
        host
    }

    /// The partitions that this shard leads.
    pub fn leaderships(&self) -> Vec<(PartitionKey, Leadership)> {
        let led = |group: &Rc<Group>| Some((group.key, group.leadership()?));
        self.groups().iter().filter_map(led).collect()
    }

    /// Moves whenever [`Self::leaderships`] would give something else.
    pub fn version(&self) -> u64 {
        self.version.get()
    }

    pub fn changed(&self) -> &Signal {
        &self.changed
    }

    /// Hands a partition that this shard leads to a voter that is in sync and fit. Says whether that has begun.
    pub fn elect(&self, key: PartitionKey, to: NodeId) -> bool {
        let group = self.groups.borrow().get(&key).and_then(Weak::upgrade);
        group.is_some_and(|group| group.hand_over(Some(to)))
    }

    /// Gives away every lead that another replica can take, and takes no new one.
    pub async fn leave(&self) {
        self.is_leaving.set(true);
        let deadline = self.scheduler.uptime() + 2 * HANDOVER;
        let hand_over = |group: &&Rc<Group>| group.hand_over(None);
        while self.groups().iter().filter(hand_over).count() > 0
            && self.scheduler.uptime() < deadline
        {
            self.scheduler.sleep(TICK / 5).await;
        }
    }

    /// No replica of this shard counts as fitter than this.
    pub fn set_disk_fitness(&self, fitness: Fitness) {
        self.disk_fitness.set(fitness);
    }

    pub(super) fn register(&self, group: &Rc<Group>) {
        self.groups
            .borrow_mut()
            .insert(group.key, Rc::downgrade(group));
    }

    pub(super) fn note_change(&self) {
        self.version.update(|version| version + 1);
        self.changed.notify();
    }

    fn groups(&self) -> Vec<Rc<Group>> {
        let mut groups = self.groups.borrow_mut();
        let mut open = Vec::with_capacity(groups.len());
        groups.retain(|_, group| {
            let group = group.upgrade().filter(|group| group.is_open());
            group.map(|group| open.push(group)).is_some()
        });
        open
    }

    async fn keep_ticking(host: Weak<Self>) {
        for tick in 0u64.. {
            let Some(sleep) = host.upgrade().map(|host| host.scheduler.sleep(TICK)) else {
                return;
            };
            sleep.await;
            let Some(host) = host.upgrade() else { return };
            let mut pacer = Pacer::new(&host.scheduler);
            for some in host.groups().chunks(128) {
                let now = host.scheduler.uptime();
                let is_heartbeat = tick.is_multiple_of(TICKS_PER_HEARTBEAT);
                some.iter().for_each(|group| group.tick(now, is_heartbeat));
                pacer.pace().await;
            }
        }
    }
}
