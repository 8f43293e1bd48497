//! The cluster as one shard sees it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use uuid::Uuid;

use super::calls::Inbox;
use super::mode::Mode;
use super::saved_identity::IdentityFile;
use super::single::SingleNode;
use super::{Change, Identity, Layout, Member, Metadata, Planner, Topic, UpdateError};
use crate::model::{BrokerConfig, FormatLevel, TopicConfig};
use crate::runtime::{AsyncMutex, Shard, Signal};

const PRODUCER_ID_BLOCK: i64 = 1000;
/// The partitions of an internal topic, unless there are more shards to spread them over.
const INTERNAL_PARTITIONS: usize = 16;

/// A service of every shard.
pub struct Cluster {
    pub(super) shard: Rc<Shard>,
    pub(super) config: Arc<BrokerConfig>,
    pub(super) mode: Rc<dyn Mode>,
    id: RefCell<String>,
    metadata: RefCell<Arc<Metadata>>,
    changed: Signal,
    /// Updates from one shard would only make each other stale.
    pub(super) updating: AsyncMutex,
    /// The next id of this shard's block, and the block's end.
    producer_ids: Cell<(i64, i64)>,
    refilling: AsyncMutex,
}

impl Cluster {
    /// The shard must have its `Partitions`. No topic is known until [`load`](Self::load) has run.
    pub fn single(shard: Rc<Shard>, config: Arc<BrokerConfig>) -> Rc<Self> {
        let mode = Rc::new(SingleNode::new(config.node_id));
        Self::new(shard, config, mode)
    }

    /// As [`Self::single`], for a node of a cluster.
    pub fn of_member(shard: Rc<Shard>, config: Arc<BrokerConfig>, member: Member) -> Rc<Self> {
        let member = Rc::new(member);
        shard.provide(member.clone());
        let cluster = Self::new(shard, config, member.clone());
        member.peers.deliver_to(Rc::new(Inbox {
            cluster: cluster.clone(),
            partitions: cluster.shard.service(),
        }));
        cluster
    }

    fn new(shard: Rc<Shard>, config: Arc<BrokerConfig>, mode: Rc<dyn Mode>) -> Rc<Self> {
        Rc::new(Self {
            shard,
            config,
            mode,
            id: RefCell::default(),
            metadata: RefCell::default(),
            changed: Signal::default(),
            updating: AsyncMutex::default(),
            producer_ids: Cell::default(),
            refilling: AsyncMutex::default(),
        })
    }

    /// Reads the metadata log and opens every partition. Runs on shard 0, once each shard has its
    /// `Cluster`. Only a node that has yet to find its cluster has no identity.
    pub async fn load(self: Rc<Self>, identity: Option<Identity>) -> anyhow::Result<()> {
        let file = Rc::new(self.config.data_dir.clone());
        self.load_from(file, identity).await
    }

    /// As [`Self::load`], for an identity that was read from `file`.
    pub async fn load_from(
        self: Rc<Self>,
        file: Rc<dyn IdentityFile>,
        identity: Option<Identity>,
    ) -> anyhow::Result<()> {
        let this = self.clone();
        self.shard.report_with(move || {
            let (mut report, level) = (this.report(), this.metadata().format_level);
            let help = "What every node of the cluster can read, and so what is in use.";
            report.gauge("whittle_format_level", help, &[], level.0.into());
            std::future::ready(report)
        });
        self.mode.start(&self, file, identity).await?;
        self.announce_rack().await;
        Ok(())
    }

    /// Hands what this node leads to the others.
    pub async fn leave(&self) {
        self.mode.leave(self).await;
    }

    /// From the scheduler, so that a simulation replays.
    pub(super) fn new_uuid(&self) -> Uuid {
        let half = || u128::from(self.shard.scheduler().random());
        uuid::Builder::from_random_bytes((half() << 64 | half()).to_le_bytes()).into_uuid()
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
        let (version, old) = (metadata.version, self.metadata.replace(metadata));
        assert!(version >= old.version, "a shard is shown older metadata");
        self.changed.notify();
    }

    /// An [`update`](Self::update) of topics. With `validate_only` nothing is stored.
    pub async fn plan_topics<T>(
        self: &Rc<Self>,
        validate_only: bool,
        mut plan: impl FnMut(&Metadata, &mut Planner) -> T,
    ) -> Result<T, UpdateError> {
        self.update(|metadata| {
            let nodes = self
                .nodes()
                .into_iter()
                .partition(|node| self.is_live(*node));
            let new_id = || self.new_uuid();
            let feature = "whittle.ttl, first/DURATION or whittle.markers.enable=key";
            let format = self.require_format_level(FormatLevel::SECOND, feature);
            let shards = self.shard.count();
            let mut planner = Planner::new(metadata, &self.config, nodes, shards, format, &new_id);
            let value = plan(metadata, &mut planner);
            let changes = (!validate_only).then(|| planner.into_changes());
            Ok((changes.unwrap_or_default(), value))
        })
        .await
    }

    /// How many partitions and replicas an internal topic has, or would be given now.
    pub fn internal_topic_shape(&self, name: &str) -> [usize; 2] {
        match self.metadata().topic(name) {
            Ok(topic) => [topic.partitions.len(), topic.partitions[0].replicas.len()],
            Err(_) => [
                INTERNAL_PARTITIONS.max(self.shard.count()),
                self.nodes().len().min(3),
            ],
        }
    }

    /// One of the broker's own compacted topics, created on first use.
    pub async fn internal_topic(self: &Rc<Self>, name: &str) -> Result<Arc<Topic>, UpdateError> {
        if let Ok(topic) = self.metadata().topic(name) {
            return Ok(topic.clone());
        }
        let mut config = TopicConfig::new();
        let mut set = |name, value| config.set(name, value).map_err(UpdateError::Refused);
        set("cleanup.policy", "compact")?;
        // Compaction leaves the open segment alone, and a start reads all of it.
        set("segment.bytes", "8388608")?;
        let layout = Layout::Spread {
            partitions: Some(self.internal_topic_shape(name)[0] as i32),
            replicas: None,
        };
        let created = self.plan_topics(false, |metadata, planner| match metadata.topic(name) {
            Ok(_) => Ok(()),
            Err(_) => planner
                .create(name, layout.clone(), config.clone())
                .map(drop),
        });
        let topic = created
            .await?
            .and_then(|()| self.metadata().topic(name).cloned());
        topic.map_err(UpdateError::Refused)
    }

    /// An id that no producer has had, whatever has crashed since.
    pub async fn new_producer_id(self: &Rc<Self>) -> Result<i64, UpdateError> {
        let _turn = self.refilling.lock().await;
        let (mut next, mut end) = self.producer_ids.get();
        if next == end {
            let take_block = |metadata: &Metadata| {
                let start = metadata.next_producer_id;
                let end = start + PRODUCER_ID_BLOCK;
                Ok((vec![Change::NextProducerId(end)], (start, end)))
            };
            (next, end) = self.store(take_block).await?.1;
        }
        assert!(next < end, "a producer id lies outside its block");
        self.producer_ids.set((next + 1, end));
        Ok(next)
    }
}
