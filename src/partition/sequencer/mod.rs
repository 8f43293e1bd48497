//! Gives each write its place in the log, and answers it once that place has been applied.
//!
//! A write is sequenced when its method is called, not when its future is first polled. The
//! future may be dropped, and the write goes on.

mod produce;
mod ticket;
mod transactions;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use rustc_hash::FxHashMap;

pub use self::produce::Produced;
use self::ticket::Ticket;
use super::core::Core;
use super::entry::{self, Command};
use super::reader::Reader;
use super::state::ProducerState;
use super::{Unavailable, WriteError};
use crate::key_index::KeyIndex;
use crate::lifetime::Rules;
use crate::model::{FormatLevel, LeaderEpoch, LogIndex, Offset};
use crate::storage::{Frame, FrameHeader};

pub struct Sequencer {
    core: Rc<Core>,
    reader: Reader,
    keys: Rc<KeyIndex>,
    tip: RefCell<TipState>,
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
    format_level: FormatLevel,
    generation: u64,
}

impl Sequencer {
    pub fn new(core: &Rc<Core>, reader: &Reader, keys: &Rc<KeyIndex>) -> Rc<Self> {
        Rc::new(Self {
            core: core.clone(),
            reader: reader.clone(),
            keys: keys.clone(),
            tip: RefCell::default(),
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
    pub fn drained(&self) -> impl Future<Output = ()> + use<> {
        let (log, index) = (self.core.log.clone(), self.core.log.accepted().index);
        async move {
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
        let sequence = || {
            self.writing_epoch()?;
            let (name, marks) = (self.core.name.clone(), self.reader.marks());
            let (offset, end) = (before.unwrap_or(marks.high_watermark), marks.log_end);
            if self.core.config().compact && !self.core.config().delete && !self.core.is_internal {
                return Err(WriteError::NotDeletable(name));
            }
            if !(Offset(0)..=end).contains(&offset) {
                return Err(WriteError::OutOfRange { name, offset, end });
            }
            match offset > self.reader.state().lifetimes.floor() {
                true => self.sequence_command(&Command::DeleteRecords { before: offset }),
                false => self.barrier(),
            }
        };
        let answer = self.answer(sequence().map(|ticket| (ticket, ())));
        let reader = self.reader.clone();
        async move { answer.await.map(|()| reader.marks().log_start) }
    }

    pub async fn command(&self, command: Command) -> Result<(), WriteError> {
        self.applied(self.sequence_command(&command)?).await
    }

    /// Logs the config's rules if they are new, and waits until all writes so far are applied.
    pub async fn update_rules(&self) -> Result<(), WriteError> {
        self.sequence_rules()?;
        self.applied(self.barrier()?).await
    }

    /// Whether this leader's log lacks the config's rules. An empty one gets them with its first batch.
    pub fn has_stale_rules(&self) -> bool {
        self.writing_epoch().is_ok()
            && self.core.log.accepted().end_offset > Offset(0)
            && self.has_newer_rules()
    }

    /// A new leader may be behind with its metadata, and must not bring back an older rule.
    fn has_newer_rules(&self) -> bool {
        let tip = self.tip.borrow();
        !Rules::match_config(tip.rules.as_ref(), &self.core.config())
            && self.core.commit.config_version() >= tip.rules_version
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

    fn enqueue(&self, frame: Frame) -> Ticket {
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
