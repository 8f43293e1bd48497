//! `whittle bench`: loads any Kafka broker, and reports what it did.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueHint};

use super::client::load::{self, KeyDistributor, Progress, Report, Workload};
use super::client::printable;
use super::connect::{Connect, parse_assignment, parse_config};
use super::interrupt::{INTERRUPTED, catch_interrupts};
use super::units::{format_size, parse_duration, parse_size};
use crate::model::{Codec, Period, TextFile};

/// Flags override the workload file, which overrides the defaults given here.
#[derive(Args)]
pub struct Bench {
    /// An OpenMessaging Benchmark workload file
    workload: Option<PathBuf>,
    /// Print the result as JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Also write the result to this file as JSON
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    json_file: Option<PathBuf>,
    /// Draw latency by percentile in this file
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    svg: Option<PathBuf>,
    /// Run nothing, and draw these JSON results together
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "svg", conflicts_with = "workload")]
    plot: Vec<PathBuf>,
    /// What to call the run, or the plot
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Show no progress
    #[arg(long, short)]
    quiet: bool,
    /// Say what would be run, and stop
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    topics: Topics,
    #[command(flatten)]
    records: Records,
    #[command(flatten)]
    load: Load,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Args)]
#[command(next_help_heading = "Topics")]
struct Topics {
    /// Use this topic and keep it; it is created if missing [default: a new one, deleted afterwards]
    #[arg(long, short, value_name = "NAME")]
    topic: Option<String>,
    /// How many topics; with --topic, they are NAME-0, NAME-1 and so on [default: 1]
    #[arg(long, value_name = "N")]
    topics: Option<usize>,
    /// Per topic that is created [default: 16]
    #[arg(long, value_name = "N")]
    partitions: Option<usize>,
    /// Of topics that are created [default: the broker's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A topic config; repeat it for more
    #[arg(long = "config", short, value_name = "NAME=VALUE", value_parser = parse_config)]
    configs: Vec<(String, String)>,
}

#[derive(Args)]
#[command(next_help_heading = "Records")]
struct Records {
    /// Of each value [default: 1KiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    record_size: Option<u64>,
    /// How many different keys to use [default: 10000 in turn, or unlimited at random]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    keys: Option<u64>,
    /// How keys are chosen [default: none, or round-robin with --keys]
    #[arg(long, value_name = "HOW", ignore_case = true)]
    key_distributor: Option<KeyDistributor>,
    /// Give each key to this many records in a row [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    key_repeat: Option<u64>,
    /// How batches are compressed [default: none]
    #[arg(long, ignore_case = true)]
    codec: Option<Codec>,
    /// A header for each batch's first record, such as whittle.purge.before=self
    #[arg(long = "marker", value_name = "NAME=VALUE", value_parser = parse_assignment)]
    markers: Vec<(String, String)>,
    /// Mark only every Nth batch of a partition [default: 1]
    #[arg(long, value_name = "N", requires = "markers")]
    marker_every: Option<u64>,
    /// Give each record the condition that its key's last record is the one sent before it
    #[arg(long, conflicts_with = "ttl")]
    expect: bool,
    /// Give each record a time to live, drawn from a range such as 1s..10m
    #[arg(long, value_name = "TIME[..TIME]", value_parser = parse_ttl)]
    ttl: Option<RangeInclusive<i64>>,
}

/// In milliseconds.
fn parse_ttl(text: &str) -> Result<RangeInclusive<i64>, String> {
    let ends = text.split_once("..").unwrap_or((text, text));
    let [least, most] = [ends.0, ends.1].map(|end| {
        let period = Period::parse(end.trim()).map_err(|cause| format!("{end:?} {cause}"));
        period.map(Period::as_ms)
    });
    let range = Some(least?..=most?).filter(|range| !range.is_empty());
    range.ok_or_else(|| "the shorter time comes first".into())
}

