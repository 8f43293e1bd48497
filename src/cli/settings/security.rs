//! The settings of TLS, SASL and ACLs. One that would silently protect nothing is refused.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{ArgAction, ValueEnum};

use super::limits::parse_timeout;
use super::oauth::OAuthSettings;
use super::super_users;
use crate::model::{ClientCertificates, Mechanism, Password, SecurityConfig, TextFile, TlsFiles};
use crate::tools::lists::{List, all, list_of};

#[derive(clap::Args)]
pub struct SecuritySettings {
    /// The broker's certificate and any intermediates, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM and not encrypted
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authorities that sign clients' certificates, in PEM
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Whether clients show a certificate [default: required with --tls-ca, or else none]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    tls_client_auth: Option<ClientCertificates>,
    /// What SASL listeners offer
    #[arg(long, value_name = "LIST", value_parser = list_of(parse_mechanism))]
    #[arg(default_value = "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN")]
    sasl_mechanisms: Vec<List<Mechanism>>,
    /// Have SASL clients authenticate again this often [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    sasl_max_session: Option<Duration>,
    #[command(flatten)]
    oauth: OAuthSettings,
    /// Deny whatever no ACL allows
    #[arg(long, value_name = "BOOL", default_value = "false")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    acls: bool,
    /// A user to whom ACLs do not apply. Repeat it, or part several with ;
    #[arg(long, value_name = "NAME", value_parser = super_users::parse)]
    super_users: Vec<List<String>>,
    /// A user to create at start-up, unless it exists
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    bootstrap_user: Option<String>,
    /// A file that holds that user's password
    #[arg(long, value_name = "FILE")]
    bootstrap_password_file: Option<PathBuf>,
}

impl SecuritySettings {
    pub fn resolve(self, has_tls: bool) -> Result<SecurityConfig> {
        let client_certificates = match (self.tls_client_auth, &self.tls_ca) {
            (None | Some(ClientCertificates::None), None) => ClientCertificates::None,
            (Some(_), None) => bail!("--tls-client-auth needs --tls-ca, to check certificates by"),
            (mode, Some(_)) => mode.unwrap_or(ClientCertificates::Required),
        };
        let tls = match (has_tls, self.tls_cert, self.tls_key, self.tls_ca) {
            (true, Some(certificate), Some(key), authorities) => Some(TlsFiles {
                certificate,
                key,
                authorities,
            }),
            (true, ..) => bail!("an ssl or sasl_ssl listener needs --tls-cert and --tls-key"),
            (false, None, None, None) => None,
            (false, ..) => bail!("TLS is set up but unused; write --listen as ssl://HOST:PORT"),
        };
        let bootstrap_user = match (self.bootstrap_user, self.bootstrap_password_file) {
            (Some(user), Some(path)) => {
                let text = TextFile::read(&path).and_then(TextFile::exact);
                let text = text.with_context(|| format!("cannot read {path:?}"))?;
                let password = text.trim_end_matches('\n');
                ensure!(
                    !password.is_empty() && !password.contains('\n'),
                    "{path:?} must hold a password on one line"
                );
                if password.trim() != password {
                    tracing::warn!("the white space around the password in {path:?} is part of it");
                }
                Some((user, Password(password.to_owned())))
            }
            (None, None) => None,
            _ => bail!("--bootstrap-user and --bootstrap-password-file go together"),
        };
        let mechanisms = Vec::from_iter(all(&self.sasl_mechanisms).copied());
        Ok(SecurityConfig {
            tls,
            client_certificates,
            oauth: self
                .oauth
                .resolve(mechanisms.contains(&Mechanism::OAuthBearer))?,
            mechanisms,
            max_session: self.sasl_max_session,
            acls: self.acls,
            super_users: all(&self.super_users).cloned().collect(),
            bootstrap_user,
        })
    }
}

fn parse_mechanism(text: &str) -> Result<Mechanism, String> {
    let advice =
        "write a list of SCRAM-SHA-256, SCRAM-SHA-512, PLAIN and OAUTHBEARER, parted by commas";
    Mechanism::from_str(text, true).map_err(|_| advice.into())
}
