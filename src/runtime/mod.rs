//! Shards, and the tools that tasks on one shard use to wait for each other.

mod scheduler;
mod signal;
mod turn;

pub use scheduler::{Pacer, Scheduler};
pub use signal::Signal;
pub use turn::Turn;
