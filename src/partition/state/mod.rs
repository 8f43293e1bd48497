//! The fold of a partition's entries, without I/O. A checkpoint stores it, as `stored` says.
//!
//! It has two positions. Every entry is *applied* once it is committed: offsets, producers,
//! transactions and most commands. It is *settled* once no transaction before it is open: then
//! its markers, and the rules, take effect.

mod cell;
mod producers;
mod stored;
mod transactions;

pub use self::cell::StateCell;
use self::producers::Producers;
pub use self::producers::{ProducerState, ProducerSummary, Step};
pub use self::transactions::Position;
use self::transactions::Transactions;
use super::entry::{Command, Entry, Head};
use crate::lifetime::{DigestSeed, Lifetimes, Marker, OffsetSet, Rules, Tick};
use crate::model::{FormatLevel, LogIndex, Offset};
use crate::record::{self, Batch, BatchError, BatchHeader};
use crate::replication::Members;
use crate::storage::FrameHeader;

/// The edges of a partition, in rising order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Watermarks {
    pub log_start: Offset,
    pub last_stable: Offset,
    /// Records that ended on arrival may lie beyond it.
    pub high_watermark: Offset,
    pub log_end: Offset,
}

impl Watermarks {
    /// The end of what a consumer may read.
    pub fn limit(&self, committed_only: bool) -> Offset {
        match committed_only {
            true => self.last_stable,
            false => self.high_watermark,
        }
    }
}

pub struct State {
    /// The last entry applied, and the offset after it.
    pub applied: Position,
    /// The last entry settled, and the offset after it.
    pub settled: Position,
    high_watermark: Offset,
    /// Where the high watermark goes when no `first` rule holds it back.
    unheld_watermark: Offset,
    /// As of the last entry applied. Those in `lifetimes` are as of the last one settled.
    pub latest_rules: Option<Rules>,
    /// When they were logged. An older tombstone may only have begun to act then.
    pub rules_changed_ms: i64,
    /// Of the metadata that they came from.
    pub rules_version: u64,
    last_first_rule: LogIndex,
    /// The last entry with markers, a time to live or a change of rule. Without rules, no other needs settling.
    last_to_settle: LogIndex,
    /// The Raft group, if it has ever changed.
    pub members: Option<Members>,
    pub producers: Producers,
    pub transactions: Transactions,
    pub lifetimes: Lifetimes,
}

impl State {
    pub fn new(seed: DigestSeed) -> Self {
        Self {
            applied: Position::default(),
            settled: Position::default(),
            high_watermark: Offset(0),
            unheld_watermark: Offset(0),
            latest_rules: None,
            rules_changed_ms: 0,
            rules_version: 0,
            members: None,
            last_first_rule: LogIndex(0),
            last_to_settle: LogIndex(0),
            producers: Producers::default(),
            transactions: Transactions::default(),
            lifetimes: Lifetimes::new(seed),
        }
    }

    /// Whether a state that was read back keeps to what the fold takes for granted.
    fn is_sound(&self) -> bool {
        let (end, stable) = (self.applied.offset, self.stable());
        let edges = [
            self.settled.offset,
            stable.offset,
            self.high_watermark,
            self.unheld_watermark,
        ];
        edges.iter().all(|edge| (Offset(0)..=end).contains(edge))
            && (self.settled.index..=self.applied.index).contains(&stable.index)
            && self.lifetimes.is_sound_below(end)
    }

    pub fn marks(&self) -> Watermarks {
        let log_start = self.lifetimes.liveness().log_start();
        let high_watermark = self.high_watermark.max(log_start);
        Watermarks {
            log_start,
            last_stable: self.settled.offset.clamp(log_start, high_watermark),
            high_watermark,
            log_end: self.applied.offset,
        }
    }

    pub fn producer_summaries(&self) -> Vec<ProducerSummary> {
        let producers = self.producers.by_id.iter();
        let mut all: Vec<_> = producers
            .map(|(&id, producer)| producer.summary(id, self.transactions.start_of(id)))
            .collect();
        all.sort_by_key(|summary| summary.producer);
        all
    }

    /// The entry is the next of the log. What it holds came from a disk, and may be refused.
    pub fn apply(&mut self, frame: &FrameHeader, entry: &Entry) -> Result<(), BatchError> {
        assert_eq!(
            frame.index,
            self.applied.index.next(),
            "entries are applied in order"
        );
        if frame.base_offset < self.applied.offset {
            return Err(BatchError::Malformed("an entry uses an offset again"));
        }
        match entry {
            Entry::Batch(batch, head) => self.apply_batch(frame, batch, head)?,
            Entry::Command(command) => self.apply_command(frame, command),
            Entry::Members(members) => self.members = Some(members.clone()),
            Entry::Lost => self.lifetimes.end_lost(frame.offsets()),
            &Entry::Gap(source) => {
                let mut gap = OffsetSet::default();
                gap.insert_range(frame.offsets());
                self.lifetimes
                    .note_mirrored(source, &gap, frame.end_offset());
                (self.high_watermark, self.unheld_watermark) =
                    (frame.end_offset(), frame.end_offset());
            }
            Entry::Empty => {}
        }
        self.applied = Position::after(frame);
        Ok(())
    }

