//! Which changes of config can end records that a topic already holds.

use std::collections::BTreeMap;

use crate::model::{KeepRules, SETTINGS, TtlRules};
use crate::protocol::DryRunReport;
use crate::tools::client::{ConfigChange, ConfigEntry};

/// A sentence for each way in which the changes can end existing records.
pub fn assess(current: &BTreeMap<String, ConfigEntry>, changes: &[ConfigChange]) -> Vec<String> {
    let (before, after) = (
        Lifetime::after(current, &[]),
        Lifetime::after(current, changes),
    );
    let mut risks = Vec::new();
    if let Some(rules) = after.rules.as_ref().filter(|_| after.rules != before.rules) {
        if rules.has_count() {
            risks.push("whittle.keep: each group loses all but its newest records at once".into());
        }
        if rules.by.key && before.rules.as_ref().is_none_or(|old| old.by != rules.by) {
            risks.push("whittle.keep: a tombstone now ends every earlier record of its key".into());
        }
    }
    if after
        .ttl
        .as_ref()
        .is_some_and(|ttl| ttl.may_shorten(before.ttl.as_ref()))
    {
        risks.push("whittle.ttl: records that are older than their new time end at once".into());
    }
    if after.compacts && !before.compacts {
        risks
            .push("cleanup.policy: compaction will keep only the newest record of each key".into());
    }
    let superseding = after.compacts || after.rules.is_some();
    if superseding && after.lag_ms < before.lag_ms {
        risks.push("min.compaction.lag.ms: superseded records will go sooner".into());
    }
    if superseding && after.tombstone_ms < before.tombstone_ms {
        risks.push("delete.retention.ms: tombstones will go sooner".into());
    }
    if after.retention_ms < before.retention_ms {
        let age = std::time::Duration::from_millis(after.retention_ms);
        let age = humantime::format_duration(age);
        risks.push(format!(
            "retention.ms: records older than {age} will be deleted"
        ));
    }
    if after.retention_bytes < before.retention_bytes {
        let size = after.retention_bytes;
        risks.push(format!(
            "retention.bytes: each partition will be cut to {size} bytes"
        ));
    }
    risks
}

pub fn describe(report: &DryRunReport) -> String {
    let (ending, live) = (report.would_end, report.live_records);
    let unmatched = report.unmatched_types.iter();
    let unmatched = unmatched.map(|name| format!("No live record has the type {name:?}.\n"));
    format!(
        "It would end {ending} of {live} live record(s) now.\n{}",
        String::from_iter(unmatched)
    )
}

/// Whether, after the changes, a record's fate depends on others that share its partition.
pub fn groups_records(current: &BTreeMap<String, ConfigEntry>, changes: &[ConfigChange]) -> bool {
    let after = Lifetime::after(current, changes);
    after.rules.is_some() || after.compacts
}

fn default(name: &str) -> Option<String> {
    let setting = SETTINGS.iter().find(|setting| setting.name == name)?;
    setting.default.map(str::to_owned)
}

/// The configs that end records, as they take effect. No limit is `u64::MAX`.
struct Lifetime {
    rules: Option<KeepRules>,
    ttl: Option<TtlRules>,
    /// Kafka's compaction, which rules take the place of.
    compacts: bool,
    lag_ms: u64,
    tombstone_ms: u64,
    retention_ms: u64,
    retention_bytes: u64,
}

