//! `whittle consume`: prints records, alone or as a member of a group.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};

use super::client::{Client, Committed, Edge, Fetched, Membership, Reader, partition_name};
use super::connect::Connect;
use super::interrupt::{catch_interrupts, is_interrupted};
use super::output::escaped;
use super::output::{json_line, note};
use super::position::Position;
use super::produce::parse_separator;
use crate::model::{Offset, PartitionName};
use crate::record::{JsonRecord, MAX_INFLATED_BYTES, Record};

/// How long a fetch waits for new records. Heartbeats and Ctrl-C are seen to in between.
const FOLLOW_WAIT: Duration = Duration::from_millis(250);
/// While records are known to be there, a node that has none must not hold the others up.
const BRIEF_WAIT: Duration = Duration::from_millis(10);

#[derive(Args)]
pub struct Consume {
    #[arg(required = true, value_name = "TOPIC")]
    topics: Vec<String>,
    /// Where to begin: start, end, an offset, -10 for the last ten offsets, an age such as 2h, or a time
    #[arg(long, value_name = "POSITION", default_value = "start", allow_hyphen_values = true, value_parser = Position::parse)]
    from: Position,
    /// Read only this partition; repeat it for more
    #[arg(long = "partition", short, value_name = "N", value_delimiter = ',', conflicts_with = "group", value_parser = value_parser!(i32).range(0..))]
    partitions: Vec<i32>,
    /// Share the partitions with this group and commit what is printed. --from applies where it has no offset
    #[arg(long, short, value_name = "NAME")]
    group: Option<String>,
    /// Wait for new records, in place of stopping at the end
    #[arg(long, short)]
    follow: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// Print the records of open and aborted transactions too
    #[arg(long)]
    uncommitted: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
struct Format {
    /// Print a JSON object for each record, with all that it holds
    #[arg(long, conflicts_with_all = ["key_separator", "offsets", "headers"])]
    json: bool,
    /// Print the key and this separator before the value. \t is a tab
    #[arg(long, short = 'K', value_name = "TEXT", value_parser = parse_separator)]
    key_separator: Option<String>,
    /// Start each line with the record's topic, partition and offset
    #[arg(long, short)]
    offsets: bool,
    /// Print the headers before the key
    #[arg(long)]
    headers: bool,
}

type Offsets = BTreeMap<PartitionName, Offset>;

struct Printer<'a> {
    format: &'a Format,
    out: BufWriter<StdoutLock<'static>>,
    is_terminal: bool,
    left: u64,
}

impl Consume {
    pub fn run(self) -> Result<()> {
        let mut client = self.connect.client()?;
        let mut printer = Printer {
            format: &self.format,
            out: BufWriter::with_capacity(64 << 10, io::stdout().lock()),
            is_terminal: io::stdout().is_terminal(),
            left: self.count.unwrap_or(u64::MAX),
        };
        let mut starts = self.resolve(&mut client, self.from)?;
        let Some(group) = &self.group else {
            for (name, start) in &starts {
                if matches!(self.from, Position::At(asked) if asked != *start) {
                    note(format_args!(
                        "note: {name} does not have that offset, and is read from {start}"
                    ));
                }
            }
            return self.read(&mut client, starts, &mut printer, None).map(drop);
        };
        let mut member = Membership::new(client.sibling(), group, &self.topics);
        loop {
            let assigned = member.join()?;
            catch_interrupts();
            let (committed, ends) = (
                client.committed(group)?,
                self.resolve(&mut client, Position::End)?,
            );
            let positions = assigned.into_iter().map(|name| {
                let start = *starts.entry(name.clone()).or_default();
                let end = ends.get(&name).copied().unwrap_or_default();
                let position = committed.get(&name).map_or(start, |it| it.offset.min(end));
                (name, position)
            });
            if self.read(
                &mut client,
                positions.collect(),
                &mut printer,
                Some(&mut member),
            )? {
                return Ok(());
            }
        }
    }

    /// That position in each partition that is to be read.
    fn resolve(&self, client: &mut Client, position: Position) -> Result<Offsets> {
        let end = if self.uncommitted {
            Edge::HighWatermark
        } else {
            Edge::LastStable
        };
        let mut offsets = Offsets::new();
        for topic in &self.topics {
            let all = position.resolve(client, topic, end)?;
            let last = all.len() as i32 - 1;
            for index in &self.partitions {
                ensure!(
                    *index <= last,
                    "{topic:?} has no partition {index}; its last is {last}"
                );
            }
            let is_wanted =
                |index: &i32| self.partitions.is_empty() || self.partitions.contains(index);
            let wanted = (0..).zip(all).filter(|(index, _)| is_wanted(index));
            offsets.extend(wanted.map(|(index, offset)| (partition_name(topic, index), offset)));
        }
        Ok(offsets)
    }

