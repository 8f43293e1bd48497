//! Gives each write its place in the log, and answers it once that place has been applied.
//!
//! A write is sequenced when its method is called, not when its future is first polled. The
//! future may be dropped, and the write goes on. Only a batch that must first be judged makes
//! the writes behind it wait, in a line that keeps their order.

mod conditions;
mod in_flight;
mod line;
mod place;
mod produce;
mod ticket;
mod transactions;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use self::in_flight::InFlight;
use self::line::Line;
pub use self::produce::Produced;
use self::ticket::Ticket;
use super::core::Core;
use super::entry::{self, Command};
use super::reader::Reader;
use super::settler::Settler;
use super::state::ProducerState;
use super::{Unavailable, WriteError};
use crate::key_index::KeyIndex;
use crate::lifetime::Rules;
use crate::model::{FormatLevel, LeaderEpoch, LogIndex, Offset, TtlRules};
use crate::runtime::AsyncMutex;
use crate::storage::{Frame, FrameHeader};

pub struct Sequencer {
    core: Rc<Core>,
    reader: Reader,
    keys: Rc<KeyIndex>,
    settler: Rc<Settler>,
    tip: RefCell<TipState>,
    line: Line,
    /// Held while a batch is judged, so that no command takes the place that it is judged for.
    judging: AsyncMutex,
}

/// The state as it will be once every entry in flight is applied, as far as a write depends on it.
#[derive(Default)]
struct TipState {
    /// The leadership that the rest belongs to.
    epoch: Option<LeaderEpoch>,
    /// The uptime at which that began.
    since: Duration,
    /// Each with its last entry.
    producers: FxHashMap<i64, (ProducerState, LogIndex)>,
    /// No producer is listed whose last entry is this one or an earlier one.
    forgotten_through: LogIndex,
    rules: Option<Rules>,
    /// Of the metadata that the rules came from.
    rules_version: u64,
    ttl: Option<TtlRules>,
    ttl_version: u64,
    /// The entry that brought it, if this leader logged that.
    ttl_index: LogIndex,
    format_level: FormatLevel,
    in_flight: InFlight,
    generation: u64,
}

