//! What the connections of one shard share for TLS and SASL.

use std::io;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use futures_rustls::TlsAcceptor;
use futures_rustls::server::TlsStream;

use super::connection::Connection;
use super::transport::{Close, Transport};
use crate::model::BrokerConfig;
use crate::runtime::{AsyncMutex, Counter, Report, Socket};
use crate::security::{TlsIdentity, certificate_principal};
use crate::tls::remedy;

/// What rustls may hold for a client that does not read. No budget counts it.
const TLS_BUFFER_BYTES: usize = 32 << 10;

/// Loaded once, before any shard starts.
#[derive(Clone)]
pub struct Keyring {
    /// With the time at which the broker's certificate expires.
    tls: Option<(Arc<rustls::ServerConfig>, SystemTime)>,
    /// Makes the salts of users who do not exist.
    pub(in crate::kafka) secret: [u8; 32],
}

impl Keyring {
    /// Also warns of whatever the config leaves open.
    pub fn load(config: &BrokerConfig) -> Result<Self> {
        config
            .exposures()
            .iter()
            .for_each(|it| tracing::warn!("{it}"));
        let mut keyring = Self {
            tls: None,
            secret: [0; 32],
        };
        getrandom::fill(&mut keyring.secret).map_err(io::Error::other)?;
        if let Some(files) = &config.security.tls {
            let identity = TlsIdentity::load(files)?;
            if identity.not_after < SystemTime::now() {
                let path = &files.certificate;
                tracing::warn!(
                    "the certificate in {path:?} has expired, so clients will refuse it"
                );
            }
            let server = identity.server(config.security.client_certificates)?;
            keyring.tls = Some((server, identity.not_after));
        }
        Ok(keyring)
    }
}

pub struct Guard {
    pub keyring: Keyring,
    /// One password is stretched at a time, or a crowd of logins would add up to a stall.
    pub stretching: AsyncMutex,
    pub logins: Counter,
    pub renewals: Counter,
    pub refusals: Counter,
}

impl Guard {
    pub fn new(keyring: Keyring) -> Self {
        Self {
            keyring,
            stretching: AsyncMutex::default(),
            logins: Counter::default(),
            renewals: Counter::default(),
            refusals: Counter::default(),
        }
    }

    pub fn report(&self, is_first_shard: bool, report: &mut Report) {
        for (outcome, count) in [
            ("accepted", &self.logins),
            ("renewed", &self.renewals),
            ("refused", &self.refusals),
        ] {
            report.counter(
                "whittle_authentications_total",
                "Logins by SASL or by certificate. A TLS handshake that fails counts as refused.",
                &[("outcome", outcome)],
                count.get() as f64,
            );
        }
        if let (true, Some((_, not_after))) = (is_first_shard, &self.keyring.tls) {
            let since_epoch = not_after.duration_since(UNIX_EPOCH).unwrap_or_default();
            report.gauge(
                "whittle_tls_certificate_expiry_timestamp_seconds",
                "When the broker's own certificate expires.",
                &[],
                since_epoch.as_secs_f64(),
            );
        }
    }
}

impl Transport for TlsStream<Socket> {}

impl Connection {
    /// Shakes hands if the listener uses TLS. Without SASL, a certificate says who the client is.
    pub(in crate::kafka) async fn secure(
        &self,
        socket: Socket,
    ) -> Result<Box<dyn Transport>, Close> {
        let guard = &self.server.guard;
        let config = match (self.listener().tls, &guard.keyring.tls) {
            (false, _) => return Ok(Box::new(socket)),
            (true, Some((config, _))) => config.clone(),
            (true, None) => return Err(Close::Refused("the listener has no certificate".into())),
        };
        let limit =
            |tls: &mut rustls::ServerConnection| tls.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        // Boxed, so that a connection without TLS does not carry its state.
        let handshake = Box::pin(TlsAcceptor::from(config).accept_with(socket, limit));
        let stream = handshake.await.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => {
                let cause = remedy::explain_io(&error).unwrap_or_else(|| error.to_string());
                self.turn_away("tls_refused", "", "", &cause)
            }
            _ => Close::Io(error),
        })?;
        let certificates = stream.get_ref().1.peer_certificates();
        if let (false, Some([certificate, ..])) = (self.listener().sasl, certificates) {
            let nameless =
                || self.turn_away("tls_refused", "", "", "the certificate has no subject");
            self.principal
                .replace(certificate_principal(certificate).ok_or_else(nameless)?);
            guard.logins.add(1);
        }
        Ok(Box::new(stream))
    }
}
