//! Which nodes are up, and what each leads.
//!
//! None of this is stored, so a failover writes no metadata. Each node keeps a question open at
//! every other, which is answered when that one's leaderships change.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Cluster;
use super::member::Member;
use super::wire::{Request, WireBulletin};
use crate::model::{NodeId, PartitionKey, ShardId};
use crate::replication::{Leadership, Replication};
use crate::runtime::{Shard, Signal, within};

/// A question is answered after this long, news or not.
const HOLD: Duration = Duration::from_millis(500);
/// A node that takes longer is down.
const TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(100);

type Leads = Vec<(PartitionKey, Arc<Leadership>)>;

/// What a node says of itself.
#[derive(Clone, Default)]
pub struct Bulletin {
    /// It starts at random, so that no two runs share one.
    version: u64,
    by_shard: Vec<Arc<Leads>>,
}

impl From<Bulletin> for WireBulletin {
    fn from(Bulletin { version, by_shard }: Bulletin) -> Self {
        let sent = |(key, lead): &(_, Arc<Leadership>)| (*key, Leadership::clone(lead).into());
        let by_shard = by_shard.iter().map(|it| it.iter().map(sent).collect());
        let by_shard = by_shard.collect();
        Self { version, by_shard }
    }
}

impl From<WireBulletin> for Bulletin {
    fn from(WireBulletin { version, by_shard }: WireBulletin) -> Self {
        let heard = |(key, lead)| (key, Arc::new(Leadership::from(lead)));
        let by_shard = by_shard.into_iter();
        let by_shard = by_shard.map(|it| Arc::new(it.into_iter().map(heard).collect()));
        let by_shard = by_shard.collect();
        Self { version, by_shard }
    }
}

/// The cluster as one node sees it. Shards share it, and nobody changes it.
#[derive(Default)]
pub struct View {
    /// This node included.
    pub live: BTreeSet<NodeId>,
    pub leads: FxHashMap<PartitionKey, (NodeId, Arc<Leadership>)>,
}

/// A service of shard 0.
pub(super) struct Liveness {
    cluster: Rc<Cluster>,
    own: RefCell<Bulletin>,
    /// `None` for a node that is down.
    others: RefCell<BTreeMap<NodeId, Option<Bulletin>>>,
    /// Those that the metadata lists, once it lists any.
    wanted: RefCell<Vec<NodeId>>,
    has_news: Cell<bool>,
    changed: Signal,
}

impl Liveness {
    pub async fn start(cluster: &Rc<Cluster>, member: &Member) -> Rc<Self> {
        let shard = &cluster.shard;
        let liveness = Rc::new(Self {
            cluster: cluster.clone(),
            own: RefCell::new(Bulletin {
                version: shard.scheduler().random(),
                by_shard: vec![Arc::default(); shard.count()],
            }),
            others: RefCell::default(),
            wanted: RefCell::default(),
            has_news: Cell::new(true),
            changed: Signal::default(),
        });
        shard.provide(liveness.clone());
        shard.spawn(liveness.clone().keep_showing());
        liveness.watch(member.config.peers.keys().copied().collect());
        let start = async |shard: Rc<Shard>| {
            let replication = shard.service::<Member>().replication.clone();
            shard.spawn(keep_telling(shard.clone(), replication));
        };
        shard.call_all(start).await;
        liveness
    }

    /// Watches these nodes from now on, and any others for as long as they are up.
    pub fn watch(self: &Rc<Self>, nodes: Vec<NodeId>) {
        let member = self.cluster.shard.service::<Member>();
        let listed = member.config.peers.keys();
        let mut others = self.others.borrow_mut();
        let nodes: Vec<_> = nodes.iter().chain(listed).copied().collect();
        for &node in nodes
            .iter()
            .filter(|it| **it != self.cluster.config.node_id)
        {
            others.entry(node).or_insert_with(|| {
                self.cluster.shard.spawn(self.clone().keep_watching(node));
                None
            });
        }
        self.wanted.replace(nodes);
    }

    /// This node comes first.
    pub fn live(&self) -> Vec<NodeId> {
        let others = self.others.borrow();
        let up = others.iter().filter(|(_, bulletin)| bulletin.is_some());
        let me = self.cluster.config.node_id;
        [me].into_iter().chain(up.map(|(id, _)| *id)).collect()
    }