impl Lifetime {
    fn after(current: &BTreeMap<String, ConfigEntry>, changes: &[ConfigChange]) -> Self {
        let value = |name: &str| match changes.iter().find(|change| change.0 == name) {
            None => current.get(name)?.value.clone(),
            Some((_, Some(value))) => Some(value.clone()),
            Some((_, None)) => current
                .get(name)?
                .fallback
                .clone()
                .or_else(|| default(name)),
        };
        // A rule that is not set may be described as empty.
        let rule = |name| value(name).filter(|text| !text.trim().is_empty());
        let (keep, by) = (rule("whittle.keep"), rule("whittle.keep.by"));
        // The broker has validated them.
        let rules = KeepRules::parse(keep.as_deref(), by.as_deref()).unwrap_or_default();
        let policy = value("cleanup.policy").unwrap_or_default().to_lowercase();
        let limit = |name| value(name).and_then(|text| text.trim().parse().ok());
        let retention = |name| limit(name).filter(|_| policy.contains("delete"));
        Self {
            compacts: rules.is_none() && policy.contains("compact"),
            rules,
            ttl: TtlRules::parse(rule("whittle.ttl").as_deref(), by.as_deref()).unwrap_or_default(),
            lag_ms: limit("min.compaction.lag.ms").unwrap_or(0),
            tombstone_ms: limit("delete.retention.ms").unwrap_or(u64::MAX),
            retention_ms: retention("retention.ms").unwrap_or(u64::MAX),
            retention_bytes: retention("retention.bytes").unwrap_or(u64::MAX),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The configs named in the warnings. Both arguments are `name=value` lists, and a bare name deletes.
    fn warned(current: &str, changes: &str) -> String {
        let parse = |item: &str| match item.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (item.to_owned(), None),
        };
        let defaults = SETTINGS
            .iter()
            .map(|s| (s.name.to_owned(), default(s.name)));
        let current = defaults.chain(current.split_whitespace().map(parse));
        let current = current.map(|(name, value)| {
            let unset = ConfigEntry::default();
            (name, ConfigEntry { value, ..unset })
        });
        let changes: Vec<_> = changes.split_whitespace().map(parse).collect();
        let risks = assess(&current.collect(), &changes);
        let names = risks.iter().filter_map(|risk| risk.split(':').next());
        names.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn only_a_change_that_can_end_records_is_warned_of() {
        for (current, changes, expected) in [
            ("", "max.message.bytes=10", ""),
            ("", "retention.ms=-1", ""),
            ("", "whittle.ttl=1h", "whittle.ttl"),
            ("whittle.ttl=1h", "whittle.ttl=2h", ""),
            (
                "whittle.ttl=A:never,*:1h whittle.keep.by=key",
                "whittle.ttl=1h",
                "whittle.ttl",
            ),
            (
                "whittle.keep= whittle.keep.by=",
                "whittle.keep=2",
                "whittle.keep whittle.keep",
            ),
            (
                "whittle.keep= whittle.keep.by=",
                "cleanup.policy=compact",
                "cleanup.policy",
            ),
            (
                "whittle.keep=2 cleanup.policy=compact",
                "whittle.keep=",
                "cleanup.policy",
            ),
            ("", "retention.ms=1000", "retention.ms"),
            ("retention.ms=-1", "retention.ms", "retention.ms"),
            ("", "retention.bytes=1", "retention.bytes"),
            ("", "cleanup.policy=compact", "cleanup.policy"),
            ("cleanup.policy=compact", "retention.ms=1", ""),
            ("cleanup.policy=compact", "cleanup.policy", "retention.ms"),
            ("whittle.keep=3", "whittle.keep=2", "whittle.keep"),
            ("whittle.keep=2", "whittle.keep=2", ""),
            ("whittle.keep=2", "whittle.keep=first", ""),
            ("whittle.keep=2", "whittle.keep", ""),
            ("whittle.keep=2", "whittle.keep.by=header:a", "whittle.keep"),
            ("", "whittle.keep=first", "whittle.keep"),
            ("", "whittle.keep=first whittle.keep.by=header:id", ""),
            (
                "whittle.keep=2 cleanup.policy=compact",
                "whittle.keep",
                "cleanup.policy",
            ),
            (
                "whittle.keep=2 min.compaction.lag.ms=9",
                "min.compaction.lag.ms",
                "min.compaction.lag.ms",
            ),
            (
                "whittle.keep=2",
                "delete.retention.ms=1",
                "delete.retention.ms",
            ),
        ] {
            assert_eq!(warned(current, changes), expected, "{current} -> {changes}");
        }
    }
}
