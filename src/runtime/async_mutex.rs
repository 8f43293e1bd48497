//! Lets tasks on one shard take turns at something that spans an `.await`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// First come, first served. It never crosses shards.
#[derive(Default)]
pub struct AsyncMutex {
    holder: Cell<Option<u64>>,
    /// The tasks that wait, by ticket.
    queue: RefCell<BTreeMap<u64, Waker>>,
    last_ticket: Cell<u64>,
}

/// Gives the turn up when dropped.
pub struct AsyncMutexGuard<'a> {
    turn: &'a AsyncMutex,
    ticket: u64,
}

impl AsyncMutex {
    pub async fn lock(&self) -> AsyncMutexGuard<'_> {
        let ticket = self.last_ticket.get() + 1;
        self.last_ticket.set(ticket);
        self.holder.set(self.holder.get().or(Some(ticket)));
        let guard = AsyncMutexGuard { turn: self, ticket };
        poll_fn(|cx| {
            if self.holder.get() == Some(ticket) {
                return Poll::Ready(());
            }
            self.queue.borrow_mut().insert(ticket, cx.waker().clone());
            Poll::Pending
        })
        .await;
        guard
    }
}

impl Drop for AsyncMutexGuard<'_> {
    fn drop(&mut self) {
        let mut queue = self.turn.queue.borrow_mut();
        if self.turn.holder.get() != Some(self.ticket) {
            queue.remove(&self.ticket);
            return;
        }
        let next = queue.pop_first();
        drop(queue);
        self.turn.holder.set(next.as_ref().map(|next| next.0));
        if let Some((_, waker)) = next {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::{block_on, yield_now};
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;
    use crate::runtime::Budget;

    /// How often a thousand tasks are polled, each of which waits for what `take` gives.
    fn polls<G>(take: impl AsyncFn() -> G) -> usize {
        let (polls, order) = (Cell::new(0), RefCell::new(Vec::new()));
        block_on(join_all((0..1000).map(async |n| {
            let mut taking = pin!(take());
            let counted = poll_fn(|cx| {
                polls.set(polls.get() + 1);
                taking.as_mut().poll(cx)
            });
            let _held = counted.await;
            order.borrow_mut().push(n);
            yield_now().await;
        })));
        assert!(order.borrow().is_sorted());
        polls.get()
    }

    #[test]
    fn a_waiter_is_woken_only_when_it_is_next() {
        let (turn, budget) = (AsyncMutex::default(), Budget::new(1));
        assert!(polls(async || turn.lock().await) <= 2000);
        assert!(polls(async || budget.reserve(1).await) <= 3000);
    }

    #[test]
    fn a_waiter_that_gives_up_passes_its_turn_on() {
        let turn = AsyncMutex::default();
        let held = turn.lock().now_or_never();
        let [mut second, mut third, mut fourth] = [(); 3].map(|()| Box::pin(turn.lock()));
        for waiter in [&mut second, &mut third, &mut fourth] {
            assert!(waiter.now_or_never().is_none());
        }
        drop((third, held));
        assert!((&mut fourth).now_or_never().is_none());
        drop(second);
        assert!(fourth.now_or_never().is_some());
    }
}
