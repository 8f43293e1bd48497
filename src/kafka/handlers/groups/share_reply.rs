//! Writes a ShareFetch response around its records. `kafka-protocol` would copy them twice.

use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;

use crate::coordinator::groups::delivery::Delivery;
use crate::kafka::wire::reply::put_length;
use crate::model::PartitionKey;

/// Below this, a copy costs less than a slice of its own in the write.
const COPY_BELOW_BYTES: usize = 1 << 10;
const NO_TAGS: u8 = 0;

/// An error code and its message.
type Status = (i16, Option<StrBytes>);

pub struct Part {
    pub key: PartitionKey,
    pub status: Status,
    pub acknowledgement_status: Status,
    pub delivery: Delivery,
}

/// Version 1, without its size and header. The parts of a topic must be neighbours.
pub fn encode(status: &Status, lock_duration: Duration, parts: &[Part]) -> Vec<Bytes> {
    let (mut chunks, mut out) = (Vec::new(), BytesMut::new());
    let throttle_time_ms = 0;
    out.put_i32(throttle_time_ms);
    put_status(&mut out, status);
    out.put_i32(lock_duration.as_millis() as i32);
    let topics = || parts.chunk_by(|a, b| a.key.topic == b.key.topic);
    put_length(&mut out, topics().count(), true);
    for parts in topics() {
        out.put_slice(parts[0].key.topic.0.as_bytes());
        put_length(&mut out, parts.len(), true);
        parts
            .iter()
            .for_each(|part| put_part(&mut chunks, &mut out, part));
        out.put_u8(NO_TAGS);
    }
    let node_endpoints = 0;
    put_length(&mut out, node_endpoints, true);
    out.put_u8(NO_TAGS);
    chunks.push(out.freeze());
    chunks
}

fn put_part(chunks: &mut Vec<Bytes>, out: &mut BytesMut, part: &Part) {
    let Delivery { batches, acquired } = &part.delivery;
    out.put_i32(part.key.index);
    put_status(out, &part.status);
    put_status(out, &part.acknowledgement_status);
    // With no leader named, a client asks for metadata.
    let (leader, leader_epoch) = (-1, -1);
    out.put_i32(leader);
    out.put_i32(leader_epoch);
    out.put_u8(NO_TAGS);
    put_length(out, batches.iter().map(Bytes::len).sum(), true);
    for batch in batches {
        match batch.len() < COPY_BELOW_BYTES {
            true => out.put_slice(batch),
            false => chunks.extend(
                [out.split().freeze(), batch.clone()]
                    .into_iter()
                    .filter(|it| !it.is_empty()),
            ),
        }
    }
    put_length(out, acquired.len(), true);
    for run in acquired {
        out.put_i64(run.offsets.start.0);
        out.put_i64(run.offsets.end.0 - 1);
        out.put_u16(run.deliveries);
        out.put_u8(NO_TAGS);
    }
    out.put_u8(NO_TAGS);
}

fn put_status(out: &mut BytesMut, (code, message): &Status) {
    out.put_i16(*code);
    match message {
        Some(message) => {
            put_length(out, message.len(), true);
            out.put_slice(message.as_bytes());
        }
        None => out.put_u8(0),
    }
}
