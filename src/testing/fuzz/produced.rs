//! What clients send: batches, markers and rules.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::Target;
use crate::lifetime::{
    DigestSeed, Horizon, Lifetimes, Marker, Need, Rules, Settling, is_marker_header,
};
use crate::model::{Codec, Keep, LogConfig, Offset, PartitionName, Period, TopicConfig, TtlRules};
use crate::partition::{BatchValidator, Prepared, prepare};
use crate::record::{Batch, BatchBuilder, BatchHeader, BatchLimits, Edit, Record};
use crate::storage::blob;

const INFLATED_BYTES: usize = 1 << 20;

/// A byte that chooses the topic's config, then a batch. Its length and CRC are made to match.
pub const BATCH: Target = Target {
    run: |input| batch(input).is_some(),
    samples: || {
        let sample = |codec: Codec| {
            let marker = [("whittle.delete", "0,self"), ("type", "a")];
            let batch = batch_of(codec, &[("a", &[]), ("b", &marker), ("a", &marker[1..])]);
            [&[codec as u8 * 9][..], &batch].concat()
        };
        Codec::ALL.map(sample).into()
    },
};

/// Lines of `NAME=VALUE`, which are the headers of one record.
pub const MARKERS: Target = Target {
    run: |input| markers(input).is_some(),
    samples: || {
        let samples = [
            &b"whittle.purge.before=t-0@7"[..],
            b"whittle.purge.key.before= \"SELF\"\nwhittle.purge.key.keep=2",
            b"whittle.delete=t-0@3,5-9, 12-self\nother=x",
            b"whittle.expect.key.last=t-0@18\nwhittle.expect.last=none\nwhittle.ttl=15m",
            b"Whittle.Purge.Before=\0\0\0\0\0\0\0\x05",
        ];
        samples.map(Vec::from).into()
    },
};

/// A line for `whittle.keep`, one for `whittle.keep.by`, and one of `KEY=TYPE` for each record.
pub const RULES: Target = Target {
    run: |input| rules(input).is_some(),
    samples: || {
        let rules = [
            "first\nkey",
            "2\nheader:type",
            "A:first/10m,*:first/500\nkey,header:type",
            "[A:2, \"B\":first, a:b:all, *:1]\n[key, header:type]",
        ];
        let records = "k=A\nk=A\nj=B\nk=A\nj=B\nk=a:b\nk=a:b\nk=C\nk=C";
        rules.map(|it| format!("{it}\n{records}").into()).into()
    },
};

/// A line for `whittle.ttl`, and one for `whittle.keep.by`.
pub const TIMES: Target = Target {
    run: |input| times(input).is_some(),
    samples: || {
        let samples = ["30d\n", "Beat:1h, \"Paid\":never,*:500 ms\nheader:type"];
        samples.map(Vec::from).into()
    },
};

pub fn name() -> PartitionName {
    PartitionName {
        topic: "t".into(),
        index: 0,
    }
}

/// Records with these keys and headers.
pub fn batch_of(codec: Codec, records: &[(&str, &[(&str, &str)])]) -> Bytes {
    let mut batch = BatchBuilder::new(codec);
    for (key, headers) in records {
        let headers = headers.iter().map(|(name, value)| (name, value.as_bytes()));
        let headers = Vec::from_iter(headers.map(|(name, value)| (name.as_bytes(), Some(value))));
        batch.push(5, Some(key.as_bytes()), Some(b"vvvvvvvvvvvv"), &headers);
    }
    batch.finish().expect("a batch")
}

pub fn prepared(batch: Bytes, config: &LogConfig) -> Option<Prepared> {
    let validator = BatchValidator {
        name: &name(),
        partition_count: 1,
        config,
        internal: false,
        may_delete: true,
        now_ms: 1 << 40,
        limits: BatchLimits::inflated(INFLATED_BYTES),
    };
    prepare(batch, &validator).ok()
}

/// What a consumer would see of each record, less its timestamp and its markers.
fn contents(batch: &Batch) -> Vec<String> {
    let show = |record: Record| {
        let headers = Vec::from_iter(record.headers().filter(|h| !is_marker_header(h.0)));
        let place = record.offset - batch.header.base_offset;
        format!("{place} {:?} {:?} {headers:?}", record.key, record.value)
    };
    let records = batch.records(INFLATED_BYTES).expect("checked records");
    let records = records.iter().map(|it| it.expect("a checked record"));
    records.map(show).collect()
}

fn batch(input: &[u8]) -> Option<()> {
    let (&choice, batch) = input.split_first()?;
    let mut sent = batch.to_vec();
    let crc = crc32c::crc32c(batch.get(BatchHeader::UNCHECKED_SIZE..)?);
    sent[..8].fill(0);
    sent[8..12].copy_from_slice(&(batch.len() as u32 - 12).to_be_bytes());
    sent[17..21].copy_from_slice(&crc.to_be_bytes());
    let config = LogConfig {
        compression: Codec::from_id(u16::from(choice >> 3 & 7)),
        log_append_time: choice & 1 != 0,
        compact: choice & 2 != 0,
        ..LogConfig::default()
    };
    let sent = Bytes::from(sent);
    let stored = prepared(sent.clone(), &config)?.batch().clone();
    assert_eq!(stored.verify_crc(), Ok(()));
    let mut expected = contents(&Batch::parse(sent).expect("a checked batch"));
    assert_eq!(contents(&stored), expected);

    let edit = |record: &Record| match record.offset.0 {
        0 => Edit::Drop,
        _ => Edit::Keep,
    };
    let records = stored.records(INFLATED_BYTES).expect("checked records");
    let survivors = records.rewrite(stored.header.codec, edit);
    let survivors = survivors.expect("a rewritten batch");
    expected.remove(0);
    assert_eq!(survivors.map_or(Vec::new(), |it| contents(&it)), expected);
    Some(())
}

