//! The real engine on virtual time and a simulated disk, driven by a seed.
//!
//! Nothing here reads a real clock or an unseeded source of chance, so a failure replays from
//! its seed. `docs/durability.md` says how to run it.

mod allowance;
mod brokers;
mod cleaner_tests;
mod cluster;
mod drive;
mod journal;
mod machine;
mod medium;
mod model;
mod network;
mod node;
mod observe;
pub mod one_log;
mod process;
mod replicated;
mod script;
mod seeds;
mod staged;
mod topic;
mod wire;
mod workload;
mod world;

pub use drive::{Drive, Lie, Stall};
pub use process::Process;
pub use world::{Executor, World};
