//! Calls on a shard that has no executor of its own, as in the simulation.

use std::future::{pending, ready};

use futures_channel::oneshot;
use futures_lite::future::or;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::Scheduler;

/// Polls `work` at once, and leaves the rest to a task that ends when the answer is dropped.
pub(super) fn start<R: 'static>(
    scheduler: &dyn Scheduler,
    work: impl Future<Output = R> + 'static,
) -> LocalBoxFuture<'static, R> {
    let mut work = Box::pin(work);
    if let Some(value) = (&mut work).now_or_never() {
        return Box::pin(ready(value));
    }
    let (mut done, answer) = oneshot::channel();
    scheduler.spawn(Box::pin(async move {
        if let Some(value) = or(done.cancellation().map(|()| None), work.map(Some)).await {
            done.send(value).ok();
        }
    }));
    Box::pin(async {
        match answer.await {
            Ok(value) => value,
            // The task was dropped with its process, and a dead shard answers nothing.
            Err(oneshot::Canceled) => pending().await,
        }
    })
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::rc::Rc;
    use std::time::Duration;

    use crate::runtime::{Shard, off_shard};
    use crate::testing::simulation::{Process, World};

    type Seen = RefCell<Vec<u64>>;

    #[test]
    fn a_call_starts_at_once_goes_on_unpolled_and_ends_when_dropped() {
        let world = World::new(1);
        let shard = Shard::alone(Process::start(&world));
        let seen = Rc::new(Seen::default());
        shard.provide(seen.clone());
        let call = |n| {
            shard.call(shard.id(), move |shard: Rc<Shard>| async move {
                shard.service::<Seen>().borrow_mut().push(n);
                shard.scheduler().sleep(Duration::from_secs(10)).await;
                shard.service::<Seen>().borrow_mut().push(n + 1);
                n
            })
        };
        let (kept, dropped) = (call(10), call(20));
        assert_eq!(*seen.borrow(), [10, 20]);
        drop(dropped);
        world.block_on(async {
            shard.scheduler().sleep(Duration::from_secs(20)).await;
            assert_eq!(*seen.borrow(), [10, 20, 11]);
            assert_eq!(kept.await, 10);
            let thread = off_shard(|| Ok(std::thread::current().id())).await;
            assert_eq!(thread.unwrap(), std::thread::current().id());
            shard.gather_metrics().await;
        });
        shard.dismantle();
        assert_eq!((Rc::strong_count(&shard), Rc::strong_count(&seen)), (1, 1));
    }
}
