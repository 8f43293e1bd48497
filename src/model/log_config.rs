//! The settings of a topic that its partitions act on.

use super::{Codec, KeepRules, TtlRules};

const DAY_MS: i64 = 24 * 60 * 60 * 1000;

/// A topic's configs, parsed. [`Default`] gives Kafka's defaults.
#[derive(Clone, Debug, PartialEq)]
pub struct LogConfig {
    /// Whether `cleanup.policy` includes `delete`.
    pub delete: bool,
    /// Whether `cleanup.policy` includes `compact`.
    pub compact: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub delete_retention_ms: i64,
    pub min_cleanable_dirty_ratio: f64,
    pub min_compaction_lag_ms: i64,
    /// `i64::MAX` when there is no deadline.
    pub max_compaction_lag_ms: i64,
    pub max_message_bytes: usize,
    pub min_insync_replicas: usize,
    /// The codec that batches are stored in, or `None` to keep the producer's.
    pub compression: Option<Codec>,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub markers: MarkerPolicy,
    pub keep: Option<KeepRules>,
    pub ttl: Option<TtlRules>,
}

/// The values of `whittle.markers.enable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkerPolicy {
    All,
    /// Only what a writer could do to its own key with a tombstone. That needs no `DELETE`.
    Key,
    None,
}

impl LogConfig {
    /// Whether a node that knows only the first format could not follow it.
    pub fn needs_second_format(&self) -> bool {
        self.ttl.is_some()
            || self.markers == MarkerPolicy::Key
            || self.keep.as_ref().is_some_and(KeepRules::has_window)
    }
}

impl Default for LogConfig {
    fn default() -> Self {
        Self {
            delete: true,
            compact: false,
            retention_ms: Some(7 * DAY_MS),
            retention_bytes: None,
            segment_bytes: 1 << 30,
            segment_ms: 7 * DAY_MS,
            delete_retention_ms: DAY_MS,
            min_cleanable_dirty_ratio: 0.5,
            min_compaction_lag_ms: 0,
            max_compaction_lag_ms: i64::MAX,
            max_message_bytes: 1_048_588,
            min_insync_replicas: 1,
            compression: None,
            log_append_time: false,
            timestamp_before_max_ms: i64::MAX,
            timestamp_after_max_ms: 60 * 60 * 1000,
            markers: MarkerPolicy::All,
            keep: None,
            ttl: None,
        }
    }
}
