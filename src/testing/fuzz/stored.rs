//! What the disk and the other nodes give back. It goes through recovery, and whatever opens is
//! then read, swept, saved and opened again.

use bytes::Bytes;
use futures_lite::future::block_on;

use super::Target;
use super::disk::{self, Files, MemoryDisk};
use super::in_memory::{KEY, SEGMENT, encoded, frames_of, open, path};
use super::produced::batch_of;
use crate::lifetime::{Cleaning, Expiry, OffsetSet, Rules, TtlCursor};
use crate::model::{Codec, FormatLevel, KeepRules, Offset, Period, Producer, TtlRules};
use crate::partition::entry::{self, Command};
use crate::partition::{FetchQuery, Partition, TimeQuery};
use crate::record::{self, Batch, BatchBuilder};
use crate::replication::{CatchUp, Envelope, Note, Outbox};
use crate::storage::{Frame, FrameHeader};

/// Two bytes that say how much has sound CRCs, then the frames of a log without a checkpoint.
pub const FRAMES: Target = Target {
    run: |input| {
        input.split_first_chunk().is_some_and(|(sealed, frames)| {
            let file = disk::segment_file(frames, u16::from_le_bytes(*sealed).into());
            serve(Files::from([(path(SEGMENT), file)]))
        })
    },
    samples: || {
        let sample = |frames: Vec<Frame>| [&[0xff; 2][..], &encoded(&frames)].concat();
        [sample_frames(), second_format_frames()].map(sample).into()
    },
};

/// A manifest and then a state, for a log that has more frames than they cover.
pub const CHECKPOINT: Target = Target {
    run: |input| {
        let mut files = CHECKPOINTED.with(Files::clone);
        files.insert(path("checkpoint"), disk::checkpoint_file(input));
        serve(files)
    },
    samples: || CHECKPOINTED.with(|it| vec![disk::checkpoint_content(&it[&path("checkpoint")])]),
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
        let segment = |frames| disk::segment_file(&encoded(frames), usize::MAX);
        let disk = MemoryDisk::holding([(path(SEGMENT), segment(&frames[..9]))].into());
        let partition = open(&disk).await.expect("the sample");
        partition.save().await.expect("a checkpoint");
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

/// Each kind of entry. The first nine leave one transaction aborted and one open.
pub fn sample_frames() -> Vec<Frame> {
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
    frames_of([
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
    ])
}

/// Each kind of entry that the second format adds. The first two are a mirror's.
pub fn second_format_frames() -> Vec<Frame> {
    let marked = |name, value| {
        Ok(batch_of(
            Codec::None,
            &[("a", &[]), ("b", &[(name, value)])],
        ))
    };
    let set = |offset| {
        let mut set = OffsetSet::default();
        set.insert(Offset(offset));
        set
    };
    let keep = KeepRules::parse(Some("a:first/10m"), Some("key")).expect("rules");
    let rules = keep.map(|keep| Rules {
        keep,
        lagged: false,
    });
    let (level, source) = (FormatLevel::SECOND, KEY.topic.0);
    let cursor = TtlCursor {
        offset: Offset(5),
        append_ms: 7,
    };
    let mut frames = frames_of([
        marked("h", "gap"),
        marked("h", "placed"),
        Err(Command::RaiseFormatLevel { level }),
        Err(Command::IndexKeys),
        Err(Command::SetTtl {
            rules: TtlRules::parse(Some("a:1h,*:never"), Some("key")).expect("rules"),
            version: 3,
        }),
        Err(Command::SetRules { rules, version: 3 }),
        marked("whittle.ttl", "15m"),
        marked("whittle.ttl", "1s"),
        Err(Command::Expire(Expiry {
            below: Offset(1),
            ended: set(7),
            cursor: Period::parse("1h").ok().zip(Some(cursor)),
        })),
        Err(Command::Forget(set(2))),
        Err(Command::Erase { below: Offset(3) }),
    ]);
    let batch = Batch::parse(batch_of(Codec::None, &[("a", &[][..]); 2])).expect("a batch");
    let unfilled = |frame: &Frame| FrameHeader {
        record_count: 0,
        ..frame.header
    };
    frames[0] = entry::gap_frame(unfilled(&frames[0]), source);
    frames[1] = entry::placed_frame(frames[1].header, &batch, (source, &OffsetSet::default()));
    frames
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
            max_batch_bytes: usize::MAX,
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
        if partition.sweep_all().await.is_ok()
            && let Some(again) = open(&disk).await
        {
            assert_eq!(again.marks(), partition.marks());
            read(&again).await;
        }
        true
    })
}
