//! The APIs of idempotent and transactional producers.

pub mod transaction_admin;
pub mod transaction_steps;
