//! The flags of the commands that are clients of a broker.

mod properties;
mod source;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;

use super::client::{self, Client, ClientError, Credentials, Mechanism, Settings, TlsFiles};
use super::lists::{List, all, list_of};
use super::units::{parse_duration, plain_config};
use crate::model::{ErrorCode, TextFile};

pub use source::Source;

const BOOTSTRAP_VARIABLE: &str = "KAFKA_BOOTSTRAP";

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Connect {
    /// Any of the cluster's brokers, as a comma list [default: KAFKA_BOOTSTRAP, or localhost:9092]
    #[arg(
        long,
        short,
        global = true,
        alias = "bootstrap-server",
        value_name = "HOST:PORT",
        value_parser = list_of(parse_broker)
    )]
    bootstrap: Vec<List<String>>,
    /// Kafka's client properties. The other flags override them
    #[arg(long, global = true, value_name = "FILE")]
    command_config: Option<PathBuf>,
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
    /// How to log in [default: scram-sha-256]
    #[arg(long, global = true, ignore_case = true)]
    mechanism: Option<Mechanism>,
}

/// What flags, or a file of properties, say about one cluster.
#[derive(Default)]
struct Options {
    bootstrap: Vec<String>,
    tls: bool,
    tls_ca: Option<PathBuf>,
    /// A certificate chain and its key.
    tls_identity: Option<(PathBuf, PathBuf)>,
    needs_user: bool,
    user: Option<String>,
    password: Option<String>,
    mechanism: Option<Mechanism>,
}

/// How messages name the settings of one cluster.
struct Names {
    bootstrap: &'static str,
    prefix: &'static str,
    password_variable: &'static str,
}

impl Connect {
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn names_broker(&self) -> bool {
        !self.bootstrap.is_empty() || self.command_config.is_some()
    }

    pub fn client(&self) -> Result<Client> {
        let flags = Options {
            bootstrap: all(&self.bootstrap).cloned().collect(),
            tls: self.tls,
            tls_ca: self.tls_ca.clone(),
            tls_identity: self.tls_cert.clone().zip(self.tls_key.clone()),
            needs_user: false,
            user: self.user.clone(),
            password: (self.password_file.as_deref().map(read_password)).transpose()?,
            mechanism: self.mechanism,
        };
        let mut options = flags.over(self.command_config.as_deref())?;
        if options.bootstrap.is_empty() {
            let brokers = std::env::var(BOOTSTRAP_VARIABLE).ok();
            let brokers = brokers.filter(|it| !it.is_empty());
            let brokers = list_of(parse_broker)(brokers.as_deref().unwrap_or("localhost:9092"));
            options.bootstrap = (brokers.map_err(|it| anyhow!("{BOOTSTRAP_VARIABLE}: {it}"))?).0;
        }
        let names = Names {
            bootstrap: "--bootstrap",
            prefix: "--",
            password_variable: "KAFKA_PASSWORD",
        };
        options.connect(self.timeout, names)
    }
}

impl Options {
    /// Takes what is not set here from a file of properties.
    fn over(mut self, file: Option<&Path>) -> Result<Self> {
        let file = file.map(properties::read).transpose()?.unwrap_or_default();
        if self.bootstrap.is_empty() {
            self.bootstrap = file.bootstrap;
        }
        // The file's password is not for another user.
        if self.user.is_none() || self.user == file.user {
            self.password = self.password.or(file.password);
        }
        Ok(Self {
            tls: self.tls || file.tls,
            tls_ca: self.tls_ca.or(file.tls_ca),
            tls_identity: self.tls_identity.or(file.tls_identity),
            needs_user: file.needs_user,
            user: self.user.or(file.user),
            mechanism: self.mechanism.or(file.mechanism),
            ..self
        })
    }

    fn connect(self, timeout: Duration, names: Names) -> Result<Client> {
        let Names {
            bootstrap,
            prefix,
            password_variable,
        } = names;
        let files = TlsFiles {
            authority: self.tls_ca.as_deref(),
            identity: self
                .tls_identity
                .as_ref()
                .map(|(chain, key)| (&**chain, &**key)),
        };
        let tls = self.tls || files.authority.is_some() || files.identity.is_some();
        ensure!(
            self.user.is_some() || !self.needs_user,
            "the client properties ask for SASL but name no user; set sasl.jaas.config, or give {prefix}user"
        );
        let password = self
            .password
            .or_else(|| std::env::var(password_variable).ok());
        let is_padded = password.as_ref().is_some_and(|it| it.trim() != it);
        let credentials = self.user.map(|user| {
            anyhow::Ok(Credentials {
                mechanism: self.mechanism.unwrap_or(Mechanism::ScramSha256),
                user,
                password: password.with_context(|| {
                    format!("{prefix}user needs a password: give {prefix}password-file, or set {password_variable}")
                })?,
            })
        });
        let settings = Settings {
            bootstrap: self.bootstrap,
            tls: tls.then(|| client::tls_config(files)).transpose()?,
            credentials: credentials.transpose()?,
            timeout,
        };
        Client::connect(settings).map_err(|error| match error {
            ClientError::Unreachable { .. } => anyhow!(
                "{error}; check {bootstrap}, and whether the listener needs {prefix}tls or {prefix}user"
            ),
            _ if is_padded && error.code() == Some(ErrorCode::SaslAuthenticationFailed) => {
                anyhow!("{error}; the password starts or ends with white space, which counts")
            }
            other => other.into(),
        })
    }
}

/// The file's first line.
pub fn read_password(path: &Path) -> Result<String> {
    let text = TextFile::read(path).and_then(TextFile::exact);
    let text = text.with_context(|| format!("cannot read the password in {path:?}"))?;
    let line = text.lines().next().filter(|line| !line.is_empty());
    let line = line.with_context(|| format!("{path:?} has no password on its first line"))?;
    Ok(line.to_owned())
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

/// Reads a topic's config, whose time or size may have a unit.
pub fn parse_config(text: &str) -> Result<(String, String), String> {
    let (name, value) = parse_assignment(text)?;
    let value = plain_config(&name, &value)?;
    Ok((name, value))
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
