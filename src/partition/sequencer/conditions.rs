//! Judges a batch's conditions as if every record before it had been acknowledged.
//!
//! The key index has the settled records. A [`Forecast`] is given the rest: those behind an open
//! transaction from the log, those in flight from [`InFlight`](super::in_flight::InFlight), and
//! then the batch's own. So a condition waits for the disk only where the forecast is in doubt.

use super::Sequencer;
use super::in_flight::KnownBatch;
use super::line::Judged;
use super::produce::Admission;
use crate::lifetime::{
    Among, Arrival, Condition, Conflict, ConflictCause, Digest, EXPECT_KEY_LAST, Fate, Forecast,
    Keyed, Lifetimes, MAX_FORECAST_RECORDS, Marker, Newest, Slot, Subject, markers_of,
};
use crate::model::{Offset, Period};
use crate::partition::Prepared;
use crate::partition::entry::{Command, Entry};
use crate::partition::turns::FoldTurn;
use crate::record::Batch;
use crate::runtime::Pacer;
use crate::storage::{FrameHeader, Seek, StorageError};

/// A record, and its places in the forecast.
const BYTES_PER_RECORD: usize = 384;
const RECORDS_AT_ONCE: usize = 1024;

/// Each record that may stay, and whether it is sure to.
type Staying = Vec<(Keyed, bool)>;

struct Trial<'a> {
    sequencer: &'a Sequencer,
    turn: &'a FoldTurn<'a>,
    pacer: &'a mut Pacer,
    forecast: Forecast,
    /// The producer of the batch, if that is transactional.
    transaction: Option<i64>,
    /// Whether the batch will settle as soon as it is applied.
    is_prompt: bool,
    /// The last time for which the first offset after it was looked up, and that offset.
    horizon: Option<(i64, Offset)>,
}

impl Sequencer {
    /// Sequences a batch that has reached the front of the line.
    pub(super) async fn judge(&self, prepared: &Prepared, pacer: &mut Pacer) -> Judged {
        let conditions = &prepared.instructions().conditions;
        let _no_command = self.judging.lock().await;
        let mut has_waited = false;
        loop {
            let place = match self.admit(prepared)? {
                Admission::Retry(ticket, placed) => return Ok((ticket, Ok(placed))),
                Admission::New(place) => place,
            };
            let has_unknown = self.tip.borrow().in_flight.last_unknown() > self.reader.done();
            let is_large = prepared.header().record_count as usize > MAX_FORECAST_RECORDS;
            if conditions.is_empty() && (has_unknown || is_large) {
                let (ticket, placed) = self.append_at(place, prepared, Self::enqueue);
                return Ok((ticket, Ok(placed)));
            }
            if has_unknown {
                self.catch_up().await?;
                continue;
            }
            if !self.reader.state().lifetimes.indexes_keys()
                && conditions.iter().any(|it| it.subject == Subject::Key)
            {
                self.index_keys(EXPECT_KEY_LAST).await?;
                continue;
            }

            let (generation, was_calm) = (self.generation(), self.is_calm());
            let verdict = self.try_batch(prepared, &place.header, pacer).await;
            let verdict = verdict.map_err(|error| self.core.complain(error))?;
            self.writing_epoch()?;
            if generation != self.generation()
                || self.core.log.accepted().index.next() != place.header.index
            {
                continue;
            }
            let records = match verdict {
                Ok(records) => records,
                Err(Conflict {
                    cause: ConflictCause::InDoubt(_),
                    ..
                }) if !was_calm && !std::mem::replace(&mut has_waited, true) => {
                    self.catch_up().await?;
                    continue;
                }
                Err(conflict) => return Ok((self.barrier()?, Err(conflict))),
            };
            let memory = (self.core.shared.in_flight).try_reserve(size_of_val(&records[..]));
            let Some(_memory) = memory else {
                let (ticket, placed) = self.append_at(place, prepared, Self::enqueue);
                return Ok((ticket, Ok(placed)));
            };
            self.tip.borrow_mut().in_flight.note_batch(KnownBatch {
                place: place.header,
                transaction: transaction_of(prepared.batch()),
                records,
                instructions: prepared.shared_instructions(),
                _memory,
            });
            let (ticket, placed) = self.append_at(place, prepared, Self::enqueue_known);
            return Ok((ticket, Ok(placed)));
        }
    }

