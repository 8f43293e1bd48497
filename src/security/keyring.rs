//! The secrets by which a broker proves who it is, and checks who its clients are.

use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;

use super::{KeySet, TlsIdentity};
use crate::model::{BrokerConfig, ClientCertificates, KeySource, TlsFiles};

/// Loaded before any shard starts. Each shard has a copy.
#[derive(Clone)]
pub struct Keyring {
    pub tls: Option<ListenerTls>,
    /// Empty until a key set has been read.
    pub token_keys: Arc<KeySet>,
    /// Makes the salts of users who do not exist.
    pub secret: [u8; 32],
}

/// What the TLS listeners show and ask.
#[derive(Clone)]
pub struct ListenerTls {
    pub server: Arc<rustls::ServerConfig>,
    /// When the broker's certificate expires.
    pub not_after: SystemTime,
}

impl Keyring {
    /// Also warns of whatever the config leaves open.
    pub fn load(config: &BrokerConfig) -> Result<Self> {
        for exposure in config.exposures() {
            tracing::warn!("{exposure}");
        }
        let (security, mut secret) = (&config.security, [0; 32]);
        getrandom::fill(&mut secret).map_err(io::Error::other)?;
        let load = |files| ListenerTls::load(files, security.client_certificates);
        let tls = security.tls.as_ref().map(load).transpose()?;
        // A provider that is down must not keep the broker from starting, so its URL is asked later.
        let token_keys = match security.oauth.as_ref().map(|it| &it.keys) {
            Some(file @ KeySource::File(_)) => Arc::new(KeySet::load(file)?),
            _ => Arc::default(),
        };
        Ok(Self {
            tls,
            token_keys,
            secret,
        })
    }
}

impl ListenerTls {
    pub fn load(files: &TlsFiles, clients: ClientCertificates) -> Result<Self> {
        let identity = TlsIdentity::load(files)?;
        if identity.not_after < SystemTime::now() {
            let path = &files.certificate;
            tracing::warn!("the certificate in {path:?} has expired, so clients will refuse it");
        }
        Ok(Self {
            server: identity.server(clients)?,
            not_after: identity.not_after,
        })
    }
}
