//! SASL, ACLs and the audit trail, request by request. `tests/clients` tries TLS and stock clients.

mod audit;
mod authorization;
mod certificates;
mod commands;
mod http;
mod login;
mod oauth;
mod pki;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    CreateAclsRequest, DeleteAclsRequest, SaslAuthenticateRequest, SaslAuthenticateResponse,
    SaslHandshakeRequest,
};

use crate::harness::{Broker, Wire, free_port, scratch_dir, text};

const PASSWORD: &str = "correct horse";

/// The protocol's codes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    All = 2,
    Read,
    Write,
    Create,
    Delete,
    Alter,
    Describe,
    DescribeConfigs = 10,
    AlterConfigs,
}

/// A resource type's code, and a name.
type Resource = (i8, &'static str);
const TOPIC: Resource = (2, "orders");
const GROUP: Resource = (3, "billing");
const CLUSTER: Resource = (4, "kafka-cluster");
const TRANSACTION: Resource = (5, "ledger");

/// A broker with ACLs, a topic, and the user eve on a SASL listener. The harness's own listener
/// is the administrator's.
struct Secured {
    broker: Broker,
    sasl_port: u16,
    admin: Wire,
}

impl Secured {
    fn start(flags: &[&str]) -> Self {
        let (home, sasl_port) = (scratch_dir(), free_port());
        let password = home.path().join("password");
        std::fs::write(&password, PASSWORD).unwrap();
        let mut broker = Broker::new(flags);
        broker.flags.extend([
            "--listen".into(),
            format!(
                "{},sasl_plaintext://127.0.0.1:{sasl_port}",
                broker.address()
            ),
            "--acls".into(),
            "--super-users=ANONYMOUS".into(),
            "--bootstrap-user=eve".into(),
            format!("--bootstrap-password-file={}", password.display()),
        ]);
        broker.restart();
        broker.topic(TOPIC.1, 1, &[]);
        let admin = broker.connect();
        Self {
            broker,
            sasl_port,
            admin,
        }
    }

    fn stranger(&self) -> Wire {
        Wire::connect(self.sasl_port)
    }

    fn eve(&self) -> Wire {
        let mut wire = self.stranger();
        assert_eq!(log_in(&mut wire, "eve", PASSWORD).error_code, 0);
        wire
    }

    /// Replaces all ACLs.
    fn set_acls(&mut self, allowed: &[(Operation, Resource)], denied: &[(Operation, Resource)]) {
        let any = DeleteAclsFilter::default()
            .with_resource_type_filter(1)
            .with_resource_name_filter(None)
            .with_pattern_type_filter(1)
            .with_principal_filter(None)
            .with_host_filter(None)
            .with_operation(1)
            .with_permission_type(1);
        let deleted = self
            .admin
            .call(3, &DeleteAclsRequest::default().with_filters(vec![any]));
        assert_eq!(deleted.filter_results[0].error_code, 0);
        let allowed = allowed.iter().map(|it| acl(*it).with_permission_type(3));
        let denied = denied.iter().map(|it| acl(*it).with_permission_type(2));
        let request = CreateAclsRequest::default().with_creations(allowed.chain(denied).collect());
        let created = self.admin.call(3, &request);
        assert!(created.results.iter().all(|result| result.error_code == 0));
    }
}

fn acl((operation, (kind, name)): (Operation, Resource)) -> AclCreation {
    AclCreation::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_resource_pattern_type(3)
        .with_principal(text("User:eve"))
        .with_host(text("*"))
        .with_operation(operation as i8)
}

fn handshake(mechanism: &str) -> SaslHandshakeRequest {
    SaslHandshakeRequest::default().with_mechanism(text(mechanism))
}

fn log_in(wire: &mut Wire, user: &str, password: &str) -> SaslAuthenticateResponse {
    assert_eq!(wire.call(1, &handshake("PLAIN")).error_code, 0);
    let token = format!("\0{user}\0{password}");
    wire.call(
        2,
        &SaslAuthenticateRequest::default().with_auth_bytes(token.into()),
    )
}
