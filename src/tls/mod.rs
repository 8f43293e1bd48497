//! Certificates and keys, as the broker and its tools both need them.

mod pem;
pub mod remedy;

use std::sync::Arc;

pub use pem::{read_certificates, read_identity};

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, which docs/security.md says"
)]
pub fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
