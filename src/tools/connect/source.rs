//! How `whittle mirror` reaches the cluster that it copies from.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::{Names, Options, parse_broker, read_password};
use crate::tools::client::{Client, Mechanism};
use crate::tools::lists::{List, all, list_of};

/// Each flag is the like of one of [`Connect`](super::Connect)'s.
#[derive(clap::Args)]
#[command(next_help_heading = "Source")]
pub struct Source {
    /// Any of the source's brokers, as a comma list
    #[arg(long, value_name = "HOST:PORT", value_parser = list_of(parse_broker), required_unless_present = "from_command_config")]
    from: Vec<List<String>>,
    /// Kafka's client properties for the source. The other flags override them
    #[arg(long, value_name = "FILE", alias = "from-config")]
    from_command_config: Option<PathBuf>,
    /// Connect to it with TLS, trusting the system's certificates
    #[arg(long)]
    from_tls: bool,
    /// Connect to it with TLS, trusting the certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    from_tls_ca: Option<PathBuf>,
    /// This client's certificate chain for it, for mutual TLS
    #[arg(long, value_name = "FILE", requires = "from_tls_key")]
    from_tls_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long, value_name = "FILE", requires = "from_tls_cert")]
    from_tls_key: Option<PathBuf>,
    /// Log in to it with SASL. The password comes from --from-password-file, or else KAFKA_FROM_PASSWORD
    #[arg(long, value_name = "NAME")]
    from_user: Option<String>,
    /// A file whose first line is the password
    #[arg(long, value_name = "FILE", requires = "from_user")]
    from_password_file: Option<PathBuf>,
    /// How to log in to it [default: scram-sha-256]
    #[arg(long, value_name = "MECHANISM", ignore_case = true)]
    from_mechanism: Option<Mechanism>,
}

impl Source {
    pub fn client(&self, timeout: Duration) -> Result<Client> {
        let flags = Options {
            bootstrap: all(&self.from).cloned().collect(),
            tls: self.from_tls,
            tls_ca: self.from_tls_ca.clone(),
            tls_identity: self.from_tls_cert.clone().zip(self.from_tls_key.clone()),
            needs_user: false,
            user: self.from_user.clone(),
            password: (self.from_password_file.as_deref().map(read_password)).transpose()?,
            mechanism: self.from_mechanism,
        };
        let names = Names {
            bootstrap: "--from",
            prefix: "--from-",
            password_variable: "KAFKA_FROM_PASSWORD",
        };
        flags
            .over(self.from_command_config.as_deref())?
            .connect(timeout, names)
    }
}
