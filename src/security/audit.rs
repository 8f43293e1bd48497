//! The audit trail: who ended records, who changed a rule, a user or an ACL, and who was refused.
//!
//! Lives on one shard. Lines go to the log under the target `audit`. What a client can cause at
//! any rate gets a line each up to a quota, and beyond that is counted and summarised.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::Principal;
use crate::model::Offset;

/// How often the owner calls [`Audit::summarise`], which also renews the quotas.
pub const AUDIT_PERIOD: Duration = Duration::from_secs(5);
const LINES_PER_PERIOD: usize = 50;
const MAX_SUMMARIES: usize = 4096;
const MAX_TEXT_CHARS: usize = 1024;

/// Who did what to what. Events with equal subjects share a summary.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub action: &'static str,
    pub principal: Principal,
    pub client: String,
    pub address: IpAddr,
    /// A partition, a topic, a user or an ACL's resource.
    pub resource: String,
}

#[derive(Debug, PartialEq)]
struct Line {
    subject: Subject,
    count: u64,
    /// Spans every offset named.
    range: Option<RangeInclusive<Offset>>,
    detail: Option<String>,
}

#[derive(Default)]
pub struct Audit {
    removals: RefCell<Quota>,
    // Apart, so that a stranger's failures cannot crowd out the detail of a removal.
    refusals: RefCell<Quota>,
}

impl Audit {
    /// A change of the metadata. These are as slow as a durable write, so each gets its line.
    pub fn change(&self, subject: Subject, detail: String) {
        Line::single(subject, None, detail).write();
    }

    pub fn removal(
        &self,
        subject: Subject,
        range: Option<RangeInclusive<Offset>>,
        detail: impl FnOnce() -> String,
    ) {
        let lines = self.removals.borrow_mut().admit(subject, range, detail);
        lines.iter().for_each(Line::write);
    }

    pub fn refusal(&self, mut subject: Subject, detail: impl FnOnce() -> String) {
        let mut quota = self.refusals.borrow_mut();
        if quota.is_spent() {
            // A stranger chooses both, and could make each summary one of a kind.
            subject.client.clear();
            subject.resource.clear();
        }
        let lines = quota.admit(subject, None, detail);
        lines.iter().for_each(Line::write);
    }

    pub fn summarise(&self) {
        for quota in [&self.removals, &self.refusals] {
            quota.take().drain().iter().for_each(Line::write);
        }
    }
}

#[derive(Default)]
struct Quota {
    lines: usize,
    summaries: BTreeMap<Subject, (u64, Option<RangeInclusive<Offset>>)>,
}

impl Quota {
    fn is_spent(&self) -> bool {
        self.lines == LINES_PER_PERIOD
    }

    /// The lines to write now.
    fn admit(
        &mut self,
        mut subject: Subject,
        range: Option<RangeInclusive<Offset>>,
        detail: impl FnOnce() -> String,
    ) -> Vec<Line> {
        shorten(&mut subject.client);
        shorten(&mut subject.resource);
        if !self.is_spent() {
            self.lines += 1;
            return vec![Line::single(subject, range, detail())];
        }
        let (count, span) = self.summaries.entry(subject).or_default();
        *count += 1;
        *span = [span.take(), range].into_iter().flatten().reduce(span_both);
        match self.summaries.len() {
            MAX_SUMMARIES.. => self.drain(),
            _ => Vec::new(),
        }
    }

    fn drain(&mut self) -> Vec<Line> {
        let summaries = std::mem::take(&mut self.summaries).into_iter();
        let line = |(subject, (count, range))| Line {
            subject,
            count,
            range,
            detail: None,
        };
        summaries.map(line).collect()
    }
}

pub fn span_both(a: RangeInclusive<Offset>, b: RangeInclusive<Offset>) -> RangeInclusive<Offset> {
    *a.start().min(b.start())..=*a.end().max(b.end())
}

fn shorten(text: &mut String) {
    if let Some((end, _)) = text.char_indices().nth(MAX_TEXT_CHARS) {
        *text = format!("{}...", &text[..end]);
    }
}

impl Line {
    fn single(
        mut subject: Subject,
        range: Option<RangeInclusive<Offset>>,
        mut detail: String,
    ) -> Self {
        shorten(&mut subject.client);
        shorten(&mut detail);
        Self {
            subject,
            count: 1,
            range,
            detail: Some(detail),
        }
    }

    /// Text is given as `&str`, which both log formats quote and escape.
    fn write(&self) {
        let range = self.range.as_ref();
        tracing::info!(
            target: "audit",
            action = self.subject.action,
            principal = self.subject.principal.name(),
            client = self.subject.client.as_str(),
            address = %self.subject.address.to_canonical(),
            resource = self.subject.resource.as_str(),
            first_offset = range.map(|range| range.start().0),
            last_offset = range.map(|range| range.end().0),
            detail = self.detail.as_deref(),
            summarised = self.detail.is_none().then_some(self.count),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(partition: usize) -> Subject {
        Subject {
            action: "marker",
            principal: Principal::user("ann"),
            client: "app".into(),
            address: [127, 0, 0, 1].into(),
            resource: format!("t-{partition}"),
        }
    }

    #[test]
    fn beyond_the_quota_events_are_counted_by_subject_with_their_whole_range() {
        let mut quota = Quota::default();
        let events = (0..1050).map(|n| (subject(n as usize % 2), Some(Offset(n)..=Offset(n + 1))));
        let lines = events.flat_map(|(who, range)| quota.admit(who, range, String::new));
        assert_eq!(lines.count(), LINES_PER_PERIOD);
        let summary = |partition, first, last| Line {
            subject: subject(partition),
            count: 500,
            range: Some(Offset(first)..=Offset(last)),
            detail: None,
        };
        assert_eq!(quota.drain(), [summary(0, 50, 1049), summary(1, 51, 1050)]);
    }

    #[test]
    fn memory_is_bounded_and_no_event_goes_uncounted() {
        let (mut quota, mut counted) = (Quota::default(), 0);
        for partition in 0..10_000 {
            counted += quota.admit(subject(partition), None, String::new).len();
            assert!(quota.summaries.len() < MAX_SUMMARIES);
        }
        assert_eq!(counted + quota.drain().len(), 10_000);
    }
}
