//! Reads the source on one thread, and places what it finds on another.

use std::collections::BTreeMap;
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use uuid::Uuid;

use super::verify::Tally;
use crate::model::{Offset, PartitionName};
use crate::protocol::Placement;
use crate::record::{Batch, BatchBuilder, BatchHeader, MAX_INFLATED_BYTES};
use crate::tools::client::{Client, Fetched, Reader};

const POLL: Duration = Duration::from_millis(250);

/// One partition's progress.
#[derive(Clone, Default)]
pub struct Track {
    source: Uuid,
    /// Where the target's log ended when this run began, and where it ends now.
    pub begun_at: Offset,
    pub end: Offset,
    log_start: Offset,
    pub source_end: Offset,
    pub stop_at: Option<Offset>,
    pub written: Tally,
    pub copied_bytes: u64,
    pub dropped_headers: u64,
}

/// Asks the target how far the partitions have come. It refuses one that someone else has written to.
pub fn resume(
    target: &mut Client,
    source: Uuid,
    names: Vec<PartitionName>,
) -> Result<Vec<(PartitionName, Track)>> {
    let blank = Track {
        source,
        ..Track::default()
    };
    let questions = Vec::from_iter(
        names
            .iter()
            .map(|name| blank.placement(name, Offset(0), Bytes::new())),
    );
    let track = |end| Track {
        begun_at: end,
        end,
        ..blank.clone()
    };
    let tracks = target
        .place(&questions)?
        .into_iter()
        .map(|it| track(it.log_end));
    Ok(names.into_iter().zip(tracks).collect())
}

impl Track {
    fn placement(&self, name: &PartitionName, end: Offset, batches: Bytes) -> Placement {
        Placement {
            topic: name.topic.to_string(),
            partition: name.index,
            source: self.source,
            from: self.end,
            end,
            batches,
            log_start: self.log_start,
        }
    }

    /// Moves on over what was fetched. `None` if that brings nothing new.
    fn advance(&mut self, fetched: Fetched) -> Result<Option<Placement>> {
        let wanted = self.end
            ..fetched
                .next
                .min(self.stop_at.unwrap_or(fetched.next))
                .max(self.end);
        let mut bytes = Vec::new();
        for batch in &fetched.batches {
            self.written.add(batch, &wanted)?;
            let header = &batch.header;
            match wanted.start <= header.base_offset && header.last_offset() < wanted.end {
                true => bytes.extend_from_slice(&batch.bytes),
                false => put_part(&mut bytes, batch, &wanted)?,
            }
        }
        self.source_end = self.stop_at.unwrap_or(fetched.end);
        let log_start = fetched.log_start.min(wanted.end).max(self.log_start);
        let has_moved = std::mem::replace(&mut self.log_start, log_start) < log_start;
        self.copied_bytes += bytes.len() as u64;
        let placement = self.placement(&fetched.partition, wanted.end, bytes.into());
        self.end = wanted.end;
        Ok((has_moved || !wanted.is_empty()).then_some(placement))
    }
}

/// Adds the records of a batch that are among these offsets, as a batch for each run of them.
fn put_part(out: &mut Vec<u8>, batch: &Batch, wanted: &std::ops::Range<Offset>) -> Result<()> {
    let records = batch.records(MAX_INFLATED_BYTES)?;
    let mut records = records.iter().collect::<Result<Vec<_>, _>>()?;
    records.retain(|record| wanted.contains(&record.offset));
    for run in records.chunk_by(|a, b| a.offset + 1 == b.offset) {
        let mut part = BatchBuilder::new(batch.header.codec);
        for it in run {
            part.push(
                it.timestamp,
                it.key,
                it.value,
                &Vec::from_iter(it.headers()),
            );
        }
        let part = Batch::parse(part.finish()?)?;
        let header = BatchHeader {
            base_offset: run[0].offset,
            log_append_time: batch.header.log_append_time,
            ..part.header
        };
        out.extend_from_slice(&part.with_header(header)?.bytes);
    }
    Ok(())
}

pub struct Copy<'a> {
    pub target: &'a mut Client,
    pub tracks: &'a mut BTreeMap<PartitionName, Track>,
}

/// What one round of fetches brought, and each partition's track after it.
type Round = Vec<(PartitionName, Track, Option<Placement>)>;

impl Copy<'_> {
    /// Until every partition has reached its `stop_at`, or `goes_on` says no.
    pub fn run(
        self,
        source: Client,
        goes_on: impl Fn() -> bool + Send,
        mut show: impl FnMut(&BTreeMap<PartitionName, Track>),
    ) -> Result<()> {
        let (sender, rounds) = sync_channel::<Result<Round>>(1);
        let mut ahead = self.tracks.clone();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut reader = Reader::new(source, true);
                reader.assign(
                    ahead
                        .iter()
                        .map(|(name, it)| (name.clone(), it.end))
                        .collect(),
                );
                while goes_on() && !reader.is_empty() {
                    let round = read_round(&mut reader, &mut ahead);
                    if sender.send(round).is_err() {
                        break;
                    }
                }
            });
            for round in rounds {
                let mut round = round?;
                let placements = Vec::from_iter(round.iter().filter_map(|it| it.2.clone()));
                let mut placed = self.target.place(&placements)?.into_iter();
                for (name, mut track, placement) in round.drain(..) {
                    let dropped = placement
                        .and_then(|_| placed.next())
                        .map_or(0, |it| it.dropped_headers);
                    track.dropped_headers = self.tracks[&name].dropped_headers + dropped;
                    self.tracks.insert(name, track);
                }
                show(self.tracks);
            }
            Ok(())
        })
    }
}

fn read_round(reader: &mut Reader, tracks: &mut BTreeMap<PartitionName, Track>) -> Result<Round> {
    let mut round = Vec::new();
    for fetched in reader.poll(POLL).context("cannot read the source")? {
        let name = fetched.partition.clone();
        let Some(track) = tracks.get_mut(&name) else {
            continue;
        };
        let placement = track
            .advance(fetched)
            .with_context(|| format!("cannot copy {name}"))?;
        if track.stop_at.is_some_and(|end| track.end >= end) {
            reader.unassign(&name);
        }
        round.push((name, track.clone(), placement));
    }
    Ok(round)
}
