//! The APIs of consumer groups and their offsets.

pub mod group_admin;
pub mod group_membership;
pub mod offset_commit;
pub mod offset_fetch;