#[derive(Args)]
#[command(next_help_heading = "Load")]
struct Load {
    /// Records a second in all, or 0 for as many as the broker takes [default: 0]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    rate: Option<u64>,
    /// How long to measure [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// How long to run before measuring [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    warm_up: Option<Duration>,
    /// Send this many records and measure them all, instead of running for a time
    #[arg(long, value_name = "N", value_parser = parse_count, conflicts_with_all = ["duration", "warm_up"])]
    records: Option<u64>,
    /// Per topic; with 0, read what --topic already holds [default: 1]
    #[arg(long, value_name = "N")]
    producers: Option<usize>,
    /// Per topic, each of which gets every record; with 0, nothing is read or checked [default: 1]
    #[arg(long, value_name = "N")]
    subscriptions: Option<usize>,
    /// Per subscription, which share its partitions [default: 1]
    #[arg(long, value_name = "N")]
    consumers: Option<usize>,
    /// Pause the consumers until they are this far behind, and run until they have caught up
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    backlog: Option<u64>,
    /// The most in one batch, before compression [default: 256KiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    batch_size: Option<u64>,
    /// The most that a producer gathers before it must send [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    request_size: Option<u64>,
    /// Requests that a producer may have in flight to each broker [default: 5]
    #[arg(long, value_name = "N")]
    in_flight: Option<usize>,
    /// How long a batch waits for more records [default: 0ms]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    linger: Option<Duration>,
    /// Threads for producers, and as many for consumers [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    threads: Option<u8>,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        if let (Some(svg), [_, ..]) = (&self.svg, &self.plot[..]) {
            let title = self.name.as_deref().unwrap_or("Latency by percentile");
            return plot_together(title, &self.plot, svg);
        }
        let workload = self.workload()?;
        if self.dry_run {
            return Ok(writeln!(io::stdout(), "{}", summary(&workload))?);
        }
        let mut client = self.connect.client()?;
        // A path that cannot be written must not cost the run.
        let json_file = self.json_file.as_deref().map(create).transpose()?;
        let svg_file = self.svg.as_deref().map(create).transpose()?;
        if !self.quiet {
            let _ = writeln!(io::stderr(), "{}", summary(&workload));
        }
        catch_interrupts();
        let live = !self.quiet && io::stderr().is_terminal();
        let report = load::run(&mut client, &workload, &INTERRUPTED, |progress| {
            if !self.quiet {
                show(&progress, live);
            }
        });
        if live {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
        let report = report?;

        let json = serde_json::to_string(&report)? + "\n";
        let text = if self.json {
            &json
        } else {
            &report.to_string()
        };
        io::stdout().write_all(text.as_bytes())?;
        if let Some(file) = json_file {
            replace(file, &json).context("cannot write the JSON file")?;
        }
        if let Some(file) = svg_file {
            let latencies = report.latencies().into_iter();
            let curves: Vec<_> = latencies.map(|(name, l)| (name, &l.curve[..])).collect();
            replace(file, &load::plot(&report.name, &curves)).context("cannot write the SVG")?;
        }
        match report.check {
            Some(check) if !check.passed => bail!("{check}"),
            _ => Ok(()),
        }
    }

    fn workload(&self) -> Result<Workload> {
        let base = match &self.workload {
            Some(path) => {
                read(path).with_context(|| format!("cannot use the workload {path:?}"))?
            }
            None => Workload::default(),
        };
        let (topics, records, load) = (&self.topics, &self.records, &self.load);
        let size = |flag: Option<u64>, base| flag.map_or(base, |bytes| bytes as usize);
        let keyed = records.keys.is_some() || records.key_repeat.is_some();
        let distributor = records.key_distributor.unwrap_or(match base.distributor {
            KeyDistributor::None if keyed => KeyDistributor::RoundRobin,
            other => other,
        });
        ensure!(
            !keyed || distributor != KeyDistributor::None,
            "--keys and --key-repeat need a --key-distributor other than none"
        );
        let producers = load.producers.unwrap_or(base.producers);
        let workload = Workload {
            name: self.name.clone().unwrap_or(base.name),
            topic: topics.topic.clone(),
            topics: topics.topics.unwrap_or(base.topics),
            partitions: topics.partitions.unwrap_or(base.partitions),
            replication_factor: topics.replication_factor,
            configs: topics.configs.clone(),
            producers,
            subscriptions: load.subscriptions.unwrap_or(base.subscriptions),
            consumers: load.consumers.unwrap_or(base.consumers),
            threads: load.threads.map_or(base.threads, usize::from),
            value_bytes: size(records.record_size, base.value_bytes),
            distributor,
            keys: records.keys,
            key_repeat: records.key_repeat.unwrap_or(base.key_repeat),
            codec: records.codec.unwrap_or(base.codec),
            markers: records.markers.clone(),
            marker_every: records.marker_every.unwrap_or(base.marker_every),
            expects: records.expect,
            ttl_ms: records.ttl.clone(),
            rate: load.rate.map_or(base.rate, |rate| rate as f64),
            batch_bytes: size(load.batch_size, base.batch_bytes),
            request_bytes: size(load.request_size, base.request_bytes),
            in_flight: load.in_flight.unwrap_or(base.in_flight),
            linger: load.linger.unwrap_or(base.linger),
            warm_up: match load.records.is_some() || producers == 0 {
                true => Duration::ZERO,
                false => load.warm_up.unwrap_or(base.warm_up),
            },
            duration: load.duration.unwrap_or(base.duration),
            records: load.records,
            backlog_bytes: load.backlog.unwrap_or(base.backlog_bytes),
            ..base
        };
        workload.validate()?;
        Ok(workload)
    }
}

