//! Gives each write its place in the log, and answers it once that place has been applied.
//!
//! A write is sequenced when its method is called, not when its future is first polled. The
//! future may be dropped, and the write goes on.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::Partition;
use super::entry::{self, Command};
use super::handle::not_leader;
use super::producers::{InFlight, ProducerState, Step};
use super::validate::Prepared;
use crate::lifetime::{Marker, Rules};
use crate::model::{
    ApiError, Codec, ErrorCode, FormatLevel, LeaderEpoch, LogConfig, LogIndex, Offset, Producer,
};
use crate::record::{self, BatchBuilder};
use crate::replication::Group;
use crate::runtime::within;
use crate::storage::{Frame, FrameHeader};

/// The largest batch with markers that is still taken when the disk is nearly full.
const RESERVE_BATCH_BYTES: usize = 64 << 10;
/// For this long, what the last leader refused may still be on its way here.
const NEW_LEADER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Produced {
    pub base_offset: Offset,
    pub log_append_time: Option<i64>,
    pub log_start: Offset,
}

/// The state as it will be once every entry in flight is applied, as far as a write depends on it.
#[derive(Default)]
pub struct Sequencer {
    /// The leadership that the rest belongs to.
    epoch: Option<LeaderEpoch>,
    /// The uptime at which that began.
    since: Duration,
    pub producers: InFlight,
    rules: Option<Rules>,
    /// Of the metadata that the rules came from.
    rules_version: u64,
    format_level: FormatLevel,
    /// Counts changes of rule and of leader.
    pub generation: u64,
}

/// A place in the log, and the leadership under which it was given.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    epoch: LeaderEpoch,
    index: LogIndex,
    /// How many replicas must have it, where that is more than a majority.
    copies: usize,
}

impl Partition {
    pub fn produce(
        self: &Rc<Self>,
        prepared: Prepared,
    ) -> impl Future<Output = Result<Produced, ApiError>> + use<> {
        let stamped = prepared.batch.header.log_append_time;
        let answer = self.answer(self.sequence_batch(&prepared));
        let partition = self.clone();
        async move {
            let (base_offset, max_timestamp) = answer.await?;
            Ok(Produced {
                base_offset,
                log_append_time: stamped.then_some(max_timestamp),
                log_start: partition.marks().log_start,
            })
        }
    }

    /// As [`Self::produce`]. `REQUEST_TIMED_OUT` leaves open whether the batch is stored.
    pub fn produce_within(
        self: &Rc<Self>,
        prepared: Prepared,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Produced, ApiError>> + use<> {
        let (produced, partition) = (self.produce(prepared), self.clone());
        async move {
            let Some(timeout) = timeout else {
                return produced.await;
            };
            let outcome = within(partition.shared.scheduler(), timeout, produced).await;
            outcome.unwrap_or_else(|| {
                let (name, timeout_ms) = (&partition.name, timeout.as_millis());
                let message =
                    format!("{name} did not store the batch within {timeout_ms} ms, and may yet");
                Err(ApiError::new(ErrorCode::RequestTimedOut, message))
            })
        }
    }

    /// Waits until no write that was sequenced so far waits for the disk.
    pub fn drained(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        let (partition, index) = (self.clone(), self.log.accepted().index);
        async move {
            let log = &partition.log;
            let is_written = || log.durable().index >= index.min(log.accepted().index);
            let is_over = || (is_written() || log.failure().is_some()).then_some(());
            log.progress.until(is_over).await;
        }
    }

    /// Writes the broker's own keys and values as one atomic batch. Gives the first one's offset.
    pub fn append(
        self: &Rc<Self>,
        records: &[(Bytes, Option<Bytes>)],
        transaction: Option<Producer>,
    ) -> impl Future<Output = Result<Offset, ApiError>> + use<> {
        let (mut batch, now_ms) = (BatchBuilder::new(Codec::None), self.shared.now_ms());
        if let Some(producer) = transaction {
            batch.producer(producer, -1);
            batch.transactional();
        }
        for (key, value) in records {
            batch.push(now_ms, Some(key), value.as_deref(), &[]);
        }
        let sequenced = match records {
            [] => self
                .barrier()
                .map(|ticket| (ticket, (self.log.accepted().end_offset, now_ms))),
            _ => Prepared::own(batch.finish()).and_then(|batch| self.sequence_batch(&batch)),
        };
        let answer = self.answer(sequenced);
        async move { Ok(answer.await?.0) }
    }

    /// Lets the producer write here, until its transaction ends.
    pub fn begin_transaction(
        self: &Rc<Self>,
        producer: Producer,
        coordinator_epoch: i32,
    ) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let command = Command::BeginTransaction {
            producer,
            coordinator_epoch,
        };
        let frame = |header| entry::command_frame(header, &command);
        self.answer(self.sequence_step(producer, Step::Begin { coordinator_epoch }, 0, frame))
    }

