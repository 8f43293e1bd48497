//! Four machines that keep two or three replicas of each partition, and all that can befall them.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use super::journal::note;
use super::machine::{Budgets, Crash, Machine};
use super::network::Network;
use super::node::{Metadata, Node, Placement};
use super::script::pick;
use super::workload::{Hazards, Lapse};
use super::{Executor, Stall};
use crate::model::{FormatLevel, NodeId, PartitionKey};
use crate::partition::PartitionSpec;
use crate::replication::Assignment;
use crate::runtime::Scheduler;

const NODES: i32 = 4;

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Of each partition that is made or moved.
    pub replica_count: usize,
    pub has_wild_clocks: bool,
    pub format_level: FormatLevel,
    executor: Rc<Executor>,
    network: Rc<Network>,
    metadata: Metadata,
    rng: Rng,
    hazards: Hazards,
    /// The node that crashes next, and the call of its disk at which it does.
    doomed: Option<(usize, u64)>,
    /// No disk is lost before this, nor before every replica is in sync. Two at once can take a
    /// majority's copies with them.
    disks_hold_until: Duration,
}

impl Cluster {
    pub fn start(executor: &Rc<Executor>, hazards: Hazards) -> Self {
        let (network, metadata) = (Network::new(executor), Metadata::default());
        let mut rng = executor.fork_rng();
        let node = |id| {
            let budgets = Budgets::random(&mut rng);
            let mut node = Node::new(NodeId(id), (executor, &network), &metadata, budgets);
            let latency = Duration::from_micros(pick(&mut rng, [200, 1_000, 4_000]));
            node.machine.drive.latency.set(latency);
            hazards.afflict(&node.machine);
            node.start();
            node
        };
        Self {
            nodes: (0..NODES).map(node).collect(),
            replica_count: 3,
            has_wild_clocks: false,
            format_level: FormatLevel::FIRST,
            executor: executor.clone(),
            network,
            metadata,
            rng,
            hazards,
            doomed: None,
            disks_hold_until: Duration::ZERO,
        }
    }

    pub fn now_ms(&self) -> i64 {
        self.nodes[0].machine.now_ms()
    }

    /// The node that would serve a fetch now. There is never more than one.
    pub fn leader(&self, key: PartitionKey) -> Option<&Node> {
        let mut leaders = self.nodes.iter().filter(|node| node.serving(key).is_some());
        let leader = leaders.next();
        assert!(leaders.next().is_none(), "two nodes serve one partition");
        leader
    }

    pub fn replicas(&self, key: PartitionKey) -> Vec<NodeId> {
        self.metadata.borrow()[&key].assignment.replicas.clone()
    }

    /// Creates the partition, or gives it a new config.
    pub fn configure(&mut self, spec: &PartitionSpec) {
        let replicas = self.choose_replicas();
        let fresh = || Placement {
            spec: spec.clone(),
            holders: replicas.iter().copied().collect(),
            may_found: replicas.iter().copied().collect(),
            assignment: Assignment {
                slot: 0,
                founders: replicas.clone(),
                replicas,
                version: 0,
                may_found: false,
            },
        };
        (self.metadata.borrow_mut().entry(spec.key)).or_insert_with(fresh);
        self.change(spec.key, |placed| placed.spec = spec.clone());
    }

    pub fn raise_format(&mut self) {
        self.format_level = FormatLevel::LATEST;
        for node in &mut self.nodes {
            node.machine.raise_format(self.format_level);
        }
    }

    pub fn delete(&self, key: PartitionKey) {
        self.metadata.borrow_mut().remove(&key);
        self.publish();
    }

    /// Has `node`, a replica, take the lead and keep it.
    pub fn prefer(&self, key: PartitionKey, node: NodeId) {
        self.change(key, |placed| {
            let replicas = &mut placed.assignment.replicas;
            replicas.sort_by_key(|&replica| replica != node);
        });
    }

