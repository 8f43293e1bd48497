//! The APIs that describe and change configs.

pub mod alter_configs;
pub mod describe_configs;
