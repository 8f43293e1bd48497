//! Who a client is and what it may do. Nothing here touches a socket or reads a clock.

mod acl;
mod authorizer;

pub use acl::{
    Acl, AclFields, AclFilter, Entry, Operation, Pattern, PatternType, Permission, Resource,
    ResourceType,
};
pub use authorizer::{Acls, Caller, Principal};
