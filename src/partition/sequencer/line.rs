//! Keeps writes in order while one of them waits: to be judged, or for an expiry that is overdue.
//!
//! The line is empty on a topic that uses neither, and a write then takes its place at once.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::ready;
use std::rc::Rc;

use futures_channel::oneshot;
use futures_util::FutureExt;
use futures_util::future::Either;

use super::Sequencer;
use super::produce::Placed;
use super::ticket::Ticket;
use crate::lifetime::Conflict;
use crate::partition::{Prepared, Unavailable, WriteError};

/// A conflict is told only once what it found is committed.
pub(super) type Judged = Result<(Ticket, Result<Placed, Conflict>), WriteError>;

enum Waiting {
    Batch(Prepared, oneshot::Sender<Judged>),
    Other(Box<dyn FnOnce(&Sequencer)>),
}

#[derive(Default)]
pub(super) struct Line {
    waiting: RefCell<VecDeque<Waiting>>,
    /// Whether a task is working through it.
    is_moving: Cell<bool>,
}

impl Sequencer {
    #[inline]
    pub(super) fn must_queue(&self, prepared: &Prepared) -> bool {
        self.line.is_moving.get()
            || !prepared.instructions().conditions.is_empty()
            || self.may_meet_expired()
    }

    /// Whether `first` could drop a record for one that should have expired.
    #[inline]
    fn may_meet_expired(&self) -> bool {
        self.reader.is_expiry_overdue()
            && (self.core.config().keep.as_ref()).is_some_and(|keep| keep.has_first())
    }

    pub(super) fn queue_batch(
        self: &Rc<Self>,
        prepared: Prepared,
    ) -> impl Future<Output = Result<Placed, WriteError>> + use<> {
        let (sender, judged) = oneshot::channel();
        self.join_line(Waiting::Batch(prepared, sender));
        let this = self.clone();
        async move {
            let judged = judged.await.map_err(|_| Unavailable::NotLeader)?;
            let outcome = this.answer(judged).await?;
            Ok(outcome.inspect_err(|_| this.core.shared.conflicts.add(1))?)
        }
    }

    /// Runs `step` after the writes that were asked for so far, which is now unless some are in line.
    pub(super) fn in_order<T: 'static, F: FnOnce(&Self) -> Result<T, WriteError> + 'static>(
        self: &Rc<Self>,
        step: F,
    ) -> impl Future<Output = Result<T, WriteError>> + use<T, F> {
        if !self.line.is_moving.get() {
            return Either::Left(ready(step(self)));
        }
        let (sender, outcome) = oneshot::channel();
        self.join_line(Waiting::Other(Box::new(|this| {
            drop(sender.send(step(this)))
        })));
        Either::Right(outcome.map(|outcome| outcome.map_err(|_| Unavailable::NotLeader)?))
    }

    pub(super) fn answer_in_order<F: FnOnce(&Self) -> Result<Ticket, WriteError> + 'static>(
        self: &Rc<Self>,
        sequence: F,
    ) -> impl Future<Output = Result<(), WriteError>> + use<F> {
        let ticket = self.in_order(|this| this.vouch(sequence(this)));
        let this = self.clone();
        async move { this.applied(ticket.await?).await }
    }

    fn join_line(self: &Rc<Self>, write: Waiting) {
        self.line.waiting.borrow_mut().push_back(write);
        if !self.line.is_moving.replace(true) {
            self.core.spawn(self.clone().move_line());
        }
    }

    async fn move_line(self: Rc<Self>) {
        let mut pacer = self.core.pacer();
        let next = || self.line.waiting.borrow_mut().pop_front();
        while let Some(write) = next() {
            match write {
                Waiting::Other(step) => step(&self),
                Waiting::Batch(prepared, sender) => {
                    let is_conditional = !prepared.instructions().conditions.is_empty();
                    if is_conditional || self.may_meet_expired() {
                        while self.writing_epoch().is_ok() && !self.reader.await_expiry().await {}
                    }
                    sender.send(self.judge(&prepared, &mut pacer).await).ok();
                }
            }
            pacer.pace().await;
        }
        self.line.is_moving.set(false);
    }
}
