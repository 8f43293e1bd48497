//! Zigzag varints, and the byte strings that they prefix.

/// The most bytes that Java reads for a 32-bit number, however it is padded.
pub const MAX_INT_SIZE: usize = 5;
pub const MAX_LONG_SIZE: usize = 10;

/// Reads one number of at most `max_size` bytes off the front of `input`.
#[inline(always)]
pub fn take(input: &mut &[u8], max_size: usize) -> Option<i64> {
    let (zigzag, rest) = match **input {
        [low @ ..0x80, ref rest @ ..] => (u64::from(low), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => take_long(input, max_size)?,
    };
    *input = rest;
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

/// Nearly every number in a record has one or two bytes.
#[cold]
fn take_long(input: &[u8], max_size: usize) -> Option<(u64, &[u8])> {
    let mut zigzag = 0u64;
    for (n, &byte) in input.iter().take(max_size).enumerate() {
        zigzag |= u64::from(byte & 0x7f) << (7 * n);
        if byte < 0x80 {
            return Some((zigzag, &input[n + 1..]));
        }
    }
    None
}

/// Reads a length and that many bytes. The inner `None` is a null.
#[inline(always)]
pub fn take_bytes<'a>(input: &mut &'a [u8], max_size: usize) -> Option<Option<&'a [u8]>> {
    match take(input, max_size)? {
        -1 => Some(None),
        length => {
            let (bytes, rest) = input.split_at_checked(usize::try_from(length).ok()?)?;
            *input = rest;
            Some(Some(bytes))
        }
    }
}

#[inline]
pub fn put(out: &mut Vec<u8>, number: i64) {
    let mut zigzag = zigzag(number);
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

#[inline]
pub fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

#[inline]
pub fn size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

#[inline]
pub fn size_of_bytes(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}

#[inline]
fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}
