//! Faults of a cluster that are staged step by step, so that no test depends on a lucky seed.

mod catch_ups;
mod conditions;
mod erasures;
mod expiries;
mod handovers;
mod losses;
mod mirrors;
mod regressions;
mod stage;
mod stalling;
