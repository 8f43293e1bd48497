//! What only tests run.

pub mod simulation;
