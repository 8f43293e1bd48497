//! The table of topic configs: every one of Apache Kafka 4.3, and whittle's own.

use std::collections::BTreeSet;

use super::{ApiError, ErrorCode, Excerpt, OffsetReset};

/// Keeps every value within what the oldest versions of the protocol can carry.
const MAX_VALUE_BYTES: usize = 16 << 10;
/// The longest string of the protocol's older versions.
const MAX_EDIT_BYTES: usize = i16::MAX as usize;
pub(super) const FOREVER: &str = "9223372036854775807";

/// The type of a config, with the values that it may take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Boolean,
    /// True, false or this word.
    BooleanOr(&'static str),
    /// From the first to the second, both included.
    Int(i32, i32),
    /// At least this.
    Long(i64),
    /// From 0 to 1.
    Ratio,
    OneOf(&'static [&'static str]),
    ListOf(&'static [&'static str]),
    /// `*`, or a list of `partition:broker`.
    Replicas,
    /// Where a share group starts.
    OffsetReset,
    /// Checked together with the topic's other configs.
    Text,
}

#[derive(Debug)]
pub struct Setting {
    pub name: &'static str,
    pub kind: Kind,
    pub default: Option<&'static str>,
    /// What Kafka calls the broker's default for it.
    pub broker_name: Option<&'static str>,
    pub doc: &'static str,
}

/// An empty `default` is a value; an empty `broker_name` is none.
pub(super) const fn kafka(
    name: &'static str,
    kind: Kind,
    default: &'static str,
    broker_name: &'static str,
    doc: &'static str,
) -> Setting {
    Setting {
        name,
        kind,
        default: Some(default),
        broker_name: if broker_name.is_empty() {
            None
        } else {
            Some(broker_name)
        },
        doc,
    }
}

const fn rule(name: &'static str, doc: &'static str) -> Setting {
    Setting {
        name,
        kind: Kind::Text,
        default: None,
        broker_name: None,
        doc,
    }
}

pub(super) const fn int_from(min: i32) -> Kind {
    Kind::Int(min, i32::MAX)
}

const ALWAYS_DURABLE: &str = "No effect: every write is durable before it is acknowledged.";
const FIXED_LEVEL: &str = "No effect: the broker compresses at the codec's default level.";
const OWN_INDEX: &str = "No effect: indexes size themselves.";
const NO_TIERS: &str = "No effect: there is no tiered storage.";
const NO_THROTTLE: &str = "No effect: a broker's throttle applies to all replicas that catch up.";

