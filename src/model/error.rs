//! A refusal as a client gets it.

use std::borrow::Cow;

pub use kafka_protocol::ResponseError as ErrorCode;

/// Kafka's error code, and a sentence that gives the cause.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    /// Text that came from a client stands in it escaped, so it is safe to log.
    pub message: Cow<'static, str>,
    /// The record at fault, counted from 0 within its batch.
    pub record: Option<i32>,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self {
            code,
            message: message.into(),
            record: None,
        }
    }

    pub fn at_record(mut self, index: i32) -> Self {
        self.record = Some(index);
        self
    }
}
