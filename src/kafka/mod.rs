//! Kafka's protocol: `server` has the connections, `wire` the framing, and `handlers` a folder for each family of APIs.
//!
//! `api.rs` has the table of what is served. A handler runs on its connection's shard.

pub mod api;
mod handlers;
mod server;
pub mod wire;

pub use server::listener::accept;
pub use server::memory::NetworkMemory;
pub use server::state::Server;

use server::context::{Context, text};
