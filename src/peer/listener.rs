//! The connections that other nodes open. Shard 0 accepts each, and hands it to the shard it wants.

use std::cell::RefCell;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::task::{Poll, ready};
use std::time::Duration;

use futures_lite::{AsyncWriteExt, FutureExt as _};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::dial::HANDSHAKE_TIMEOUT;
use super::frames::{Connection, Queue, split_call};
use super::hello::{Answer, Hello, Preamble, Purpose};
use super::stream::{Stream, read_preamble, refusal};
use super::wire::{WireAnswer, WireHello};
use super::{Formats, MAX_CALL_BYTES, Peers, Reach, Receiver};
use crate::model::ShardId;
use crate::replication::{Envelope, MAX_ENVELOPE_BYTES};
use crate::runtime::{Acceptor, Pacer, Signal, Socket, within};

/// On one shard.
const MAX_GREETINGS: usize = 256;
/// Under way on one connection. More wait in the socket.
const MAX_CALLS: usize = 4096;
const REST_AFTER_FAILURE: Duration = Duration::from_millis(50);
const REST_FOR_DISK: Duration = Duration::from_millis(1);

pub async fn accept(peers: Rc<Peers>, acceptor: Acceptor) {
    let scheduler = peers.shard.scheduler();
    let mut pacer = Pacer::new(scheduler);
    loop {
        match acceptor.accept().await {
            Ok((stream, from)) => peers.shard.spawn(hand_over(peers.clone(), stream, from)),
            Err(_) => scheduler.sleep(REST_AFTER_FAILURE).await,
        }
        pacer.pace().await;
    }
}

async fn hand_over(peers: Rc<Peers>, stream: TcpStream, from: SocketAddr) {
    let shards = peers.shard.count();
    let preambles = async {
        let mut socket = Socket::new(stream.try_clone()?)?;
        let theirs = read_preamble(&mut socket).await?;
        let ours = Preamble::new(peers.formats(), peers.tls().is_some(), shards);
        socket.write_all(&ours.encode()).await?;
        ours.check(theirs).map_err(refusal)?;
        Ok((ShardId(usize::from(theirs.shard) % shards), theirs.formats))
    };
    match peers.greet(preambles).await {
        Err(error) => peers.note_end(from, &error),
        Ok((shard, formats)) => peers.shard.post(shard, move |peers: Rc<Peers>| {
            peers.shard.clone().spawn(async move {
                if let Err(error) = peers.serve(stream, formats).await {
                    peers.note_end(from, &error);
                }
            });
        }),
    }
}

impl Peers {
    /// Bounds the time and the number of connections that have yet to say who they are.
    async fn greet<T>(&self, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        if self.greetings.get() >= MAX_GREETINGS {
            return Err(refusal("too many handshakes are under way"));
        }
        self.greetings.update(|count| count + 1);
        let outcome = within(self.shard.scheduler(), HANDSHAKE_TIMEOUT, step).await;
        self.greetings.update(|count| count - 1);
        outcome.unwrap_or_else(|| Err(refusal("it did not finish its handshake")))
    }

    async fn admit(&self, stream: TcpStream) -> io::Result<Option<(Stream, Hello)>> {
        let mut stream = Stream::accepted(Socket::new(stream)?, self.tls().as_ref()).await?;
        let hello = Hello::from(stream.hear::<WireHello>().await?);
        let is_known = self.node(hello.from).is_some();
        let standing = self.standing.borrow().clone();
        let answer = standing.map_or(Answer::NotYet, |it| hello.answer(self.me, &it, is_known));
        stream.say(&WireAnswer::from(answer.clone())).await?;
        match answer {
            Answer::Refused(cause) => Err(refusal(cause)),
            Answer::Welcome(_) if hello.lane != Purpose::Probe => Ok(Some((stream, hello))),
            _ => Ok(None),
        }
    }

    async fn serve(&self, stream: TcpStream, formats: Formats) -> io::Result<()> {
        let admitted = self.greet(self.admit(stream)).await?;
        let (Some((stream, hello)), Some(receiver)) = (admitted, self.receiver.get()) else {
            return Ok(());
        };
        let queue = Queue::default();
        let connection = Connection::new(self, (stream, formats), &queue);
        if hello.lane == Purpose::Calls {
            let caller = (hello.from, hello.shard);
            let newest = || self.callers.borrow().get(&caller).copied().unwrap_or(0);
            let number = newest() + 1;
            self.callers.borrow_mut().insert(caller, number);
            let is_newest = || newest() == number;
            return Err(answer_calls(&connection, &queue, receiver, is_newest).await);
        }
        // This node's metadata may be too old to know the node that is to bring it up to date.
        self.learn(hello.from, &hello.address);
        let on_frame = async |frame| {
            receiver.envelope(hello.from, Envelope::decode(frame).map_err(refusal)?);
            while hello.lane == Purpose::Bulk && !receiver.has_room() {
                self.shard.scheduler().sleep(REST_FOR_DISK).await;
            }
            Ok(())
        };
        Err(connection.run(MAX_ENVELOPE_BYTES, on_frame).await)
    }

    fn note_end(&self, from: SocketAddr, error: &io::Error) {
        if error.kind() != io::ErrorKind::InvalidData {
            return tracing::debug!(%from, "a peer's connection ended: {error}");
        }
        self.refusals.add(1);
        if let Some(skipped) = self.complaints.admit(self.shard.scheduler().uptime()) {
            tracing::warn!(%from, skipped, "refused a peer: {error}");
        }
    }
}

/// A call that was held up on an old connection must not follow those of the next.
async fn answer_calls(
    connection: &Connection<'_>,
    queue: &Queue,
    receiver: &Rc<dyn Receiver>,
    is_newest: impl Fn() -> bool,
) -> io::Error {
    let (calls, changed) = (RefCell::new(FuturesUnordered::new()), Signal::default());
    let on_request = async |frame| {
        let (id, request) = split_call(frame)?;
        let has_room = || (calls.borrow().len() < MAX_CALLS).then_some(());
        changed.until(has_room).await;
        if !is_newest() {
            return Err(io::Error::other("a newer connection has taken its place"));
        }
        let reply = receiver.call(request);
        calls.borrow().push(async move { (id, reply.await) });
        Ok(())
    };
    // It is polled after the reader, in the same task, so it sees each new call.
    let replying = std::future::poll_fn(|cx| {
        while let Some((id, reply)) = ready!(calls.borrow_mut().poll_next_unpin(cx)) {
            queue.push_call(id, &reply);
            changed.notify();
        }
        Poll::Pending
    });
    let reading = connection.run(MAX_CALL_BYTES + 8, on_request);
    reading.or(replying).await
}
