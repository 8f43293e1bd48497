//! Takes an untrusted request apart, with bounded allocation and no knowledge of its schema.
//!
//! `kafka-protocol` allocates whatever an array's length claims. So its decoder is never told a
//! length above [`LIMIT`], and is allowed fewer reads than that, which makes a longer array fail.
//! A long byte string still gets its true length. An `i32` may be a length or data, so a first pass
//! clamps it. If that pass succeeds, each clamped number was data or a checked length of bytes, and
//! a second pass may read it truthfully.

use bytes::{Buf, Bytes, TryGetError};
use kafka_protocol::messages::RequestHeader;
use kafka_protocol::protocol::Decodable;
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};

use crate::kafka::api::ApiId;
use crate::kafka::server::transport::Close;

/// The most fields that a request may have.
const LIMIT: usize = 1 << 18;
const LIMIT_AS_VARINT: &[u8] = &[0x80, 0x80, 0x10];
/// A header has four fields, and no client sends tagged ones.
const HEADER_FIELDS: usize = 64;
/// The API, its version, the correlation id and the length of the client id.
const MIN_FRAME_BYTES: usize = 10;
/// Only this much of a client id is kept.
const MAX_CLIENT_ID_BYTES: usize = 1024;

/// The first bytes of a request, which are enough to refuse it or to reserve its room.
pub struct Head {
    /// Of all that follows the size field.
    pub size: usize,
    pub api: i16,
    pub version: i16,
}

impl Head {
    pub const SIZE_BYTES: usize = 4;

    /// Gives `None` if `bytes` are too few to tell.
    pub fn parse(mut bytes: &[u8], max_size: usize) -> Result<Option<Self>, Close> {
        let hint = match bytes {
            [0x16, 0x03, ..] => "; the client speaks TLS",
            [b'G', b'E', b'T', b' ', ..] | [b'P', b'O', b'S', b'T', ..] => {
                "; the client speaks HTTP"
            }
            _ => "",
        };
        let Ok(claimed) = bytes.try_get_i32() else {
            return Ok(None);
        };
        let size = usize::try_from(claimed).unwrap_or(0);
        if !(MIN_FRAME_BYTES..=max_size).contains(&size) {
            return Err(Close::Malformed(format!(
                "a request claims {claimed} bytes, not from {MIN_FRAME_BYTES} to the limit of {max_size}{hint}"
            )));
        }
        let head = bytes.try_get_i16().ok().zip(bytes.try_get_i16().ok());
        Ok(head.map(|(api, version)| Self { size, api, version }))
    }
}

pub struct Header {
    pub correlation_id: i32,
    pub client_id: String,
}

/// Splits a frame, less its size field, into its header and its body.
pub fn header(api: ApiId, version: i16, frame: Bytes) -> Result<(Header, Bytes), Close> {
    let header_version = api.request_header_version(version);
    let mut guard = Guard::new(frame, HEADER_FIELDS, false);
    let header = RequestHeader::decode(&mut guard, header_version);
    let header = header.map_err(|error| malformed(api, version, error))?;
    let client_id = header.client_id.as_deref().unwrap_or_default();
    let kept = client_id.char_indices();
    let kept = kept.take_while(|(at, _)| *at < MAX_CLIENT_ID_BYTES);
    let header = Header {
        correlation_id: header.correlation_id,
        client_id: kept.map(|(_, character)| character).collect(),
    };
    Ok((header, guard.rest))
}

pub fn malformed(api: ApiId, version: i16, error: anyhow::Error) -> Close {
    Close::Malformed(format!(
        "a {api:?} v{version} request is malformed, or has more than {LIMIT} fields: {error}"
    ))
}

/// A body that has passed the first pass.
pub struct Probe<T> {
    pub fields: usize,
    body: Bytes,
    version: i16,
    /// What the first pass read, if it clamped nothing.
    exact: Option<T>,
}

