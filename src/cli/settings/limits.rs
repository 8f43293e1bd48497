//! The settings behind [`Limits`], whose defaults they show.

use std::num::NonZeroUsize;
use std::time::Duration;

use crate::model::Limits;
use crate::tools::units::{format_size, has_capital_m, parse_duration, parse_size};

#[derive(clap::Args)]
pub struct LimitSettings {
    /// The largest request
    #[arg(long, value_name = "SIZE", value_parser = parse_frame_size)]
    #[arg(default_value = size(|it| it.max_request_bytes as u64))]
    max_request_size: usize,
    /// The most that one compressed batch may inflate to
    #[arg(long, value_name = "SIZE", value_parser = parse_frame_size)]
    #[arg(default_value = size(|it| it.max_inflated_bytes as u64))]
    max_inflated_size: usize,
    /// The most records in one fetch response, whatever the consumer asks for
    #[arg(long, value_name = "SIZE", value_parser = parse_frame_size)]
    #[arg(default_value = size(|it| it.max_fetch_bytes as u64))]
    max_fetch_size: usize,
    /// The most partitions, over all topics
    #[arg(long, value_name = "COUNT", default_value = count(|it| it.max_partitions))]
    max_partitions: NonZeroUsize,
    /// The most client connections
    #[arg(long, value_name = "COUNT", default_value = count(|it| it.max_connections))]
    max_connections: NonZeroUsize,
    /// The most idempotent producers remembered, counted once for each partition written to
    #[arg(long, value_name = "COUNT", default_value = count(|it| it.max_producers))]
    max_producers: NonZeroUsize,
    /// The longest timeout that a producer may ask for its transactions
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    #[arg(default_value = time(|it| it.max_transaction_timeout))]
    max_transaction_timeout: Duration,
    /// Forget committed offsets that their group has not used for this long
    #[arg(long, value_name = "DURATION", value_parser = Retention::parse)]
    #[arg(default_value = time(|it| it.offset_retention))]
    offset_retention: Retention,
    /// Refuse to store records when the disk has less room than this
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = size(|it| it.min_free_bytes))]
    min_free_space: u64,
    /// Close a connection that has had nothing under way for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    #[arg(default_value = time(|it| it.idle_timeout))]
    idle_timeout: Duration,
    /// Close a connection that stops within a request or a response for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    #[arg(default_value = time(|it| it.stall_timeout))]
    stall_timeout: Duration,
}

impl LimitSettings {
    pub fn resolve(&self) -> Limits {
        if self.offset_retention.has_capital_m {
            tracing::warn!("M in --offset-retention is minutes; for a month, write 30d");
        }
        Limits {
            max_request_bytes: self.max_request_size,
            max_inflated_bytes: self.max_inflated_size,
            max_batch_bytes: self.max_request_size.max(self.max_inflated_size),
            max_fetch_bytes: self.max_fetch_size,
            max_partitions: self.max_partitions.get(),
            max_connections: self.max_connections.get(),
            max_producers: self.max_producers.get(),
            max_transaction_timeout: self.max_transaction_timeout,
            offset_retention: self.offset_retention.time,
            min_free_bytes: self.min_free_space,
            idle_timeout: self.idle_timeout,
            stall_timeout: self.stall_timeout,
        }
    }
}

/// The one limit for which months would make sense too.
#[derive(Clone)]
struct Retention {
    time: Duration,
    has_capital_m: bool,
}

impl Retention {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self {
            time: parse_timeout(text)?,
            has_capital_m: has_capital_m(text),
        })
    }
}

fn size(limit: fn(Limits) -> u64) -> String {
    format_size(limit(Limits::default())).replace(' ', "")
}

fn count(limit: fn(Limits) -> usize) -> String {
    limit(Limits::default()).to_string()
}

fn time(limit: fn(Limits) -> Duration) -> String {
    humantime::format_duration(limit(Limits::default())).to_string()
}

/// The protocol counts a frame's bytes in 31 bits, and a response is more than its records.
fn parse_frame_size(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        bytes @ 0x400..=0x4000_0000 => Ok(bytes as usize),
        _ => Err("write a size from 1KiB to 1GiB".into()),
    }
}

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(100 * 366 * 24 * 60 * 60);
    let timeout = Some(parse_duration(text)?).filter(|it| allowed.contains(it));
    timeout.ok_or("write a duration from 1ms to 100 years".into())
}