    fn choose_replicas(&mut self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = (0..NODES).map(NodeId).collect();
        self.rng.shuffle(&mut nodes);
        nodes.truncate(self.replica_count);
        nodes
    }

    fn change(&self, key: PartitionKey, change: impl FnOnce(&mut Placement)) {
        if let Some(placed) = self.metadata.borrow_mut().get_mut(&key) {
            placed.assignment.version += 1;
            change(placed);
            placed.holders.extend(&placed.assignment.replicas);
        }
        self.publish();
    }

    fn publish(&self) {
        for node in &self.nodes {
            node.machine.process.spawn(Box::pin(node.follow()));
        }
    }

    /// Ends the moves that leaders report as done. Says whether every partition is where it
    /// should be, with all its replicas in sync.
    pub fn is_whole(&self) -> bool {
        let keys: Vec<_> = self.metadata.borrow().keys().copied().collect();
        let whole = keys.iter().filter(|&&key| self.finish_move(key)).count();
        whole == keys.len()
    }

    /// Whether every replica has applied as many records as the leader.
    pub fn has_applied(&self, key: PartitionKey) -> bool {
        let end = |node: &Node| Some(node.machine.partitions.get(key).ok()?.marks().log_end);
        let goal = self.leader(key).and_then(end);
        let has_reached = |id: &NodeId| end(&self.nodes[id.0 as usize]) == goal;
        goal.is_some() && self.replicas(key).iter().all(has_reached)
    }

    fn finish_move(&self, key: PartitionKey) -> bool {
        let Some(report) = self.leader(key).and_then(|leader| leader.leadership(key)) else {
            return false;
        };
        let mut metadata = self.metadata.borrow_mut();
        let placed = metadata.get_mut(&key).expect("a partition");
        let voters: BTreeSet<_> = report.members.voters.iter().copied().collect();
        if !report.members.is_final
            || report.members.version != placed.assignment.version
            || voters != placed.assignment.replicas.iter().copied().collect()
        {
            return false;
        }
        if std::mem::replace(&mut placed.holders, voters.clone()) != voters {
            note(format!("{} has moved to {voters:?}", placed.spec.name));
            placed.may_found.retain(|node| voters.contains(node));
            self.publish();
        }
        report.in_sync.len() == voters.len()
    }

    /// Does one thing to the cluster, as often as not to the leader of this partition.
    pub fn disturb(&mut self, key: PartitionKey) {
        let leader = self.leader(key).map(|leader| leader.id.0 as usize);
        let anyone = self.rng.usize(..self.nodes.len());
        let n = leader.filter(|_| self.rng.bool()).unwrap_or(anyone);
        let (id, drive) = (self.nodes[n].id, self.nodes[n].machine.drive.clone());
        match self.rng.u8(..28) {
            0..2 => self.crash(n),
            2..6 => {
                let reach = pick(&mut self.rng, [2, 6, 30]);
                self.doomed = Some((n, drive.calls() + self.rng.u64(1..=reach)));
            }
            6 => self.cut_all_power(),
            7..10 => self.isolate(id),
            10 => self.network.break_links(NODES, |(from, _)| from == id),
            11 => self.network.break_links(NODES, |(_, to)| to == id),
            12 => self.network.break_links(NODES, |_| self.rng.u8(..3) == 0),
            13..16 => self.network.change_weather(&mut self.rng),
            16 => drive.error_rate.set(pick(&mut self.rng, [0.02, 0.1, 0.5])),
            17 => (drive.capacity_bytes).set(drive.used_bytes() + self.rng.u64(..256 << 10)),
            18 => self.restart(n),
            19 => {
                let host = leader.and_then(|leader| self.nodes[leader].host.as_ref());
                if host.is_some_and(|host| host.elect(key, NodeId(anyone as i32))) {
                    note(format!("handing over to node {anyone}"));
                }
            }
            20..22 => {
                let replicas = self.choose_replicas();
                note(format!("moving {key:?} to {replicas:?}"));
                self.change(key, |placed| placed.assignment.replicas = replicas);
            }
            22 => {
                let time = Duration::from_millis(self.rng.u64(..12_000));
                drive.stall(Stall::random(&mut self.rng), time);
            }
            23..26 if self.has_wild_clocks => {
                self.nodes[n].machine.process.jump_clock(&mut self.rng)
            }
            23..26 => {}
            _ if self.executor.now() >= self.disks_hold_until && self.is_whole() => {
                self.lose_disk(n);
            }
            _ => {}
        }
    }

