//! Requests that name a great many things: room for them, and loops over them that yield.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::TopicName;
use kafka_protocol::protocol::Decodable;

use super::memory::{MemoryPermit, OversizePermit};
use super::transport::Close;
use crate::kafka::Context;
use crate::kafka::wire::decode::{self, Probe};
use crate::runtime::within;

/// What a field may come to, decoded and with its part of the response.
const BYTES_PER_FIELD: usize = 128;
/// The holder of the oversize turn may be waiting for a place that this request has.
const TURN_PATIENCE: Duration = Duration::from_secs(60);

impl Context {
    /// Decodes the body. One that would come to more than a shard can spare takes the oversize turn.
    pub(in crate::kafka) async fn decode_bulk<T: Decodable>(
        &self,
        body: Bytes,
    ) -> Result<T, Close> {
        let spare_bytes = self.server.memory.inflated_bytes();
        if body.len() * BYTES_PER_FIELD > spare_bytes {
            let fields = Probe::<T>::run(body.clone(), self.version).map(|probe| probe.fields);
            let fields = fields.map_err(|error| decode::malformed(self.api, self.version, error));
            let bytes = fields? * BYTES_PER_FIELD;
            self.check_oversize("decoded request", bytes)?;
            if bytes > spare_bytes && !self.holds_oversize_permit() {
                self.hold(MemoryPermit::Oversize(self.take_oversize_permit().await?));
            }
            self.pace().await;
        }
        let request = self.decode(body, self.version).await?;
        self.pace().await;
        Ok(request)
    }

    /// Refuses what would not fit even the buffer that the process sets aside.
    pub(in crate::kafka) fn check_oversize(&self, what: &str, bytes: usize) -> Result<(), Close> {
        let (api, limits) = (self.api, &self.server.config.limits);
        let limit = limits.max_request_bytes.max(limits.max_inflated_bytes);
        let limit = limit.max(self.server.memory.inflated_bytes());
        match bytes <= limit {
            true => Ok(()),
            false => Err(Close::Refused(format!(
                "the {what} of {api:?} would take over {limit} bytes; ask for less at once, \
                 or raise --memory and --max-request-size"
            ))),
        }
    }

    pub(in crate::kafka) async fn take_oversize_permit(&self) -> Result<OversizePermit, Close> {
        let turn = OversizePermit::take(&self.server);
        let turn = within(self.server.scheduler(), TURN_PATIENCE, turn).await;
        turn.ok_or_else(|| Close::Refused(format!("there was no room for its {:?}", self.api)))
    }

    pub(in crate::kafka) fn collect<T>(
        &self,
        items: impl IntoIterator<Item = T>,
    ) -> impl Future<Output = Vec<T>> {
        self.caller.collect(items)
    }
}

/// Gives each topic and each of its partitions once, where it was first named and with the value
/// that it was given last.
pub async fn merge_mentions<T>(
    context: &Context,
    asked: impl Iterator<Item = (TopicName, impl Iterator<Item = (i32, T)>)>,
) -> Vec<(TopicName, Vec<(i32, T)>)> {
    let (mut topic_places, mut places) = (HashMap::new(), HashMap::new());
    let mut topics: Vec<(TopicName, Vec<_>)> = Vec::new();
    for (name, rows) in asked {
        let topic = *topic_places.entry(name.clone()).or_insert(topics.len());
        if topic == topics.len() {
            topics.push((name, Vec::new()));
        }
        let kept = &mut topics[topic].1;
        for row in rows {
            let place = *places.entry((topic, row.0)).or_insert(kept.len());
            match kept.get_mut(place) {
                Some(earlier) => *earlier = row,
                None => kept.push(row),
            }
            context.pace().await;
        }
        context.pace().await;
    }
    topics
}
