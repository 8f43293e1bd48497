//! What the disk and the other nodes give back. It goes through recovery, and whatever opens is
//! then read, swept, saved and opened again.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::block_on;
use futures_util::future::LocalBoxFuture;

use super::Target;
use super::produced::{batch_of, name, prepared};
use crate::lifetime::{Cleaning, Rules};
use crate::model::{Codec, KeepRules, LogConfig, Offset, PartitionKey, Producer, TopicId};
use crate::partition::entry::{self, Command};
use crate::partition::handle::directory_name;
use crate::partition::shared::Shared;
use crate::partition::{FetchQuery, Partition, PartitionSpec, Resources, TimeQuery};
use crate::record::{self, Batch, BatchBuilder};
use crate::replication::{CatchUp, Envelope, Note, Outbox};
use crate::runtime::Scheduler;
use crate::storage::fuzz::{self, Files, MemoryDisk};
use crate::storage::{Frame, FrameHeader, Tip};

const KEY: PartitionKey = PartitionKey {
    topic: TopicId(uuid::Uuid::from_u128(9)),
    index: 0,
};
const SEGMENT: &str = "00000000000000000001-0.seg";

/// Two bytes that say how much has sound CRCs, then the frames of a log without a checkpoint.
pub const FRAMES: Target = Target {
    run: |input| {
        input.split_first_chunk().is_some_and(|(sealed, frames)| {
            let file = fuzz::segment_file(frames, u16::from_le_bytes(*sealed).into());
            serve(Files::from([(path(SEGMENT), file)]))
        })
    },
    samples: || vec![[&[0xff; 2][..], &encoded(&sample_frames())].concat()],
};

/// A manifest and then a state, for a log that has more frames than they cover.
pub const CHECKPOINT: Target = Target {
    run: |input| {
        let mut files = CHECKPOINTED.with(Files::clone);
        files.insert(path("checkpoint"), fuzz::checkpoint_file(input));
        serve(files)
    },
    samples: || CHECKPOINTED.with(|it| vec![fuzz::checkpoint_content(&it[&path("checkpoint")])]),
};

/// A message between replicas, without its length.
pub const ENVELOPE: Target = Target {
    run: |input| {
        Envelope::decode(Bytes::copy_from_slice(input)).is_ok_and(|envelope| {
            let again = Envelope::decode(sent(&envelope).into()).expect("our own envelope");
            assert_eq!(format!("{again:?}"), format!("{envelope:?}"));
            true
        })
    },
    samples: || {
        let (key, note) = (KEY, Note::CatchUp(CatchUp::Pull(Default::default())));
        let frames = sample_frames()[..2].to_vec();
        vec![sent(&Envelope { key, note, frames })]
    },
};

thread_local! {
    static CHECKPOINTED: Files = block_on(async {
        let frames = sample_frames();
        let segment = |frames| fuzz::segment_file(&encoded(frames), usize::MAX);
        let disk = MemoryDisk::holding([(path(SEGMENT), segment(&frames[..9]))].into());
        let partition = open(&disk).await.expect("the sample");
        partition.checkpoint().await.expect("a checkpoint");
        let mut files = disk.files();
        files.insert(path(SEGMENT), segment(&frames));
        files
    });
}

fn sent(envelope: &Envelope) -> Vec<u8> {
    let mut outbox = Outbox::default();
    outbox.push(envelope);
    outbox.take().concat().split_off(4)
}

fn path(name: &str) -> PathBuf {
    PathBuf::from("/").join(directory_name(KEY)).join(name)
}

fn encoded(frames: &[Frame]) -> Vec<u8> {
    let encode = |frame: &Frame| [&frame.header.encode(0)[..], &frame.head, &frame.body].concat();
    frames.iter().flat_map(encode).collect()
}

