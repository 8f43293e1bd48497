//! The partition that Java's producer picks for a key.

/// `count` is at least 1.
pub fn partition_for_key(key: &[u8], count: usize) -> usize {
    (murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff) as usize % count
}
