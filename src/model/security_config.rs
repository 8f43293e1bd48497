//! How a broker tells who a client is, and whether it asks what the client may do.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::BrokerConfig;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecurityConfig {
    /// Set if any listener uses TLS.
    pub tls: Option<TlsFiles>,
    pub client_certificates: ClientCertificates,
    pub mechanisms: Vec<Mechanism>,
    /// Set if OAUTHBEARER is among them.
    pub oauth: Option<OAuthConfig>,
    /// A SASL client must authenticate again within this time.
    pub max_session: Option<Duration>,
    /// Whether to deny what no ACL allows.
    pub acls: bool,
    /// Principals, such as `User:admin`, to which ACLs do not apply.
    pub super_users: Vec<String>,
    /// Created at start-up unless a user of this name exists.
    pub bootstrap_user: Option<(String, Password)>,
}

/// Which tokens are accepted.
#[derive(Clone, Debug, PartialEq)]
pub struct OAuthConfig {
    pub keys: KeySource,
    pub issuer: Option<String>,
    /// With none, any will do.
    pub audiences: Vec<String>,
    pub user_claim: String,
}

/// Where the identity provider's public keys are.
#[derive(Clone, Debug, PartialEq)]
pub enum KeySource {
    File(PathBuf),
    /// With the authorities that sign the server's certificate, unless they are the system's.
    Url(String, Option<PathBuf>),
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "{path:?}"),
            Self::Url(url, _) => f.write_str(url),
        }
    }
}

/// PEM files.
#[derive(Clone, Debug, PartialEq)]
pub struct TlsFiles {
    /// The broker's own certificate, then any intermediates.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// The authorities that sign the other side's certificates.
    pub authorities: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum ClientCertificates {
    #[default]
    None,
    Requested,
    Required,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Mechanism {
    #[value(name = "SCRAM-SHA-256")]
    ScramSha256,
    #[value(name = "SCRAM-SHA-512")]
    ScramSha512,
    #[value(name = "PLAIN")]
    Plain,
    #[value(name = "OAUTHBEARER")]
    OAuthBearer,
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
            Self::Plain => "PLAIN",
            Self::OAuthBearer => "OAUTHBEARER",
        }
    }
}

/// Does not print.
#[derive(Clone, PartialEq)]
pub struct Password(pub String);

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl BrokerConfig {
    /// A sentence on each way in which the broker is more open than its operator may think.
    pub fn exposures(&self) -> Vec<String> {
        let security = &self.security;
        let certified = security.client_certificates == ClientCertificates::Required;
        let mut found = Vec::new();
        for listener in &self.listeners {
            let risk = match (listener.sasl, listener.tls) {
                _ if listener.bind.ip().to_canonical().is_loopback() => continue,
                (false, tls) if !(tls && certified) => match security.acls {
                    true => "has no authentication: anyone who can reach it acts as User:ANONYMOUS",
                    false => {
                        "has no authentication: anyone who can reach it can read and delete every record"
                    }
                },
                (true, false) if security.mechanisms.contains(&Mechanism::Plain) => {
                    "offers PLAIN without TLS, so passwords cross the network as they are"
                }
                (true, false) if security.oauth.is_some() => {
                    "offers OAUTHBEARER without TLS, so tokens cross the network as they are"
                }
                _ if !security.acls => {
                    "lets every client that logs in do everything; turn on --acls"
                }
                _ => continue,
            };
            found.push(format!("the listener on {} {risk}", listener.bind));
        }
        if security.acls && security.super_users.is_empty() {
            found.push("--acls without --super-users: only an existing ACL lets anyone in".into());
        }
        if security
            .oauth
            .as_ref()
            .is_some_and(|it| it.audiences.is_empty())
        {
            found
                .push("without --oauth-audience, a token for any other service logs in too".into());
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Listener;

    #[test]
    fn a_listener_beyond_loopback_is_warned_of_until_it_is_secured() {
        let exposures = |bind: &str, tls, sasl, client_certificates| {
            let mut config = BrokerConfig::default();
            let listener = Listener::new(bind.parse().unwrap());
            config.listeners = vec![Listener {
                tls,
                sasl,
                ..listener
            }];
            config.security = SecurityConfig {
                client_certificates,
                mechanisms: vec![Mechanism::Plain],
                acls: true,
                super_users: vec!["User:admin".into()],
                ..SecurityConfig::default()
            };
            config.exposures().concat()
        };
        use ClientCertificates::{Requested, Required};
        assert_eq!(exposures("[::1]:1", false, false, Requested), "");
        assert!(exposures("0.0.0.0:1", false, false, Required).contains("no authentication"));
        assert!(exposures("[::]:1", true, false, Requested).contains("no authentication"));
        assert!(exposures("0.0.0.0:1", false, true, Requested).contains("PLAIN without TLS"));
        assert_eq!(exposures("0.0.0.0:1", true, false, Required), "");
        assert_eq!(exposures("0.0.0.0:1", true, true, Requested), "");
    }
}
