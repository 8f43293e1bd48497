//! Stand-ins for keys and groups, so that no index holds a user's bytes.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hash, Hasher};

use serde::{Deserialize, Serialize};
use siphasher::sip128::{Hasher128, SipHasher13};

/// 128 bits of a keyed hash. Without the seed nobody can aim two keys at one digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest {
    pub high: u64,
    pub low: u64,
}

/// Random for each partition, and kept with its key index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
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

/// A map that does not hash its digests again.
pub type DigestMap<V> = HashMap<Digest, V, BuildHasherDefault<Prehashed>>;

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.low);
    }
}

#[derive(Default)]
pub struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.0 = self.0.rotate_left(8) ^ u64::from(byte);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
