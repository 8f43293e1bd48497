//! Who a client is and what it may do. Nothing here touches a socket.

mod acl;
mod audit;
mod authorizer;
mod credential;
mod sasl;
mod tls;

pub use acl::{
    Acl, AclFields, AclFilter, Entry, Operation, Pattern, PatternType, Permission, Resource,
    ResourceType,
};
pub use audit::{AUDIT_PERIOD, Audit, Subject, span_both};
pub use authorizer::{Acls, Caller, Principal};
pub use credential::{Credential, ScramHash, Users};
pub use sasl::{Entropy, Exchange, Rejection, Step};
pub use tls::{TlsIdentity, certificate_principal};
