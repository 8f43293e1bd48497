//! Lets tasks on one shard take turns at something that spans an `.await`.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use super::Signal;

/// First come, first served. It never crosses shards.
#[derive(Default)]
pub struct Turn {
    /// The holder's ticket, then those of the tasks that wait.
    queue: RefCell<VecDeque<u64>>,
    last_ticket: Cell<u64>,
    moved: Signal,
}

/// Gives the turn up when dropped.
pub struct TurnGuard<'a> {
    turn: &'a Turn,
    ticket: u64,
}

impl Turn {
    pub async fn take(&self) -> TurnGuard<'_> {
        let ticket = self.last_ticket.get() + 1;
        self.last_ticket.set(ticket);
        self.queue.borrow_mut().push_back(ticket);
        let guard = TurnGuard { turn: self, ticket };
        let is_first = || (self.queue.borrow().front() == Some(&ticket)).then_some(());
        self.moved.until(is_first).await;
        guard
    }
}

impl Drop for TurnGuard<'_> {
    fn drop(&mut self) {
        self.turn.queue.borrow_mut().retain(|t| *t != self.ticket);
        self.turn.moved.notify();
    }
}
