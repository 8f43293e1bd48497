//! InitProducerId.

use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use crate::kafka::Context;
use crate::model::{ApiError, ErrorCode, Producer};
use crate::security::{Operation, Resource, ResourceType};

pub async fn init_producer_id(
    context: &Context,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let outcome = init(context, request).await;
    let response = InitProducerIdResponse::default().with_error_code(context.status(&outcome).0);
    let producer = outcome.unwrap_or(Producer { id: -1, epoch: -1 });
    response
        .with_producer_id(producer.id.into())
        .with_producer_epoch(producer.epoch)
}

async fn init(context: &Context, request: InitProducerIdRequest) -> Result<Producer, ApiError> {
    match &request.transactional_id {
        Some(id) => context.authorize(Operation::Write, Resource::TransactionalId(id))?,
        None if context.may_any(Operation::Write, ResourceType::Topic) => {}
        None => context.authorize(Operation::IdempotentWrite, Resource::Cluster)?,
    }
    if (request.producer_id.0 == -1) != (request.producer_epoch == -1) {
        let message = "Give both a producer id and an epoch, or neither";
        return Err(ApiError::new(ErrorCode::InvalidRequest, message));
    }
    if let Some(id) = &request.transactional_id {
        let outcome = super::transaction_steps::init(context, id, &request).await;
        return outcome.map_err(|code| ApiError::new(code, ""));
    }
    // Clients retry this code, and give up on a storage error.
    let busy = |error: ApiError| ApiError::new(ErrorCode::CoordinatorLoadInProgress, error.message);
    let id = context.cluster().new_producer_id().await.map_err(busy)?;
    Ok(Producer { id, epoch: 0 })
}
