//! `whittle backup`: keeps a copy of a running cluster in a directory.

mod archive;
mod copy;
mod restore;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use self::archive::{Archive, Manifest, SavedPartition};
use self::copy::Copier;
pub use self::restore::Restore;
use super::client::{Client, partition_name};
use super::connect::Connect;
use super::output::{Outcome, Progress, confirm_plan};
use super::units::format_size;
use crate::cluster::{Change, TopicRecord};
use crate::model::{TopicId, is_internal_topic};

const PARTITIONS_AT_ONCE: usize = 4;

#[derive(clap::Args)]
pub struct Backup {
    /// Where the backup is kept. A second run copies what has changed, and erases what has ended
    #[arg(long, value_name = "DIR")]
    to: PathBuf,
    /// Read the files that are there already, and copy anew the partitions of those that are damaged
    #[arg(long)]
    verify: bool,
    /// Do not ask before the backup loses a topic, or most of one
    #[arg(long, short)]
    yes: bool,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

impl Backup {
    pub fn run(self) -> Result<()> {
        let mut client = self.connect.client()?;
        let (metadata, dir) = (client.backup_metadata()?, &self.to);
        let archive = Archive::to_write(dir)?;
        let old = archive.manifest()?;
        if let Some(Manifest { cluster_id, .. }) = &old {
            ensure!(
                *cluster_id == metadata.cluster_id,
                "{dir:?} has a backup of the cluster {cluster_id:?}, and this one is {:?}; give --to another directory",
                metadata.cluster_id
            );
        }
        let old = old.unwrap_or_default();
        archive.keep_only(&old)?;
        let new = Manifest {
            cluster_id: metadata.cluster_id,
            metadata: metadata.records,
            ..Manifest::default()
        };
        let copied_bytes = AtomicU64::new(0);
        let made = self.make(&client, &archive, (&old, new), &copied_bytes);
        // Whatever has failed, what is left of this run holds records too.
        let tidied = archive.keep_only(&archive.manifest()?.unwrap_or_default());
        let new = made?;
        tidied?;

        let topics = new
            .topics()?
            .iter()
            .filter(|it| !is_internal_topic(&it.name))
            .count();
        let (size_bytes, copied_bytes) = (
            new.files().map(|it| it.size).sum(),
            copied_bytes.into_inner(),
        );
        let (size, copied) = (format_size(size_bytes), format_size(copied_bytes));
        let outcome = Outcome {
            text: format!(
                "Backed up {topics} topic(s) to {dir:?}: {size}, after copying {copied}.\n"
            ),
            json: json!({
                "cluster_id": new.cluster_id, "at": new.at, "topics": topics,
                "size_bytes": size_bytes, "copied_bytes": copied_bytes,
            }),
        };
        outcome.print(self.json)
    }

    fn make(
        &self,
        client: &Client,
        archive: &Archive,
        (old, mut new): (&Manifest, Manifest),
        copied_bytes: &AtomicU64,
    ) -> Result<Manifest> {
        let topics = new.topics()?;
        // The offsets come first, so that a group repeats records after a restore, and skips none.
        for is_internal in [true, false] {
            let some = topics
                .iter()
                .filter(|it| is_internal_topic(&it.name) == is_internal);
            new.partitions
                .extend(self.copy_topics(client, archive, (old, some), copied_bytes)?);
        }
        let counts = live_by_topic(&new);
        let is_whole = |topic: &TopicRecord| {
            counts
                .get(&topic.id)
                .is_some_and(|it| it.0 == topic.partitions.len())
        };
        for gone in topics.iter().filter(|topic| !is_whole(topic)) {
            let key = Change::DeleteTopic(gone.name.clone()).encode().0;
            new.metadata.retain(|record| record.0.as_bytes() != key);
            new.partitions.retain(|it| it.key.topic != gone.id);
        }
        let losses = losses(old, &new)?;
        if !losses.is_empty() {
            let plan = format!("The backup would lose, for good:\n{losses}");
            confirm_plan(&plan, "Go on?", self.yes)?;
        }
        new.at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        archive.commit(&new)?;
        Ok(new)
    }

    fn copy_topics<'a>(
        &self,
        client: &Client,
        archive: &Archive,
        (old, topics): (&Manifest, impl Iterator<Item = &'a TopicRecord>),
        copied_bytes: &AtomicU64,
    ) -> Result<Vec<SavedPartition>> {
        let of_topic = |topic: &'a TopicRecord| {
            (0..topic.partitions.len() as i32)
                .map(|it| (topic.key(it), partition_name(&topic.name, it)))
        };
        let wanted = Vec::from_iter(topics.flat_map(of_topic));
        let old = BTreeMap::from_iter(old.partitions.iter().map(|it| (it.key, it)));
        let (next, verifies) = (AtomicUsize::new(0), self.verify);
        let work = |client| {
            let (mut copier, mut saved) = (
                Copier {
                    client,
                    archive,
                    copied_bytes,
                    verifies,
                },
                Vec::new(),
            );
            while let Some((key, name)) = wanted.get(next.fetch_add(1, Ordering::Relaxed)) {
                let copied = copier.copy(*key, name, old.get(key).copied());
                let stop = |_: &_| next.store(wanted.len(), Ordering::Relaxed);
                saved.extend(
                    copied
                        .inspect_err(stop)
                        .with_context(|| format!("cannot back up {name}"))?,
                );
            }
            anyhow::Ok(saved)
        };
        std::thread::scope(|scope| {
            let clients = (0..PARTITIONS_AT_ONCE.min(wanted.len())).map(|_| client.sibling());
            let workers = Vec::from_iter(clients.map(|client| scope.spawn(|| work(client))));
            let mut progress = Progress::start();
            while !workers.iter().all(|worker| worker.is_finished()) {
                std::thread::sleep(Duration::from_millis(10));
                progress.show(|| {
                    let (begun, copied) = (
                        next.load(Ordering::Relaxed).min(wanted.len()),
                        copied_bytes.load(Ordering::Relaxed),
                    );
                    format!(
                        "partition {begun} of {}, {} copied",
                        wanted.len(),
                        format_size(copied)
                    )
                });
            }
            let mut saved = Vec::new();
            for worker in workers {
                saved.extend(
                    worker
                        .join()
                        .map_err(|_| anyhow!("a thread has failed"))??,
                );
            }
            saved.sort_by_key(|it| it.key);
            Ok(saved)
        })
    }
}

/// How many partitions and live records each topic has.
fn live_by_topic(manifest: &Manifest) -> BTreeMap<TopicId, (usize, u64)> {
    let mut counts = BTreeMap::<_, (usize, u64)>::new();
    for partition in &manifest.partitions {
        let count = counts.entry(partition.key.topic).or_default();
        *count = (count.0 + 1, count.1 + partition.live_records);
    }
    counts
}

/// A line for each topic that is gone, or has lost over half of its records.
fn losses(old: &Manifest, new: &Manifest) -> Result<String> {
    let (before, after) = (live_by_topic(old), live_by_topic(new));
    let loss = |topic: &TopicRecord| {
        let (name, (_, had)) = (&topic.name, *before.get(&topic.id)?);
        match after.get(&topic.id) {
            None => Some(format!(
                "  the topic {name:?}, which was deleted, with {had} record(s)\n"
            )),
            Some(&(_, has)) => (2 * has < had)
                .then(|| format!("  most of {name:?}, which had {had} record(s) and has {has}\n")),
        }
    };
    let topics = old.topics()?;
    Ok(topics
        .iter()
        .filter(|it| !is_internal_topic(&it.name))
        .filter_map(loss)
        .collect())
}
