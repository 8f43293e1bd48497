//! The broker's settings under the names that Kafka's tools look for. All are read-only.

use super::ConfigEntry;
use crate::model::{BrokerConfig, ConfigSource, Endpoint, Kind, Listener, SETTINGS, TopicConfig};

const INT: Kind = Kind::Int(i32::MIN, i32::MAX);
const LONG: Kind = Kind::Long(i64::MIN);

type Reader = fn(&BrokerConfig) -> String;

#[rustfmt::skip]
const OWN: &[(&str, Kind, Reader)] = &[
    ("advertised.listeners", Kind::Text, |c| listeners(c, |l| l.advertised.clone().unwrap_or(l.bind.into()))),
    ("auto.create.topics.enable", Kind::Boolean, |c| c.auto_create_topics.to_string()),
    ("broker.id", INT, |c| c.node_id.to_string()),
    ("connections.max.idle.ms", LONG, |c| c.limits.idle_timeout.as_millis().to_string()),
    ("connections.max.reauth.ms", LONG, |c| c.security.max_session.unwrap_or_default().as_millis().to_string()),
    ("default.replication.factor", INT, |c| c.cluster.as_ref().map_or(1, |it| 3.min(it.peers.len() + 1)).to_string()),
    ("delete.topic.enable", Kind::Boolean, |_| true.to_string()),
    ("fetch.max.bytes", INT, |c| c.limits.max_fetch_bytes.to_string()),
    ("listeners", Kind::Text, |c| listeners(c, |l| l.bind.into())),
    ("log.dirs", Kind::Text, |c| c.data_dir.display().to_string()),
    ("max.connections", INT, |c| c.limits.max_connections.to_string()),
    ("node.id", INT, |c| c.node_id.to_string()),
    ("num.partitions", INT, |c| c.default_partitions.to_string()),
    ("offsets.retention.minutes", INT, |c| c.limits.offset_retention.as_secs().div_ceil(60).to_string()),
    ("socket.request.max.bytes", INT, |c| c.limits.max_request_bytes.to_string()),
    ("transaction.max.timeout.ms", INT, |c| c.limits.max_transaction_timeout.as_millis().min(i32::MAX as u128).to_string()),
];

pub fn entries(config: &BrokerConfig) -> Vec<ConfigEntry> {
    let defaults = BrokerConfig::default();
    let own = OWN.iter().map(|(name, kind, read)| {
        let value = read(config);
        let source = match value == read(&defaults) {
            true => ConfigSource::Default,
            false => ConfigSource::Broker,
        };
        ConfigEntry::read_only(name, *kind, value, source)
    });
    let topic_defaults = SETTINGS.iter().filter_map(|setting| {
        Some(ConfigEntry {
            name: setting.broker_name?,
            is_read_only: true,
            ..ConfigEntry::of_setting(setting, &TopicConfig::new(), &config.topic_defaults)
        })
    });
    own.chain(topic_defaults).collect()
}

fn listeners(config: &BrokerConfig, address: fn(&Listener) -> Endpoint) -> String {
    let print = |listener: &Listener| format!("{}://{}", listener.name, address(listener));
    Vec::from_iter(config.listeners.iter().map(print)).join(",")
}