    fn is_calm(&self) -> bool {
        self.reader.done() == self.core.log.accepted().index
    }

    async fn try_batch(
        &self,
        prepared: &Prepared,
        place: &FrameHeader,
        pacer: &mut Pacer,
    ) -> Result<Result<Staying, Conflict>, StorageError> {
        let turn = self.core.turns.fold().await;
        self.core.check_open()?;
        self.forget_applied();
        let (batch, conditions) = (prepared.batch(), &prepared.instructions().conditions[..]);
        let count = batch.header.record_count as usize;
        let mut records = Vec::with_capacity(count);
        let shift = place.base_offset - batch.header.base_offset;
        let mut pieces = self.reader.pieces(batch, count * BYTES_PER_RECORD).await?;
        self.reader
            .classify(&mut pieces, pacer, |mut record| {
                record.offset = record.offset + shift;
                records.push(record);
            })
            .await?;
        if conditions.is_empty() {
            let staying = |record: Keyed| (record, record.first_group().is_none());
            return Ok(Ok(records.into_iter().map(staying).collect()));
        }

        let (forecast, has_open) = {
            let state = self.reader.state();
            let spans_keys = state.lifetimes.rules().is_some_and(|it| !it.keep.by.key);
            (
                Forecast::new(spans_keys, count),
                state.transactions.first_open().is_some(),
            )
        };
        let transaction = transaction_of(batch);
        let mut trial = Trial {
            sequencer: self,
            turn: &turn,
            pacer,
            forecast,
            transaction,
            is_prompt: !has_open && transaction.is_none(),
            horizon: None,
        };
        for condition in conditions {
            let record = records.get(condition.record as usize);
            record.map(|record| trial.forecast.watch(among(condition, record)));
        }
        for (group, _) in records.iter().filter_map(Keyed::first_group) {
            trial.forecast.watch(Among::List(group));
        }
        // It must not hold memory for one batch while it waits for memory for another.
        if self.reader.state().settled.index < self.reader.done() {
            drop(pieces);
            Box::pin(trial.foresee_unsettled()).await?;
        }
        trial.foresee_in_flight().await;
        let digests = trial.forecast.watched_digests().collect();
        self.settler
            .preload_newest(&turn, digests, trial.pacer)
            .await?;
        let verdict = trial.judge(&records, prepared, place).await;
        self.settler.finish_lookups(&turn).await?;
        verdict
    }
}

fn transaction_of(batch: &Batch) -> Option<i64> {
    (batch.header.transactional).then_some(batch.header.producer_id)
}

fn among(condition: &Condition, record: &Keyed) -> Among {
    let key = record.key.filter(|_| condition.subject == Subject::Key);
    key.map_or(Among::Partition, Among::List)
}