fn read(path: &Path) -> Result<Workload> {
    let (workload, unused) = Workload::from_yaml(&TextFile::read(path)?.lossy())?;
    if !unused.is_empty() {
        let names = printable(&unused.join(", "));
        let _ = writeln!(
            io::stderr(),
            "note: these fields of {path:?} are not used: {names}"
        );
    }
    Ok(workload)
}

fn plot_together(title: &str, results: &[PathBuf], svg: &Path) -> Result<()> {
    let mut curves = Vec::new();
    for path in results {
        let load =
            || Ok::<Report, anyhow::Error>(serde_json::from_str(&TextFile::read(path)?.lossy())?);
        let report = load().with_context(|| format!("cannot read a result from {path:?}"))?;
        for (kind, latency) in report.latencies() {
            curves.push((format!("{}: {kind}", report.name), latency.curve.clone()));
        }
    }
    let curves: Vec<_> = curves.iter().map(|(n, c)| (&n[..], &c[..])).collect();
    replace(create(svg)?, &load::plot(title, &curves)).context("cannot write the SVG")
}

/// Opens an output file. What it holds stays until there is a result to replace it.
fn create(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path);
    file.with_context(|| format!("cannot write to {path:?}"))
}

fn replace(mut file: File, text: &str) -> io::Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    file.write_all(text.as_bytes())
}

fn summary(workload: &Workload) -> String {
    let Workload {
        topics,
        partitions,
        producers,
        subscriptions,
        consumers,
        ..
    } = workload;
    let name = printable(&workload.name);
    if *producers == 0 {
        return format!("{name}: reading from the start; subscriptions {subscriptions}");
    }
    let time = humantime::format_duration;
    let keys = match (workload.distributor, workload.keys) {
        (KeyDistributor::None, _) => "no keys".into(),
        (KeyDistributor::RoundRobin, None) => "keys in turn".into(),
        (KeyDistributor::RoundRobin, Some(keys)) => format!("{keys} keys in turn"),
        (KeyDistributor::Random, None) => "random keys".into(),
        (KeyDistributor::Random, Some(keys)) => format!("{keys} keys at random"),
    };
    let rate = match workload.rate > 0.0 {
        true => format!("{} a second", workload.rate),
        false => "no limit on the rate".into(),
    };
    let mut length = match workload.records {
        Some(records) => format!("{records} records"),
        None => format!(
            "{} after {} of warm-up",
            time(workload.duration),
            time(workload.warm_up)
        ),
    };
    if workload.backlog_bytes > 0 {
        length += &format!(
            ", with a backlog of {}",
            format_size(workload.backlog_bytes)
        );
    }
    format!(
        "{name}: {} records, {keys}, {rate}, {length}\n\
         topics {topics}, partitions {partitions}, producers {producers}, \
         subscriptions {subscriptions}, consumers {consumers}",
        format_size(workload.value_bytes as u64)
    )
}

fn show(progress: &Progress, live: bool) {
    let line = format!(
        "{:>4} s  produced {:>8.0}/s  consumed {:>8.0}/s  backlog {:>8}  {}",
        progress.elapsed.as_secs(),
        progress.produced,
        progress.consumed,
        progress.backlog,
        progress.phase,
    );
    // Progress that nobody reads must not end the run.
    let _ = match live {
        true => write!(io::stderr(), "\r\x1b[K{line}"),
        false => writeln!(io::stderr(), "{line}"),
    };
}

/// Reads `10000`, `10_000`, `10k` or `1.5M`.
fn parse_count(text: &str) -> Result<u64, String> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let (number, scale) = match (text.strip_suffix('k'), text.strip_suffix('m')) {
        (Some(number), _) => (number, 1e3),
        (_, Some(number)) => (number, 1e6),
        // In `1.000` the point may group thousands.
        _ if text.contains('.') => ("", 1.0),
        _ => (&text[..], 1.0),
    };
    let count = number.parse::<f64>().ok().map(|n| (n * scale).round());
    let count = count.filter(|count| (0.0..=1e15).contains(count));
    let advice = || "write a whole number, such as 10000, 10k or 1.5M".to_owned();
    count.map(|count| count as u64).ok_or_else(advice)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_read_as_people_write_them() {
        let counts = ["7", "10_000", "10K", "1.5M", "1e6"].map(|text| parse_count(text).unwrap());
        assert_eq!(counts, [7, 10_000, 10_000, 1_500_000, 1_000_000]);
        for bad in ["", "-1", "1.000", "1,000", "nan", "k"] {
            assert!(parse_count(bad).is_err(), "{bad}");
        }
    }
}
