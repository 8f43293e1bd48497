//! The one writer of the metadata log, and the task that turns the log into snapshots.
//!
//! Lives on shard 0. A snapshot comes only from reading the log, never from the writer.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, stream};

use super::{Change, Cluster, Metadata, Topic};
use crate::model::{
    ApiError, ErrorCode, LogConfig, METADATA_TOPIC, Offset, PartitionKey, PartitionName, TopicId,
};
use crate::partition::{PartitionSpec, Partitions};
use crate::runtime::{Report, Signal, Turn};

/// The id that Kafka reserves for its own metadata log.
const METADATA_LOG: PartitionKey = PartitionKey {
    topic: TopicId(uuid::Uuid::from_u128(1)),
    index: 0,
};
const OPENED_AT_ONCE: usize = 32;
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Controller {
    cluster: Rc<Cluster>,
    partitions: Rc<Partitions>,
    writing: Turn,
    /// The version that every shard has acted on.
    published: Cell<Offset>,
    /// Why the log cannot be followed at present.
    failure: RefCell<Option<ApiError>>,
    progressed: Signal,
}

impl Controller {
    /// Returns once every shard has opened its partitions.
    pub async fn start(cluster: Rc<Cluster>) -> anyhow::Result<()> {
        let shard = cluster.shard.clone();
        let controller = Rc::new(Self {
            partitions: shard.service(),
            cluster,
            writing: Turn::default(),
            published: Cell::default(),
            failure: RefCell::default(),
            progressed: Signal::default(),
        });
        let partitions = &controller.partitions;
        partitions.open(log_spec()).await;
        let metadata = controller.read().await?;
        // An empty log may be one that was lost, and then the partitions are all that is left.
        if metadata.version > Offset(0) {
            let is_known =
                |key: PartitionKey| key == METADATA_LOG || metadata.topic_by_id(key.topic).is_ok();
            partitions.remove_strays(is_known).await;
        }
        controller.publish(metadata).await;
        shard.provide(controller.clone());
        shard.spawn(controller.clone().tail());
        shard.report_with(move || {
            let (mut report, metadata) = (Report::default(), controller.cluster.metadata());
            let help = "Topics, internal ones included.";
            report.gauge(
                "whittle_topics",
                help,
                &[],
                metadata.topics().count() as f64,
            );
            std::future::ready(report)
        });
        Ok(())
    }

    /// Stores `changes` unless the log has moved past `version`, and says whether it did.
    /// Either way, every shard has the newest snapshot when it returns.
    pub async fn submit(&self, version: Offset, changes: &[Change]) -> Result<bool, ApiError> {
        let _turn = self.writing.take().await;
        let log = self.partitions.get(METADATA_LOG)?;
        // A caller that gave up may have left a write in flight.
        self.catch_up(log.append(&[], None).await?).await?;
        if version != self.published.get() {
            return Ok(false);
        }
        let records: Vec<_> = changes.iter().map(Change::encode).collect();
        let first = log.append(&records, None).await?;
        self.catch_up(first + records.len() as i64).await?;
        Ok(true)
    }

    async fn catch_up(&self, version: Offset) -> Result<(), ApiError> {
        let outcome = || match self.published.get() >= version {
            true => Some(Ok(())),
            false => self.failure.borrow().clone().map(Err),
        };
        self.progressed.until(outcome).await
    }

    /// After a fault of the disk the log is recovered as a new partition, so this starts over.
    async fn tail(self: Rc<Self>) {
        loop {
            let Err(failure) = self.follow().await;
            self.failure.replace(Some(failure));
            self.progressed.notify();
            self.cluster.shard.scheduler().sleep(RETRY).await;
            self.failure.take();
        }
    }

    async fn follow(&self) -> Result<Infallible, ApiError> {
        let log = self.partitions.get(METADATA_LOG)?;
        let news = || match log.leader_epoch() {
            Ok(_) => (log.marks().high_watermark > self.published.get()).then_some(Ok(())),
            Err(closed) => Some(Err(closed)),
        };
        loop {
            log.changed().until(news).await?;
            let metadata = self.read().await.map_err(|error| {
                tracing::error!("{error:#}");
                ApiError::new(ErrorCode::KafkaStorageError, format!("{error:#}"))
            })?;
            self.publish(metadata).await;
        }
    }

    /// The current snapshot, with all that the log has gained since.
    async fn read(&self) -> anyhow::Result<Arc<Metadata>> {
        let mut metadata = Metadata::clone(&self.cluster.metadata());
        // Only the last value of a key counts: an earlier one may conflict with today's defaults.
        let mut latest = std::collections::BTreeMap::new();
        let unreadable = "cannot read the metadata log";
        let log = self.partitions.get(METADATA_LOG).context(unreadable)?;
        let scan = log.scan(metadata.version, |header, record| {
            if let (false, Some(key)) = (header.is_control(), record.key) {
                latest.insert(key.to_vec(), Change::decode(key, record.value));
            }
        });
        metadata.version = scan.await.context(unreadable)?;
        for change in latest.into_values() {
            let defaults = &self.cluster.config.topic_defaults;
            metadata.apply(change.context(unreadable)?, defaults)?;
        }
        Ok(Arc::new(metadata))
    }

    /// Opens partitions before any client can learn of them, and removes them after none can.
    async fn publish(&self, metadata: Arc<Metadata>) {
        let (shard, version) = (&self.cluster.shard, metadata.version);
        let next = metadata.clone();
        shard.call_all(move |cluster| open(cluster, next)).await;
        shard
            .call_all(move |cluster| adopt(cluster, metadata))
            .await;
        self.published.set(version);
        self.progressed.notify();
    }
}

fn log_spec() -> PartitionSpec {
    PartitionSpec {
        key: METADATA_LOG,
        name: PartitionName {
            topic: METADATA_TOPIC.into(),
            index: 0,
        },
        config: Arc::new(LogConfig {
            delete: false,
            compact: true,
            segment_bytes: 8 << 20,
            max_message_bytes: i32::MAX as usize,
            ..LogConfig::default()
        }),
        internal: true,
    }
}

/// Opens or configures this shard's partitions of each topic that is new or changed.
async fn open(cluster: Rc<Cluster>, next: Arc<Metadata>) {
    let (current, partitions) = (cluster.metadata(), cluster.shard.service::<Partitions>());
    let is_changed = |topic: &&Arc<Topic>| {
        let known = current.topic_by_id(topic.id);
        !known.is_ok_and(|known| Arc::ptr_eq(known, topic))
    };
    let specs = next.topics().filter(is_changed).flat_map(|topic| {
        cluster.local_indexes(topic).map(|index| PartitionSpec {
            key: topic.key(index),
            name: topic.partition_name(index),
            config: topic.log_config.clone(),
            internal: topic.is_internal(),
        })
    });
    let open = async |spec| partitions.open(spec).await;
    stream::iter(specs)
        .for_each_concurrent(OPENED_AT_ONCE, open)
        .await;
}

async fn adopt(cluster: Rc<Cluster>, next: Arc<Metadata>) {
    let partitions = cluster.shard.service::<Partitions>();
    let previous = cluster.set_metadata(next.clone());
    let deleted = previous
        .topics()
        .filter(|t| next.topic_by_id(t.id).is_err());
    let keys = deleted.flat_map(|topic| cluster.local_indexes(topic).map(|index| topic.key(index)));
    let remove = async |key| partitions.remove(key).await;
    stream::iter(keys)
        .for_each_concurrent(OPENED_AT_ONCE, remove)
        .await;
}
