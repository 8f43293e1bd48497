//! `whittle restore`: makes a single node's data directory of a backup.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::archive::{Archive, Manifest, SavedPartition};
use crate::broker::partitions_in;
use crate::cluster::{Change, Identity, Placement, TopicRecord, log_spec};
use crate::coordinator::groups::RestoredOffsets;
use crate::model::{
    DynamicConfigs, FormatLevel, NodeId, OFFSETS_TOPIC, Offset, PartitionKey, TopicConfig,
};
use crate::partition::{Partition, PartitionSpec, Resources};
use crate::runtime::{self, Shard};
use crate::storage::{DirectDisk, witnesses_beside};
use crate::tools::client::partition_name;
use crate::tools::output::{Outcome, Progress, note};

const RECORDS_PER_BATCH: usize = 1000;
/// The old cluster has gone on giving out producer ids, and so may an earlier restore of this
/// backup. The new ids start beyond both: this far on, and by the clock.
const PRODUCER_ID_LEAP: i64 = 1 << 40;
const PRODUCER_IDS_PER_MS: i64 = 1 << 12;

#[derive(clap::Args)]
pub struct Restore {
    /// The directory of the backup
    #[arg(long, value_name = "DIR")]
    from: PathBuf,
    /// The data directory to make. It must be empty, or not there yet
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// The id that the broker will be started with
    #[arg(long, value_name = "ID", default_value_t = 1, value_parser = clap::value_parser!(i32).range(0..))]
    node_id: i32,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let (from, dir) = (&self.from, self.data_dir.clone());
        let archive = Archive::to_read(from)?;
        let manifest = archive.manifest()?;
        let manifest = manifest
            .with_context(|| format!("{from:?} has no manifest, so it holds no finished backup"))?;
        let was_there = dir.exists();
        let made = fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&dir);
        let lock = made
            .and_then(|()| File::open(&dir))
            .with_context(|| format!("cannot make {dir:?}"))?;
        // A file system of its own has that one folder.
        let is_empty = dir
            .read_dir()?
            .flatten()
            .all(|it| it.file_name() == "lost+found");
        ensure!(
            is_empty && lock.try_lock().is_ok(),
            "{dir:?} is not empty; give --data-dir a new directory"
        );

        let (identity, at) = (Identity::new(NodeId(self.node_id)), manifest.at.clone());
        let (data_dir, node) = (dir.clone(), identity.node);
        runtime::raise_open_file_limit();
        let restored = runtime::run_shards(&runtime::allowed_cores(), 1, async move |shard| {
            Restorer {
                shard,
                archive,
                data_dir,
                node,
            }
            .restore(&manifest)
            .await
        });
        // Until this file is there, no broker starts on the directory.
        let restored = restored
            .map_err(anyhow::Error::from)
            .flatten()
            .and_then(|counts| Ok(identity.write(&dir).map(|()| counts)?));
        let (topics, records) = restored.inspect_err(|_| undo(&dir, was_there))?;

        note(format_args!(
            "Records that have ended since {at}, by a marker or by whittle forget, are back: end them again."
        ));
        let cluster_id = identity.cluster_id;
        let outcome = Outcome {
            text: format!(
                "Restored {topics} topic(s) with {records} record(s) to {dir:?}, as node {node} of the new cluster {cluster_id}.\n"
            ),
            json: json!({ "topics": topics, "records": records, "backup_at": at, "cluster_id": cluster_id, "node_id": node.0 }),
        };
        outcome.print(self.json)
    }
}

/// The cause of the failure matters more than a failure here.
fn undo(dir: &Path, was_there: bool) {
    let partitions = partitions_in(dir);
    fs::remove_dir_all(witnesses_beside(&partitions)).ok();
    fs::remove_dir_all(partitions).ok();
    if !was_there {
        fs::remove_dir(dir).ok();
    }
}

struct Restorer {
    shard: Rc<Shard>,
    archive: Archive,
    data_dir: PathBuf,
    node: NodeId,
}

impl Restorer {
    fn resources(&self) -> Resources {
        Resources {
            scheduler: self.shard.scheduler().clone(),
            disk: Rc::new(DirectDisk),
            root: partitions_in(&self.data_dir),
            cache_bytes: 32 << 20,
            key_bytes: 128 << 20,
            min_free_bytes: 0,
            max_producers: usize::MAX,
        }
    }

