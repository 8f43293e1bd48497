//! One shard's partitions on a simulated machine, which can crash and start again.

use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, join_all};

use super::journal::note;
use super::script::pick;
use super::{Drive, Executor, Process};
use crate::model::{ApiError, FormatLevel, Offset};
use crate::partition::{self, BatchValidator, Partition, PartitionSpec, Partitions, Resources};
use crate::record::{BatchLimits, MAX_INFLATED_BYTES};
use crate::runtime::Scheduler;
use crate::storage::JournalConfig;

pub const ROOT: &str = "/data/partitions";
pub const RESERVE_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Budgets {
    pub cache_bytes: usize,
    pub key_bytes: usize,
    pub min_free_bytes: u64,
    pub journal: JournalConfig,
}

impl Budgets {
    /// Mostly so small that caches miss and key tables spill.
    pub fn random(rng: &mut fastrand::Rng) -> Self {
        let budgets = Self {
            cache_bytes: pick(rng, [0, 4 << 10, 64 << 10, 16 << 20]),
            key_bytes: pick(rng, [1 << 10, 4 << 10, 16 << 10, 1 << 20]),
            min_free_bytes: RESERVE_BYTES,
            journal: JournalConfig {
                shard: 0,
                lap_bytes: pick(rng, [24 << 10, 64 << 10]),
                crowd: pick(rng, [1, 1, 2, usize::MAX]),
            },
        };
        note(format!("{budgets:?}"));
        budgets
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Crash {
    Kill,
    PowerCut,
}

pub struct Machine {
    pub drive: Rc<Drive>,
    pub process: Rc<Process>,
    pub partitions: Rc<Partitions>,
    executor: Rc<Executor>,
    budgets: Budgets,
    format_level: FormatLevel,
}

impl Machine {
    /// With an empty data directory.
    pub fn new(executor: &Rc<Executor>, budgets: Budgets) -> Self {
        let drive = Drive::new(executor);
        let disk = drive.mount();
        executor.block_on(async {
            let made = disk.create_dir(Path::new(ROOT)).await;
            made.expect("a sound drive");
            for parent in Path::new(ROOT).ancestors().skip(1) {
                disk.sync_dir(parent).await.expect("a sound drive");
            }
        });
        Self::boot(executor, drive, budgets)
    }

    fn boot(executor: &Rc<Executor>, drive: Rc<Drive>, budgets: Budgets) -> Self {
        let process = Process::start(executor);
        let partitions = Partitions::start(Resources {
            scheduler: process.clone(),
            disk: drive.mount(),
            root: ROOT.into(),
            cache_bytes: budgets.cache_bytes,
            key_bytes: budgets.key_bytes,
            min_free_bytes: budgets.min_free_bytes,
            max_producers: 1_000,
        });
        partitions.store().keep_journal(budgets.journal);
        Self {
            drive,
            process,
            partitions,
            executor: executor.clone(),
            budgets,
            format_level: FormatLevel::FIRST,
        }
    }

    /// Leaves a new process, which has opened nothing yet.
    pub fn crash(&mut self, crash: Crash) {
        match crash {
            Crash::Kill => self.drive.abandon(),
            Crash::PowerCut => self.drive.cut_power(),
        }
        self.process.kill();
        let mut next = Self::boot(&self.executor.clone(), self.drive.clone(), self.budgets);
        next.raise_format(self.format_level);
        let (old, new) = (&self.process, &next.process);
        new.skew_ms.set(old.skew_ms.get());
        new.has_skewed_uptime.set(old.has_skewed_uptime.get());
        *self = next;
    }

    /// For its later processes too.
    pub fn raise_format(&mut self, level: FormatLevel) {
        self.format_level = level;
        self.partitions.raise_format_level(level);
    }

    /// Damages what is in use of some file that is wanted. Gives its path, if there is one.
    pub fn flip_bit(
        &self,
        rng: &mut fastrand::Rng,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Option<String> {
        let mut files = self.drive.files();
        files.retain(|(path, content)| !content.is_empty() && is_wanted(&path.to_string_lossy()));
        let (path, content) = rng.choice(&files)?;
        let used = content.iter().rposition(|&byte| byte != 0)?;
        let position = rng.usize(..=used);
        note(format!("flipping a bit of {path:?} at {position}"));
        self.drive.flip_bit(path, position);
        Some(path.to_string_lossy().into_owned())
    }

    /// What a broker does when it starts.
    pub fn open(&self, specs: Vec<PartitionSpec>) -> impl Future<Output = ()> + use<> {
        let partitions = self.partitions.clone();
        async move {
            join_all(specs.iter().map(|spec| partitions.open(spec.clone()))).await;
            let is_known = |key| specs.iter().any(|spec| spec.key == key);
            partitions.remove_strays(is_known).await;
        }
    }

    /// In true time, whatever its clock shows.
    pub fn now_ms(&self) -> i64 {
        self.process.true_ms()
    }

    pub fn clock_spread_ms(&self) -> i64 {
        self.executor.clock_spread_ms()
    }

    /// Sequences the batch at once. Gives its first offset.
    pub fn produce(
        &self,
        partition: &Rc<Partition>,
        spec: &PartitionSpec,
        batch: Bytes,
    ) -> LocalBoxFuture<'static, Result<Offset, ApiError>> {
        let validator = BatchValidator {
            name: &spec.name,
            partition_count: 1,
            config: &spec.config,
            internal: false,
            may_delete: true,
            now_ms: self.process.now_ms(),
            limits: BatchLimits::inflated(MAX_INFLATED_BYTES),
        };
        let produced =
            partition::prepare(batch, &validator).map(|batch| partition.produce(batch, None));
        Box::pin(async { Ok(produced?.await?.base_offset) })
    }
}

/// The only partition of the topic with this number.
pub fn spec(number: u64, config: crate::model::LogConfig) -> PartitionSpec {
    use crate::model::{PartitionKey, PartitionName, TopicId};
    PartitionSpec {
        key: PartitionKey {
            topic: TopicId(uuid::Uuid::from_u64_pair(0, number)),
            index: 0,
        },
        name: PartitionName {
            topic: format!("topic{number}").into(),
            index: 0,
        },
        config: config.into(),
        internal: false,
    }
}
