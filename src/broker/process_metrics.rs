//! The process as a whole, as `/metrics` shows it. Names with `process_` are Prometheus's own.

use std::future::ready;

use crate::runtime::{Report, Shard};

/// Call it on one shard only, since the shards' samples are added up.
pub fn register(shard: &Shard, memory_bytes: u64) {
    let started = shard.scheduler().now_ms() as f64 / 1000.0;
    shard.report_with(move || {
        let mut report = Report::default();
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        report.gauge("whittle_build_info", "Always 1.", &version, 1.0);
        let mut gauge = |name, help, value| report.gauge(name, help, &[], value);
        gauge(
            "process_start_time_seconds",
            "When the broker started.",
            started,
        );
        gauge(
            "whittle_memory_limit_bytes",
            "The bound that --memory sets.",
            memory_bytes as f64,
        );
        if let Some(bytes) = resident_bytes() {
            gauge(
                "process_resident_memory_bytes",
                "Memory in use by the whole process.",
                bytes,
            );
        }
        ready(report)
    });
}

/// procfs never waits for a disk, so a shard may read it directly.
fn resident_bytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|it| it.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0)
}
