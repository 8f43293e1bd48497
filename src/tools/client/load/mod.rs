//! An open-loop load generator that checks what comes back.
//!
//! Records fall due on a schedule that the broker cannot slow, and each is timed from then, so a
//! stall shows in every record that it delayed. A thread drives many producers, or many consumers,
//! over non-blocking sockets; threads share only the counters in [`shared::Shared`].

mod audit;
mod batch_queue;
mod consumer;
mod lifetimes;
mod plot;
mod producer;
mod report;
mod routes;
mod run;
mod shared;
mod source;
mod workload;

pub use plot::plot;
pub use report::Report;
pub use run::{Progress, run};
pub use workload::{KeyDistributor, Workload};
