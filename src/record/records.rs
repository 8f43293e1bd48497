//! The records inside a batch.

use bytes::Bytes;

use super::varint::{self, MAX_LONG_SIZE};
use super::{BatchError, BatchHeader};
use crate::model::Offset;

/// A header's name and value.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// The uncompressed records of one batch.
#[derive(Clone)]
pub struct Records {
    pub(super) header: BatchHeader,
    pub(super) bytes: Bytes,
    /// The most bytes that a length, a count or an offset may be padded to.
    pub(super) max_int_size: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    /// Well-formed, and without their count.
    headers: &'a [u8],
    /// The whole record, with its length.
    pub(super) encoded: &'a [u8],
}

impl Records {
    /// Gives as many records as the header counts, or an error and then nothing more.
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, BatchError>> {
        let mut rest = &self.bytes[..];
        let mut left = self.header.record_count;
        std::iter::from_fn(move || {
            let problem = match (left > 0, rest.is_empty()) {
                (false, true) => return None,
                (false, false) => "the batch holds more than the records that it counts",
                (true, true) => "the batch holds fewer records than it counts",
                (true, false) => match Record::take(&mut rest, &self.header, self.max_int_size) {
                    Some(record) => {
                        left -= 1;
                        return Some(Ok(record));
                    }
                    None => "a record is cut off, or its lengths do not add up",
                },
            };
            (left, rest) = (0, &[]);
            Some(Err(BatchError::Malformed(problem)))
        })
    }
}

impl<'a> Record<'a> {
    #[inline(always)]
    fn take(input: &mut &'a [u8], batch: &BatchHeader, int_size: usize) -> Option<Self> {
        let start = *input;
        let (_attributes, mut body) = varint::take_bytes(input, int_size)??.split_first()?;
        let timestamp_delta = varint::take(&mut body, MAX_LONG_SIZE)?;
        let offset_delta = varint::take(&mut body, int_size)?;
        let key = varint::take_bytes(&mut body, int_size)?;
        let value = varint::take_bytes(&mut body, int_size)?;
        let header_count = u32::try_from(varint::take(&mut body, int_size)?).ok()?;
        let headers = body;
        for _ in 0..header_count {
            take_header(&mut body, int_size)?;
        }
        body.is_empty().then(|| Self {
            offset: batch.base_offset + offset_delta,
            timestamp: if batch.log_append_time {
                batch.max_timestamp
            } else {
                batch.base_timestamp.wrapping_add(timestamp_delta)
            },
            key,
            value,
            headers,
            encoded: &start[..start.len() - input.len()],
        })
    }

    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || take_header(&mut rest, MAX_LONG_SIZE))
    }
}

#[inline]
fn take_header<'a>(input: &mut &'a [u8], int_size: usize) -> Option<Header<'a>> {
    Some((
        varint::take_bytes(input, int_size)??,
        varint::take_bytes(input, int_size)?,
    ))
}

/// Appends one record, whose offset and timestamp count from those of `batch`.
#[inline]
pub(super) fn put(
    out: &mut Vec<u8>,
    batch: &BatchHeader,
    (offset, timestamp): (Offset, i64),
    (key, value): (Option<&[u8]>, Option<&[u8]>),
    headers: &[Header],
) {
    let timestamp_delta = timestamp.wrapping_sub(batch.base_timestamp);
    let offset_delta = offset - batch.base_offset;
    let header_size =
        |(name, value): &Header| varint::size_of_bytes(Some(name)) + varint::size_of_bytes(*value);
    let size = 1
        + varint::size(timestamp_delta)
        + varint::size(offset_delta)
        + varint::size_of_bytes(key)
        + varint::size_of_bytes(value)
        + varint::size(headers.len() as i64)
        + headers.iter().map(header_size).sum::<usize>();
    varint::put(out, size as i64);
    out.push(0);
    varint::put(out, timestamp_delta);
    varint::put(out, offset_delta);
    varint::put_bytes(out, key);
    varint::put_bytes(out, value);
    varint::put(out, headers.len() as i64);
    for (name, value) in headers {
        varint::put_bytes(out, Some(name));
        varint::put_bytes(out, *value);
    }
}

/// Appends `record` without the headers that `drop` names.
pub(super) fn put_without(out: &mut Vec<u8>, record: &Record, drop: fn(&[u8]) -> bool) {
    let kept = || record.headers().filter(|(name, _)| !drop(name));
    // Everything up to the value's end stays as it is.
    let mut body = record.encoded;
    varint::take(&mut body, MAX_LONG_SIZE);
    let mut rest = body.get(1..).unwrap_or_default();
    for _delta in 0..2 {
        varint::take(&mut rest, MAX_LONG_SIZE);
    }
    for _key_and_value in 0..2 {
        varint::take_bytes(&mut rest, MAX_LONG_SIZE);
    }
    let front = &body[..body.len() - rest.len()];
    let mut headers = Vec::new();
    varint::put(&mut headers, kept().count() as i64);
    for (name, value) in kept() {
        varint::put_bytes(&mut headers, Some(name));
        varint::put_bytes(&mut headers, value);
    }
    varint::put(out, (front.len() + headers.len()) as i64);
    out.extend_from_slice(front);
    out.extend_from_slice(&headers);
}

/// Its bytes are escaped.
impl std::fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let text = |bytes: Option<&[u8]>| {
            bytes.map_or("null".into(), |it| format!("\"{}\"", it.escape_ascii()))
        };
        write!(
            f,
            "time={} key={} value={}",
            self.timestamp,
            text(self.key),
            text(self.value)
        )?;
        (self.headers())
            .try_for_each(|(name, value)| write!(f, " header {}={}", text(Some(name)), text(value)))
    }
}
