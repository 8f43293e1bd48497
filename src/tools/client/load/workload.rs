//! What a run does, and reading that from an OpenMessaging Benchmark workload file.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use yaml_rust2::{Yaml, YamlLoader};

use super::source::Stamp;
use crate::model::Codec;

/// Bounds the generator's own memory: it keeps state for each producer and partition.
const MAX_STREAMS: u128 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum KeyDistributor {
    /// Records have no key, and fill one partition's batch at a time
    #[value(alias = "NO_KEY")]
    None,
    /// Keys take turns
    #[value(alias = "KEY_ROUND_ROBIN")]
    RoundRobin,
    /// Keys are drawn at random
    #[value(alias = "RANDOM_NANO")]
    Random,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: String,
    /// A topic to use and keep. Without it, the run makes its own and deletes them.
    pub topic: Option<String>,
    pub topics: usize,
    pub partitions: usize,
    pub replication_factor: Option<i16>,
    pub configs: Vec<(String, String)>,

    /// Per topic. With none, the run reads what the topic already holds.
    pub producers: usize,
    /// Per topic. Each gets every record.
    pub subscriptions: usize,
    /// Per subscription.
    pub consumers: usize,
    /// For producers, and as many again for consumers.
    pub threads: usize,

    pub value_bytes: usize,
    /// The share of each value that is random; the rest is zeros.
    pub random_ratio: f64,
    pub distinct_values: usize,
    pub distributor: KeyDistributor,
    pub keys: Option<u64>,
    /// How many records in a row get the same key.
    pub key_repeat: u64,
    pub codec: Codec,
    /// Headers for the first record of every `marker_every`th batch.
    pub markers: Vec<(String, String)>,
    pub marker_every: u64,
    /// Whether each record has the condition that its key's last record is the one before it.
    pub expects: bool,
    /// Each record's time to live is drawn from this.
    pub ttl_ms: Option<RangeInclusive<i64>>,

    /// Records a second over all producers, or 0 for as many as the broker takes.
    pub rate: f64,
    pub batch_bytes: usize,
    pub request_bytes: usize,
    pub in_flight: usize,
    pub linger: Duration,

    pub warm_up: Duration,
    pub duration: Duration,
    /// Ends the run after this many records instead of after `duration`.
    pub records: Option<u64>,
    /// Consumers pause after the warm-up until they are this far behind.
    pub backlog_bytes: u64,
    /// How much of that backlog they must drain for the run to end.
    pub drain_ratio: f64,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            name: "whittle bench".into(),
            topic: None,
            topics: 1,
            partitions: 16,
            replication_factor: None,
            configs: Vec::new(),
            producers: 1,
            subscriptions: 1,
            consumers: 1,
            threads: 1,
            value_bytes: 1024,
            random_ratio: 1.0,
            distinct_values: 256,
            distributor: KeyDistributor::None,
            keys: None,
            key_repeat: 1,
            codec: Codec::None,
            markers: Vec::new(),
            marker_every: 1,
            expects: false,
            ttl_ms: None,
            rate: 0.0,
            batch_bytes: 256 << 10,
            request_bytes: 1 << 20,
            in_flight: 5,
            linger: Duration::ZERO,
            warm_up: Duration::from_secs(2),
            duration: Duration::from_secs(10),
            records: None,
            backlog_bytes: 0,
            drain_ratio: 1.0,
        }
    }
}

