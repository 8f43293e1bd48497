//! The broker's settings, from a TOML file, `WHITTLE_*` variables and flags, in rising precedence.
//!
//! A field of [`Settings`] is all that a setting needs: its flag `--data-dir` also names the key
//! `data-dir` and the variable `WHITTLE_DATA_DIR`, and one parser reads all three.

mod cluster;
mod file;
mod layers;
mod limits;
mod listeners;
mod oauth;
mod security;
mod super_users;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;

use anyhow::{Context, Result, ensure};
use clap::ArgAction;
use clap::builder::BoolishValueParser;

use super::logging::{LogFormat, parse_filter};
use crate::model::{BrokerConfig, TopicConfig};
use crate::tools::host::{CpuSet, Host};
use crate::tools::lists::{List, all};
use crate::tools::placement::Placement;
use crate::tools::units::{format_size, parse_size, plain_config};

pub use layers::layered;

const MIN_MEMORY_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Settings {
    #[command(flatten)]
    placement: Placement,
    /// How many pinned threads serve partitions [default: one for each CPU, within the cgroup's quota]
    #[arg(long, value_name = "COUNT")]
    shards: Option<NonZeroU16>,
    /// A bound on the whole process: a size, or a share of what the machine or the cgroup has
    #[arg(long, value_name = "SIZE", default_value = "50%", value_parser = Memory::parse)]
    memory: Memory,
    /// The form of each log line, on standard error
    #[arg(
        long,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,
    /// The least level logged, then any levels for single targets: warn,whittle::kafka=debug
    #[arg(long, value_name = "FILTER", default_value = "info", value_parser = parse_filter)]
    pub log_level: String,

    /// Create a topic when a client first asks for it
    #[arg(
        long,
        help_heading = "Topics",
        value_name = "BOOL",
        default_value = "true"
    )]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    auto_create_topics: bool,
    /// The partitions of a topic that is created without saying how many
    #[arg(
        long,
        help_heading = "Topics",
        value_name = "COUNT",
        default_value = "1"
    )]
    default_partitions: NonZeroU16,
    /// A config for every topic that does not set its own, such as retention.ms=30d. Repeat it, or part several with ;
    #[arg(long, help_heading = "Topics", value_name = "NAME=VALUE")]
    #[arg(value_parser = parse_topic_defaults)]
    topic_defaults: Vec<List<(String, String)>>,

    #[command(flatten, next_help_heading = "Listeners")]
    listeners: listeners::ListenerSettings,
    #[command(flatten, next_help_heading = "Cluster")]
    cluster: cluster::ClusterSettings,
    #[command(flatten, next_help_heading = "Security")]
    security: security::SecuritySettings,
    #[command(flatten, next_help_heading = "Limits")]
    limits: limits::LimitSettings,
}

impl Settings {
    /// Checks the settings against each other, and fills in what follows from the machine.
    pub fn resolve(self, host: &Host, allowed: &CpuSet) -> Result<BrokerConfig> {
        let cpus = self.placement.cpus.as_ref().unwrap_or(allowed);
        ensure!(
            cpus.0.is_subset(&allowed.0),
            "--cpus {cpus} includes {}, but this process may only run on {allowed}",
            cpus.without(allowed)
        );
        let shards = match self.shards {
            Some(count) => count.get().into(),
            None => cpus.0.len().min(host.cpu_quota().unwrap_or(usize::MAX)),
        };
        let mut topic_defaults = TopicConfig::default();
        for (name, value) in all(&self.topic_defaults) {
            topic_defaults.set(name, value)?;
        }
        let resolved = TopicConfig::default().resolve(&topic_defaults);
        resolved.context("--topic-defaults")?;
        let listeners = self.listeners.resolve()?;
        let http = self.listeners.resolve_http(&listeners);
        let has_tls = listeners.iter().any(|it| it.tls) || http.as_ref().is_some_and(|it| it.tls);
        Ok(BrokerConfig {
            http,
            data_dir: self.placement.data_dir,
            cpus: Some(cpus.0.iter().copied().collect()),
            shards: Some(shards),
            memory_bytes: self.memory.resolve(host)?,
            topic_defaults,
            auto_create_topics: self.auto_create_topics,
            default_partitions: self.default_partitions.get().into(),
            admin_listen: self.listeners.admin_listen.0,
            security: self.security.resolve(has_tls)?,
            listeners,
            limits: self.limits.resolve(),
            node_id: self.cluster.node_id,
            rack: self.cluster.rack.clone(),
            cluster: self.cluster.resolve()?,
        })
    }
}

#[derive(Clone, Copy)]
enum Memory {
    Bytes(u64),
    Percent(u64),
}

impl Memory {
    fn parse(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%').map(|it| it.trim().parse()) {
            Some(Ok(percent @ 1..=100)) => Ok(Self::Percent(percent)),
            Some(_) => Err("write a share from 1% to 100%".into()),
            None => parse_size(text).map(Self::Bytes),
        }
    }

    fn resolve(self, host: &Host) -> Result<u64> {
        let available = host.memory_bytes();
        let bytes = match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => {
                available.context("cannot read /proc/meminfo; give --memory as a size")? * percent
                    / 100
            }
        };
        let [size, least] = [bytes, MIN_MEMORY_BYTES].map(format_size);
        ensure!(
            bytes >= MIN_MEMORY_BYTES,
            "--memory comes to {size}, and a broker needs at least {least}"
        );
        if let Some(available) = available.filter(|available| *available < bytes) {
            let available = format_size(available);
            tracing::warn!(
                "--memory is {size}, but the kernel will end this process at {available}"
            );
        }
        Ok(bytes)
    }
}

/// Only semicolons part them, since a value can be a list itself.
fn parse_topic_defaults(text: &str) -> Result<List<(String, String)>, String> {
    let pairs = text.split(';').filter(|pair| !pair.trim().is_empty());
    pairs
        .map(parse_topic_default)
        .collect::<Result<_, _>>()
        .map(List)
}

/// Kafka's topic configs take bare numbers. Here they may also have units.
fn parse_topic_default(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    let (name, value) = (name.trim(), value.trim());
    if (name.ends_with(".ms") || name.ends_with(".bytes")) && value.contains('=') {
        return Err("part configs with a semicolon".into());
    }
    let value = plain_config(name, value)?;
    let checked = TopicConfig::default().set(name, &value);
    checked.map_err(|error| error.to_string())?;
    Ok((name.to_owned(), value))
}
