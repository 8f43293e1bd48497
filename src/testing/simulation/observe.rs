//! Asks a partition all that a client can ask, and holds the answers against the model.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::model::{Model, Standing, Stored};
use super::wire::{self, Delivered, Reading};
use crate::model::{ApiError, Offset};
use crate::partition::{FetchQuery, Partition, ReadError, TimeQuery};

/// The query, whether it was for committed records only, and the answer.
type Lookup = (TimeQuery, bool, Option<(Offset, i64)>);

/// A partition at one moment.
pub struct View {
    pub floor: usize,
    pub log_start: usize,
    pub high_watermark: usize,
    last_stable: usize,
    live_records: u64,
    records: BTreeMap<usize, Delivered>,
    samples: Vec<Sample>,
    lookups: Vec<Lookup>,
}

/// One fetch, and what it brought.
pub struct Sample {
    pub from: usize,
    committed_only: bool,
    pub reading: Reading,
}

impl Sample {
    pub async fn take(
        partition: &Partition,
        from: usize,
        committed_only: bool,
        max_bytes: usize,
    ) -> Result<Self, ApiError> {
        let query = FetchQuery {
            offset: Offset(from as i64),
            max_bytes,
            at_least_one: true,
            max_batch_bytes: usize::MAX,
            committed_only,
        };
        let fetched = partition.fetch(query).await?;
        let reading = wire::decode(&fetched, from, committed_only);
        let has_more = query.offset < fetched.marks.limit(committed_only);
        assert_eq!(reading.next > from, has_more, "a fetch at {from} is stuck");
        let fits = fetched.size_bytes <= max_bytes || fetched.batches.len() == 1;
        assert!(fits, "a fetch is over its limit");
        Ok(Self {
            from,
            committed_only,
            reading,
        })
    }

    /// The fetch began when the partition was as `before` or later, and ended by `after`.
    pub fn check(&self, before: &Model, after: &Model) -> Result<(), String> {
        let is_for_us = |record: &Stored| match record.standing {
            Standing::Aborted | Standing::Undecided => !self.committed_only,
            Standing::Committed | Standing::Control(_) => true,
        };
        let (from, records) = (self.from, &self.reading.records);
        for (offset, delivered) in records {
            let known = after
                .records
                .get(*offset)
                .filter(|record| is_for_us(record));
            if known.map(Delivered::expected).as_ref() != Some(delivered) {
                return Err(format!("a fetch at {from} has a wrong record at {offset}"));
            }
            if before.records.get(*offset).is_some_and(|r| !r.is_live()) {
                return Err(format!(
                    "ended offset {offset} is back, in a fetch at {from}"
                ));
            }
        }
        let is_missing = |&offset: &usize| {
            let record = &after.records[offset];
            let is_there = records.binary_search_by_key(&offset, |r| r.0).is_ok();
            record.is_live() && is_for_us(record) && !is_there
        };
        match (from..self.reading.next).find(is_missing) {
            Some(offset) => Err(format!(
                "live offset {offset} is lost, in a fetch at {from}"
            )),
            None => Ok(()),
        }
    }
}

pub fn fetch_size(rng: &mut Rng) -> usize {
    [1, 700, 20_000, 1 << 20][rng.usize(..4)]
}

impl View {
    /// Starts over whenever the cleaner ends something meanwhile.
    pub async fn take(partition: &Partition, rng: &mut Rng) -> Result<Self, ApiError> {
        loop {
            let before = partition.status();
            let view = Self::try_take(partition, rng).await;
            let after = partition.status();
            if (before.marks, before.ended_records) == (after.marks, after.ended_records) {
                return view;
            }
        }
    }

    async fn try_take(partition: &Partition, rng: &mut Rng) -> Result<Self, ApiError> {
        let status = partition.status();
        let (marks, end) = (status.marks, status.marks.log_end.0 as usize);
        let mut view = Self {
            floor: marks.log_start.0 as usize,
            log_start: marks.log_start.0 as usize,
            high_watermark: marks.high_watermark.0 as usize,
            last_stable: marks.last_stable.0 as usize,
            live_records: status.live_records,
            records: BTreeMap::new(),
            samples: Vec::new(),
            lookups: Vec::new(),
        };
        while view.floor > 0 && is_in_range(partition, view.floor - 1).await? {
            view.floor -= 1;
        }
        assert!(is_in_range(partition, end).await? && !is_in_range(partition, end + 1).await?);

        for (committed_only, limit) in [(false, view.high_watermark), (true, view.last_stable)] {
            let mut from = view.floor;
            while from < limit {
                let sample = Sample::take(partition, from, committed_only, fetch_size(rng)).await?;
                from = sample.reading.next.max(from + 1);
                if !committed_only {
                    view.records.extend(sample.reading.records.iter().cloned());
                }
                view.samples.push(sample);
            }
            let from = rng.usize(view.floor..=end);
            let sample = Sample::take(partition, from, committed_only, fetch_size(rng));
            view.samples.push(sample.await?);

            let near = rng.choice(view.records.values()).map_or(0, |r| r.timestamp);
            let time = (near + rng.i64(-1..=1)).max(0);
            for query in [TimeQuery::AtOrAfter(time), TimeQuery::Latest] {
                let found = partition.offset_at_time(query, committed_only).await?;
                view.lookups.push((query, committed_only, found));
            }
        }
        Ok(view)
    }

    pub fn has(&self, offset: usize) -> bool {
        self.records.contains_key(&offset)
    }

    /// Says how it differs from the model, if it does in any way.
    pub fn check(&self, model: &Model) -> Result<(), String> {
        for sample in &self.samples {
            sample.check(model, model)?;
        }
        let is_deliverable = |record: &&Stored| record.is_live() && !record.is_control();
        let live_records = model.records.iter().filter(is_deliverable).count();
        for (what, seen, expected) in [
            ("log start", self.log_start, model.log_start),
            ("lowest offset in range", self.floor, model.floor),
            ("high watermark", self.high_watermark, model.high_watermark),
            ("last stable offset", self.last_stable, model.last_stable()),
            (
                "count of live records",
                self.live_records as usize,
                live_records,
            ),
        ] {
            if seen != expected {
                return Err(format!("the {what} is {seen}, and should be {expected}"));
            }
        }
        for &(query, committed_only, found) in &self.lookups {
            let limit = [self.high_watermark, self.last_stable][usize::from(committed_only)];
            let times = self.records.range(..limit);
            let mut times =
                times.map(|(&offset, record)| (Offset(offset as i64), record.timestamp));
            let at_least = match query {
                TimeQuery::AtOrAfter(time) => time,
                TimeQuery::Latest => times.clone().map(|(_, time)| time).max().unwrap_or(0),
            };
            let expected = times.find(|&(_, time)| time >= at_least);
            if found != expected {
                return Err(format!(
                    "{query:?} gives {found:?}, and should give {expected:?}"
                ));
            }
        }
        Ok(())
    }
}

async fn is_in_range(partition: &Partition, offset: usize) -> Result<bool, ApiError> {
    let query = FetchQuery {
        offset: Offset(offset as i64),
        max_bytes: 0,
        at_least_one: false,
        max_batch_bytes: usize::MAX,
        committed_only: false,
    };
    match partition.fetch(query).await {
        Err(ReadError::OutOfRange { .. }) => Ok(false),
        other => Ok(other.map(|_| true)?),
    }
}
