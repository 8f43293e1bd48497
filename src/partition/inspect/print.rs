//! Frames and records as lines of text. Whatever a producer wrote is escaped.

use std::io::Write;

use anyhow::Result;

use super::Inspection;
use crate::model::Offset;
use crate::partition::entry::{Command, Entry};
use crate::record::{Batch, MAX_INFLATED_BYTES, Record};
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
        let (batch, markers) = match Entry::decode(frame) {
            Ok(Entry::Batch(batch, markers)) => (batch, markers),
            Ok(Entry::Command(command)) => return Ok(writeln!(out, "{}", describe(&command))?),
            Ok(Entry::Members(members)) => {
                let [voters, learners] = [members.voters, members.learners]
                    .map(|nodes| Vec::from_iter(nodes.iter().map(|node| node.0)));
                return Ok(writeln!(out, "voters {voters:?}, learners {learners:?}")?);
            }
            Ok(Entry::Empty) => return Ok(writeln!(out, "empty")?),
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
        if records {
            for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
                let record = record?;
                writeln!(
                    out,
                    "    {} {} {}",
                    record.offset,
                    self.fate(record.offset),
                    show(&record)
                )?;
            }
        }
        Ok(())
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

pub fn show(record: &Record) -> String {
    let text = |bytes: Option<&[u8]>| {
        bytes.map_or("null".into(), |it| format!("\"{}\"", it.escape_ascii()))
    };
    let (time, key, value) = (record.timestamp, text(record.key), text(record.value));
    let headers = record.headers();
    let headers =
        headers.map(|(name, value)| format!(" header {}={}", text(Some(name)), text(value)));
    format!(
        "time={time} key={key} value={value}{}",
        String::from_iter(headers)
    )
}

pub fn describe(command: &Command) -> String {
    match command {
        Command::DeleteRecords { before } => format!("DeleteRecords, below {before}"),
        Command::RetainFrom { start } => format!("retention, below {start}"),
        Command::SetRules { rules: None, .. } => "no rule".into(),
        Command::SetRules {
            rules: Some(rules), ..
        } => format!("whittle.keep={}", rules.keep),
        Command::Mature { below } => format!("min.compaction.lag.ms has passed, below {below}"),
        Command::ExpireTombstones { below } => format!("tombstones expire, below {below}"),
        Command::Clean(cleaning) => {
            let count = cleaning.ended.count(Offset(0)..Offset(i64::MAX >> 1));
            format!("compaction, of {count} record(s)")
        }
        Command::BeginTransaction { producer, .. } => {
            format!(
                "producer {} epoch {} begins a transaction",
                producer.id, producer.epoch
            )
        }
        Command::RaiseFormatLevel { level } => format!("format level {level}"),
        Command::ExpireProducers { idle_since_ms } => {
            format!("producers expire, if idle since {idle_since_ms}")
        }
    }
}
