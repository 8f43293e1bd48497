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
    pub(super) fn of_aborted_by_key(self) -> Self {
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
