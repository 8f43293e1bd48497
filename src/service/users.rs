//! Users and their SCRAM credentials.

use std::sync::Arc;

use super::{Caller, Service, WAVE};
use crate::cluster::{Change, Metadata};
use crate::model::{ApiError, ErrorCode};
use crate::runtime::Pacer;
use crate::security::{Credential, Operation, Resource, ScramHash, Users};

const MAX_USERS: usize = 100_000;
const MAX_NAME_CHARACTERS: usize = 255;

/// Replaces a user's credential for this hash, or with `None` deletes it.
pub type CredentialEdit = (ScramHash, Option<Credential>);

/// A user's credentials after all of its edits, which succeed or fail together.
fn edited(
    users: &Users,
    user: &str,
    edits: &[Result<CredentialEdit, ApiError>],
) -> Result<Vec<Credential>, ApiError> {
    // ANONYMOUS would share its ACLs with every client that has not logged in.
    let length = user.chars().count();
    if !(1..=MAX_NAME_CHARACTERS).contains(&length) || ["*", "ANONYMOUS"].contains(&user) {
        let message = format!(
            "A user's name has 1 to {MAX_NAME_CHARACTERS} characters, and is not * or ANONYMOUS"
        );
        return Err(ApiError::new(ErrorCode::UnacceptableCredential, message));
    }
    let (mut credentials, mut seen) = (users.credentials(user).to_vec(), Vec::new());
    for edit in edits {
        let (hash, new) = edit.clone()?;
        if seen.contains(&hash) {
            let message = "A credential cannot be altered twice in one request";
            return Err(ApiError::new(ErrorCode::DuplicateResource, message));
        }
        seen.push(hash);
        let had = credentials.extract_if(.., |it| it.hash == hash).count() > 0;
        if !had && new.is_none() {
            return Err(no_credential());
        }
        credentials.extend(new);
    }
    Ok(credentials)
}

fn no_credential() -> ApiError {
    ApiError::new(ErrorCode::ResourceNotFound, "There is no such credential")
}

/// The users at one moment, without their secrets.
pub struct UserListing(Arc<Users>);

impl UserListing {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.names()
    }

    /// The hash and the iterations of each.
    pub fn credentials(
        &self,
        user: &str,
    ) -> Result<impl Iterator<Item = (ScramHash, u32)>, ApiError> {
        match self.0.credentials(user) {
            [] => Err(no_credential()),
            credentials => Ok(credentials.iter().map(|it| (it.hash, it.iterations))),
        }
    }
}

impl Service {
    pub fn describe_users(&self, caller: &Caller) -> Result<UserListing, ApiError> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        Ok(UserListing(self.cluster.metadata().users.clone()))
    }

    /// Takes each user once, with its edits, and gives each user's outcome.
    pub async fn alter_users(
        &self,
        caller: &Caller,
        edits: &[(&str, Vec<Result<CredentialEdit, ApiError>>)],
    ) -> Vec<Result<(), ApiError>> {
        let allowed = self.authorize(caller, Operation::Alter, Resource::Cluster);
        let plan = |metadata: &Metadata, wave: &[(&str, Vec<_>)]| {
            allowed.clone()?;
            let (mut changes, mut count) = (Vec::new(), metadata.users.names().len());
            let outcomes = wave.iter().map(|&(user, ref edits)| {
                let credentials = edited(&metadata.users, user, edits)?;
                let is_new = metadata.users.credentials(user).is_empty();
                if is_new && count >= MAX_USERS {
                    let message = format!("There may be at most {MAX_USERS} users");
                    return Err(ApiError::new(ErrorCode::PolicyViolation, message));
                }
                count += usize::from(is_new);
                changes.push(Change::User(user.to_owned(), credentials));
                Ok(())
            });
            let outcomes: Vec<_> = outcomes.collect();
            Ok((changes, outcomes))
        };
        let mut outcomes = Vec::new();
        for wave in edits.chunks(WAVE) {
            let stored = self.cluster.update(|it| plan(it, wave)).await;
            outcomes.extend(stored.unwrap_or_else(|error| vec![Err(error.into()); wave.len()]));
            caller.pace().await;
        }
        for ((user, edits), outcome) in edits.iter().zip(&outcomes) {
            for (hash, new) in edits.iter().flatten().filter(|_| outcome.is_ok()) {
                let action = new
                    .as_ref()
                    .map_or("delete_credential", |_| "set_credential");
                self.audit_change(caller, action, user, format!("{hash:?}"));
            }
            caller.pace().await;
        }
        outcomes
    }

    /// Creates the config's first user unless it exists. Runs on one shard, once metadata is loaded.
    pub async fn bootstrap_user(&self) -> Result<(), ApiError> {
        let Some((user, password)) = &self.config.security.bootstrap_user else {
            let wants_users = self.config.listeners.iter().any(|listener| listener.sasl);
            if wants_users && self.cluster.metadata().users.names().len() == 0 {
                tracing::warn!(
                    "nobody can log in with SASL; make a first user with --bootstrap-user"
                );
            }
            return Ok(());
        };
        let (pacer, mut edits) = (&mut Pacer::new(self.shard.scheduler()), Vec::new());
        for hash in ScramHash::ALL {
            let salt = uuid::Uuid::new_v4().into_bytes();
            let credential = Credential::from_password(hash, &password.0, &salt, pacer).await;
            edits.push(Ok((hash, Some(credential))));
        }
        let plan = |metadata: &Metadata| match metadata.users.credentials(user) {
            [] => {
                let credentials = edited(&metadata.users, user, &edits)?;
                Ok((vec![Change::User(user.clone(), credentials)], true))
            }
            _ => Ok((Vec::new(), false)),
        };
        match self.cluster.update(plan).await? {
            true => tracing::info!(user, "created the first user"),
            false => tracing::info!(user, "the first user exists, and keeps its password"),
        }
        Ok(())
    }
}
