//! The configs of groups, and the defaults and bounds that are set for all brokers.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::settings::{int_from, kafka};
use super::{ApiError, ConfigScope, DynamicConfigs, ErrorCode, Kind, Setting};

const AT_ONCE: &str = "No effect: a new assignment is worked out at once.";
const LEAST: &str = "The least that the config without `min.` may be.";
const MOST: &str = "The most that the config without `max.` may be.";
const SESSION: &str = "How long a member stays in the group without a heartbeat.";
const HEARTBEAT: &str = "How often a member is told to send a heartbeat.";
const DELIVERIES: &str = "How often a record is delivered before it is given up.";
const LOCKS: &str = "How many records of a partition may be in flight.";
const LOCK_TIME: &str = "How long a worker may hold a record.";

/// Sorted by name. Where there is a `broker_name`, that has the default and the bounds.
#[rustfmt::skip]
pub static GROUP_SETTINGS: &[Setting] = &[
    kafka("consumer.assignment.interval.ms", int_from(0), "0", "", AT_ONCE),
    kafka("consumer.heartbeat.interval.ms", int_from(1), "5000", "group.consumer.heartbeat.interval.ms", HEARTBEAT),
    kafka("consumer.session.timeout.ms", int_from(1), "45000", "group.consumer.session.timeout.ms", SESSION),
    kafka("share.assignment.interval.ms", int_from(0), "0", "", AT_ONCE),
    kafka("share.auto.offset.reset", Kind::OffsetReset, "latest", "",
        "Where a share group starts in a partition that is new to it."),
    kafka("share.delivery.count.limit", int_from(2), "5", "group.share.delivery.count.limit", DELIVERIES),
    kafka("share.heartbeat.interval.ms", int_from(1), "5000", "group.share.heartbeat.interval.ms", HEARTBEAT),
    kafka("share.isolation.level", Kind::OneOf(&["read_committed", "read_uncommitted"]), "read_uncommitted", "",
        "Whether a share group gets only the records of committed transactions."),
    kafka("share.partition.max.record.locks", int_from(100), "2000", "group.share.partition.max.record.locks", LOCKS),
    kafka("share.record.lock.duration.ms", int_from(1000), "30000", "group.share.record.lock.duration.ms", LOCK_TIME),
    kafka("share.session.timeout.ms", int_from(1), "45000", "group.share.session.timeout.ms", SESSION),
];

/// What is set for all brokers. Sorted by name.
#[rustfmt::skip]
pub static COORDINATOR_SETTINGS: &[Setting] = &[
    kafka("group.consumer.heartbeat.interval.ms", int_from(1), "5000", "", HEARTBEAT),
    kafka("group.consumer.max.heartbeat.interval.ms", int_from(1), "15000", "", MOST),
    kafka("group.consumer.max.session.timeout.ms", int_from(1), "60000", "", MOST),
    kafka("group.consumer.min.heartbeat.interval.ms", int_from(1), "5000", "", LEAST),
    kafka("group.consumer.min.session.timeout.ms", int_from(1), "45000", "", LEAST),
    kafka("group.consumer.session.timeout.ms", int_from(1), "45000", "", SESSION),
    kafka("group.max.session.timeout.ms", int_from(1), "1800000", "", "The longest session that a member of a classic group may ask for."),
    kafka("group.min.session.timeout.ms", int_from(1), "6000", "", "The shortest session that a member of a classic group may ask for."),
    kafka("group.share.delivery.count.limit", Kind::Int(2, 10), "5", "", DELIVERIES),
    kafka("group.share.heartbeat.interval.ms", int_from(1), "5000", "", HEARTBEAT),
    kafka("group.share.max.delivery.count.limit", Kind::Int(5, 25), "10", "", MOST),
    kafka("group.share.max.heartbeat.interval.ms", int_from(1), "15000", "", MOST),
    kafka("group.share.max.partition.max.record.locks", Kind::Int(2000, 10_000), "4000", "", MOST),
    kafka("group.share.max.record.lock.duration.ms", Kind::Int(30_000, 3_600_000), "60000", "", MOST),
    kafka("group.share.max.session.timeout.ms", int_from(1), "60000", "", MOST),
    kafka("group.share.min.delivery.count.limit", Kind::Int(2, 5), "2", "", LEAST),
    kafka("group.share.min.heartbeat.interval.ms", int_from(1), "5000", "", LEAST),
    kafka("group.share.min.partition.max.record.locks", Kind::Int(100, 2000), "100", "", LEAST),
    kafka("group.share.min.record.lock.duration.ms", Kind::Int(1000, 30_000), "15000", "", LEAST),
    kafka("group.share.min.session.timeout.ms", int_from(1), "45000", "", LEAST),
    kafka("group.share.partition.max.record.locks", Kind::Int(100, 10_000), "2000", "", LOCKS),
    kafka("group.share.record.lock.duration.ms", Kind::Int(1000, 3_600_000), "30000", "", LOCK_TIME),
    kafka("group.share.session.timeout.ms", int_from(1), "45000", "", SESSION),
];

