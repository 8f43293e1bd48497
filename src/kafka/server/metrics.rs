//! What one shard counts about its connections and requests.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use kafka_protocol::messages::ApiKey;

use crate::kafka::Server;
use crate::kafka::api::ApiId;
use crate::model::ErrorCode;
use crate::runtime::{Counter, Histogram, Report};

type Refusals = (ApiId, ErrorCode, Counter);

#[derive(Default)]
pub struct Metrics {
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub moves: Counter,
    produce_latency: Histogram,
    latency: RefCell<BTreeMap<i16, (ApiId, Histogram)>>,
    errors: RefCell<BTreeMap<(i16, i16), Refusals>>,
    closures: RefCell<BTreeMap<&'static str, Counter>>,
}

impl Metrics {
    pub fn answered(&self, api: ApiId, latency: Duration) {
        if api == ApiKey::Produce {
            self.produce_latency.record(latency);
        }
        let mut by_api = self.latency.borrow_mut();
        let entry = by_api.entry(api.code());
        let (_, histogram) = entry.or_insert_with(|| (api, Histogram::default()));
        histogram.record(latency);
    }

    pub fn refused(&self, api: ApiId, code: ErrorCode) {
        let mut errors = self.errors.borrow_mut();
        let entry = errors.entry((api.code(), code.code()));
        entry.or_insert((api, code, Counter::default())).2.add(1);
    }

    pub fn closed(&self, reason: &'static str) {
        self.closures.borrow_mut().entry(reason).or_default().add(1);
    }
}

impl Server {
    pub(in crate::kafka) fn report(&self) -> Report {
        let (metrics, mut report) = (&self.metrics, Report::default());
        report.histogram(
            "whittle_produce_latency_seconds",
            "From a Produce request having been read to its records being durable and applied.",
            &[],
            &metrics.produce_latency,
        );
        report.counter(
            "whittle_connections_moved_total",
            "Connections that moved to the shard that they mostly talk to.",
            &[],
            metrics.moves.get() as f64,
        );
        for (api, latency) in metrics.latency.borrow().values() {
            report.histogram(
                "whittle_request_latency_seconds",
                "From a request having been read to its answer being ready, waits included.",
                &[("api", &format!("{api:?}"))],
                latency,
            );
        }
        for (api, code, count) in metrics.errors.borrow().values() {
            report.counter(
                "whittle_request_errors_total",
                "Error codes in responses. One response may hold several.",
                &[
                    ("api", &format!("{api:?}")),
                    ("error", &format!("{code:?}")),
                ],
                count.get() as f64,
            );
        }
        for (reason, count) in metrics.closures.borrow().iter() {
            report.counter(
                "whittle_connections_closed_total",
                "Connections that have ended, by reason.",
                &[("reason", reason)],
                count.get() as f64,
            );
        }
        report.gauge(
            "whittle_connections",
            "Open client connections.",
            &[],
            self.open_connections.get() as f64,
        );
        report.counter(
            "whittle_network_received_bytes_total",
            "Bytes of requests read from clients.",
            &[],
            metrics.received_bytes.get() as f64,
        );
        report.counter(
            "whittle_network_sent_bytes_total",
            "Bytes of responses written to clients.",
            &[],
            metrics.sent_bytes.get() as f64,
        );
        let shard = self.shard.id().to_string();
        for (name, budgets) in self.memory.budgets() {
            let labels = [("shard", shard.as_str()), ("budget", name)];
            report.gauge(
                "whittle_network_memory_bytes",
                "Memory that requests and responses have reserved.",
                &labels,
                budgets.iter().map(|it| it.used() as f64).sum(),
            );
            report.gauge(
                "whittle_network_memory_limit_bytes",
                "Memory that requests and responses may reserve before they wait.",
                &labels,
                budgets.iter().map(|it| it.capacity() as f64).sum(),
            );
        }
        report
    }
}
