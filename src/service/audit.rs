//! The audit lines of what callers did, and of what they were refused.

use std::rc::Rc;

use super::{Caller, Service};
use crate::cluster::{Change, Metadata};
use crate::lifetime::Marker;
use crate::model::{Offset, PartitionName, SETTINGS, TopicConfig};
use crate::security::{AUDIT_PERIOD, Operation, Resource, Subject, span_both};

/// The line's range covers the rest.
const MARKERS_SPELT_OUT: usize = 16;

/// A change of a topic, in words. It is put so when planned, and written once it is stored.
pub struct TopicLine {
    action: &'static str,
    topic: String,
    detail: String,
}

impl TopicLine {
    pub fn of(before: &Metadata, change: &Change) -> Option<Self> {
        let Change::Topic(after) = change else {
            return None;
        };
        let (before, unset) = (before.topic(&after.name).ok(), TopicConfig::new());
        let old = before.map_or(&unset, |topic| &topic.config);
        let mut edits = Vec::new();
        if before.is_none_or(|topic| topic.partitions.len() != after.partitions.len()) {
            edits.push(format!("partitions={}", after.partitions.len()));
        }
        let placed = before
            .iter()
            .flat_map(|topic| &topic.partitions)
            .zip(&after.partitions);
        for (index, (old, new)) in placed
            .enumerate()
            .filter(|(_, (a, b))| a.replicas != b.replicas)
        {
            let [old, new] =
                [old, new].map(|it| Vec::from_iter(it.replicas.iter().map(|node| node.0)));
            edits.push(format!("partition {index} on {new:?} (was {old:?})"));
        }
        for name in SETTINGS.iter().map(|setting| setting.name) {
            edits.extend(config_edit(name, old.get(name), after.config.get(name)));
        }
        (!edits.is_empty()).then(|| Self {
            action: before.map_or("create_topic", |_| "alter_topic"),
            topic: after.name.clone(),
            detail: edits.join("; "),
        })
    }
}

/// A config's change in words, if it has changed.
pub(super) fn config_edit(name: &str, old: Option<&str>, new: Option<&str>) -> Option<String> {
    Some(match (old, new) {
        (old, new) if old == new => return None,
        (None, Some(new)) => format!("{name}={new}"),
        (Some(old), Some(new)) => format!("{name}={new} (was {old})"),
        (old, None) => format!("{name} unset (was {})", old?),
    })
}

fn subject(caller: &Caller, action: &'static str, resource: impl ToString) -> Subject {
    Subject {
        action,
        principal: caller.principal.clone(),
        client: caller.client_id.clone(),
        address: caller.address,
        resource: resource.to_string(),
    }
}

impl Service {
    pub(super) async fn summarise_audit(self: Rc<Self>) {
        loop {
            self.shard.scheduler().sleep(AUDIT_PERIOD).await;
            self.audit.summarise();
        }
    }

    /// Writes the summaries that are still owed, once the last request has been answered.
    pub fn close_audit(&self) {
        self.audit.summarise();
    }

    pub(super) fn audit_failed_login(
        &self,
        caller: &Caller,
        action: &'static str,
        user: &str,
        cause: &str,
    ) {
        self.audit
            .refusal(subject(caller, action, user), || cause.to_owned());
    }

    pub(super) fn audit_denial(&self, caller: &Caller, operation: Operation, resource: Resource) {
        let (request, kind) = (caller.request, resource.kind());
        let detail = || format!("{request} needs {operation:?} on the {kind:?}");
        self.denials.add(1);
        self.audit
            .refusal(subject(caller, "denied", resource.name()), detail);
    }

    /// For a change of the metadata that has been stored.
    pub fn audit_change(
        &self,
        caller: &Caller,
        action: &'static str,
        resource: impl ToString,
        detail: String,
    ) {
        self.audit.change(subject(caller, action, resource), detail);
    }

    /// For one of many like requests, which are summed up.
    pub(super) fn audit_stream(
        &self,
        caller: &Caller,
        action: &'static str,
        resource: impl ToString,
        offsets: Option<std::ops::RangeInclusive<Offset>>,
    ) {
        self.audit
            .removal(subject(caller, action, resource), offsets, String::new);
    }

    pub(super) fn audit_topics(&self, caller: &Caller, lines: Vec<TopicLine>) {
        for line in lines {
            self.audit_change(caller, line.action, line.topic, line.detail);
        }
    }

    /// For a batch that was stored at `base_offset`.
    pub(super) fn audit_markers(
        &self,
        caller: &Caller,
        partition: &PartitionName,
        markers: &[Marker],
        base_offset: Offset,
    ) {
        let spans = markers.iter().map(|marker| marker.span(base_offset));
        let range = spans.filter(|span| !span.is_empty()).reduce(span_both);
        let detail = || {
            let spelt = markers
                .iter()
                .take(MARKERS_SPELT_OUT)
                .map(Marker::to_string);
            let more = markers.len().saturating_sub(MARKERS_SPELT_OUT);
            let more = (more > 0).then(|| format!("and {more} more"));
            spelt.chain(more).collect::<Vec<_>>().join(" ")
        };
        let subject = subject(caller, "marker", partition);
        self.audit.removal(subject, range, detail);
    }

    /// `before` is the offset that was asked for, which is -1 for the high watermark.
    pub(super) fn audit_deletion(
        &self,
        caller: &Caller,
        topic: &str,
        index: i32,
        before: i64,
        log_start: Offset,
    ) {
        let end = if before < 0 {
            log_start
        } else {
            Offset(before)
        };
        let range = Some(Offset(0)..=end - 1).filter(|range| !range.is_empty());
        let subject = subject(caller, "delete_records", format_args!("{topic}-{index}"));
        let detail = || format!("the log now starts at {log_start}");
        self.audit.removal(subject, range, detail);
    }
}
