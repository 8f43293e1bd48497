//! What a caller may do.

use std::sync::Arc;

use super::{Caller, Service};
use crate::cluster::{Metadata, Topic};
use crate::model::{ApiError, TopicId};
use crate::security::{Acls, Operation, Requester, Resource, ResourceType};

impl Service {
    /// Whether the caller may do `operation`. Use it where a denial only hides something.
    pub fn may(&self, caller: &Caller, operation: Operation, resource: Resource) -> bool {
        self.decide(caller, |acls, who| acls.allows(who, operation, resource))
    }

    /// Whether there is any resource of this type on which the caller may do `operation`.
    pub fn may_any(&self, caller: &Caller, operation: Operation, kind: ResourceType) -> bool {
        self.decide(caller, |acls, who| acls.allows_any(who, operation, kind))
    }

    /// Refuses with the error that Kafka has for this type of resource, and audits the refusal.
    pub fn authorize(
        &self,
        caller: &Caller,
        operation: Operation,
        resource: Resource,
    ) -> Result<(), ApiError> {
        if self.may(caller, operation, resource) {
            return Ok(());
        }
        self.audit_denial(caller, operation, resource);
        Err(resource.refusal(operation))
    }

    /// Finds a topic. Authorization comes first, so that a refusal does not say whether it exists.
    pub fn topic<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
        operation: Operation,
        name: &str,
    ) -> Result<&'a Arc<Topic>, ApiError> {
        self.authorize(caller, operation, Resource::Topic(name))?;
        metadata.topic(name)
    }

    /// Finds a topic, and then authorises: ACLs know topics only by name.
    pub fn topic_by_id<'a>(
        &self,
        caller: &Caller,
        metadata: &'a Metadata,
        operation: Operation,
        id: TopicId,
    ) -> Result<&'a Arc<Topic>, ApiError> {
        let topic = metadata.topic_by_id(id)?;
        self.authorize(caller, operation, Resource::Topic(&topic.name))?;
        Ok(topic)
    }

    fn decide(&self, caller: &Caller, by_acls: impl FnOnce(&Acls, Requester) -> bool) -> bool {
        let (config, principal) = (&self.config.security, &caller.principal);
        let is_exempt = || config.super_users.iter().any(|it| principal.is(it));
        let address = caller.address;
        let requester = Requester { principal, address };
        !config.acls || is_exempt() || by_acls(&self.cluster.metadata().acls, requester)
    }
}