    /// Writes the commit or abort record, unless it is there already.
    pub fn end_transaction(
        self: &Rc<Self>,
        producer: Producer,
        commit: bool,
        coordinator_epoch: i32,
    ) -> impl Future<Output = Result<(), ApiError>> + use<> {
        let now_ms = self.shared.now_ms();
        let control = record::transaction_end(producer, commit, coordinator_epoch, now_ms);
        self.answer(Prepared::own(Ok(control)).and_then(|control| {
            let frame = |header| entry::batch_frame(header, &control.batch, &[]);
            self.sequence_step(producer, Step::End { coordinator_epoch }, 1, frame)
        }))
    }

    /// `None` means the high watermark. Gives the new log start.
    pub fn delete_records(
        self: &Rc<Self>,
        before: Option<Offset>,
    ) -> impl Future<Output = Result<Offset, ApiError>> + use<> {
        let sequence = || {
            self.writing_epoch()?;
            let (name, marks) = (&self.name, self.marks());
            let before = before.unwrap_or(marks.high_watermark);
            if self.config().compact && !self.config().delete {
                let message = format!("the cleanup.policy of {name} does not include delete");
                return Err(ApiError::new(ErrorCode::PolicyViolation, message));
            }
            if !(Offset(0)..=marks.log_end).contains(&before) {
                let message = format!(
                    "offset {before} is not in {name}, which ends at {}",
                    marks.log_end
                );
                return Err(ApiError::new(ErrorCode::OffsetOutOfRange, message));
            }
            match before > self.state.borrow().lifetimes.floor() {
                true => self.sequence_command(&Command::DeleteRecords { before }),
                false => self.barrier(),
            }
        };
        let answer = self.answer(sequence().map(|ticket| (ticket, ())));
        let partition = self.clone();
        async move { answer.await.map(|()| partition.marks().log_start) }
    }

    /// Takes a new config. A change of rule is in the log when this returns, and has settled unless a transaction is open.
    pub(super) async fn configure(&self, config: Arc<LogConfig>) -> Result<(), ApiError> {
        self.log.set_segment_bytes(config.segment_bytes);
        let lag_ms = config.min_compaction_lag_ms;
        let has_longer_lag = self.config.replace(config).min_compaction_lag_ms < lag_ms;
        self.schedule.look_again();
        if has_longer_lag || self.has_stale_rules() {
            self.mature().await?;
            self.sequence_rules()?;
            self.applied(self.barrier()?).await?;
        }
        Ok(())
    }

    /// Whether this leader's log lacks the config's rules. An empty one gets them with its first batch.
    pub(super) fn has_stale_rules(&self) -> bool {
        self.writing_epoch().is_ok()
            && self.log.accepted().end_offset > Offset(0)
            && self.has_newer_rules()
    }

    /// A new leader may be behind with its metadata, and must not bring back an older rule.
    fn has_newer_rules(&self) -> bool {
        let sequencer = self.sequencer.borrow();
        !Rules::match_config(sequencer.rules.as_ref(), &self.config.borrow())
            && self.config_version() >= sequencer.rules_version
    }

    fn config_version(&self) -> u64 {
        self.group
            .as_ref()
            .map_or(0, |group| group.assignment_version())
    }

    pub(super) fn sequence_rules(&self) -> Result<(), ApiError> {
        self.writing_epoch()?;
        if self.has_newer_rules() {
            self.sequence_format_level()?;
            let (rules, version) = (Rules::of(&self.config.borrow()), self.config_version());
            self.sequence_command(&Command::SetRules {
                rules: rules.clone(),
                version,
            })?;
            let mut sequencer = self.sequencer.borrow_mut();
            (sequencer.rules, sequencer.rules_version) = (rules, version);
            sequencer.generation += 1;
        }
        Ok(())
    }

    /// Has the log follow the cluster's level. The levels differ only in what is done by key.
    fn sequence_format_level(&self) -> Result<(), ApiError> {
        let level = self.shared.store.format_level.get();
        if level > self.sequencer.borrow().format_level {
            self.sequence_command(&Command::RaiseFormatLevel { level })?;
            self.sequencer.borrow_mut().format_level = level;
        }
        Ok(())
    }

