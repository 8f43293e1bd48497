//! A response as it goes on the wire.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::protocol::Encodable;
use smallvec::{SmallVec, smallvec};

use crate::kafka::Context;
use crate::kafka::server::transport::Close;
use crate::runtime::Reservation;

/// The whole frame, in pieces, and the room that they take.
pub struct Reply {
    pub chunks: SmallVec<[Bytes; 1]>,
    pub memory: Reservation,
}

impl Reply {
    /// Replaces some bytes of the frame, and copies none of the others.
    pub fn overwrite(&mut self, at: usize, bytes: &[u8]) {
        let (mut start, end, mut chunks) = (0, at + bytes.len(), SmallVec::new());
        for chunk in &self.chunks {
            let [from, to] = [at, end].map(|it| it.saturating_sub(start).min(chunk.len()));
            let new = &bytes[(start + from).clamp(at, end) - at..][..to - from];
            let parts = [
                chunk.slice(..from),
                Bytes::copy_from_slice(new),
                chunk.slice(to..),
            ];
            chunks.extend(parts.into_iter().filter(|part| !part.is_empty()));
            start += chunk.len();
        }
        self.chunks = chunks;
    }
}

impl Context {
    pub(in crate::kafka) fn reply(&self, response: &impl Encodable) -> Result<Reply, Close> {
        self.reply_as(response, self.version)
    }

    pub(in crate::kafka) fn reply_as(
        &self,
        response: &impl Encodable,
        version: i16,
    ) -> Result<Reply, Close> {
        let unfit = |error| self.unfit(error);
        let size = response.compute_size(version).map_err(unfit)?;
        let mut frame = self.start_frame(size, size)?;
        response.encode(&mut frame, version).map_err(unfit)?;
        Ok(self.reply_with(frame))
    }

    pub(in crate::kafka) fn unfit(&self, error: anyhow::Error) -> Close {
        let (api, version) = (self.api, self.version);
        Close::Refused(format!(
            "the answer does not fit {api:?} v{version}: {error}"
        ))
    }

    pub(in crate::kafka) fn reply_with(&self, frame: BytesMut) -> Reply {
        Reply {
            memory: self.server.memory.answers.charge(frame.len()),
            chunks: smallvec![frame.freeze()],
        }
    }

    /// The size field and header of a response whose body is `size` long, with `room` to go on.
    pub(in crate::kafka) fn start_frame(
        &self,
        size: usize,
        room: usize,
    ) -> Result<BytesMut, Close> {
        let has_tags = self.api.response_header_version(self.version) > 0;
        let mut frame = BytesMut::with_capacity(9 + room);
        let too_long = |_| Close::Refused(format!("an answer of {size} bytes is too long"));
        frame.put_i32(i32::try_from(4 + usize::from(has_tags) + size).map_err(too_long)?);
        frame.put_i32(self.correlation_id);
        if has_tags {
            frame.put_u8(0);
        }
        Ok(frame)
    }
}

/// Writes the length of an array or a string, in a flexible version or an older one.
pub fn put_length(out: &mut impl BufMut, length: usize, is_flexible: bool) {
    if !is_flexible {
        return out.put_i32(length as i32);
    }
    let mut rest = length + 1;
    while rest >= 0x80 {
        out.put_u8(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.put_u8(rest as u8);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Budget;

    #[test]
    fn bytes_are_replaced_wherever_the_chunks_are_cut() {
        for (at, size) in (0..=6).flat_map(|at| (1..=10).map(move |size| (at, size))) {
            let mut reply = Reply {
                chunks: b"0123456789".chunks(size).map(Bytes::from_static).collect(),
                memory: Budget::new(0).charge(0),
            };
            reply.overwrite(at, b"abcd");
            let mut expected = *b"0123456789";
            expected[at..at + 4].copy_from_slice(b"abcd");
            assert_eq!(reply.chunks.concat(), expected);
        }
    }
}
