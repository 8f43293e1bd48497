//! A broker process, driven only from outside: through librdkafka, or request by request.

mod batch;
mod broker;
mod cluster;
mod http;
mod topic;
mod wire;

use std::time::{Duration, Instant};

pub use batch::{RawBatch, values_in};
pub use broker::{BINARY, Broker, files_in, free_port, scratch_dir};
pub use cluster::Cluster;
pub use http::{Answer, Http};
pub use topic::{Record, Topic, numbered};
pub use wire::{Wire, fetch_request, name, produce_request, text};

/// How long anything may take before a test gives up. No test depends on being faster.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits for something that must come about.
pub fn eventually(what: &str, mut check: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !check() {
        assert!(Instant::now() < deadline, "it never came about that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
