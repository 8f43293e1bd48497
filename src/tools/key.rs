//! `whittle get` and `whittle forget`: one key, in whichever partitions have it.

use std::io::{self, BufWriter, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use clap::{Args, value_parser};

use super::connect::Connect;
use super::output::{Outcome, comma_list, confirm, escaped, json_line};
use crate::protocol::{ForgetKeyRequest, GetKeyRequest, MAX_KEY_BYTES};

#[derive(Args)]
struct Key {
    topic: String,
    /// The key, or - to read it from standard input, which keeps it out of the shell's history
    #[arg(allow_hyphen_values = true)]
    key: Option<std::ffi::OsString>,
    /// The key is written in hexadecimal
    #[arg(long, conflicts_with = "base64")]
    hex: bool,
    /// The key is written in base64
    #[arg(long)]
    base64: bool,
    /// Look only in this partition [default: all]
    #[arg(long, short, value_name = "N", value_parser = value_parser!(i32).range(0..))]
    partition: Option<i32>,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    key: Key,
    /// Start at this offset, in each partition
    #[arg(long, value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    from: Option<i64>,
    /// Only the newest N records of each partition
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    last: Option<u64>,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Args)]
pub struct Forget {
    #[command(flatten)]
    key: Key,
    /// Answer only once no file of any replica holds the records
    #[arg(long)]
    erase: bool,
    /// Write a tombstone, which holds the key, so that consumers forget it too
    #[arg(long)]
    tombstone: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    connect: Connect,
}

impl Key {
    fn is_on_input(&self) -> bool {
        self.key.as_ref().is_none_or(|key| key == "-")
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        let written = match &self.key {
            Some(key) if !self.is_on_input() => key.as_encoded_bytes().to_vec(),
            _ => {
                let (mut input, limit) = (Vec::new(), 3 * MAX_KEY_BYTES as u64);
                io::stdin()
                    .take(limit)
                    .read_to_end(&mut input)
                    .context("cannot read standard input")?;
                one_line(&input)?
            }
        };
        let digits = || {
            Vec::from_iter(
                written
                    .iter()
                    .copied()
                    .filter(|it| !it.is_ascii_whitespace()),
            )
        };
        let key = match (self.hex, self.base64) {
            (true, _) => {
                let digits = digits();
                hex::decode(digits.strip_prefix(b"0x").unwrap_or(&digits))
                    .context("the key is not hexadecimal")?
            }
            (_, true) => BASE64.decode(digits()).context("the key is not base64")?,
            _ => written,
        };
        ensure!(
            key.len() <= MAX_KEY_BYTES,
            "the key is over {} KiB",
            MAX_KEY_BYTES >> 10
        );
        Ok(key)
    }
}

/// Forgetting the wrong key would succeed, and end nothing. So what is not plainly one key is refused.
fn one_line(input: &[u8]) -> Result<Vec<u8>> {
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(input);
    ensure!(
        !is_garbled && !text.contains('\0'),
        "the key on standard input is not text; give it with --hex or --base64"
    );
    match Vec::from_iter(text.lines().filter(|line| !line.is_empty()))[..] {
        [] => bail!("there is no key, neither as an argument nor on standard input"),
        [line] if line.trim() != line => {
            bail!(
                "the key on standard input starts or ends with white space; take that away, or give the key as an argument"
            )
        }
        [line] => Ok(line.into()),
        _ => bail!(
            "standard input has several lines; give one key, with --hex or --base64 if it holds a line break"
        ),
    }
}

impl Get {
    pub fn run(self) -> Result<()> {
        let mut request = GetKeyRequest {
            key: self.key.bytes()?,
            topic: self.key.topic,
            partition: self.key.partition,
            from: self.from,
            last: self.last,
            ..GetKeyRequest::default()
        };
        let (mut client, mut out) = (self.connect.client()?, BufWriter::new(io::stdout().lock()));
        let mut count = 0;
        loop {
            let page = client.get_key(&request)?;
            for (index, record) in &page.records {
                match self.key.json {
                    true if count == 0 => {
                        write!(out, "{{\"records\":[{}", json_line(&record.as_json(*index)))?
                    }
                    true => write!(out, ",{}", json_line(&record.as_json(*index)))?,
                    false => {
                        let shown = |bytes: &Option<Vec<u8>>| {
                            bytes.as_deref().map_or("null".into(), escaped)
                        };
                        let headers = record
                            .headers
                            .iter()
                            .map(|(name, value)| format!("{}={}", escaped(name), shown(value)));
                        let headers = Some(comma_list(headers)).filter(|it| !it.is_empty());
                        let headers = headers.map(|it| format!("[{it}] ")).unwrap_or_default();
                        writeln!(
                            out,
                            "{}-{index}@{} {headers}{}",
                            request.topic,
                            record.offset,
                            shown(&record.value)
                        )?;
                    }
                }
                count += 1;
            }
            request.cursor = page.next;
            if request.cursor.is_none() {
                break;
            }
        }
        if self.key.json {
            let start = if count == 0 { "{\"records\":[" } else { "" };
            writeln!(out, "{start}],\"next\":null}}")?;
        }
        out.flush()?;
        ensure!(count > 0, "{:?} has no such record", request.topic);
        Ok(())
    }
}

impl Forget {
    pub fn run(self) -> Result<()> {
        ensure!(
            self.yes || !self.key.is_on_input(),
            "with the key on standard input, nothing is left there to answer a question; give --yes"
        );
        let (key, topic) = (self.key.bytes()?, self.key.topic);
        let mut client = self.connect.client()?;
        client.topic(&topic)?;
        confirm(
            &format!("End every record of this key in {topic:?}, for good?"),
            self.yes,
        )?;
        let receipt = client.forget_key(ForgetKeyRequest {
            topic,
            key,
            partition: self.key.partition,
            erase: self.erase,
            tombstone: self.tombstone,
            timeout_ms: 0,
        })?;
        let (count, topic, at) = (receipt.ended_records, &receipt.topic, &receipt.at);
        let mut text = format!("Ended {count} record(s) in {topic:?} at {at}.\n");
        for it in receipt.partitions.iter().filter(|it| it.ended_records > 0) {
            text += &format!(
                "  partition {}: {} below offset {}\n",
                it.partition, it.ended_records, it.below_offset
            );
        }
        if self.erase {
            text += &format!(
                "Erased from the files of node(s) {}.\n",
                comma_list(&receipt.erased_on)
            );
        }
        let json = serde_json::to_value(&receipt)?;
        Outcome { text, json }.print(self.key.json)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_on_standard_input_is_read_as_editors_save_it() {
        let utf16: Vec<u8> = "\u{feff}zoë\r\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for input in ["zoë".as_bytes(), "\u{feff}zoë\r\n\r\n".as_bytes(), &utf16] {
            assert_eq!(one_line(input).unwrap(), "zoë".as_bytes());
        }
        for input in [&b""[..], b"a\nb\n", b"a \n", b"zo\xeb\n", b"a\0b\0"] {
            assert!(one_line(input).is_err(), "{input:?}");
        }
    }
}
