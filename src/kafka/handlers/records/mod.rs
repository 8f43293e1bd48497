//! The APIs that write and read records, and ask where they are.

pub mod fetch;
pub mod log_dirs;
pub mod log_offsets;
pub mod produce;