    /// This node's bulletin, or `None` if it stays at the version `seen`.
    pub async fn news(&self, seen: Option<u64>) -> Option<Bulletin> {
        let newer = || {
            let own = self.own.borrow();
            (Some(own.version) != seen).then(|| own.clone())
        };
        within(
            self.cluster.shard.scheduler(),
            HOLD,
            self.changed.until(newer),
        )
        .await
    }

    async fn keep_watching(self: Rc<Self>, node: NodeId) {
        let (scheduler, mut seen) = (self.cluster.shard.scheduler(), None);
        while seen.is_some() || self.wanted.borrow().contains(&node) {
            let asked = self.cluster.ask(node, 0, Request::Watch { seen });
            match within(scheduler, TIMEOUT, asked).await {
                Some(Ok(None)) => {}
                Some(Ok(Some(bulletin @ WireBulletin { version, .. }))) => {
                    if seen.replace(version).is_none() {
                        tracing::info!(%node, "a node is up");
                    }
                    self.note(node, Some(bulletin.into()));
                }
                Some(Err(_)) | None => {
                    if seen.take().is_some() {
                        tracing::warn!(%node, "a node is down, or cannot be reached");
                        self.note(node, None);
                    }
                    scheduler.sleep(RETRY).await;
                }
            }
        }
        self.others.borrow_mut().remove(&node);
    }

    fn note(&self, node: NodeId, bulletin: Option<Bulletin>) {
        self.others.borrow_mut().insert(node, bulletin);
        self.has_news.set(true);
        self.changed.notify();
    }

    fn note_own(&self, shard: ShardId, leads: Leads) {
        let mut own = self.own.borrow_mut();
        own.by_shard[shard.0] = Arc::new(leads);
        own.version = own.version.wrapping_add(1);
        self.has_news.set(true);
        self.changed.notify();
    }

    async fn keep_showing(self: Rc<Self>) {
        let shard = &self.cluster.shard;
        loop {
            let news = || self.has_news.take().then_some(());
            self.changed.until(news).await;
            let view = Arc::new(self.view());
            let rest = rest_after(view.leads.len());
            let show = async move |cluster: Rc<Cluster>| {
                let now = cluster.shard.scheduler().uptime();
                cluster.shard.service::<Member>().set_view(view, now);
                cluster.changed().notify();
            };
            shard.call_all(show).await;
            shard.scheduler().sleep(rest).await;
        }
    }

    fn view(&self) -> View {
        let (own, others) = (self.own.borrow(), self.others.borrow());
        let up = others
            .iter()
            .filter_map(|(id, it)| Some((*id, it.as_ref()?)));
        let mut view = View::default();
        for (node, bulletin) in up.chain([(self.cluster.config.node_id, &*own)]) {
            view.live.insert(node);
            for (key, lead) in bulletin.by_shard.iter().flat_map(|leads| leads.iter()) {
                // A leader that was deposed may not know it yet.
                if view
                    .leads
                    .get(key)
                    .is_none_or(|(_, it)| it.epoch < lead.epoch)
                {
                    view.leads.insert(*key, (node, lead.clone()));
                }
            }
        }
        view
    }
}

/// Tells shard 0 what this shard leads.
async fn keep_telling(shard: Rc<Shard>, replication: Rc<Replication>) {
    let (id, mut told) = (shard.id(), None);
    loop {
        let newer = || Some(replication.version()).filter(|version| Some(*version) != told);
        told = Some(replication.changed().until(newer).await);
        let leads = replication.leaderships().into_iter();
        let leads: Leads = leads.map(|(key, lead)| (key, Arc::new(lead))).collect();
        let rest = rest_after(leads.len());
        shard.post(ShardId(0), move |liveness: Rc<Liveness>| {
            liveness.note_own(id, leads)
        });
        shard.scheduler().sleep(rest).await;
    }
}

/// Each change costs time for every partition, so in a storm of them this keeps to a small share of the core.
fn rest_after(partitions: usize) -> Duration {
    Duration::from_micros(2_000 + 10 * partitions as u64)
}