    fn apply_batch(
        &mut self,
        frame: &FrameHeader,
        batch: &Batch,
        Head {
            markers,
            ttls,
            placed,
        }: &Head,
    ) -> Result<(), BatchError> {
        let (header, base) = (&batch.header, frame.base_offset);
        if let Some(producer) = header.producer() {
            let mut step = Step::Batch(header, base);
            if header.control {
                let (commit, coordinator_epoch) = record::read_transaction_end(batch)?;
                step = Step::End { coordinator_epoch };
                self.transactions.end(producer.id, commit, base);
                self.lifetimes.note_control(base);
            } else if header.transactional {
                let at = Position {
                    index: frame.index,
                    offset: base,
                };
                self.transactions.write(producer.id, at);
            }
            self.producers.advance(producer, step, frame.append_time_ms);
        }

        self.lifetimes
            .deadlines
            .note_batch(base, frame.append_time_ms);
        if let Some((source, missing)) = placed.as_deref() {
            self.lifetimes
                .note_mirrored(*source, missing, frame.end_offset());
        }
        if !ttls.is_empty() {
            self.last_to_settle = frame.index;
        }
        for marker in markers {
            self.last_to_settle = frame.index;
            let own = base + i64::from(marker.record);
            if marker.deletes_carrier(own) {
                self.lifetimes.hide_command(own);
            }
        }
        if let Some(end) = visible_end(frame, markers) {
            self.unheld_watermark = end;
        }
        Ok(())
    }

    fn apply_command(&mut self, frame: &FrameHeader, command: &Command) {
        let (lifetimes, now_ms) = (&mut self.lifetimes, frame.append_time_ms);
        match command {
            &Command::DeleteRecords { before } => lifetimes.delete_records(before),
            &Command::RetainFrom { start } => lifetimes.retain_from(start),
            &Command::Mature { below } => lifetimes.mature(below),
            &Command::ExpireTombstones { below } => lifetimes.expire_tombstones(below),
            &Command::ExpireProducers { idle_since_ms } => self.producers.expire(idle_since_ms),
            &Command::BeginTransaction {
                producer,
                coordinator_epoch,
            } => {
                self.producers
                    .advance(producer, Step::Begin { coordinator_epoch }, now_ms);
            }
            Command::Clean(cleaning) => {
                lifetimes.clean(cleaning, now_ms);
                self.transactions
                    .forget_cleaned(|o| cleaning.ended.contains(o));
            }
            Command::RaiseFormatLevel { .. } => self.last_to_settle = frame.index,
            Command::SetTtl { rules, version } => {
                lifetimes.deadlines.set_rules(rules.clone(), *version);
            }
            Command::Expire(expiry) => lifetimes.expire(expiry),
            Command::Forget(offsets) => lifetimes.forget(offsets),
            // These need the disk or the clock, so the applier sees to them.
            Command::IndexKeys | Command::Erase { .. } => {}
            Command::SetRules { rules, version } => {
                self.rules_version = *version;
                self.latest_rules.clone_from(rules);
                self.rules_changed_ms = now_ms;
                self.last_to_settle = frame.index;
                if has_first(rules.as_ref()) {
                    self.last_first_rule = frame.index;
                }
            }
        }
    }

    /// For a copy that is to be a single node's, whose metadata has no versions.
    pub fn leave_cluster(&mut self) {
        (self.members, self.rules_version) = (None, 0);
        self.lifetimes.deadlines.forget_version();
    }

    /// How far the entries may be settled.
    pub fn stable(&self) -> Position {
        let before = |open: Position| Position {
            index: open.index.previous(),
            ..open
        };
        self.transactions.first_open().map_or(self.applied, before)
    }

    /// Whether settling has anything to do but move on.
    pub fn must_read_to_settle(&self) -> bool {
        self.lifetimes.lists_records() || self.last_to_settle > self.settled.index
    }

    /// Whether the batch belongs to a transaction that is open.
    pub fn is_in_open_transaction(&self, batch: &BatchHeader) -> bool {
        let start = self.transactions.start_of(batch.producer_id);
        batch.transactional && start.is_some_and(|start| start <= batch.base_offset)
    }