impl Sequencer {
    pub fn new(
        core: &Rc<Core>,
        reader: &Reader,
        keys: &Rc<KeyIndex>,
        settler: &Rc<Settler>,
    ) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            reader: reader.clone(),
            keys: keys.clone(),
            settler: settler.clone(),
            tip: RefCell::default(),
            line: Line::default(),
            judging: AsyncMutex::default(),
        })
    }

    /// The epoch in which this node takes writes. In a new one the sequencer starts from the
    /// applied state, since no write is in flight yet.
    pub fn writing_epoch(&self) -> Result<LeaderEpoch, Unavailable> {
        self.core.check_alive()?;
        let epoch = self.core.commit.writing_epoch(self.reader.done());
        let (epoch, mut tip) = (epoch.ok_or(Unavailable::NotLeader)?, self.tip.borrow_mut());
        if tip.epoch != Some(epoch) {
            let state = self.reader.state();
            *tip = TipState {
                epoch: Some(epoch),
                since: self.core.uptime(),
                rules: state.latest_rules.clone(),
                rules_version: state.rules_version,
                ttl: state.lifetimes.deadlines.rules().cloned(),
                ttl_version: state.lifetimes.deadlines.rules_version(),
                format_level: state.lifetimes.format_level(),
                generation: tip.generation + 1,
                ..TipState::default()
            };
        }
        Ok(epoch)
    }

    /// Changes with the rules and with the leader.
    pub fn generation(&self) -> u64 {
        self.tip.borrow().generation
    }

    /// Waits until no write that was sequenced so far waits for the disk.
    pub fn drained(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        let last = self.in_order(|this| Ok(this.core.log.accepted().index));
        let log = self.core.log.clone();
        async move {
            let index = last.await.unwrap_or_default();
            let is_written = || log.durable().index >= index.min(log.accepted().index);
            let is_over = || (is_written() || log.failure().is_some()).then_some(());
            log.progress.until(is_over).await;
        }
    }

    /// `None` means the high watermark. Gives the new log start.
    pub fn delete_records(
        self: &Rc<Self>,
        before: Option<Offset>,
    ) -> impl Future<Output = Result<Offset, WriteError>> + use<> {
        let answer = self.answer_in_order(move |this| {
            this.writing_epoch()?;
            let (name, marks) = (this.core.name.clone(), this.reader.marks());
            let (offset, end) = (before.unwrap_or(marks.high_watermark), marks.log_end);
            if this.core.config().compact && !this.core.config().delete && !this.core.is_internal {
                return Err(WriteError::NotDeletable(name));
            }
            if !(Offset(0)..=end).contains(&offset) {
                return Err(WriteError::OutOfRange { name, offset, end });
            }
            match offset > this.reader.state().lifetimes.floor() {
                true => this.sequence_command(&Command::DeleteRecords { before: offset }),
                false => this.barrier(),
            }
        });
        let reader = self.reader.clone();
        async move { answer.await.map(|()| reader.marks().log_start) }
    }

    pub async fn command(&self, command: Command) -> Result<(), WriteError> {
        let between_batches = self.judging.lock().await;
        let ticket = self.sequence_command(&command)?;
        drop((between_batches, command));
        self.applied(ticket).await
    }

    /// For a command that was worked out under the rules and the leader of this generation, and is
    /// refused after them. Gives its index.
    pub async fn command_in(
        &self,
        generation: u64,
        command: Command,
    ) -> Result<LogIndex, WriteError> {
        let between_batches = self.judging.lock().await;
        self.writing_epoch()?;
        if generation != self.generation() {
            return Err(Unavailable::NotLeader.into());
        }
        let ticket = self.sequence_command(&command)?;
        drop((between_batches, command));
        self.applied(ticket).await.map(|()| ticket.index)
    }

    /// Waits until all writes so far are applied.
    pub async fn catch_up(&self) -> Result<(), WriteError> {
        self.applied(self.barrier()?).await
    }

    /// Waits until the fold has the `whittle.ttl` that was last logged, which is the config's.
    pub async fn apply_ttl_rules(&self) -> Result<(), WriteError> {
        loop {
            if self.has_stale_rules() {
                self.sequence_rules()?;
            }
            self.writing_epoch()?;
            if self.tip.borrow().ttl_index <= self.reader.done() {
                return Ok(());
            }
            self.catch_up().await?;
        }
    }

    /// Waits until the log has been told of the cluster's format level.
    pub async fn follow_format_level(&self) -> Result<(), WriteError> {
        self.writing_epoch()?;
        self.sequence_format_level()?;
        self.catch_up().await
    }

    /// Has every replica list its records by key, unless they do.
    pub async fn index_keys(&self, feature: &'static str) -> Result<(), WriteError> {
        if !self.reader.state().lifetimes.indexes_keys() {
            self.require_second_format(feature)?;
            self.sequence_format_level()?;
            self.applied(self.sequence_command(&Command::IndexKeys)?)
                .await?;
        }
        Ok(())
    }

    pub fn require_second_format(&self, feature: &'static str) -> Result<(), WriteError> {
        self.writing_epoch()?;
        match self.core.shared.store.format_level.get() >= FormatLevel::SECOND {
            true => Ok(()),
            false => Err(WriteError::FormatTooLow(feature)),
        }
    }

    /// Logs the config's rules if they are new, and waits until all writes so far are applied.
    pub async fn update_rules(&self) -> Result<(), WriteError> {
        self.sequence_rules()?;
        self.catch_up().await
    }

    /// Whether this leader's log lacks the config's rules. An empty one gets them with its first batch.
    pub fn has_stale_rules(&self) -> bool {
        self.writing_epoch().is_ok()
            && self.core.log.accepted().end_offset > Offset(0)
            && (self.has_newer_rules() || self.has_newer_ttl())
    }

    /// A new leader may be behind with its metadata, and must not bring back an older rule.
    fn has_newer_rules(&self) -> bool {
        let tip = self.tip.borrow();
        !Rules::match_config(tip.rules.as_ref(), &self.core.config())
            && self.core.commit.config_version() >= tip.rules_version
            && self.may_log_config()
    }

    fn has_newer_ttl(&self) -> bool {
        let tip = self.tip.borrow();
        tip.ttl != self.core.config().ttl
            && self.core.commit.config_version() >= tip.ttl_version
            && self.may_log_config()
    }

    /// A node's own defaults can ask for more than the cluster's format has.
    fn may_log_config(&self) -> bool {
        self.core.shared.store.format_level.get() >= FormatLevel::SECOND
            || !self.core.config().needs_second_format()
    }

    pub fn sequence_rules(&self) -> Result<(), WriteError> {
        self.writing_epoch()?;
        if self.has_newer_rules() {
            self.sequence_format_level()?;
            let rules = Rules::of(&self.core.config());
            let version = self.core.commit.config_version();
            self.sequence_command(&Command::SetRules {
                rules: rules.clone(),
                version,
            })?;
            let mut tip = self.tip.borrow_mut();
            (tip.rules, tip.rules_version) = (rules, version);
            tip.generation += 1;
        }
        if self.has_newer_ttl() {
            let (rules, version) = (
                self.core.config().ttl.clone(),
                self.core.commit.config_version(),
            );
            let ticket = self.sequence_command(&Command::SetTtl {
                rules: rules.clone(),
                version,
            })?;
            let mut tip = self.tip.borrow_mut();
            (tip.ttl, tip.ttl_version, tip.ttl_index) = (rules, version, ticket.index);
            tip.generation += 1;
        }
        Ok(())
    }

    /// Has the log follow the cluster's level. The levels differ only in what is done by key.
    fn sequence_format_level(&self) -> Result<(), WriteError> {
        let level = self.core.shared.store.format_level.get();
        if level > self.tip.borrow().format_level {
            self.sequence_command(&Command::RaiseFormatLevel { level })?;
            self.tip.borrow_mut().format_level = level;
        }
        Ok(())
    }

    fn sequence_command(&self, command: &Command) -> Result<Ticket, WriteError> {
        let frame = entry::command_frame(self.next_place(0)?, command);
        Ok(self.enqueue(frame))
    }

    /// For an entry that a condition must wait for.
    fn enqueue(&self, frame: Frame) -> Ticket {
        self.tip
            .borrow_mut()
            .in_flight
            .note_unknown(frame.header.index);
        self.enqueue_known(frame)
    }

    fn enqueue_known(&self, frame: Frame) -> Ticket {
        let (header, tip) = (frame.header, self.core.log.accepted());
        assert!(
            header.index == tip.index.next() && header.base_offset == tip.end_offset,
            "an entry follows the one before it"
        );
        self.core.commit.propose(frame);
        Ticket {
            epoch: header.term,
            index: header.index,
            copies: 0,
        }
    }

    fn next_place(&self, offset_count: u32) -> Result<FrameHeader, WriteError> {
        let tip = self.core.log.accepted();
        Ok(FrameHeader {
            index: tip.index.next(),
            term: self.writing_epoch()?,
            base_offset: tip.end_offset,
            offset_count,
            append_time_ms: self.core.clock().now_ms,
            max_timestamp: -1,
            ..FrameHeader::default()
        })
    }
}
