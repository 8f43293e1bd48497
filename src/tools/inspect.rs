//! `whittle inspect`: verifies, prints and repairs the data directory of a broker that is stopped.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::client::printable;
use super::connect::Connect;
use super::output::confirm;
use super::units::format_size;
use crate::broker::partitions_in;
use crate::cluster::{Change, Identity, METADATA_LOG, ORIGINALS, TopicRecord, read_changes};
use crate::model::{METADATA_TOPIC, Offset, PartitionKey, PartitionName, TopicId};
use crate::partition::{Inspection, Resources, directory_name, parse_directory_name};
use crate::runtime::{self, Shard};
use crate::storage::{
    DirectDisk, Disk, ReadOnly, Store, WithJournals, replay_journals, witnesses_beside,
};

#[derive(clap::Args)]
pub struct Inspect {
    /// Only this topic
    topic: Option<String>,
    /// Only this partition of it
    #[arg(long, short, value_name = "INDEX", requires = "topic")]
    partition: Option<i32>,
    /// The broker's file of settings, for its data-dir
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The broker's data directory
    #[arg(long, value_name = "DIR", default_value = "whittle-data")]
    data_dir: PathBuf,
    /// Print each entry of the log, with its markers
    #[arg(long, requires = "topic")]
    frames: bool,
    /// Print each record too, and whether it is live
    #[arg(long, requires = "topic")]
    records: bool,
    /// Say whether the record at this offset is live, and if not, why. With --bootstrap, a running broker is asked
    #[arg(long, value_name = "OFFSET", requires = "topic", value_parser = clap::value_parser!(i64).range(0..))]
    why: Option<i64>,
    /// Say what is lost of each damaged partition, ask, and make it sound. The old files are kept
    #[arg(long, conflicts_with_all = ["frames", "records", "why"])]
    repair: bool,
    /// Repair without asking
    #[arg(long, short, requires = "repair")]
    yes: bool,
    #[command(flatten)]
    connect: Connect,
}

impl Inspect {
    fn ask_broker(&self) -> Result<()> {
        let (Some(topic), Some(offset), false) =
            (&self.topic, self.why, self.frames || self.records)
        else {
            bail!(
                "a running broker can only be asked --why; the rest needs its directory, and it stopped"
            );
        };
        let mut client = self.connect.client()?;
        let count = client.topic(topic)?.partitions.len() as i32;
        for index in self
            .partition
            .map_or(0..count, |index| index..index.saturating_add(1))
        {
            let lines = client.explain(topic, index, offset)?;
            let lines = Vec::from_iter(lines.lines().map(printable)).join("; ");
            writeln!(io::stdout(), "{}-{index}: {lines}", printable(topic))?;
        }
        Ok(())
    }

    /// The directory as a start would find it. A repair goes through that start's first step.
    async fn view(&self, shard: &Shard) -> Result<Rc<dyn Disk>> {
        let root = partitions_in(&self.data_dir);
        let store = |disk| Store::new(shard.scheduler().clone(), disk, root.clone(), 0);
        let disk: Rc<dyn Disk> = Rc::new(DirectDisk);
        if self.repair {
            replay_journals(&store(disk.clone())).await?;
        }
        let read_only = store(Rc::new(ReadOnly(disk)));
        Ok(Rc::new(WithJournals::of(&read_only).await?))
    }

    pub fn run(self) -> Result<()> {
        if self.connect.names_broker() {
            return self.ask_broker();
        }
        let dir = &self.data_dir;
        let identity = fs::read(dir.join(Identity::FILE_NAME))
            .with_context(|| format!("{dir:?} is no data directory; give --data-dir"))?;
        let identity = Identity::parse(&String::from_utf8_lossy(&identity))
            .map_err(|cause| anyhow!("the identity file of {dir:?} {cause}"))?;
        let lock = File::open(dir)?;
        ensure!(
            lock.try_lock().is_ok(),
            "{dir:?} is in use; stop its broker first, or ask it --why with --bootstrap"
        );
        runtime::raise_open_file_limit();
        runtime::run_shards(&runtime::allowed_cores(), 1, async move |shard| {
            let mut session = Session {
                view: self.view(&shard).await?,
                asked: self,
                is_member: identity.member.is_some(),
                shard,
                topics: None,
                nodes: 0,
            };
            session.run().await
        })?
    }
}

