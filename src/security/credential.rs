//! What is stored of a password: SCRAM's salted keys (RFC 5802), from which it cannot be read back.

use std::fmt;
use std::ops::RangeInclusive;

use ring::{digest, hmac};
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use crate::model::{ApiError, ErrorCode};
use crate::runtime::Pacer;

/// Kafka's bounds.
const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;
const MAX_SALT_BYTES: usize = 256;
/// Some tens of microseconds of work.
const ITERATIONS_PER_STEP: u32 = 64;

/// The discriminant is the protocol's code for the mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScramHash {
    Sha256 = 1,
    Sha512 = 2,
}

impl ScramHash {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn from_code(code: i8) -> Result<Self, ApiError> {
        let found = Self::ALL.into_iter().find(|hash| *hash as i8 == code);
        found.ok_or_else(|| {
            let message = format!("{code} is not a SCRAM mechanism");
            ApiError::new(ErrorCode::UnsupportedSaslMechanism, message)
        })
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    fn size_bytes(self) -> usize {
        self.hmac().digest_algorithm().output_len()
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        let tag = hmac::sign(&hmac::Key::new(self.hmac(), key), message);
        tag.as_ref().to_vec()
    }

    fn digest(self, message: &[u8]) -> Vec<u8> {
        let digest = digest::digest(self.hmac().digest_algorithm(), message);
        digest.as_ref().to_vec()
    }

    /// PBKDF2, in steps. It takes milliseconds, which in one piece would stall the shard.
    async fn stretch(
        self,
        password: &[u8],
        salt: &[u8],
        iterations: u32,
        pacer: &mut Pacer,
    ) -> Vec<u8> {
        let key = hmac::Key::new(self.hmac(), password);
        let mut link = hmac::sign(&key, &[salt, &1u32.to_be_bytes()].concat());
        let mut sum = link.as_ref().to_vec();
        for round in 1..iterations {
            link = hmac::sign(&key, link.as_ref());
            xor(&mut sum, link.as_ref());
            if round % ITERATIONS_PER_STEP == 0 {
                pacer.pace().await;
            }
        }
        sum
    }

    /// Compares in constant time, by comparing signatures.
    fn same(self, known: &[u8], offered: &[u8]) -> bool {
        let key = hmac::Key::new(self.hmac(), known);
        hmac::verify(&key, offered, hmac::sign(&key, known).as_ref()).is_ok()
    }
}

fn xor(sum: &mut [u8], other: &[u8]) {
    sum.iter_mut().zip(other).for_each(|(a, b)| *a ^= b);
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(
    from = "super::stored::StoredCredential",
    into = "super::stored::StoredCredential"
)]
pub struct Credential {
    pub hash: ScramHash,
    pub iterations: u32,
    pub(super) salt: Vec<u8>,
    pub(super) stored_key: Vec<u8>,
    pub(super) server_key: Vec<u8>,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credential({:?}, {})", self.hash, self.iterations)
    }
}

impl Credential {
    /// From what AlterUserScramCredentials carries. The salted password itself is not kept, since
    /// it is enough to log in with.
    pub fn from_salted(
        hash: ScramHash,
        iterations: i32,
        salt: &[u8],
        salted_password: &[u8],
    ) -> Result<Self, ApiError> {
        let iterations = iterations.try_into().unwrap_or(0);
        let cause = if !ITERATIONS.contains(&iterations) {
            let (least, most) = ITERATIONS.into_inner();
            format!("the iterations must be from {least} to {most}")
        } else if !(1..=MAX_SALT_BYTES).contains(&salt.len()) {
            format!("the salt must have 1 to {MAX_SALT_BYTES} bytes")
        } else if salted_password.len() != hash.size_bytes() {
            format!("the salted password must have {} bytes", hash.size_bytes())
        } else {
            return Ok(Self::new(hash, iterations, salt, salted_password));
        };
        Err(ApiError::new(ErrorCode::UnacceptableCredential, cause))
    }

    pub async fn from_password(
        hash: ScramHash,
        password: &str,
        salt: &[u8],
        pacer: &mut Pacer,
    ) -> Self {
        let iterations = *ITERATIONS.start();
        let salted = hash
            .stretch(password.as_bytes(), salt, iterations, pacer)
            .await;
        Self::new(hash, iterations, salt, &salted)
    }

    fn new(hash: ScramHash, iterations: u32, salt: &[u8], salted_password: &[u8]) -> Self {
        Self {
            hash,
            iterations,
            salt: salt.to_vec(),
            stored_key: hash.digest(&hash.sign(salted_password, b"Client Key")),
            server_key: hash.sign(salted_password, b"Server Key"),
        }
    }

