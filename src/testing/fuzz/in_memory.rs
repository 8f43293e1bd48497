//! A partition whose files are in memory, and which does only what it is asked.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use super::disk::MemoryDisk;
use super::produced::{name, prepared};
use crate::model::{LogConfig, PartitionKey, TopicId};
use crate::partition::entry::{self, Command};
use crate::partition::{Partition, PartitionSpec, Resources, directory_name};
use crate::record::Batch;
use crate::runtime::Scheduler;
use crate::storage::{Frame, FrameHeader, Tip};

pub const KEY: PartitionKey = PartitionKey {
    topic: TopicId(uuid::Uuid::from_u128(9)),
    index: 0,
};
pub const SEGMENT: &str = "00000000000000000001-0.seg";

pub fn path(name: &str) -> PathBuf {
    PathBuf::from("/").join(directory_name(KEY)).join(name)
}

pub fn encoded(frames: &[Frame]) -> Vec<u8> {
    let encode = |frame: &Frame| [&frame.header.encode(0)[..], &frame.head, &frame.body].concat();
    frames.iter().flat_map(encode).collect()
}

/// A log of these batches and commands.
pub fn frames_of(steps: impl IntoIterator<Item = Result<Bytes, Command>>) -> Vec<Frame> {
    let mut frames: Vec<Frame> = Vec::new();
    for step in steps {
        let tip = frames.last().map(|last| Tip::after(&last.header));
        let tip = tip.unwrap_or_default();
        let mut header = FrameHeader {
            index: tip.index.next(),
            durable_index: tip.index,
            base_offset: tip.end_offset,
            append_time_ms: tip.append_time_ms + 1,
            ..FrameHeader::default()
        };
        frames.push(match step {
            Ok(bytes) => {
                let (batch, found) = match prepared(bytes.clone(), &LogConfig::default()) {
                    Some(prepared) => (prepared.batch().clone(), prepared.instructions().clone()),
                    None => (
                        Batch::parse(bytes).expect("a control batch"),
                        Default::default(),
                    ),
                };
                header.offset_count = batch.header.record_count as u32;
                entry::batch_frame(header, &batch, &found.markers, &found.ttls)
            }
            Err(command) => entry::command_frame(header, &command),
        });
    }
    frames
}

/// Runs no task in the background, and lets no time pass.
struct Still;

impl Scheduler for Still {
    fn spawn(&self, _: LocalBoxFuture<'static, ()>) {}

    fn now_ms(&self) -> i64 {
        1 << 40
    }

    fn uptime(&self) -> Duration {
        Duration::ZERO
    }

    fn sleep(&self, _: Duration) -> LocalBoxFuture<'static, ()> {
        self.pause()
    }

    fn pause(&self) -> LocalBoxFuture<'static, ()> {
        Box::pin(async {})
    }

    fn random(&self) -> u64 {
        7
    }
}

pub async fn open(disk: &Rc<MemoryDisk>) -> Option<Rc<Partition>> {
    let resources = Resources {
        scheduler: Rc::new(Still),
        disk: disk.clone(),
        root: "/".into(),
        cache_bytes: 1 << 20,
        key_bytes: 16 << 20,
        min_free_bytes: 0,
        max_producers: 1000,
    };
    let spec = PartitionSpec {
        key: KEY,
        name: name(),
        config: Arc::default(),
        internal: false,
    };
    Partition::open_alone(resources, &spec).await.ok()
}