impl<T: Decodable> Probe<T> {
    pub fn run(body: Bytes, version: i16) -> anyhow::Result<Self> {
        let mut guard = Guard::new(body.clone(), LIMIT - 2, true);
        let request = T::decode(&mut guard, version)?;
        Ok(Self {
            fields: LIMIT - 2 - guard.reads_left,
            body,
            version,
            exact: (guard.lies == 0).then_some(request),
        })
    }

    /// Frees what was decoded, while the request waits for room.
    pub fn forget(&mut self) {
        self.exact = None;
    }

    pub fn finish(self) -> anyhow::Result<T> {
        if let Some(request) = self.exact {
            return Ok(request);
        }
        let mut guard = Guard::new(self.body, LIMIT - 2, false);
        let request = T::decode(&mut guard, self.version)?;
        // The only varint that is not a length is the tag of a field.
        anyhow::ensure!(guard.lies == 0, "a field's tag is above {LIMIT}");
        Ok(request)
    }
}

struct Guard {
    rest: Bytes,
    reads_left: usize,
    clamps_i32: bool,
    /// How much was left after the last clamped number, and by how much it was clamped.
    cut: Option<(usize, usize)>,
    /// Clamped numbers that did not turn out to be lengths of bytes.
    lies: usize,
    /// The rest of a varint that stands in for a longer one.
    fake: &'static [u8],
}

impl Guard {
    fn new(rest: Bytes, reads: usize, clamps_i32: bool) -> Self {
        Self {
            rest,
            reads_left: reads,
            clamps_i32,
            cut: None,
            lies: 0,
            fake: &[],
        }
    }

    fn clamp(&mut self, number: usize) {
        self.cut = Some((self.rest.len(), number - LIMIT));
        self.lies += 1;
    }
}

impl Buf for Guard {
    fn remaining(&self) -> usize {
        match self.reads_left == 0 || !self.fake.is_empty() {
            true => 0,
            false => self.rest.len(),
        }
    }

    fn chunk(&self) -> &[u8] {
        &self.rest[..self.remaining()]
    }

    fn advance(&mut self, count: usize) {
        self.reads_left = self.reads_left.saturating_sub(1);
        self.rest.advance(count);
    }

    fn try_get_i32(&mut self) -> Result<i32, TryGetError> {
        let number = self.try_get_u32()? as i32;
        if !self.clamps_i32 || number <= LIMIT as i32 {
            return Ok(number);
        }
        self.clamp(number as usize);
        Ok(LIMIT as i32)
    }

    /// Only varints and booleans come through here.
    fn try_get_u8(&mut self) -> Result<u8, TryGetError> {
        if self.fake.is_empty() {
            let last = self.chunk().iter().take(5).position(|byte| *byte < 0x80);
            let width = 1 + last.ok_or(TryGetError {
                requested: 1,
                available: 0,
            })?;
            let digits = self.rest[..width].iter().rev();
            let number = digits.fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f));
            if number <= LIMIT {
                return Ok(self.try_get_i8()? as u8);
            }
            self.advance(width);
            self.clamp(number);
            self.fake = LIMIT_AS_VARINT;
        }
        self.fake.try_get_u8()
    }
}

impl ByteBuf for Guard {
    fn peek_bytes(&mut self, range: std::ops::Range<usize>) -> Bytes {
        self.rest.slice(range)
    }

    fn get_bytes(&mut self, count: usize) -> Bytes {
        self.rest.split_to(count)
    }

    fn try_get_bytes(&mut self, mut count: usize) -> Result<Bytes, NotEnoughBytesError> {
        if let Some((_, excess)) = self.cut.take().filter(|cut| cut.0 == self.rest.len()) {
            count += excess;
            self.lies -= 1;
        }
        match count <= self.remaining() {
            true => Ok(self.get_bytes(count)),
            false => Err(NotEnoughBytesError),
        }
    }
}
