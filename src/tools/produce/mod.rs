//! `whittle produce`: a record for each line of standard input.

mod input;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};
use serde_json::json;

use self::input::Line;
use super::client::{Outgoing, Writer};
use super::connect::Connect;
use crate::model::{Codec, ErrorCode, Offset, partition_for_key};
use crate::record::{JsonBytes, JsonRecord};

#[derive(Args)]
pub struct Produce {
    topic: String,
    /// The key of every record
    #[arg(long, short)]
    key: Option<String>,
    /// Read each line as a key, this separator and a value. \t is a tab
    #[arg(long, short = 'K', value_name = "TEXT", conflicts_with_all = ["key", "json"], value_parser = parse_separator)]
    key_separator: Option<String>,
    /// Send one record with this value, and read no input
    #[arg(
        long,
        short,
        conflicts_with = "key_separator",
        allow_hyphen_values = true
    )]
    value: Option<String>,
    /// Send records without a value: one for --key, or else one for the key on each line
    #[arg(long, conflicts_with_all = ["value", "key_separator"])]
    tombstone: bool,
    /// A header for every record; repeat it for more
    #[arg(long = "header", short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    headers: Vec<(String, String)>,
    /// The partition [default: the one that Java's producer picks for the key]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// How to compress the batches
    #[arg(long, short = 'z', ignore_case = true, default_value = "none")]
    compression: Codec,
    /// Read a JSON record from each line, as `consume --json` prints them, and print JSON
    #[arg(long)]
    json: bool,
    /// Do not print where each record went
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    lifetime: Lifetime,
    #[command(flatten)]
    connect: Connect,
}

/// Each becomes a header of every record. The broker checks the values.
#[derive(Args)]
#[command(next_help_heading = "Markers, conditions and time to live")]
struct Lifetime {
    /// End all records below this offset, or below `self`
    #[arg(long, value_name = "OFFSET")]
    purge_before: Option<String>,
    /// End this key's records below this offset, or below `self`
    #[arg(long, value_name = "OFFSET")]
    purge_key_before: Option<String>,
    /// End all but the newest N records of this key
    #[arg(long, value_name = "N")]
    purge_key_keep: Option<String>,
    /// End these records, such as 17,20-25,self
    #[arg(long, value_name = "OFFSETS")]
    delete: Option<String>,
    /// Store it only if the partition's newest live record has this offset, or there is `none`
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    expect_last: Option<String>,
    /// Store it only if this key's newest live record has this offset, or there is `none`
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    expect_key_last: Option<String>,
    /// End the record after this long, such as 15m
    #[arg(long, value_name = "TIME", value_parser = NonEmptyStringValueParser::new())]
    ttl: Option<String>,
}

impl Lifetime {
    fn headers(&self) -> Vec<(String, String)> {
        let all = [
            ("purge.before", &self.purge_before),
            ("purge.key.before", &self.purge_key_before),
            ("purge.key.keep", &self.purge_key_keep),
            ("delete", &self.delete),
            ("expect.last", &self.expect_last),
            ("expect.key.last", &self.expect_key_last),
            ("ttl", &self.ttl),
        ];
        let given = all
            .into_iter()
            .filter_map(|(name, value)| Some((format!("whittle.{name}"), value.clone()?)));
        given.collect()
    }
}

/// A record, and the line that it came from.
struct Pending {
    line: usize,
    partition: i32,
    record: Outgoing,
}

impl Produce {
    pub fn run(mut self) -> Result<()> {
        let (mut client, lifetime) = (self.connect.client()?, self.lifetime.headers());
        if let Some((name, _)) = lifetime.first() {
            ensure!(
                client.is_whittle()?,
                "this broker may store {name} without acting on it; to send it anyway, use --header"
            );
        }
        self.headers.extend(lifetime.iter().cloned());
        let writer = &mut Writer::new(client, &self.topic, self.compression)?;
        if self.value.is_some() || (self.tombstone && self.key.is_some()) {
            let value = self
                .value
                .clone()
                .map(|it| JsonBytes(it.into_bytes().into()));
            let record = JsonRecord {
                value,
                ..JsonRecord::default()
            };
            let count = writer.partition_count();
            return self.send(
                writer,
                &[self.complete(0, record, count, fastrand::usize(..count))?],
            );
        }
        let mut is_empty = true;
        for lines in input::chunks() {
            // Records without a key stay together for a while, which makes larger batches.
            let count = writer.partition_count();
            let sticky = fastrand::usize(..count);
            let mut pending = Vec::new();
            let parsed = lines?.into_iter().try_for_each(|line| {
                let number = line.0;
                let record = self
                    .parse(line)
                    .and_then(|it| self.complete(number, it, count, sticky));
                pending.push(record.with_context(|| format!("line {number}"))?);
                anyhow::Ok(())
            });
            // So that what is stored does not depend on where a chunk ended.
            self.send(writer, &pending)?;
            parsed?;
            is_empty = false;
        }
        ensure!(
            !is_empty || lifetime.is_empty(),
            "nothing was sent, since the input is empty; a marker needs a record to carry it, such as --value ''"
        );
        Ok(())
    }

