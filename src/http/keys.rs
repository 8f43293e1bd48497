//! `/v1/topics/{topic}/keys/{key}`: translates a request for the service, and its outcome for the client.
//!
//! `docs/openapi.json` describes it.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::{Body as _, Incoming};
use hyper::header::{CONTENT_TYPE, ETAG, HeaderMap, HeaderValue, IF_MATCH, IF_NONE_MATCH};
use hyper::{Method, Request, StatusCode};
use serde_json::json;

use super::answer::{Answer, Refusal};
use super::input::{KeyPath, Query, parse_expectation, parse_records};
use crate::model::QuotaKind;
use crate::protocol::{ForgetKeyRequest, GetKeyRequest};
use crate::runtime::{Budget, Scheduler, within};
use crate::service::{Caller, KeyAppend, Service};

const DEFAULT_TIMEOUT_MS: u64 = 30_000;
const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_PAGE_BYTES: usize = 1 << 20;
/// What a byte of a body may come to when it is parsed, or one of a page when it is escaped.
const GROWTH: usize = 16;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct KeyApi {
    pub service: Rc<Service>,
    pub scheduler: Rc<dyn Scheduler>,
    /// For bodies and answers.
    pub memory: Rc<Budget>,
}

impl KeyApi {
    pub async fn answer(
        &self,
        caller: &Caller,
        request: Request<Incoming>,
    ) -> Result<Answer, Refusal> {
        let (head, body) = request.into_parts();
        let path = KeyPath::parse(head.uri.path())?;
        let mut query = Query::parse(head.uri.query().unwrap_or_default())?;
        let partition = query.take("partition", "a partition's number")?;
        let timeout_ms = query
            .take_duration("timeout")?
            .unwrap_or(DEFAULT_TIMEOUT_MS);
        match head.method {
            Method::GET | Method::HEAD => {
                let asked = GetKeyRequest {
                    from: query.take("from", "an offset")?,
                    last: query.take("last", "a count")?,
                    limit: query.take("limit", "a count")?,
                    cursor: query.take("cursor", "a cursor")?,
                    topic: path.topic,
                    key: path.key,
                    partition,
                    timeout_ms,
                };
                query.finish()?;
                self.get(caller, &asked).await
            }
            Method::POST => {
                query.finish()?;
                let expected = parse_expectation(&head.headers)?;
                require_json(&head.headers)?;
                let length = body
                    .size_hint()
                    .exact()
                    .map_or(MAX_BODY_BYTES, |it| it as usize);
                let _memory = self
                    .memory
                    .reserve(length.min(MAX_BODY_BYTES) * GROWTH)
                    .await;
                let bytes = within(&self.scheduler, BODY_TIMEOUT, read_body(body)).await;
                let late = || {
                    Refusal::new(
                        StatusCode::REQUEST_TIMEOUT,
                        "the body did not arrive in time",
                    )
                };
                let bytes = bytes.ok_or_else(late)??;
                let records = parse_records(&bytes)?;
                let asked = KeyAppend {
                    topic: &path.topic,
                    key: &path.key,
                    partition,
                    expected,
                    records: &records,
                    timeout: Duration::from_millis(timeout_ms),
                };
                let (partition, first) = self.service.append_to_key(caller, asked).await?;
                let offsets = Vec::from_iter((first.0..).take(records.len()));
                let body = json!({ "partition": partition, "offsets": offsets });
                Ok(Answer::new(StatusCode::CREATED, &body)
                    .charging(QuotaKind::ProducedBytes, bytes.len()))
            }
            Method::DELETE => {
                let asked = ForgetKeyRequest {
                    erase: query.take_flag("erase")?,
                    tombstone: query.take_flag("tombstone")?,
                    topic: path.topic,
                    key: path.key,
                    partition,
                    timeout_ms,
                };
                query.finish()?;
                if [IF_MATCH, IF_NONE_MATCH]
                    .iter()
                    .any(|it| head.headers.contains_key(it))
                {
                    return Err(Refusal::bad(
                        "DELETE takes no condition; POST a key marker with one",
                    ));
                }
                let receipt = self.service.forget_key(caller, &asked).await?;
                Ok(Answer::new(StatusCode::OK, &receipt))
            }
            _ => Err(Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "the methods are GET, POST and DELETE",
            )),
        }
    }

    async fn get(&self, caller: &Caller, asked: &GetKeyRequest) -> Result<Answer, Refusal> {
        let max_bytes = MAX_PAGE_BYTES
            .min(self.memory.capacity() / GROWTH / 8)
            .max(1);
        let mut memory = self.memory.reserve(max_bytes * GROWTH).await;
        let page = self.service.read_key(caller, asked, max_bytes).await?;
        if page.holders.is_empty() {
            return Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "no partition has a record with this key",
            ));
        }
        let mut answer = Answer::new(StatusCode::OK, &page.as_json());
        if let [(index, offset)] = page.holders[..] {
            let tag = HeaderValue::try_from(format!("\"{}-{index}@{offset}\"", asked.topic));
            answer.headers.extend(tag.map(|tag| (ETAG, tag)));
        }
        let size_bytes = answer.body.len();
        memory.resize(size_bytes);
        answer.memory = Some(memory);
        Ok(answer.charging(QuotaKind::FetchedBytes, size_bytes))
    }
}

/// A web page cannot send this type to another origin without asking first, which is never allowed.
fn require_json(headers: &HeaderMap) -> Result<(), Refusal> {
    let kind = headers
        .get(CONTENT_TYPE)
        .and_then(|it| it.to_str().ok()?.split(';').next());
    match kind.is_some_and(|it| it.trim().eq_ignore_ascii_case("application/json")) {
        true => Ok(()),
        false => Err(Refusal::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "POST needs Content-Type: application/json",
        )),
    }
}

async fn read_body(mut body: Incoming) -> Result<Vec<u8>, Refusal> {
    let mut bytes = Vec::new();
    while let Some(frame) = poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await {
        let frame =
            frame.map_err(|error| Refusal::bad(format!("cannot read the body: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > MAX_BODY_BYTES {
            let message = format!("the body is over {} MiB", MAX_BODY_BYTES >> 20);
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}
