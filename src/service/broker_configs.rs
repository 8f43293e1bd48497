//! The broker's configs, under the names that Kafka's tools look for.

use super::{ConfigEntry, Service};
use crate::cluster::Metadata;
use crate::model::{
    BrokerConfig, CATCH_UP_RATE, COORDINATOR_SETTINGS, ConfigScope, ConfigSource, Endpoint, Kind,
    Listener, OFFSETS_TOPIC, SETTINGS, Setting, THROTTLE_SETTINGS, TRANSACTIONS_TOPIC,
};

const INT: Kind = Kind::Int(i32::MIN, i32::MAX);
const LONG: Kind = Kind::Long(i64::MIN);
const HOUR_MS: u64 = 60 * 60 * 1000;

type Reader = fn(&BrokerConfig) -> String;

/// What the broker was started with.
#[rustfmt::skip]
const OWN: &[(&str, Kind, Reader)] = &[
    ("advertised.listeners", Kind::Text, |c| listeners(c, |l| l.advertised.clone().unwrap_or(l.bind.into()))),
    ("allow.everyone.if.no.acl.found", Kind::Boolean, |c| (!c.security.acls).to_string()),
    // Tools look here to see whether the ACL APIs work.
    ("authorizer.class.name", Kind::Text, |c| if c.security.acls { "whittle" } else { "" }.into()),
    ("auto.create.topics.enable", Kind::Boolean, |c| c.auto_create_topics.to_string()),
    ("auto.leader.rebalance.enable", Kind::Boolean, |_| true.to_string()),
    ("broker.id", INT, |c| c.node_id.to_string()),
    ("broker.rack", Kind::Text, |c| c.rack.clone().unwrap_or_default()),
    ("connections.max.idle.ms", LONG, |c| c.limits.idle_timeout.as_millis().to_string()),
    ("connections.max.reauth.ms", LONG, |c| c.security.max_session.unwrap_or_default().as_millis().to_string()),
    ("default.replication.factor", INT, |c| c.cluster.as_ref().map_or(1, |it| 3.min(it.peers.len() + 1)).to_string()),
    ("delete.topic.enable", Kind::Boolean, |_| true.to_string()),
    ("fetch.max.bytes", INT, |c| c.limits.max_fetch_bytes.to_string()),
    ("listener.security.protocol.map", Kind::Text, protocol_map),
    ("listeners", Kind::Text, |c| listeners(c, |l| l.bind.into())),
    ("log.cleaner.enable", Kind::Boolean, |_| true.to_string()),
    ("log.dirs", Kind::Text, |c| c.data_dir.display().to_string()),
    ("max.connections", INT, |c| c.limits.max_connections.to_string()),
    ("node.id", INT, |c| c.node_id.to_string()),
    ("num.partitions", INT, |c| c.default_partitions.to_string()),
    ("offsets.retention.minutes", INT, |c| c.limits.offset_retention.as_secs().div_ceil(60).to_string()),
    ("process.roles", Kind::Text, |_| "broker,controller".into()),
    ("sasl.enabled.mechanisms", Kind::Text, |c| Vec::from_iter(c.security.mechanisms.iter().map(|it| it.name())).join(",")),
    ("socket.request.max.bytes", INT, |c| c.limits.max_request_bytes.to_string()),
    ("transaction.max.timeout.ms", INT, |c| c.limits.max_transaction_timeout.as_millis().min(i32::MAX as u128).to_string()),
];

/// Each internal topic, and the names of its count of partitions and of replicas.
#[rustfmt::skip]
const INTERNAL: [(&str, [&str; 2]); 2] = [
    (OFFSETS_TOPIC, ["offsets.topic.num.partitions", "offsets.topic.replication.factor"]),
    (TRANSACTIONS_TOPIC, ["transaction.state.log.num.partitions", "transaction.state.log.replication.factor"]),
];

/// Older names for the same thing in whole hours, rounded up.
const IN_HOURS: [(&str, &str); 2] = [
    ("log.retention.hours", "log.retention.ms"),
    ("log.roll.hours", "log.roll.ms"),
];