    /// Gives how many topics and records there are, without the broker's own.
    async fn restore(&self, manifest: &Manifest) -> Result<(usize, u64)> {
        fs::create_dir(partitions_in(&self.data_dir))?;
        let (changes, mut configs) = (manifest.changes()?, DynamicConfigs::default());
        for change in &changes {
            if let Change::Config(scope, values) = change {
                configs.set(scope.clone(), values.clone());
            }
        }
        let defaults = configs.topic_defaults(&TopicConfig::new());
        let saved = BTreeMap::<PartitionKey, &SavedPartition>::from_iter(
            manifest.partitions.iter().map(|it| (it.key, it)),
        );
        let mut topics = manifest.topics()?;
        topics.sort_by_key(|topic| topic.name == OFFSETS_TOPIC);
        let (mut ends, mut records, mut progress) = (BTreeMap::new(), 0, Progress::start());
        for topic in &topics {
            let config = Arc::new(
                topic
                    .config
                    .resolve(TopicRecord::defaults(&topic.name, &defaults))?,
            );
            for index in 0..topic.partitions.len() as i32 {
                let (key, name, internal) = (
                    topic.key(index),
                    partition_name(&topic.name, index),
                    topic.name == OFFSETS_TOPIC,
                );
                progress.show(|| format!("partition {} of {}", ends.len() + 1, saved.len()));
                let spec = PartitionSpec {
                    key,
                    name: name.clone(),
                    config: config.clone(),
                    internal,
                };
                let saved = saved
                    .get(&key)
                    .with_context(|| format!("the backup lacks {name}"))?;
                let partition = self.restore_partition(&spec, saved).await;
                let partition = partition.with_context(|| format!("cannot restore {name}"))?;
                if internal {
                    let mut offsets = RestoredOffsets::new(&ends);
                    partition
                        .scan_committed(|it| offsets.replay((it.key.unwrap_or_default(), it.value)))
                        .await?;
                    for some in offsets.corrections().chunks(RECORDS_PER_BATCH) {
                        partition.append(some, None).await?;
                    }
                } else {
                    records += saved.live_records;
                    ends.insert(key, (name, partition.marks().log_end));
                }
                partition.finish_restore().await?;
            }
        }
        self.write_metadata(changes).await?;
        Ok((
            topics.iter().filter(|it| it.name != OFFSETS_TOPIC).count(),
            records,
        ))
    }

    async fn restore_partition(
        &self,
        spec: &PartitionSpec,
        saved: &SavedPartition,
    ) -> Result<Rc<Partition>> {
        let frames = saved.chunks.iter().flat_map(|chunk| {
            let (frames, error) = match self.archive.read_frames(chunk.file) {
                Ok(frames) => (frames, None),
                Err(error) => (Default::default(), Some(Err(error))),
            };
            frames.map(Ok).chain(error)
        });
        Partition::restore(
            self.resources(),
            spec,
            self.archive.read_state(saved.state)?,
            frames,
        )
        .await
    }

    async fn write_metadata(&self, mut changes: Vec<Change>) -> Result<()> {
        let mut next_id = 0;
        changes.retain_mut(|change| match change {
            Change::NextProducerId(id) => {
                next_id = *id;
                false
            }
            Change::Topic(topic) => {
                let single = |it: &Placement| Placement::new(it.slot, vec![self.node], Offset(0));
                (topic.version, topic.partitions) =
                    (Offset(0), topic.partitions.iter().map(single).collect());
                true
            }
            _ => true,
        });
        let by_clock = self
            .shard
            .scheduler()
            .now_ms()
            .saturating_mul(PRODUCER_IDS_PER_MS);
        changes.push(Change::NextProducerId(
            next_id.saturating_add(PRODUCER_ID_LEAP).max(by_clock),
        ));
        changes.insert(0, Change::FormatLevel(FormatLevel::LATEST));
        let log = Partition::open_alone(self.resources(), &log_spec()).await?;
        for some in changes.chunks(RECORDS_PER_BATCH) {
            log.append(&Vec::from_iter(some.iter().map(Change::encode)), None)
                .await?;
        }
        log.finish_restore().await
    }
}
