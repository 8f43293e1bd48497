//! Produce v0 to v2, which are advertised for old librdkafka's sake, and refused.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::ProduceRequest;

use super::refusal;
use crate::kafka::Context;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::reply::Reply;
use crate::model::{ApiError, ErrorCode};

/// A larger request of a version that is refused gets no answer.
const MAX_OLD_REQUEST_BYTES: usize = 2 << 20;

/// Versions 0 to 2 carry the formats that Kafka 4 removed, and `kafka-protocol` has no schema for
/// them. A request is that of version 3 without its transactional id.
pub async fn refuse(context: &Context, body: Bytes) -> Result<Reply, Close> {
    let message = "Produce v0 to v2 use record formats that are not supported; upgrade the client";
    if body.len() > MAX_OLD_REQUEST_BYTES {
        return Err(Close::Refused(message.into()));
    }
    let body = [&(-1i16).to_be_bytes(), &body[..]].concat();
    let request: ProduceRequest = context.decode(body.into(), 3).await?;
    if request.acks == 0 {
        return Err(Close::Refused(message.into()));
    }
    let mut out = Vec::new();
    out.put_i32(request.topic_data.len() as i32);
    for topic in &request.topic_data {
        out.put_i16(topic.name.len() as i16);
        out.put_slice(topic.name.as_bytes());
        out.put_i32(topic.partition_data.len() as i32);
        for partition in &topic.partition_data {
            let error = ApiError::new(ErrorCode::UnsupportedVersion, message);
            let response = refusal(context, &topic.name, partition.index, error);
            out.put_i32(response.index);
            out.put_i16(response.error_code);
            out.put_i64(response.base_offset);
            if context.version == 2 {
                out.put_i64(response.log_append_time_ms);
            }
        }
    }
    if context.version >= 1 {
        let throttle_time_ms = 0;
        out.put_i32(throttle_time_ms);
    }
    let mut frame = context.start_frame(out.len(), out.len())?;
    frame.put_slice(&out);
    Ok(context.reply_with(frame))
}
