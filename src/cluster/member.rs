//! What a node of a cluster has that a single node lacks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::format::Survey;
use super::liveness::{Liveness, View};
use super::replicas::log_spec;
use super::saved_identity::SavedIdentity;
use super::{Cluster, Membership, Metadata};
use crate::model::{ClusterConfig, NodeId, Offset};
use crate::partition::Partitions;
use crate::peer::{PeerTls, Peers, Reach};
use crate::replication::{Assignment, Replication};
use crate::runtime::{Report, Shard};

/// Lets clients hear of the new leaders from this node, before their connections to it close.
const LINGER: Duration = Duration::from_millis(400);

/// On every shard.
pub struct Member {
    pub(super) config: ClusterConfig,
    pub(super) peers: Rc<dyn Reach>,
    pub(super) replication: Rc<Replication>,
    pub(super) view: RefCell<Arc<View>>,
    /// The uptime at which each node was last known to be up.
    pub(super) last_live: RefCell<BTreeMap<NodeId, Duration>>,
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
}

impl Cluster {
    /// Runs `tell` with the `Member` of every shard. On a single node there is none.
    pub(super) async fn tell_members(&self, tell: impl FnOnce(&Member) + Clone + Send + 'static) {
        let tell = async move |cluster: Rc<Cluster>| cluster.member.as_ref().map(tell);
        self.shard.call_all(tell).await;
    }

    /// Hands what this node leads to the others.
    pub async fn leave(&self) {
        let Some(member) = &self.member else { return };
        let leave = async |cluster: Rc<Cluster>| {
            if let Some(member) = &cluster.member {
                member.replication.leave().await;
            }
        };
        self.shard.call_all(leave).await;
        if member.view().live.len() > 1 {
            self.shard.scheduler().sleep(LINGER).await;
        }
    }
}

/// A node's place in its cluster. On shard 0.
pub(super) struct Seat {
    pub cluster: Rc<Cluster>,
    pub replication: Rc<Replication>,
    pub liveness: Rc<Liveness>,
    pub membership: RefCell<Membership>,
}

impl Seat {
    /// Opens the metadata log, or tells it of its voters, which are all the nodes.
    pub async fn open_log(&self, metadata: &Metadata) {
        let me = self.cluster.config.node_id;
        let membership = self.membership.borrow().clone();
        let (founders, is_first) = (
            vec![membership.founder],
            membership.opened_through.is_none(),
        );
        let (replicas, version) = match metadata.nodes.is_empty() {
            true => (founders.clone(), 0),
            false => (metadata.nodes.keys().copied().collect(), metadata.version.0),
        };
        let assignment = Assignment {
            slot: 0,
            replicas,
            founders,
            version: version as u64,
            may_found: is_first
                && (me, membership.disk) == (membership.founder, membership.founder_disk),
        };
        let partitions = self.cluster.shard.service::<Partitions>();
        let opened = partitions.open_replica(log_spec(), &self.replication, assignment);
        opened.await;
        if is_first && partitions.get(log_spec().key).is_ok() {
            self.note_opened(Offset(0)).await;
        }
    }

    /// It cannot wait for a snapshot to be published, since a node starts only once it has a majority.
    pub async fn follow_nodes(&self, metadata: Arc<Metadata>) {
        let addresses = metadata.nodes.iter();
        let addresses: BTreeMap<_, _> = addresses
            .map(|(id, it)| (*id, it.address.clone()))
            .collect();
        let nodes: Vec<_> = addresses.keys().copied().collect();
        let learn = move |member: &Member| {
            addresses
                .iter()
                .for_each(|(id, at)| member.peers.learn(*id, at));
        };
        self.cluster.tell_members(learn).await;
        self.liveness.watch(nodes);
        self.open_log(&metadata).await;
    }

    pub fn opened_through(&self) -> Offset {
        self.membership.borrow().opened_through.unwrap_or_default()
    }

    pub async fn note_opened(&self, version: Offset) {
        self.membership.borrow_mut().opened_through = Some(version);
        let membership = Some(self.membership.borrow().clone());
        let saved_identity = self.cluster.shard.service::<SavedIdentity>();
        if let Err(error) = saved_identity
            .amend(|identity| identity.member = membership)
            .await
        {
            tracing::error!("{error}");
        }
    }
}
