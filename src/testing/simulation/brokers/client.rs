//! What all clients share: the nodes that they can reach, a way to ask one, and what they were told.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_channel::oneshot;
use futures_lite::future::or;
use futures_util::FutureExt;

use super::audit::Promises;
use super::broker::{Node, Phase};
use super::line::Line;
use super::{admin, members, offsets, pipeline, transactor};
use crate::model::{ErrorCode, NodeId};
use crate::runtime::{Scheduler, within};
use crate::testing::simulation::network::Network;
use crate::testing::simulation::workload::Hazards;
use crate::testing::simulation::{Executor, Process};

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
const BACKOFF: Duration = Duration::from_millis(150);

pub struct Site {
    pub network: Rc<Network>,
    pub hazards: Hazards,
    /// Those that run.
    pub nodes: RefCell<BTreeMap<NodeId, Rc<Node>>>,
    pub lines: RefCell<BTreeMap<NodeId, Rc<Line>>>,
    pub promises: RefCell<Promises>,
    /// Whether the topics that clients need exist.
    pub is_set_up: Cell<bool>,
    /// Clients finish what they have begun, and begin nothing.
    pub is_closing: Cell<bool>,
    /// How many are at work.
    pub clients: Cell<usize>,
    last_number: Cell<u64>,
}

impl Site {
    pub fn new(executor: &Rc<Executor>, hazards: Hazards) -> Rc<Self> {
        Rc::new(Self {
            network: Network::new(executor),
            hazards,
            nodes: RefCell::default(),
            lines: RefCell::default(),
            promises: RefCell::default(),
            is_set_up: Cell::default(),
            is_closing: Cell::default(),
            clients: Cell::default(),
            last_number: Cell::default(),
        })
    }

    pub fn ready_nodes(&self) -> Vec<Rc<Node>> {
        let mut nodes = Vec::from_iter(self.nodes.borrow().values().cloned());
        nodes.retain(|node| node.phase.get() == Phase::Ready);
        nodes
    }

    /// Higher than any before it.
    pub fn number(&self) -> u64 {
        self.last_number.update(|number| number + 1);
        self.last_number.get()
    }
}

/// Which node a request is for.
#[derive(Clone, Copy)]
pub enum Addressee {
    Any,
    Leader(&'static str, i32),
    /// Of this id, in this internal topic.
    Coordinator(&'static str, &'static str),
}

/// It runs on a machine that never fails.
pub struct Client {
    pub site: Rc<Site>,
    pub scheduler: Rc<dyn Scheduler>,
    pub rng: Rng,
}

impl Client {
    pub fn new(site: &Rc<Site>, executor: &Rc<Executor>) -> Self {
        Self {
            site: site.clone(),
            scheduler: Process::start(executor),
            rng: executor.fork_rng(),
        }
    }

    pub fn start_all(site: &Rc<Site>, executor: &Rc<Executor>, is_cluster: bool) {
        let client = || Self::new(site, executor);
        client().start(async move |client| admin::run(client, is_cluster).await);
        client().start(offsets::run);
        client().start(members::run);
        client().start(pipeline::run);
        for id in transactor::IDS {
            client().start(async move |client| transactor::run(client, id).await);
        }
    }

    fn start(mut self, work: impl AsyncFnOnce(&mut Self) + 'static) {
        self.site.clients.update(|count| count + 1);
        self.scheduler.clone().spawn(Box::pin(async move {
            work(&mut self).await;
            self.site.clients.update(|count| count - 1);
        }));
    }

    /// Rests between two jobs, and says whether there is to be another.
    pub async fn goes_on(&mut self) -> bool {
        loop {
            let rest = Duration::from_millis(self.rng.u64(..2_500));
            self.scheduler.sleep(rest).await;
            if self.site.is_set_up.get() {
                return !self.site.is_closing.get();
            }
        }
    }

    pub async fn back_off(&self) {
        self.scheduler.sleep(BACKOFF).await;
    }

    /// Goes by the word of any one node, which may be out of date.
    pub fn find(&mut self, addressee: Addressee) -> Option<Rc<Node>> {
        let asked = self.rng.choice(self.site.ready_nodes())?;
        let metadata = asked.cluster.metadata();
        let (topic, index) = match addressee {
            Addressee::Any => return Some(asked),
            Addressee::Leader(name, index) => (metadata.topic(name).ok()?, index),
            Addressee::Coordinator(name, id) => match metadata.topic(name) {
                Ok(topic) => (topic, topic.index_for(id)),
                Err(_) => return Some(asked),
            },
        };
        let (leader, ..) = asked.cluster.leader(topic, index).ok()?;
        let leader = self.site.nodes.borrow().get(&leader).cloned();
        leader.filter(|node| node.phase.get() == Phase::Ready)
    }

    /// Runs `work` on a node, again and again until it succeeds or fails for good.
    pub async fn ask<T: 'static>(
        &mut self,
        addressee: Addressee,
        work: impl AsyncFnOnce(Rc<Node>) -> Result<T, ErrorCode> + Clone + 'static,
    ) -> Result<T, ErrorCode> {
        loop {
            if let Some(node) = self.find(addressee) {
                let (mut done, answer) = oneshot::channel();
                let work = work.clone();
                node.shard.clone().spawn(async move {
                    let hung_up = done.cancellation().map(|()| None);
                    if let Some(outcome) = or(hung_up, work(node).map(Some)).await {
                        done.send(outcome).ok();
                    }
                });
                match within(&self.scheduler, REQUEST_TIMEOUT, answer).await {
                    _ if self.loses_answer() => {}
                    Some(Ok(Err(code))) if is_passing(code) => {}
                    Some(Ok(outcome)) => return outcome,
                    Some(Err(oneshot::Canceled)) | None => {}
                }
            }
            self.back_off().await;
        }
    }

    pub fn loses_answer(&mut self) -> bool {
        self.rng.u8(..25) == 0
    }
}

pub fn is_passing(code: ErrorCode) -> bool {
    code.is_retriable() || code == ErrorCode::ConcurrentTransactions
}
