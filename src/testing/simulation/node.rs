//! A machine in a cluster: it keeps the replicas that the metadata gives it.
//!
//! The metadata is one table that every running node sees at once. Its own log is a partition
//! like any other, so it is not simulated a second time.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures_util::future::join_all;

use super::Executor;
use super::machine::{Budgets, Crash, Machine};
use super::network::Network;
use crate::model::{NodeId, PartitionKey};
use crate::partition::{Partition, PartitionSpec};
use crate::replication::{Assignment, Leadership, Replication};
use crate::runtime::{AsyncMutex, Scheduler};

const CATCH_UP_BYTES_PER_SECOND: u64 = 2 << 20;

/// What the metadata says of one partition.
#[derive(Clone)]
pub struct Placement {
    pub spec: PartitionSpec,
    pub assignment: Assignment,
    /// Its replicas, and those that it has yet to move away from.
    pub holders: BTreeSet<NodeId>,
    /// The founders that cannot have lost its Raft state.
    pub may_found: BTreeSet<NodeId>,
}

pub type Metadata = Rc<RefCell<BTreeMap<PartitionKey, Placement>>>;

pub struct Node {
    pub id: NodeId,
    pub machine: Machine,
    /// Set while it runs.
    pub host: Option<Rc<Replication>>,
    following: Rc<AsyncMutex>,
    metadata: Metadata,
    network: Rc<Network>,
}

impl Node {
    pub fn new(
        id: NodeId,
        (executor, network): (&Rc<Executor>, &Rc<Network>),
        metadata: &Metadata,
        budgets: Budgets,
    ) -> Self {
        Self {
            id,
            machine: Machine::new(executor, budgets),
            host: None,
            following: Rc::default(),
            metadata: metadata.clone(),
            network: network.clone(),
        }
    }

    pub fn start(&mut self) {
        let (process, partitions) = (&self.machine.process, &self.machine.partitions);
        let port = self.network.join(self.id, partitions);
        let host = Replication::start(self.id, process.clone(), port, CATCH_UP_BYTES_PER_SECOND);
        (self.host, self.following) = (Some(host), Rc::default());
        let (node, metadata, partitions) = (self.id, self.metadata.clone(), partitions.clone());
        let (following, follow) = (self.following.clone(), self.follow());
        process.spawn(Box::pin(async move {
            let turn = following.lock().await;
            let is_held = |key| placement(&metadata, node, key).is_some();
            partitions.remove_strays(is_held).await;
            drop(turn);
            follow.await;
        }));
    }

    pub fn stop(&mut self, crash: Crash) {
        self.network.leave(self.id);
        self.host = None;
        self.machine.crash(crash);
    }

    /// Opens, changes and removes replicas until they are as the metadata says.
    pub fn follow(&self) -> impl Future<Output = ()> + use<> {
        let (node, metadata, host) = (self.id, self.metadata.clone(), self.host.clone());
        let (partitions, following) = (self.machine.partitions.clone(), self.following.clone());
        async move {
            let Some(host) = host else { return };
            let turn = following.lock().await;
            let held = |key| placement(&metadata, node, key);
            for key in partitions.keys() {
                if held(key).is_none() {
                    partitions.remove(key).await;
                }
            }
            drop(turn);
            let open = async |key| {
                let Some(mut placed) = held(key) else { return };
                placed.assignment.may_found = placed.may_found.contains(&node);
                let opened = partitions.open_replica(placed.spec, &host, placed.assignment);
                opened.await;
            };
            let keys: Vec<_> = metadata.borrow().keys().copied().collect();
            join_all(keys.into_iter().map(open)).await;
        }
    }

    /// Its replica, if that would serve a fetch now.
    pub fn serving(&self, key: PartitionKey) -> Option<Rc<Partition>> {
        let partition = self.machine.partitions.get(key).ok();
        partition.filter(|partition| partition.leader_epoch().is_ok())
    }

    /// What it tells the cluster of a partition that it leads.
    pub fn leadership(&self, key: PartitionKey) -> Option<Leadership> {
        self.serving(key)?;
        let mut all = self.host.as_ref()?.leaderships().into_iter();
        all.find_map(|(led, leadership)| (led == key).then_some(leadership))
    }
}

fn placement(metadata: &Metadata, node: NodeId, key: PartitionKey) -> Option<Placement> {
    let placed = metadata.borrow().get(&key).cloned();
    placed.filter(|placed| placed.holders.contains(&node))
}
