//! Presents a connection's client to the [`Service`], which decides what it may do.

use std::sync::Arc;

use super::connection::Connection;
use super::transport::Close;
use crate::cluster::{Metadata, Topic};
use crate::kafka::Context;
use crate::model::ApiError;
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

impl Connection {
    pub fn service(&self) -> &Service {
        &self.server.service
    }

    pub(in crate::kafka) fn new_caller(&self, request: &'static str, client_id: String) -> Caller {
        Caller {
            principal: self.principal.borrow().clone(),
            address: self.peer.ip(),
            client_id,
            request,
            time_slice: self.time_slice.clone(),
        }
    }

    /// Records that the client failed to show that it is `user`.
    pub(in crate::kafka) fn turn_away(
        &self,
        action: &'static str,
        client: &str,
        user: &str,
        cause: &str,
    ) -> Close {
        let caller = self.new_caller("login", client.to_owned());
        self.service()
            .note_failed_login(&caller, action, user, cause);
        Close::Unauthenticated
    }
}

/// The [`Service`]'s methods of the same names, for this request's caller.
impl Context {
    pub fn may(&self, operation: Operation, resource: Resource) -> bool {
        self.service().may(&self.caller, operation, resource)
    }

    pub fn authorize(&self, operation: Operation, resource: Resource) -> Result<(), ApiError> {
        self.service().authorize(&self.caller, operation, resource)
    }

    pub fn topic<'a>(
        &self,
        metadata: &'a Metadata,
        operation: Operation,
        name: &str,
    ) -> Result<&'a Arc<Topic>, ApiError> {
        self.service()
            .topic(&self.caller, metadata, operation, name)
    }
}
