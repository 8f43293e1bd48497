//! Frames and records as lines of text. Whatever a producer wrote is escaped.

use std::io::Write;

use crate::partition::reader::Evidence;
use anyhow::{Context, Result};

use super::Inspection;
use crate::model::Offset;
use crate::partition::entry::{Entry, Head};
use crate::record::{Batch, MAX_INFLATED_BYTES};
use crate::storage::StoredFrame;

impl Inspection {
    /// A line for each sound frame and each marker, and with `records` for each record.
    pub async fn print(&self, out: &mut impl Write, records: bool) -> Result<()> {
        for part in &self.survey.parts {
            writeln!(out, "{:?}", part.path)?;
            let print = async |frame| self.print_frame(out, &frame, records);
            self.survey.each_frame(part, print).await?;
        }
        Ok(())
    }

    fn print_frame(&self, out: &mut impl Write, frame: &StoredFrame, records: bool) -> Result<()> {
        let header = &frame.header;
        let (index, epoch, time) = (header.index, header.term, header.append_time_ms);
        write!(out, "  entry {index} epoch={epoch} time={time}: ")?;
        let (batch, Head { markers, ttls, .. }) = match Entry::decode(frame) {
            Ok(Entry::Batch(batch, head)) => (batch, head),
            Ok(Entry::Command(command)) => return Ok(writeln!(out, "{command}")?),
            Ok(Entry::Members(members)) => {
                let [voters, learners] = [members.voters, members.learners]
                    .map(|nodes| Vec::from_iter(nodes.iter().map(|node| node.0)));
                return Ok(writeln!(out, "voters {voters:?}, learners {learners:?}")?);
            }
            Ok(Entry::Empty) => return Ok(writeln!(out, "empty")?),
            Ok(Entry::Gap(_)) => {
                return Ok(writeln!(
                    out,
                    "{} offset(s) without a record, from a mirror",
                    header.offset_count
                )?);
            }
            Ok(Entry::Lost) => {
                return Ok(writeln!(
                    out,
                    "{} offset(s) dropped by a repair",
                    header.offset_count
                )?);
            }
            Err(error) => return Ok(writeln!(out, "{error}")?),
        };
        let (first, last) = (header.base_offset, header.end_offset() - 1);
        let (count, size, codec) = (header.record_count, batch.bytes.len(), batch.header.codec);
        write!(
            out,
            "offsets {first}-{last}, {count} record(s), {size} bytes, codec {codec:?}"
        )?;
        if let Some(producer) = batch.header.producer() {
            let (id, epoch, sequence) = (producer.id, producer.epoch, batch.header.base_sequence);
            write!(out, ", producer {id} epoch {epoch} sequence {sequence}")?;
        }
        writeln!(out, "{}", transaction_of(&batch))?;
        for marker in markers {
            writeln!(
                out,
                "    marker on {}: {marker}",
                first + i64::from(marker.record)
            )?;
        }
        for ttl in ttls {
            writeln!(out, "    on {}: {ttl}", first + i64::from(ttl.record))?;
        }
        if records {
            for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
                let record = record?;
                writeln!(
                    out,
                    "    {} {} {}",
                    record.offset,
                    self.fate(record.offset),
                    record
                )?;
            }
        }
        Ok(())
    }

    /// Says what became of one offset, from the entries that are still on disk.
    pub async fn explain(&self, offset: Offset) -> Result<String> {
        let unopened = "the partition is too damaged to say; --records shows what is left";
        let reader = self.partition.as_ref().context(unopened)?.reader();
        let mut evidence = Evidence::default();
        if offset >= reader.marks().log_end {
            return Ok(evidence.verdict(reader, offset));
        }
        for part in &self.survey.parts {
            let weigh = async |frame| anyhow::Ok(evidence.weigh(reader, offset, &frame).await?);
            self.survey.each_frame(part, weigh).await?;
        }
        let bytes = evidence.record().map(|record| format!("on disk: {record}"));
        let bytes = bytes.unwrap_or("its bytes are not on disk".into());
        Ok(format!("{}\n{bytes}", evidence.verdict(reader, offset)))
    }

    fn fate(&self, offset: Offset) -> &'static str {
        match self
            .partition
            .as_ref()
            .map(|it| it.reader().is_live(offset))
        {
            Some(true) => "live",
            Some(false) => "ended",
            None => "unknown",
        }
    }
}

fn transaction_of(batch: &Batch) -> &'static str {
    match batch
        .header
        .control
        .then(|| crate::record::read_transaction_end(batch))
    {
        Some(Ok((true, _))) => ", commit",
        Some(_) => ", abort",
        None if batch.header.transactional => ", in a transaction",
        None => "",
    }
}