    /// Says whether it has finished. If not, the group is rebalancing.
    fn read(
        &self,
        client: &mut Client,
        mut positions: Offsets,
        printer: &mut Printer,
        mut member: Option<&mut Membership>,
    ) -> Result<bool> {
        let ends = (!self.follow)
            .then(|| self.resolve(client, Position::End))
            .transpose()?;
        let end_of = |name: &PartitionName| match &ends {
            Some(ends) => ends.get(name).copied().unwrap_or_default(),
            None => Offset(i64::MAX),
        };
        // So that a group which began at the end does not begin at a later end the next time.
        let mut uncommitted = BTreeMap::from_iter(
            positions
                .iter()
                .map(|(name, at)| (name.clone(), Committed::at(*at))),
        );
        positions.retain(|name, position| *position < end_of(name));
        let mut reader = Reader::new(client.sibling(), !self.uncommitted);
        reader.assign(positions);
        let mut wait = BRIEF_WAIT;
        loop {
            let mut is_member = true;
            if let Some(member) = &mut member {
                is_member = (uncommitted.is_empty() || member.commit(&uncommitted)?)
                    && member.keep_alive()?;
            }
            uncommitted.clear();
            let is_over =
                printer.left == 0 || is_interrupted() || (reader.is_empty() && !self.follow);
            if is_over || !is_member {
                return Ok(is_over);
            }
            if reader.is_empty() {
                std::thread::sleep(FOLLOW_WAIT);
                continue;
            }
            let round = reader.poll(wait)?;
            wait = if round.iter().any(|it| it.next < it.end) {
                BRIEF_WAIT
            } else {
                FOLLOW_WAIT
            };
            for fetched in round {
                let (name, end) = (&fetched.partition, end_of(&fetched.partition));
                let next = printer
                    .print(&fetched, end)
                    .with_context(|| format!("cannot print {name}"))?;
                if next > fetched.from {
                    uncommitted.insert(name.clone(), Committed::at(next));
                }
                if next >= end {
                    reader.unassign(name);
                }
            }
            printer.out.flush()?;
        }
    }
}

impl Printer<'_> {
    /// Prints the records below `end`, and gives the offset at which to go on.
    fn print(&mut self, fetched: &Fetched, end: Offset) -> Result<Offset> {
        for batch in &fetched.batches {
            for record in batch.records(MAX_INFLATED_BYTES)?.iter() {
                let record = record?;
                if !(fetched.from..end).contains(&record.offset) {
                    continue;
                }
                if self.left == 0 {
                    return Ok(record.offset);
                }
                self.left -= 1;
                self.print_record(&fetched.partition, &record)?;
            }
        }
        Ok(fetched.next.min(end))
    }

    fn print_record(&mut self, name: &PartitionName, record: &Record) -> io::Result<()> {
        if self.format.json {
            let topic = Some((*name.topic).into());
            return writeln!(
                self.out,
                "{}",
                json_line(&JsonRecord {
                    topic,
                    ..JsonRecord::of(name.index, record)
                })
            );
        }
        if self.format.offsets {
            write!(self.out, "{name}@{} ", record.offset)?;
        }
        if self.format.headers {
            self.out.write_all(b"[")?;
            for (n, (name, value)) in record.headers().enumerate() {
                self.out.write_all(if n > 0 { b"," } else { b"" })?;
                self.print_bytes(Some(name))?;
                self.out.write_all(b"=")?;
                self.print_bytes(value)?;
            }
            self.out.write_all(b"] ")?;
        }
        if let Some(separator) = &self.format.key_separator {
            self.print_bytes(record.key)?;
            self.out.write_all(separator.as_bytes())?;
        }
        self.print_bytes(record.value)?;
        self.out.write_all(b"\n")
    }

    /// As they are into a pipe or a file, and escaped on a terminal.
    fn print_bytes(&mut self, bytes: Option<&[u8]>) -> io::Result<()> {
        let bytes = bytes.unwrap_or_default();
        if !self.is_terminal {
            return self.out.write_all(bytes);
        }
        self.out.write_all(escaped(bytes).as_bytes())
    }
}