impl Workload {
    /// Reads a workload file. Also gives the names of the fields that have no effect.
    pub fn from_yaml(text: &str) -> Result<(Self, Vec<String>)> {
        // Text copied from a web page has no-break spaces, which YAML takes for letters.
        let text = text.replace('\u{a0}', " ");
        let documents = YamlLoader::load_from_str(&text).context("it is not YAML")?;
        let mut documents = documents.iter().filter(|document| !document.is_null());
        let (Some(Yaml::Hash(fields)), None) = (documents.next(), documents.next()) else {
            bail!("it must hold one workload, as lines such as `topics: 1`");
        };
        let mut workload = Self {
            // The default of the file format.
            warm_up: Duration::from_secs(60),
            ..Self::default()
        };
        let randomized = fields.get(&Yaml::String("useRandomizedPayloads".into()));
        let randomized = randomized.map(flag).transpose();
        let randomized = randomized.context("useRandomizedPayloads")? == Some(true);
        let mut unused = Vec::new();
        for (name, value) in fields {
            let name = scalar(name).unwrap_or_default();
            let used = workload.set(&name, value, randomized);
            if !used.with_context(|| name.clone())? {
                unused.push(name);
            }
        }
        let has = |name: &str| fields.contains_key(&Yaml::String(name.into()));
        // Drivers, and many other files, have a name too.
        if fields.len() - unused.len() <= usize::from(has("name") && !unused.is_empty()) {
            ensure!(
                !has("driverClass"),
                "it is an OpenMessaging driver file, which has no field of a workload; \
                 give a file from workloads/, and name the brokers with --bootstrap"
            );
            bail!("it has no field of a workload, such as `topics: 1`");
        }
        Ok((workload, unused))
    }