/// Sorted by name.
#[rustfmt::skip]
pub static SETTINGS: &[Setting] = &[
    kafka("cleanup.policy", Kind::ListOf(&["compact", "delete"]), "delete", "log.cleanup.policy",
        "`delete` applies retention by time and size, and `compact` keeps the latest record of each key. Give both, one or neither."),
    kafka("compression.gzip.level", Kind::Int(-1, 9), "-1", "compression.gzip.level", FIXED_LEVEL),
    kafka("compression.lz4.level", Kind::Int(1, 17), "9", "compression.lz4.level", FIXED_LEVEL),
    kafka("compression.type", Kind::OneOf(&["uncompressed", "zstd", "lz4", "snappy", "gzip", "producer"]), "producer", "compression.type",
        "The codec that batches are stored in. `producer` keeps each batch as it came."),
    kafka("compression.zstd.level", Kind::Int(-131_072, 22), "3", "compression.zstd.level", FIXED_LEVEL),
    kafka("delete.retention.ms", Kind::Long(0), "86400000", "log.cleaner.delete.retention.ms",
        "How long a tombstone stays after it has removed its key."),
    kafka("file.delete.delay.ms", Kind::Long(0), "60000", "log.segment.delete.delay.ms",
        "No effect: a file is removed as soon as nothing needs it."),
    kafka("flush.messages", Kind::Long(1), FOREVER, "log.flush.interval.messages", ALWAYS_DURABLE),
    kafka("flush.ms", Kind::Long(0), FOREVER, "log.flush.interval.ms", ALWAYS_DURABLE),
    kafka("follower.replication.throttled.replicas", Kind::Replicas, "", "", NO_THROTTLE),
    kafka("index.interval.bytes", int_from(0), "4096", "log.index.interval.bytes", OWN_INDEX),
    kafka("leader.replication.throttled.replicas", Kind::Replicas, "", "", NO_THROTTLE),
    kafka("local.retention.bytes", Kind::Long(-2), "-2", "log.local.retention.bytes", NO_TIERS),
    kafka("local.retention.ms", Kind::Long(-2), "-2", "log.local.retention.ms", NO_TIERS),
    kafka("max.compaction.lag.ms", Kind::Long(1), FOREVER, "log.cleaner.max.compaction.lag.ms",
        "The longest that a record waits for compaction, and that an ended record's bytes stay on disk."),
    kafka("max.message.bytes", int_from(0), "1048588", "message.max.bytes",
        "The largest batch that is accepted, as compressed."),
    kafka("message.timestamp.after.max.ms", Kind::Long(0), "3600000", "log.message.timestamp.after.max.ms",
        "How far a record's timestamp may be ahead of the broker's clock."),
    kafka("message.timestamp.before.max.ms", Kind::Long(0), FOREVER, "log.message.timestamp.before.max.ms",
        "How far a record's timestamp may be behind the broker's clock."),
    kafka("message.timestamp.type", Kind::OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime", "log.message.timestamp.type",
        "Whether a record keeps the producer's timestamp or gets the broker's."),
    kafka("min.cleanable.dirty.ratio", Kind::Ratio, "0.5", "log.cleaner.min.cleanable.ratio",
        "The share of a log that must be uncompacted, or ended, before it is worth rewriting."),
    kafka("min.compaction.lag.ms", Kind::Long(0), "0", "log.cleaner.min.compaction.lag.ms",
        "How old a record must be before compaction or a count in `whittle.keep` may end it."),
    kafka("min.insync.replicas", int_from(1), "1", "min.insync.replicas",
        "How many replicas must be in sync for a write with `acks=all` to be accepted."),
    kafka("preallocate", Kind::Boolean, "false", "log.preallocate",
        "No effect: segments are always preallocated."),
    kafka("remote.log.copy.disable", Kind::Boolean, "false", "", NO_TIERS),
    kafka("remote.log.delete.on.disable", Kind::Boolean, "false", "", NO_TIERS),
    kafka("remote.storage.enable", Kind::Boolean, "false", "",
        "Must be `false`: there is no tiered storage."),
    kafka("retention.bytes", Kind::Long(i64::MIN), "-1", "log.retention.bytes",
        "The size above which a partition's oldest segments are removed, or -1 for no limit."),
    kafka("retention.ms", Kind::Long(-1), "604800000", "log.retention.ms",
        "The age at which records are removed, or -1 for no limit."),
    kafka("segment.bytes", int_from(1 << 20), "1073741824", "log.segment.bytes",
        "The size at which a new segment is started. A segment is at most 128 MiB, whatever this says."),
    kafka("segment.index.bytes", int_from(4), "10485760", "log.index.size.max.bytes", OWN_INDEX),
    kafka("segment.jitter.ms", Kind::Long(0), "0", "log.roll.jitter.ms",
        "No effect: starting a segment is cheap, so it is not spread out."),
    kafka("segment.ms", Kind::Long(1), "604800000", "log.roll.ms",
        "The age at which a new segment is started."),
    kafka("unclean.leader.election.enable", Kind::Boolean, "false", "unclean.leader.election.enable",
        "No effect: a replica that lacks acknowledged records never leads."),
    rule("whittle.keep",
        "What each group of records keeps: `first`, `first/DURATION`, a count or `all`, as one rule or one for each type."),
    rule("whittle.keep.by",
        "What makes a group: `key`, which applies if this is unset, `header:NAME` or `key,header:NAME`."),
    kafka("whittle.markers.enable", Kind::BooleanOr("key"), "true", "",
        "Whether producers may end records with `whittle.*` headers. With `key`, only those of their own key."),
    rule("whittle.ttl",
        "How long a record lives after it is appended: a duration or `never`, as one or one for each type."),
];

