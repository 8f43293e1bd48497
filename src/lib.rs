//! whittle is a Kafka-compatible broker in which producers decide how long records live.
//!
//! The product is the `whittle` binary, and [`run`] is all of the library's public surface.
//! A module imports only from those listed after it in `docs/architecture.md`.

mod broker;
mod cli;
mod cluster;
mod coordinator;
mod http;
mod kafka;
mod key_index;
mod lifetime;
mod model;
mod partition;
mod peer;
mod protocol;
mod record;
mod replication;
mod runtime;
mod security;
mod service;
mod storage;
#[cfg(any(test, feature = "internals"))]
mod testing;
mod tls;
mod tools;

pub use cli::run;
#[doc(hidden)]
pub use runtime::Allocator;

/// What the benchmarks and fuzz targets reach. It may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::testing::fuzz::*;
}