fn pair(line: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut parts = line.splitn(2, |&byte| byte == b'=');
    (parts.next().unwrap_or_default(), parts.next())
}

/// Runs the batch, from offset 0, through the fold. Says which records then live.
fn survivors(mut fold: Lifetimes, prepared: &Prepared) -> Vec<bool> {
    let records = prepared.batch().records(0).expect("checked records");
    let records = records.iter().map(|it| it.expect("a checked record"));
    let keyed = Vec::from_iter(records.map(|record| fold.classify(&record)));
    let mut run = Settling::new((Offset(0), 0), &keyed, prepared.markers(), false);
    // All is in memory, since nothing is spilled.
    while let Err(need) = fold.settle(&mut run) {
        let (table, liveness) = fold.table();
        match need {
            Need::List(digest) => table.load(digest, &[], liveness),
            Need::Places => {
                let span = table.take_unplaced().span();
                span.into_iter().for_each(|it| table.place_everywhere(it));
            }
            Need::Chunk(..) => unreachable!("no chunk has been let go of"),
            // The whole batch is younger than any window.
            Need::Horizon(window, time_ms) => {
                let (offset, times_ms) = (Offset(0), time_ms..0);
                fold.note_horizon(window, Horizon { offset, times_ms });
            }
            Need::Pause => {}
        }
    }
    let offsets = (0..prepared.header().record_count).map(|n| Offset(n.into()));
    offsets.map(|it| fold.liveness().is_live(it)).collect()
}

fn markers(input: &[u8]) -> Option<()> {
    let carried = |lines: &[u8]| {
        let mut batch = BatchBuilder::new(Codec::None);
        (0..20).for_each(|n| batch.push(5, Some(&[n % 2]), Some(b"v"), &[]));
        let headers = Vec::from_iter(lines.split(|&byte| byte == b'\n').map(pair));
        batch.push(5, Some(&[0]), Some(b"v"), &headers);
        prepared(batch.finish().ok()?, &LogConfig::default())
    };
    let prepared = carried(input)?;
    prepared.check_at(Offset(0), &name()).ok()?;
    let printed = Vec::from_iter(prepared.markers().iter().map(Marker::to_string));
    let again = carried(printed.join("\n").as_bytes()).expect("printed markers");
    assert_eq!(again.markers(), prepared.markers());

    let mut fold = Lifetimes::new(DigestSeed(1, 2));
    fold.enable_key_markers();
    for (offset, is_live) in (0..).map(Offset).zip(survivors(fold, &prepared)) {
        let spanning = prepared.markers().iter();
        let mut spanning = spanning.filter(|marker| marker.span(Offset(0)).contains(&offset));
        match is_live {
            true => assert!(spanning.all(Marker::is_about_key)),
            false => assert!(spanning.any(|it| !it.is_about_key() || offset.0 % 2 == 0)),
        }
    }
    Some(())
}

fn rules(input: &[u8]) -> Option<()> {
    let (mut lines, mut config) = (str::from_utf8(input).ok()?.split('\n'), TopicConfig::new());
    for name in ["whittle.keep", "whittle.keep.by"] {
        config.set(name, lines.next()?).ok()?;
        let mut again = config.clone();
        assert_eq!(again.set(name, config.get(name)?), Ok(()));
        assert_eq!(again, config);
    }
    let config = config.resolve(&TopicConfig::new()).ok()?;
    let rules = Rules::of(&config)?;
    let stored = blob::serialize(&rules, Vec::new());
    assert_eq!(postcard::from_bytes(&stored).as_ref(), Ok(&rules));

    let (by, mut batch) = (&rules.keep.by, BatchBuilder::new(Codec::None));
    let header = by.header.as_deref().unwrap_or("type").as_bytes();
    let (mut expected, mut groups) = (Vec::new(), BTreeMap::<_, Vec<usize>>::new());
    for (key, kind) in lines.filter_map(|line| line.split_once('=')) {
        let headers = [(header, Some(kind.as_bytes()))];
        batch.push(5, Some(key.as_bytes()), Some(b"v"), &headers);
        let unquoted = kind.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
        let kind = by.header.as_ref().map_or(key, |_| unquoted.unwrap_or(kind));
        let members = groups.entry((by.key.then_some(key), kind)).or_default();
        members.push(expected.len());
        expected.push(true);
        match rules.keep.for_type(kind.as_bytes()) {
            Keep::First | Keep::FirstWithin(_) if members.len() > 1 => {
                expected[members.remove(1)] = false
            }
            Keep::Newest(n) if members.len() > n.get() as usize => {
                expected[members.remove(0)] = false;
            }
            _ => {}
        }
    }
    let prepared = prepared(batch.finish().ok()?, &config)?;
    let mut fold = Lifetimes::new(DigestSeed(1, 2));
    fold.set_rules(Some(rules));
    assert_eq!(survivors(fold, &prepared), expected);
    Some(())
}

fn times(input: &[u8]) -> Option<()> {
    let (ttl, by) = str::from_utf8(input).ok()?.split_once('\n')?;
    let rules = TtlRules::parse(Some(ttl), Some(by)).ok()??;
    let stored = blob::serialize(&rules, Vec::new());
    assert_eq!(postcard::from_bytes(&stored).as_ref(), Ok(&rules));
    assert!(!rules.may_shorten(Some(&rules)));
    for period in rules.periods() {
        assert_eq!(Period::parse(&period.to_string()), Ok(period));
    }
    Some(())
}
