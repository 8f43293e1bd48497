//! APIs that whittle lacks, answered as by a Kafka that has them turned off.

use kafka_protocol::messages::{
    AddRaftVoterRequest, AddRaftVoterResponse, CreateDelegationTokenRequest,
    CreateDelegationTokenResponse, DescribeDelegationTokenRequest, DescribeDelegationTokenResponse,
    ExpireDelegationTokenRequest, ExpireDelegationTokenResponse, RemoveRaftVoterRequest,
    RemoveRaftVoterResponse, RenewDelegationTokenRequest, RenewDelegationTokenResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::kafka::Context;
use crate::model::{ApiError, ErrorCode};
use crate::security::{Operation, Principal, Resource};

fn no_tokens(context: &Context) -> i16 {
    let code = match context.caller.principal == Principal::anonymous() {
        true => ErrorCode::DelegationTokenRequestNotAllowed,
        false => ErrorCode::DelegationTokenAuthDisabled,
    };
    context.refuse(&ApiError::new(code, "There are no delegation tokens"))
}

pub async fn create_token(
    context: &Context,
    _: CreateDelegationTokenRequest,
) -> CreateDelegationTokenResponse {
    CreateDelegationTokenResponse::default().with_error_code(no_tokens(context))
}

pub async fn renew_token(
    context: &Context,
    _: RenewDelegationTokenRequest,
) -> RenewDelegationTokenResponse {
    RenewDelegationTokenResponse::default().with_error_code(no_tokens(context))
}

pub async fn expire_token(
    context: &Context,
    _: ExpireDelegationTokenRequest,
) -> ExpireDelegationTokenResponse {
    ExpireDelegationTokenResponse::default().with_error_code(no_tokens(context))
}

pub async fn describe_tokens(
    context: &Context,
    _: DescribeDelegationTokenRequest,
) -> DescribeDelegationTokenResponse {
    DescribeDelegationTokenResponse::default().with_error_code(no_tokens(context))
}

/// What a Kafka with a static quorum says.
fn no_voter_changes(context: &Context) -> (i16, Option<StrBytes>) {
    let message =
        "Every node is a voter: add one with --join, and remove one with UnregisterBroker";
    let refusal = Err::<(), _>(ApiError::new(ErrorCode::UnsupportedVersion, message));
    let allowed = context.authorize(Operation::Alter, Resource::Cluster);
    context.status(&allowed.and(refusal))
}

pub async fn add_voter(context: &Context, _: AddRaftVoterRequest) -> AddRaftVoterResponse {
    let (code, message) = no_voter_changes(context);
    AddRaftVoterResponse::default()
        .with_error_code(code)
        .with_error_message(message)
}

pub async fn remove_voter(context: &Context, _: RemoveRaftVoterRequest) -> RemoveRaftVoterResponse {
    let (code, message) = no_voter_changes(context);
    RemoveRaftVoterResponse::default()
        .with_error_code(code)
        .with_error_message(message)
}
