//! whittle is a Kafka-compatible broker in which producers decide how long records live.
//!
//! The product is the `whittle` binary, and [`run`] is all of the library's public surface.
//! A module imports only from those listed after it in `docs/architecture.md`.

mod cli;

mod coordinator;

mod groups;

mod transactions;

mod security;

mod client;

mod record;
mod security;

mod model;

mod runtime;

pub use cli::run;
