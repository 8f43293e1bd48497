//! The result of a run, as JSON and as a table.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::audit::Findings;
use super::shared::Measure;
use crate::tools::client::printable;

#[derive(Debug, Deserialize, Serialize)]
pub struct Report {
    pub name: String,
    /// Its latency is from when a record was due to its acknowledgement.
    pub produce: Option<Flow>,
    /// Its latency is from when a record was due to its arrival at a consumer.
    pub consume: Option<Flow>,
    /// In the whole run, with its warm-up.
    pub acknowledged: u64,
    pub never_sent: u64,
    pub retries: u64,
    pub check: Option<Check>,
    pub generator_cpu_seconds: f64,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Flow {
    pub seconds: f64,
    pub records: u64,
    pub records_per_second: f64,
    /// Of values, before compression.
    pub megabytes_per_second: f64,
    pub latency_ms: Option<Latency>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub p99_99: f64,
    pub max: f64,
    /// Pairs of a percentile and its latency, as far into the tail as there are samples.
    pub curve: Vec<(f64, f64)>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Check {
    pub passed: bool,
    /// Markers or the topic's configs can end records, so a missing one is no fault.
    pub gaps_allowed: bool,
    #[serde(flatten)]
    pub findings: Findings,
}

impl Flow {
    pub(super) fn new(measure: &Measure, seconds: f64) -> Self {
        let per_second = |count: u64| {
            if seconds > 0.0 {
                count as f64 / seconds
            } else {
                0.0
            }
        };
        let histogram = &measure.latency;
        let at = |percentile: f64| histogram.value_at_percentile(percentile) as f64 / 1e3;
        let nines = (histogram.len() as f64).log10().floor().clamp(1.0, 5.0);
        let curve = (0..=(nines * 20.0) as i32).map(|step| {
            let percentile = 100.0 - 100.0 / 10f64.powf(f64::from(step) / 20.0);
            (percentile, at(percentile))
        });
        Self {
            seconds,
            records: measure.records,
            records_per_second: per_second(measure.records),
            megabytes_per_second: per_second(measure.bytes) / 1e6,
            latency_ms: (!histogram.is_empty()).then(|| Latency {
                mean: histogram.mean() / 1e3,
                p50: at(50.0),
                p90: at(90.0),
                p99: at(99.0),
                p99_9: at(99.9),
                p99_99: at(99.99),
                max: histogram.max() as f64 / 1e3,
                curve: curve.collect(),
            }),
        }
    }
}

impl Check {
    pub(super) fn new(findings: Findings, gaps_allowed: bool) -> Self {
        Self {
            passed: findings.repeated_or_late == 0 && (gaps_allowed || findings.missing == 0),
            gaps_allowed,
            findings,
        }
    }
}

impl Report {
    /// The latencies that were measured, each with its name.
    pub fn latencies(&self) -> Vec<(&'static str, &Latency)> {
        let flows = [
            ("acknowledgement", &self.produce),
            ("end to end", &self.consume),
        ];
        let flows = flows.into_iter();
        flows
            .filter_map(|(name, flow)| Some((name, flow.as_ref()?.latency_ms.as_ref()?)))
            .collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", printable(&self.name))?;
        writeln!(
            f,
            "throughput          records  seconds  records/s     MB/s"
        )?;
        for (name, flow) in [("produced", &self.produce), ("consumed", &self.consume)] {
            let Some(flow) = flow else { continue };
            writeln!(
                f,
                "{name:<15} {:>11} {:>8.2} {:>10.0} {:>8.1}",
                flow.records, flow.seconds, flow.records_per_second, flow.megabytes_per_second
            )?;
        }
        let latencies = self.latencies();
        if !latencies.is_empty() {
            write!(f, "\n{:<15}", "latency, ms")?;
            for column in ["mean", "p50", "p90", "p99", "p99.9", "p99.99", "max"] {
                write!(f, " {column:>8}")?;
            }
            writeln!(f)?;
        }
        for (name, l) in latencies {
            write!(f, "{name:<15}")?;
            for value in [l.mean, l.p50, l.p90, l.p99, l.p99_9, l.p99_99, l.max] {
                write!(f, " {value:>8.2}")?;
            }
            writeln!(f)?;
        }
        writeln!(f)?;
        if self.never_sent > 0 {
            let count = self.never_sent;
            writeln!(
                f,
                "The rate was not reached: {count} records fell due and were never sent."
            )?;
        }
        if self.retries > 0 {
            writeln!(f, "Errors that were retried: {}.", self.retries)?;
        }
        match &self.check {
            Some(check) => writeln!(f, "{check}"),
            None => writeln!(f, "Not checked: the records were not read back."),
        }
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Findings {
            received,
            missing,
            repeated_or_late,
            foreign,
        } = self.findings;
        if !self.passed {
            return write!(
                f,
                "CHECK FAILED: {missing} records are missing, and {repeated_or_late} came twice or out of order."
            );
        }
        write!(
            f,
            "Checked: {} records came back once and in order.",
            received - foreign
        )?;
        if missing > 0 {
            write!(
                f,
                " {missing} did not come, which markers, rules or retention allow."
            )?;
        }
        if foreign > 0 {
            write!(f, " {foreign} came from other writers.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_fails_the_check_unless_records_may_end_and_a_repeat_always_does() {
        let passes = |missing, repeated_or_late, gaps_allowed| {
            let findings = Findings {
                missing,
                repeated_or_late,
                ..Findings::default()
            };
            Check::new(findings, gaps_allowed).passed
        };
        assert!(passes(0, 0, false) && passes(1, 0, true));
        assert!(!passes(1, 0, false) && !passes(0, 1, true));
    }
}
