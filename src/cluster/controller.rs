//! Writes the metadata log, and turns it into snapshots.
//!
//! Lives on shard 0 of every node, though only the log's leader can write. A snapshot comes only
//! from reading the log, never from the writer.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;

use super::replicas::{self, METADATA_LOG};
use super::wire::Submitted;
use super::{Change, Cluster, Metadata};
use crate::model::{ApiError, ErrorCode, Offset};
use crate::partition::{Partition, Partitions};
use crate::runtime::{AsyncMutex, Pacer, Signal};

const RETRY: Duration = Duration::from_secs(1);
const UNREADABLE: &str = "cannot read the metadata log";

pub(super) struct Controller {
    pub cluster: Rc<Cluster>,
    pub partitions: Rc<Partitions>,
    pub writing: AsyncMutex,
    /// All that has been read. Its version never falls.
    latest: RefCell<Arc<Metadata>>,
    /// The version that every shard has acted on, once the node has started.
    published: Cell<Option<Offset>>,
    /// The least version that may be published first.
    needed: Cell<Offset>,
    /// Why the log cannot be followed at present.
    failure: RefCell<Option<ApiError>>,
    progressed: Signal,
}

impl Controller {
    /// Reads the log, which is open, and goes on following it. Nothing is published yet.
    pub async fn open(cluster: Rc<Cluster>) -> anyhow::Result<Rc<Self>> {
        let shard = cluster.shard.clone();
        let controller = Rc::new(Self {
            partitions: shard.service(),
            cluster,
            writing: AsyncMutex::default(),
            latest: RefCell::default(),
            published: Cell::default(),
            needed: Cell::default(),
            failure: RefCell::default(),
            progressed: Signal::default(),
        });
        shard.provide(controller.clone());
        let log = controller.partitions.get(METADATA_LOG);
        let (log, nothing) = (log.context(UNREADABLE)?, Metadata::default());
        controller
            .note(controller.read(&log, &nothing).await?)
            .await;
        shard.spawn(controller.clone().tail());
        Ok(controller)
    }

    /// Returns once every shard has opened its partitions, as of `version` or a later one.
    pub async fn start_publishing(self: &Rc<Self>, version: Offset) -> Result<(), ApiError> {
        self.needed.update(|needed| needed.max(version));
        self.until(|| self.latest().version >= self.needed.get())
            .await?;
        let metadata = self.latest();
        // A blank log may be one that was lost, and then the partitions are all that is left.
        if !metadata.is_blank() {
            let is_held = |key| self.cluster.holds(&metadata, key);
            self.partitions.remove_strays(is_held).await;
        }
        self.publish(metadata).await;
        while self.published.get() < Some(self.needed.get()) {
            self.read_through(self.needed.get()).await?;
            self.publish(self.latest()).await;
        }
        let this = self.clone();
        self.cluster.shard.spawn(async move {
            loop {
                let is_newer = |latest: &Arc<Metadata>| Some(latest.version) > this.published.get();
                let newer = || Some(this.latest()).filter(is_newer);
                this.publish(this.progressed.until(newer).await).await;
            }
        });
        Ok(())
    }

    pub fn latest(&self) -> Arc<Metadata> {
        self.latest.borrow().clone()
    }

    /// Stores `records` unless the log has moved past `version`.
    pub async fn submit(
        &self,
        version: Offset,
        records: &[(Bytes, Option<Bytes>)],
    ) -> Result<Submitted, ApiError> {
        let _turn = self.writing.lock().await;
        let log = self.partitions.get(METADATA_LOG)?;
        // A caller that gave up may have left a write in flight.
        let end = log.append(&[], None).await?;
        if end != version {
            return Ok(Submitted::Stale(end));
        }
        let first = log.append(records, None).await?;
        Ok(Submitted::Stored(first + records.len() as i64))
    }

    /// Returns once no client of this node can be shown an older version.
    pub async fn sync(&self, version: Offset) -> Result<(), ApiError> {
        if self.published.get().is_none() {
            self.needed.update(|needed| needed.max(version));
            return Ok(());
        }
        self.until(|| self.published.get() >= Some(version)).await
    }

    pub async fn read_through(&self, version: Offset) -> Result<(), ApiError> {
        self.until(|| self.latest().version >= version).await
    }

    async fn until(&self, is_met: impl Fn() -> bool) -> Result<(), ApiError> {
        let outcome = || match is_met() {
            true => Some(Ok(())),
            false => self.failure.borrow().clone().map(Err),
        };
        self.progressed.until(outcome).await
    }