/// What can be set for all brokers, each with its name there.
pub(super) fn dynamic_settings() -> impl Iterator<Item = (&'static str, &'static Setting)> {
    let topic_defaults = SETTINGS.iter().filter_map(|it| Some((it.broker_name?, it)));
    let others = COORDINATOR_SETTINGS.iter().chain(THROTTLE_SETTINGS);
    topic_defaults.chain(others.map(|it| (it.name, it)))
}

impl Service {
    /// Only what has been set, as in Kafka.
    pub(super) fn entries_of_all_brokers(&self, metadata: &Metadata) -> Vec<ConfigEntry> {
        let entries = dynamic_settings().filter_map(|(name, setting)| {
            let value = metadata.configs.get(&ConfigScope::AllBrokers, name)?;
            let layers = [(name, Some(value), ConfigSource::AllBrokers)];
            Some(ConfigEntry::layered(name, setting, layers))
        });
        entries.collect()
    }

    /// All that is in force on this broker.
    pub(super) fn entries_of_broker(&self, metadata: &Metadata) -> Vec<ConfigEntry> {
        let (config, defaults) = (&*self.config, BrokerConfig::default());
        let own = OWN.iter().map(|(name, kind, read)| {
            let value = read(config);
            let source = match value == read(&defaults) {
                true => ConfigSource::Default,
                false => ConfigSource::Broker,
            };
            ConfigEntry::read_only(name, *kind, value, source)
        });
        let rate = config.cluster.as_ref();
        let rate = rate.map(|it| it.catch_up_bytes_per_second.to_string());
        let dynamic = dynamic_settings().map(|(name, setting)| {
            let set_on = |scope| metadata.configs.get(&scope, name);
            let started_with = match name {
                CATCH_UP_RATE => rate.as_deref(),
                _ => config.topic_defaults.get(setting.name),
            };
            let layers = [
                (
                    name,
                    set_on(ConfigScope::Broker(config.node_id)),
                    ConfigSource::OneBroker,
                ),
                (
                    name,
                    set_on(ConfigScope::AllBrokers),
                    ConfigSource::AllBrokers,
                ),
                (name, started_with, ConfigSource::Broker),
                (name, setting.default, ConfigSource::Default),
            ];
            ConfigEntry::layered(name, setting, layers)
        });
        let mut entries = Vec::from_iter(own.chain(dynamic));
        for (name, in_ms) in IN_HOURS {
            let exact = entries.iter().find(|it| it.name == in_ms);
            let hours = exact.map(|exact| {
                let ms = exact.value.parse::<u64>();
                let hours = ms.map_or(-1, |ms| ms.div_ceil(HOUR_MS).min(i32::MAX as u64) as i32);
                // A tool that sees it as dynamic would try to delete it.
                let source = match exact.source {
                    ConfigSource::Default => ConfigSource::Default,
                    _ => ConfigSource::Broker,
                };
                ConfigEntry::read_only(name, INT, hours.to_string(), source)
            });
            entries.extend(hours);
        }
        for (topic, names) in INTERNAL {
            let shape = self.cluster.internal_topic_shape(topic);
            let entry = |(name, count): (_, usize)| {
                ConfigEntry::read_only(name, INT, count.to_string(), ConfigSource::Default)
            };
            entries.extend(names.into_iter().zip(shape).map(entry));
        }
        entries
    }
}

fn listeners(config: &BrokerConfig, address: fn(&Listener) -> Endpoint) -> String {
    let print = |listener: &Listener| format!("{}://{}", listener.name, address(listener));
    Vec::from_iter(config.listeners.iter().map(print)).join(",")
}

fn protocol_map(config: &BrokerConfig) -> String {
    let print = |listener: &Listener| {
        let sasl = if listener.sasl { "SASL_" } else { "" };
        let transport = if listener.tls { "SSL" } else { "PLAINTEXT" };
        format!("{}:{sasl}{transport}", listener.name)
    };
    Vec::from_iter(config.listeners.iter().map(print)).join(",")
}
