//! One key of one partition: reading its records, and forgetting them.
//!
//! The key index gives their offsets, with the turn to fold. They are read, or logged as ended,
//! without it.

use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::WriteError;
use super::core::Core;
use super::entry::Command;
use super::reader::Reader;
use super::sequencer::Sequencer;
use super::settler::Settler;
use crate::lifetime::{Digest, Lifetimes, OffsetSet};
use crate::model::{LogIndex, Offset};
use crate::record::OwnedRecord;
use crate::runtime::within;
use crate::storage::StorageError;

const FEATURE: &str = "A request about one key";
/// Bounds an entry's size. Tests stop far more often.
const ENDED_PER_COMMAND: usize = if cfg!(test) { 7 } else { 1 << 16 };

/// This and the two answers are sent between nodes, so their fields are a format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyQuery {
    pub key: Vec<u8>,
    pub from: Offset,
    /// Only so many of the newest.
    pub last: Option<u64>,
    pub max_records: usize,
    /// It stops after the record that passes this.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyRecords {
    pub records: Vec<OwnedRecord>,
    /// The key's newest live record, whether it was asked for or not.
    pub newest: Option<Offset>,
    /// Where to go on, if more was asked for than there was room for.
    pub next: Option<Offset>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forgotten {
    pub ended_records: u64,
    /// No record of the key lives below this.
    pub below: Offset,
}

pub struct Keys {
    pub core: Rc<Core>,
    pub reader: Reader,
    pub sequencer: Rc<Sequencer>,
    pub settler: Rc<Settler>,
}

impl Keys {
    /// Has the partition index its keys. `None` if it has no record to index.
    async fn digest_of(&self, key: &[u8]) -> Result<Option<Digest>, WriteError> {
        self.reader.require_expiry().await?;
        if self.reader.marks().log_end == Offset(0) {
            return Ok(None);
        }
        self.sequencer.index_keys(FEATURE).await?;
        Ok(Some(self.reader.state().lifetimes.seed().of_key(key)))
    }

    pub async fn read(&self, query: &KeyQuery) -> Result<KeyRecords, WriteError> {
        let Some(digest) = self.digest_of(&query.key).await? else {
            return Ok(KeyRecords::default());
        };
        let found = self.read_list(digest, query).await;
        let found = found.map_err(|error| self.core.complain(error))?;
        self.reader.leader_epoch()?;
        Ok(found)
    }

    async fn read_list(
        &self,
        digest: Digest,
        query: &KeyQuery,
    ) -> Result<KeyRecords, StorageError> {
        let (turn, mut pacer) = (self.core.turns.fold().await, self.core.pacer());
        self.core.check_open()?;
        self.settler
            .preload(&turn, vec![digest], &mut pacer)
            .await?;
        let end = self.reader.state().settled.offset;
        let (mut below, mut newest, mut count) = (end, None, 0);
        while count < query.last.unwrap_or(0).max(1) && (count == 0 || below > query.from) {
            let question = |it: &mut Lifetimes| it.newest_below(digest, &mut below);
            let Some(slot) = self.settler.ask(&turn, &mut pacer, question).await? else {
                break;
            };
            (below, newest, count) = (slot.offset(), newest.or(Some(slot.offset())), count + 1);
            pacer.pace().await;
        }
        let start = match query.last {
            None => query.from,
            Some(0) => end,
            Some(_) => query.from.max(below),
        };
        let mut rest = start.clamp(Offset(0), end)..end;
        let wanted = (&mut rest, query.max_records);
        let offsets = self
            .settler
            .gather(&turn, digest, wanted, &mut pacer)
            .await?;
        drop(turn);

        let mut found = KeyRecords {
            records: Vec::new(),
            newest,
            next: (!rest.is_empty()).then_some(rest.start),
        };
        let mut size_bytes = 0;
        self.reader
            .visit_each(&offsets, |_, record| {
                if size_bytes >= query.max_bytes {
                    found.next = Some(record.offset);
                    return false;
                }
                let record = OwnedRecord::from(record);
                size_bytes += record.size_bytes();
                found.records.push(record);
                true
            })
            .await?;
        Ok(found)
    }

    /// Ends every record of the key that was stored before the call, oldest first.
    pub async fn forget(&self, key: &[u8], timeout: Duration) -> Result<Forgotten, WriteError> {
        self.sequencer.require_second_format(FEATURE)?;
        self.sequencer.catch_up().await?;
        self.await_settled(timeout).await?;
        let Some(digest) = self.digest_of(key).await? else {
            return Ok(Forgotten::default());
        };
        // From here on the index lists aborted records.
        self.sequencer.follow_format_level().await?;
        self.await_settled(timeout).await?;
        let (generation, mut pacer) = (self.sequencer.generation(), self.core.pacer());
        let below = self.reader.state().settled.offset;
        let mut ended_records = 0;
        for list in self.settler.lists_of_key(digest) {
            let mut rest = Offset(0)..below;
            while !rest.is_empty() {
                let turn = self.core.turns.fold().await;
                let wanted = (&mut rest, ENDED_PER_COMMAND);
                let found = self.settler.gather(&turn, list, wanted, &mut pacer).await;
                drop(turn);
                let mut ended = OffsetSet::default();
                for offset in found.map_err(|error| self.core.complain(error))? {
                    ended_records += u64::from(ended.insert(offset));
                }
                if !ended.is_empty() {
                    ended.shrink();
                    self.sequencer
                        .command_in(generation, Command::Forget(ended))
                        .await?;
                }
            }
        }
        self.reader.leader_epoch()?;
        Ok(Forgotten {
            ended_records,
            below,
        })
    }

    async fn await_settled(&self, timeout: Duration) -> Result<(), WriteError> {
        let goal = self.reader.done();
        let outcome = || match self.sequencer.writing_epoch() {
            Ok(_) => (self.reader.state().settled.index >= goal).then_some(Ok(())),
            Err(error) => Some(Err(error.into())),
        };
        let settled = within(
            self.core.scheduler(),
            timeout,
            self.core.changed.until(outcome),
        );
        settled.await.unwrap_or_else(|| {
            let producer_id = self
                .reader
                .state()
                .transactions
                .oldest_producer()
                .unwrap_or(-1);
            let name = self.core.name.clone();
            Err(WriteError::HeldBack { name, producer_id })
        })
    }

    /// Has every replica sweep what has ended below an offset. Gives the entry that tells them.
    pub async fn erase(&self, below: Offset) -> Result<LogIndex, WriteError> {
        self.sequencer.require_second_format(FEATURE)?;
        if below <= Offset(0) {
            return Ok(LogIndex(0));
        }
        let generation = self.sequencer.generation();
        self.sequencer
            .command_in(generation, Command::Erase { below })
            .await
    }
}
