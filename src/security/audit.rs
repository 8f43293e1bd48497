//! The audit trail: who ended records, who changed a rule, a user or an ACL, and who was refused.
//!
//! Lives on one shard. Lines go to the log under the target `audit`. What a client can cause at
//! any rate gets a line each up to a limit, and beyond that is counted and summarised.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use super::Principal;
use crate::model::Offset;
use crate::runtime::{LogLimiter, Scheduler};

/// How often the owner calls [`Audit::summarise`].
pub const AUDIT_PERIOD: Duration = LogLimiter::WINDOW;
const LINES_PER_PERIOD: u32 = 50;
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

pub struct Audit {
    scheduler: Rc<dyn Scheduler>,
    removals: RefCell<Events>,
    // Apart, so that a stranger's failures cannot crowd out the detail of a removal.
    refusals: RefCell<Events>,
}

impl Audit {
    pub fn new(scheduler: Rc<dyn Scheduler>) -> Self {
        Self {
            scheduler,
            removals: RefCell::new(Events::new(false)),
            refusals: RefCell::new(Events::new(true)),
        }
    }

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
        let (mut events, now) = (self.removals.borrow_mut(), self.scheduler.uptime());
        let lines = events.admit(now, subject, range, detail);
        lines.iter().for_each(Line::write);
    }

    pub fn refusal(&self, subject: Subject, detail: impl FnOnce() -> String) {
        let (mut events, now) = (self.refusals.borrow_mut(), self.scheduler.uptime());
        let lines = events.admit(now, subject, None, detail);
        lines.iter().for_each(Line::write);
    }

    pub fn summarise(&self) {
        for events in [&self.removals, &self.refusals] {
            events.borrow_mut().drain().iter().for_each(Line::write);
        }
    }
}

/// Events of one kind. Those that the limiter gives no line of their own are summed up.
struct Events {
    limiter: LogLimiter,
    /// A stranger chooses the client and the resource, and could make each summary one of a kind.
    is_from_strangers: bool,
    summaries: BTreeMap<Subject, (u64, Option<RangeInclusive<Offset>>)>,
}

impl Events {
    fn new(is_from_strangers: bool) -> Self {
        Self {
            limiter: LogLimiter::new(LINES_PER_PERIOD),
            is_from_strangers,
            summaries: BTreeMap::new(),
        }
    }

    /// The lines to write now.
    fn admit(
        &mut self,
        uptime: Duration,
        mut subject: Subject,
        range: Option<RangeInclusive<Offset>>,
        detail: impl FnOnce() -> String,
    ) -> Vec<Line> {
        shorten(&mut subject.client);
        shorten(&mut subject.resource);
        if self.limiter.admit(uptime).is_some() {
            return vec![Line::single(subject, range, detail())];
        }
        if self.is_from_strangers {
            subject.client.clear();
            subject.resource.clear();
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
    fn beyond_the_limit_events_are_counted_by_subject_with_their_whole_range() {
        let mut audited = Events::new(false);
        let events = (0..1050).map(|n| (subject(n as usize % 2), Some(Offset(n)..=Offset(n + 1))));
        let lines =
            events.flat_map(|(who, range)| audited.admit(Duration::ZERO, who, range, String::new));
        assert_eq!(lines.count(), LINES_PER_PERIOD as usize);
        let summary = |partition, first, last| Line {
            subject: subject(partition),
            count: 500,
            range: Some(Offset(first)..=Offset(last)),
            detail: None,
        };
        assert_eq!(
            audited.drain(),
            [summary(0, 50, 1049), summary(1, 51, 1050)]
        );
    }

    #[test]
    fn memory_is_bounded_and_no_event_goes_uncounted() {
        let (mut audited, mut counted) = (Events::new(false), 0);
        for partition in 0..10_000 {
            counted += audited
                .admit(Duration::ZERO, subject(partition), None, String::new)
                .len();
            assert!(audited.summaries.len() < MAX_SUMMARIES);
        }
        assert_eq!(counted + audited.drain().len(), 10_000);
    }
}