/// Each kind of entry. The first nine leave one transaction aborted and one open.
fn sample_frames() -> Vec<Frame> {
    let mut frames: Vec<Frame> = Vec::new();
    let mut add = |step: Result<Bytes, Command>| {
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
                let (batch, markers) = match prepared(bytes.clone(), &LogConfig::default()) {
                    Some(prepared) => (prepared.batch, prepared.markers),
                    None => (Batch::parse(bytes).expect("a control batch"), Vec::new()),
                };
                header.offset_count = batch.header.record_count as u32;
                entry::batch_frame(header, &batch, &markers)
            }
            Err(command) => entry::command_frame(header, &command),
        });
    };
    let producer = |id| Producer { id, epoch: 0 };
    let in_transaction = |id| {
        let mut batch = BatchBuilder::new(Codec::None);
        batch.producer(producer(id), 0);
        batch.transactional();
        batch.push(5, Some(b"b"), None, &[]);
        Ok(batch.finish().expect("a batch"))
    };
    let marked = |name, value| Ok(batch_of(Codec::None, &[("a", &[(name, value)])]));
    let keep = KeepRules::parse(Some("a:2,*:first"), Some("key")).expect("rules");
    let rules = keep.map(|keep| Rules { keep, lagged: true });
    let mut cleaning = Cleaning::default();
    cleaning.ended.insert(Offset(3));
    cleaning.clean_below = Some(Offset(4));
    let (first, second) = (Offset(1), Offset(2));
    for step in [
        Err(Command::SetRules { rules, version: 0 }),
        Ok(batch_of(Codec::Lz4, &[("a", &[][..]); 4])),
        Ok(batch_of(Codec::None, &[("b", &[][..]); 2])),
        Err(Command::BeginTransaction {
            producer: producer(1),
            coordinator_epoch: 0,
        }),
        in_transaction(1),
        Ok(record::transaction_end(producer(1), false, 0, 5)),
        Err(Command::Clean(cleaning)),
        in_transaction(2),
        marked("whittle.delete", "1,self"),
        Ok(record::transaction_end(producer(2), true, 0, 5)),
        marked("whittle.purge.key.keep", "2"),
        marked("whittle.purge.before", "1"),
        Err(Command::Mature { below: Offset(9) }),
        Err(Command::DeleteRecords { before: first }),
        Err(Command::RetainFrom { start: second }),
        Err(Command::ExpireTombstones { below: second }),
        Err(Command::ExpireProducers { idle_since_ms: 6 }),
    ] {
        add(step);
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

async fn open(disk: &Rc<MemoryDisk>) -> Option<Rc<Partition>> {
    let shared = Shared::new(Resources {
        scheduler: Rc::new(Still),
        disk: disk.clone(),
        root: "/".into(),
        cache_bytes: 1 << 20,
        key_bytes: 16 << 20,
        min_free_bytes: 0,
        max_producers: 1000,
    });
    let spec = PartitionSpec {
        key: KEY,
        name: name(),
        config: Arc::default(),
        internal: false,
    };
    Partition::open(shared, &spec, None).await.ok()
}

/// Errors are the right answer to much of what is stored here. Only a panic is wrong.
async fn read(partition: &Partition) {
    partition.status();
    partition.producers();
    for committed_only in [false, true] {
        let query = FetchQuery {
            offset: partition.marks().log_start,
            max_bytes: 1 << 20,
            at_least_one: true,
            committed_only,
        };
        partition.fetch(query).await.ok();
    }
    let latest = partition.offset_at_time(TimeQuery::Latest, false);
    latest.await.ok();
}

/// Says whether the partition opens.
fn serve(files: Files) -> bool {
    let disk = MemoryDisk::holding(files);
    block_on(async {
        let Some(partition) = open(&disk).await else {
            return false;
        };
        read(&partition).await;
        partition.log.seal().await;
        if partition.sweep(partition.segment_loads()).await.is_ok()
            && let Some(again) = open(&disk).await
        {
            assert_eq!(again.marks(), partition.marks());
            read(&again).await;
        }
        true
    })
}
