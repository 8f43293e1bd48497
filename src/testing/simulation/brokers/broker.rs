//! A machine that runs a whole broker with one shard, of this build or of one that knows only the
//! first format level.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use super::client::Site;
use super::line::Line;
use crate::cluster::{Cluster, Identity, IdentityFile, Member};
use crate::coordinator::{groups, transactions};
use crate::model::{BrokerConfig, ClusterConfig, Endpoint, FormatLevel, NodeId, PartitionKey};
use crate::partition::{Partition, Partitions};
use crate::peer::Formats;
use crate::runtime::{Scheduler, Shard};
use crate::testing::simulation::journal::note;
use crate::testing::simulation::machine::{Budgets, Crash, Machine};
use crate::testing::simulation::{Executor, Process};

const COORDINATOR_BYTES: usize = 1 << 20;

pub struct Broker {
    pub id: NodeId,
    pub machine: Machine,
    /// Set while it runs.
    pub node: Option<Rc<Node>>,
    /// The highest level that its build knows.
    pub highest: FormatLevel,
    config: Arc<BrokerConfig>,
    identity: Rc<RefCell<Option<Identity>>>,
    executor: Rc<Executor>,
    site: Rc<Site>,
}

/// One run of a broker.
pub struct Node {
    pub shard: Rc<Shard>,
    pub cluster: Rc<Cluster>,
    pub partitions: Rc<Partitions>,
    pub phase: Cell<Phase>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Starting,
    Ready,
    /// It could not start, and its process would have ended.
    Failed,
    Gone,
}

impl Broker {
    /// A single node that `is_old` is of this build, and starts on a directory of the first format.
    pub fn new(
        id: NodeId,
        nodes: i32,
        is_old: bool,
        (executor, site): (&Rc<Executor>, &Rc<Site>),
    ) -> Self {
        let level = [FormatLevel::LATEST, FormatLevel::FIRST][usize::from(is_old)];
        let config = BrokerConfig {
            node_id: id,
            cluster: (nodes > 1).then(|| cluster_config(id, nodes)),
            ..BrokerConfig::default()
        };
        let identity = (nodes == 1).then(|| Identity {
            format: level,
            cluster_id: "simulated".into(),
            ..Identity::new(id)
        });
        Self {
            id,
            machine: new_machine(executor, site),
            node: None,
            highest: identity.as_ref().map_or(level, |_| FormatLevel::LATEST),
            config: Arc::new(config),
            identity: Rc::new(RefCell::new(identity)),
            executor: executor.clone(),
            site: site.clone(),
        }
    }

    pub fn is_old(&self) -> bool {
        self.highest < FormatLevel::LATEST
    }

    /// Of its directory.
    pub fn format(&self) -> Option<FormatLevel> {
        self.identity.borrow().as_ref().map(|it| it.format)
    }

    /// Assembles it as `broker` does, unless it runs.
    pub fn start(&mut self) {
        if self.node.is_some() {
            return;
        }
        note(format!("{:?} node {} starts", self.executor.now(), self.id));
        let (process, partitions) = (&self.machine.process, &self.machine.partitions);
        let shard = Shard::alone(process.clone());
        shard.provide(partitions.clone());
        let member = self.config.cluster.clone().map(|config| {
            let formats = Formats {
                highest: self.highest,
                ..Formats::default()
            };
            let line = Line::connect(&self.site, self.id, &self.machine, formats);
            Member::over(line, &shard, (self.id, config))
        });
        let cluster = match member {
            None => Cluster::single(shard.clone(), self.config.clone()),
            Some(member) => Cluster::of_member(shard.clone(), self.config.clone(), member),
        };
        shard.provide(cluster.clone());
        groups::start(&shard, COORDINATOR_BYTES);
        transactions::start(&shard, COORDINATOR_BYTES);
        let node = Rc::new(Node {
            shard,
            cluster,
            partitions: partitions.clone(),
            phase: Cell::new(Phase::Starting),
        });
        let file = Rc::new(SimulatedFile(process.clone(), self.identity.clone()));
        let loading = (node.cluster.clone()).load_from(file, self.identity.borrow().clone());
        self.site.nodes.borrow_mut().insert(self.id, node.clone());
        self.node = Some(node.clone());
        let id = self.id;
        process.spawn(Box::pin(async move {
            let loaded = loading.await;
            // With `{:?}` an error would bring its backtrace, which differs between two runs.
            let told = loaded.as_ref().map_err(|error| format!("{error:#}"));
            note(format!("node {id} has loaded: {told:?}"));
            (node.phase).set(loaded.map_or(Phase::Failed, |()| Phase::Ready));
        }));
    }

