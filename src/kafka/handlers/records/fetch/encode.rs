//! Writes a Fetch response around its records. `kafka-protocol` would copy them.

use bytes::{BufMut, Bytes, BytesMut};

use super::session::TopicRef;
use crate::kafka::Context;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::reply::{Reply, put_length};
use crate::partition::Fetched;
use crate::runtime::Reservation;

/// Below this, a copy costs less than a slice of its own in the write.
const COPY_BELOW_BYTES: usize = 1 << 10;
/// About what a partition's fields take.
const PART_BYTES: usize = 64;

/// One partition's part of the response.
pub struct Part {
    pub topic: TopicRef,
    pub index: i32,
    /// Or the error code.
    pub outcome: Result<Fetched, i16>,
    pub lists_aborted: bool,
}

/// A response without its size and header.
pub struct Body {
    chunks: Vec<Bytes>,
    tail: BytesMut,
    version: i16,
}

pub fn encode(version: i16, error_code: i16, session_id: i32, parts: Vec<Part>) -> Body {
    let slices = parts.iter().flat_map(|part| &part.outcome);
    let slices = slices.flat_map(|fetched| &fetched.batches).map(Bytes::len);
    let copied: usize = slices.filter(|size| *size < COPY_BELOW_BYTES).sum();
    let mut body = Body {
        chunks: Vec::new(),
        tail: BytesMut::with_capacity(copied + (parts.len() + 1) * PART_BYTES),
        version,
    };
    let throttle_time_ms = 0;
    body.tail.put_i32(throttle_time_ms);
    if version >= 7 {
        body.tail.put_i16(error_code);
        body.tail.put_i32(session_id);
    }
    let topics = || parts.chunk_by(|a, b| a.topic == b.topic);
    body.put_length(topics().count());
    for parts in topics() {
        body.put_topic(&parts[0].topic);
        body.put_length(parts.len());
        parts.iter().for_each(|part| body.put_part(part));
        body.put_no_tags();
    }
    body.put_no_tags();
    body.cut();
    body
}

impl Body {
    pub fn into_reply(self, context: &Context, mut memory: Reservation) -> Result<Reply, Close> {
        let size = self.chunks.iter().map(Bytes::len).sum();
        memory.resize(size);
        let head = context.start_frame(size, 0)?.freeze();
        let chunks = std::iter::once(head).chain(self.chunks).collect();
        Ok(Reply { chunks, memory })
    }

    fn put_topic(&mut self, topic: &TopicRef) {
        match topic {
            TopicRef::Id(id) => self.tail.put_slice(id.0.as_bytes()),
            TopicRef::Name(name) => {
                match self.is_flexible() {
                    true => self.put_length(name.len()),
                    false => self.tail.put_i16(name.len() as i16),
                }
                self.tail.put_slice(name.as_bytes());
            }
        }
    }

    fn put_part(&mut self, part: &Part) {
        let fetched = part.outcome.as_ref().ok();
        let marks = fetched.map(|fetched| fetched.marks);
        self.tail.put_i32(part.index);
        self.tail
            .put_i16(*part.outcome.as_ref().err().unwrap_or(&0));
        self.tail.put_i64(marks.map_or(-1, |m| m.high_watermark.0));
        self.tail.put_i64(marks.map_or(-1, |m| m.last_stable.0));
        if self.version >= 5 {
            self.tail.put_i64(marks.map_or(-1, |m| m.log_start.0));
        }
        match fetched.filter(|_| part.lists_aborted) {
            Some(fetched) => {
                self.put_length(fetched.aborted.len());
                for (producer_id, first_offset) in &fetched.aborted {
                    self.tail.put_i64(*producer_id);
                    self.tail.put_i64(first_offset.0);
                    self.put_no_tags();
                }
            }
            None if self.is_flexible() => self.tail.put_u8(0),
            None => self.tail.put_i32(-1),
        }
        if self.version >= 11 {
            let preferred_read_replica = -1;
            self.tail.put_i32(preferred_read_replica);
        }
        // Never null, even on an error: some clients cannot read that.
        let batches = fetched.map_or(&[][..], |fetched| &fetched.batches);
        self.put_length(batches.iter().map(Bytes::len).sum());
        for slice in batches {
            if slice.len() < COPY_BELOW_BYTES {
                self.tail.put_slice(slice);
            } else {
                self.cut();
                self.chunks.push(slice.clone());
            }
        }
        self.put_no_tags();
    }

