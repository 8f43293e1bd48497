//! What answers each API, by family.

pub mod cluster;
pub mod configs;
pub mod coordinated;
pub mod groups;
pub mod own;
pub mod records;
pub mod security;
pub mod transactions;
pub mod turned_off;