struct Session {
    asked: Inspect,
    view: Rc<dyn Disk>,
    is_member: bool,
    shard: Rc<Shard>,
    /// `None` if the metadata log cannot be read.
    topics: Option<BTreeMap<TopicId, TopicRecord>>,
    nodes: usize,
}

impl Session {
    async fn run(&mut self) -> Result<()> {
        self.read_metadata().await?;
        let (keys, mut damaged) = (self.chosen()?, 0);
        for &key in &keys {
            let inspection = self.inspect(key).await?;
            self.report(key, &inspection).await?;
            let is_damaged = !inspection.survey.damage.is_empty();
            if is_damaged && self.asked.repair {
                self.repair(key, &inspection).await?;
            }
            damaged += usize::from(is_damaged && !self.asked.repair);
            inspection.close().await;
        }
        let count = keys.len();
        ensure!(
            damaged == 0,
            "{damaged} of {count} partition(s) are damaged; --repair says what it would drop, and asks"
        );
        Ok(writeln!(io::stdout(), "{count} partition(s) are sound")?)
    }

    fn resources(&self, disk: Rc<dyn Disk>) -> Resources {
        Resources {
            scheduler: self.shard.scheduler().clone(),
            disk,
            root: partitions_in(&self.asked.data_dir),
            cache_bytes: 64 << 20,
            // A spill would be a write.
            key_bytes: 1 << 40,
            min_free_bytes: 0,
            max_producers: usize::MAX,
        }
    }

    async fn inspect(&self, key: PartitionKey) -> Result<Inspection> {
        let resources = self.resources(self.view.clone());
        Ok(Inspection::take(resources, key, self.name(key)).await?)
    }

    async fn read_metadata(&mut self) -> Result<()> {
        let inspection = self.inspect(METADATA_LOG).await?;
        (self.topics, self.nodes) = (None, 0);
        if let Some(log) = &inspection.partition
            && let Ok((_, changes)) = read_changes(log, Offset(0)).await
        {
            let topics = self.topics.insert(BTreeMap::new());
            for change in changes {
                match change {
                    Change::Topic(topic) => _ = topics.insert(topic.id, topic),
                    Change::Node(_, Some(_)) => self.nodes += 1,
                    _ => {}
                }
            }
        }
        inspection.close().await;
        Ok(())
    }

    fn topic(&self, key: PartitionKey) -> Option<&TopicRecord> {
        self.topics.as_ref()?.get(&key.topic)
    }

    /// A topic that the metadata lacks goes by its id.
    fn name(&self, key: PartitionKey) -> PartitionName {
        let topic = match self.topic(key) {
            Some(topic) => topic.name.escape_debug().to_string(),
            None if key == METADATA_LOG => METADATA_TOPIC.into(),
            None => key.topic.to_string(),
        };
        let (topic, index) = (topic.into(), key.index);
        PartitionName { topic, index }
    }

    fn stored(&self) -> Result<Vec<PartitionKey>> {
        let root = partitions_in(&self.asked.data_dir);
        let mut keys = Vec::new();
        for folder in [witnesses_beside(&root), root] {
            let names = names_in(&folder).with_context(|| format!("cannot list {folder:?}"))?;
            keys.extend(
                names
                    .iter()
                    .filter_map(|it| parse_directory_name(it.to_str()?)),
            );
        }
        keys.sort_by_cached_key(|key| (*key != METADATA_LOG, self.name(*key), *key));
        keys.dedup();
        Ok(keys)
    }

    fn chosen(&self) -> Result<Vec<PartitionKey>> {
        let (mut keys, asked) = (self.stored()?, &self.asked);
        if let Some(topic) = &asked.topic {
            keys.retain(|key| {
                *self.name(*key).topic == **topic
                    && asked.partition.is_none_or(|it| it == key.index)
            });
            ensure!(
                !keys.is_empty(),
                "this directory has no files of that topic or partition"
            );
        }
        Ok(keys)
    }

