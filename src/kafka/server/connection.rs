//! One client's connection: requests in, and answers out in the same order.
//!
//! Produce requests overlap. Any other request waits for the answers before it to be written, and
//! the requests after it wait for its own.

use std::cell::{Cell, RefCell};
use std::future::{poll_fn, ready};
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt as _;

use super::affinity::{Affinity, Luggage, Move};
use super::context::Context;
use super::request_reader::RequestReader;
use super::response_writer::ResponseWriter;
use super::session::Session;
use super::throttle::Throttling;
use super::transport::{Close, Stream, Transport};
use crate::kafka::Server;
use crate::kafka::api::{self, Handler};
use crate::kafka::handlers::records::{fetch, produce};
use crate::model::{Listener, ShardId};
use crate::partition::ProducerOrder;
use crate::runtime::Socket;
use crate::security::Principal;
use crate::service::TimeSlice;
use crate::service::groups::ShareConnection;

/// Lives on one shard. One that moves is made anew on the other.
pub struct Connection {
    pub server: Rc<Server>,
    /// Unique within the process.
    pub id: u64,
    pub peer: SocketAddr,
    /// The address that the client reached.
    pub local: SocketAddr,
    pub principal: RefCell<Principal>,
    pub session: Session,
    pub throttling: Throttling,
    pub affinity: Affinity,
    pub fetch: fetch::State,
    pub share: ShareConnection,
    pub producers: RefCell<ProducerOrder>,
    listener: usize,
    /// Set by a handler whose answer is to be the last.
    pub closing: Cell<Option<Close>>,
    /// As the kernel measured it while the client connected.
    round_trip: Duration,
    pub time_slice: Rc<TimeSlice>,
}

impl Connection {
    pub fn new(
        server: Rc<Server>,
        id: u64,
        peer: SocketAddr,
        socket: &Socket,
        listener: usize,
        luggage: Option<Luggage>,
    ) -> io::Result<Rc<Self>> {
        let mut connection = Self {
            producers: RefCell::new(ProducerOrder::new(&server.memory.sessions)),
            time_slice: TimeSlice::new(server.scheduler()),
            server,
            id,
            peer,
            local: socket.local_addr()?,
            round_trip: socket.round_trip(),
            principal: RefCell::new(Principal::anonymous()),
            session: Session::default(),
            throttling: Throttling::default(),
            affinity: Affinity::default(),
            fetch: fetch::State::default(),
            share: ShareConnection::default(),
            listener,
            closing: Cell::new(None),
        };
        if let Some(luggage) = luggage {
            connection.unpack(luggage);
        }
        Ok(Rc::new(connection))
    }

    pub fn listener(&self) -> &Listener {
        &self.server.config.listeners[self.listener]
    }

    /// Until it moves or closes. `staged` is what has been read of it already.
    pub async fn serve(
        self: Rc<Self>,
        transport: Box<dyn Transport>,
        staged: Vec<u8>,
    ) -> Result<Box<Move>, Close> {
        self.session.is_secured.set(true);
        let (stream, writer) = (Stream::new(transport), ResponseWriter::default());
        let outcome = {
            let mut work = pin!(self.exchange(&stream, &writer, staged));
            let timed = poll_fn(|cx| {
                self.time_slice.restart();
                let outcome = work.as_mut().poll(cx);
                self.time_slice.suspend();
                outcome
            });
            timed.await
        };
        let moved = outcome.map(move |(to, staged)| {
            let stream = stream.into_inner().into_stream();
            Box::new(Move {
                to,
                stream: stream.expect("only a plain connection moves"),
                staged,
                luggage: self.pack(),
            })
        });
        writer.abandon().await;
        moved
    }

    async fn exchange(
        self: &Rc<Self>,
        stream: &Stream,
        writer: &ResponseWriter,
        staged: Vec<u8>,
    ) -> Result<(ShardId, Vec<u8>), Close> {
        let reading = async {
            let mut reader = RequestReader::new(self, stream, staged);
            let outcome = self.read(&mut reader, writer).await;
            // What was read in full is still stored and, if the client listens, answered.
            writer.flushed().await;
            Ok((outcome?, reader.into_staged()))
        };
        reading
            .or(async { Err(writer.run(self, stream).await) })
            .await
    }

    /// How long the client may keep a transfer waiting, if others wait for its memory.
    pub fn patience(&self) -> Duration {
        let now = self.server.scheduler().uptime();
        self.server.memory.patience.at(now, self.round_trip)
    }

    pub fn evict(&self, transfer: &'static str) -> Close {
        let now = self.server.scheduler().uptime();
        self.server.memory.patience.note_eviction(now);
        Close::Evicted(transfer)
    }

    /// Lets the shard do other work, if this connection has kept it for a while.
    pub fn pace(&self) -> impl Future<Output = ()> {
        self.time_slice.pace()
    }

    /// Gives the shard to move to.
    async fn read(
        self: &Rc<Self>,
        reader: &mut RequestReader<'_>,
        writer: &ResponseWriter,
    ) -> Result<ShardId, Close> {
        loop {
            self.pace().await;
            if let Some(to) = self.better_shard() {
                writer.flushed().await;
                if Box::pin(self.may_move(to)).await {
                    return Ok(to);
                }
            }
            if self.expects_bare_token() {
                let reply = Box::pin(self.answer_bare_token(reader)).await?;
                writer.push(Box::pin(ready(Ok(Some(reply)))));
                continue;
            }
            let head = reader.head(|| writer.is_flushed()).await?;
            let api = api::find(&head, &self.server.config.limits)?;
            self.admit(api.key, head.size)?;
            if let Some(until) = self.take_throttle() {
                Box::pin(self.serve_throttle(until)).await?;
            }
            match api.handler {
                Handler::Produce => writer.has_room().await,
                _ => writer.flushed().await,
            }
            if self.server.stopping.get() {
                return Err(Close::Stopping);
            }
            let (frame, room) = reader.frame(&head, writer.is_flushed()).await?;
            let (context, body) = Context::new(self.clone(), api, &head, frame, room)?;
            // Handlers are boxed, so that an idle connection does not carry the largest of them.
            let mut reply = match api.handler {
                Handler::Produce => {
                    writer.push(Box::pin(produce::start(context, body)).await?);
                    continue;
                }
                Handler::Prompt(handle) => handle(&context, body).await?,
                Handler::Survey(handle) => {
                    let _place = self.server.memory.surveys.reserve(1).await;
                    handle(&context, body).await?
                }
                Handler::Patient(handle) => {
                    let hung_up = async { Err(reader.hung_up().await) };
                    handle(&context, body).or(hung_up).await?
                }
            };
            context.throttle_reply(&mut reply);
            context.note_answered();
            writer.push(Box::pin(ready(Ok(Some(reply)))));
            if let Some(close) = self.closing.take() {
                return Err(close);
            }
        }
    }
}