    /// Stands in for a user who does not exist, so that the exchange does not tell who does.
    /// Nothing matches it.
    pub(super) fn decoy(hash: ScramHash, user: &str, secret: &[u8]) -> Self {
        Self {
            hash,
            iterations: *ITERATIONS.start(),
            salt: hash.sign(secret, user.as_bytes())[..16].to_vec(),
            stored_key: Vec::new(),
            server_key: Vec::new(),
        }
    }

    pub(super) async fn accepts_password(&self, password: &[u8], pacer: &mut Pacer) -> bool {
        let hash = self.hash;
        let salted = hash
            .stretch(password, &self.salt, self.iterations, pacer)
            .await;
        self.accepts_client_key(&hash.sign(&salted, b"Client Key"))
    }

    /// Checks a client's proof over the exchange so far, and gives the server's own.
    pub(super) fn countersign(&self, transcript: &[u8], proof: &[u8]) -> Option<Vec<u8>> {
        let mut client_key = proof.to_vec();
        xor(
            &mut client_key,
            &self.hash.sign(&self.stored_key, transcript),
        );
        self.accepts_client_key(&client_key)
            .then(|| self.hash.sign(&self.server_key, transcript))
    }

    fn accepts_client_key(&self, key: &[u8]) -> bool {
        self.hash.same(&self.stored_key, &self.hash.digest(key))
    }
}

/// Every user has a credential for one hash or for both. A clone shares all that it does not change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Users(RedBlackTreeMapSync<String, Vec<Credential>>);

impl Users {
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn credentials(&self, user: &str) -> &[Credential] {
        self.0.get(user).map_or(&[], Vec::as_slice)
    }

    /// Without credentials the user is gone.
    pub fn set(&mut self, user: String, credentials: Vec<Credential>) {
        match credentials.is_empty() {
            true => _ = self.0.remove_mut(&user),
            false => self.0.insert_mut(user, credentials),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;
    use std::time::Duration;

    use futures_lite::future::block_on;
    use futures_util::future::LocalBoxFuture;
    use ring::pbkdf2;

    use super::*;
    use crate::runtime::Scheduler;

    /// A clock on which every slice is used up at once.
    #[derive(Default)]
    struct Hurried {
        ticks: Cell<u64>,
        pauses: Cell<u32>,
    }

    impl Scheduler for Hurried {
        fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
            block_on(task);
        }
        fn now_ms(&self) -> i64 {
            self.uptime().as_millis() as i64
        }
        fn uptime(&self) -> Duration {
            Duration::from_secs(self.ticks.replace(self.ticks.get() + 1))
        }
        fn sleep(&self, _: Duration) -> LocalBoxFuture<'static, ()> {
            self.pause()
        }
        fn pause(&self) -> LocalBoxFuture<'static, ()> {
            self.pauses.set(self.pauses.get() + 1);
            Box::pin(async {})
        }
    }

    #[test]
    fn stretching_is_pbkdf2_and_offers_to_pause_all_the_way() {
        let references = [pbkdf2::PBKDF2_HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA512];
        for (hash, reference) in ScramHash::ALL.into_iter().zip(references) {
            let clock = Rc::new(Hurried::default());
            let mut pacer = Pacer::new(&(clock.clone() as Rc<dyn Scheduler>));
            let mut expected = vec![0; hash.size_bytes()];
            pbkdf2::derive(
                reference,
                4096.try_into().unwrap(),
                b"salt",
                b"pw",
                &mut expected,
            );
            assert_eq!(
                block_on(hash.stretch(b"pw", b"salt", 4096, &mut pacer)),
                expected
            );
            assert_eq!(clock.pauses.get(), 63);
        }
    }

    #[test]
    fn a_weak_or_misshapen_credential_is_refused() {
        let make = |iterations, salt: &[u8], size| {
            Credential::from_salted(ScramHash::Sha256, iterations, salt, &vec![7; size])
        };
        for (outcome, expected) in [
            (make(4095, b"s", 32), "from 4096 to 16384"),
            (make(-1, b"s", 32), "from 4096 to 16384"),
            (make(16_385, b"s", 32), "from 4096 to 16384"),
            (make(4096, b"", 32), "the salt must"),
            (make(4096, b"s", 64), "must have 32 bytes"),
        ] {
            assert!(outcome.unwrap_err().message.contains(expected));
        }
        let stored = serde_json::to_string(&make(4096, b"s", 32).unwrap()).unwrap();
        assert!(!stored.contains("BwcHBwcH"), "{stored}");
    }
}