    /// The time by which the next settled record may have expired.
    #[inline]
    pub fn next_expiry_ms(&self) -> Option<i64> {
        let tick = self.lifetimes.deadlines.next_tick(self.settled.offset);
        tick.map(Tick::time_ms)
    }

    /// Whether the batch takes part in markers and rules.
    pub fn is_committed_data(&self, batch: &BatchHeader) -> bool {
        let aborted = || {
            self.transactions
                .is_aborted(batch.producer_id, batch.base_offset)
        };
        !(batch.control || batch.transactional && aborted())
    }

    /// Whether the key index lists aborted records, and may have any.
    pub fn may_list_aborted(&self) -> bool {
        let lifetimes = &self.lifetimes;
        self.transactions.has_aborted()
            && lifetimes.format_level() >= FormatLevel::SECOND
            && lifetimes.lists_records()
            && !has_first(lifetimes.rules())
    }

    /// Shows a committed batch up to the last record that outlived its arrival. No part of it
    /// is shown before, since the rest might yet turn out to be duplicates.
    pub fn finish_batch(&mut self, frame: &FrameHeader, shown: Option<Offset>) {
        // Only a forged frame has a record beyond its end.
        let shown = shown.unwrap_or_default().min(frame.end_offset());
        self.high_watermark = self.high_watermark.max(shown);
        // Trailing duplicates must not turn into lag when the rule is taken away.
        if has_first(self.lifetimes.rules()) && self.unheld_watermark <= frame.end_offset() {
            self.unheld_watermark = self.high_watermark;
        }
    }

    /// Settles a control record or an aborted batch, or meets one again in building the key index.
    /// Returns whether the index must list its records.
    pub fn settle_other(&mut self, frame: &FrameHeader, batch: &BatchHeader) -> bool {
        if batch.control {
            self.high_watermark = self.high_watermark.max(frame.end_offset());
        } else if has_first(self.lifetimes.rules()) {
            self.lifetimes.end_aborted(frame.offsets());
        }
        !batch.control && self.may_list_aborted()
    }

    /// Most commands act when they are applied. Returns whether the key index must be built again.
    pub fn settle_command(&mut self, command: &Command) -> bool {
        match command {
            Command::SetRules { rules, .. } => {
                self.lifetimes.set_rules(rules.clone());
                true
            }
            &Command::RaiseFormatLevel { level } => {
                self.lifetimes.raise_format_level(level) && self.may_list_aborted()
            }
            _ => false,
        }
    }

    /// About the memory that grows with its log.
    pub fn size_bytes(&self) -> usize {
        self.lifetimes.size_bytes() + self.transactions.size_bytes()
    }

    /// Shows a batch that was settled under no `first` rule, though a later one may be waiting.
    pub fn show_settled(&mut self, frame: &FrameHeader, markers: &[Marker]) {
        let end = visible_end(frame, markers).filter(|_| !has_first(self.lifetimes.rules()));
        self.high_watermark = end.map_or(self.high_watermark, |end| end.max(self.high_watermark));
    }

    /// Ends the work on one entry.
    pub fn publish(&mut self) {
        let may_drop =
            has_first(self.lifetimes.rules()) || self.last_first_rule > self.settled.index;
        if !may_drop {
            self.high_watermark = self.high_watermark.max(self.unheld_watermark);
        }
        self.settle_through(self.settled);
        let end = self.applied.offset;
        assert!(
            self.high_watermark <= end,
            "nothing is shown before it is applied"
        );
        assert!(
            self.lifetimes.liveness().log_start() <= end,
            "the log starts before its end"
        );
    }

    /// An aborted transaction is forgotten as its abort record is purged. A consumer that was told
    /// of it, and then met no such record, would drop the producer's later batches too.
    pub fn settle_through(&mut self, position: Position) {
        assert!(
            (self.settled.index..=self.applied.index).contains(&position.index),
            "settled only rises, and never passes applied"
        );
        self.settled = position;
        let log_start = self.lifetimes.liveness().log_start();
        self.transactions
            .forget_below(log_start.min(position.offset));
    }
}

/// The offset after a batch's last record that is not a pure command.
fn visible_end(frame: &FrameHeader, markers: &[Marker]) -> Option<Offset> {
    let mut end = frame.end_offset();
    for marker in markers.iter().rev() {
        let own = frame.base_offset + i64::from(marker.record);
        if own + 1 == end && marker.deletes_carrier(own) {
            end = own;
        }
    }
    (end > frame.base_offset).then_some(end)
}

impl Position {
    pub fn after(frame: &FrameHeader) -> Self {
        Self {
            index: frame.index,
            offset: frame.end_offset(),
        }
    }
}

fn has_first(rules: Option<&Rules>) -> bool {
    rules.is_some_and(|rules| rules.keep.has_first())
}