    /// The epoch in which this node takes writes. In a new one the sequencer starts from the
    /// applied state, since no write is in flight yet.
    pub(super) fn writing_epoch(&self) -> Result<LeaderEpoch, ApiError> {
        let epoch = self.epoch_by(Group::writing_epoch)?;
        let mut sequencer = self.sequencer.borrow_mut();
        if sequencer.epoch != Some(epoch) {
            let state = self.state.borrow();
            *sequencer = Sequencer {
                epoch: Some(epoch),
                since: self.shared.scheduler().uptime(),
                producers: InFlight::default(),
                rules: state.latest_rules.clone(),
                rules_version: state.rules_version,
                format_level: state.lifetimes.format_level(),
                generation: sequencer.generation + 1,
            };
        }
        Ok(epoch)
    }

    pub(super) async fn command(&self, command: Command) -> Result<(), ApiError> {
        self.applied(self.sequence_command(&command)?).await
    }

    /// Gives the batch's first offset and highest timestamp, or those of its earlier copy.
    fn sequence_batch(&self, prepared: &Prepared) -> Result<(Ticket, (Offset, i64)), ApiError> {
        let (batch, header) = (&prepared.batch, &prepared.batch.header);
        self.sequence_rules()?;
        if self.sequencer.borrow().rules.is_some()
            || prepared.markers().iter().any(Marker::is_about_key)
        {
            self.sequence_format_level()?;
        }
        let place = self.next_place(header.record_count as u32)?;
        let copies = self.copies_needed(ErrorCode::NotEnoughReplicas)?;
        let step = Step::Batch(header, place.base_offset);
        let mut producer = None;
        if let Some(sender) = header.producer() {
            let state = self.producer_state(sender.id)?;
            if let Some(first) = state.retried(header) {
                return Ok((
                    Ticket {
                        copies,
                        ..self.barrier()?
                    },
                    (first.base_offset, first.max_timestamp),
                ));
            }
            state.check(sender, step)?;
            if !state.has_sequence() {
                self.check_first(prepared)?;
            }
            producer = Some((sender, state));
        }
        prepared.check_at(place.base_offset, &self.name)?;
        self.check_room(prepared)?;
        if let Some((sender, state)) = producer {
            self.note_in_flight(sender, state, step, &place);
        }
        let ticket = self.enqueue(entry::batch_frame(place, batch, prepared.markers()));
        Ok((
            Ticket { copies, ..ticket },
            (place.base_offset, header.max_timestamp),
        ))
    }

    /// A producer that the partition does not know may start at any sequence, since it may have
    /// expired. It must not do so ahead of an earlier batch that is still to come.
    fn check_first(&self, prepared: &Prepared) -> Result<(), ApiError> {
        let (id, sequence) = (
            prepared.header().producer_id,
            prepared.header().base_sequence,
        );
        // That batch may be on its way back from the leader before this one.
        let is_new_leader = || {
            self.log.terms().len() > 1
                && self.shared.scheduler().uptime() < self.sequencer.borrow().since + NEW_LEADER
        };
        let code = match () {
            () if prepared.is_follower => ErrorCode::OutOfOrderSequenceNumber,
            () if sequence > 0 && is_new_leader() => ErrorCode::NotLeaderOrFollower,
            () => return Ok(()),
        };
        let message = format!("producer {id} sent sequence {sequence} ahead of an earlier batch");
        Err(ApiError::new(code, message))
    }

    /// `min.insync.replicas`, which as in Kafka asks for no more replicas than there are.
    fn copies_needed(&self, code: ErrorCode) -> Result<usize, ApiError> {
        let wanted = self.config.borrow().min_insync_replicas;
        let Some(group) = self.group.as_ref().filter(|_| wanted > 1) else {
            return Ok(0);
        };
        let (in_sync, voters) = group.in_sync_count();
        if in_sync < wanted.min(voters) {
            let message = format!(
                "{} has {in_sync} replica(s) in sync, and min.insync.replicas is {wanted}",
                self.name
            );
            return Err(ApiError::new(code, message));
        }
        Ok(wanted)
    }

    fn sequence_step(
        &self,
        producer: Producer,
        step: Step,
        offset_count: u32,
        frame: impl FnOnce(FrameHeader) -> Frame,
    ) -> Result<(Ticket, ()), ApiError> {
        let place = self.next_place(offset_count)?;
        let state = match step {
            // A transaction must always be able to end.
            Step::End { .. } => self.producer_state(producer.id).unwrap_or_default(),
            _ => self.producer_state(producer.id)?,
        };
        state.check(producer, step)?;
        if state.is_done(producer, step) {
            return Ok((self.barrier()?, ()));
        }
        self.note_in_flight(producer, state, step, &place);
        Ok((self.enqueue(frame(place)), ()))
    }

    fn sequence_command(&self, command: &Command) -> Result<Ticket, ApiError> {
        let frame = entry::command_frame(self.next_place(0)?, command);
        Ok(self.enqueue(frame))
    }

