//! Transactional ids and their transactions, kept in `__transaction_state`.

mod coordinator;
mod error;
mod records;
mod slot;
#[cfg(test)]
mod tests;
mod transaction;

use std::future::ready;
use std::rc::Rc;

pub use coordinator::Listing;
pub use error::TransactionError;
pub use transaction::{Init, Phase, Transaction};

use crate::coordinator::Host;
use crate::runtime::{Report, Shard};

pub type Transactions = Host<coordinator::TransactionCoordinator>;

/// Starts this shard's coordinators, which share `memory_bytes`.
pub fn start(shard: &Rc<Shard>, memory_bytes: usize) {
    let host = Transactions::start(shard, memory_bytes);
    shard.report_with(move || ready(report(&host)));
}

fn report(host: &Transactions) -> Report {
    let mut counts = std::collections::BTreeMap::new();
    for coordinator in host.coordinators() {
        coordinator.for_each(|_, state| *counts.entry(state.phase.name()).or_insert(0.0) += 1.0);
    }
    let mut report = Report::default();
    for (state, count) in counts {
        let help = "Transactional ids that this node coordinates.";
        report.gauge(
            "whittle_transactional_ids",
            help,
            &[("state", state)],
            count,
        );
    }
    report
}