    pub fn stop(&mut self, crash: Crash) {
        if self.node.is_some() {
            let now = self.executor.now();
            note(format!("{now:?} node {} crash: {crash:?}", self.id));
            self.end(crash);
        }
    }

    fn end(&mut self, crash: Crash) {
        self.machine.crash(crash);
        self.unplug();
    }

    fn unplug(&mut self) {
        self.site.nodes.borrow_mut().remove(&self.id);
        Line::disconnect(&self.site, self.id);
        if let Some(node) = self.node.take() {
            node.phase.set(Phase::Gone);
            node.shard.dismantle();
        }
    }

    /// As on SIGTERM, which hands over what it leads.
    pub fn restart(&mut self) {
        self.shut_down();
        self.start();
    }

    fn shut_down(&mut self) {
        if let Some(node) = self.node.clone() {
            let now = self.executor.now();
            note(format!("{now:?} node {} is restarting", self.id));
            self.executor.block_on(node.cluster.leave());
            self.executor.block_on(node.partitions.close());
            self.end(Crash::Kill);
        }
    }

    pub fn restart_if_failed(&mut self) {
        if (self.node.as_ref()).is_some_and(|node| node.phase.get() == Phase::Failed) {
            self.end(Crash::Kill);
            self.start();
        }
    }

    pub fn upgrade(&mut self) {
        if self.is_old() {
            self.shut_down();
            note(format!("node {} is upgraded", self.id));
            self.highest = FormatLevel::LATEST;
            self.start();
        }
    }

    /// Unless its directory keeps an old build out.
    pub fn downgrade(&mut self) {
        if !self.is_old() && self.format() == Some(FormatLevel::FIRST) {
            self.stop(Crash::Kill);
            note(format!("node {} is downgraded", self.id));
            self.highest = FormatLevel::FIRST;
            self.start();
        }
    }

    pub fn lose_disk(&mut self) {
        self.stop(Crash::PowerCut);
        note(format!("node {} has lost its disk", self.id));
        self.machine = new_machine(&self.executor, &self.site);
        self.identity.take();
        self.start();
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        self.unplug();
    }
}

impl Node {
    /// Its replica, if that would serve a fetch now.
    pub fn serving(&self, key: PartitionKey) -> Option<Rc<Partition>> {
        let partition = self.partitions.get(key).ok();
        partition.filter(|partition| partition.leader_epoch().is_ok())
    }

    pub fn sees_all_in_sync(&self) -> bool {
        self.cluster.metadata().topics().all(|topic| {
            let mut placed = topic.indexes().zip(&topic.partitions);
            placed.all(|(index, placement)| {
                let leader = self.cluster.leader(topic, index);
                leader.is_ok_and(|(_, _, in_sync)| in_sync.len() == placement.replicas.len())
            })
        })
    }
}

fn new_machine(executor: &Rc<Executor>, site: &Site) -> Machine {
    let machine = Machine::new(executor, Budgets::random(&mut executor.fork_rng()));
    site.hazards.afflict(&machine);
    machine
}

fn cluster_config(me: NodeId, nodes: i32) -> ClusterConfig {
    let address = |id: NodeId| SocketAddr::from(([127, 0, 0, 1], 1 + id.0 as u16));
    let others = (0..nodes).map(NodeId).filter(|id| *id != me);
    ClusterConfig {
        listen: address(me),
        address: address(me).into(),
        peers: others.map(|id| (id, Endpoint::from(address(id)))).collect(),
        join: None,
        tls: None,
        catch_up_bytes_per_second: 2 << 20,
    }
}

/// A crash in the middle of a write leaves the old identity or the new one.
struct SimulatedFile(Rc<Process>, Rc<RefCell<Option<Identity>>>);

impl IdentityFile for SimulatedFile {
    fn write(&self, identity: Identity) -> LocalBoxFuture<'static, io::Result<()>> {
        let (process, content) = (self.0.clone(), self.1.clone());
        Box::pin(async move {
            process.sleep(Duration::from_millis(2)).await;
            content.replace(Some(identity));
            process.sleep(Duration::from_millis(2)).await;
            Ok(())
        })
    }
}
