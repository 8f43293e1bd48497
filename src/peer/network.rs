//! One shard's connections to the other nodes.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::future::LocalBoxFuture;
use rustc_hash::FxHashMap;

use super::frames::Queue;
use super::hello::Purpose;
use super::{Formats, PeerTls, Reach, Receiver, Standing};
use crate::model::{ClusterConfig, Endpoint, FormatLevel, NodeId};
use crate::replication::{Envelope, Transport};
use crate::runtime::{Counter, LogLimiter, Report, Shard};

pub const MAX_CALL_BYTES: usize = 16 << 20;
/// What may wait on one connection that carries no entries.
pub(super) const SMALL_QUEUE_BYTES: usize = 2 << 20;

/// A service of every shard of a node that is in a cluster.
pub struct Peers {
    pub(super) shard: Rc<Shard>,
    pub(super) me: NodeId,
    pub(super) config: ClusterConfig,
    tls: RefCell<Option<PeerTls>>,
    pub(super) standing: RefCell<Option<Standing>>,
    formats: Cell<Formats>,
    pub(super) receiver: OnceCell<Rc<dyn Receiver>>,
    nodes: RefCell<FxHashMap<NodeId, Rc<Node>>>,
    /// For entries on their way to all peers together.
    bulk_bytes: usize,
    last_call: Cell<u64>,
    /// How many connections for calls each shard of each node has made to this one.
    pub(super) callers: RefCell<FxHashMap<(NodeId, u16), u64>>,
    /// Connections that have yet to say who they are.
    pub(super) greetings: Cell<usize>,
    pub(super) complaints: LogLimiter,
    pub(super) sent_bytes: Counter,
    pub(super) received_bytes: Counter,
    pub(super) refusals: Counter,
    dropped: Counter,
    this: Weak<Self>,
}

pub(super) struct Node {
    pub id: NodeId,
    pub address: RefCell<Endpoint>,
    /// A guess until the first handshake.
    pub shards: Cell<usize>,
    /// By lane and by the peer's shard.
    pub links: RefCell<FxHashMap<(Purpose, usize), Rc<Link>>>,
    /// The uptime before which no new connection is tried.
    pub rest_until: Cell<Duration>,
}

/// A connection that is open or being opened. It is forgotten when it fails.
#[derive(Default)]
pub(super) struct Link {
    pub queue: Queue,
    pub calls: RefCell<FxHashMap<u64, oneshot::Sender<Bytes>>>,
}

impl Peers {
    pub fn new(
        shard: Rc<Shard>,
        me: NodeId,
        config: ClusterConfig,
        tls: Option<PeerTls>,
        bulk_bytes: usize,
    ) -> Rc<Self> {
        let peers = Rc::new_cyclic(|this| Self {
            shard,
            me,
            config,
            tls: RefCell::new(tls),
            standing: RefCell::default(),
            formats: Cell::default(),
            receiver: OnceCell::new(),
            nodes: RefCell::default(),
            bulk_bytes,
            last_call: Cell::new(0),
            callers: RefCell::default(),
            greetings: Cell::new(0),
            complaints: LogLimiter::default(),
            sent_bytes: Counter::default(),
            received_bytes: Counter::default(),
            refusals: Counter::default(),
            dropped: Counter::default(),
            this: this.clone(),
        });
        for (id, address) in &peers.config.peers {
            peers.learn(*id, address);
        }
        peers
    }

    pub(super) fn tls(&self) -> Option<PeerTls> {
        self.tls.borrow().clone()
    }

    /// For the connections that are made from now on.
    pub fn set_tls(&self, tls: PeerTls) {
        self.tls.replace(Some(tls));
    }

    pub(super) fn node(&self, id: NodeId) -> Option<Rc<Node>> {
        self.nodes.borrow().get(&id).cloned()
    }

    async fn ask(&self, to: NodeId, slot: u64, request: &[u8]) -> Option<Bytes> {
        let link = self.link(&self.node(to)?, Purpose::Calls, slot)?;
        if link.queue.size_bytes() > SMALL_QUEUE_BYTES {
            return None;
        }
        let (id, (sender, reply)) = (self.last_call.get() + 1, oneshot::channel());
        self.last_call.set(id);
        link.calls.borrow_mut().insert(id, sender);
        link.queue.push_call(id, request);
        // The reply fails when the link is dropped, so this must not keep it.
        drop(link);
        reply.await.ok()
    }

