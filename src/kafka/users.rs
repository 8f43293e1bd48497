//! AlterUserScramCredentials and DescribeUserScramCredentials, and the first user.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use super::bulk::WAVE;
use super::draft::Draft;
use super::transport::Close;
use super::{Context, Front, text};
use crate::cluster::{Change, Metadata};
use crate::model::{ApiError, ErrorCode};
use crate::runtime::Pacer;
use crate::security::{Credential, Operation, Resource, ScramHash, Users};

const MAX_USERS: usize = 100_000;
const MAX_NAME_CHARACTERS: usize = 255;

/// Replaces a user's credential for this hash, or with `None` deletes it.
type Edit = (ScramHash, Option<Credential>);

/// A user's credentials after all of its edits, which succeed or fail together.
fn edited(
    users: &Users,
    user: &str,
    edits: &[Result<Edit, ApiError>],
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

pub async fn alter_user_scram_credentials(
    context: &Context,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let mut edits: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for it in &request.deletions {
        let edit = ScramHash::from_code(it.mechanism).map(|hash| (hash, None));
        edits.entry(&it.name).or_default().push(edit);
        context.pace().await;
    }
    for it in &request.upsertions {
        let edit = ScramHash::from_code(it.mechanism).and_then(|hash| {
            let new = Credential::from_salted(hash, it.iterations, &it.salt, &it.salted_password);
            Ok((hash, Some(new?)))
        });
        edits.entry(&it.name).or_default().push(edit);
        context.pace().await;
    }
    let allowed = context.authorize(Operation::Alter, Resource::Cluster);
    let edits = Vec::from_iter(edits);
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
        let stored = context.cluster().update(|it| plan(it, wave)).await;
        outcomes.extend(stored.unwrap_or_else(|error| vec![Err(error); wave.len()]));
        context.pace().await;
    }
    let results = edits.iter().zip(outcomes).map(|((user, edits), outcome)| {
        for (hash, new) in edits.iter().flatten().filter(|_| outcome.is_ok()) {
            let action = new
                .as_ref()
                .map_or("delete_credential", |_| "set_credential");
            context.audit_change(action, user, format!("{hash:?}"));
        }
        let (code, message) = context.status(&outcome);
        AlterUserScramCredentialsResult::default()
            .with_user(text(user))
            .with_error_code(code)
            .with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(context.collect(results).await)
}

pub async fn describe_user_scram_credentials(
    context: &Context,
    request: DescribeUserScramCredentialsRequest,
    draft: &mut Draft<'_>,
) -> Result<(), Close> {
    let allowed = context.authorize(Operation::Describe, Resource::Cluster);
    let (code, message) = context.status(&allowed);
    let users = context.cluster().metadata().users.clone();
    let mut mentions: BTreeMap<&str, usize> = BTreeMap::new();
    for user in request.users.iter().flatten() {
        *mentions.entry(&user.name).or_default() += 1;
        context.pace().await;
    }
    if mentions.is_empty() && allowed.is_ok() {
        mentions = users.names().map(|name| (name, 1)).collect();
    }
    let results = mentions.into_iter().map(|(user, mentions)| {
        let found = allowed
            .clone()
            .and_then(|()| match users.credentials(user) {
                _ if mentions > 1 => {
                    let message = "A user cannot be described twice in one request";
                    Err(ApiError::new(ErrorCode::DuplicateResource, message))
                }
                [] => Err(no_credential()),
                credentials => Ok(credentials),
            });
        let (code, message) = context.status(&found);
        let infos = found.into_iter().flatten().map(|credential| {
            CredentialInfo::default()
                .with_mechanism(credential.hash as i8)
                .with_iterations(credential.iterations as i32)
        });
        DescribeUserScramCredentialsResult::default()
            .with_user(text(user))
            .with_error_code(code)
            .with_error_message(message)
            .with_credential_infos(infos.collect())
    });
    let response = DescribeUserScramCredentialsResponse::default()
        .with_error_code(code)
        .with_error_message(message);
    draft
        .list(|results| response.clone().with_results(results), results)
        .await
}

impl Front {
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
        let (pacer, mut edits) = (&mut Pacer::new(self.scheduler()), Vec::new());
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
