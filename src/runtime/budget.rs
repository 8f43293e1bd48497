//! A number of bytes that tasks on one shard reserve before they allocate.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

/// First come, first served, so a large reservation is never starved by small ones.
pub struct Budget {
    capacity: Cell<usize>,
    used: Cell<usize>,
    queue: RefCell<BTreeMap<u64, Waker>>,
    last_ticket: Cell<u64>,
}

/// Gives its bytes back when dropped.
pub struct Reservation {
    budget: Rc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(capacity: usize) -> Rc<Self> {
        Rc::new(Self {
            capacity: Cell::new(capacity),
            used: Cell::new(0),
            queue: RefCell::default(),
            last_ticket: Cell::new(0),
        })
    }

    pub fn capacity(&self) -> usize {
        self.capacity.get()
    }

    /// What is reserved already stays so.
    pub fn shrink_to(&self, capacity: usize) {
        self.capacity.update(|old| old.min(capacity));
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// Whether a task waits for room.
    pub fn is_contended(&self) -> bool {
        !self.queue.borrow().is_empty()
    }

    /// Reserves `bytes` if they are free and nobody waits.
    pub fn try_reserve(self: &Rc<Self>, bytes: usize) -> Option<Reservation> {
        (!self.is_contended()).then(|| self.take(bytes)).flatten()
    }

    /// Waits for `bytes`. More than the capacity is granted once nothing else is reserved.
    pub async fn reserve(self: &Rc<Self>, bytes: usize) -> Reservation {
        if let Some(reservation) = self.try_reserve(bytes) {
            return reservation;
        }
        let ticket = self.last_ticket.get() + 1;
        self.last_ticket.set(ticket);
        let _place = Place {
            budget: self,
            ticket,
        };
        poll_fn(|cx| {
            let mut queue = self.queue.borrow_mut();
            queue.insert(ticket, cx.waker().clone());
            let is_first = queue.keys().next() == Some(&ticket);
            let taken = is_first.then(|| self.take(bytes)).flatten();
            taken.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Counts `bytes` that are allocated already, even past the capacity.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Reservation {
        self.used.set(self.used.get() + bytes);
        Reservation {
            budget: self.clone(),
            bytes,
        }
    }

    fn take(self: &Rc<Self>, bytes: usize) -> Option<Reservation> {
        let used = self.used.get();
        (used == 0 || used + bytes <= self.capacity()).then(|| self.charge(bytes))
    }

    fn wake_first(&self) {
        if let Some(waker) = self.queue.borrow().values().next() {
            waker.wake_by_ref();
        }
    }
}

impl Reservation {
    pub fn budget(&self) -> &Rc<Budget> {
        &self.budget
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Sets the reservation to what was really allocated, even past the capacity.
    pub fn resize(&mut self, bytes: usize) {
        let budget = &self.budget;
        budget.used.set(budget.used.get() - self.bytes + bytes);
        if bytes < std::mem::replace(&mut self.bytes, bytes) {
            budget.wake_first();
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

struct Place<'a> {
    budget: &'a Budget,
    ticket: u64,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.budget.queue.borrow_mut().remove(&self.ticket);
        self.budget.wake_first();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_small_reservation_waits_behind_a_large_one_until_that_gives_up() {
        let budget = Budget::new(10);
        let _held = budget.try_reserve(6).unwrap();
        let mut large = Box::pin(budget.reserve(8));
        let mut small = Box::pin(budget.reserve(1));
        assert!((&mut large).now_or_never().is_none());
        assert!((&mut small).now_or_never().is_none());
        drop(large);
        assert_eq!(small.now_or_never().map(|r| r.bytes()), Some(1));
        assert_eq!((budget.used(), budget.is_contended()), (6, false));
    }

    #[test]
    fn more_than_the_capacity_is_granted_alone() {
        let budget = Budget::new(10);
        let held = budget.try_reserve(1).unwrap();
        let mut huge = Box::pin(budget.reserve(50));
        assert!((&mut huge).now_or_never().is_none());
        drop(held);
        let mut huge = huge.now_or_never().unwrap();
        assert!(budget.try_reserve(1).is_none());
        huge.resize(9);
        assert!(budget.try_reserve(1).is_some());
    }
}