impl Setting {
    pub fn find(table: &'static [Self], name: &str) -> Option<&'static Self> {
        let at = table.binary_search_by_key(&name, |setting| setting.name);
        at.ok().map(|at| &table[at])
    }

    /// The config whose default Kafka's brokers call `name`.
    pub(super) fn with_default_named(table: &'static [Self], name: &str) -> Option<&'static Self> {
        table.iter().find(|it| it.broker_name == Some(name))
    }

    /// A topic's config.
    pub fn named(name: &str) -> Result<&'static Self, ApiError> {
        Self::among(SETTINGS, "topic", name)
    }

    /// A config of an `owner`, such as a group, or a refusal with the nearest name.
    pub fn among(
        table: &'static [Self],
        owner: &str,
        name: &str,
    ) -> Result<&'static Self, ApiError> {
        if let Some(setting) = Self::find(table, name) {
            return Ok(setting);
        }
        let typed: String = name.chars().take(100).collect();
        let nearest = table
            .iter()
            .map(|setting| (strsim::levenshtein(&typed, setting.name), setting.name))
            .min()
            .filter(|(distance, _)| *distance <= 3)
            .map(|(_, nearest)| format!("; did you mean {nearest}?"));
        let nearest = nearest.unwrap_or_default();
        let message = format!("Unknown {owner} config name: {}{nearest}", Excerpt(name));
        Err(ApiError::new(ErrorCode::InvalidConfig, message))
    }

    /// Checks a value, and writes it as DescribeConfigs will report it.
    pub fn normalize(&self, value: &str) -> Result<String, ApiError> {
        if value.len() > MAX_VALUE_BYTES {
            return Err(self.refuse(value, "it is longer than 16 KiB"));
        }
        let normal = self.kind.normalize(value.trim());
        let normal = normal.filter(|n| (self.name, n.as_str()) != ("compression.gzip.level", "0"));
        normal.ok_or_else(|| self.refuse(value, &format!("expected {}", self.expected())))
    }

    /// The values that the config may take, in words.
    pub fn expected(&self) -> String {
        match self.kind {
            _ if self.name == "compression.gzip.level" => "-1, or 1 to 9".into(),
            Kind::Boolean => "true or false".into(),
            Kind::BooleanOr(word) => format!("true, false or {word}"),
            Kind::Int(min, max) => format!("an integer from {min} to {max}"),
            Kind::Long(i64::MIN) => "an integer".into(),
            Kind::Long(min) => format!("an integer of at least {min}"),
            Kind::Ratio => "a number from 0 to 1".into(),
            Kind::OneOf(words) => format!("one of {}", words.join(", ")),
            Kind::ListOf(words) => format!("a list of {}", words.join(", ")),
            Kind::Replicas => "*, or a list of partition:broker".into(),
            Kind::OffsetReset => {
                "earliest, latest, or by_duration: and a time such as PT1H30M".into()
            }
            Kind::Text => "text".into(),
        }
    }

    /// The list `current` with `items` added, or taken out. It is yet to be checked.
    pub fn edit_list(&self, current: &str, items: &str, add: bool) -> Result<String, ApiError> {
        if !self.kind.is_list() {
            return Err(self.refuse(items, "only a list can be appended to or subtracted from"));
        }
        if items.len() > MAX_EDIT_BYTES {
            return Err(self.refuse(items, "it is longer than any list"));
        }
        let mut list: Vec<_> = list_items(current).collect();
        match add {
            true => list.extend(list_items(items)),
            false => {
                let gone = BTreeSet::from_iter(list_items(items));
                list.retain(|item| !gone.contains(item));
            }
        }
        Ok(list.join(","))
    }

