//! Batches built apart from the broker's own code, with fields that no client would send.

use std::time::SystemTime;

use bytes::{BufMut, Bytes};
use kafka_protocol::records::RecordBatchDecoder;

use super::Record;

/// A record's key, value and headers.
type Parts<'a> = (Option<&'a [u8]>, Option<&'a [u8]>, &'a [(String, String)]);

pub struct RawBatch {
    pub attributes: i16,
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    /// The id, the epoch and the first sequence number.
    pub producer: (i64, i16, i32),
    pub count: i32,
    /// As they follow the header, compressed if `attributes` say so.
    pub records: Vec<u8>,
}

impl RawBatch {
    /// Records with the key `k`, each a millisecond after the one before.
    pub fn of(values: &[impl AsRef<[u8]>]) -> Self {
        let key = Some(&b"k"[..]);
        Self::encode(values.iter().map(|v| (key, Some(v.as_ref()), &[][..])))
    }

    /// The same with any keys and headers, for records that must share one batch.
    pub fn of_records(records: &[Record]) -> Self {
        Self::encode(records.iter().map(|record| {
            let [key, value] = [&record.key, &record.value].map(Option::as_deref);
            (
                key.map(str::as_bytes),
                value.map(str::as_bytes),
                &record.headers[..],
            )
        }))
    }

    fn encode<'a>(parts: impl ExactSizeIterator<Item = Parts<'a>>) -> Self {
        let (count, mut records) = (parts.len(), Vec::new());
        for (delta, (key, value, headers)) in (0..).zip(parts) {
            let mut record = vec![0];
            put_varint(&mut record, delta);
            put_varint(&mut record, delta);
            put_bytes(&mut record, key);
            put_bytes(&mut record, value);
            put_varint(&mut record, headers.len() as i64);
            for (name, value) in headers {
                put_bytes(&mut record, Some(name.as_bytes()));
                put_bytes(&mut record, Some(value.as_bytes()));
            }
            put_bytes(&mut records, Some(&record));
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
        Self {
            attributes: 0,
            base_timestamp: now,
            max_timestamp: now + count as i64 - 1,
            producer: (-1, -1, -1),
            count: count as i32,
            records,
        }
    }

    /// With a correct CRC, whatever the fields hold.
    pub fn seal(&self) -> Bytes {
        let mut checked = Vec::new();
        checked.put_i16(self.attributes);
        checked.put_i32(self.count - 1);
        checked.put_i64(self.base_timestamp);
        checked.put_i64(self.max_timestamp);
        checked.put_i64(self.producer.0);
        checked.put_i16(self.producer.1);
        checked.put_i32(self.producer.2);
        checked.put_i32(self.count);
        checked.put_slice(&self.records);
        let (mut batch, leader_epoch, format) = (vec![0; 8], -1, 2);
        batch.put_i32(checked.len() as i32 + 9);
        batch.put_i32(leader_epoch);
        batch.put_i8(format);
        batch.put_u32(crc32c::crc32c(&checked));
        batch.append(&mut checked);
        batch.into()
    }
}

fn put_bytes(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put_varint(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

fn put_varint(out: &mut Vec<u8>, number: i64) {
    let mut rest = ((number << 1) ^ (number >> 63)) as u64;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

/// The offsets and values in a fetch's uncompressed batches.
pub fn values_in(records: &Option<Bytes>) -> Vec<(i64, String)> {
    let mut bytes = records.clone().expect("records are never null");
    let batches = RecordBatchDecoder::decode_all(&mut bytes).unwrap();
    let records = batches.into_iter().flat_map(|batch| batch.records);
    let text = |value: Option<Bytes>| String::from_utf8_lossy(&value.unwrap_or_default()).into();
    records.map(|r| (r.offset, text(r.value))).collect()
}