    pub fn cut_all_power(&mut self) {
        (0..self.nodes.len()).for_each(|n| self.stop(n, Crash::PowerCut));
    }

    /// All other links are mended.
    pub fn isolate(&self, id: NodeId) {
        (self.network).break_links(NODES, |(from, to)| from == id || to == id);
    }

    pub fn is_crash_due(&self) -> bool {
        let is_due = |(n, call): (usize, u64)| self.nodes[n].machine.drive.calls() >= call;
        self.doomed.is_some_and(is_due)
    }

    pub fn crash_if_due(&mut self) {
        let is_due = self.is_crash_due();
        if let Some((n, _)) = self.doomed.take_if(|_| is_due) {
            self.crash(n);
        }
    }

    /// It may be back before anyone has noticed.
    fn crash(&mut self, n: usize) {
        let crash = pick(&mut self.rng, [Crash::Kill, Crash::PowerCut]);
        self.stop(n, crash);
        if self.rng.bool() {
            self.revive(n);
        }
    }

    fn stop(&mut self, n: usize, crash: Crash) {
        if self.nodes[n].host.is_some() {
            note(format!("{} node {n} crash: {crash:?}", self.now_ms()));
            self.nodes[n].stop(crash);
        }
    }

    fn revive(&mut self, n: usize) {
        if self.nodes[n].host.is_none() {
            note(format!("{} node {n} starts", self.now_ms()));
            self.nodes[n].start();
        }
    }

    /// As on SIGTERM.
    pub fn restart(&mut self, n: usize) {
        let node = &self.nodes[n];
        if let Some(host) = &node.host {
            note(format!("{} node {n} is restarting", self.now_ms()));
            self.executor.block_on(host.leave());
            self.executor.block_on(node.machine.partitions.close());
            self.nodes[n].stop(Crash::Kill);
        }
        self.revive(n);
    }

    pub fn lose_disk(&mut self, n: usize) {
        self.stop(n, Crash::PowerCut);
        note(format!("node {n} has lost its disk"));
        let node = &mut self.nodes[n];
        node.machine = Machine::new(&self.executor, Budgets::random(&mut self.rng));
        node.machine.raise_format(self.format_level);
        if self.hazards.lapse != Some(Lapse::EmptyNodesVote) {
            let mut metadata = self.metadata.borrow_mut();
            let forget = |placed: &mut Placement| _ = placed.may_found.remove(&node.id);
            metadata.values_mut().for_each(forget);
        }
        self.revive(n);
        // Leaders go on reporting it as in sync until they have missed it, and late messages are in.
        self.disks_hold_until = self.executor.now() + Duration::from_secs(9);
    }

    /// Ends some of the faults, or all but wrong clocks. A node that stays down misses sweeps.
    pub fn heal(&mut self, wholly: bool) {
        let mut heals = || wholly || self.rng.u8(..3) > 0;
        let (links, weather, nodes) = (heals(), heals(), heals() && heals());
        note(format!(
            "{} healing links: {links}, weather: {weather}, nodes: {nodes}",
            self.now_ms()
        ));
        self.doomed = None;
        if links {
            self.network.broken.take();
        }
        if weather {
            self.network.weather.take();
        }
        for n in 0..self.nodes.len() {
            self.nodes[n].machine.drive.heal();
            if nodes {
                self.revive(n);
            }
        }
    }
}
