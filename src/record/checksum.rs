//! The CRC-32C of batches and frames.

/// Below this, setting up the wide instructions costs more than they save.
const WIDE_BYTES: usize = 256;

#[inline]
pub fn checksum(bytes: &[u8]) -> u32 {
    match bytes.len() < WIDE_BYTES {
        true => crc32c::crc32c(bytes),
        false => crc_fast::crc32_iscsi(bytes),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_ways_agree_at_any_length_and_alignment() {
        let mut bytes = vec![0; 1 << 20];
        fastrand::Rng::with_seed(1).fill(&mut bytes);
        for length in (0..2000).chain([65_537, 1_000_003]) {
            let part = &bytes[length % 67..][..length];
            assert_eq!(super::checksum(part), crc32c::crc32c(part), "{length}");
        }
    }
}
