//! An identity provider's public keys (RFC 7517), from a file or from its URL.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;
use serde_json::Value;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::model::{KeySource, TextFile};
use crate::tls::{read_certificates, tls_provider};

/// A login may be waiting, and has 10 s in all.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: u64 = 256 << 10;

#[derive(Default)]
pub struct KeySet(Vec<(Value, DecodingKey)>);

impl PartialEq for KeySet {
    fn eq(&self, other: &Self) -> bool {
        self.0
            .iter()
            .map(|it| &it.0)
            .eq(other.0.iter().map(|it| &it.0))
    }
}

impl KeySet {
    /// It blocks.
    pub fn load(source: &KeySource) -> Result<Self> {
        let text = match source {
            KeySource::File(path) => TextFile::read(path).and_then(TextFile::exact),
            KeySource::Url(url, authorities) => download(url, authorities.as_deref()),
        };
        let keys = text.and_then(|text| Self::parse(&text));
        keys.with_context(|| format!("cannot use the key set in {source}"))
    }

    /// Passes over the keys that are not public keys for signatures, as the standard asks.
    pub(super) fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let document: Document = serde_json::from_str(text)
            .context("it is not JSON with a list of `keys`, as a provider has at its jwks_uri")?;
        let usable = document.keys.into_iter().filter_map(|fields| {
            let key = DecodingKey::from_jwk(&Deserialize::deserialize(&fields).ok()?).ok()?;
            let signs = fields.get("use").is_none_or(|it| it == "sig");
            (signs && key.family() != AlgorithmFamily::Hmac).then_some((fields, key))
        });
        let keys = Self(usable.collect());
        ensure!(
            keys.count() > 0,
            "it has no public RSA, EC or Ed25519 key for signatures"
        );
        Ok(keys)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The keys that may have signed a token with this header.
    pub(super) fn candidates(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let fits = |(fields, key): &&(Value, DecodingKey)| {
            let algorithm = fields["alg"].as_str();
            key.family() == header.alg.family()
                && algorithm.is_none_or(|it| it.parse().is_ok_and(|it| header.alg.eq(&it)))
                && header.kid.as_ref().is_none_or(|kid| fields["kid"] == **kid)
        };
        self.0.iter().filter(fits).map(|it| &it.1)
    }
}

fn download(url: &str, authorities: Option<&Path>) -> Result<String> {
    let roots = match authorities {
        Some(path) => read_certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let roots = Vec::from_iter(roots.iter().map(|it| Certificate::from_der(it).to_owned()));
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(tls_provider());
    // Only the address that the operator gave is asked.
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .timeout_global(Some(TIMEOUT));
    let mut response = config.build().new_agent().get(url).call()?;
    ensure!(
        response.status() == 200,
        "the answer is {}",
        response.status()
    );
    Ok(response
        .body_mut()
        .with_config()
        .limit(MAX_BYTES)
        .read_to_string()?)
}
