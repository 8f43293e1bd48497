//! The configs that were set on a topic, and how they combine with the defaults.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::settings::list_items;
use super::{ApiError, Codec, ErrorCode, KeepRules, LogConfig, MarkerPolicy, Setting, TtlRules};

/// Only what was set, even if to its default. Each value has been checked on its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicConfig(BTreeMap<String, String>);

/// Where the value in force comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    Topic,
    Group,
    Logger,
    /// Set on this broker while it ran.
    OneBroker,
    AllBrokers,
    /// What the broker was started with.
    Broker,
    Default,
}

impl TopicConfig {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A config that has no default is described as empty while it is unset, and is unset by that.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), ApiError> {
        let setting = Setting::named(name)?;
        match setting.normalize(value)? {
            value if value.is_empty() && setting.default.is_none() => self.0.remove(name),
            value => self.0.insert(name.to_owned(), value),
        };
        Ok(())
    }

    pub(super) fn set_checked(&mut self, setting: &Setting, value: String) {
        self.0.insert(setting.name.to_owned(), value);
    }

    /// As [`Self::set`], but a request for no rule must not end in the rule of the broker's `defaults`.
    pub fn set_over(&mut self, name: &str, value: &str, defaults: &Self) -> Result<(), ApiError> {
        self.set(name, value)?;
        if self.get(name).is_none() && defaults.get(name).is_some() {
            let cause = "it cannot be empty, since the broker has a default for it";
            return Err(Setting::named(name)?.refuse(value, cause));
        }
        Ok(())
    }

    /// Tools delete names that Kafka has retired, so Kafka takes any. Only a slip in one of
    /// whittle's own is refused, since it would leave a rule in force.
    pub fn unset(&mut self, name: &str) -> Result<(), ApiError> {
        if name.starts_with("whittle.") {
            Setting::named(name)?;
        }
        self.0.remove(name);
        Ok(())
    }

    /// Adds `items` to the list in force, or takes them out of it.
    pub fn edit_list(
        &mut self,
        name: &str,
        items: &str,
        add: bool,
        defaults: &Self,
    ) -> Result<(), ApiError> {
        let setting = Setting::named(name)?;
        let current = self.effective(setting, defaults).unwrap_or_default();
        let list = setting.edit_list(current, items, add)?;
        self.set(name, &list)
    }

    /// Sets on the topic what it had from these defaults, of all those `in_force`.
    pub fn adopt(&mut self, defaults: &Self, in_force: &Self) {
        for (name, value) in defaults
            .0
            .iter()
            .filter(|it| in_force.get(it.0) == Some(it.1))
        {
            self.0.entry(name.clone()).or_insert_with(|| value.clone());
        }
    }

    /// The value in force, given the broker's `defaults`.
    fn effective<'a>(&'a self, setting: &Setting, defaults: &'a Self) -> Option<&'a str> {
        let set = self.get(setting.name).or(defaults.get(setting.name));
        set.or(setting.default)
    }

    /// Whether [`Self::resolve`] can fail under defaults that hold together by themselves.
    pub fn may_conflict_with_defaults(&self) -> bool {
        self.get("min.compaction.lag.ms").is_some() != self.get("max.compaction.lag.ms").is_some()
    }

    /// Whether a node that knows only the first format would fail to read it.
    pub fn needs_second_format(&self, resolved: &LogConfig) -> bool {
        self.get("whittle.ttl").is_some() || resolved.needs_second_format()
    }

    /// Checks the configs against each other, and gives what the topic's partitions act on.
    pub fn resolve(&self, defaults: &Self) -> Result<LogConfig, ApiError> {
        let values = InForce(self, defaults);
        let policy = values.text("cleanup.policy")?.unwrap_or_default();
        let config = LogConfig {
            delete: list_items(policy).any(|item| item == "delete"),
            compact: list_items(policy).any(|item| item == "compact"),
            retention_ms: Some(values.parsed("retention.ms")?).filter(|ms| *ms >= 0),
            retention_bytes: values.parsed::<i64>("retention.bytes")?.try_into().ok(),
            segment_bytes: values.parsed("segment.bytes")?,
            segment_ms: values.parsed("segment.ms")?,
            delete_retention_ms: values.parsed("delete.retention.ms")?,
            min_cleanable_dirty_ratio: values.parsed("min.cleanable.dirty.ratio")?,
            min_compaction_lag_ms: values.parsed("min.compaction.lag.ms")?,
            max_compaction_lag_ms: values.parsed("max.compaction.lag.ms")?,
            max_message_bytes: values.parsed("max.message.bytes")?,
            min_insync_replicas: values.parsed("min.insync.replicas")?,
            compression: match values.text("compression.type")? {
                Some("uncompressed") => Some(Codec::None),
                Some("gzip") => Some(Codec::Gzip),
                Some("snappy") => Some(Codec::Snappy),
                Some("lz4") => Some(Codec::Lz4),
                Some("zstd") => Some(Codec::Zstd),
                _ => None,
            },
            log_append_time: values.text("message.timestamp.type")? == Some("LogAppendTime"),
            timestamp_before_max_ms: values.parsed("message.timestamp.before.max.ms")?,
            timestamp_after_max_ms: values.parsed("message.timestamp.after.max.ms")?,
            markers: match values.text("whittle.markers.enable")? {
                Some("false") => MarkerPolicy::None,
                Some("key") => MarkerPolicy::Key,
                _ => MarkerPolicy::All,
            },
            ttl: TtlRules::parse(values.text("whittle.ttl")?, values.text("whittle.keep.by")?)?,
            keep: KeepRules::parse(
                values.text("whittle.keep")?,
                values.text("whittle.keep.by")?,
            )?,
        };
        let conflict = if config.min_compaction_lag_ms > config.max_compaction_lag_ms {
            "min.compaction.lag.ms must not be greater than max.compaction.lag.ms"
        } else if values.parsed("remote.storage.enable")? {
            "remote.storage.enable must be false: whittle has no tiered storage"
        } else {
            return Ok(config);
        };
        Err(ApiError::new(ErrorCode::InvalidConfig, conflict))
    }
}

