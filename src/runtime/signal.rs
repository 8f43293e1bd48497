//! Tells tasks on one shard that something has changed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// Wakes every task that waits on it.
#[derive(Default)]
pub struct Signal {
    waiters: RefCell<BTreeMap<u64, Waker>>,
    last_ticket: Cell<u64>,
}

impl Signal {
    pub fn notify(&self) {
        for (_, waker) in self.waiters.take() {
            waker.wake();
        }
    }

    /// Waits until `check` gives a value. It is asked at once and after each notification.
    /// Dropping the future leaves nothing behind.
    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let ticket = self.last_ticket.get() + 1;
        self.last_ticket.set(ticket);
        let waiter = Waiter {
            signal: self,
            ticket,
        };
        poll_fn(|cx| match check() {
            Some(value) => Poll::Ready(value),
            None => {
                waiter.register(cx.waker());
                Poll::Pending
            }
        })
        .await
    }
}

struct Waiter<'a> {
    signal: &'a Signal,
    ticket: u64,
}

impl Waiter<'_> {
    fn register(&self, waker: &Waker) {
        let mut waiters = self.signal.waiters.borrow_mut();
        let known = waiters.entry(self.ticket);
        known.or_insert_with(|| waker.clone()).clone_from(waker);
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.signal.waiters.borrow_mut().remove(&self.ticket);
    }
}