    fn parse(&self, (_, mut line): Line) -> Result<JsonRecord<'static>> {
        let bytes = |bytes: Vec<u8>| Some(JsonBytes(bytes.into()));
        let mut record = JsonRecord::default();
        if self.json {
            ensure!(
                line.trim_ascii_start().starts_with(b"{"),
                "write one JSON object on each line, such as {{\"value\": \"a\"}}"
            );
            record = serde_json::from_slice(&line)
                .map_err(|error| anyhow!("{}", error.to_string().replace("line 1 ", "")))?;
            record.value.take_if(|_| self.tombstone);
        } else if let Some(separator) = &self.key_separator {
            let at = line
                .windows(separator.len())
                .position(|it| it == separator.as_bytes());
            let at = at.with_context(|| format!("there is no {separator:?} after a key"))?;
            record.value = bytes(line.split_off(at).split_off(separator.len()));
            record.key = bytes(line);
        } else if self.tombstone {
            record.key = bytes(line);
        } else {
            record.value = bytes(line);
        }
        Ok(record)
    }

    /// Adds what the flags say, and picks one of `count` partitions.
    fn complete(
        &self,
        line: usize,
        given: JsonRecord,
        count: usize,
        sticky: usize,
    ) -> Result<Pending> {
        let own = |bytes: JsonBytes| bytes.0.into_owned();
        let key = self
            .key
            .clone()
            .map(String::into_bytes)
            .or(given.key.map(own));
        let by_key = key
            .as_ref()
            .map_or(sticky, |key| partition_for_key(key, count));
        let partition = self.partition.or(given.partition).unwrap_or(by_key as i32);
        ensure!(
            (0..count as i32).contains(&partition),
            "{:?} has no partition {partition}; its last is {}",
            self.topic,
            count - 1
        );
        let headers = given
            .headers
            .into_iter()
            .map(|(name, value)| (own(name), value.map(own)));
        let flags = self.headers.iter().cloned();
        let flags = flags.map(|(name, value)| (name.into(), Some(value.into())));
        let now_ms = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_millis();
        let record = Outgoing {
            timestamp: given.timestamp.unwrap_or(now_ms as i64),
            key,
            value: given.value.map(own),
            headers: headers.chain(flags).collect(),
        };
        Ok(Pending {
            line,
            partition,
            record,
        })
    }

    /// Prints where each record went in the order of the input, also if a later one is refused.
    fn send(&self, writer: &mut Writer, pending: &[Pending]) -> Result<()> {
        let mut by_partition = BTreeMap::<_, Vec<_>>::new();
        for it in pending {
            by_partition.entry(it.partition).or_default().push(it);
        }
        let mut stored = BTreeMap::new();
        let outcome =
            (by_partition.values()).try_for_each(|all| send_batch(writer, all, &mut stored));
        let (topic, mut out) = (&self.topic, BufWriter::new(io::stdout().lock()));
        for (line, (partition, offset)) in stored.into_iter().filter(|_| !self.quiet) {
            match self.json {
                true => {
                    let line = Some(line).filter(|it| *it > 0);
                    let place = json!({ "topic": topic, "partition": partition, "offset": offset, "line": line });
                    writeln!(out, "{place}")?;
                }
                false => writeln!(out, "{topic}-{partition}@{offset}")?,
            }
        }
        out.flush()?;
        outcome
    }
}

/// Sends one partition's records as a batch, or in halves if that is too large for the topic.
fn send_batch(
    writer: &mut Writer,
    all: &[&Pending],
    stored: &mut BTreeMap<usize, (i32, Offset)>,
) -> Result<()> {
    let (partition, records) = (
        all[0].partition,
        Vec::from_iter(all.iter().map(|it| &it.record)),
    );
    let refusal = match writer.write(partition, &records) {
        Ok(first) => {
            stored.extend(
                (0..)
                    .zip(all)
                    .map(|(n, it)| (it.line, (partition, first + n))),
            );
            return Ok(());
        }
        Err(refusal) => refusal,
    };
    let is_too_large = matches!(
        refusal.error.code(),
        Some(ErrorCode::MessageTooLarge | ErrorCode::RecordListTooLarge)
    );
    // The records before one that is blamed are sent again without it.
    let cut = refusal
        .record
        .unwrap_or(usize::from(is_too_large) * all.len() / 2);
    if (1..all.len()).contains(&cut) {
        send_batch(writer, &all[..cut], stored)?;
        return send_batch(writer, &all[cut..], stored);
    }
    match all[0].line {
        0 => Err(refusal.error.into()),
        line => Err(refusal.error).context(format!("line {line}")),
    }
}

fn parse_header(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    let (name, value) = parts.ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// A shell leaves `\t` as it is typed.
pub fn parse_separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("it may not be empty".into()),
        _ => Ok(text.replace("\\t", "\t")),
    }
}
