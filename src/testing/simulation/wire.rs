//! The model's records as bytes, and fetched bytes as a client reads them.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;

use super::model::{Mark, Sent, Standing, Stored};
use crate::model::{Codec, Producer};
use crate::partition::Fetched;
use crate::record::{self, Batch, BatchBuilder, MAX_INFLATED_BYTES};

/// Starts a record's id, wherever that stands in its bytes.
const ID_PREFIX: &str = "<record ";
pub const TYPE_HEADER: &str = "type";

/// All that a consumer learns of one record.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delivered {
    pub timestamp: i64,
    /// Set for a commit (`true`) or abort record, of which nothing more is read.
    pub control: Option<bool>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Delivered {
    pub fn expected(record: &Stored) -> Self {
        match record.standing {
            Standing::Control(commit) => Self::control(record.sent.timestamp, commit),
            _ => Self::of(&record.sent),
        }
    }

    fn control(timestamp: i64, commit: bool) -> Self {
        Self {
            timestamp,
            control: Some(commit),
            ..Self::default()
        }
    }

    fn of(sent: &Sent) -> Self {
        let id = format!("{ID_PREFIX}{}>", sent.id).into_bytes();
        let value = |padding| [&id[..], &vec![b'.'; padding]].concat();
        let kind = sent.kind.map(|kind| (TYPE_HEADER.into(), name(kind)));
        Self {
            timestamp: sent.timestamp,
            control: None,
            key: sent.key.map(name),
            value: sent.padding.map(value),
            headers: kind
                .into_iter()
                .chain([("id".into(), id.clone())])
                .collect(),
        }
    }
}

/// Of a key or a type.
fn name(number: usize) -> Vec<u8> {
    format!("n{number}").into_bytes()
}

/// The ids of the records whose value or headers stand in a file uncompressed.
pub fn ids_in(file: &[u8]) -> impl Iterator<Item = u64> {
    memchr::memmem::find_iter(file, ID_PREFIX).filter_map(|at| {
        let rest = &file[at + ID_PREFIX.len()..];
        let end = rest.iter().position(|&byte| byte == b'>')?;
        str::from_utf8(&rest[..end]).ok()?.parse().ok()
    })
}

/// Who sends a batch: the producer, the first sequence number, and whether it is in a transaction.
pub type Sender = (Producer, i32, bool);

/// A batch that is meant to land at offset `base`.
pub fn encode(records: &[Rc<Sent>], base: usize, codec: Codec, sender: Option<Sender>) -> Bytes {
    let mut batch = BatchBuilder::new(codec);
    if let Some((producer, sequence, is_transactional)) = sender {
        batch.producer(producer, sequence);
        if is_transactional {
            batch.transactional();
        }
    }
    for (own, sent) in (base..).zip(records) {
        let place = |offset: usize| match offset == own && sent.id % 2 == 0 {
            true => "self".to_owned(),
            false => offset.to_string(),
        };
        let mut record = Delivered::of(sent);
        for &mark in &sent.marks {
            let (header, value) = match mark {
                Mark::PurgeBefore(offset) => ("whittle.purge.before", place(offset)),
                Mark::PurgeKeyBefore(offset) => ("whittle.purge.key.before", place(offset)),
                Mark::KeepOfKey(count) => ("whittle.purge.key.keep", count.to_string()),
                Mark::Delete(a, b) => ("whittle.delete", format!("{}-{}", place(a), place(b))),
            };
            record.headers.push((header.into(), value.into()));
        }
        let expectation = sent.expectation.map(|it| {
            let name =
                ["whittle.expect.last", "whittle.expect.key.last"][usize::from(it.is_of_key)];
            (name, it.last.map_or("none".into(), |it| it.to_string()))
        });
        let ttl = sent.ttl_ms.map(|it| ("whittle.ttl", it.to_string()));
        for (header, value) in expectation.into_iter().chain(ttl) {
            record.headers.push((header.into(), value.into()));
        }
        let headers = record.headers.iter();
        let headers: Vec<_> = headers.map(|(n, v)| (&n[..], Some(&v[..]))).collect();
        let (key, value) = (record.key.as_deref(), record.value.as_deref());
        batch.push(sent.timestamp, key, value, &headers);
    }
    batch.finish().expect("a batch")
}

/// One response, read as a Kafka client reads it.
#[derive(Clone, Debug)]
pub struct Reading {
    /// With their offsets. Some may lie below the offset asked for.
    pub records: Vec<(usize, Delivered)>,
    /// Where the client fetches next.
    pub next: usize,
}

/// Also fails on any response whose shape the contract rules out.
pub fn decode(fetched: &Fetched, from: usize, committed_only: bool) -> Reading {
    let limit = fetched.marks.limit(committed_only);
    let (mut records, mut next) = (Vec::new(), from);
    let (mut announced, mut aborting) = (fetched.aborted.clone(), BTreeSet::new());
    for bytes in &fetched.batches {
        let batch = Batch::parse(bytes.clone()).expect("a batch");
        batch.verify_crc().expect("a batch that matches its CRC");
        let (header, last) = (batch.header, batch.header.last_offset());
        assert!(last.0 >= next as i64, "a batch lies wholly below {next}");
        assert!(last < limit, "a batch ends at {last}, past the watermark");
        next = last.0 as usize + 1;
        let begun = announced.extract_if(.., |&mut (_, first)| first <= last);
        aborting.extend(begun.map(|(producer, _)| producer));

        let all = batch.records(MAX_INFLATED_BYTES).expect("records");
        let all: Vec<_> = all.iter().map(|record| record.expect("a record")).collect();
        let ends_at = all.last().map(|record| record.offset);
        assert_eq!(ends_at, Some(last), "a batch ends at its last survivor");
        for record in all {
            let delivered = match record::control_outcome(&record).filter(|_| header.control) {
                Some(commit) => {
                    aborting.remove(&header.producer_id);
                    Delivered::control(record.timestamp, commit)
                }
                None if header.control => {
                    assert_eq!(last + 1, limit, "only a gap at the end is filled");
                    assert_eq!((header.producer_id, header.transactional), (-1, false));
                    continue;
                }
                None if header.transactional && aborting.contains(&header.producer_id) => continue,
                None => Delivered {
                    timestamp: record.timestamp,
                    control: None,
                    key: record.key.map(<[u8]>::to_vec),
                    value: record.value.map(<[u8]>::to_vec),
                    headers: (record.headers())
                        .map(|(name, value)| (name.into(), value.unwrap_or_default().into()))
                        .collect(),
                },
            };
            records.push((record.offset.0 as usize, delivered));
        }
    }
    Reading { records, next }
}