impl Trial<'_> {
    /// Reads back the entries that wait behind an open transaction.
    async fn foresee_unsettled(&mut self) -> Result<(), StorageError> {
        let Sequencer { core, reader, .. } = self.sequencer;
        let mut rest = reader.state().settled.index..reader.done();
        while !rest.is_empty() && !self.forecast.is_blind() {
            let frames = core
                .log
                .read(Seek::Index(rest.start.next()), usize::MAX)
                .await?;
            if frames.is_empty() {
                return Err(core.damaged("an entry that has not settled is missing"));
            }
            for frame in frames.take_while(|frame| frame.header.index <= rest.end) {
                rest.start = frame.header.index;
                match Entry::decode(&frame).map_err(|error| core.unreadable(error))? {
                    Entry::Command(Command::SetRules { .. }) => self.forecast.go_blind(),
                    Entry::Batch(batch, head)
                        if reader.state().is_committed_data(&batch.header) =>
                    {
                        self.foresee_batch(&frame.header, &batch, &head.markers)
                            .await?;
                    }
                    _ => {}
                }
                self.pacer.pace().await;
            }
        }
        Ok(())
    }

    async fn foresee_batch(
        &mut self,
        frame: &FrameHeader,
        batch: &Batch,
        markers: &[Marker],
    ) -> Result<(), StorageError> {
        let reader = &self.sequencer.reader;
        let is_open = reader.state().is_in_open_transaction(&batch.header);
        let counts = !is_open || transaction_of(batch) == self.transaction;
        let mut records = Vec::new();
        for piece in reader
            .pieces(batch, RECORDS_AT_ONCE * BYTES_PER_RECORD)
            .await?
        {
            let piece = &mut std::iter::once(piece);
            reader
                .classify(piece, self.pacer, |it| records.push(it))
                .await?;
            for record in records.drain(..) {
                let markers = markers_of(markers, (record.offset - frame.base_offset) as u32);
                let mut is_sure = counts;
                if let Some((group, _)) = record.first_group() {
                    is_sure &= self.forecast.watch(Among::List(group));
                    match self.first_copy(&record, markers, frame).await? {
                        Some(first) if !first.is_in_doubt => continue,
                        first => is_sure &= first.is_none(),
                    }
                }
                if reader.is_live(record.offset) || !markers.is_empty() {
                    (self.forecast).enter(&record, markers, foreign(frame, is_sure));
                }
            }
        }
        Ok(())
    }

    async fn foresee_in_flight(&mut self) {
        let mut last = self.sequencer.reader.done();
        loop {
            let mut count = 0;
            for batch in self.sequencer.tip.borrow().in_flight.after(last) {
                let is_foreign = batch
                    .transaction
                    .is_some_and(|it| Some(it) != self.transaction);
                self.is_prompt &= batch.transaction.is_none();
                let markers = batch
                    .instructions
                    .as_ref()
                    .map_or(&[][..], |it| &it.markers);
                for (record, is_sure) in &batch.records {
                    let own = markers_of(markers, (record.offset - batch.place.base_offset) as u32);
                    let arrival = foreign(&batch.place, *is_sure && !is_foreign);
                    self.forecast.enter(record, own, arrival);
                }
                (last, count) = (batch.place.index, count + batch.records.len());
                if count >= 16 * RECORDS_AT_ONCE {
                    break;
                }
            }
            if count < 16 * RECORDS_AT_ONCE {
                return;
            }
            self.pacer.pace().await;
        }
    }

    async fn judge(
        &mut self,
        records: &[Keyed],
        prepared: &Prepared,
        place: &FrameHeader,
    ) -> Result<Result<Staying, Conflict>, StorageError> {
        let mut conditions = &prepared.instructions().conditions[..];
        let mut staying = Vec::with_capacity(records.len());
        for (index, record) in (0..).zip(records) {
            let count = conditions
                .iter()
                .take_while(|it| it.record == index)
                .count();
            let own = conditions.split_off(..count).unwrap_or_default();
            for &condition in own {
                let among = among(&condition, record);
                let key = record.key.filter(|_| among != Among::Partition);
                let newest = self.newest(among, key).await?;
                let found = newest.map(|it| it.offset);
                let cause = match newest.is_some_and(|it| it.is_in_doubt) {
                    is_in_doubt if is_in_doubt || self.forecast.is_blind() => {
                        ConflictCause::InDoubt(found)
                    }
                    _ if found != condition.expected => ConflictCause::Found(found),
                    _ => continue,
                };
                return Ok(Err(Conflict { condition, cause }));
            }
            let markers = markers_of(prepared.markers(), index);
            let first = match record.first_group() {
                Some(_) => self.first_copy(record, markers, place).await?,
                None => None,
            };
            if let (Some(first), Some(&condition)) = (first, own.first()) {
                let cause = match first.is_in_doubt {
                    true => ConflictCause::InDoubt(Some(first.offset)),
                    false => ConflictCause::Duplicate(first.offset),
                };
                return Ok(Err(Conflict { condition, cause }));
            }
            if first.is_none_or(|first| first.is_in_doubt) {
                let arrival = Arrival {
                    append_ms: place.append_time_ms,
                    is_sure: first.is_none(),
                    is_own: true,
                    acts_at_once: first.is_none() && self.is_prompt,
                };
                self.forecast.enter(record, markers, arrival);
                staying.push((*record, first.is_none()));
            }
            if (index as usize + 1).is_multiple_of(RECORDS_AT_ONCE) {
                self.pacer.pace().await;
            }
        }
        Ok(Ok(staying))
    }

    /// The record for which `first` would drop this one.
    async fn first_copy(
        &mut self,
        record: &Keyed,
        markers: &[Marker],
        frame: &FrameHeader,
    ) -> Result<Option<Newest>, StorageError> {
        let is_command = markers.iter().any(|it| it.deletes_carrier(record.offset));
        let Some((group, window)) = record.first_group().filter(|_| !is_command) else {
            return Ok(None);
        };
        let key = record.key.filter(|_| !self.forecast.groups_span_keys());
        let newest = self.newest(Among::List(group), key).await?;
        let newest = newest.filter(|it| it.is_in_doubt || !it.is_tombstone);
        let (Some(first), Some(window)) = (newest, window) else {
            return Ok(newest);
        };
        let is_young = self.is_within(first, window, frame.append_time_ms).await?;
        Ok(newest.filter(|_| is_young))
    }

    async fn is_within(
        &mut self,
        record: Newest,
        window: Period,
        now_ms: i64,
    ) -> Result<bool, StorageError> {
        let time_ms = now_ms.saturating_sub(window.as_ms());
        if let Some(append_ms) = record.append_ms {
            return Ok(append_ms > time_ms);
        }
        let start = match self.horizon {
            Some((known_ms, start)) if known_ms == time_ms => start,
            _ => self.sequencer.core.log.offset_after_time(time_ms).await?,
        };
        self.horizon = Some((time_ms, start));
        Ok(record.offset >= start)
    }

    /// `key` is that of all the records in question, if they have one.
    async fn newest(
        &mut self,
        among: Among,
        key: Option<Digest>,
    ) -> Result<Option<Newest>, StorageError> {
        if let Some(newest) = self.forecast.newest(among) {
            return Ok(Some(newest));
        }
        let Sequencer {
            reader, settler, ..
        } = self.sequencer;
        let mut below = reader.state().settled.offset;
        loop {
            let slot = match among {
                Among::List(digest) => {
                    let newest = |it: &mut Lifetimes| it.newest_below(digest, &mut below);
                    settler.ask(self.turn, self.pacer, newest).await?
                }
                Among::Partition => {
                    let offset = Box::pin(reader.newest_committed_below(below)).await?;
                    offset.map(|offset| Slot::new(offset, false))
                }
            };
            let Some(slot) = slot else { return Ok(None) };
            let fate = match self.forecast.depends_on_record(key.is_some()) {
                true => Box::pin(self.fate_of_record(slot.offset())).await?,
                false => self.forecast.fate(slot.offset(), key),
            };
            below = match fate {
                Fate::EndsWithAll => return Ok(None),
                Fate::EndsWithKey if key.is_some() => return Ok(None),
                Fate::EndsWithKey | Fate::EndsAlone => slot.offset(),
                Fate::Lives | Fate::InDoubt => {
                    return Ok(Some(Newest {
                        offset: slot.offset(),
                        is_tombstone: slot.is_tombstone(),
                        append_ms: None,
                        is_in_doubt: fate == Fate::InDoubt,
                    }));
                }
            };
            self.pacer.pace().await;
        }
    }

    async fn fate_of_record(&mut self, offset: Offset) -> Result<Fate, StorageError> {
        let Sequencer {
            reader, settler, ..
        } = self.sequencer;
        let record = reader.classify_at(offset).await?;
        let fate = self.forecast.fate(offset, record.key);
        let Some((group, count, given)) = self
            .forecast
            .pushes_of(&record)
            .filter(|_| fate == Fate::Lives)
        else {
            return Ok(fate);
        };
        let staying = count.saturating_sub(given);
        let oldest = settler.ask(self.turn, self.pacer, |it| {
            it.oldest_of_newest(group, staying)
        });
        Ok(match oldest.await? {
            Some(oldest) if offset < oldest => Fate::InDoubt,
            _ => Fate::Lives,
        })
    }
}

fn foreign(frame: &FrameHeader, is_sure: bool) -> Arrival {
    Arrival {
        append_ms: frame.append_time_ms,
        is_sure,
        is_own: false,
        acts_at_once: false,
    }
}
