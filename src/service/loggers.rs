//! The log's levels, as the configs of a broker's loggers. They last until the broker stops.

use tracing::level_filters::LevelFilter;

use super::{Caller, ConfigAlteration, ConfigEntry, ConfigOperation, Service, invalid};
use crate::model::{ApiError, ConfigSource, ErrorCode, Excerpt, Kind};
use crate::runtime::{log_level, set_log_level};

const ROOT: &str = "root";
/// The audit trail is not among them, so that nobody can turn it off from outside.
const LOGGERS: &[&str] = &[
    ROOT,
    "whittle",
    "whittle::broker",
    "whittle::cluster",
    "whittle::coordinator",
    "whittle::http",
    "whittle::kafka",
    "whittle::key_index",
    "whittle::partition",
    "whittle::peer",
    "whittle::replication",
    "whittle::runtime",
    "whittle::security",
    "whittle::service",
    "whittle::storage",
];
/// Nothing is logged above an error.
const LEVELS: [(&str, LevelFilter); 6] = [
    ("FATAL", LevelFilter::OFF),
    ("ERROR", LevelFilter::ERROR),
    ("WARN", LevelFilter::WARN),
    ("INFO", LevelFilter::INFO),
    ("DEBUG", LevelFilter::DEBUG),
    ("TRACE", LevelFilter::TRACE),
];

fn target(logger: &str) -> &str {
    if logger == ROOT { "" } else { logger }
}

pub(super) fn entries() -> Vec<ConfigEntry> {
    let entry = |logger: &&'static str| {
        let level = log_level(target(logger));
        let (name, _) = LEVELS
            .into_iter()
            .find(|it| it.1 == level)
            .unwrap_or(LEVELS[0]);
        ConfigEntry {
            is_read_only: false,
            ..ConfigEntry::read_only(logger, Kind::Text, name.into(), ConfigSource::Logger)
        }
    };
    LOGGERS.iter().map(entry).collect()
}

impl Service {
    pub(super) fn alter_loggers(
        &self,
        caller: &Caller,
        asked: &ConfigAlteration,
        validate_only: bool,
    ) -> Result<(), ApiError> {
        if asked.replaces_all {
            return Err(invalid("Loggers are altered with IncrementalAlterConfigs"));
        }
        let unknown = |what, text, known: &[&str]| {
            let message = format!(
                "There is no {what} {}, only {}",
                Excerpt(text),
                known.join(", ")
            );
            ApiError::new(ErrorCode::InvalidConfig, message)
        };
        let mut changes = Vec::new();
        for edit in &asked.edits {
            if !LOGGERS.contains(&edit.name) {
                return Err(unknown("logger", edit.name, LOGGERS));
            }
            let value = edit.value.unwrap_or_default();
            let level = LEVELS
                .iter()
                .find(|it| it.0.eq_ignore_ascii_case(value.trim()));
            let level = level.ok_or_else(|| unknown("level", value, &LEVELS.map(|it| it.0)));
            changes.push(match edit.operation {
                ConfigOperation::Set => (edit.name, Some(level?)),
                ConfigOperation::Delete if edit.name != ROOT => (edit.name, None),
                _ => {
                    return Err(invalid(
                        "A level can be set, or deleted from any logger but root",
                    ));
                }
            });
        }
        for (logger, level) in changes.into_iter().filter(|_| !validate_only) {
            set_log_level(target(logger), level.map(|it| it.1));
            let detail = level.map_or("unset", |it| it.0).to_owned();
            self.audit_change(caller, "set_log_level", logger, detail);
        }
        Ok(())
    }
}
