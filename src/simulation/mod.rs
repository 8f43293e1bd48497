//! The real engine on virtual time and a simulated disk, driven by a seed.
//!
//! Nothing here reads a real clock or an unseeded source of chance, so a failure replays from
//! its seed. `docs/durability.md` says how to run it.

mod drive;
mod medium;
mod process;
mod world;

pub use drive::{Drive, Lie};
pub use process::Process;
pub use world::{Executor, World};
