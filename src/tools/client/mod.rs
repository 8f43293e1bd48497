//! A small Kafka client and a load generator, for any Kafka broker.
//!
//! It uses plain sockets and no executor, so it also runs where io_uring is forbidden.

mod admin;
mod cluster;
mod connection;
mod groups;
pub mod load;
mod membership;
mod moving;
mod own;
mod produce;
mod reader;
mod replicas;
mod sasl;
mod security;
mod socket;

use std::collections::BTreeMap;
use std::io;

use kafka_protocol::messages::TopicName;

pub use admin::{ConfigChange, ConfigEntry, Edge, NewTopic};
pub use cluster::{Client, Settings, TopicLayout};
pub use groups::Committed;
pub use membership::Membership;
pub use produce::{Outgoing, Writer};
pub use reader::{Fetched, Reader};
pub use sasl::{Credentials, Mechanism};
pub use security::{Acl, QuotaEntity};
pub use socket::{TlsFiles, tls_config};

use crate::model::{ErrorCode, PartitionName};

type Result<T> = std::result::Result<T, ClientError>;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot reach the broker at {address}: {cause}")]
    Unreachable { address: String, cause: io::Error },
    #[error("{} ({code:?})", printable(.message))]
    Refused { code: ErrorCode, message: String },
    /// Trying again would not help.
    #[error("{}", printable(.0))]
    Failed(String),
}

impl ClientError {
    fn is_retriable(&self) -> bool {
        match self {
            Self::Unreachable { .. } => true,
            Self::Refused { code, .. } => code.is_retriable(),
            Self::Failed(_) => false,
        }
    }

    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

/// Turns a response's error code into a result. `subject` stands in where the broker gave no message.
fn check(code: i16, message: Option<&str>, subject: impl FnOnce() -> String) -> Result<()> {
    let Some(code) = ErrorCode::try_from_code(code) else {
        return Ok(());
    };
    let message = message.filter(|text| !text.is_empty());
    let message = message.map_or_else(subject, str::to_owned);
    Err(ClientError::Refused { code, message })
}

pub fn partition_name(topic: &str, index: i32) -> PartitionName {
    let topic = topic.into();
    PartitionName { topic, index }
}

/// Groups what a request says of each partition under its topic.
fn by_topic<'a, T>(
    partitions: impl IntoIterator<Item = (&'a PartitionName, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<T>>::new();
    for (name, item) in partitions {
        topics.entry(&*name.topic).or_default().push(item);
    }
    topics
        .into_iter()
        .map(|(name, all)| (cluster::topic(name), all))
}

/// Escapes control characters, so that text from a broker or a file cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}
