//! HTTP/1.1 on the shards. `server` is the transport, and `admin` serves readiness and metrics.

mod admin;
mod body;
mod server;

pub use admin::Admin;