    async fn report(&self, key: PartitionKey, inspection: &Inspection) -> Result<()> {
        let (mut out, survey) = (BufWriter::new(io::stdout()), &inspection.survey);
        let verdict = if survey.damage.is_empty() {
            "sound"
        } else {
            "DAMAGED"
        };
        write!(out, "{}: {verdict}", self.name(key))?;
        if let Some(status) = inspection.partition.as_ref().map(|it| it.status()) {
            let (start, end) = (status.marks.log_start, status.marks.log_end);
            let (live, ended, size) = (
                status.live_records,
                status.ended_records,
                format_size(status.size_bytes),
            );
            write!(
                out,
                ", start {start}, end {end}, {live} live, {ended} ended, {size}"
            )?;
        }
        writeln!(out)?;
        for damage in &survey.damage {
            writeln!(out, "  {damage}")?;
        }
        if survey.has_torn_tail {
            writeln!(out, "  its last write is torn; the broker cuts that off")?;
        }
        if let Some(damage) = inspection.key_index_damage().await {
            writeln!(out, "  {damage}; the broker makes the key index again")?;
        }
        if self.asked.frames || self.asked.records {
            inspection.print(&mut out, self.asked.records).await?;
        }
        if let Some(offset) = self.asked.why {
            writeln!(out, "{}", inspection.explain(Offset(offset)).await?)?;
        }
        Ok(out.flush()?)
    }

    fn has_other_replicas(&self, key: PartitionKey) -> Result<bool> {
        let placement = self
            .topic(key)
            .and_then(|it| it.partitions.get(key.index as usize));
        match placement {
            _ if !self.is_member => Ok(false),
            _ if key == METADATA_LOG => Ok(self.nodes != 1),
            Some(placement) => Ok(placement.holders().len() > 1),
            None => {
                bail!("the metadata does not say where it lives; run the node once, then repair it")
            }
        }
    }

    async fn repair(&mut self, key: PartitionKey, inspection: &Inspection) -> Result<()> {
        let (name, is_replicated) = (self.name(key), self.has_other_replicas(key)?);
        let mut losses = match is_replicated {
            true => vec!["this replica is dropped, and the node copies it from the others".into()],
            false => inspection.losses(),
        };
        if key == METADATA_LOG && !is_replicated {
            losses
                .push("topics, users and ACLs may be lost, or go back to an earlier state".into());
        }
        if losses.is_empty() {
            losses.push("no record is lost".into());
        }
        let list = String::from_iter(losses.iter().map(|loss| format!("  {loss}\n")));
        write!(io::stdout(), "If {name} is repaired:\n{list}")?;
        confirm("Repair it?", self.asked.yes)?;
        let kept = self.keep_originals(key, is_replicated)?;
        if !is_replicated {
            let repaired = inspection.repair(self.resources(Rc::new(DirectDisk))).await;
            repaired
                .with_context(|| format!("cannot repair {name}; its old files are in {kept:?}"))?;
        }
        writeln!(
            io::stdout(),
            "Repaired {name}. Its old files are in {kept:?}."
        )?;
        if key == METADATA_LOG && !is_replicated {
            self.read_metadata().await?;
            // The broker would take them for what a deletion left behind.
            for key in self.stored()? {
                if key != METADATA_LOG && self.topics.is_some() && self.topic(key).is_none() {
                    let kept = self.keep_originals(key, true)?;
                    writeln!(
                        io::stdout(),
                        "No topic has the files that are now in {kept:?}."
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Moves the partition's directory, or links its files, to a new place. Links take no space.
    fn keep_originals(&self, key: PartitionKey, is_moved: bool) -> Result<PathBuf> {
        let (data_dir, name) = (&self.asked.data_dir, directory_name(key));
        let (root, originals) = (partitions_in(data_dir), data_dir.join(ORIGINALS));
        let kept = originals.join(format!("{name}.{}", self.shard.scheduler().now_ms()));
        let keep = || {
            let sync = |dir: &Path| File::open(dir)?.sync_all();
            let witnesses = witnesses_beside(&root);
            [&kept, &root.join(&name)]
                .into_iter()
                .try_for_each(fs::create_dir_all)?;
            if is_moved {
                if fs::exists(witnesses.join(&name))? {
                    fs::remove_file(witnesses.join(&name))?;
                    sync(&witnesses)?;
                }
                fs::rename(root.join(&name), &kept)?;
            } else {
                for entry in fs::read_dir(root.join(&name))? {
                    let entry = entry?;
                    fs::hard_link(entry.path(), kept.join(entry.file_name()))?;
                }
            }
            [&kept, &originals, &root, data_dir]
                .into_iter()
                .try_for_each(|dir| sync(dir))
        };
        keep().with_context(|| format!("cannot keep the old files in {kept:?}"))?;
        Ok(kept)
    }
}

/// There are none in a folder that is missing.
fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name())).collect(),
    }
}
