//! HTTP/1.1 on the shards. `server` is the transport. `admin` serves readiness and metrics, and
//! `api` the records of one key.

mod admin;
mod answer;
mod api;
mod body;
pub mod input;
mod keys;
mod server;

pub use admin::Admin;
pub use api::Api;