    fn enqueue(&self, frame: Frame) -> Ticket {
        let ticket = Ticket {
            epoch: frame.header.term,
            index: frame.header.index,
            copies: 0,
        };
        match &self.group {
            Some(group) => group.propose(&frame),
            None => self.log.append(frame),
        }
        ticket
    }

    fn next_place(&self, offset_count: u32) -> Result<FrameHeader, ApiError> {
        let tip = self.log.accepted();
        Ok(FrameHeader {
            index: tip.index.next(),
            term: self.writing_epoch()?,
            base_offset: tip.end_offset,
            offset_count,
            append_time_ms: self.clock().now_ms,
            max_timestamp: -1,
            ..FrameHeader::default()
        })
    }

    /// The place of the last write so far.
    fn barrier(&self) -> Result<Ticket, ApiError> {
        Ok(Ticket {
            epoch: self.writing_epoch()?,
            copies: 0,
            index: self.log.accepted().index,
        })
    }

    fn producer_state(&self, id: i64) -> Result<ProducerState, ApiError> {
        if let Some((state, _)) = self.sequencer.borrow().producers.get(&id) {
            return Ok(state.clone());
        }
        if let Some(state) = self.state.borrow().producers.by_id.get(&id) {
            return Ok(state.clone());
        }
        let (count, limit) = (&self.shared.producers, self.shared.max_producers);
        if count.get() >= limit {
            let message = format!(
                "the shard of {} has reached its limit of {limit} producers",
                self.name
            );
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        count.update(|count| count + 1);
        Ok(ProducerState::default())
    }

    fn note_in_flight(
        &self,
        producer: Producer,
        mut state: ProducerState,
        step: Step,
        place: &FrameHeader,
    ) {
        state.advance(producer, step, place.append_time_ms);
        let in_flight = &mut self.sequencer.borrow_mut().producers;
        in_flight.insert(producer.id, (state, place.index));
    }

    /// The reserve is for what frees space, and for the broker's own state.
    fn check_room(&self, prepared: &Prepared) -> Result<(), ApiError> {
        let size = prepared.stored_bytes();
        let may_free = !prepared.markers().is_empty() && size <= RESERVE_BATCH_BYTES;
        let (free, reserve) = (self.shared.store.free_bytes(), self.shared.min_free_bytes);
        let needed = match () {
            () if self.internal => 0,
            () if may_free => reserve / 2,
            () => reserve + size as u64,
        };
        if free < needed {
            let message = format!(
                "the disk of {} is nearly full: {free} bytes are free",
                self.name
            );
            return Err(ApiError::new(ErrorCode::KafkaStorageError, message));
        }
        if self.keys.is_state_too_large()
            && !self.internal
            && !prepared.markers().iter().any(Marker::is_purge)
        {
            let message = format!(
                "the ended records and aborted transactions of {} have used up their memory; \
                 purge its oldest records, shorten its retention, or raise --memory",
                self.name
            );
            return Err(ApiError::new(ErrorCode::PolicyViolation, message));
        }
        Ok(())
    }

    fn answer<T: 'static>(
        self: &Rc<Self>,
        sequenced: Result<(Ticket, T), ApiError>,
    ) -> impl Future<Output = Result<T, ApiError>> + use<T> {
        // Without a lease, a newer leader may have taken what would make the write valid.
        let sequenced = sequenced.map_err(|error| match error.code.is_retriable() {
            true => error,
            false => self.leader_epoch().err().unwrap_or(error),
        });
        let partition = self.clone();
        async move {
            let (ticket, value) = sequenced?;
            partition.applied(ticket).await.map(|()| value)
        }
    }

    async fn applied(&self, ticket: Ticket) -> Result<(), ApiError> {
        self.changed
            .until(|| self.outcome(ticket).transpose())
            .await
    }

    /// `None` while the write is still on its way. An error does not say that it was not stored.
    fn outcome(
        &self,
        Ticket {
            epoch,
            index,
            copies,
        }: Ticket,
    ) -> Result<Option<()>, ApiError> {
        let is_done = self.done.get() >= index;
        let Some(group) = &self.group else {
            return if is_done {
                Ok(Some(()))
            } else {
                self.check_alive().map(|()| None)
            };
        };
        // A write that was committed stands, whoever leads now.
        let stands = self.log.term_at(index) == Some(epoch) && group.committed() >= index;
        if stands && is_done && group.has_copies(index, copies) {
            return Ok(Some(()));
        }
        self.check_alive()?;
        match group.leads_in(epoch) {
            true if is_done => self
                .copies_needed(ErrorCode::NotEnoughReplicasAfterAppend)
                .map(|_| None),
            false if is_done || !stands => Err(not_leader()),
            _ => Ok(None),
        }
    }
}
