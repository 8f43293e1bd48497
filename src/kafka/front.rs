//! What the connections of one shard share.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::guard::{Guard, Keyring};
use super::memory::{Memory, NetworkMemory};
use super::metrics::Metrics;
use crate::cluster::Cluster;
use crate::model::BrokerConfig;
use crate::runtime::{Scheduler, Shard, Throttle};
use crate::service::Service;

/// A service of every shard.
pub struct Front {
    pub(super) shard: Rc<Shard>,
    pub(super) cluster: Rc<Cluster>,
    pub(super) service: Rc<Service>,
    pub(super) config: Arc<BrokerConfig>,
    pub(super) memory: Memory,
    pub(super) metrics: Metrics,
    pub(super) guard: Guard,
    pub(super) refusal_log: Throttle,
    pub(super) closure_log: Throttle,
    /// On shard 0, the connections of the whole process: those that are open, and all so far.
    pub(super) open_connections: Cell<usize>,
    pub(super) accepted: Cell<u64>,
    pub(super) stopping: Cell<bool>,
}

impl Front {
    /// The shard must have its [`Cluster`] and its [`Service`].
    pub fn new(
        shard: Rc<Shard>,
        config: Arc<BrokerConfig>,
        memory: NetworkMemory,
        keyring: Keyring,
    ) -> Rc<Self> {
        let front = Rc::new(Self {
            cluster: shard.service(),
            service: shard.service(),
            shard,
            config,
            memory: Memory::new(memory),
            metrics: Metrics::default(),
            guard: Guard::new(keyring),
            refusal_log: Throttle::default(),
            closure_log: Throttle::default(),
            open_connections: Cell::new(0),
            accepted: Cell::new(0),
            stopping: Cell::new(false),
        });
        let this = front.clone();
        let report = move || std::future::ready(this.report());
        front.shard.report_with(report);
        front
    }

    /// Of the whole process. Only shard 0 knows it.
    pub fn connection_count(&self) -> usize {
        self.open_connections.get()
    }

    /// Starts no further request. Those under way are still answered.
    pub fn stop(&self) {
        self.stopping.set(true);
    }

    pub(super) fn scheduler(&self) -> &Rc<dyn Scheduler> {
        self.shard.scheduler()
    }
}
