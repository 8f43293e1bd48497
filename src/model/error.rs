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
    /// The records at fault, counted from 0 within their batch. The message is about the first.
    pub records: Vec<i32>,
    /// Whether a condition failed, which is no fault.
    pub is_conflict: bool,
}

impl ApiError {
    pub fn new(code: ErrorCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self {
            code,
            message: message.into(),
            records: Vec::new(),
            is_conflict: false,
        }
    }

    pub fn at_record(mut self, index: i32) -> Self {
        self.records.push(index);
        self
    }
}

/// Displays a client's text quoted, escaped and cut short, for a message or a log line.
pub struct Excerpt<'a>(pub &'a str);

impl std::fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0.char_indices().nth(255) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}