    fn is_flexible(&self) -> bool {
        self.version >= 12
    }

    fn put_length(&mut self, length: usize) {
        let is_flexible = self.is_flexible();
        put_length(&mut self.tail, length, is_flexible);
    }

    fn put_no_tags(&mut self) {
        if self.is_flexible() {
            self.tail.put_u8(0);
        }
    }

    fn cut(&mut self) {
        if !self.tail.is_empty() {
            self.chunks.push(self.tail.split().freeze());
        }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::fetch_response::{
        AbortedTransaction, FetchableTopicResponse, PartitionData,
    };
    use kafka_protocol::messages::{FetchResponse, TopicName};
    use kafka_protocol::protocol::Encodable;

    use super::*;
    use crate::kafka::text;
    use crate::model::{Offset, TopicId};
    use crate::partition::Watermarks;

    fn random_part(rng: &mut fastrand::Rng, topic: &TopicRef) -> (Part, PartitionData) {
        let mut expected = PartitionData::default()
            .with_partition_index(rng.i32(..))
            .with_aborted_transactions(None)
            .with_records(Some(Bytes::new()));
        let mut part = Part {
            topic: topic.clone(),
            index: expected.partition_index,
            outcome: Err(rng.i16(1..100)),
            lists_aborted: rng.bool(),
        };
        if let (&Err(code), 0) = (&part.outcome, rng.u8(..4)) {
            return (part, expected.with_error_code(code).with_high_watermark(-1));
        }
        let [log_start, last_stable, high_watermark] = [(); 3].map(|()| Offset(rng.i64(0..)));
        let slice = |_| Bytes::from(vec![rng.u8(..); rng.usize(..3 * COPY_BELOW_BYTES)]);
        let batches: Vec<_> = (0..part.index & 7).map(slice).collect();
        let aborted = vec![(rng.i64(..), Offset(rng.i64(..))); rng.usize(..3)];
        let listed = aborted.iter().map(|(id, first)| {
            AbortedTransaction::default()
                .with_producer_id((*id).into())
                .with_first_offset(first.0)
        });
        expected.aborted_transactions = part.lists_aborted.then(|| listed.collect());
        expected.records = Some(batches.concat().into());
        expected.high_watermark = high_watermark.0;
        expected.last_stable_offset = last_stable.0;
        expected.log_start_offset = log_start.0;
        part.outcome = Ok(Fetched {
            withheld_bytes: 0,
            marks: Watermarks {
                log_start,
                last_stable,
                high_watermark,
                log_end: high_watermark,
            },
            size_bytes: batches.iter().map(Bytes::len).sum(),
            batches,
            aborted,
        });
        (part, expected)
    }

    #[test]
    fn every_version_is_written_as_kafka_protocol_writes_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        for version in (4..=18).cycle().take(600) {
            let (mut parts, mut expected) = (Vec::new(), FetchResponse::default());
            for n in 0..rng.usize(..4) {
                let (name, id) = ("t".repeat(n * 70), uuid::Uuid::from_u128(rng.u128(..)));
                let topic = match version >= 13 {
                    true => TopicRef::Id(TopicId(id)),
                    false => TopicRef::Name(name.as_str().into()),
                };
                let (ours, theirs): (Vec<_>, _) =
                    (0..=n).map(|_| random_part(&mut rng, &topic)).unzip();
                parts.extend(ours);
                let topic = FetchableTopicResponse::default().with_topic_id(id);
                let topic = topic.with_topic(TopicName(text(&name)));
                expected.responses.push(topic.with_partitions(theirs));
            }
            expected.session_id = if version >= 7 { rng.i32(..) } else { 0 };
            let mut bytes = Vec::new();
            expected.encode(&mut bytes, version).unwrap();
            let body = encode(version, 0, expected.session_id, parts);
            assert!(body.chunks.concat() == bytes, "version {version}");
        }
    }
}
