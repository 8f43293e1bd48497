//! What a request's client may do, and the audit lines of what it did.

use super::Context;
use super::connection::Connection;
use super::transport::Close;
use crate::model::ApiError;
use crate::security::{Acls, Caller, Operation, Resource, ResourceType, Subject};

impl Connection {
    fn subject(&self, action: &'static str, client: &str, resource: String) -> Subject {
        Subject {
            action,
            principal: self.principal.borrow().clone(),
            client: client.to_owned(),
            address: self.peer.ip(),
            resource,
        }
    }

    /// Records that the client failed to show that it is `user`.
    pub(super) fn turn_away(
        &self,
        action: &'static str,
        client: &str,
        user: &str,
        cause: &str,
    ) -> Close {
        let (guard, subject) = (&self.front.guard, self.subject(action, client, user.into()));
        guard.refusals.add(1);
        guard.audit.refusal(subject, || cause.to_owned());
        Close::Unauthenticated
    }

    fn decide(&self, by_acls: impl FnOnce(&Acls, Caller) -> bool) -> bool {
        let (config, principal) = (&self.front.config.security, &*self.principal.borrow());
        let is_exempt = || config.super_users.iter().any(|it| principal.is(it));
        let address = self.peer.ip();
        !config.acls
            || is_exempt()
            || by_acls(
                &self.front.cluster.metadata().acls,
                Caller { principal, address },
            )
    }
}

impl Context {
    /// Whether the client may do `operation`. Use it where a denial only hides something.
    pub fn may(&self, operation: Operation, resource: Resource) -> bool {
        self.decide(|acls, caller| acls.allows(caller, operation, resource))
    }

    /// Whether there is any resource of this type on which the client may do `operation`.
    pub fn may_any(&self, operation: Operation, kind: ResourceType) -> bool {
        self.decide(|acls, caller| acls.allows_any(caller, operation, kind))
    }

    /// Refuses with the error that Kafka has for this type of resource, and audits the refusal.
    pub fn authorize(&self, operation: Operation, resource: Resource) -> Result<(), ApiError> {
        if self.may(operation, resource) {
            return Ok(());
        }
        self.audit_denial(operation, resource);
        Err(resource.refusal(operation))
    }

    pub(super) fn audit_denial(&self, operation: Operation, resource: Resource) {
        let (guard, subject) = (&self.front.guard, self.did("denied", resource.name()));
        let detail = || {
            format!(
                "{:?} needs {operation:?} on the {:?}",
                self.api,
                resource.kind()
            )
        };
        guard.denials.add(1);
        guard.audit.refusal(subject, detail);
    }

    /// The subject of an audit line about this request.
    pub(super) fn did(&self, action: &'static str, resource: impl ToString) -> Subject {
        self.subject(action, &self.client_id, resource.to_string())
    }

    pub(super) fn audit_change(
        &self,
        action: &'static str,
        resource: impl ToString,
        detail: String,
    ) {
        self.front
            .guard
            .audit
            .change(self.did(action, resource), detail);
    }
}
