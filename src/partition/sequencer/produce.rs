//! Admits a batch: its producer's sequence, its markers' offsets, and the room that it needs.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::Either;

use super::Sequencer;
use super::ticket::Ticket;
use crate::lifetime::Marker;
use crate::model::{Codec, Offset, Producer};
use crate::partition::error::ProducerFault;
use crate::partition::state::{ProducerState, Step};
use crate::partition::{Prepared, WriteError, entry};
use crate::record::BatchBuilder;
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

/// A batch's first offset and highest timestamp.
pub(super) type Placed = (Offset, i64);

#[expect(
    clippy::large_enum_variant,
    reason = "it lives for one call, and a box would cost each batch an allocation"
)]
pub(super) enum Admission {
    /// It is in the log already.
    Retry(Ticket, Placed),
    New(Place),
}

/// Where a batch goes, as long as no other entry comes first.
pub(super) struct Place {
    pub header: FrameHeader,
    copies: usize,
    producer: Option<(Producer, ProducerState)>,
}

impl Sequencer {
    /// A timeout leaves open whether the batch is stored.
    pub fn produce(
        self: &Rc<Self>,
        prepared: Prepared,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<Produced, WriteError>> + use<> {
        let stamped = prepared.header().log_append_time;
        let answer = match self.must_queue(&prepared) {
            false => Either::Left(self.answer(self.sequence_batch(&prepared))),
            true => Either::Right(Box::pin(self.queue_batch(prepared))),
        };
        let this = self.clone();
        async move {
            let (base_offset, max_timestamp) = match timeout {
                None => answer.await?,
                Some(timeout) => {
                    let outcome = within(this.core.scheduler(), timeout, answer).await;
                    outcome.ok_or_else(|| WriteError::TimedOut {
                        name: this.core.name.clone(),
                        timeout,
                    })??
                }
            };
            Ok(Produced {
                base_offset,
                log_append_time: stamped.then_some(max_timestamp),
                log_start: this.reader.marks().log_start,
            })
        }
    }

    /// Writes the broker's own keys and values as one atomic batch. Gives the first one's offset.
    pub fn append(
        self: &Rc<Self>,
        records: &[(Bytes, Option<Bytes>)],
        transaction: Option<Producer>,
    ) -> impl Future<Output = Result<Offset, WriteError>> + use<> {
        let (mut batch, now_ms) = (BatchBuilder::new(Codec::None), self.core.shared.now_ms());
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
                .map(|ticket| (ticket, (self.core.log.accepted().end_offset, now_ms))),
            _ => Prepared::own(batch.finish()).and_then(|batch| self.sequence_batch(&batch)),
        };
        let answer = self.answer(sequenced);
        async move { Ok(answer.await?.0) }
    }

    fn sequence_batch(&self, prepared: &Prepared) -> Result<(Ticket, Placed), WriteError> {
        Ok(match self.admit(prepared)? {
            Admission::Retry(ticket, placed) => (ticket, placed),
            Admission::New(place) => self.append_at(place, prepared, Self::enqueue),
        })
    }

    /// Checks all but its conditions.
    pub(super) fn admit(&self, prepared: &Prepared) -> Result<Admission, WriteError> {
        let (header, instructions) = (prepared.header(), prepared.instructions());
        self.sequence_rules()?;
        if !instructions.ttls.is_empty() {
            self.require_second_format("whittle.ttl")?;
        }
        if self.tip.borrow().rules.is_some() || prepared.markers().iter().any(Marker::is_about_key)
        {
            self.sequence_format_level()?;
        }
        let place = self.next_place(header.record_count as u32)?;
        let copies = self.copies_needed(false)?;
        let step = Step::Batch(header, place.base_offset);
        let mut producer = None;
        if let Some(sender) = header.producer() {
            let state = self.producer_state(sender.id)?;
            if let Some(first) = state.retried(header) {
                let ticket = self.barrier()?;
                let answer = (first.base_offset, first.max_timestamp);
                return Ok(Admission::Retry(Ticket { copies, ..ticket }, answer));
            }
            state.check(sender, step)?;
            if !state.has_sequence() {
                self.check_first(sender, prepared)?;
            }
            producer = Some((sender, state));
        }
        prepared.check_at(place.base_offset, &self.core.name)?;
        self.check_room(prepared)?;
        Ok(Admission::New(Place {
            header: place,
            copies,
            producer,
        }))
    }

    pub(super) fn append_at(
        &self,
        Place {
            header: place,
            copies,
            producer,
        }: Place,
        prepared: &Prepared,
        enqueue: fn(&Self, Frame) -> Ticket,
    ) -> (Ticket, Placed) {
        let (batch, found) = (prepared.batch(), prepared.instructions());
        if let Some((sender, state)) = producer {
            let step = Step::Batch(&batch.header, place.base_offset);
            self.note_in_flight(sender, state, step, &place);
        }
        let ticket = enqueue(
            self,
            entry::batch_frame(place, batch, &found.markers, &found.ttls),
        );
        let placed = (place.base_offset, batch.header.max_timestamp);
        (Ticket { copies, ..ticket }, placed)
    }

    /// A producer that the partition does not know may start at any sequence, since it may have
    /// expired. It must not do so ahead of an earlier batch that is still to come.
    fn check_first(&self, producer: Producer, prepared: &Prepared) -> Result<(), WriteError> {
        let sent = prepared.header().base_sequence;
        let is_new_leader = || {
            self.core.log.terms().len() > 1
                && self.core.uptime() < self.tip.borrow().since + NEW_LEADER
        };
        let may_arrive = match () {
            () if prepared.is_follower => false,
            () if sent > 0 && is_new_leader() => true,
            () => return Ok(()),
        };
        let fault = ProducerFault::Overtakes { sent, may_arrive };
        Err(WriteError::Producer { producer, fault })
    }

    /// The reserve is for what frees space, and for the broker's own state.
    fn check_room(&self, prepared: &Prepared) -> Result<(), WriteError> {
        let (markers, size) = (prepared.markers(), prepared.stored_bytes());
        let may_free = !markers.is_empty() && size <= RESERVE_BATCH_BYTES;
        self.check_room_for(size, may_free, markers.iter().any(Marker::is_purge))
    }

    pub(super) fn check_room_for(
        &self,
        size: usize,
        may_free: bool,
        is_purge: bool,
    ) -> Result<(), WriteError> {
        let core = &self.core;
        let (free_bytes, reserve) = (core.shared.store.free_bytes(), core.shared.min_free_bytes);
        let needed = match () {
            () if core.is_internal => 0,
            () if may_free => reserve / 2,
            () => reserve + size as u64,
        };
        if free_bytes < needed {
            let name = core.name.clone();
            return Err(WriteError::DiskFull { name, free_bytes });
        }
        if self.keys.is_state_too_large() && !core.is_internal && !is_purge {
            return Err(WriteError::StateTooLarge(core.name.clone()));
        }
        Ok(())
    }
}
