//! Waiting for what may take too long, or would block the shard.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::or;
use futures_util::FutureExt;

use super::Scheduler;
use super::launch::is_shard_thread;

/// Gives `None`, and drops `work`, once `limit` has passed.
pub async fn within<T>(
    scheduler: &Rc<dyn Scheduler>,
    limit: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    or(work.map(Some), scheduler.sleep(limit).map(|()| None)).await
}

/// Runs a rare blocking call on a thread of its own. glommio's one blocking thread is for the
/// logs, which must not wait behind a name server.
///
/// A thread that is no shard's, such as the simulation's, makes the call itself.
pub async fn off_shard<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    if !is_shard_thread() {
        return work();
    }
    let (done, outcome) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(work())))?;
    outcome.await.map_err(io::Error::other)?
}
