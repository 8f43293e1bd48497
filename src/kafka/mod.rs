//! Kafka's protocol: connections, framing, and one file for each family of APIs.
//!
//! `api.rs` has the table of what is served. A handler runs on its connection's shard.

mod access;
mod acls;
mod alter_configs;
mod api;
mod bulk;
mod cluster_info;
mod connection;
mod context;
mod coordinated;
mod decode;
mod describe_configs;
mod draft;
mod fetch;
mod front;
#[cfg(any(test, feature = "internals"))]
pub mod fuzz;
mod group_admin;
mod group_membership;
mod guard;
mod intake;
mod listener;
mod log_dirs;
mod log_offsets;
mod memory;
mod metrics;
mod offset_commit;
mod offset_fetch;
mod outlet;
mod patience;
mod produce;
mod producer_id;
mod replicas;
mod reply;
mod session;
mod topics;
mod transaction_admin;
mod transactions;
mod transport;
mod users;

pub use front::Front;
pub use guard::Keyring;
pub use listener::accept;
pub use memory::NetworkMemory;

use context::{Context, text};
