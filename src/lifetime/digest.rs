//! Stand-ins for keys and groups, so that no index holds a user's bytes.

use std::hash::Hasher;

use siphasher::sip128::{Hasher128, SipHasher13};

/// 128 bits of a keyed hash. Without the seed nobody can aim two keys at one digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest {
    pub high: u64,
    pub low: u64,
}

impl Digest {
    /// Lists the aborted records of this key.
    pub fn of_aborted_by_key(self) -> Self {
        Self {
            high: !self.high,
            low: self.low.rotate_left(21),
        }
    }

    /// Lists the aborted records of this group.
    pub(super) fn of_aborted_by_group(self) -> Self {
        Self {
            high: self.high.rotate_left(32),
            low: !self.low,
        }
    }
}

/// Random for each partition, and kept with its key index.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DigestSeed(pub u64, pub u64);

impl DigestSeed {
    #[inline]
    pub fn of_key(self, key: &[u8]) -> Digest {
        let hash = SipHasher13::new_with_keys(self.0, self.1).hash(key);
        Digest {
            high: hash.h1,
            low: hash.h2,
        }
    }

    /// For a list that is named by a number of the broker's own. No two numbers share one.
    #[inline]
    pub(super) fn of_number(self, number: u64) -> Digest {
        // An odd factor and a shift can each be undone.
        let mix = |bits: u64| {
            let bits = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (bits ^ bits >> 29)
                .wrapping_mul(0xd6e8_feb8_6659_fd93)
                .rotate_left(27)
        };
        let high = mix(number ^ self.0);
        let low = mix(high ^ self.1);
        Digest { high, low }
    }

    /// The digest of a group that has a type, which differs from that of any key.
    pub fn of_group(self, key: &[u8], kind: &[u8]) -> Digest {
        let mut hasher = SipHasher13::new_with_keys(self.0, !self.1);
        hasher.write(&(key.len() as u64).to_le_bytes());
        hasher.write(key);
        hasher.write(kind);
        let hash = hasher.finish128();
        Digest {
            high: hash.h1,
            low: hash.h2,
        }
    }
}