    /// After a fault of the disk or a catch-up the log is a new partition, so this starts over.
    async fn tail(self: Rc<Self>) {
        loop {
            let Err(failure) = self.follow().await;
            let is_fault = failure.code == ErrorCode::KafkaStorageError;
            self.failure.replace(is_fault.then_some(failure));
            self.progressed.notify();
            let rest = if is_fault { RETRY } else { RETRY / 10 };
            self.cluster.shard.scheduler().sleep(rest).await;
            self.failure.take();
        }
    }

    async fn follow(&self) -> Result<Infallible, ApiError> {
        let log = self.partitions.get(METADATA_LOG)?;
        let mut known = Arc::<Metadata>::default();
        loop {
            let news = || match log.check_alive() {
                Ok(()) => (log.marks().high_watermark > self.latest().version).then_some(Ok(())),
                Err(closed) => Some(Err(closed)),
            };
            log.changed().until(news).await?;
            let read = self.read(&log, &known).await;
            log.check_alive()?;
            let metadata = read.map_err(|error| {
                tracing::error!("{error:#}");
                ApiError::new(ErrorCode::KafkaStorageError, format!("{error:#}"))
            })?;
            // A node that was long away may pass a tombstone and its expiry in one step.
            if self.published.get().is_some() {
                known = metadata.clone();
            }
            self.note(metadata).await;
        }
    }

    /// `known`, with all that the log has gained since.
    async fn read(&self, log: &Partition, known: &Metadata) -> anyhow::Result<Arc<Metadata>> {
        let (version, changes) = read_changes(log, known.version).await?;
        let mut metadata = known.clone();
        metadata.version = version;
        let mut pacer = Pacer::new(self.cluster.shard.scheduler());
        let started_with = &self.cluster.config.topic_defaults;
        // The defaults come first, since a topic may hold together only under the new ones.
        let (configs, others): (Vec<_>, _) =
            (changes.into_iter()).partition(|it| matches!(it, Change::Config(..)));
        for change in configs {
            metadata.apply(change, started_with)?;
        }
        let defaults = metadata.configs.topic_defaults(started_with);
        for change in others {
            metadata.apply(change, &defaults)?;
        }
        if defaults != known.configs.topic_defaults(started_with) {
            for topic in Vec::from_iter(metadata.topics().cloned()) {
                if topic.resolve(&defaults)? != *topic.log_config {
                    metadata.apply(Change::Topic(topic.record(topic.version)), &defaults)?;
                }
                pacer.pace().await;
            }
        }
        Ok(Arc::new(metadata))
    }

    async fn note(&self, metadata: Arc<Metadata>) {
        let old = self.latest.replace(metadata.clone());
        assert!(metadata.version >= old.version, "the metadata goes back");
        self.progressed.notify();
        self.cluster
            .mode
            .follow_nodes(&self.cluster, metadata)
            .await;
    }

    /// Opens partitions before any client can learn of them, and removes them after none can.
    async fn publish(&self, metadata: Arc<Metadata>) {
        let (shard, version) = (&self.cluster.shard, metadata.version);
        // Only a directory that took the place of another can be behind.
        if let Err(error) = self.cluster.take_format(metadata.format_level).await {
            tracing::error!("{error}");
        }
        if metadata.format_level > self.cluster.metadata().format_level {
            tracing::info!("the format level is {}", metadata.format_level);
        }
        let mode = &self.cluster.mode;
        mode.open_partitions(&self.cluster, metadata.clone()).await;
        shard
            .call_all(move |cluster| replicas::adopt(cluster, metadata))
            .await;
        self.published.set(Some(version));
        self.progressed.notify();
    }
}

/// The log's version, and the last change to each key since version `from`. An earlier change may
/// conflict with today's topic defaults.
pub async fn read_changes(
    log: &Partition,
    mut from: Offset,
) -> anyhow::Result<(Offset, Vec<Change>)> {
    let mut latest = BTreeMap::new();
    // A record may be compacted in favour of one beyond the end of a scan.
    while from < log.marks().high_watermark {
        let scan = log.scan(from, |header, record| {
            if let (false, Some(key)) = (header.is_control(), record.key) {
                latest.insert(key.to_vec(), Change::decode(key, record.value));
            }
        });
        from = scan.await.context(UNREADABLE)?;
    }
    let changes: anyhow::Result<_> = latest.into_values().collect();
    Ok((from, changes.context(UNREADABLE)?))
}
