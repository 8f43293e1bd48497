//! The APIs that describe and change configs and quotas.

pub mod alter_configs;
pub mod describe_configs;
pub mod quotas;
