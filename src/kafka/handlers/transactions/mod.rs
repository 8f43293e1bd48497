//! The APIs of idempotent and transactional producers.

pub mod producer_id;
pub mod transaction_admin;
pub mod transaction_steps;
