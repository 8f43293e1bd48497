//! A node of a cluster. Its logs are replicated, and a write is committed once a majority has it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture as Boxed;

use super::format::Survey;
use super::liveness::View;
use super::mode::Mode;
use super::saved_identity::IdentityFile;
use super::seat::Seat;
use super::wire::{Request, Submitted};
use super::{Change, Cluster, Identity, Metadata, UpdateError, format, formation, replicas};
use crate::model::{ClusterConfig, Endpoint, FormatLevel, Listener, NodeId, Offset, PartitionKey};
use crate::peer::{PeerTls, Peers, Reach};
use crate::replication::{Leadership, Replication};
use crate::runtime::{Report, Shard};

/// A node that is down stays in Metadata for this long, as one does in Kafka until its session
/// ends. librdkafka 2.16 hangs if a group's coordinator leaves the list within 15 s of its last use.
const STILL_LISTED: Duration = Duration::from_secs(20);
/// Lets clients hear of the new leaders from this node, before their connections to it close.
const LINGER: Duration = Duration::from_millis(400);

/// A service of every shard.
pub struct Member {
    pub(super) config: ClusterConfig,
    pub(super) peers: Rc<dyn Reach>,
    pub(super) replication: Rc<Replication>,
    view: RefCell<Arc<View>>,
    /// The uptime at which each node was last known to be up.
    last_live: RefCell<BTreeMap<NodeId, Duration>>,
    pub(super) survey: RefCell<Survey>,
}

impl Member {
    /// `queue_bytes` is for entries on their way to other nodes, and `backlog_bytes` for catching up.
    pub fn new(
        shard: &Rc<Shard>,
        (me, config): (NodeId, ClusterConfig),
        tls: Option<PeerTls>,
        (queue_bytes, backlog_bytes): (usize, usize),
    ) -> Self {
        let peers = Peers::new(shard.clone(), me, config.clone(), tls, queue_bytes);
        shard.provide(peers.clone());
        let reported = peers.clone();
        shard.report_with(move || {
            let mut report = Report::default();
            reported.report(&mut report);
            std::future::ready(report)
        });
        let member = Self::over(peers, shard, (me, config));
        member.replication.backlogs.limit_memory(backlog_bytes);
        member
    }

    pub fn over(
        peers: Rc<dyn Reach>,
        shard: &Shard,
        (me, config): (NodeId, ClusterConfig),
    ) -> Self {
        let rate = config.catch_up_bytes_per_second / shard.count() as u64;
        let now = shard.scheduler().uptime();
        Self {
            last_live: RefCell::new(config.peers.keys().map(|node| (*node, now)).collect()),
            replication: Replication::start(me, shard.scheduler().clone(), peers.clone(), rate),
            config,
            peers,
            view: RefCell::default(),
            survey: RefCell::default(),
        }
    }

    pub(super) fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub(super) fn set_view(&self, view: Arc<View>, now: Duration) {
        let old = self.view.replace(view);
        let were_live = old.live.iter().map(|node| (*node, now));
        self.last_live.borrow_mut().extend(were_live);
    }
}

