//! The requests behind whittle's own commands.

use crate::kafka::Context;
use crate::kafka::server::memory::MemoryPermit;
use crate::model::ApiError;
use crate::protocol::{
    BackupMetadata, BackupMetadataRequest, BackupPullRequest, BackupPullResponse, CountLiveRequest,
    CountLiveResponse, DryRunReport, DryRunRequest, ExplainRequest, ForgetKeyRequest,
    GetKeyRequest, KeyPage, Outcome, PlaceRequest, PlaceResponse, Receipt,
};
use crate::service::RequestMemory;

const MAX_PAGE_BYTES: usize = 1 << 20;
/// A page is there as records, as a call's reply and as the response.
const PAGE_COPIES: usize = 3;

const MAX_PART_BYTES: usize = 4 << 20;

fn counted<T>(context: &Context, outcome: Result<T, ApiError>) -> Outcome<T> {
    outcome
        .inspect_err(|error| _ = context.refuse(error))
        .into()
}

pub async fn get_key(context: &Context, request: GetKeyRequest) -> Outcome<KeyPage> {
    let budget = &context.server.memory.decoded;
    let max_bytes = MAX_PAGE_BYTES
        .min(budget.capacity() / PAGE_COPIES / 4)
        .max(1);
    context.hold(MemoryPermit::Reserved(
        budget.reserve(max_bytes * PAGE_COPIES).await,
    ));
    counted(
        context,
        context
            .service()
            .read_key(&context.caller, &request, max_bytes)
            .await,
    )
}

pub async fn forget_key(context: &Context, request: ForgetKeyRequest) -> Outcome<Receipt> {
    counted(
        context,
        context
            .service()
            .forget_key(&context.caller, &request)
            .await,
    )
}

pub async fn dry_run(context: &Context, request: DryRunRequest) -> Outcome<DryRunReport> {
    counted(
        context,
        context.service().dry_run(&context.caller, &request).await,
    )
}

pub async fn explain(context: &Context, request: ExplainRequest) -> Outcome<String> {
    counted(
        context,
        context.service().explain(&context.caller, &request).await,
    )
}

pub async fn place(context: &Context, request: PlaceRequest) -> PlaceResponse {
    // They were copied out of the request.
    context.charge(request.placements.iter().map(|it| it.batches.len()).sum());
    let outcomes = context
        .service()
        .place(&context.caller, request.placements, context)
        .await;
    PlaceResponse(
        outcomes
            .into_iter()
            .map(|it| counted(context, it))
            .collect(),
    )
}

pub async fn backup_metadata(
    context: &Context,
    _: BackupMetadataRequest,
) -> Outcome<BackupMetadata> {
    counted(
        context,
        context.service().back_up_metadata(&context.caller).await,
    )
}

pub async fn backup_pull(context: &Context, request: BackupPullRequest) -> BackupPullResponse {
    let budget = &context.server.memory.large_requests;
    // The last part is gathered in two goes. A few pulls leave producers most of the room.
    let part_bytes = MAX_PART_BYTES.min(budget.capacity() / 16).max(1);
    context.hold(MemoryPermit::Reserved(budget.reserve(2 * part_bytes).await));
    counted(
        context,
        context
            .service()
            .pull_backup(&context.caller, request, part_bytes)
            .await,
    )
}

pub async fn count_live(context: &Context, request: CountLiveRequest) -> CountLiveResponse {
    let service = context.service();
    let outcome = service
        .count_live(&context.caller, &request.topic, &request.from)
        .await;
    let (error_code, message) = context.status(&outcome);
    CountLiveResponse {
        error_code,
        error_message: message.map(|it| it.to_string()),
        counts: outcome.into_iter().flatten().map(Result::ok).collect(),
    }
}
