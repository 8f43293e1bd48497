//! What the handlers of the group APIs share. Their errors carry no message.

use crate::kafka::Context;
use crate::model::{ApiError, ErrorCode};

impl Context {
    /// The error code of an outcome. An error is counted.
    pub(in crate::kafka) fn code<T>(&self, outcome: &Result<T, ErrorCode>) -> i16 {
        let refuse = |code: &ErrorCode| self.refuse(&ApiError::new(*code, ""));
        outcome.as_ref().err().map_or(0, refuse)
    }
}
