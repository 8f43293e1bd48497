//! What only tests, fuzzers and benchmarks run.

pub mod fuzz;
#[cfg(test)]
pub mod golden;
#[cfg(test)]
pub mod simulation;
