//! A partition: a log of entries, and the state that is a fold over them.
//!
//! A write is sequenced (`write`), made durable (`storage`), and applied (`apply`). Only then is
//! it visible (`fetch`) and acknowledged. Recovery runs the same `apply` from the last
//! checkpoint. Whatever needs a clock or a scan is decided by the `cleaner`, and appended as a command.

mod apply;
mod checkpoint;
mod cleaner;
mod entry;
mod fetch;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod handle;
mod health;
mod inspect;
mod lookup;
mod metrics;
mod order;
mod producers;
mod recopy;
mod removal;
mod sequencer;
mod set;
mod settle;
mod shared;
mod snapshot;
mod state;
mod transactions;
mod validate;
mod walk;

pub use fetch::{FetchQuery, Fetched};
pub use handle::{Partition, PartitionSpec, PartitionStatus, directory_name, parse_directory_name};
pub use inspect::Inspection;
pub use lookup::TimeQuery;
pub use order::{ProducerOrder, Sent};
pub use producers::ProducerSummary;
pub use sequencer::Produced;
pub use set::Partitions;
pub use shared::Resources;
pub use state::Watermarks;
pub use validate::{BatchValidator, MAX_NAMED_RECORDS, Prepared, prepare};
