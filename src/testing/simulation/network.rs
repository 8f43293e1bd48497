//! A simulated network, which loses, delays, repeats and reorders messages, and has links that break.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::Executor;
use super::journal::note;
use super::script::pick;
use crate::model::NodeId;
use crate::partition::Partitions;
use crate::replication::{Envelope, Outbox, Transport};

/// The chance of each mishap, for one message.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: f64,
    pub repeat: f64,
    /// Of being held for up to [`LONG_DELAY`].
    pub delay: f64,
    /// Of being overtaken by the next few.
    pub reorder: f64,
}

/// Longer than a lease, an election and a restart.
const LONG_DELAY: Duration = Duration::from_secs(5);
const LATENCY: Duration = Duration::from_micros(400);

pub struct Network {
    executor: Rc<Executor>,
    rng: RefCell<Rng>,
    listeners: RefCell<BTreeMap<NodeId, Weak<Partitions>>>,
    /// When the last message that keeps its order arrives, on each link.
    arrivals: RefCell<BTreeMap<(NodeId, NodeId), Duration>>,
    /// From and to: a link can break in one direction.
    pub broken: RefCell<BTreeSet<(NodeId, NodeId)>>,
    pub weather: Cell<Weather>,
}

impl Network {
    pub fn new(executor: &Rc<Executor>) -> Rc<Self> {
        Rc::new(Self {
            executor: executor.clone(),
            rng: RefCell::new(executor.fork_rng()),
            listeners: RefCell::default(),
            arrivals: RefCell::default(),
            broken: RefCell::default(),
            weather: Cell::default(),
        })
    }

    /// What was on its way to the node's last process may reach this one.
    pub fn join(self: &Rc<Self>, node: NodeId, partitions: &Rc<Partitions>) -> Rc<dyn Transport> {
        let listener = Rc::downgrade(partitions);
        self.listeners.borrow_mut().insert(node, listener);
        Rc::new(Port(self.clone(), node))
    }

    pub fn leave(&self, node: NodeId) {
        self.listeners.borrow_mut().remove(&node);
    }

    /// Of those between the first `nodes`. All others are mended.
    pub fn break_links(&self, nodes: i32, mut breaks: impl FnMut((NodeId, NodeId)) -> bool) {
        let links = (0..nodes).flat_map(|from| (0..nodes).map(move |to| (from, to)));
        let links = links.map(|(from, to)| (NodeId(from), NodeId(to)));
        let broken: BTreeSet<_> = links.filter(|&link| breaks(link)).collect();
        let named: Vec<_> = broken.iter().map(|(from, to)| (from.0, to.0)).collect();
        note(format!("{:?} links broken: {named:?}", self.executor.now()));
        self.broken.replace(broken);
    }

    pub fn change_weather(&self, rng: &mut Rng) {
        let mut chance = || pick(rng, [0.0, 0.02, 0.1, 0.3]);
        let weather = Weather {
            loss: chance(),
            repeat: chance(),
            delay: chance(),
            reorder: chance(),
        };
        note(format!("{:?} {weather:?}", self.executor.now()));
        self.weather.set(weather);
    }

    /// Whether one message gets through on a connection, which needs both directions.
    pub fn connects(&self, a: NodeId, b: NodeId) -> bool {
        let broken = self.broken.borrow();
        let is_lost = self.rng.borrow_mut().f64() < self.weather.get().loss / 4.0;
        !(is_lost || broken.contains(&(a, b)) || broken.contains(&(b, a)))
    }

    fn carry(self: &Rc<Self>, link: (NodeId, NodeId), bytes: Bytes) {
        let (weather, mut rng) = (self.weather.get(), self.rng.borrow_mut());
        let mut delay = LATENCY.mul_f64(rng.f64());
        if rng.f64() < weather.delay {
            delay += LONG_DELAY.mul_f64(rng.f64().powi(3));
        } else if rng.f64() < weather.reorder {
            delay *= 20;
        } else {
            let mut arrivals = self.arrivals.borrow_mut();
            let (last, now) = (arrivals.entry(link).or_default(), self.executor.now());
            *last = (now + delay).max(*last);
            delay = *last - now;
        }
        let network = self.clone();
        self.executor.after(delay, move || {
            let listener = network.listeners.borrow().get(&link.1).cloned();
            if let Some(partitions) = listener.and_then(|listener| listener.upgrade()) {
                partitions.receive(link.0, Envelope::decode(bytes).expect("an envelope"));
            }
        });
    }
}

struct Port(Rc<Network>, NodeId);

impl Transport for Port {
    fn send(&self, to: NodeId, _slot: u64, envelope: Envelope) -> bool {
        let (network, link) = (&self.0, (self.1, to));
        let (weather, luck) = (network.weather.get(), network.rng.borrow_mut().f64());
        if !network.listeners.borrow().contains_key(&to) {
            return false;
        }
        if network.broken.borrow().contains(&link) || luck < weather.loss {
            return true;
        }
        let mut outbox = Outbox::default();
        outbox.push(&envelope);
        let after_length = Bytes::from(outbox.take().concat()).slice(4..);
        if luck > 1.0 - weather.repeat {
            network.carry(link, after_length.clone());
        }
        network.carry(link, after_length);
        true
    }
}
