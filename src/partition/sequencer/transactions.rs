//! The producers as they will be once the entries in flight are applied, and their transactions' steps.

use std::rc::Rc;

use super::Sequencer;
use super::ticket::Ticket;
use crate::model::Producer;
use crate::partition::entry::{self, Command};
use crate::partition::state::{ProducerState, Step};
use crate::partition::{Prepared, WriteError};
use crate::record;
use crate::storage::{Frame, FrameHeader};

impl Sequencer {
    /// Lets the producer write here, until its transaction ends.
    pub fn begin_transaction(
        self: &Rc<Self>,
        producer: Producer,
        coordinator_epoch: i32,
    ) -> impl Future<Output = Result<(), WriteError>> + use<> {
        let command = Command::BeginTransaction {
            producer,
            coordinator_epoch,
        };
        self.answer_in_order(move |this| {
            let frame = |header| entry::command_frame(header, &command);
            this.sequence_step(producer, Step::Begin { coordinator_epoch }, 0, frame)
        })
    }

    /// Writes the commit or abort record, unless it is there already.
    pub fn end_transaction(
        self: &Rc<Self>,
        producer: Producer,
        commit: bool,
        coordinator_epoch: i32,
    ) -> impl Future<Output = Result<(), WriteError>> + use<> {
        let now_ms = self.core.shared.now_ms();
        let control = record::transaction_end(producer, commit, coordinator_epoch, now_ms);
        self.answer_in_order(move |this| {
            let control = Prepared::own(Ok(control))?;
            let frame = |header| entry::batch_frame(header, control.batch(), &[], &[]);
            this.sequence_step(producer, Step::End { coordinator_epoch }, 1, frame)
        })
    }

    fn sequence_step(
        &self,
        producer: Producer,
        step: Step,
        offset_count: u32,
        frame: impl FnOnce(FrameHeader) -> Frame,
    ) -> Result<Ticket, WriteError> {
        let place = self.next_place(offset_count)?;
        let state = match step {
            // A transaction must always be able to end.
            Step::End { .. } => self.producer_state(producer.id).unwrap_or_default(),
            _ => self.producer_state(producer.id)?,
        };
        state.check(producer, step)?;
        if state.is_done(producer, step) {
            return self.barrier();
        }
        self.note_in_flight(producer, state, step, &place);
        // Until it is applied the transaction counts as it did, which can only cause doubt.
        Ok(self.enqueue_known(frame(place)))
    }

    pub(super) fn producer_state(&self, id: i64) -> Result<ProducerState, WriteError> {
        self.forget_applied();
        if let Some((state, _)) = self.tip.borrow().producers.get(&id) {
            return Ok(state.clone());
        }
        if let Some(state) = self.reader.state().producers.by_id.get(&id) {
            return Ok(state.clone());
        }
        let (count, limit) = (&self.core.shared.producers, self.core.shared.max_producers);
        if count.get() >= limit {
            let name = self.core.name.clone();
            return Err(WriteError::TooManyProducers { name, limit });
        }
        count.update(|count| count + 1);
        Ok(ProducerState::default())
    }

    pub(super) fn note_in_flight(
        &self,
        producer: Producer,
        mut state: ProducerState,
        step: Step,
        place: &FrameHeader,
    ) {
        state.advance(producer, step, place.append_time_ms);
        let in_flight = &mut self.tip.borrow_mut().producers;
        in_flight.insert(producer.id, (state, place.index));
    }

    /// Lets go of the producers that have nothing in flight any more.
    pub fn forget_applied(&self) {
        let (tip, done) = (&mut *self.tip.borrow_mut(), self.reader.done());
        if std::mem::replace(&mut tip.forgotten_through, done) != done {
            tip.producers.retain(|_, (_, last)| *last > done);
            tip.in_flight.forget_through(done);
        }
    }
}
