//! How a broker tells who a client is, and whether it asks what the client may do.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecurityConfig {
    /// Set if any listener uses TLS.
    pub tls: Option<TlsFiles>,
    pub client_certificates: ClientCertificates,
    pub mechanisms: Vec<Mechanism>,
    /// A SASL client must authenticate again within this time.
    pub max_session: Option<Duration>,
    /// Whether to deny what no ACL allows.
    pub acls: bool,
    /// Principals, such as `User:admin`, to which ACLs do not apply.
    pub super_users: Vec<String>,
    /// Created at start-up unless a user of this name exists.
    pub bootstrap_user: Option<(String, Password)>,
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
}

impl Mechanism {
    pub fn name(self) -> &'static str {
        match self {
            Self::ScramSha256 => "SCRAM-SHA-256",
            Self::ScramSha512 => "SCRAM-SHA-512",
            Self::Plain => "PLAIN",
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
