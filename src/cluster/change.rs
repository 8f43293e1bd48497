//! The records of the metadata log. This is a stored format.
//!
//! The log is compacted: a key is `KIND/NAME`, its value is JSON that holds the whole state of that
//! thing, and a tombstone removes it.

use std::collections::BTreeMap;

use anyhow::{Context, bail};
use bytes::Bytes;
use serde::Serialize;

use super::Placement;
use super::stored::{StoredNode, StoredScope, StoredTopic};
use crate::model::{
    ConfigScope, ConfigValues, Endpoint, FormatLevel, NodeId, Offset, PartitionKey, TopicConfig,
    TopicId,
};
use crate::security::{Acl, Credential};

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    /// Creates the topic, or replaces what is known of it.
    Topic(TopicRecord),
    DeleteTopic(String),
    /// Every producer id below this one has been given to some shard.
    NextProducerId(i64),
    /// All of a user's credentials. With none the user is gone.
    User(String, Vec<Credential>),
    Acl(Acl),
    DeleteAcl(Acl),
    /// With no record the node is retired.
    Node(NodeId, Option<NodeRecord>),
    /// All the nodes that the cluster began with have the metadata log.
    Formed,
    /// Every node has taken this format.
    FormatLevel(FormatLevel),
    /// All that is set on the scope. From format level 2.
    Config(ConfigScope, ConfigValues),
    /// From format level 2.
    Rack(NodeId, Option<String>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopicRecord {
    pub id: TopicId,
    pub name: String,
    /// Rises with each change to the topic. No snapshot before this one has the record.
    pub version: Offset,
    pub partitions: Vec<Placement>,
    pub config: TopicConfig,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRecord {
    /// Where other nodes connect.
    pub address: Endpoint,
    /// Where clients do, by the listener's name.
    pub listeners: BTreeMap<String, Endpoint>,
    /// Names its data directory, which has served since this version of the metadata.
    pub disk: uuid::Uuid,
    pub since: Offset,
}

impl TopicRecord {
    pub fn key(&self, index: i32) -> PartitionKey {
        let topic = self.id;
        PartitionKey { topic, index }
    }
}

impl Change {
    pub fn encode(&self) -> (Bytes, Option<Bytes>) {
        let (key, value) = match self {
            Self::Topic(topic) => {
                let value = json(&StoredTopic::from(topic.clone()));
                (format!("topic/{}", topic.name), Some(value))
            }
            Self::DeleteTopic(name) => (format!("topic/{name}"), None),
            Self::NextProducerId(id) => ("producer-id/next".into(), Some(json(id))),
            Self::User(name, credentials) => {
                let value = (!credentials.is_empty()).then(|| json(credentials));
                (format!("user/{name}"), value)
            }
            Self::Node(id, record) => {
                let value = record.clone().map(|it| json(&StoredNode::from(it)));
                (format!("node/{id}"), value)
            }
            Self::Rack(id, rack) => (format!("rack/{id}"), rack.as_ref().map(json)),
            Self::Formed => ("cluster/formed".into(), Some("{}".into())),
            Self::FormatLevel(level) => ("cluster/format-level".into(), Some(json(level))),
            Self::Config(scope, values) => {
                let scope = json(&StoredScope::from(scope.clone()));
                let key = format!("config/{}", String::from_utf8_lossy(&scope));
                (key, (!values.is_empty()).then(|| json(values)))
            }
            // An ACL has no name but all that it says.
            Self::Acl(acl) | Self::DeleteAcl(acl) => {
                let key = format!("acl/{}", String::from_utf8_lossy(&json(acl)));
                (key, matches!(self, Self::Acl(_)).then(|| "{}".into()))
            }
        };
        (key.into(), value)
    }

    pub fn decode(key: &[u8], value: Option<&[u8]>) -> anyhow::Result<Self> {
        let key = str::from_utf8(key).context("a key is not text")?;
        Ok(match (key.split_once('/'), value) {
            (Some(("topic", _)), Some(value)) => {
                Self::Topic(serde_json::from_slice::<StoredTopic>(value)?.into())
            }
            (Some(("topic", name)), None) => Self::DeleteTopic(name.to_owned()),
            (Some(("producer-id", "next")), Some(value)) => {
                Self::NextProducerId(serde_json::from_slice(value)?)
            }
            (Some(("user", name)), value) => {
                let credentials = value.map(serde_json::from_slice).transpose()?;
                Self::User(name.to_owned(), credentials.unwrap_or_default())
            }
            (Some(("node", id)), value) => {
                let record = value
                    .map(serde_json::from_slice::<StoredNode>)
                    .transpose()?;
                Self::Node(NodeId(id.parse()?), record.map(NodeRecord::from))
            }
            (Some(("rack", id)), value) => Self::Rack(
                NodeId(id.parse()?),
                value.map(serde_json::from_slice).transpose()?,
            ),
            (Some(("cluster", "formed")), Some(_)) => Self::Formed,
            (Some(("cluster", "format-level")), Some(value)) => {
                Self::FormatLevel(serde_json::from_slice(value)?)
            }
            (Some(("config", scope)), value) => {
                let values = value.map(serde_json::from_slice).transpose()?;
                let scope: StoredScope = serde_json::from_str(scope)?;
                Self::Config(scope.into(), values.unwrap_or_default())
            }
            (Some(("acl", acl)), Some(_)) => Self::Acl(serde_json::from_str(acl)?),
            (Some(("acl", acl)), None) => Self::DeleteAcl(serde_json::from_str(acl)?),
            _ => bail!("the key {key:?} is unknown; a newer version of whittle wrote it"),
        })
    }
}

fn json(value: &impl Serialize) -> Bytes {
    let text = serde_json::to_vec(value);
    text.expect("metadata has only strings as map keys").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_records_read_and_write_as_they_always_did() {
        let topic = r#"{"id":"00000000-0000-0000-0000-000000000007","name":"a","version":9,"partitions":[{"slot":3,"replicas":[1],"founders":[1],"founded_at":2},{"slot":4,"replicas":[2],"founders":[1],"founded_at":2,"moving":{"from":[1],"holders":[2,1],"version":9}}],"config":{"retention.ms":"-1"}}"#;
        let user = r#"[{"hash":"sha256","iterations":4096,"salt":"AQ==","stored_key":"Ag==","server_key":"Aw=="}]"#;
        let acl = r#"acl/{"pattern":{"resource":"transactional_id","kind":"prefixed","name":"a/"},"entry":{"principal":"User:b","host":"*","operation":"write","permission":"allow"}}"#;
        let node = r#"{"address":{"host":"a","port":1},"listeners":{"ssl":{"host":"b","port":2}},"disk":"00000000-0000-0000-0000-000000000007","since":4}"#;
        for (key, value) in [
            ("node/3", Some(node)),
            ("node/3", None),
            ("rack/3", Some(r#""a""#)),
            ("rack/3", None),
            ("cluster/formed", Some("{}")),
            ("cluster/format-level", Some("2")),
            ("user/a/b", Some(user)),
            ("user/a", None),
            (r#"config/"features""#, Some(r#"{"share.version":"0"}"#)),
            (r#"config/"all_brokers""#, Some(r#"{"a":"1","b":"2"}"#)),
            (r#"config/{"broker":3}"#, None),
            (r#"config/{"group":"a/b"}"#, None),
            (
                r#"config/{"quota":{"user":"default","client_id":{"named":"a"}}}"#,
                None,
            ),
            (
                r#"config/{"quota":{"user":null,"client_id":"default"}}"#,
                None,
            ),
            (acl, Some("{}")),
            (acl, None),
            ("topic/a", Some(topic)),
            ("topic/a", None),
            ("producer-id/next", Some("2000")),
        ] {
            let change = Change::decode(key.as_bytes(), value.map(str::as_bytes)).unwrap();
            assert_eq!(change.encode(), (key.into(), value.map(Bytes::from)));
        }
    }

    #[test]
    fn a_record_from_a_newer_version_is_not_skipped() {
        let error = Change::decode(b"quota/a", Some(b"1")).unwrap_err();
        assert!(error.to_string().contains("a newer version"));
    }
}
