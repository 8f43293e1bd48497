//! Reads back what a mirror has written, and compares it with what it read.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::copy::Track;
use crate::lifetime::is_marker_header;
use crate::model::{Offset, PartitionName};
use crate::record::{Batch, BatchError, MAX_INFLATED_BYTES, Record};
use crate::tools::client::{Client, Edge, Reader};
use crate::tools::output::Progress;

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub records: u64,
    checksum: u64,
}

/// Of all that a mirror keeps of a record.
fn checksum_of(record: &Record, scratch: &mut Vec<u8>) -> u32 {
    scratch.clear();
    scratch.extend(
        [record.offset.0, record.timestamp]
            .map(i64::to_le_bytes)
            .as_flattened(),
    );
    let headers = record.headers().filter(|it| !is_marker_header(it.0));
    let headers = headers.flat_map(|(name, value)| [Some(name), value]);
    for field in [record.key, record.value].into_iter().chain(headers) {
        scratch.extend(field.map_or(-1, |it| it.len() as i32).to_le_bytes());
        scratch.extend(field.unwrap_or_default());
    }
    crc32c::crc32c(scratch)
}

fn each_checksum(
    batch: &Batch,
    offsets: &Range<Offset>,
    mut visit: impl FnMut(Offset, u32),
) -> Result<(), BatchError> {
    let mut scratch = Vec::new();
    for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
        let record = record?;
        if offsets.contains(&record.offset) {
            visit(record.offset, checksum_of(&record, &mut scratch));
        }
    }
    Ok(())
}

impl Tally {
    pub fn add(&mut self, batch: &Batch, offsets: &Range<Offset>) -> Result<(), BatchError> {
        each_checksum(batch, offsets, |_, checksum| {
            self.records += 1;
            self.checksum = self.checksum.wrapping_add(checksum.into());
        })
    }
}

/// Gives how many of the records have ended on the target since they were placed.
pub fn verify(
    source: &Client,
    target: &mut Client,
    tracks: &BTreeMap<PartitionName, Track>,
    progress: &mut Progress,
) -> Result<u64> {
    let written = tracks.iter().filter(|(_, it)| it.end > it.begun_at);
    let mut found = BTreeMap::from_iter(written.clone().map(|(name, _)| (name, Tally::default())));
    let mut reader = Reader::new(target.sibling(), false);
    reader.assign(
        written
            .map(|(name, it)| (name.clone(), it.begun_at))
            .collect(),
    );
    while !reader.is_empty() {
        for fetched in reader.poll(POLL).context("cannot read the copy back")? {
            let (name, end) = (&fetched.partition, tracks[&fetched.partition].end);
            let tally = found
                .get_mut(name)
                .context("the target sent another partition")?;
            (fetched.batches.iter())
                .try_for_each(|batch| tally.add(batch, &(fetched.from..end)))?;
            if fetched.next >= end.min(fetched.end) {
                reader.unassign(name);
            }
        }
        progress.show(|| {
            format!(
                "{} record(s) verified",
                found.values().map(|it| it.records).sum::<u64>()
            )
        });
    }
    let mut ended = 0;
    for (name, tally) in found
        .into_iter()
        .filter(|(name, it)| tracks[name].written != *it)
    {
        let track = &tracks[name];
        let (has, wrote) = (tally.records, track.written.records);
        ensure!(
            has < wrote && may_have_ended(target, name, track)?,
            "{name} differs from the source: {wrote} record(s) were written, and {has} with another checksum read back"
        );
        compare(source, target, name, track.begun_at..track.end)?;
        ended += wrote - has;
    }
    Ok(ended)
}

fn may_have_ended(target: &mut Client, name: &PartitionName, track: &Track) -> Result<bool> {
    let configs = target.configs(&name.topic)?;
    let value = |config: &str| {
        configs
            .get(config)
            .and_then(|it| it.value.as_deref())
            .unwrap_or_default()
    };
    let starts = target.offsets(&name.topic, Edge::LogStart)?;
    Ok(starts
        .get(name.index as usize)
        .is_some_and(|&start| start > track.begun_at)
        || value("cleanup.policy").contains("compact")
        || !(value("whittle.keep").is_empty() && value("whittle.ttl").is_empty()))
}

/// Record by record, where both still have it.
fn compare(
    source: &Client,
    target: &Client,
    name: &PartitionName,
    offsets: Range<Offset>,
) -> Result<()> {
    let [mut theirs, mut ours] =
        [source, target].map(|it| Checksums::new(it, name, offsets.clone()));
    let mut original = theirs.next()?;
    while let Some((offset, checksum)) = ours.next()? {
        while original.is_some_and(|it| it.0 < offset) {
            original = theirs.next()?;
        }
        ensure!(
            original.is_none_or(|it| it.0 > offset || it.1 == checksum),
            "{name} differs from the source at offset {offset}"
        );
    }
    Ok(())
}

struct Checksums {
    reader: Reader,
    end: Offset,
    ready: VecDeque<(Offset, u32)>,
}

impl Checksums {
    fn new(client: &Client, name: &PartitionName, offsets: Range<Offset>) -> Self {
        let mut reader = Reader::new(client.sibling(), true);
        reader.assign([(name.clone(), offsets.start)].into());
        Self {
            reader,
            end: offsets.end,
            ready: VecDeque::new(),
        }
    }

    fn next(&mut self) -> Result<Option<(Offset, u32)>> {
        while self.ready.is_empty() && !self.reader.is_empty() {
            for fetched in self.reader.poll(POLL)? {
                for batch in &fetched.batches {
                    each_checksum(batch, &(fetched.from..self.end), |offset, it| {
                        self.ready.push_back((offset, it))
                    })?;
                }
                if fetched.next >= self.end.min(fetched.end) {
                    self.reader.unassign(&fetched.partition);
                }
            }
        }
        Ok(self.ready.pop_front())
    }
}