    fn set(&mut self, name: &str, value: &Yaml, randomized: bool) -> Result<bool> {
        let minutes =
            |value| Ok::<_, anyhow::Error>(Duration::from_secs_f64(number(value)? * 60.0));
        match name {
            "name" => self.name = scalar(value).unwrap_or(Self::default().name),
            "topics" => self.topics = count(value)?,
            "partitionsPerTopic" => self.partitions = count(value)?,
            "messageSize" => self.value_bytes = count(value)?,
            "producersPerTopic" => self.producers = count(value)?,
            "subscriptionsPerTopic" => self.subscriptions = count(value)?,
            "consumerPerSubscription" => self.consumers = count(value)?,
            "producerRate" => self.rate = number(value)?,
            "consumerBacklogSizeGB" => {
                self.backlog_bytes = (number(value)? * f64::from(1 << 30)) as u64;
            }
            "backlogDrainRatio" => self.drain_ratio = number(value)?,
            "testDurationMinutes" => self.duration = minutes(value)?,
            "warmupDurationMinutes" => self.warm_up = minutes(value)?,
            "keyDistributor" => {
                let text = scalar(value).unwrap_or_default();
                self.distributor = KeyDistributor::from_str(text.trim(), true).map_err(|_| {
                    anyhow!("{text:?} is not NO_KEY, KEY_ROUND_ROBIN or RANDOM_NANO")
                })?;
            }
            "useRandomizedPayloads" => {}
            "randomBytesRatio" if randomized => self.random_ratio = number(value)?,
            "randomizedPayloadPoolSize" if randomized => self.distinct_values = count(value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn validate(&self) -> Result<()> {
        for (name, count) in [
            ("topics", self.topics),
            ("partitions", self.partitions),
            ("threads", self.threads),
            ("distinct values", self.distinct_values),
            ("keys", self.keys.unwrap_or(1) as usize),
            ("records", self.records.unwrap_or(1) as usize),
            ("records per key", self.key_repeat as usize),
            ("batches per marker", self.marker_every as usize),
        ] {
            ensure!(count > 0, "the number of {name} must be at least 1");
        }
        let has_own_keys = self.distributor == KeyDistributor::RoundRobin
            && (self.keys, self.key_repeat) == (Some(self.producers as u64), 1)
            && (self.in_flight, self.request_bytes.max(1)) == (1, 1);
        let is_alone = self.producers == 1 && self.distributor != KeyDistributor::None;
        ensure!(
            !self.expects || is_alone || has_own_keys,
            "--expect needs keys and one producer, or else as many --keys as --producers, \
             with --in-flight 1 and --request-size 1"
        );
        let clients = self.subscriptions.saturating_mul(self.producers.max(1));
        let streams = [self.topics, self.partitions, clients.max(self.producers)];
        let streams = streams
            .iter()
            .fold(1, |n: u128, &m| n.saturating_mul(m as u128));
        ensure!(
            streams <= MAX_STREAMS,
            "topics, partitions and clients multiply to {streams}, and one run takes {MAX_STREAMS}"
        );
        ensure!(
            (Stamp::SIZE..=64 << 20).contains(&self.value_bytes),
            "a record's size must be from {} bytes, which time and number it, to 64 MiB",
            Stamp::SIZE
        );
        ensure!(
            self.batch_bytes.max(self.request_bytes) <= 64 << 20,
            "a batch or a request can be at most 64 MiB"
        );
        ensure!(
            (1..=5).contains(&self.in_flight),
            "an idempotent producer can have from 1 to 5 requests in flight"
        );
        ensure!(
            self.rate == 0.0 || (0.001..=1e12).contains(&self.rate),
            "the rate must be a positive number of records a second, or 0 for no limit"
        );
        ensure!(
            self.random_ratio <= 1.0 && self.drain_ratio <= 1.0,
            "randomBytesRatio and backlogDrainRatio must be from 0 to 1"
        );
        let year = Duration::from_secs(365 * 86_400);
        ensure!(
            !self.duration.is_zero() && self.duration.max(self.warm_up).max(self.linger) <= year,
            "the duration must be above 0, and no time may be more than a year"
        );
        let reads = self.subscriptions > 0;
        ensure!(
            !reads || self.consumers > 0,
            "a subscription needs at least 1 consumer"
        );
        ensure!(
            self.producers > 0 || (reads && self.topic.is_some()),
            "a run without producers reads an existing topic: give --topic and a subscription"
        );
        ensure!(
            self.backlog_bytes == 0 || (reads && self.rate > 0.0),
            "a backlog needs a fixed rate and a subscription"
        );
        Ok(())
    }
}

fn scalar(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

fn flag(value: &Yaml) -> Result<bool> {
    let text = scalar(value).unwrap_or_default();
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => bail!("{text:?} is not true or false"),
    }
}

fn number(value: &Yaml) -> Result<f64> {
    let text = scalar(value).context("it needs a number")?;
    let number = text.trim().replace('_', "").parse().ok();
    let number = number.filter(|number| (0.0..=1e12).contains(number));
    number.with_context(|| format!("{text:?} is not a number of 0 or more, such as 10000 or 0.5"))
}

fn count(value: &Yaml) -> Result<usize> {
    let number = number(value)?;
    ensure!(number.fract() == 0.0, "{number} is not a whole number");
    Ok(number as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "name: caf\u{e9}\ntopics: 2\npartitionsPerTopic: 3\nmessageSize: 100\n\
        keyDistributor: \"RANDOM_NANO\"\npayloadFile: \"payload/payload-100b.data\"\n\
        subscriptionsPerTopic: 4\nconsumerPerSubscription: 5\nproducersPerTopic: 6\n\
        producerRate: 50_000\nconsumerBacklogSizeGB: 0.5\ntestDurationMinutes: 15 # long\n\
        randomBytesRatio: 0.5\n";

    #[test]
    fn a_file_sets_its_fields_and_names_those_without_effect() {
        let expected = Workload {
            name: "caf\u{e9}".into(),
            topics: 2,
            partitions: 3,
            value_bytes: 100,
            distributor: KeyDistributor::Random,
            subscriptions: 4,
            consumers: 5,
            producers: 6,
            rate: 50_000.0,
            backlog_bytes: 512 << 20,
            duration: Duration::from_secs(900),
            warm_up: Duration::from_secs(60),
            ..Workload::default()
        };
        for file in [FILE.into(), FILE.replace(": ", ":\u{a0}")] {
            let (workload, unused) = Workload::from_yaml(&file).unwrap();
            assert_eq!(workload, expected);
            assert_eq!(unused, ["payloadFile", "randomBytesRatio"]);
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_field_and_cause() {
        for (file, expected) in [
            ("producerRate: 10,000", "producerRate: \"10,000\" is not a"),
            ("topics: -1", "topics: \"-1\" is not a number"),
            ("topics: 1.5", "topics: 1.5 is not a whole"),
            ("topics:", "topics: it needs a number"),
            ("keyDistributor: ZIPF", "is not NO_KEY"),
            ("topics: 1\ntopics: 2", "duplicated key"),
            ("topics: 1\n---\ntopics: 2", "one workload"),
            (
                "name: Kafka\ndriverClass: x\nreplicationFactor: 3",
                "driver file",
            ),
            ("name: CI\njobs: {}", "no field of a workload"),
            ("", "one workload"),
        ] {
            let error = format!("{:#}", Workload::from_yaml(file).unwrap_err());
            assert!(error.contains(expected), "{file}: {error}");
        }
    }
}
