//! AlterUserScramCredentials and DescribeUserScramCredentials.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};

use crate::kafka::server::transport::Close;
use crate::kafka::wire::draft::Draft;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode};
use crate::security::{Credential, ScramHash};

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
    let edits = Vec::from_iter(edits);
    let outcomes = context.service().alter_users(&context.caller, &edits).await;
    let results = edits.iter().zip(outcomes).map(|((user, _), outcome)| {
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
    let users = context.service().describe_users(&context.caller);
    let (code, message) = context.status(&users);
    let mut mentions: BTreeMap<&str, usize> = BTreeMap::new();
    for user in request.users.iter().flatten() {
        *mentions.entry(&user.name).or_default() += 1;
        context.pace().await;
    }
    if let (true, Ok(users)) = (mentions.is_empty(), &users) {
        mentions = users.names().map(|name| (name, 1)).collect();
    }
    let results = mentions.into_iter().map(|(user, mentions)| {
        let found = match &users {
            Err(error) => Err(error.clone()),
            Ok(_) if mentions > 1 => {
                let message = "A user cannot be described twice in one request";
                Err(ApiError::new(ErrorCode::DuplicateResource, message))
            }
            Ok(users) => users.credentials(user),
        };
        let (code, message) = context.status(&found);
        let infos = found.into_iter().flatten().map(|(hash, iterations)| {
            CredentialInfo::default()
                .with_mechanism(hash as i8)
                .with_iterations(iterations as i32)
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
