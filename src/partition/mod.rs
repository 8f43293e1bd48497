//! A partition: a log of entries, and the state that is a fold over them.
//!
//! A write is sequenced (`write`), made durable (`storage`), and applied (`apply`). Only then is
//! it visible (`fetch`) and acknowledged. Recovery runs the same `apply` from the last
//! checkpoint. Whatever needs a clock or a scan is decided by the `cleaner`, and appended as a command.

mod apply;
mod catch_up;
mod checkpoint;
mod cleaner;
mod entry;
mod fetch;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod handle;
mod health;
mod inspect;
mod intake;
mod key_index;
mod lookup;
mod mending;
mod metrics;
mod order;
mod producers;
mod removal;
mod set;
mod settle;
mod shared;
mod state;
mod transactions;
mod walk;
mod write;

pub use fetch::{FetchQuery, Fetched};
pub use handle::{Partition, PartitionSpec, PartitionStatus, directory_name, parse_directory_name};
pub use inspect::Inspection;
pub use intake::{Intake, MAX_NAMED_RECORDS, Prepared, prepare};
pub use lookup::TimeQuery;
pub use order::{ProducerOrder, Sent};
pub use producers::ProducerSummary;
pub use set::Partitions;
pub use shared::Resources;
pub use state::Watermarks;
pub use write::Produced;