/// What is in force for one group.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupConfig {
    pub consumer_session_timeout: Duration,
    pub consumer_heartbeat_interval: Duration,
    pub share_session_timeout: Duration,
    pub share_heartbeat_interval: Duration,
    pub share_record_lock_duration: Duration,
    pub share_delivery_count_limit: u16,
    pub share_max_record_locks: usize,
    pub share_auto_offset_reset: OffsetReset,
    pub share_committed_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OffsetReset {
    Earliest,
    Latest,
    /// The first record that is no older than this.
    ByDuration(Duration),
}

impl OffsetReset {
    pub(super) fn parse(text: &str) -> Option<Self> {
        match text {
            "earliest" => Some(Self::Earliest),
            "latest" => Some(Self::Latest),
            _ => iso_duration(text.strip_prefix("by_duration:")?).map(Self::ByDuration),
        }
    }
}

/// `PnDTnHnMn.nS`, as Java reads it: any part may be left out, but not all.
fn iso_duration(text: &str) -> Option<Duration> {
    let text = text.to_ascii_uppercase();
    let rest = text
        .strip_prefix('P')
        .filter(|it| !it.is_empty() && !it.ends_with('T'))?;
    let (date, time) = rest.split_once('T').unwrap_or((rest, ""));
    let units: [&[_]; 2] = [
        &[('D', 86_400.0)],
        &[('H', 3600.0), ('M', 60.0), ('S', 1.0)],
    ];
    let mut seconds = 0.0;
    for (mut rest, units) in [date, time].into_iter().zip(units) {
        for &(unit, length) in units {
            if let Some((number, after)) = rest.split_once(unit) {
                let is_digit = |c: char| c.is_ascii_digit() || (c == '.' && unit == 'S');
                let number = Some(number).filter(|it| it.chars().all(is_digit))?;
                seconds += number.parse::<f64>().ok()? * length;
                rest = after;
            }
        }
        rest.is_empty().then_some(())?;
    }
    // Whoever subtracts it from a timestamp needs it to fit.
    let duration = Duration::try_from_secs_f64(seconds).ok()?;
    i64::try_from(duration.as_millis()).ok().map(|_| duration)
}

impl DynamicConfigs {
    #[cfg_attr(not(test), allow(dead_code))]
    pub fn group(&self, group: &str) -> GroupConfig {
        let scope = ConfigScope::Group(group.to_owned());
        let number = |name| self.bounded_number(&scope, name);
        let millis = |name| Duration::from_millis(number(name));
        let reset = self.get(&scope, "share.auto.offset.reset");
        GroupConfig {
            consumer_session_timeout: millis("consumer.session.timeout.ms"),
            consumer_heartbeat_interval: millis("consumer.heartbeat.interval.ms"),
            share_session_timeout: millis("share.session.timeout.ms"),
            share_heartbeat_interval: millis("share.heartbeat.interval.ms"),
            share_record_lock_duration: millis("share.record.lock.duration.ms"),
            share_delivery_count_limit: number("share.delivery.count.limit") as u16,
            share_max_record_locks: number("share.partition.max.record.locks") as usize,
            share_auto_offset_reset: reset
                .and_then(OffsetReset::parse)
                .unwrap_or(OffsetReset::Latest),
            share_committed_only: self.get(&scope, "share.isolation.level")
                == Some("read_committed"),
        }
    }

    /// What a member of a classic group may ask for.
    pub fn classic_session_timeouts(&self) -> RangeInclusive<Duration> {
        let millis = |name| Duration::from_millis(self.coordinator_number(name));
        millis("group.min.session.timeout.ms")..=millis("group.max.session.timeout.ms")
    }

