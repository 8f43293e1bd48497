//! The APIs of users and ACLs.

pub mod acls;
pub mod users;
