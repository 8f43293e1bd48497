//! The requests that only whittle serves.

use std::collections::BTreeMap;

use std::time::Duration;

use kafka_protocol::protocol::Request;

use super::{Client, ClientError, ConfigChange, Result, check};
use crate::model::{ErrorCode, Offset, PartitionName};
use crate::protocol::{
    CountLiveRequest, DescribePartitionsRequest, DryRunReport, DryRunRequest, ExplainRequest,
    ForgetKeyRequest, GetKeyRequest, KeyPage, MAX_COUNTED, Outcome, Receipt,
};

/// The broker answers by itself once its timeouts have passed, but a walk through a log has none.
const LONGEST_WORK: Duration = Duration::from_secs(24 * 3600);

impl<T> Outcome<T> {
    pub(super) fn into_result(self) -> Result<T> {
        self.0.map_err(|(code, message)| ClientError::Refused {
            code: ErrorCode::try_from_code(code).unwrap_or(ErrorCode::UnknownServerError),
            message,
        })
    }
}

impl Client {
    pub fn get_key(&mut self, request: &GetKeyRequest) -> Result<KeyPage> {
        let timeout_ms = self.wait_ms();
        self.ask_whittle(&GetKeyRequest {
            timeout_ms,
            ..request.clone()
        })
    }

    pub fn forget_key(&mut self, request: ForgetKeyRequest) -> Result<Receipt> {
        let timeout_ms = self.wait_ms();
        self.ask_whittle(&ForgetKeyRequest {
            timeout_ms,
            ..request
        })
    }

    pub fn dry_run(&mut self, topic: &str, changes: &[ConfigChange]) -> Result<DryRunReport> {
        self.ask_whittle(&DryRunRequest {
            topic: topic.into(),
            changes: changes.into(),
            timeout_ms: self.wait_ms(),
        })
    }

    pub fn explain(&mut self, topic: &str, partition: i32, offset: i64) -> Result<String> {
        let (topic, timeout_ms) = (topic.into(), self.wait_ms());
        self.ask_whittle(&ExplainRequest {
            topic,
            partition,
            offset,
            timeout_ms,
        })
    }

    fn wait_ms(&self) -> u64 {
        self.settings.timeout.as_millis() as u64
    }

    /// The node that answers has waited for leaders itself, so only one that is lost is replaced.
    pub(super) fn ask_whittle<T, R: Request<Response = Outcome<T>>>(
        &mut self,
        request: &R,
    ) -> Result<T> {
        let outcome = self.retry(|client| {
            client.with_any(|connection| {
                if connection.version::<R>().is_err() {
                    let cause = "the broker lacks this request; it is not whittle, or an older one";
                    return Err(ClientError::Failed(cause.into()));
                }
                connection.send(request)?;
                connection.await_response::<R>(LONGEST_WORK)
            })
        })?;
        outcome.into_result()
    }

    pub fn is_whittle(&mut self) -> Result<bool> {
        self.retry(|client| {
            let mut outcome = Ok(false);
            for node in client.nodes()? {
                outcome = client.offers::<DescribePartitionsRequest>(node.id);
                if outcome.is_ok() {
                    break;
                }
            }
            outcome
        })
    }

    /// How many records a consumer at each of these offsets has yet to be given. It leaves out the
    /// partitions whose leader is missing, or is a broker that does not count them.
    pub fn live_records_from(
        &mut self,
        offsets: &BTreeMap<PartitionName, Offset>,
    ) -> Result<BTreeMap<PartitionName, u64>> {
        let mut counts = BTreeMap::new();
        for (node, led) in self.by_leader(offsets.keys())? {
            if !self.offers::<CountLiveRequest>(node)? {
                continue;
            }
            for names in led
                .chunk_by(|a, b| a.topic == b.topic)
                .flat_map(|it| it.chunks(MAX_COUNTED))
            {
                let request = CountLiveRequest {
                    topic: names[0].topic.to_string(),
                    from: names
                        .iter()
                        .map(|name| (name.index, offsets[name].0))
                        .collect(),
                };
                let answer = self.call_node(node, &request)?;
                check(answer.error_code, answer.error_message.as_deref(), || {
                    "cannot count records".into()
                })?;
                let found = names.iter().zip(answer.counts);
                counts.extend(found.filter_map(|(name, count)| Some((name.clone(), count?))));
            }
        }
        Ok(counts)
    }
}
