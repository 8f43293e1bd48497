//! Says what became of one offset.
//!
//! The state knows only that a record has ended. Why is found from the entries still on disk.

use anyhow::{Context, Result};

use super::Inspection;
use super::print::{describe, show};
use crate::lifetime::markers_of;
use crate::model::Offset;
use crate::partition::Partition;
use crate::partition::entry::{Command, Entry};
use crate::record::MAX_INFLATED_BYTES;
use crate::storage::StoredFrame;

#[derive(Default)]
struct Evidence {
    /// The record as it is printed, if its bytes are on disk.
    record: Option<String>,
    key: Option<Vec<u8>>,
    is_aborted: bool,
    /// The first entry that covers it.
    cause: Option<String>,
}

impl Inspection {
    pub async fn explain(&self, offset: Offset) -> Result<String> {
        let unopened = "the partition is too damaged to say; --records shows what is left";
        let partition = self.partition.as_ref().context(unopened)?;
        let marks = partition.marks();
        if offset >= marks.log_end {
            return Ok(format!(
                "offset {offset} has not been written: the next is {}",
                marks.log_end
            ));
        }
        let mut evidence = Evidence::default();
        for part in &self.survey.parts {
            let weigh = async |frame| evidence.weigh(partition, offset, &frame);
            self.survey.each_frame(part, weigh).await?;
        }
        let state = partition.reader().state();
        let verdict = match (
            partition.reader().is_live(offset),
            evidence.cause,
            state.lifetimes.rules(),
        ) {
            (true, ..) if evidence.record.is_none() => "is live, but its frame is damaged".into(),
            _ if evidence.is_aborted => "is of an aborted transaction".into(),
            (true, ..) if offset >= marks.last_stable => {
                "is live, and waits for an open transaction".into()
            }
            (true, ..) => "is live".into(),
            (false, Some(cause), _) => format!("was ended by {cause}"),
            _ if offset < state.lifetimes.floor() => {
                "is below the log start, which retention or DeleteRecords moved".into()
            }
            _ if offset < marks.log_start => {
                "is below the log start, which a purge or retention moved".into()
            }
            (false, None, Some(_)) => "was ended by the topic's whittle.keep rule, or by an entry \
                 that has been swept since"
                .into(),
            _ => "was ended by a marker or by compaction, in an entry that has been swept since"
                .to_owned(),
        };
        let bytes = evidence.record.map(|record| format!("on disk: {record}"));
        let bytes = bytes.unwrap_or("its bytes are not on disk".into());
        Ok(format!("offset {offset} {verdict}\n{bytes}"))
    }
}

impl Evidence {
    fn weigh(&mut self, partition: &Partition, offset: Offset, frame: &StoredFrame) -> Result<()> {
        let header = &frame.header;
        let is_own = header.offsets().contains(&offset);
        if header.end_offset() <= offset || self.cause.is_some() {
            return Ok(());
        }
        let (batch, markers) = match Entry::decode(frame)? {
            Entry::Batch(batch, markers) => (batch, markers),
            Entry::Command(command) if covers(&command, offset) => {
                self.cause = Some(format!("{} (entry {})", describe(&command), header.index));
                return Ok(());
            }
            Entry::Lost if is_own => {
                self.cause = Some("a repair, which found no frame for it".into());
                return Ok(());
            }
            _ => return Ok(()),
        };
        let state = partition.reader().state();
        let counts = state.is_committed_data(&batch.header);
        self.is_aborted |= is_own && !counts && !batch.header.control;
        let rules = state.lifetimes.rules();
        let heeds_tombstones =
            rules.is_some_and(|it| it.keep.by.key && it.keep.by.header.is_none());
        if !is_own && markers.is_empty() && !heeds_tombstones {
            return Ok(());
        }
        for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
            let record = record?;
            if record.offset == offset {
                (self.record, self.key) = (Some(show(&record)), record.key.map(Vec::from));
            }
            if !counts || self.cause.is_some() {
                continue;
            }
            let (at, is_same_key) = (
                record.offset,
                self.key.is_some() && record.key == self.key.as_deref(),
            );
            let mut own = markers_of(&markers, (at - header.base_offset) as u32).iter();
            let marker = own.find(|marker| {
                marker.span(header.base_offset).contains(&offset)
                    && (is_same_key || !marker.is_about_key())
            });
            let is_tombstone =
                heeds_tombstones && is_same_key && at > offset && record.value.is_none();
            self.cause = match marker {
                Some(marker) => Some(format!("the marker {marker} on offset {at}")),
                None => is_tombstone.then(|| format!("the tombstone at offset {at}")),
            };
        }
        Ok(())
    }
}

fn covers(command: &Command, offset: Offset) -> bool {
    match command {
        Command::DeleteRecords { before: start } | Command::RetainFrom { start } => offset < *start,
        Command::Clean(cleaning) => cleaning.ended.contains(offset),
        _ => false,
    }
}
