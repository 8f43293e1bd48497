//! What operators set while the cluster runs, on anything but a topic. The metadata log holds it.

use std::collections::BTreeMap;
use std::fmt;

use super::settings::{FOREVER, kafka};
use super::{Kind, NodeId, QuotaEntity, SETTINGS, Setting, TopicConfig};
use rpds::RedBlackTreeMapSync;

/// What a scope and a value take in memory, besides their text.
const SCOPE_BYTES: usize = 192;
const VALUE_BYTES: usize = 80;

pub const CATCH_UP_RATE: &str = "leader.replication.throttled.rate";

/// What may be set on one broker, as well as for all. Sorted by name.
#[rustfmt::skip]
pub static THROTTLE_SETTINGS: &[Setting] = &[
    kafka("follower.replication.throttled.rate", Kind::Long(0), FOREVER, "",
        "No effect: the sender sets the pace."),
    kafka(CATCH_UP_RATE, Kind::Long(1), FOREVER, "",
        "The most bytes that the broker sends each second to replicas that catch up. It takes the place of `catch-up-rate`."),
    kafka("replica.alter.log.dirs.io.max.bytes.per.second", Kind::Long(0), FOREVER, "",
        "No effect: a broker has one directory."),
];

/// What some values are set on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConfigScope {
    Features,
    AllBrokers,
    Broker(NodeId),
    Group(String),
    Quota(QuotaEntity),
}

/// By name. Each has been checked.
pub type ConfigValues = BTreeMap<String, String>;

type Pairs = Box<[(String, String)]>;

/// A clone shares all that it does not change.
#[derive(Clone, Debug, Default)]
pub struct DynamicConfigs {
    scopes: RedBlackTreeMapSync<ConfigScope, Pairs>,
    size_bytes: usize,
}

impl DynamicConfigs {
    pub fn get(&self, scope: &ConfigScope, name: &str) -> Option<&str> {
        let mut pairs = self.scopes.get(scope)?.iter();
        pairs.find(|pair| pair.0 == name).map(|pair| &*pair.1)
    }

    pub fn values(&self, scope: &ConfigScope) -> ConfigValues {
        let pairs = self.scopes.get(scope).into_iter().flatten();
        pairs.cloned().collect()
    }

    /// Those on which something is set.
    pub fn scopes(&self) -> impl Iterator<Item = &ConfigScope> {
        self.scopes.keys()
    }

    pub fn has_quotas(&self) -> bool {
        // They sort last.
        matches!(self.scopes.last(), Some((ConfigScope::Quota(_), _)))
    }

    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Replaces all that was set on the scope.
    pub fn set(&mut self, scope: ConfigScope, values: ConfigValues) {
        let size = |pairs: &Pairs| {
            let values = pairs.iter().map(|it| VALUE_BYTES + it.0.len() + it.1.len());
            SCOPE_BYTES + scope.to_string().len() + values.sum::<usize>()
        };
        self.size_bytes -= self.scopes.get(&scope).map_or(0, size);
        if values.is_empty() {
            self.scopes.remove_mut(&scope);
        } else {
            let pairs = values.into_iter().collect();
            self.size_bytes += size(&pairs);
            self.scopes.insert_mut(scope, pairs);
        }
    }

    /// The defaults that the broker was `started_with`, under those that are set for all brokers.
    pub fn topic_defaults(&self, started_with: &TopicConfig) -> TopicConfig {
        let mut defaults = started_with.clone();
        for (name, value) in self.values(&ConfigScope::AllBrokers) {
            if let Some(setting) = Setting::with_default_named(SETTINGS, &name) {
                defaults.set_checked(setting, value);
            }
        }
        defaults
    }

    /// What the node may send each second to replicas that catch up, if that is set.
    pub fn catch_up_rate(&self, node: NodeId) -> Option<u64> {
        let own = self.get(&ConfigScope::Broker(node), CATCH_UP_RATE);
        let rate = own.or(self.get(&ConfigScope::AllBrokers, CATCH_UP_RATE));
        rate?.parse().ok()
    }
}

/// As the audit trail has it.
impl fmt::Display for ConfigScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Features => f.write_str("features"),
            Self::AllBrokers => f.write_str("brokers"),
            Self::Broker(node) => write!(f, "broker:{node}"),
            Self::Group(name) => write!(f, "group:{name}"),
            Self::Quota(entity) => write!(f, "quota:{entity}"),
        }
    }
}

#[cfg(test)]
impl DynamicConfigs {
    pub fn with(mut self, scope: ConfigScope, pairs: &[(&str, &str)]) -> Self {
        let values = pairs
            .iter()
            .map(|&(name, value)| (name.into(), value.into()));
        self.set(scope, values.collect());
        self
    }
}

#[cfg(test)]
mod tests {
    use super::ConfigScope::*;
    use super::*;

    #[test]
    fn a_default_for_all_brokers_beats_the_one_that_a_broker_started_with() {
        let mut own = TopicConfig::new();
        own.set("retention.ms", "1").unwrap();
        own.set("retention.bytes", "2").unwrap();
        let configs = DynamicConfigs::default().with(AllBrokers, &[("log.retention.ms", "3")]);
        let defaults = configs.topic_defaults(&own);
        let found = ["retention.ms", "retention.bytes"].map(|name| defaults.get(name));
        assert_eq!(found, [Some("3"), Some("2")]);
    }

    #[test]
    fn a_scope_without_values_takes_no_room() {
        let group = || Group("g".into());
        let configs = DynamicConfigs::default().with(group(), &[("a", "1"), ("b", "2")]);
        let smaller = configs.clone().with(group(), &[("a", "1")]);
        assert!((1..configs.size_bytes()).contains(&smaller.size_bytes()));
        let empty = smaller.with(group(), &[]);
        assert_eq!((empty.size_bytes(), empty.scopes().count()), (0, 0));
    }
}