impl Mode for Member {
    fn start<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        file: Rc<dyn IdentityFile>,
        identity: Option<Identity>,
    ) -> Boxed<'a, anyhow::Result<()>> {
        Box::pin(formation::join(cluster, self, file, identity))
    }

    fn leave<'a>(&'a self, cluster: &'a Cluster) -> Boxed<'a, ()> {
        Box::pin(async move {
            let leave = async |member: Rc<Self>| member.replication.leave().await;
            cluster.shard.call_all(leave).await;
            if self.view().live.len() > 1 {
                cluster.shard.scheduler().sleep(LINGER).await;
            }
        })
    }

    fn commit<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        submit: Request,
        deadline: Duration,
    ) -> Boxed<'a, Result<(Submitted, bool), UpdateError>> {
        Box::pin(cluster.submit_to_leader(submit, deadline))
    }

    fn catch_up<'a>(
        &'a self,
        cluster: &'a Rc<Cluster>,
        version: Offset,
    ) -> Boxed<'a, Result<(), UpdateError>> {
        Box::pin(cluster.catch_up_with_leader(version))
    }

    fn spread<'a>(&'a self, cluster: &'a Rc<Cluster>, changes: &'a [Change]) -> Boxed<'a, ()> {
        Box::pin(cluster.await_nodes(self.view(), changes))
    }

    fn follow_nodes<'a>(&'a self, cluster: &'a Cluster, metadata: Arc<Metadata>) -> Boxed<'a, ()> {
        let seat = cluster.shard.service::<Seat>();
        Box::pin(async move { seat.follow_nodes(metadata).await })
    }

    fn open_partitions<'a>(&'a self, cluster: &'a Cluster, next: Arc<Metadata>) -> Boxed<'a, ()> {
        Box::pin(async move {
            let seat = cluster.shard.service::<Seat>();
            let (version, seen) = (next.version, seat.opened_through());
            let open = move |cluster| replicas::open_replicas(cluster, next, seen);
            if cluster.shard.call_all(open).await.contains(&true) {
                seat.note_opened(version).await;
            }
        })
    }

    fn call<'a>(&'a self, to: NodeId, slot: u64, request: &'a [u8]) -> Boxed<'a, Option<Bytes>> {
        self.peers.call(to, slot, request)
    }

    fn hand_over(&self, key: PartitionKey, to: NodeId) -> bool {
        self.replication.elect(key, to)
    }

    fn set_catch_up_rate(&self, rate: Option<u64>, shards: usize) {
        let rate = rate.unwrap_or(self.config.catch_up_bytes_per_second);
        self.replication.backlogs.set_rate(rate / shards as u64);
    }

    fn nodes(&self, metadata: &Metadata) -> Vec<NodeId> {
        metadata.nodes.keys().copied().collect()
    }

    fn is_in_touch(&self, node: NodeId) -> bool {
        self.view.borrow().live.contains(&node)
    }

    fn leader_of(&self, key: PartitionKey) -> Option<(NodeId, Arc<Leadership>)> {
        self.view.borrow().leads.get(&key).cloned()
    }

    fn brokers(
        &self,
        cluster: &Cluster,
        listener: &Listener,
        _: SocketAddr,
    ) -> Vec<(NodeId, Endpoint)> {
        // A node that is cut off must not make its clients forget the others.
        let (metadata, lists_all) = (cluster.metadata(), !cluster.has_majority());
        let (last_live, now) = (self.last_live.borrow(), cluster.shard.scheduler().uptime());
        let is_recent = |id| last_live.get(id).is_some_and(|&at| now < at + STILL_LISTED);
        let listed = metadata.nodes.iter();
        let listed = listed.filter(|(id, _)| lists_all || cluster.is_live(**id) || is_recent(*id));
        let endpoints =
            listed.map(|(id, node)| Some((*id, node.listeners.get(&listener.name)?.clone())));
        endpoints.flatten().collect()
    }

    fn ailment(&self, cluster: &Cluster) -> Option<String> {
        cluster.replication_ailment()
    }

    fn announce_format<'a>(&'a self, cluster: &'a Cluster, format: FormatLevel) -> Boxed<'a, ()> {
        Box::pin(cluster.tell_members(move |member| member.peers.raise_format(format)))
    }

    fn format_obstacle(&self, level: FormatLevel) -> Option<String> {
        format::obstacle(&self.survey.borrow(), level)
    }
}

impl Cluster {
    /// Runs `tell` with the `Member` of every shard. Only a node of a cluster has them.
    pub(super) async fn tell_members(&self, tell: impl FnOnce(&Member) + Clone + Send + 'static) {
        let tell = async move |member: Rc<Member>| tell(&member);
        self.shard.call_all(tell).await;
    }
}
