//! The APIs of groups of every kind, and of their offsets.

pub mod group_admin;
pub mod group_membership;
pub mod modern_groups;
pub mod offset_commit;
pub mod offset_fetch;
pub mod share_fetch;
pub mod share_offsets;
mod share_reply;
