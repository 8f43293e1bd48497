//! The JSON answers of the API, and the status that goes with each of the service's errors.

use hyper::header::{
    ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::{Response, StatusCode};
use serde::Serialize;

use super::body::Body;
use crate::model::{ApiError, ErrorCode, QuotaKind};
use crate::record::json_line;
use crate::runtime::Reservation;

pub(super) struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: String,
    /// Held until the body has been sent.
    pub memory: Option<Reservation>,
    /// What counts against the client's quotas.
    pub used: Option<(QuotaKind, usize)>,
}

#[derive(Debug, PartialEq)]
pub struct Refusal {
    status: StatusCode,
    message: String,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }

    pub(super) fn bad(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }
}

impl From<ApiError> for Refusal {
    fn from(error: ApiError) -> Self {
        use ErrorCode::*;
        let status = match error.code {
            _ if error.is_conflict => StatusCode::PRECONDITION_FAILED,
            TopicAuthorizationFailed => StatusCode::FORBIDDEN,
            UnknownTopicOrPartition | UnknownTopicId => StatusCode::NOT_FOUND,
            DuplicateResource | PolicyViolation => StatusCode::CONFLICT,
            MessageTooLarge | RecordListTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            RequestTimedOut => StatusCode::GATEWAY_TIMEOUT,
            code if code.is_retriable() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        match error.records.first().filter(|_| !error.is_conflict) {
            Some(index) => Self::new(status, format!("record {index}: {error}")),
            None => Self::new(status, error.message),
        }
    }
}

impl From<Refusal> for Answer {
    fn from(Refusal { status, message }: Refusal) -> Self {
        let mut answer = Self::new(status, &serde_json::json!({ "error": message }));
        let header = match status {
            StatusCode::UNAUTHORIZED => (
                WWW_AUTHENTICATE,
                "Basic realm=\"whittle\", charset=\"UTF-8\"",
            ),
            StatusCode::METHOD_NOT_ALLOWED => (ALLOW, "GET, HEAD, POST, DELETE"),
            _ => return answer,
        };
        (answer.headers).insert(header.0, HeaderValue::from_static(header.1));
        answer
    }
}

impl Answer {
    pub fn new(status: StatusCode, body: &impl Serialize) -> Self {
        // A cache would go on serving what has ended.
        let headers = [
            (CONTENT_TYPE, "application/json"),
            (CACHE_CONTROL, "no-store"),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        Self {
            status,
            headers: HeaderMap::from_iter(
                headers.map(|(name, it)| (name, HeaderValue::from_static(it))),
            ),
            body: json_line(body) + "\n",
            memory: None,
            used: None,
        }
    }

    pub fn charging(mut self, kind: QuotaKind, bytes: usize) -> Self {
        self.used = Some((kind, bytes));
        self
    }

    pub fn into_response(self) -> Response<Body> {
        let mut response = Response::new(Body::in_pieces(self.body.into(), self.memory));
        (*response.status_mut(), *response.headers_mut()) = (self.status, self.headers);
        response
    }
}
