//! Writes a connection's answers in the order of its requests, as many at once as are ready.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_lite::FutureExt as _;
use futures_util::future::LocalBoxFuture;
use smallvec::SmallVec;

use super::connection::Connection;
use super::memory::OversizePermit;
use super::slow_clients::Progress;
use super::transport::{Close, Stream};
use crate::kafka::Server;
use crate::kafka::wire::reply::Reply;
use crate::runtime::{Pacer, Reservation, Signal};

/// How many Produce requests of one connection may be under way.
const MAX_PIPELINED: usize = 128;
/// The kernel's limit on the slices of one write.
const MAX_SLICES: usize = 1024;
/// The kernel copies a write before it returns, and the shard does nothing else meanwhile.
const MAX_WRITE_BYTES: usize = 256 << 10;

/// Resolves to a request's answer, or to none if it asked for none.
pub type Answer = LocalBoxFuture<'static, Result<Option<Reply>, Close>>;

#[derive(Default)]
pub struct ResponseWriter {
    answers: RefCell<VecDeque<Answer>>,
    /// Requests whose answers have not been written in full.
    unwritten: Cell<usize>,
    written: Signal,
}

/// Answers that go out together.
#[derive(Default)]
struct Batch {
    chunks: VecDeque<Bytes>,
    memory: SmallVec<[Reservation; 2]>,
    requests: usize,
    then: Option<Close>,
}

impl ResponseWriter {
    /// The caller's task must also poll [`run`](Self::run), afterwards.
    pub fn push(&self, answer: Answer) {
        self.answers.borrow_mut().push_back(answer);
        self.unwritten.set(self.unwritten.get() + 1);
    }

    pub fn is_flushed(&self) -> bool {
        self.unwritten.get() == 0
    }

    pub async fn flushed(&self) {
        self.written.until(|| self.is_flushed().then_some(())).await;
    }

    pub async fn has_room(&self) {
        let has_room = || (self.unwritten.get() < MAX_PIPELINED).then_some(());
        self.written.until(has_room).await;
    }

    /// Writes answers until the connection fails.
    pub async fn run(&self, connection: &Connection, stream: &Stream) -> Close {
        loop {
            let mut batch = poll_fn(|cx| self.poll_batch(cx)).await;
            let outcome = self.write(connection, stream, &mut batch).await;
            if let Some(close) = outcome.err().or(batch.then) {
                return close;
            }
            connection
                .fetch
                .note_written(connection.server.scheduler().uptime());
            self.unwritten.set(self.unwritten.get() - batch.requests);
            self.written.notify();
        }
    }

    /// Waits for the writes that nobody will hear of, since they hold their memory until they end.
    pub async fn abandon(self) {
        for answer in self.answers.into_inner() {
            drop(answer.await);
        }
    }

    fn poll_batch(&self, cx: &mut Context<'_>) -> Poll<Batch> {
        let (mut answers, mut batch) = (self.answers.borrow_mut(), Batch::default());
        while batch.then.is_none()
            && let Some(Poll::Ready(outcome)) = answers.front_mut().map(|first| first.poll(cx))
        {
            answers.pop_front();
            batch.requests += 1;
            match outcome {
                Ok(Some(reply)) => {
                    batch.chunks.extend(reply.chunks);
                    batch.memory.push(reply.memory);
                }
                Ok(None) => {}
                Err(close) => batch.then = Some(close),
            }
        }
        match batch.requests {
            0 => Poll::Pending,
            _ => Poll::Ready(batch),
        }
    }

    async fn write(
        &self,
        connection: &Connection,
        stream: &Stream,
        batch: &mut Batch,
    ) -> Result<(), Close> {
        let (server, scheduler) = (&connection.server, connection.server.scheduler());
        let now = scheduler.uptime();
        let (mut progress, mut is_detached) = (Progress::new(now, now), false);
        let mut pacer = Pacer::new(scheduler);
        loop {
            if !batch.chunks.is_empty() {
                pacer.pace().await;
            }
            let patience = connection.patience();
            let step = async { poll_fn(|cx| batch.poll_step(cx, stream)).await.map(Some) };
            let timeout = async {
                scheduler.sleep(patience).await;
                Ok(None)
            };
            let (step, now) = (step.or(timeout).await?, scheduler.uptime());
            match step {
                Some(0) => return Ok(()),
                Some(count) => {
                    server.metrics.sent_bytes.add(count as u64);
                    progress.advance(count, now);
                }
                // A slice keeps all of the cache's buffer alive, which no budget counts once the
                // cache has let go of it.
                None if !std::mem::replace(&mut is_detached, true) => {
                    let chunks = batch.chunks.iter_mut();
                    chunks.for_each(|chunk| *chunk = Bytes::copy_from_slice(chunk));
                }
                None => {}
            }
            if progress.silence(now) >= server.config.limits.stall_timeout {
                return Err(Close::Stalled("response"));
            }
            let is_blocked = step.is_none() || !batch.chunks.is_empty();
            if is_blocked
                && progress.lags(now, patience)
                && self.holds_up_others(server, batch).await
            {
                return Err(connection.evict("response"));
            }
        }
    }

    async fn holds_up_others(&self, server: &Server, batch: &Batch) -> bool {
        if batch.memory.iter().any(|held| held.budget().is_contended()) {
            return true;
        }
        // The requests behind this batch keep their memory until it has been written.
        let memory = &server.memory;
        let lanes = [
            &memory.small_requests,
            &memory.large_requests,
            &memory.decoded,
        ];
        self.unwritten.get() > batch.requests
            && (lanes.iter().any(|lane| lane.is_contended())
                || OversizePermit::is_wanted(server).await)
    }
}

impl Batch {
    /// Writes what the stream takes. Gives 0 once everything is written and flushed.
    fn poll_step(&mut self, cx: &mut Context<'_>, stream: &Stream) -> Poll<io::Result<usize>> {
        let mut stream = stream.borrow_mut();
        let stream = Pin::new(&mut **stream);
        if self.chunks.is_empty() {
            return stream.poll_flush(cx).map_ok(|()| 0);
        }
        let count = {
            let mut room = MAX_WRITE_BYTES;
            let slices = self.chunks.iter().take(MAX_SLICES).map_while(|chunk| {
                let size = (room > 0).then(|| chunk.len().min(room))?;
                room -= size;
                Some(IoSlice::new(&chunk[..size]))
            });
            let slices: SmallVec<[_; 8]> = slices.collect();
            std::task::ready!(stream.poll_write_vectored(cx, &slices))?
        };
        if count == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        let mut left = count;
        while let Some(first) = self.chunks.front_mut() {
            if left < first.len() {
                first.advance(left);
                break;
            }
            left -= first.len();
            self.chunks.pop_front();
        }
        Poll::Ready(Ok(count))
    }
}
