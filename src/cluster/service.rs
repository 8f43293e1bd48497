//! The cluster as one shard sees it.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use super::controller::Controller;
use super::{Change, Layout, Metadata, Planner, Topic};
use crate::model::{
    ApiError, BrokerConfig, Endpoint, LeaderEpoch, Listener, NodeId, ShardId, TopicConfig,
};
use crate::runtime::{Shard, Signal, Turn};

const PRODUCER_ID_BLOCK: i64 = 1000;
/// The partitions of an internal topic, unless there are more shards to spread them over.
const INTERNAL_PARTITIONS: usize = 16;

/// A service of every shard.
pub struct Cluster {
    pub(super) shard: Rc<Shard>,
    pub(super) config: Arc<BrokerConfig>,
    id: String,
    metadata: RefCell<Arc<Metadata>>,
    changed: Signal,
    /// Updates from one shard would only make each other stale.
    updating: Turn,
    /// The next id of this shard's block, and the block's end.
    producer_ids: Cell<(i64, i64)>,
    refilling: Turn,
}

impl Cluster {
    /// It knows no topic until [`load`](Self::load) has run.
    pub fn new(shard: Rc<Shard>, config: Arc<BrokerConfig>, id: String) -> Rc<Self> {
        Rc::new(Self {
            shard,
            config,
            id,
            metadata: RefCell::default(),
            changed: Signal::default(),
            updating: Turn::default(),
            producer_ids: Cell::default(),
            refilling: Turn::default(),
        })
    }

    /// Reads the metadata log and opens every partition. Runs on shard 0, once each shard has its
    /// `Cluster` and its `Partitions`.
    pub async fn load(self: Rc<Self>) -> anyhow::Result<()> {
        Controller::start(self).await
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn limits(&self) -> &crate::model::Limits {
        &self.config.limits
    }

    pub fn metadata(&self) -> Arc<Metadata> {
        self.metadata.borrow().clone()
    }

    /// Notified when this shard gets a new snapshot, whose partitions are open by then.
    pub fn changed(&self) -> &Signal {
        &self.changed
    }

    pub(super) fn set_metadata(&self, metadata: Arc<Metadata>) -> Arc<Metadata> {
        self.changed.notify();
        self.metadata.replace(metadata)
    }

    /// Stores the changes that `plan` makes of the newest snapshot, all or none. `plan` runs again
    /// if another change comes first. Returns once they are durable and every shard has acted on them.
    pub async fn update<T>(
        &self,
        mut plan: impl FnMut(&Metadata) -> Result<(Vec<Change>, T), ApiError>,
    ) -> Result<T, ApiError> {
        let _turn = self.updating.take().await;
        loop {
            let metadata = self.metadata();
            let (version, (changes, value)) = (metadata.version, plan(&metadata)?);
            if changes.is_empty() {
                return Ok(value);
            }
            let submit = async move |writer: Rc<Controller>| writer.submit(version, &changes).await;
            if self.shard.call(ShardId(0), submit).await? {
                return Ok(value);
            }
        }
    }

    /// An [`update`](Self::update) of topics. With `validate_only` nothing is stored.
    pub async fn plan_topics<T>(
        &self,
        validate_only: bool,
        mut plan: impl FnMut(&Metadata, &mut Planner) -> T,
    ) -> Result<T, ApiError> {
        self.update(|metadata| {
            let nodes = vec![self.config.node_id];
            let mut planner = Planner::new(metadata, &self.config, nodes, self.shard.count());
            let value = plan(metadata, &mut planner);
            let changes = (!validate_only).then(|| planner.into_changes());
            Ok((changes.unwrap_or_default(), value))
        })
        .await
    }

    /// One of the broker's own compacted topics, created on first use.
    pub async fn internal_topic(&self, name: &str) -> Result<Arc<Topic>, ApiError> {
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
    pub async fn new_producer_id(&self) -> Result<i64, ApiError> {
        let _turn = self.refilling.take().await;
        let (mut next, mut end) = self.producer_ids.get();
        if next == end {
            let take_block = |metadata: &Metadata| {
                let start = metadata.next_producer_id;
                let end = start + PRODUCER_ID_BLOCK;
                Ok((vec![Change::NextProducerId(end)], (start, end)))
            };
            (next, end) = self.update(take_block).await?;
        }
        self.producer_ids.set((next + 1, end));
        Ok(next)
    }

    /// A partition's leader, that leader's epoch, and the replicas that are in sync.
    pub fn leader(
        &self,
        topic: &Topic,
        index: i32,
    ) -> Result<(NodeId, LeaderEpoch, Vec<NodeId>), ApiError> {
        topic.placement(index)?;
        let node = self.config.node_id;
        Ok((node, LeaderEpoch(0), vec![node]))
    }

    /// The broker that clients should send changes of metadata to.
    pub fn controller(&self) -> NodeId {
        self.config.node_id
    }

    /// The brokers, for a client that came in by `listener` at the address `reached`.
    pub fn brokers(&self, listener: &Listener, reached: SocketAddr) -> Vec<(NodeId, Endpoint)> {
        let advertised = listener.advertised.clone();
        vec![(self.config.node_id, advertised.unwrap_or(reached.into()))]
    }
}
