//! Faults of a cluster that are staged step by step, so that no test depends on a lucky seed.

mod catch_ups;
mod handovers;
mod losses;
mod regressions;
mod stage;
mod stalling;
