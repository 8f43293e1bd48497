//! What the connections of one shard share.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::affinity::Census;
use super::memory::{Memory, NetworkMemory};
use super::metrics::Metrics;
use crate::cluster::Cluster;
use crate::model::BrokerConfig;
use crate::runtime::{LogLimiter, Scheduler, Shard};
use crate::service::Service;

/// A service of every shard.
pub struct Server {
    pub(in crate::kafka) shard: Rc<Shard>,
    pub(in crate::kafka) cluster: Rc<Cluster>,
    pub(in crate::kafka) service: Rc<Service>,
    pub(in crate::kafka) config: Arc<BrokerConfig>,
    pub(in crate::kafka) memory: Memory,
    pub(in crate::kafka) metrics: Metrics,
    pub(in crate::kafka) refusal_log: LogLimiter,
    pub(in crate::kafka) closure_log: LogLimiter,
    /// On shard 0, the connections of the whole process: those that are open, their memory, and all so far.
    pub(in crate::kafka) open_connections: Cell<usize>,
    pub(in crate::kafka) connection_bytes: Cell<usize>,
    pub(in crate::kafka) accepted: Cell<u64>,
    pub(in crate::kafka) census: Census,
    pub(in crate::kafka) stopping: Cell<bool>,
}

impl Server {
    /// The shard must have its [`Cluster`] and its [`Service`].
    pub fn new(shard: Rc<Shard>, config: Arc<BrokerConfig>, memory: NetworkMemory) -> Rc<Self> {
        let server = Rc::new(Self {
            census: Census::new(shard.count()),
            cluster: shard.service(),
            service: shard.service(),
            shard,
            config,
            memory: Memory::new(memory),
            metrics: Metrics::default(),
            refusal_log: LogLimiter::default(),
            closure_log: LogLimiter::default(),
            open_connections: Cell::new(0),
            connection_bytes: Cell::new(0),
            accepted: Cell::new(0),
            stopping: Cell::new(false),
        });
        let this = server.clone();
        let report = move || std::future::ready(this.report());
        server.shard.report_with(report);
        server
    }

    /// What the connections of the whole process may hold. Only shard 0 knows it.
    pub fn connection_bytes(&self) -> usize {
        self.connection_bytes.get()
    }

    /// Starts no further request. Those under way are still answered.
    pub fn stop(&self) {
        self.stopping.set(true);
    }

    pub(in crate::kafka) fn scheduler(&self) -> &Rc<dyn Scheduler> {
        self.shard.scheduler()
    }
}