    pub(super) fn refuse(&self, value: &str, cause: &str) -> ApiError {
        let (value, name) = (Excerpt(value), self.name);
        let message = format!("Invalid value {value} for configuration {name}: {cause}");
        ApiError::new(ErrorCode::InvalidConfig, message)
    }
}

impl Kind {
    fn is_list(self) -> bool {
        matches!(self, Self::ListOf(_) | Self::Replicas)
    }

    fn normalize(self, value: &str) -> Option<String> {
        let integer = |min: i64, max: i64| {
            let number = value.parse().ok().filter(|n| (min..=max).contains(n))?;
            Some(i64::to_string(&number))
        };
        let list = |is_item: &dyn Fn(&str) -> bool| {
            let mut seen = std::collections::HashSet::new();
            let items = Vec::from_iter(list_items(value).filter(|item| seen.insert(*item)));
            items.iter().all(|i| is_item(i)).then(|| items.join(","))
        };
        match self {
            Self::Boolean => Some(value.to_ascii_lowercase()).filter(|v| v.parse::<bool>().is_ok()),
            Self::BooleanOr(word) if value.eq_ignore_ascii_case(word) => Some(word.to_owned()),
            Self::BooleanOr(_) => Self::Boolean.normalize(value),
            Self::Int(min, max) => integer(min.into(), max.into()),
            Self::Long(min) => integer(min, i64::MAX),
            Self::Ratio => {
                let ratio: f64 = value.parse().ok().filter(|r| (0.0..=1.0).contains(r))?;
                Some(format!("{ratio:?}"))
            }
            Self::OneOf(words) => words.contains(&value).then(|| value.to_owned()),
            Self::ListOf(words) => list(&|item| words.contains(&item)),
            Self::Replicas if value == "*" => Some(value.to_owned()),
            Self::Replicas => list(&|item| {
                let ids = item.split_once(':');
                ids.is_some_and(|(a, b)| a.parse::<u32>().is_ok() && b.parse::<u32>().is_ok())
            }),
            Self::OffsetReset => OffsetReset::parse(value).map(|_| value.to_owned()),
            Self::Text => Some(value.to_owned()),
        }
    }
}

pub(super) fn list_items(list: &str) -> impl Iterator<Item = &str> {
    let items = list.split(',').map(str::trim);
    items.filter(|_| !list.trim().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_sorted_and_its_defaults_are_valid() {
        assert!(SETTINGS.is_sorted_by_key(|setting| setting.name));
        for setting in SETTINGS {
            if let Some(default) = setting.default {
                assert_eq!(setting.normalize(default).as_deref(), Ok(default));
            }
        }
    }

    #[test]
    fn values_are_reported_as_kafka_writes_them() {
        for (name, given, reported) in [
            ("cleanup.policy", " compact ", "compact"),
            (
                "cleanup.policy",
                "compact, delete,compact",
                "compact,delete",
            ),
            ("cleanup.policy", "", ""),
            ("preallocate", "TRUE", "true"),
            ("retention.ms", "+010", "10"),
            ("min.cleanable.dirty.ratio", "1", "1.0"),
        ] {
            let normal = Setting::named(name).unwrap().normalize(given);
            assert_eq!(normal.as_deref(), Ok(reported));
        }
    }

    #[test]
    fn a_refusal_names_the_config_and_what_it_takes() {
        for (name, given, expected) in [
            ("cleanup.polcy", "compact", "did you mean cleanup.policy?"),
            ("cleanup.policy", "compact,", "a list of compact, delete"),
            ("retention.ms", "-2", "retention.ms: expected an integer of"),
            ("segment.bytes", "2147483648", "from 1048576 to 2147483647"),
            ("min.cleanable.dirty.ratio", "NaN", "from 0 to 1"),
            ("compression.gzip.level", "0", "-1, or 1 to 9"),
            ("leader.replication.throttled.replicas", "1", "partition:"),
        ] {
            let error = Setting::named(name).and_then(|s| s.normalize(given));
            let error = error.unwrap_err();
            assert_eq!(error.code, ErrorCode::InvalidConfig);
            assert!(error.message.contains(expected), "{error}");
        }
    }
}