    /// Checks the numbers of a group, or the defaults for all groups, against the bounds and each other.
    pub fn check_group_configs(&self, scope: &ConfigScope) -> Result<(), ApiError> {
        let refuse = |message| Err(ApiError::new(ErrorCode::InvalidConfig, message));
        let prefix = if *scope == ConfigScope::AllBrokers {
            "group."
        } else {
            ""
        };
        for setting in GROUP_SETTINGS.iter().filter(|it| it.broker_name.is_some()) {
            let (name, value) = (setting.name, self.number(scope, setting.name));
            let [least, most] = bound_names(name);
            let bounds = self.coordinator_number(&least)..=self.coordinator_number(&most);
            if !bounds.contains(&value) {
                let (min, max) = bounds.into_inner();
                return refuse(format!(
                    "{prefix}{name} is {value}, and must be from {min} to {max}: \
                     the brokers' {least} and {most}"
                ));
            }
        }
        for kind in ["consumer", "share"] {
            let names = ["heartbeat.interval.ms", "session.timeout.ms"];
            let [heartbeat, session] = names.map(|name| format!("{kind}.{name}"));
            if self.number(scope, &heartbeat) >= self.number(scope, &session) {
                return refuse(format!(
                    "{prefix}{heartbeat} must be less than {prefix}{session}"
                ));
            }
        }
        match self.classic_session_timeouts().is_empty() {
            true => {
                refuse("group.min.session.timeout.ms is above group.max.session.timeout.ms".into())
            }
            false => Ok(()),
        }
    }

    /// The bounds may have moved since a group's value was set.
    fn bounded_number(&self, scope: &ConfigScope, name: &str) -> u64 {
        let Some(own) = self.get(scope, name).and_then(|it| it.parse::<u64>().ok()) else {
            return self.number(scope, name);
        };
        let [least, most] = bound_names(name).map(|bound| self.coordinator_number(&bound));
        own.max(least).min(most)
    }

    fn number(&self, scope: &ConfigScope, name: &str) -> u64 {
        let own = self.get(scope, name).and_then(|it| it.parse().ok());
        own.unwrap_or_else(|| self.coordinator_number(&format!("group.{name}")))
    }

    fn coordinator_number(&self, name: &str) -> u64 {
        let set = self.get(&ConfigScope::AllBrokers, name);
        let default = || {
            Setting::find(COORDINATOR_SETTINGS, name)?
                .default?
                .parse()
                .ok()
        };
        let number = set.and_then(|it| it.parse().ok()).or_else(default);
        number.expect("the table has a number for this name")
    }
}

/// `share.x` is bounded by `group.share.min.x` and `group.share.max.x`.
fn bound_names(name: &str) -> [String; 2] {
    let (kind, rest) = name.split_once('.').unwrap_or_default();
    ["min", "max"].map(|end| format!("group.{kind}.{end}.{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::THROTTLE_SETTINGS;

    fn group() -> ConfigScope {
        ConfigScope::Group("g".into())
    }

    #[test]
    fn the_tables_are_sorted_and_agree_on_the_defaults() {
        for table in [GROUP_SETTINGS, COORDINATOR_SETTINGS, THROTTLE_SETTINGS] {
            assert!(table.is_sorted_by_key(|setting| setting.name));
            for setting in table {
                let default = setting.default.unwrap();
                assert_eq!(setting.normalize(default).as_deref(), Ok(default));
                let shared = setting
                    .broker_name
                    .map(|it| Setting::find(COORDINATOR_SETTINGS, it));
                assert!(shared.is_none_or(|it| it.unwrap().default == setting.default));
            }
        }
        let unset = DynamicConfigs::default();
        assert_eq!(unset.check_group_configs(&group()), Ok(()));
    }

    #[test]
    fn a_groups_value_beats_the_default_within_the_bounds_of_the_day() {
        let lock = |configs: &DynamicConfigs, name| configs.group(name).share_record_lock_duration;
        let configs = DynamicConfigs::default()
            .with(group(), &[("share.record.lock.duration.ms", "2000")])
            .with(
                ConfigScope::AllBrokers,
                &[("group.share.record.lock.duration.ms", "20000")],
            );
        assert_eq!(
            ["g", "other"].map(|name| lock(&configs, name).as_secs()),
            [15, 20]
        );
        let error = configs.check_group_configs(&group()).unwrap_err();
        assert!(error.message.contains("from 15000 to 60000"), "{error}");
        let least = ("group.share.min.record.lock.duration.ms", "1000");
        let configs = configs.with(ConfigScope::AllBrokers, &[least]);
        assert_eq!(lock(&configs, "g").as_secs(), 2);
        assert_eq!(configs.check_group_configs(&group()), Ok(()));
    }

    #[test]
    fn a_duration_is_read_as_java_reads_it() {
        for (text, millis) in [("PT1H", 3_600_000), ("p1dt1m0.5s", 86_460_500), ("P0D", 0)] {
            assert_eq!(iso_duration(text), Some(Duration::from_millis(millis)));
        }
        let endless = format!("P{}D", "9".repeat(15));
        for bad in [
            "", "P", "PT", "P1H", "P1M", "PT-1S", "PT1S1H", "P1.5D", "PTS", "1h", &endless,
        ] {
            assert_eq!(iso_duration(bad), None, "{bad}");
        }
    }
}
