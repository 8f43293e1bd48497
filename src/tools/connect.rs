//! The flags of the commands that are clients of a broker.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::client::{self, Client, ClientError, Credentials, Mechanism, Settings, TlsFiles};
use super::lists::{List, all, list_of};
use super::units::parse_duration;
use crate::model::{ErrorCode, TextFile};

const PASSWORD_VARIABLE: &str = "KAFKA_PASSWORD";

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connect {
    /// Any of the cluster's brokers, as a comma list
    #[arg(
        long,
        short,
        global = true,
        alias = "bootstrap-server",
        env = "KAFKA_BOOTSTRAP",
        value_name = "HOST:PORT",
        value_parser = list_of(parse_broker),
        default_value = "localhost:9092"
    )]
    bootstrap: Vec<List<String>>,
    /// How long to keep trying while brokers are away or leaders move
    #[arg(long, global = true, value_name = "TIME", value_parser = parse_timeout, default_value = "30s")]
    timeout: Duration,
    /// Connect with TLS, trusting the system's certificates
    #[arg(long, global = true)]
    tls: bool,
    /// Connect with TLS, trusting the certificates in this PEM file
    #[arg(long, global = true, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// This client's certificate chain, for mutual TLS
    #[arg(long, global = true, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, global = true, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Log in with SASL. The password comes from --password-file, or else KAFKA_PASSWORD
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,
    /// A file whose first line is the password
    #[arg(long, global = true, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// How to log in
    #[arg(
        long,
        global = true,
        ignore_case = true,
        default_value = "scram-sha-256"
    )]
    mechanism: Mechanism,
}

impl Connect {
    pub fn client(&self) -> Result<Client> {
        let files = TlsFiles {
            authority: self.tls_ca.as_deref(),
            identity: self.tls_cert.as_deref().zip(self.tls_key.as_deref()),
        };
        let tls = self.tls || files.authority.is_some() || files.identity.is_some();
        let settings = Settings {
            bootstrap: all(&self.bootstrap).cloned().collect(),
            tls: tls.then(|| client::tls_config(files)).transpose()?,
            credentials: self
                .user
                .as_deref()
                .map(|user| self.credentials(user))
                .transpose()?,
            timeout: self.timeout,
        };
        let is_padded = |it: &Credentials| it.password.trim() != it.password;
        let is_padded = settings.credentials.as_ref().is_some_and(is_padded);
        Client::connect(settings).map_err(|error| match error {
            ClientError::Unreachable { .. } => anyhow::anyhow!(
                "{error}; check --bootstrap, and whether the listener needs --tls or --user"
            ),
            _ if is_padded && error.code() == Some(ErrorCode::SaslAuthenticationFailed) => {
                anyhow::anyhow!(
                    "{error}; the password starts or ends with white space, which counts"
                )
            }
            other => other.into(),
        })
    }

    fn credentials(&self, user: &str) -> Result<Credentials> {
        let password = match &self.password_file {
            Some(path) => {
                let text = TextFile::read(path).and_then(TextFile::exact);
                let text = text.with_context(|| format!("cannot read the password in {path:?}"))?;
                let line = text.lines().next().filter(|line| !line.is_empty());
                let line =
                    line.with_context(|| format!("{path:?} has no password on its first line"));
                line?.to_owned()
            }
            None => std::env::var(PASSWORD_VARIABLE).ok().with_context(|| {
                format!("--user needs a password: give --password-file, or set {PASSWORD_VARIABLE}")
            })?,
        };
        Ok(Credentials {
            mechanism: self.mechanism,
            user: user.to_owned(),
            password,
        })
    }
}

/// Takes a Kafka listener's `PLAINTEXT://host:port` too, and a host alone.
fn parse_broker(text: &str) -> Result<String, String> {
    let text = text.trim();
    let address = text.split_once("://").map_or(text, |(_, address)| address);
    match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        None if !address.is_empty() => Ok(format!("{address}:9092")),
        Some(("", port)) if port.parse::<u16>().is_ok() => Ok(format!("localhost:{port}")),
        Some((_, port)) if port.parse::<u16>().is_ok() => Ok(address.into()),
        _ => Err("write a host and a port, such as localhost:9092".into()),
    }
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_duration(text)?;
    let sane = Duration::from_millis(100)..=Duration::from_secs(86_400);
    let advice = || "write a time from 100ms to 1d".to_owned();
    sane.contains(&timeout)
        .then_some(timeout)
        .ok_or_else(advice)
}

/// Reads `NAME=VALUE`. The value may hold commas and more equals signs.
pub fn parse_assignment(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => {
            Ok((name.trim().to_owned(), value.trim().to_owned()))
        }
        _ => Err("write NAME=VALUE".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broker_is_read_as_people_write_it() {
        for (text, address) in [
            (" a:1", "a:1"),
            ("a", "a:9092"),
            ("PLAINTEXT://:1", "localhost:1"),
            ("PLAINTEXT://a:1", "a:1"),
            ("[::1]", "[::1]:9092"),
            ("[::1]:2", "[::1]:2"),
        ] {
            assert_eq!(parse_broker(text).unwrap(), address);
        }
        for bad in ["", ":", "a:", "a:70000"] {
            assert!(parse_broker(bad).is_err(), "{bad}");
        }
    }
}
