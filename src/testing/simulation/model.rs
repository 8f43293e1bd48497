//! The contract of record lifetime, as a plain list that is searched from end to end.
//!
//! It shares no logic with the engine. An offset is a place in the list.

use std::collections::VecDeque;
use std::rc::Rc;

/// A record as its producer made it. Keys and types are numbers until they are sent.
#[derive(Clone, Debug, Default)]
pub struct Sent {
    /// Unique within a run, and part of the record's bytes.
    pub id: u64,
    pub timestamp: i64,
    pub key: Option<usize>,
    /// The value's length beyond its id, or `None` for a null value.
    pub padding: Option<usize>,
    pub kind: Option<usize>,
    pub marks: Vec<Mark>,
    pub expectation: Option<Expectation>,
    pub ttl_ms: Option<i64>,
}

/// A condition: the offset of the newest live record of the key, or of the partition.
#[derive(Clone, Copy, Debug)]
pub struct Expectation {
    pub is_of_key: bool,
    pub last: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub enum Mark {
    PurgeBefore(usize),
    PurgeKeyBefore(usize),
    KeepOfKey(usize),
    Delete(usize, usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeps {
    All,
    First,
    Newest(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub by_key: bool,
    pub by_header: bool,
    /// For type 0, for type 1, and for the rest.
    pub keeps: [Keeps; 3],
    pub is_lagged: bool,
}

impl Rule {
    pub fn is_tombstone(&self, sent: &Sent) -> bool {
        let has_type = self.by_header && sent.kind.is_some();
        self.by_key && sent.key.is_some() && sent.padding.is_none() && !has_type
    }

    fn group(&self, sent: &Sent) -> Option<((usize, usize), Keeps)> {
        let key = if self.by_key { sent.key? } else { 0 };
        let kind = if self.by_header { sent.kind? } else { key };
        (!self.is_tombstone(sent)).then_some(((key, kind), self.keeps[kind.min(2)]))
    }
}

fn has_first(rule: Option<Rule>) -> bool {
    rule.is_some_and(|rule| rule.keeps.contains(&Keeps::First))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Committed,
    Undecided,
    Aborted,
    /// A commit (`true`) or abort record.
    Control(bool),
}

#[derive(Clone, Debug)]
pub struct Stored {
    pub sent: Rc<Sent>,
    pub standing: Standing,
    /// The producer, if the record belongs to a transaction.
    pub transaction: Option<i64>,
    pub appended_ms: i64,
    pub settled_ms: Option<i64>,
    pub ended_ms: Option<i64>,
    /// A count would have ended it, but for the lag.
    pub is_pushed_out: bool,
    /// Some rule, present or past, lets time end it.
    pub may_age_out: bool,
}

impl Stored {
    pub fn is_live(&self) -> bool {
        self.ended_ms.is_none()
    }

    pub fn is_control(&self) -> bool {
        matches!(self.standing, Standing::Control(_))
    }

    pub fn is_command(&self, own: usize) -> bool {
        let deletes_itself = |mark: &Mark| matches!(*mark, Mark::Delete(_, last) if last == own);
        self.sent.marks.iter().any(deletes_itself)
    }
}

/// Of the rule, or of the format level. It takes effect before the record at its offset.
#[derive(Clone, Copy, Debug)]
struct Change {
    offset: usize,
    rule: Option<Rule>,
    raises_format: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub records: Vec<Stored>,
    pub log_start: usize,
    /// A fetch below this is out of range.
    pub floor: usize,
    pub high_watermark: usize,
    /// Markers and rules have had their say below this.
    pub settled: usize,
    pub rule: Option<Rule>,
    /// Whether what ends a key's earlier records ends its aborted ones too, as from format level 2.
    pub ends_aborted: bool,
    changes: VecDeque<Change>,
    /// When `first` is given up, the high watermark may pass the duplicates below this.
    pub first_ended_at: usize,
    /// In true time.
    pub now_ms: i64,
    /// How far ahead the clock of the leader is.
    pub skew_ms: i64,
}

impl Model {
    pub fn last_stable(&self) -> usize {
        self.settled.clamp(self.log_start, self.high_watermark)
    }

    pub fn append(&mut self, batch: &[Rc<Sent>], transaction: Option<i64>) {
        let standing = transaction.map_or(Standing::Committed, |_| Standing::Undecided);
        for sent in batch {
            let own = self.push(sent.clone(), standing, transaction);
            if self.records[own].is_command(own) {
                self.end(own);
            }
        }
        self.settle();
    }

    pub fn end_transaction(&mut self, producer: i64, commit: bool) {
        for record in &mut self.records {
            if record.transaction == Some(producer) && record.standing == Standing::Undecided {
                record.standing = [Standing::Aborted, Standing::Committed][usize::from(commit)];
            }
        }
        let control = Sent {
            timestamp: self.now_ms + self.skew_ms,
            ..Sent::default()
        };
        self.push(Rc::new(control), Standing::Control(commit), Some(producer));
        self.settle();
    }

    /// What it would be, at the same offsets, had the open transactions never been open.
    pub fn supposing(&self, commits: impl Fn(i64) -> bool) -> Self {
        let mut decided = self.clone();
        for record in &mut decided.records {
            if let (Standing::Undecided, Some(producer)) = (record.standing, record.transaction) {
                let outcome = usize::from(commits(producer));
                record.standing = [Standing::Aborted, Standing::Committed][outcome];
            }
        }
        decided.settle();
        decided
    }

    /// The newest live record of this key, or of any.
    pub fn last_of(&self, key: Option<usize>) -> Option<usize> {
        let matches = |other: &Sent| key.is_none() || other.key == key;
        self.live_below(self.records.len(), matches).pop()
    }

    /// Whether every condition of a batch holds. No transaction may be open.
    pub fn admits(mut self, batch: &[Rc<Sent>]) -> bool {
        batch.iter().all(|sent| {
            let holds =
                |it: Expectation| it.last == self.last_of(sent.key.filter(|_| it.is_of_key));
            let (holds, own) = (sent.expectation.map(holds), self.records.len());
            self.append(std::slice::from_ref(sent), None);
            let is_dropped = !self.records[own].is_live() && !self.records[own].is_command(own);
            holds.is_none_or(|holds| holds && !is_dropped)
        })
    }

    pub fn change_rule(&mut self, rule: Option<Rule>) {
        if rule != self.latest_rule() {
            self.change(rule, false);
        }
    }

    pub fn raise_format(&mut self) {
        self.change(self.latest_rule(), true);
    }

    fn latest_rule(&self) -> Option<Rule> {
        self.changes.back().map_or(self.rule, |change| change.rule)
    }

    fn change(&mut self, rule: Option<Rule>, raises_format: bool) {
        self.changes.push_back(Change {
            offset: self.records.len(),
            rule,
            raises_format,
        });
        self.settle();
    }

    pub fn is_changing_rule(&self) -> bool {
        !self.changes.is_empty()
    }

    pub fn delete_records(&mut self, before: usize) {
        self.floor = self.floor.max(before);
        self.purge(before);
    }

    pub fn retain_from(&mut self, start: usize) {
        let missed = self.records[..start].iter().rposition(Stored::is_live);
        self.floor = self.floor.max(missed.map_or(0, |last| last + 1));
        self.purge(start);
    }

    pub fn end(&mut self, offset: usize) {
        self.records[offset].ended_ms.get_or_insert(self.now_ms);
    }

    fn push(&mut self, sent: Rc<Sent>, standing: Standing, transaction: Option<i64>) -> usize {
        self.records.push(Stored {
            sent,
            standing,
            transaction,
            appended_ms: self.now_ms,
            settled_ms: None,
            ended_ms: None,
            is_pushed_out: false,
            may_age_out: false,
        });
        self.records.len() - 1
    }

    fn purge(&mut self, before: usize) {
        (self.log_start..before).for_each(|offset| self.end(offset));
        self.log_start = self.log_start.max(before);
        self.high_watermark = self.high_watermark.max(before);
    }

    fn settle(&mut self) {
        loop {
            while let Some(change) = self.changes.front().filter(|c| c.offset == self.settled) {
                match change.raises_format {
                    true => self.adopt_format(),
                    false => self.adopt_rule(change.rule),
                }
                self.changes.pop_front();
            }
            let next = self.records.get(self.settled);
            if next.is_none_or(|record| record.standing == Standing::Undecided) {
                break;
            }
            if self.arrive(self.settled) {
                self.high_watermark = self.high_watermark.max(self.settled + 1);
            }
            self.records[self.settled].settled_ms = Some(self.now_ms);
            self.settled += 1;
        }
        if !has_first(self.rule) && !self.changes.iter().any(|change| has_first(change.rule)) {
            let mut waiting = self.settled..self.records.len();
            let last = waiting.rfind(|&offset| !self.records[offset].is_command(offset));
            self.high_watermark = self.high_watermark.max(last.map_or(0, |last| last + 1));
        }
    }

    fn adopt_rule(&mut self, rule: Option<Rule>) {
        if has_first(std::mem::replace(&mut self.rule, rule)) {
            self.first_ended_at = self.settled;
        }
        for offset in 0..self.settled {
            self.records[offset].is_pushed_out = false;
            match self.records[offset].standing {
                Standing::Committed if self.records[offset].is_live() => self.apply_rule(offset),
                Standing::Aborted if has_first(rule) => self.end(offset),
                _ => {}
            }
        }
    }

    /// Live tombstones and counts act on the aborted records that are there already.
    fn adopt_format(&mut self) {
        self.ends_aborted = true;
        for offset in self.live_below(self.settled, |_| true) {
            self.apply_rule(offset);
        }
    }

    /// Says whether the record outlives its arrival.
    fn arrive(&mut self, own: usize) -> bool {
        let record = self.records[own].clone();
        let is_command = record.is_command(own);
        let is_dropped = match record.standing {
            Standing::Aborted => has_first(self.rule),
            Standing::Committed => !is_command && self.is_duplicate(own),
            _ => false,
        };
        if is_dropped {
            self.end(own);
        } else if record.standing == Standing::Committed {
            if !is_command {
                self.apply_rule(own);
            }
            let mut marks = record.sent.marks.clone();
            marks.sort_by_key(|mark| !matches!(mark, Mark::KeepOfKey(_)));
            marks.into_iter().for_each(|mark| self.run(mark, own));
        }
        !is_dropped && !is_command
    }

    fn group(&self, sent: &Sent) -> Option<((usize, usize), Keeps)> {
        self.rule?.group(sent)
    }

    fn is_duplicate(&self, own: usize) -> bool {
        let group = self.group(&self.records[own].sent);
        matches!(group, Some((_, Keeps::First)))
            && !self
                .live_below(own, |other| self.group(other) == group)
                .is_empty()
    }

    fn apply_rule(&mut self, own: usize) {
        let (Some(rule), sent) = (self.rule, self.records[own].sent.clone()) else {
            return;
        };
        if rule.is_tombstone(&sent) {
            self.run(Mark::PurgeKeyBefore(own), own);
            self.records[own].may_age_out = true;
        }
        if let group @ Some((_, Keeps::Newest(count))) = rule.group(&sent) {
            for offset in self.pushed_out(own, count, |other| rule.group(other) == group) {
                let record = &mut self.records[offset];
                match rule.is_lagged {
                    true => (record.is_pushed_out, record.may_age_out) = (true, true),
                    false => self.end(offset),
                }
            }
        }
    }

    fn run(&mut self, mark: Mark, own: usize) {
        let key = self.records[own].sent.key;
        let ended: Vec<_> = match mark {
            Mark::PurgeBefore(before) => return self.purge(before),
            Mark::PurgeKeyBefore(before) => self.endable_below(before, |other| other.key == key),
            Mark::KeepOfKey(count) => self.pushed_out(own, count, |other| other.key == key),
            Mark::Delete(first, last) => {
                let is_data = |&offset: &usize| !self.records[offset].is_control();
                (first..=last).filter(is_data).collect()
            }
        };
        ended.into_iter().for_each(|offset| self.end(offset));
    }

    /// What comes before the newest `count` committed records that match, if there are so many.
    fn pushed_out(&self, own: usize, count: usize, matches: impl Fn(&Sent) -> bool) -> Vec<usize> {
        let members = self.live_below(own + 1, &matches);
        let oldest_kept = members.iter().rev().nth(count - 1);
        self.endable_below(oldest_kept.copied().unwrap_or(0), matches)
    }

    fn endable_below(&self, limit: usize, matches: impl Fn(&Sent) -> bool) -> Vec<usize> {
        let is_endable = |&offset: &usize| {
            let record = &self.records[offset];
            let counts = record.standing == Standing::Committed
                || record.standing == Standing::Aborted && self.ends_aborted;
            record.is_live() && counts && matches(&record.sent)
        };
        (self.log_start..limit).filter(is_endable).collect()
    }

    /// The live, committed records that match, oldest first.
    pub fn live_below(&self, limit: usize, matches: impl Fn(&Sent) -> bool) -> Vec<usize> {
        let counts = |&offset: &usize| {
            let record = &self.records[offset];
            record.is_live() && record.standing == Standing::Committed && matches(&record.sent)
        };
        (self.log_start..limit).filter(counts).collect()
    }
}
