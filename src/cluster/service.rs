//! The cluster as one shard sees it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Context;

use super::calls::Inbox;
use super::controller::Controller;
use super::roster::View;
use super::{Change, Identity, Layout, Member, Metadata, Planner, Topic, formation};
use crate::model::{ApiError, BrokerConfig, Offset, TopicConfig};
use crate::runtime::{Report, Shard, Signal, Turn};

const PRODUCER_ID_BLOCK: i64 = 1000;
/// The partitions of an internal topic, unless there are more shards to spread them over.
const INTERNAL_PARTITIONS: usize = 16;

/// A service of every shard.
pub struct Cluster {
    pub(super) shard: Rc<Shard>,
    pub(super) config: Arc<BrokerConfig>,
    /// `None` on a single node.
    pub(super) member: Option<Member>,
    id: RefCell<String>,
    metadata: RefCell<Arc<Metadata>>,
    changed: Signal,
    /// Updates from one shard would only make each other stale.
    pub(super) updating: Turn,
    /// The next id of this shard's block, and the block's end.
    producer_ids: Cell<(i64, i64)>,
    refilling: Turn,
}

impl Cluster {
    /// The shard must have its `Partitions`. No topic is known until [`load`](Self::load) has run.
    pub fn new(shard: Rc<Shard>, config: Arc<BrokerConfig>, member: Option<Member>) -> Rc<Self> {
        let cluster = Rc::new(Self {
            shard,
            config,
            member,
            id: RefCell::default(),
            metadata: RefCell::default(),
            changed: Signal::default(),
            updating: Turn::default(),
            producer_ids: Cell::default(),
            refilling: Turn::default(),
        });
        if let Some(Member { peers, .. }) = &cluster.member {
            peers.deliver_to(Rc::new(Inbox {
                cluster: cluster.clone(),
                partitions: cluster.shard.service(),
            }));
            let peers = peers.clone();
            cluster.shard.report_with(move || {
                let mut report = Report::default();
                peers.report(&mut report);
                std::future::ready(report)
            });
        }
        cluster
    }

    /// Reads the metadata log and opens every partition. Runs on shard 0, once each shard has its
    /// `Cluster`. Only a node that has yet to find its cluster has no identity.
    pub async fn load(self: Rc<Self>, identity: Option<Identity>) -> anyhow::Result<()> {
        let this = self.clone();
        self.shard
            .report_with(move || std::future::ready(this.report()));
        if let Some(member) = &self.member {
            return formation::join(&self, member, identity).await;
        }
        self.set_id(identity.context("no identity")?.cluster_id)
            .await;
        let controller = Controller::open(self, None).await?;
        Ok(controller.start_publishing(Offset(0)).await?)
    }

    pub fn id(&self) -> String {
        self.id.borrow().clone()
    }

    pub(super) async fn set_id(&self, id: String) {
        let set = async move |cluster: Rc<Self>| drop(cluster.id.replace(id));
        self.shard.call_all(set).await;
    }

    pub fn limits(&self) -> &crate::model::Limits {
        &self.config.limits
    }

    pub fn metadata(&self) -> Arc<Metadata> {
        self.metadata.borrow().clone()
    }

    /// Notified when this shard gets a new snapshot, whose partitions are open by then, and when
    /// nodes or leaders change.
    pub fn changed(&self) -> &Signal {
        &self.changed
    }

    pub(super) fn set_metadata(&self, metadata: Arc<Metadata>) {
        self.metadata.replace(metadata);
        self.changed.notify();
    }

    pub(super) fn set_view(&self, view: Arc<View>) {
        if let Some(member) = &self.member {
            let (old, now) = (member.view.replace(view), self.shard.scheduler().uptime());
            member
                .last_live
                .borrow_mut()
                .extend(old.live.iter().map(|node| (*node, now)));
            self.changed.notify();
        }
    }

    /// An [`update`](Self::update) of topics. With `validate_only` nothing is stored.
    pub async fn plan_topics<T>(
        self: &Rc<Self>,
        validate_only: bool,
        mut plan: impl FnMut(&Metadata, &mut Planner) -> T,
    ) -> Result<T, ApiError> {
        self.update(|metadata| {
            let nodes = self
                .nodes()
                .into_iter()
                .partition(|node| self.is_live(*node));
            let mut planner = Planner::new(metadata, &self.config, nodes, self.shard.count());
            let value = plan(metadata, &mut planner);
            let changes = (!validate_only).then(|| planner.into_changes());
            Ok((changes.unwrap_or_default(), value))
        })
        .await
    }

    /// One of the broker's own compacted topics, created on first use.
    pub async fn internal_topic(self: &Rc<Self>, name: &str) -> Result<Arc<Topic>, ApiError> {
        if let Ok(topic) = self.metadata().topic(name) {
            return Ok(topic.clone());
        }
        let mut config = TopicConfig::new();
        config.set("cleanup.policy", "compact")?;
        // Compaction leaves the open segment alone, and a start reads all of it.
        config.set("segment.bytes", "8388608")?;
        let layout = Layout::Spread {
            partitions: Some(INTERNAL_PARTITIONS.max(self.shard.count()) as i32),
            replicas: None,
        };
        let created = self.plan_topics(false, |metadata, planner| match metadata.topic(name) {
            Ok(_) => Ok(()),
            Err(_) => planner
                .create(name, layout.clone(), config.clone())
                .map(drop),
        });
        created.await??;
        self.metadata().topic(name).cloned()
    }

    /// An id that no producer has had, whatever has crashed since.
    pub async fn new_producer_id(self: &Rc<Self>) -> Result<i64, ApiError> {
        let _turn = self.refilling.take().await;
        let (mut next, mut end) = self.producer_ids.get();
        if next == end {
            let take_block = |metadata: &Metadata| {
                let start = metadata.next_producer_id;
                let end = start + PRODUCER_ID_BLOCK;
                Ok((vec![Change::NextProducerId(end)], (start, end)))
            };
            (next, end) = self.store(take_block).await?.1;
        }
        self.producer_ids.set((next + 1, end));
        Ok(next)
    }
}
