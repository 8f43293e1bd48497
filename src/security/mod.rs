//! Who a client is and what it may do. Nothing here touches a socket.

mod acl;
mod audit;
mod authorizer;
mod credential;
mod keyring;
mod oauth;
mod principal;
mod sasl;
mod stored;
mod subject;
mod tls;

pub use acl::{
    Acl, AclFields, AclFilter, Entry, Operation, Pattern, PatternType, Permission, Resource,
    ResourceType,
};
pub use audit::{AUDIT_PERIOD, Audit, Subject, span_both};
pub use authorizer::{Acls, Requester};
pub use credential::{Credential, ScramHash, Users};
pub use keyring::{Keyring, ListenerTls};
pub use oauth::{Bearer, KeySet, UNKNOWN_KEY, check_bearer};
pub use principal::Principal;
pub use sasl::{Entropy, Exchange, Rejection, Step};
pub use subject::certificate_principal;
pub use tls::TlsIdentity;
