//! The condition and the time to live that a run puts on each record.

use std::io::Write;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Workload;
use super::batch_queue::BatchQueue;
use super::source::Key;

pub type Headers<'a> = SmallVec<[(&'a [u8], Option<&'a [u8]>); 2]>;

/// One producer's.
#[derive(Default)]
pub struct Lifetimes {
    /// The sequence number of each key's last record, within its partition.
    last_of_key: FxHashMap<Key, u64>,
    expected: Vec<u8>,
    ttl: Vec<u8>,
    rng: fastrand::Rng,
}

impl Lifetimes {
    /// For the record that is about to be pushed on this queue.
    #[inline]
    pub fn headers(
        &mut self,
        workload: &Workload,
        key: Option<Key>,
        queue: &BatchQueue,
    ) -> Headers<'_> {
        let mut headers = Headers::new();
        if let Some(key) = key.filter(|_| workload.expects) {
            // Either nobody else writes to the partition, or the last record has been acknowledged.
            let shift = queue.end.0 - queue.acknowledged as i64;
            let last = self.last_of_key.insert(key, queue.pushed);
            let offset = last.map_or(-1, |sequence| sequence as i64 + shift);
            let value = spelt(&mut self.expected, offset);
            headers.push((b"whittle.expect.key.last", Some(value)));
        }
        if let Some(range) = workload.ttl_ms.clone() {
            let value = spelt(&mut self.ttl, self.rng.i64(range));
            headers.push((b"whittle.ttl", Some(value)));
        }
        headers
    }
}

fn spelt(buffer: &mut Vec<u8>, number: i64) -> &[u8] {
    buffer.clear();
    // A vector takes all that it is given.
    let _ = write!(buffer, "{number}");
    buffer
}