/// A topic's configs, and the broker's defaults.
struct InForce<'a>(&'a TopicConfig, &'a TopicConfig);

impl<'a> InForce<'a> {
    fn text(&self, name: &str) -> Result<Option<&'a str>, ApiError> {
        Ok(self.0.effective(Setting::named(name)?, self.1))
    }

    fn parsed<T: FromStr>(&self, name: &str) -> Result<T, ApiError> {
        let (setting, text) = (Setting::named(name)?, self.text(name)?.unwrap_or_default());
        let unreadable = |_| setting.refuse(text, "it cannot be read");
        text.parse().map_err(unreadable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(pairs: &[(&str, &str)]) -> TopicConfig {
        let mut config = TopicConfig::default();
        for (name, value) in pairs {
            config.set(name, value).unwrap();
        }
        config
    }

    #[test]
    fn the_tables_defaults_are_the_engines() {
        assert_eq!(config(&[]).resolve(&config(&[])), Ok(LogConfig::default()));
    }

    #[test]
    fn a_topics_value_beats_the_brokers() {
        let defaults = config(&[("retention.ms", "5"), ("retention.bytes", "7")]);
        let resolved = config(&[("retention.ms", "-1")])
            .resolve(&defaults)
            .unwrap();
        assert_eq!(resolved.retention_ms, None);
        assert_eq!(resolved.retention_bytes, Some(7));
    }

    #[test]
    fn appending_starts_from_the_value_in_force() {
        let (mut topic, defaults) = (config(&[]), config(&[]));
        let name = "cleanup.policy";
        topic.edit_list(name, "compact", true, &defaults).unwrap();
        assert_eq!(topic.get(name), Some("delete,compact"));
        topic.edit_list(name, "delete", false, &defaults).unwrap();
        assert_eq!(topic.get(name), Some("compact"));
        assert!(topic.edit_list("flush.ms", "1", true, &defaults).is_err());
    }

    #[test]
    fn an_empty_rule_is_never_stored_and_never_stands_for_the_brokers() {
        let (mut topic, none) = (config(&[("whittle.keep", "2")]), config(&[]));
        for name in ["whittle.keep", "whittle.keep.by"] {
            topic.set_over(name, " ", &none).unwrap();
        }
        assert_eq!(topic, none);
        let defaults = config(&[("whittle.keep", "first")]);
        assert!(topic.set_over("whittle.keep", "", &defaults).is_err());
    }

    #[test]
    fn configs_that_conflict_are_refused() {
        let lags = [
            ("min.compaction.lag.ms", "2"),
            ("max.compaction.lag.ms", "1"),
        ];
        let tiered = [("remote.storage.enable", "true")];
        for pairs in [&lags[..], &tiered, &[("whittle.keep", "A:1")]] {
            let error = config(pairs).resolve(&config(&[])).unwrap_err();
            assert!(error.message.contains(pairs[0].0), "{error}");
        }
    }
}