    fn link(&self, node: &Rc<Node>, lane: Purpose, slot: u64) -> Option<Rc<Link>> {
        let shard = (slot % node.shards.get() as u64) as usize;
        let mut links = node.links.borrow_mut();
        if let Some(link) = links.get(&(lane, shard)) {
            return Some(link.clone());
        }
        if self.shard.scheduler().uptime() < node.rest_until.get() {
            return None;
        }
        let (link, this) = (Rc::new(Link::default()), self.this.upgrade()?);
        links.insert((lane, shard), link.clone());
        let carrying = this.carry(node.clone(), lane, shard, link.clone());
        self.shard.spawn(carrying);
        Some(link)
    }

    /// Each peer has its own part of the budget, so that a stalled one takes nothing from the rest.
    fn has_room_for_bulk(&self, node: &Node) -> bool {
        let links = node.links.borrow();
        let bulk = links.iter().filter(|((lane, _), _)| *lane == Purpose::Bulk);
        let queued: usize = bulk.map(|(_, link)| link.queue.size_bytes()).sum();
        queued <= self.bulk_bytes / self.nodes.borrow().len().max(1)
    }

    fn enqueue(&self, to: NodeId, slot: u64, envelope: &Envelope) -> Option<()> {
        let node = self.node(to)?;
        let link = match envelope.is_bulk() {
            true if self.has_room_for_bulk(&node) => self.link(&node, Purpose::Bulk, slot),
            true => None,
            false => (self.link(&node, Purpose::Control, slot))
                .filter(|link| link.queue.size_bytes() <= SMALL_QUEUE_BYTES),
        };
        link.map(|link| link.queue.push_envelope(envelope))
    }

    pub fn report(&self, report: &mut Report) {
        for (name, help, counter) in [
            (
                "whittle_peer_sent_bytes_total",
                "Bytes sent to other nodes.",
                &self.sent_bytes,
            ),
            (
                "whittle_peer_received_bytes_total",
                "Bytes received from other nodes.",
                &self.received_bytes,
            ),
            (
                "whittle_peer_dropped_messages_total",
                "Raft messages not sent, because the node was unreachable or its queue was full.",
                &self.dropped,
            ),
            (
                "whittle_peer_refusals_total",
                "Connections to the peer listener that were refused.",
                &self.refusals,
            ),
        ] {
            report.counter(name, help, &[], counter.get() as f64);
        }
    }
}

impl Reach for Peers {
    fn deliver_to(&self, receiver: Rc<dyn Receiver>) {
        self.receiver.get_or_init(|| receiver);
    }

    fn set_standing(&self, standing: Standing) {
        self.standing.replace(Some(standing));
    }

    fn formats(&self) -> Formats {
        self.formats.get()
    }

    fn raise_format(&self, format: FormatLevel) {
        self.formats.update(|formats| formats.at_least(format));
    }

    fn learn(&self, id: NodeId, address: &Endpoint) {
        if id == self.me {
            return;
        }
        let address = self.config.peers.get(&id).unwrap_or(address);
        let mut nodes = self.nodes.borrow_mut();
        let node = nodes.entry(id).or_insert_with(|| {
            Rc::new(Node {
                id,
                address: RefCell::new(address.clone()),
                shards: Cell::new(self.shard.count()),
                links: RefCell::default(),
                rest_until: Cell::default(),
            })
        });
        node.address.replace(address.clone());
    }

    fn probe(&self, id: NodeId) -> LocalBoxFuture<'_, io::Result<(Standing, Formats)>> {
        Box::pin(async move {
            let node = self.node(id).ok_or(io::ErrorKind::NotFound)?;
            let (_, standing, formats) = self.dial(&node, Purpose::Probe, 0).await?;
            Ok((standing, formats))
        })
    }

    fn call<'a>(
        &'a self,
        to: NodeId,
        slot: u64,
        request: &'a [u8],
    ) -> LocalBoxFuture<'a, Option<Bytes>> {
        Box::pin(self.ask(to, slot, request))
    }
}

impl Transport for Peers {
    fn send(&self, to: NodeId, slot: u64, envelope: Envelope) -> bool {
        let is_queued = self.enqueue(to, slot, &envelope).is_some();
        self.dropped.add(u64::from(!is_queued));
        is_queued
    }
}
