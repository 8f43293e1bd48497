//! What only tests run.

pub mod golden;
pub mod simulation;
