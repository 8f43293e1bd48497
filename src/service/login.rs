//! Tells who a client is. The front end carries the tokens and shakes the hands.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use super::{Caller, Service};
use crate::runtime::{AsyncMutex, Counter, Pacer, Report};
use crate::security::{
    Entropy, Exchange, Keyring, ListenerTls, Rejection, Step, UNKNOWN_KEY, check_bearer,
};

/// What the logins of one shard share.
pub(super) struct Logins {
    pub keyring: RefCell<Keyring>,
    /// One password is stretched at a time, or a crowd of logins would add up to a stall.
    stretching: AsyncMutex,
    accepted: Counter,
    renewed: Counter,
    refused: Counter,
}

impl Logins {
    pub fn new(keyring: Keyring) -> Self {
        Self {
            keyring: RefCell::new(keyring),
            stretching: AsyncMutex::default(),
            accepted: Counter::default(),
            renewed: Counter::default(),
            refused: Counter::default(),
        }
    }

    pub fn report(&self, is_first_shard: bool, report: &mut Report) {
        for (outcome, count) in [
            ("accepted", &self.accepted),
            ("renewed", &self.renewed),
            ("refused", &self.refused),
        ] {
            report.counter(
                "whittle_authentications_total",
                "Logins by SASL or by certificate. A TLS handshake that fails counts as refused.",
                &[("outcome", outcome)],
                count.get() as f64,
            );
        }
        if let (true, Some(tls)) = (is_first_shard, &self.keyring.borrow().tls) {
            let since_epoch = tls.not_after.duration_since(UNIX_EPOCH).unwrap_or_default();
            report.gauge(
                "whittle_tls_certificate_expiry_timestamp_seconds",
                "When the broker's own certificate expires.",
                &[],
                since_epoch.as_secs_f64(),
            );
        }
    }
}

impl Service {
    /// What a TLS listener shakes hands with, if the broker has a certificate.
    pub fn tls_server(&self) -> Option<Arc<rustls::ServerConfig>> {
        let keyring = self.logins.keyring.borrow();
        keyring.tls.as_ref().map(|tls| tls.server.clone())
    }

    /// For the connections that are made from now on.
    pub fn set_tls(&self, tls: ListenerTls) {
        self.logins.keyring.borrow_mut().tls = Some(tls);
    }

    /// Takes a client's next SASL token. One step of [`Exchange::Plain`] checks a password.
    pub async fn login_step(&self, exchange: Exchange, token: &[u8]) -> Result<Step, Rejection> {
        if let (Exchange::Bearer, Some(oauth)) = (&exchange, &self.config.security.oauth) {
            let check = || check_bearer(token, oauth, &self.logins.keyring.borrow().token_keys);
            return match check() {
                Err(rejection) if rejection.cause == UNKNOWN_KEY => {
                    self.await_fresh_token_keys().await;
                    check().map(Step::Admitted)
                }
                outcome => outcome.map(Step::Admitted),
            };
        }
        let _turn = match exchange {
            Exchange::Plain => Some(self.logins.stretching.lock().await),
            _ => None,
        };
        let nonce = uuid::Uuid::new_v4().simple().to_string();
        let keyring = self.logins.keyring.borrow().clone();
        let entropy = Entropy {
            nonce: &nonce,
            secret: &keyring.secret,
        };
        let users = self.cluster.metadata().users.clone();
        let pacer = &mut Pacer::new(self.shard.scheduler());
        exchange.step(token, &users, entropy, pacer).await
    }

    /// Counts a client that has shown who it is, for the first time on its connection or again.
    pub fn note_login(&self, is_renewal: bool) {
        match is_renewal {
            true => self.logins.renewed.add(1),
            false => self.logins.accepted.add(1),
        }
    }

    /// Counts and audits a caller that failed to show that it is `user`.
    pub fn note_failed_login(
        &self,
        caller: &Caller,
        action: &'static str,
        user: &str,
        cause: &str,
    ) {
        self.logins.refused.add(1);
        self.audit_failed_login(caller, action, user, cause);
    }
}
