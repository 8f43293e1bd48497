//! Measurements that a shard keeps in plain cells, and the report that they are gathered into.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Duration;

/// The upper bounds of a histogram's buckets.
const BOUNDS_US: [u64; 17] = [
    50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000,
    1_000_000, 2_500_000, 5_000_000, 10_000_000,
];

#[derive(Debug, Default)]
pub struct Counter(Cell<u64>);

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.set(self.0.get().wrapping_add(count));
    }

    pub fn get(&self) -> u64 {
        self.0.get()
    }
}

/// Counts durations from 50 µs to 10 s.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    buckets: [Cell<u64>; BOUNDS_US.len() + 1],
    sum: Cell<Duration>,
}

impl Histogram {
    pub fn record(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        let bucket = &self.buckets[BOUNDS_US.partition_point(|bound| *bound < micros)];
        bucket.set(bucket.get() + 1);
        self.sum.set(self.sum.get().saturating_add(duration));
    }

    fn add(&self, other: &Self) {
        for (mine, theirs) in self.buckets.iter().zip(&other.buckets) {
            mine.set(mine.get() + theirs.get());
        }
        self.sum.set(self.sum.get().saturating_add(other.sum.get()));
    }
}

/// Samples by name and labels. It displays in Prometheus's text format.
///
/// A sample that is given twice, as by two shards, is added up.
#[derive(Default)]
pub struct Report {
    families: BTreeMap<&'static str, Family>,
}

struct Family {
    kind: &'static str,
    help: &'static str,
    /// Keyed by the labels as printed, without braces.
    samples: BTreeMap<String, Sample>,
}

enum Sample {
    Number(f64),
    Histogram(Box<Histogram>),
}

type Labels<'a> = &'a [(&'a str, &'a str)];

impl Report {
    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: Labels, value: f64) {
        let family = self.family(name, "counter", help);
        family.add(print_labels(labels), Sample::Number(value));
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str, labels: Labels, value: f64) {
        let family = self.family(name, "gauge", help);
        family.add(print_labels(labels), Sample::Number(value));
    }

    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels,
        value: &Histogram,
    ) {
        let sample = Sample::Histogram(Box::new(value.clone()));
        let family = self.family(name, "histogram", help);
        family.add(print_labels(labels), sample);
    }

    fn family(
        &mut self,
        name: &'static str,
        kind: &'static str,
        help: &'static str,
    ) -> &mut Family {
        self.families.entry(name).or_insert(Family {
            kind,
            help,
            samples: BTreeMap::new(),
        })
    }
}

impl Family {
    fn add(&mut self, labels: String, sample: Sample) {
        match (self.samples.get_mut(&labels), &sample) {
            (Some(Sample::Number(sum)), Sample::Number(value)) => *sum += value,
            (Some(Sample::Histogram(sum)), Sample::Histogram(value)) => sum.add(value),
            _ => drop(self.samples.insert(labels, sample)),
        }
    }
}

impl FromIterator<Report> for Report {
    fn from_iter<I: IntoIterator<Item = Report>>(parts: I) -> Self {
        let mut whole = Self::default();
        for (name, part) in parts.into_iter().flat_map(|part| part.families) {
            let family = whole.family(name, part.kind, part.help);
            for (labels, sample) in part.samples {
                family.add(labels, sample);
            }
        }
        whole
    }
}

fn print_labels(labels: Labels) -> String {
    let mut text = String::new();
    for (name, value) in labels {
        text.extend([if text.is_empty() { "" } else { "," }, name, "=\""]);
        for character in value.chars() {
            match character {
                '\n' => text.push_str("\\n"),
                '"' | '\\' => text.extend(['\\', character]),
                // The format has no escape for these, and a terminal would obey them.
                _ if character.is_control() => {
                    let _ = write!(text, "\\\\u{{{:x}}}", u32::from(character));
                }
                _ => text.push(character),
            }
        }
        text.push('"');
    }
    text
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, family) in &self.families {
            writeln!(f, "# HELP {name} {}", family.help)?;
            writeln!(f, "# TYPE {name} {}", family.kind)?;
            for (labels, sample) in &family.samples {
                let (braced, comma) = match labels.is_empty() {
                    true => (String::new(), ""),
                    false => (format!("{{{labels}}}"), ","),
                };
                let histogram = match sample {
                    Sample::Histogram(histogram) => histogram,
                    Sample::Number(value) => {
                        writeln!(f, "{name}{braced} {value}")?;
                        continue;
                    }
                };
                let bounds = BOUNDS_US.iter().map(|us| (*us as f64 / 1e6).to_string());
                let mut count = 0;
                for (bound, bucket) in bounds.chain(["+Inf".into()]).zip(&histogram.buckets) {
                    count += bucket.get();
                    writeln!(f, "{name}_bucket{{{labels}{comma}le=\"{bound}\"}} {count}")?;
                }
                let sum = histogram.sum.get().as_secs_f64();
                writeln!(f, "{name}_sum{braced} {sum}\n{name}_count{braced} {count}")?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_break_out_of_its_line() {
        let mut report = Report::default();
        report.gauge("lag", "Lag.", &[("group", "a\"} 1\n\\\x1b")], 2.0);
        let expected = "# HELP lag Lag.\n# TYPE lag gauge\n".to_owned()
            + r#"lag{group="a\"} 1\n\\\\u{1b}"} 2"#
            + "\n";
        assert_eq!(report.to_string(), expected);
    }

    #[test]
    fn buckets_are_cumulative_and_add_up_over_reports() {
        let part = |millis| {
            let (histogram, mut report) = (Histogram::default(), Report::default());
            histogram.record(Duration::from_millis(millis));
            report.histogram("t", "Time.", &[("api", "Fetch")], &histogram);
            report
        };
        let text = Report::from_iter([part(1), part(20_000)]).to_string();
        for line in [
            "t_bucket{api=\"Fetch\",le=\"0.0005\"} 0\n",
            "t_bucket{api=\"Fetch\",le=\"0.001\"} 1\n",
            "t_bucket{api=\"Fetch\",le=\"10\"} 1\n",
            "t_bucket{api=\"Fetch\",le=\"+Inf\"} 2\n",
            "t_sum{api=\"Fetch\"} 20.001\nt_count{api=\"Fetch\"} 2\n",
        ] {
            assert!(text.contains(line), "{line} is not in {text}");
        }
    }
}
