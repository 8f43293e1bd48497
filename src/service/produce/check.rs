//! Checks the batches of one request, within the memory and the time that a shard can spare.

use std::sync::Arc;

use bytes::Bytes;

use super::{Job, ProduceOptions, RequestMemory};
use crate::cluster::Topic;
use crate::model::{ApiError, Codec, ErrorCode};
use crate::partition::{BatchValidator, MAX_NAMED_RECORDS, Prepared, prepare};
use crate::record::BatchLimits;
use crate::runtime::off_shard;
use crate::security::{Operation, Resource};
use crate::service::{Caller, Service};

/// A batch that inflates to more than this would hold the shard for too long.
const ON_SHARD_BYTES: usize = 2 << 20;

pub struct Checker<'a, M> {
    service: &'a Service,
    caller: &'a Caller,
    memory: &'a M,
    options: ProduceOptions<'a>,
    /// The new buffers that the request's batches have been rewritten into.
    grown_bytes: usize,
    /// Whether a batch was refused for that. Checking the rest would only cost time.
    is_overgrown: bool,
    named_records: usize,
}

impl<'a, M: RequestMemory> Checker<'a, M> {
    pub fn new(
        service: &'a Service,
        caller: &'a Caller,
        memory: &'a M,
        options: ProduceOptions<'a>,
    ) -> Self {
        Self {
            service,
            caller,
            memory,
            options,
            grown_bytes: 0,
            is_overgrown: false,
            named_records: 0,
        }
    }

    pub async fn check(&mut self, topic: &Arc<Topic>, index: i32, batch: Bytes) -> Job {
        let route = self.service.cluster.route(topic, index)?;
        if self.is_overgrown {
            return Err(self.overgrown());
        }
        let prepared = self.prepare(topic, index, batch).await?;
        if topic.is_internal() {
            let message = format!("Cannot append to internal topic {}", topic.name);
            return Err(ApiError::new(ErrorCode::InvalidTopicException, message));
        }
        if prepared.header().is_transactional() {
            let id = self.options.transactional_id.ok_or_else(|| {
                let message = "A transactional batch came without a transactional id";
                ApiError::new(ErrorCode::TransactionalIdAuthorizationFailed, message)
            })?;
            self.service
                .authorize(self.caller, Operation::Write, Resource::TransactionalId(id))?;
        }
        Ok((route, prepared))
    }

    async fn prepare(
        &mut self,
        topic: &Arc<Topic>,
        index: i32,
        batch: Bytes,
    ) -> Result<Prepared, ApiError> {
        let (service, limits) = (self.service, &self.service.config.limits);
        let codec = crate::record::Batch::parse(batch.clone()).map(|batch| batch.header.codec);
        if let (Ok(Codec::Zstd), Some(message)) = (&codec, self.options.zstd_refusal) {
            return Err(ApiError::new(
                ErrorCode::UnsupportedCompressionType,
                message,
            ));
        }
        let may_delete = service.may(self.caller, Operation::Delete, Resource::Topic(&topic.name));
        let now_ms = service.shard.scheduler().now_ms();
        let check_within = |inflated_bytes| {
            let limits = BatchLimits {
                inflated_bytes,
                whole_bytes: limits.max_batch_bytes,
            };
            let (topic, batch) = (topic.clone(), batch.clone());
            move || {
                let validator = BatchValidator {
                    name: &topic.partition_name(index),
                    partition_count: topic.partitions.len(),
                    config: &topic.log_config,
                    internal: topic.is_internal(),
                    may_delete,
                    now_ms,
                    limits,
                };
                prepare(batch, &validator)
            }
        };
        // Each further try has more memory, and runs on a thread that the kernel can interrupt.
        let most = limits.max_inflated_bytes;
        let of_shard = self.memory.inflated_bytes().min(most);
        let may_inflate = codec.is_ok_and(|codec| codec != Codec::None)
            && batch.len() <= topic.log_config.max_message_bytes;
        let needs_more = |outcome: &Result<_, _>, tried| {
            may_inflate && tried < most && outcome.as_ref().is_err_and(is_too_large)
        };
        let first_limit = ON_SHARD_BYTES.min(of_shard);
        let on_shard = (batch.len() <= ON_SHARD_BYTES).then(|| check_within(first_limit)());
        let mut outcome = match on_shard {
            Some(outcome) if !needs_more(&outcome, first_limit) => outcome,
            _ => {
                let _turn = service.checking.lock().await;
                check_off_shard(check_within(of_shard)).await
            }
        };
        if needs_more(&outcome, of_shard) {
            let _turn = self.memory.borrow_oversize().await;
            outcome = check_off_shard(check_within(most)).await;
        }
        let prepared = outcome.map_err(|mut error| {
            if error.code == ErrorCode::TopicAuthorizationFailed {
                service.audit_denial(self.caller, Operation::Delete, Resource::Topic(&topic.name));
            }
            let room = MAX_NAMED_RECORDS.saturating_sub(self.named_records);
            error.records = error.records.iter().copied().take(room.max(1)).collect();
            self.named_records += error.records.len();
            error
        })?;
        self.count_growth(prepared.held_bytes().saturating_sub(batch.len()))
            .await?;
        Ok(prepared)
    }

    /// Markers take more room read than written, and so do batches that a topic stores in a weaker codec.
    async fn count_growth(&mut self, bytes: usize) -> Result<(), ApiError> {
        if bytes == 0 {
            return Ok(());
        }
        if self.grown_bytes + bytes > self.service.config.limits.max_inflated_bytes {
            self.is_overgrown = true;
            return Err(self.overgrown());
        }
        self.grown_bytes += bytes;
        self.memory.charge(bytes);
        if self.grown_bytes > self.memory.inflated_bytes() {
            self.memory.keep_oversize().await;
        }
        Ok(())
    }

    fn overgrown(&self) -> ApiError {
        let limit = self.service.config.limits.max_inflated_bytes;
        let message =
            format!("The request's batches and markers grow by more than {limit} bytes in all");
        ApiError::new(ErrorCode::MessageTooLarge, message)
    }
}

async fn check_off_shard(
    check: impl FnOnce() -> Result<Prepared, ApiError> + Send + 'static,
) -> Result<Prepared, ApiError> {
    off_shard(|| Ok(check())).await.unwrap_or_else(|error| {
        let message = format!("The broker cannot start a thread to check a large batch: {error}");
        Err(ApiError::new(ErrorCode::KafkaStorageError, message))
    })
}

fn is_too_large(error: &ApiError) -> bool {
    error.code == ErrorCode::MessageTooLarge
}
